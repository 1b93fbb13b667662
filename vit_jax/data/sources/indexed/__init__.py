"""Opens splits that are Python objects: anything with `__len__` and `__getitem__`."""

import hashlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vit_jax import storage
from vit_jax.components import Section
from vit_jax.data import images, order, parallel, roles, scan
from vit_jax.data.sources.indexed import labels
from vit_jax.data.sources.indexed import labels as labelling
from vit_jax.data.sources.indexed.items import Content, Item, Items
from vit_jax.data.splits import ROLE_NAMES, Encoding, Example, Ids, Source, Split, Store, as_array
from vit_jax.errors import UserError, unknown


def open_splits(spec: Section, given: Mapping[str, Any], need_labels: bool) -> Source:
    given = _checked(spec, given)
    # An object that is given twice has one store, so that the overlap is seen.
    first = {name: next(other for other in given if given[other] is given[name]) for name in given}
    parts = [Items(name, given[name], spec.pixel_range) for name in dict.fromkeys(first.values())]
    samples = {items: Sample.of(items) for items in parts}
    try:
        found = labels.find(spec, {items: sample.labels for items, sample in samples.items()}, need_labels)
    except UserError as error:
        if need_labels:
            raise
        has_any = any(label is not None for sample in samples.values() for label in sample.labels.values())
        found = labels.Labelling((), {}, [f"The labels are not used. {error}"] if has_any else [])
    stores = {
        items.split: IndexedStore(items, sample, *found.splits.get(items.split, (None, None)))
        for items, sample in samples.items()
        if items.split in found.splits or not found.class_names
    }
    return Source(
        spec.source,
        {name: Split.whole(stores[first[name]]) for name in given if first[name] in stores},
        found.class_names,
        _channels(spec, {shape[2] if shape else 3 for each in samples.values() for shape in each.shapes}),
        multi_label=any(numbering.width for numbering, _ in found.splits.values()),
        notes=tuple(found.notes),
        cautions=tuple(
            f"The {items.split} split gives a different image each time that an item is read. So this run"
            " cannot be repeated or resumed exactly, and other images would not be noticed on resuming."
            " Leave out its random transforms, and use the augment.* keys."
            for items, sample in samples.items()
            if sample.checksum is None
        ),
    )


