"""Opens splits that are Python objects: anything with `__len__` and `__getitem__`."""

import functools
import hashlib
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image

from vit_jax import storage
from vit_jax.components import Section
from vit_jax.data import depth, fields, images, listing, order, parallel, roles, scan
from vit_jax.data.fields import MASK, Field
from vit_jax.data.sources import table
from vit_jax.data.sources.indexed import labels as labelling
from vit_jax.data.sources.indexed.items import Content, Item, Items, eight_bits
from vit_jax.data.sources.table import Column, Rows
from vit_jax.data.splits import ROLE_NAMES, Encoding, Example, Ids, Source, Split, Store, as_array
from vit_jax.errors import UserError, unknown


def open_splits(spec: Section, given: Mapping[str, Any], need_labels: bool) -> Source:
    keys = fields.wanted(spec)
    parts = [Items(name, x, spec.group_key, keys, need_labels) for name, x in _checked(spec, given).items()]
    samples = {items.split: Sample.of(items, spec.pixel_range) for items in parts}
    if MASK in keys and (varying := [name for name, each in samples.items() if not each.checksum]):
        raise UserError(
            f"The {varying[0]} split gives a different image or mask at each reading. Leave out its random"
            " transforms, and use the augment.* keys, which move a mask with its image."
        )
    described = {name: Field.of(name, (x[name] for s in samples.values() for x in s.fields)) for name in keys}
    try:
        found = labelling.find(spec, {each.items: each.labels for each in samples.values()}, need_labels)
    except UserError as error:
        if need_labels:
            raise
        has_any = any(label is not None for sample in samples.values() for label in sample.labels.values())
        rows = Rows.chain([Rows.of_split(name, np.array([*each.labels])) for name, each in samples.items()])
        found = labelling.Labelling(
            rows.noting([f"The labels are not used. {error}"] * has_any), (), False, {}
        )
    channels = {shape[2] if shape else 3 for each in samples.values() for shape in each.shapes}
    if len(channels) > 1 and max(channels) > 4:
        raise UserError(
            f"The images of {spec.source} have different numbers of channels: {sorted(channels)}."
        )

    def split_of(members: np.ndarray, labels: np.ndarray) -> Split:
        return Split.whole(IndexedStore(samples[table.one_split(spec, found.rows, members)], found, labels))

    source = table.to_source(
        spec,
        found.rows,
        split_of,
        declared=found.class_names,
        multi_label=found.multi_label,
        channels=channels.pop() if len(channels) == 1 else 3,
    )
    scale = depth.Scale.of(*(sample.extremes for sample in samples.values()), are_arrays=True)
    for name, split in source.splits.items():
        store = cast(IndexedStore, split.store)
        store.items.split, store.scale, store.fields = name, scale, described
        source = source.noting([f"The {name} split {store.why_unchecked}"] * bool(store.why_unchecked))
    return source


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
    return splits


# The store for a user's own indexed data set.


SAMPLE = 64
# The largest split that is read at each start. Local files take no bytes, since their scan is remembered.
MOST_ITEMS, MOST_BYTES = 100_000, 512 * 2**20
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

    items: Items
    labels: dict[int, object]
    shapes: set[tuple[int, ...] | None]  # None is for encoded images.
    checksum: bytes | None  # None if the images change from one reading to the next.
    mean_bytes: float
    extremes: list[depth.Extremes | None]
    fields: list[dict[str, Any]]

    @classmethod
    def of(cls, items: Items, stated: depth.PixelRange | None) -> "Sample":
        def convert(image: Content | Image.Image) -> Content:
            if isinstance(image, np.ndarray) and not stated:
                depth.refuse_normalised(image, f"An image of the {items.split} split")
            extremes.append(found := images.extremes_of(image))
            # By itself, so that the checksum does not depend on the set's range.
            return eight_bits(image, depth.Scale.of([found], are_arrays=True).keeping(stated))

        # Even steps could meet the same class every time.
        scattered = order.permute(np.arange(min(SAMPLE, items.count)), items.count, keys=0)
        ids = np.unique([0, items.count - 1, *scattered])
        labels, shapes, checksums = {}, set(), set()
        for _ in range(2):
            digest, size = hashlib.sha256(), 0
            extremes: list[depth.Extremes | None] = []
            values = []
            for id_, item in zip(ids.tolist(), items.read(ids, convert, chunk=8), strict=True):
                digest.update(encoded := _as_bytes(item.content, items.name(id_))[0])
                size += len(encoded) * (not isinstance(item.content, str) or storage.is_remote(item.content))
                labels[id_] = item.label
                values.append(item.fields)
                mask = item.fields.get(MASK)  # Its path may change.
                digest.update(fields.as_bytes(item.fields) + (mask if isinstance(mask, bytes) else b""))
                shapes.add(getattr(item.content, "shape", None))
            checksums.add(digest.digest())
        checksum = checksums.pop() if len(checksums) == 1 else None
        return cls(items, labels, shapes, checksum, size / len(ids), extremes, values)


