"""The store for image files, whether class folders or a CSV file named them."""

import dataclasses
import hashlib
import logging
import os
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vit_jax import storage
from vit_jax.components import Section
from vit_jax.data import images, listing, order, parallel, roles, scan
from vit_jax.data.libraries import tensorflow
from vit_jax.data.photos import Copies
from vit_jax.data.splits import Example, Ids, Source, Split, Store, as_array, pad_labels
from vit_jax.errors import UserError

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    file: listing.File
    split: str
    classes: tuple[str, ...]


class Reading(NamedTuple):
    """What folders or tables were understood to say."""

    entries: list[Entry]
    ignored: list[str]
    notes: list[str]
    cautions: list[str]
    from_tables: bool = False  # Then an entry with no classes is an image that rightly has none.


def composed(name: str) -> str:
    """macOS spells accents as two characters and others as one; both are the same name."""
    return unicodedata.normalize("NFC", name)


def by_number(digits: str) -> tuple[int, str, str]:
    """Sorts as `int` would, which refuses thousands of digits."""
    return len(digits.lstrip("0")), digits.lstrip("0"), digits


class FileStore(Store):
    opens_as_seen = True
    copies: Copies | None = None  # Set by `data.cache_photos`.

    def __init__(self, root: str, files: Sequence[listing.File], labels: np.ndarray, findings: np.ndarray):
        self.count = len(files)
        self._root = root
        self._paths = [file.path for file in files]
        self._sizes = np.array([file.size for file in files], np.int64)
        self._labels = labels
        self._encodings, self._checksums = findings["encoding"], findings["checksum"]
        self.remote = storage.is_remote(root) or any(map(storage.is_remote, self._paths))

    def labels(self, ids: Ids) -> np.ndarray:
        return self._labels[as_array(ids)]

    def key(self, id_: int) -> str:
        return composed(self._paths[id_])

    def name(self, id_: int) -> str:
        return listing.join(self._root, self._paths[id_])

    def digest(self) -> bytes:
        keys = order.hash_names(map(self.key, range(self.count)))
        return hashlib.sha256(keys.tobytes() + self._sizes.tobytes() + self._labels.tobytes()).digest()

    def checksums(self, ids: Ids) -> np.ndarray | None:
        return self._checksums[as_array(ids)] if self._checksums.all() else None

    def holdout_hashes(self, ids: Ids) -> np.ndarray:
        return order.hash_names(self.key(id_) for id_ in ids)

    def examples(self, ids: Ids) -> Iterator[Example]:
        return (Example(position, self.name(id_), self._labels[id_]) for position, id_ in enumerate(ids))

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
            "label": self._labels[ids],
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
            "label": self._labels[ids],
        }

    def parse(self, row: dict[str, Any]) -> dict[str, Any]:
        return row


def _download(path: str) -> bytes:
    return storage.as_path(path).read_bytes()


def file_source(
    spec: Section, root: str, entries: Sequence[Entry], ignored: Sequence[str], *, verify: bool
) -> Source:
    """Checks the files, and numbers the classes of all splits from one sorted list."""
    # Which files are skipped decides the order of the rest, so a resumed run has to know as well.
    found = [entry.file for entry in entries]
    hashes = order.hash_names(file.path for file in found)
    findings, problems, scale = scan.survey(root, found, hashes, verify=verify or spec.skip_unreadable)
    if problems:
        _report(list(problems.values()), len(entries), spec)
    class_names = tuple(sorted({name for entry in entries for name in entry.classes}, key=_sort_key(entries)))
    number = {name: index for index, name in enumerate(class_names)}
    labels = pad_labels([[number[name] for name in entry.classes] for entry in entries])
    multi_label = labels.shape[1] > 1
    names = roles.split_names(spec, dict.fromkeys(entry.split for entry in entries))
    members: dict[str, list[int]] = {}
    for index, entry in enumerate(entries):
        if index not in problems:
            members.setdefault(names[entry.split], []).append(index)
    labels = labels if multi_label else labels[:, 0]
    splits = {}
    for name, kept in members.items():
        store = FileStore(root, [entries[index].file for index in kept], labels[kept], findings[kept])
        store.scale = scale
        splits[name] = Split.whole(store)
    return Source(
        name=spec.source,
        splits=splits,
        class_names=class_names,
        channels=3,
        multi_label=multi_label,
        ignored=tuple(ignored),
        skipped=tuple(problems.values()),
        notes=tuple(roles.renaming_note(names)),
    )


def read_source(spec: Section, root: str, reading: Reading, *, verify: bool) -> Source:
    source = file_source(spec, root, reading.entries, reading.ignored, verify=verify)
    return dataclasses.replace(
        source, notes=(*reading.notes, *source.notes), cautions=tuple(reading.cautions)
    )


def _sort_key(entries: Sequence[Entry]) -> Any:
    """Classes that are all numbers go in numeric order, so that class "10" is label 10."""
    numeric = all(name.isascii() and name.isdigit() for entry in entries for name in entry.classes)
    return by_number if numeric else None


def _report(problems: Sequence[str], total: int, spec: Section) -> None:
    shown = "".join(f"\n  {problem}" for problem in problems[:10])
    if len(problems) > 10:
        shown += f"\n  ... `vit-jax data check` lists the other {len(problems) - 10:,}."
    if not spec.skip_unreadable:
        raise UserError(
            f"{len(problems):,} of the {total:,} images in {spec.source} cannot be used:{shown}\n"
            "Repair or remove them, or leave them out with --config.data.skip_unreadable=True."
        )
    logger.warning("Skipping %s unreadable of %s images:%s", f"{len(problems):,}", f"{total:,}", shown)