def _checked(spec: Section, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise UserError(
            f'The data of {spec.source} must be a dict of splits, such as {{"train": ..., "test": ...}},'
            f" but its type is {type(given).__name__}."
        )
    named, splits = roles.named(spec), {str(name): x for name, x in given.items() if x is not None}
    if stray := [name for name in splits if not roles.role_of(name) and name.casefold() not in named]:
        raise UserError(f"{unknown('split', stray[0], ROLE_NAMES)} Rename it, or leave it out.")
    if not splits:
        raise UserError(f'The data of {spec.source} has no splits. Give at least "train".')
    names = {old: new for old, new in roles.split_names(spec, splits).items() if "+" not in new}
    return {names.get(name, name): x for name, x in splits.items()}


def _channels(spec: Section, seen: set[int]) -> int:
    if len(seen) > 1 and max(seen) > 4:
        raise UserError(f"The images of {spec.source} have different numbers of channels: {sorted(seen)}.")
    return seen.pop() if len(seen) == 1 else 3


# The store for a user's own indexed data set.


SAMPLE = 64
# tf.data carries images of any size as bytes. An array's pixels are followed by its shape and this mark.
_MARK = b"vit-jax pixels"
_SHAPE = struct.Struct("<3I")


def _as_bytes(content: Content, name: str) -> tuple[bytes, Encoding]:
    if isinstance(content, np.ndarray):
        return content.tobytes() + _SHAPE.pack(*content.shape) + _MARK, Encoding.OTHER
    name = f"{name}, {content}," if isinstance(content, str) else name
    try:
        with images.opened(content) as (image, file):
            file.seek(0)
            return file.read(), scan.encoding(image, file)
    except images.UnreadableImage as error:
        raise images.UnreadableImage(name, error.reason) from None


class Sample(NamedTuple):
    """What a few examples show of a split."""

    labels: dict[int, object]
    shapes: set[tuple[int, ...] | None]  # None is for encoded images.
    checksum: bytes | None  # None if the images change from one reading to the next.

    @classmethod
    def of(cls, items: Items) -> "Sample":
        # Even steps could meet the same class every time.
        scattered = order.permute(np.arange(min(SAMPLE, items.count)), items.count, keys=0)
        ids = np.unique([0, items.count - 1, *scattered])
        labels, shapes, checksums = {}, set(), set()
        for _ in range(2):
            digest = hashlib.sha256()
            for id_, (content, label) in zip(ids.tolist(), items.read(ids, chunk=8), strict=True):
                digest.update(_as_bytes(content, items.name(id_))[0])
                labels[id_] = label
                shapes.add(getattr(content, "shape", None))
            checksums.add(digest.digest())
        return cls(labels, shapes, checksums.pop() if len(checksums) == 1 else None)


class IndexedStore(Store):
    opens_as_seen = True

    def __init__(
        self, items: Items, sample: Sample, numbering: labelling.Numbering | None, labels: np.ndarray | None
    ):
        """Without `numbering` there are no labels. Without `labels` they are known only by reading items."""
        self.count = items.count
        self.shape = next(iter(sample.shapes)) if len(sample.shapes) == 1 else None
        self.labels_at_hand = self.can_stratify = labels is not None or numbering is None
        self._items, self._sample, self._numbering, self._labels = items, sample, numbering, labels

    def _numbered(self, ids: Ids, labels: Sequence[object]) -> np.ndarray:
        if not self._numbering:
            return np.full(len(ids), -1, np.int32)
        pairs = zip(ids, labels, strict=True)
        return self._numbering.rows(ids, (labelling.plain(label, self._items, id_) for id_, label in pairs))

    def labels(self, ids: Ids) -> np.ndarray:
        if self._labels is not None:
            return self._labels[as_array(ids)]
        read = self._items.read(ids, with_images=False) if self._numbering else ()
        return self._numbered(ids, [item.label for item in read])

    def key(self, id_: int) -> str:
        return self._items.name(id_)

    def digest(self) -> bytes:
        sampled = self._sample.labels
        labels = (
            self._numbered(np.array([*sampled]), [*sampled.values()])
            if self._labels is None
            else self._labels
        )
        return hashlib.sha256(f"{self.count} {self._sample.checksum!r}".encode() + labels.tobytes()).digest()

    def _read(self, ids: Ids) -> tuple[list[Item], np.ndarray]:
        read = list(self._items.read(ids))
        return read, self._numbered(ids, [item.label for item in read])

    def examples(self, ids: Ids) -> Iterator[Example]:
        for start in range(0, len(ids), SAMPLE):
            read, labels = self._read(ids[start : start + SAMPLE])
            yield from map(Example, range(start, len(ids)), (item.content for item in read), labels)

    def picture(self, content: Content) -> images.Picture:
        if isinstance(content, np.ndarray):
            return content
        if isinstance(content, bytes) and content.endswith(_MARK):
            size = len(content) - len(_MARK) - _SHAPE.size
            return np.frombuffer(content, np.uint8, size).reshape(_SHAPE.unpack_from(content, size))
        try:
            return images.open_image(content, pixel_range=self.pixel_range)
        except images.UnreadableImage as error:  # Callers name the example, which does not say its path.
            where = f"({content}) " if isinstance(content, str) else ""
            raise images.UnreadableImage("An image", where + error.reason) from None

    def rows(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        read, labels = self._read(ids)

        def load(row: int) -> tuple[bytes, Encoding]:
            return _as_bytes(read[row].content, self.key(ids[row]))

        paths = [item.content for item in read if isinstance(item.content, str)]
        remote, rows = any(map(storage.is_remote, paths)), range(len(ids))
        contents, encodings = zip(
            *(parallel.map_ahead(load, rows, remote=remote) if paths else map(load, rows)), strict=True
        )
        return {
            "content": np.array(contents, object),
            "encoding": np.array(encodings, np.int32),
            "label": labels,
        }