def _checksums(items: Items) -> np.ndarray:
    """An unreadable image has 0. It is reported when it is needed, or by `data check`."""

    def as_stored(image: Content | Image.Image) -> Content:
        if isinstance(image, Image.Image):
            is_deep = depth.is_deep(image := depth.rereadable(image))
            return depth.stored_values(image) if is_deep else np.asarray(images.as_seen(image))
        return image.copy() if isinstance(image, np.ndarray) else image

    def of(item: Item) -> int | str:
        if isinstance(content := item.content, np.ndarray):
            return scan.checksum_of(content)
        if isinstance(content, str):
            return content if storage.is_remote(content) else os.path.abspath(os.path.expanduser(content))
        return 0 if isinstance(finding := scan.examine(content), str) else finding.checksum

    found = Column.of(parallel.map_ahead(of, items.read_all(as_stored), chunk=SAMPLE))
    if paths := [each for each in found.values if isinstance(each, str)]:
        root = os.path.dirname(paths[0])  # It only names what is remembered.
        files = listing.describe_all(root, paths)
        findings = scan.survey(root, files, verify=True).findings
        known: dict[int | str, int] = dict(zip(paths, findings["checksum"].tolist(), strict=True))
        found = found.map(lambda each: known.get(each, each))
    return np.array(found.values, np.uint64)[found.codes]


class IndexedStore(Store):
    opens_as_seen = True

    def __init__(self, sample: Sample, found: labelling.Labelling, labels: np.ndarray):
        """`labels` are those of all the items, or else of the sample."""
        self.items, self.count = sample.items, sample.items.count
        self.shape = next(iter(sample.shapes)) if len(sample.shapes) == 1 else None
        self._sample, self._labels, self._class_names = sample, labels, found.class_names
        self._meaning = found.meanings.get(self.items.split)
        self.labels_at_hand = self.can_stratify = len(labels) == self.count or not self._meaning

    def _numbered(self, ids: Ids, given: Sequence[object]) -> np.ndarray:
        if not self._meaning:
            return np.full(len(ids), -1, np.int32)
        plain = Column.of(labelling.plain(x, self.items, id_) for id_, x in zip(ids, given, strict=True))
        labels, room = plain.map(self._meaning), self._labels.shape[1:]
        counts = range(room[0] + 1) if room else (1,)
        if (is_odd := labels.where(lambda label: label is None or len(label) not in counts)).any():
            name, label = self.key(ids[is_odd.argmax()]), labels[is_odd.argmax()]
            raise UserError(
                f"{name} has no label, though other images have. Label it, or leave it out."
                if label is None
                else f"{name} has {len(label)} labels, unlike those read first. Set data.multi_label=True."
            )
        numbers = table.numbered(labels, self._class_names)[0]
        return (
            np.pad(numbers, [(0, 0), (0, room[0] - numbers.shape[1])], constant_values=-1)
            if room
            else numbers[:, 0]
        )

    def labels(self, ids: Ids) -> np.ndarray:
        if len(self._labels) == self.count:
            return self._labels[as_array(ids)]
        read = self.items.read(ids) if self._meaning else ()
        return self._numbered(ids, [item.label for item in read])

    def key(self, id_: int) -> str:
        return self.items.name(id_)

    def digest(self) -> bytes:
        about = f"{self.count} {self._sample.checksum!r}".encode()
        return hashlib.sha256(about + self._labels.tobytes() + self._numbers_checksum).digest()

    @functools.cached_property
    def _numbers_checksum(self) -> bytes:
        if self.why_unchecked or not self.fields.keys() - {MASK}:
            return b""
        return hashlib.sha256(
            b"".join(fields.as_bytes(item.fields) for item in self.items.read_all())
        ).digest()

    @property
    def why_unchecked(self) -> str | None:
        """Why there are no checksums."""
        if self._sample.checksum is None:
            return (
                "gives a different image at each reading, so copies and changes go unnoticed, and the run"
                " cannot be repeated exactly. Leave out its random transforms, and use the augment.* keys."
            )
        if self.count > MOST_ITEMS or self.count * self._sample.mean_bytes > MOST_BYTES:
            return (
                "is too large to read at each start, so copies are not looked for, and a resumed run compares"
                f" only {len(self._sample.labels)} of its images."
            )
        return None

    @functools.cached_property
    def _checksums(self) -> np.ndarray:
        return _checksums(self.items)

    def checksums(self, ids: Ids) -> np.ndarray | None:
        return None if self.why_unchecked else self._checksums[as_array(ids)]

    @functools.cached_property
    def _groups(self) -> np.ndarray:
        return table.group_hashes(item.group for item in self.items.read_all())

    def groups(self, ids: Ids) -> np.ndarray | None:
        return self._groups[as_array(ids)] if self.items.group_key else None

    def same_examples(self, other: Store, ids: Ids) -> np.ndarray:
        return as_array(
            ids if isinstance(other, IndexedStore) and other.items.given is self.items.given else ()
        )

    def _read(self, ids: Ids) -> tuple[list[Item], np.ndarray]:
        read = list(self.items.read(ids, functools.partial(eight_bits, scale=self.scale)))
        for id_, item in zip(ids, read, strict=True):
            for name in item.fields.keys() - {MASK}:
                item.fields[name] = self.fields[name].cast(item.fields[name], f"{self.key(id_)}[{name!r}]")
        return read, self._numbered(ids, [item.label for item in read])

    def examples(self, ids: Ids) -> Iterator[Example]:
        for start in range(0, len(ids), SAMPLE):
            read, labels = self._read(ids[start : start + SAMPLE])
            for position, (item, label) in enumerate(zip(read, labels, strict=True), start):
                yield Example(position, item.content, label, item.fields)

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
        for item in (item for item in read if isinstance(item.fields.get(MASK), str)):
            item.fields[MASK] = storage.as_path(item.fields[MASK]).read_bytes()
        return {
            **fields.as_rows(fields.stacked([item.fields for item in read])),
            "content": np.array(contents, object),
            "encoding": np.array(encodings, np.int32),
            "label": labels,
        }
