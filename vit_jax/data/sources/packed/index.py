"""Checks the images of one pack, and records where each can be read again."""

import contextlib
import dataclasses
import json
import os
import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from vit_jax import storage
from vit_jax.data import parallel, scan


class Keys(NamedTuple):
    """Which column, field or extension holds each thing. None finds it by the usual names."""

    image: str | None = None
    label: str | None = None


USUAL_LABELS = ("label", "labels", "cls", "class")
_STRETCH_BYTES = 256 * 2**20


class Found(NamedTuple):
    name: str
    content: bytes
    offset: int = 0  # In the pack, if that holds the bytes as they are.


@dataclasses.dataclass
class Index:
    spooled: bool  # Whether the offsets are in a copy of the images, and not in the pack.
    names: list[str] = dataclasses.field(default_factory=list)
    extents: Any = dataclasses.field(default_factory=list)  # The offset, size and CRC-32 of each image.
    checksums: list[int] = dataclasses.field(default_factory=list)
    problems: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    labels: list[Any] | None = None  # As the pack has them: numbers, names or lists. None for no label.
    class_names: list[str] | None = None
    fields: list[str] = dataclasses.field(default_factory=list)  # What could have been the label.
    extremes: list[Any] = dataclasses.field(default_factory=list)  # Of each image with more than 8 bits.
    unread: list[str] = dataclasses.field(default_factory=list)  # Files in the archive that may be labels.

    def save(self, path: storage.Path) -> None:
        storage.write_whole(path, json.dumps(vars(self)))

    @classmethod
    def load(cls, path: storage.Path) -> "Index":
        index = cls(**storage.read_json(path))
        index.extents = np.array(index.extents, np.int64).reshape(-1, 3)
        return index


def collect(images: Iterable[Found], spool: storage.Path | None) -> Index:
    """Decodes each image to its end. With `spool`, copies their bytes there, end to end."""
    index, end = Index(spooled=spool is not None), 0
    with spool.open("wb") if spool else contextlib.nullcontext() as copy, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # We report what matters, by name.
        for image, crc, finding in _checked(iter(images)):
            if isinstance(finding, str):
                index.problems.append((len(index.names), finding.removeprefix("An image ")))
            elif finding.extremes:
                index.extremes.append(finding.extremes)
            index.checksums.append(0 if isinstance(finding, str) else finding.checksum)
            index.names.append(image.name)
            index.extents.append((end if copy else image.offset, len(image.content), crc))
            if copy:
                copy.write(image.content)
                end += len(image.content)
        if copy and spool and not storage.is_remote(spool):
            copy.flush()
            os.fsync(copy.fileno())  # The index, which is saved next, vouches for it.
    return index


def _checked(images: Iterator[Found]) -> Iterator[tuple[Found, int, scan.Finding | str]]:
    """Threads work some hundreds of images ahead, which must not all be huge."""

    def stretch(image: Found | None) -> Iterator[Found]:
        room = _STRETCH_BYTES
        while image:
            yield image
            room -= len(image.content)
            image = next(images, None) if room > 0 else None

    for first in images:
        yield from parallel.map_ahead(
            lambda x: (x, zlib.crc32(x.content), scan.examine(x.content)), stretch(first)
        )
