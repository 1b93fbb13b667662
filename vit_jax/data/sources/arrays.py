"""Sources held as arrays: .npz files, scikit-learn's digits and synthetic images."""

import dataclasses
import functools
import hashlib
import math
import zlib
from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np

from vit_jax import cache, limits
from vit_jax.data import depth, fields, listing, masks, order, scan, splits
from vit_jax.data.fields import MASK
from vit_jax.data.sources import npz, table
from vit_jax.data.sources.base import BuiltIn, Named, Request, Unlabelled
from vit_jax.data.splits import Example, Ids, Source, Split, Store, as_array


class ArrayStore(Store):
    """Images of one shape. Any that are not uint8 are scaled as they are read."""

    shape: tuple[int, ...]
    group_hashes: np.ndarray | None = None
    arrays: Mapping[str, np.ndarray] = {}  # Of the fields.

    def __init__(self, split: str, pixels: np.ndarray, labels: np.ndarray, checksum: int | None = None):
        self.count = len(pixels)
        self.shape = pixels.shape[1:]
        self.split = split
        self._pixels = pixels
        self._labels = labels.astype(np.int32)
        self._crc = zlib.crc32(np.ascontiguousarray(pixels).data) if checksum is None else checksum

    def pixels(self, ids: np.ndarray) -> np.ndarray:
        stored = np.asarray(self._pixels[ids])
        if stored.dtype == np.uint8:
            return stored
        return depth.to_eight_bits(stored, self.pixel_range or self.scale.usual)

    def labels(self, ids: Ids) -> np.ndarray:
        return self._labels[as_array(ids)]

    def key(self, id_: int) -> str:
        return f"{self.split}[{id_}]"

    def digest(self) -> bytes:
        numbers = fields.as_bytes(self.arrays)
        return hashlib.sha256(
            f"{self.count} {self._crc}".encode() + self._labels.tobytes() + numbers
        ).digest()

    def _values(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return fields.at(self.arrays, ids)

    def _fields(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        values = self._values(ids)
        if MASK in values:
            values[MASK] = np.array([*map(masks.as_content, values[MASK])], object)
        return values

    def checksums(self, ids: Ids) -> np.ndarray | None:
        return self._checksums[as_array(ids)]

    @functools.cached_property
    def _checksums(self) -> np.ndarray:
        def compute() -> list[int]:
            return list(map(scan.checksum_of, np.asarray(self._pixels)))

        if not isinstance(mapped := self._pixels, np.memmap):
            return np.array(compute(), np.uint64)
        # An array on disk may be too large to read at each start.
        place = listing.describe("", str(mapped.filename)), mapped.offset, self._crc, scan.VERSION
        return np.array(cache.remember("scans", place, compute), np.uint64)

    def groups(self, ids: Ids) -> np.ndarray | None:
        return None if self.group_hashes is None else self.group_hashes[as_array(ids)]

    def examples(self, ids: Ids) -> Iterator[Example]:
        for start in range(0, len(ids), 1024):
            part = ids[start : start + 1024]
            values = self._fields(as_array(part))
            each = (fields.at(values, row) for row in range(len(part)))
            yield from map(Example, range(start, len(ids)), part, self.labels(part), each)

    def picture(self, content: int) -> np.ndarray:
        return self.pixels(np.array([content]))[0]

    def rows(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return {"pixels": self.pixels(ids), "label": self.labels(ids), **fields.as_rows(self._fields(ids))}


class SyntheticStore(ArrayStore):
    """A coarse pattern for each class plus noise, made on demand: any size costs the same memory."""

    shuffled = True
    labels_at_hand = False  # There may be 300 million.
    _POOL = 32

    def __init__(self, split: str, count: int, shape: tuple[int, int, int], num_classes: int):
        self.count = count
        self.shape = shape
        self.split = split
        self._num_classes = num_classes

    @functools.cached_property
    def _noise(self) -> np.ndarray:
        limits.check_memory(
            "The synthetic source", self._POOL * math.prod(self.shape), "Use a smaller image_size."
        )
        random = np.random.RandomState(zlib.crc32(self.split.encode()))
        return random.randint(0, 64, (self._POOL, *self.shape), dtype=np.uint8)

    def pixels(self, ids: np.ndarray) -> np.ndarray:
        return self._patterns(ids) + self._noise[order.below(order.hash_numbers(ids), self._POOL)]

    def _patterns(self, ids: np.ndarray) -> np.ndarray:
        height, width, channels = self.shape
        cells = order.hash_numbers(self.labels(ids)[:, None], np.arange(16 * channels))
        coarse = order.below(cells, 192).astype(np.uint8).reshape(len(ids), 4, 4, channels)
        wide = coarse.take(np.arange(width) * 4 // width, axis=2)
        return wide.take(np.arange(height) * 4 // height, axis=1)

    def _values(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """A mask marks the bright parts of the pattern, and any other field is the class's number."""
        return {
            name: self._patterns(ids)[..., 0] // 96 if name == MASK else self.labels(ids).astype(np.float32)
            for name in self.fields
        }

    def labels(self, ids: Ids) -> np.ndarray:
        return (as_array(ids) % self._num_classes).astype(np.int32)

    def digest(self) -> bytes:
        return f"{self.count} {self.shape} {self._num_classes}".encode()

    def checksums(self, ids: Ids) -> None:
        return None


class Synthetic(Named):
    word = "synthetic"

    def open(self, request: Request) -> Source:
        spec = self.spec
        num_classes, count, channels = spec.num_classes or 10, spec.num_examples or 10_000, spec.channels or 3
        whole = {
            name: Split.whole(SyntheticStore(name, n, (*request.image_size, channels), num_classes))
            for name, n in (("train", count), ("test", min(-(-count // 4), 256)))
        }
        for split in whole.values():
            split.store.fields = fields.assumed(spec)
            split.store.masks = masks.Classes.named({0: "0", 1: "1"}) if MASK in split.store.fields else None
        return Source("synthetic", whole, splits.numbered_classes(num_classes), channels)


class Digits(Named):
    """1,797 handwritten digits of 8 x 8 pixels. Every fifth of each class is for testing."""

    word = "digits"

    def open(self, request: Request) -> Source:
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = np.round(digits.images[..., None] * (255 / 16)).astype(np.uint8)
        is_test = np.zeros(len(pixels), bool)
        for digit in range(10):
            is_test[np.flatnonzero(digits.target == digit)[4::5]] = True
        whole = {
            name: Split.whole(ArrayStore(name, pixels[mask], digits.target[mask]))
            for name, mask in (("train", ~is_test), ("test", is_test))
        }
        return Source("digits", whole, splits.numbered_classes(10), channels=1)


class Npz(BuiltIn):
    @dataclasses.dataclass(frozen=True)
    class Config:
        unlabelled: Unlabelled = "refuse"
        group_key: str | None = None  # NAME, if arrays such as NAME_train say which images belong together.

    @classmethod
    def is_named_by(cls, text: str) -> bool:
        return text.lower().endswith(".npz")

    def open(self, request: Request) -> Source:
        arrays = npz.read(self.spec, request.need_labels)

        def split_of(members: np.ndarray, labels: np.ndarray) -> Split:
            pixels, crc, groups, values = arrays.parts[table.one_split(self.spec, arrays.rows, members)]
            ids, every = arrays.rows.image[members], np.full((len(pixels), *labels.shape[1:]), -1)
            every[ids] = labels
            store = ArrayStore("", pixels, every, crc)
            store.scale, store.arrays, store.fields = arrays.scale, values, fields.described(values)
            store.group_hashes = None if groups is None else table.group_hashes(groups.tolist())
            return Split.whole(store) if len(ids) == len(pixels) else Split(store, ids)

        channels = next(iter(arrays.parts.values())).pixels.shape[3]
        source = table.to_source(
            self.spec,
            arrays.rows,
            split_of,
            declared=arrays.class_names,
            multi_label=arrays.multi_label,
            channels=channels,
        )
        for name, split in source.splits.items():
            cast(ArrayStore, split.store).split = name
        return dataclasses.replace(source, repeated_ids=arrays.repeated_ids)
