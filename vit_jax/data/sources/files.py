"""The store for image files, whether class folders or a table named them."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vit_jax import storage
from vit_jax.components import Section
from vit_jax.data import depth, fields, images, listing, parallel, scan
from vit_jax.data.libraries import tensorflow
from vit_jax.data.photos import Copies
from vit_jax.data.sources import doubts, row_fields, table
from vit_jax.data.sources.base import Request
from vit_jax.data.sources.table import Column, Rows
from vit_jax.data.splits import Example, Ids, Source, Split, Store, as_array
from vit_jax.errors import UserError, unknown


class FileStore(Store):
    opens_as_seen = True
    copies: Copies | None = None  # Set by `data.cache_photos`.

    def __init__(
        self,
        root: str,
        files: scan.Survey,
        labels: np.ndarray,
        groups: np.ndarray | None = None,
        values: Mapping[str, np.ndarray] = {},
    ):
        self.count, self._values, self.fields = len(labels), values, fields.described(values)
        self._root, self._labels, self._groups = root, labels, groups
        self._paths, self._sizes, self._names = files.paths, files.sizes, files.names
        self._encodings, self._checksums = files.findings["encoding"], files.findings["checksum"]
        self.remote = storage.is_remote(root) or "\ngs://" in "\n".join(["", *self._paths])

    def labels(self, ids: Ids) -> np.ndarray:
        return self._labels[as_array(ids)]

    def key(self, id_: int) -> str:
        return listing.composed(self._paths[id_])

    def name(self, id_: int) -> str:
        return listing.join(self._root, self._paths[id_])

    def digest(self) -> bytes:
        about = self._names.tobytes() + self._sizes.tobytes() + self._labels.tobytes()
        return hashlib.sha256(about + fields.as_bytes(self._values)).digest()

    def stamp(self) -> object:
        return self._checksums.tobytes(), listing.describe_all("", list(self._values[fields.MASK]))

    def checksums(self, ids: Ids) -> np.ndarray | None:
        return self._checksums[as_array(ids)] if self._checksums.all() else None

    def groups(self, ids: Ids) -> np.ndarray | None:
        return None if self._groups is None else self._groups[as_array(ids)]

    def holdout_hashes(self, ids: Ids) -> np.ndarray:
        return self._names[as_array(ids)]

    def examples(self, ids: Ids) -> Iterator[Example]:
        for position, id_ in enumerate(ids):
            yield Example(position, self.name(id_), self._labels[id_], fields.at(self._values, id_))

    def _annotations(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        values = fields.at(self._values, ids)
        if fields.MASK in values:
            contents = parallel.map_ahead(_download, values[fields.MASK], remote=self.remote)
            values[fields.MASK] = np.array(list(contents), object)
        return {"label": self._labels[ids], **fields.as_rows(values)}

    def picture(self, content: str | bytes) -> images.Picture:
        return images.open_image(content, pixel_range=self.pixel_range)

    def reduced_for(self, side: int) -> Store:
        return _ReducedFiles(self, self.copies.for_input(side)) if self.copies else self

    def rows(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        paths = [self.name(id_) for id_ in ids]
        contents: Sequence[str | bytes] = paths
        if self.remote:
            contents = list(parallel.map_ahead(_download, paths, remote=True, chunk=1))
        for row in np.flatnonzero(self._encodings[ids] == scan.UNKNOWN).tolist():
            self._encodings[ids[row]] = scan.encoding_of(contents[row])
        return {
            "content": np.array([os.fsencode(content) for content in contents], object),
            "encoding": self._encodings[ids].astype(np.int32),
            **self._annotations(ids),
        }

    def parse(self, row: dict[str, Any]) -> dict[str, Any]:
        return row if self.remote else {**row, "content": tensorflow().io.read_file(row["content"])}


class _ReducedFiles(FileStore):
    """The same files, each read through its reduced copy."""

    def __init__(self, originals: FileStore, copies: Copies) -> None:
        vars(self).update(vars(originals))
        self._reduced = copies

    def picture(self, content: str | bytes) -> images.Picture:
        if isinstance(content, str):
            content = self._reduced.read(content, self.pixel_range)
        return super().picture(content)

    def rows(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        def load(id_: int) -> tuple[bytes, int]:
            content = self._reduced.read(self.name(id_), self.pixel_range)
            return content, scan.encoding_of(content)

        contents, encodings = zip(*parallel.map_ahead(load, ids, remote=self.remote, chunk=2), strict=True)
        return {
            "content": np.array(contents, object),
            "encoding": np.array(encodings, np.int32),
            **self._annotations(ids),
        }

    def parse(self, row: dict[str, Any]) -> dict[str, Any]:
        return row


def _download(path: str) -> bytes:
    return storage.as_path(path).read_bytes()


def open_rows(
    spec: Section, request: Request, root: str, found: Sequence[listing.File], rows: Rows
) -> Source:
    """Checks the rows, and then the files of `found` that they name."""
    if spec.ignore:
        is_ignored = listing.ignoring(spec.ignore)
        rows = rows.take(np.flatnonzero([not is_ignored(found[number].path) for number in rows.image]))
        if not len(rows):
            raise UserError(f"data.ignore={spec.ignore} leaves no image of {spec.source}.")
    # Passes over the files are twice as quick in the order that they were found in.
    numbers, file_of = np.unique(rows.image, return_inverse=True)
    files = [found[number] for number in numbers.tolist()]
    paths = [file.path for file in files]
    if spec.split_key == "path":
        rows = dataclasses.replace(rows, split=doubts.splits_in_paths(rows, paths).take(file_of))
    rows = rows.noting(doubts=[*doubts.about_classes(spec, rows), *doubts.about_paths(spec, rows, paths)])
    if rows.doubts and spec.layout == "auto" and not (request.need_labels or fields.wanted(spec)):
        rows = dataclasses.replace(rows.without_labels(), doubts=())
        rows = rows.noting(["No labels are used, since they are in doubt. `vit-jax data check` says why."])
    doubts.settle(spec, rows.doubts)
    groups, values = _groups(spec, rows, paths, file_of), row_fields.values(spec, root, rows)
    # Which files are skipped decides the order of the rest.
    survey = scan.survey(root, files, verify=request.verify or spec.skip_unreadable)
    rows = rows.noting(doubts=doubts.about_masks(spec, paths, survey.findings["is_flat"]))
    extremes = survey.findings["extremes"]
    scale = depth.Scale.of(*(extremes[file_of[members]] for members in rows.split.groups().values()))

    def split_of(members: np.ndarray, labels: np.ndarray) -> Split:
        own = fields.at(values, members)
        store = FileStore(
            root, survey.take(file_of[members]), labels, None if groups is None else groups[members], own
        )
        store.scale = scale
        return Split.whole(store)

    problems = {
        row: survey.problems[file_of[row]]
        for row in np.flatnonzero(survey.problems.astype(bool)[file_of]).tolist()
    }
    source = table.to_source(spec, rows, split_of, problems=problems)
    return dataclasses.replace(source, repeated_ids=tuple(doubts.repeated_ids(rows)))


def _groups(spec: Section, rows: Rows, paths: Sequence[str], file_of: np.ndarray) -> np.ndarray | None:
    if spec.group_key in (None, "none"):
        return None
    key, fields = spec.group_key.strip().casefold(), {name.casefold(): x for name, x in rows.fields.items()}
    if key not in (*fields, "folder"):
        raise unknown(f"data.group_key for {spec.source}", spec.group_key, [*rows.fields, "folder", "none"])
    column = fields.get(key) or Column.of(path[: path.rfind("/") + 1] for path in paths).take(file_of)
    names = (None if name in table.NO_LABEL else name.removesuffix(".0") for name in column.values)
    return table.group_hashes(names)[column.codes]
