"""Finds the files that a table names: by path, by bare name in a folder nearby, or by id."""

import collections
import copy
import functools
import os
import posixpath
import re
from collections.abc import Iterator, Sequence

import numpy as np

from vit_jax import storage
from vit_jax.components import Section
from vit_jax.data import listing, roles
from vit_jax.data.listing import File, composed
from vit_jax.errors import UserError

_PROBES = 20  # Paths that are tried as they stand before any folder is searched.
_NOT_PHOTOS = re.compile(r"mask|label|annot|segment|trimap|truth|\bgt\b|depth|thumb", re.IGNORECASE)
HOLDS_TABLES = re.compile(r"(annotation|label|list|split|imageset)s?|meta(data)?", re.IGNORECASE)


def tidy(cell: str) -> str:
    return cell.replace("\\", "/").removeprefix("./")


class Finder:
    """Numbers the files of one source. Their paths are relative to `root`, or absolute."""

    def __init__(self, spec: Section, root: str, found: Sequence[File] | None):
        """`found` is the images under `root`, if they are listed."""
        self.root, self.files, self._found, self._spec = root, list(found or ()), found, spec
        self._numbers = {composed(file.path): number for number, file in enumerate(self.files)}
        self._image_dir = spec.image_dir and tidy(os.path.expanduser(spec.image_dir)).rstrip("/")
        self._folder = self._base = ""
        self._entries = functools.cache(self._list_entries)
        self._pool = functools.cache(self._list_pool)
        self._by_tail = functools.cache(self._index)

    def near(self, table: str) -> "Finder":
        """For one table. The numbers are shared."""
        finder = copy.copy(self)
        finder._folder = folder = posixpath.dirname(table)
        finder._base = listing.join(folder, self._image_dir) if self._image_dir else folder
        if self._image_dir and not storage.as_path(listing.join(self.root, finder._base)).is_dir():
            raise UserError(
                f"data.image_dir={self._image_dir} is not a folder in {listing.join(self.root, folder)}."
            )
        return finder

    def is_path(self, cell: str) -> bool:
        return listing.is_image(cell) and self._at_paths([cell])[0].size >= 0

    def is_bare_path(self, cell: str) -> bool:
        """Whether the cell is the path of an image that has no extension."""
        return bool(cell and listing.without_extension(self.root, self._at_paths([cell])))

    def knows(self, cell: str) -> bool:
        return bool(self._matches(cell))

    def locate(self, name: str, cells: Sequence[str], role: str) -> tuple[np.ndarray, set[str]]:
        """The number of each cell's file, and the folders where any had to be searched for."""
        if self._found is None and any(map(self.is_path, cells[:: -(-len(cells) // _PROBES)])):
            return self._number(self._at_paths(cells)), set()
        matches = list(map(self._matches, cells))
        if any(len(each) > 1 for each in matches):
            # Folders may use the same names, as train/1.jpg and test/1.jpg do.
            ranks = {folder: self._rank(folder, role) for folder in {x for each in matches for x, _ in each}}
            best = min(ranks.values())
            matches = [[match for match in each if ranks[match[0]] == best] for each in matches]
        for cell, each in zip(cells, matches, strict=True):
            if len(each) > 1:
                likely = min((at for at, _ in each), key=lambda at: bool(_NOT_PHOTOS.search(at)))
                folder = posixpath.relpath(f"/{self.root}/{likely}", f"/{self.root}/{self._folder}")
                raise UserError(
                    f"{name}: {cell} could be {each[0][1].path} or {each[-1][1].path}. Name the images' "
                    f"folder, as in {roles.setting('image_dir', folder)}, or give whole paths in the table."
                )
        rest = iter(self._at_paths([cell for cell, each in zip(cells, matches, strict=True) if not each]))
        folders = {each[0][0] for each in matches if each} - {"", f"{self._folder}/"}
        return self._number([each[0][1] if each else next(rest) for each in matches]), folders

    def _number(self, files: Sequence[File]) -> np.ndarray:
        known, before = self._numbers, len(self.files)
        numbers = np.array([known.setdefault(composed(file.path), len(known)) for file in files], np.int64)
        distinct, first = np.unique(numbers, return_index=True)
        self.files += [files[place] for place in first[distinct >= before].tolist()]
        return numbers

    def _rank(self, folder: str, role: str) -> int:
        if folder.rstrip("/") == self._base:
            return 0
        # train_labels/ is no likelier to hold the photos than images/ is.
        is_doubtful = self._spec.layout == "auto" and _NOT_PHOTOS.search(folder) and role == "train"
        its_role = roles.role_of_path(folder)
        return 1 if its_role == role and not is_doubtful else 2 if its_role in (None, "train") else 3

    def _at_paths(self, cells: Sequence[str]) -> list[File]:
        paths = cells
        if roles.mention(cells, "\\", "./", "~"):
            paths = [os.path.expanduser(tidy(cell)) for cell in cells]
        paths = [listing.join(self._base, path) for path in paths] if self._base else paths
        found = listing.describe_all(self.root, paths)
        return [file if file.size >= 0 else self._respelt(file) for file in found]

    def _respelt(self, missing: File) -> File:
        """The one file whose path differs only in letter case, or in how accents are written."""
        start = re.match(r"(gs://[^/]*/|/)?", missing.path)
        path = start[0] if start else ""
        for part in missing.path[len(path) :].split("/"):
            fitting = self._entries(path).get(composed(part).casefold(), [])
            fitting = [name for name in fitting if composed(name) == composed(part)] or fitting
            if len(fitting) != 1 and part not in ("", ".", ".."):
                return missing
            path = posixpath.join(path, *fitting or [part])
        return listing.describe(self.root, path)

    def _list_entries(self, folder: str) -> dict[str, list[str]]:
        entries = collections.defaultdict(list)
        for name in listing.names_in(listing.join(self.root, folder)):
            entries[composed(name).casefold()].append(name)
        return entries

    def _matches(self, cell: str) -> list[tuple[str, File]]:
        """The images whose paths end in the cell, each with the folder that comes before it."""
        wanted = composed(tidy(cell)).lstrip("/")
        while wanted.startswith("../"):
            wanted = wanted[3:]
        folded, depth = wanted.casefold(), wanted.count("/") + 1
        index = self._by_tail(self._base, depth, listing.is_image(cell))
        matches = index.get(folded) or index.get(folded.removesuffix(".0"), [])  # As pandas writes an id.
        for start in range(1, depth - 1):  # The table may have the folders above the source too.
            matches = matches + index.get(folded.split("/", start)[-1], [])
        if len(matches) > 1:
            return [(at, file) for at, file in matches if wanted in composed(file.path)] or matches
        return matches

    def _index(self, base: str, depth: int, with_extension: bool) -> dict[str, list[tuple[str, File]]]:
        index: dict[str, list[tuple[str, File]]] = {}
        for file in self._pool(base if self._image_dir or self._found is None else None):
            path = file.path if with_extension else listing.without_suffix(file.path)
            parts = path.rsplit("/", depth)
            folder = parts[0] + "/" if len(parts) > depth else ""
            index.setdefault(composed(path[len(folder) :]).casefold(), []).append((folder, file))
        return index

    def _list_pool(self, base: str | None) -> Sequence[File]:
        if base is None:
            return self._found or ()
        pool = list(self._under(base))
        if base and not (pool or self._image_dir):  # A list that the source's own table comes with.
            return self._pool("")
        holds_tables = not pool or (
            self._spec.layout == "auto" and HOLDS_TABLES.fullmatch(os.path.basename(self.root))
        )
        if self._image_dir or storage.is_remote(self.root) or not holds_tables:
            return pool
        # A table in annotations/ has its images in a folder beside that. The rest there is not ours to list.
        parent, own = os.path.split(self.root)
        for name in sorted(listing.names_in(parent)):
            is_likely = name != own and (roles.is_container(name) or roles.role_of(name))
            if is_likely and not listing.is_clutter(name) and os.path.isdir(os.path.join(parent, name)):
                pool += self._under(f"../{name}")
        return pool

    def _under(self, folder: str) -> Iterator[File]:
        prefix = posixpath.join(folder, "")
        for file in listing.list_files(listing.join(self.root, folder), self._spec.ignore)[0]:
            yield File(prefix + file.path, *file[1:]) if prefix else file
