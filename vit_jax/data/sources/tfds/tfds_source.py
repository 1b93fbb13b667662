"""TFDS data sets that have been prepared, as TFRecord or ArrayRecord. Nothing is downloaded."""

import dataclasses
import functools
import hashlib
import math
import os
import re
import shlex
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from vit_jax.components import Count, Section, Width
from vit_jax.data import depth, fields, images, listing, order
from vit_jax.data.libraries import tensorflow, unconverted
from vit_jax.data.sources.arrays import ArrayStore
from vit_jax.data.sources.base import BuiltIn, Layout, Request
from vit_jax.data.sources.packed import inventory
from vit_jax.data.sources.tfds import records, tfds_builders
from vit_jax.data.sources.tfds.schema import Schema
from vit_jax.data.splits import (
    ROLE_NAMES,
    Example,
    Ids,
    Source,
    Split,
    Store,
    as_array,
)
from vit_jax.errors import UserError, unknown

_SHUFFLE_BYTES = 2 * 2**30
_DECODED_BYTES = 256 * 2**20  # Small images of one shape, such as CIFAR's, are decoded once up to this.
_PARSE_BATCH = 256
_FEW_RECORDS = 100_000  # Whose labels take a few seconds to read.
_SAMPLED_RECORDS, _STRETCHES = 256, 8  # Read to see whether the stored order is random.
_REMOTE_READS = 4  # Of that many records each, at once.


class TfdsStore(Store):
    def __init__(self, info: Any, split: str, schema: Schema, shuffle_buffer: int | None):
        self._shards = records.Shards(info.splits[split].file_instructions)
        self._schema, self.fields, self.masks = schema, schema.fields, schema.masks
        self._identity = f"{info.full_name} {info.description} {int(info.dataset_size)} {schema.identity()}"
        self._shuffle_buffer = shuffle_buffer
        self.count = self._shards.count
        self.remote = self._shards.remote
        # Two splits joined, as in "train+validation", are not one random order.
        self._said_to_be_shuffled = not info.disable_shuffling and "+" not in split
        self.whole = self  # The split that this is a slice of.
        self.labels_at_hand = not self.remote and self.count <= _FEW_RECORDS and self._is_small()
        self.scale = depth.Scale(applied=schema.prepared_range)
        self._records: records.ArrayRecords | records.HeldRecords | None = None
        if info.file_format is not None and info.file_format.value == "array_record":
            self._records = records.ArrayRecords(self._shards)
        elif self._is_small():
            self._records = records.HeldRecords(self._shards)
        self.random_access = self._records is not None
        self.contiguous = isinstance(self._records, records.ArrayRecords)
        self.stores_pictures = not (schema.derived and schema.derived.image)
        self._decoded: ArrayStore | None = None

    @property
    def _buffer(self) -> int:
        return self._shuffle_buffer or max(int(_SHUFFLE_BYTES / self._shards.record_bytes), 1)

    @property
    def mixes_poorly(self) -> bool:
        return not self.random_access and self._buffer < self.count

    def _is_small(self) -> bool:
        return self.count * self._shards.record_bytes <= records.IN_MEMORY_BYTES

    @property
    def shuffled(self) -> bool:  # type: ignore[override]
        return self._said_to_be_shuffled and not self.whole.is_grouped

    @functools.cached_property
    def is_grouped(self) -> bool:
        """Whether neighbouring records share classes. Metadata written for foreign files does not say."""
        if len(self._schema.class_names) < 2 or not self._schema.check_order:
            return False
        spread = np.arange(_STRETCHES) * self.count // _STRETCHES
        # In a stream, only the start of a file is quick to reach.
        at_hand = spread if self.random_access else self._shards.starts[self._shards.locate(spread)[0]]
        for starts in (at_hand, spread):
            length = _SAMPLED_RECORDS // len(set(starts))
            ids = np.unique(np.minimum(np.add.outer(starts, np.arange(length)), self.count - 1))
            try:
                labels = self.labels(ids).reshape(len(ids), -1)[:, 0]
            except UserError:
                if self.remote:
                    raise
                return False  # Whoever needs a damaged file will say so.
            if len(set(labels)) > 1:
                break
        return order.is_grouped(labels)

    def key(self, id_: int) -> str:
        return self._shards.key(id_)

    def same_examples(self, other: Store, ids: Ids) -> np.ndarray:
        assert isinstance(other, TfdsStore)
        return self._shards.translate(other._shards, ids)

    @functools.cached_property
    def _checksums(self) -> np.ndarray | None:
        return self._schema.checksums.of(self._shards)

    def checksums(self, ids: Ids) -> np.ndarray | None:
        return None if self._checksums is None else self._checksums[as_array(ids)]

    def find(self, keys: Collection[str]) -> np.ndarray:
        return self._shards.find(keys)

    def digest(self) -> bytes:
        return hashlib.sha256((self._identity + self._shards.describe()).encode()).digest()

    def stamp(self) -> object:
        return self.digest(), listing.describe_all("", self._shards.paths)

    def rows(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        assert self._records is not None
        return {"record": self._records.read(ids)}

    def parse(self, row: dict[str, Any]) -> dict[str, Any]:
        return self._schema.parse(row["record"])

    def stream(self, ids: Ids, *, seed: int, skip: int) -> Any:
        return records.shuffled(self._shards, ids, seed=seed, skip=skip, buffer=self._buffer)

    def _parsed(self, ids: Ids, decode: bool = False) -> Iterator[dict[str, np.ndarray]]:
        """Batches of index, content, label and fields."""
        tf = tensorflow()
        if not len(ids):
            return
        if not self.random_access:
            rows = records.in_order(self._shards, ids)
        else:
            self.rows(as_array(ids[:1]))  # A missing file is better reported from here than from a graph.

            def read(index: Any) -> dict[str, Any]:
                record = tf.numpy_function(
                    lambda at: self.rows(as_array(ids[at[0] : at[-1] + 1]))["record"],
                    [index],
                    tf.string,
                    stateful=False,
                )
                return {"index": index, "record": tf.ensure_shape(record, [None])}

            stretches = tf.data.Dataset.range(len(ids)).batch(_PARSE_BATCH)
            rows = stretches.map(unconverted(read), _REMOTE_READS if self.remote else None).unbatch()

        def parse(row: dict[str, Any]) -> dict[str, Any]:
            from vit_jax.data.augment import crops

            example = self.parse(row)
            content = (
                crops.decode(example, self.picture, self._schema.channels) if decode else example["content"]
            )
            return {**example, "index": row["index"], "content": content}

        yield from records.iterate(rows.map(unconverted(parse), _PARSE_BATCH).batch(_PARSE_BATCH))

    def as_arrays(self) -> ArrayStore | None:
        shape = self._schema.fixed_shape
        if self._decoded or not shape or not self.random_access or self._schema.derived or self.fields:
            return self._decoded
        if self.count * math.prod(shape) <= _DECODED_BYTES:
            pixels, labels = np.empty((self.count, *shape), np.uint8), []
            for batch in self._plain_pngs() or self._parsed(range(self.count), decode=True):
                pixels[batch["index"]] = batch["content"]
                labels.append(batch["label"])
            self._decoded = ArrayStore("decoded", pixels, np.concatenate(labels), checksum=0)
        return self._decoded

    def _plain_pngs(self) -> Iterator[dict[str, np.ndarray]] | None:
        """Decoded batches, if every image is a PNG with the data set's channels, as in CIFAR and MNIST.

        Choosing a decoder for each tiny image takes longer than decoding it.
        """
        tf, channels = tensorflow(), self._schema.channels
        # This holds every record at once, and other features can be far larger than the image.
        if self._schema.multi_label or self.remote or not self.count or not self._is_small():
            return None
        contents, labels = self._schema.parse_all(self.rows(np.arange(self.count))["record"])
        kind = b"\x08\x00" if channels == 1 else b"\x08\x02"  # The header's depth and colour type.
        if not all(content[:2] == b"\x89P" and content[24:26] == kind for content in contents):
            return None
        rows = tf.data.Dataset.from_tensor_slices(contents)
        # One call at a time would wait for a thread to wake for every image.
        decoded = rows.map(unconverted(lambda content: tf.io.decode_png(content, channels)), _PARSE_BATCH)
        parts = np.split(np.arange(self.count), range(_PARSE_BATCH, self.count, _PARSE_BATCH))
        return (
            {"index": index, "content": pixels, "label": labels[index]}
            for index, pixels in zip(parts, records.iterate(decoded.batch(_PARSE_BATCH)), strict=True)
        )

    def labels(self, ids: Ids) -> np.ndarray:
        schema = self._schema
        if (
            len(ids)
            and self.random_access
            and self.labels_at_hand
            and not (schema.multi_label or schema.derived)
        ):
            return schema.parse_all(self.rows(as_array(ids))["record"])[1]
        batches = [(batch["index"], batch["label"]) for batch in self._parsed(ids)]
        if not batches:
            return np.empty(0, np.int32)
        index, labels = map(np.concatenate, zip(*batches, strict=True))
        return labels[np.argsort(index)]

    def examples(self, ids: Ids) -> Iterator[Example]:
        for batch in self._parsed(ids):
            values = fields.from_rows(batch)
            each = (fields.at(values, row) for row in range(len(batch["index"])))
            yield from map(Example, batch["index"].tolist(), batch["content"], batch["label"], each)

    def picture(self, content: bytes) -> images.Picture:
        # TFDS defines its pixels without EXIF rotation, and published figures rest on that.
        picture = images.open_image(content, upright=False, pixel_range=self.pixel_range)
        if self._schema.derived and self._schema.derived.image:
            pixels = self._schema.derived.image(images.to_array(picture, self._schema.channels))
            return np.asarray(pixels, np.uint8)
        return picture


def open_tfds(spec: Section, folder: str | None, need_labels: bool) -> Source:
    """Opens `tfds:NAME`, or the data set whose files are in `folder`."""
    info = tfds_builders.open_prepared(spec, folder).info
    if info.file_format is not None and info.file_format.value not in ("tfrecord", "array_record"):
        raise UserError(
            f"{spec.source} is stored as {info.file_format.value}. Prepare it as tfrecord or array_record."
        )
    schema = Schema(info, spec, need_labels)
    asked = [text for text in (spec.train_split, spec.validation_split, spec.test_split) if text]
    stores, notes = {}, []
    usual = [name for name in info.splits if any(name in names for names in ROLE_NAMES.values())]
    for name in dict.fromkeys([*(usual or info.splits), *asked]):
        for part in name.split("+"):
            if (base := re.sub(r"\[.*\]$", "", part.strip())) not in (*info.splits, "all"):
                raise unknown(f"split of {spec.source}", base, info.splits)
        try:
            stores[name] = TfdsStore(info, name, schema, spec.shuffle_buffer)
        except UserError:
            raise
        except (ValueError, AssertionError, KeyError) as error:
            raise UserError(f"{name!r} is not a split of {spec.source}: {error}") from None
    for name in set(ROLE_NAMES["test"]) & set(stores) - set(asked):
        if schema.class_names and not schema.multi_label and _withholds_labels(stores[name]):
            notes.append(f"The {name} split has no labels, so it is not used.")
            del stores[name]
    if schema.is_deep:
        first = (store.examples(range(min(store.count, 256))) for store in stores.values())
        scale = depth.Scale.of(*((images.extremes_of(each.content) for each in some) for some in first))
        for store in stores.values():
            store.scale = scale
    sliced = {name: name.partition("[")[0] for name in stores if "[" in name and "+" not in name}
    for name, base in sliced.items():
        stores[name].whole = stores.get(base) or TfdsStore(info, base, schema, None)
    # Holdouts and epochs with random access shuffle for themselves. Slices and streams cannot.
    at_risk = [
        store
        for name, store in stores.items()
        if name in sliced or (name in (spec.train_split, *ROLE_NAMES["train"]) and store.mixes_poorly)
    ]
    doubt = (
        f"The records of {spec.source} are stored in the order of their classes, so a slice such as "
        "train[:90%] takes whole classes, and a large TFRecord split is poorly shuffled. Write them in a "
        f"random order with `vit-jax data prepare {shlex.quote(spec.source)} --layout=accept --out=DIR`, or "
        "go on as they are with data.layout=accept."
    )
    return Source(
        spec.source,
        {name: Split.whole(store) for name, store in stores.items()},
        schema.class_names,
        schema.channels,
        schema.multi_label,
        notes=(schema.describe(), *notes),
        doubts=(doubt,) * any(store.whole.is_grouped for store in at_risk),
    )


def _withholds_labels(store: TfdsStore) -> bool:
    """ImageNet's test split, like those of other competitions, has -1 for every label."""
    return store.count > 0 and bool((store.labels(range(min(store.count, 8))) < 0).all())


class Tfds(BuiltIn):
    """`tfds:NAME`, a data set's own folder, or a folder that holds one."""

    @dataclasses.dataclass(frozen=True)
    class Config:
        data_dir: str | None = None  # The folder where TFDS keeps its data sets.
        label_key: str | None = None  # The feature with the label, or a derived label.
        max_labels: Width = 32  # The most labels that one example of a multi-label data set may have.
        # Examples per host in the shuffle buffer, for TFRecord. None holds 2 GiB of them.
        shuffle_buffer: Count | None = None
        layout: Layout = "auto"  # `plain` takes the names of folders and columns literally.

    @classmethod
    def is_named_by(cls, text: str) -> bool:
        return text.startswith("tfds:")

    @classmethod
    def is_at_path(cls, text: str) -> bool:
        return not cls.is_named_by(text)

    @classmethod
    def recognises(cls, request: Request) -> bool:
        return cls.is_named_by(request.name) or bool(_prepared_in(request))

    def open(self, request: Request) -> Source:
        if self.is_named_by(request.name):
            return open_tfds(self.spec, None, request.need_labels)
        if len(found := _prepared_in(request)) > 1:
            raise UserError(
                f"{request.name} holds several TFDS data sets. Name one: {', '.join(found[:10])}."
            )
        return open_tfds(self.spec, str(request.path / found[0]), request.need_labels)


def _prepared_in(request: Request) -> list[str]:
    """The data sets' folders, relative to the request's."""
    if request.is_folder and all((request.path / x).exists() for x in ("dataset_info.json", "features.json")):
        return [""]
    pictures, others = request.listed
    if pictures or inventory.at(request):  # Hugging Face writes a dataset_info.json too.
        return []
    return [os.path.dirname(file.path) for file in others if file.path.endswith("/dataset_info.json")]
