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
from vit_jax.data import depth, images, order
from vit_jax.data.libraries import tensorflow, tensorflow_datasets, unconverted
from vit_jax.data.sources.arrays import ArrayStore
from vit_jax.data.sources.base import BuiltIn, Layout, Request
from vit_jax.data.sources.packed import inventory
from vit_jax.data.sources.tfds import checksums, records, tfds_builders, vtab
from vit_jax.data.splits import (
    ROLE_NAMES,
    Encoding,
    Example,
    Ids,
    NoLabels,
    Source,
    Split,
    Store,
    as_array,
    numbered_classes,
)
from vit_jax.errors import UserError, unknown

_SHUFFLE_BYTES = 2 * 2**30
_DECODED_BYTES = 256 * 2**20  # Small images of one shape, such as CIFAR's, are decoded once up to this.
_PARSE_BATCH = 256
_FEW_RECORDS = 100_000  # Whose labels take a few seconds to read.
_SAMPLED_RECORDS, _STRETCHES = 256, 8  # Read to see whether the stored order is random.
_REMOTE_READS = 4  # Of that many records each, at once.


class Schema:
    """Where a data set's records keep the image and the label."""

    def __init__(self, info: Any, spec: Section, need_labels: bool):
        tfds = tensorflow_datasets()
        self._features = dict(_leaves(info.features))
        self._specs = info.features.tf_example_spec
        self._name = spec.source
        self.check_order = spec.layout != "plain"
        supervised = [key for key in (info.supervised_keys or ())[:2] if isinstance(key, str)]
        pictures = [
            key
            for key, (feature, listed) in self._features.items()
            if isinstance(feature, tfds.features.Image) and not listed
        ]
        if not pictures:
            raise UserError(f"{spec.source} has no image feature. It has: {', '.join(self._features)}.")
        self._image_key = next(key for key in ("image", *supervised, *pictures) if key in pictures)
        image = self._features[self._image_key][0]
        self.channels = 1 if image.shape[-1] == 1 else 3
        self.is_deep = image.np_dtype != np.uint8
        self._plain = image.np_dtype == np.uint8 and image.shape[-1] in (1, 3)
        self.fixed_shape = tuple(image.shape) if self._plain and None not in image.shape else None
        self.derived: vtab.DerivedLabel | None = None
        self._label_key = self._choose_label(spec, supervised, need_labels)
        self.multi_label = self._label_key is not None and self._features[self._label_key][1]
        metadata = {} if info.metadata is None else dict(info.metadata.items())  # `items` loads it.
        self._max_labels = int(metadata.get("max_labels", spec.max_labels))
        self.prepared_range = tuple(metadata.get("pixel_range", ())) or None
        self.class_names = self._class_names(spec)
        self.checksums = checksums.Checksums(info)

    def _choose_label(self, spec: Section, supervised: list[str], need_labels: bool) -> str | None:
        tfds = tensorflow_datasets()
        whole_numbers = [
            key
            for key, (feature, _) in self._features.items()
            if feature.shape == () and np.issubdtype(feature.np_dtype, np.integer)
        ]
        if spec.label_key in whole_numbers:
            return spec.label_key
        if spec.label_key:
            known = vtab.DERIVED_LABELS
            usable = [name for name, label in known.items() if set(label.features) <= set(self._specs)]
            if spec.label_key not in usable:
                raise unknown(f"data.label_key for {spec.source}", spec.label_key, whole_numbers + usable)
            self.derived = known[spec.label_key]
            return None
        classes = [k for k in whole_numbers if isinstance(self._features[k][0], tfds.features.ClassLabel)]
        usual = [key for key in (*supervised[1:], "label", "labels") if key in whole_numbers]
        key = next(iter(usual or (classes if len(classes) == 1 else [])), None)
        if need_labels and key is None:
            choices = f" Set data.label_key to one of: {', '.join(whole_numbers)}." if whole_numbers else ""
            raise NoLabels(f"{spec.source} has no feature that is plainly its label.{choices}")
        return key if need_labels or key in classes else None

    def _class_names(self, spec: Section) -> tuple[str, ...]:
        if self.derived:
            return numbered_classes(self.derived.num_classes)
        if self._label_key is None:
            return ()
        feature = self._features[self._label_key][0]
        if getattr(feature, "num_classes", None):
            return tuple(feature.names)
        if not spec.num_classes:
            raise UserError(
                f"{spec.source} does not say how many classes {self._label_key!r} has. Set data.num_classes."
            )
        return numbered_classes(spec.num_classes)

    def describe(self) -> str:
        label = self._label_key or (self.derived and ", ".join(self.derived.features))
        return f"Features: images {self._image_key!r}{f'; labels {label!r}' if label else ''}."

    def identity(self) -> str:
        return f"{self._image_key} {self._label_key} {self.derived and self.derived.features}"

    def parse(self, record: Any) -> dict[str, Any]:
        tf = tensorflow()
        label_keys = self.derived.features if self.derived else [self._label_key] if self._label_key else []
        values = tf.io.parse_single_example(
            record, {k: self._specs[k] for k in (self._image_key, *label_keys)}
        )
        content = values[self._image_key]
        encoding = tf.constant(int(Encoding.OTHER))
        if self._plain and not (self.derived and self.derived.image):
            start = tf.strings.substr(content, 0, 2)
            matches = tf.cast(tf.equal(start, [b"\xff\xd8", b"\x89P"]), tf.int32)
            encoding = tf.reduce_sum(matches * [int(Encoding.JPEG), int(Encoding.PNG)])
        return {"content": content, "encoding": encoding, "label": self._label(values)}

    def parse_all(self, serialised: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The encoded images and the labels of many records, each with at most one stored label."""
        tf = tensorflow()
        specs = {key: self._specs[key] for key in (self._image_key, self._label_key) if key}
        whole = tf.data.Dataset.from_tensors(serialised)
        (values,) = records.iterate(whole.map(unconverted(lambda part: tf.io.parse_example(part, specs))))
        labels = values[self._label_key] if self._label_key else np.full(len(serialised), -1)
        return values[self._image_key], labels.astype(np.int32)

    def _label(self, values: dict[str, Any]) -> Any:
        tf = tensorflow()
        if rule := self.derived:

            def compute(*arrays: np.ndarray) -> np.int32:
                return np.int32(rule.label(dict(zip(rule.features, arrays, strict=True))))

            inputs = [values[key] for key in rule.features]
            return tf.ensure_shape(tf.numpy_function(compute, inputs, tf.int32, stateful=False), [])
        if self._label_key is None:
            return tf.constant(-1)
        label = tf.cast(values[self._label_key], tf.int32)
        if not self.multi_label:
            return label
        spare = self._max_labels - tf.size(label)
        message = f"An example of {self._name} has more than {self._max_labels} labels: raise data.max_labels"
        with tf.control_dependencies([tf.debugging.Assert(spare >= 0, [message])]):
            return tf.ensure_shape(tf.pad(label, [[0, spare]], constant_values=-1), [self._max_labels])


def _leaves(feature: Any, key: str = "", listed: bool = False) -> Iterator[tuple[str, tuple[Any, bool]]]:
    """Each feature by its path, and whether it is inside a sequence."""
    kinds = tensorflow_datasets().features
    if isinstance(feature, kinds.Sequence):
        yield from _leaves(feature.feature, key, True)
    elif isinstance(feature, kinds.FeaturesDict):
        for name, child in feature.items():
            yield from _leaves(child, f"{key}/{name}" if key else name, listed)
    else:
        yield key, (feature, listed)


class TfdsStore(Store):
    def __init__(self, info: Any, split: str, schema: Schema, shuffle_buffer: int | None):
        self._shards = records.Shards(info.splits[split].file_instructions)
        self._schema = schema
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

    def rows(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        assert self._records is not None
        return {"record": self._records.read(ids)}

    def parse(self, row: dict[str, Any]) -> dict[str, Any]:
        return self._schema.parse(row["record"])

    def stream(self, ids: Ids, *, seed: int, skip: int) -> Any:
        return records.shuffled(self._shards, ids, seed=seed, skip=skip, buffer=self._buffer)

    def _parsed(self, ids: Ids, decode: bool = False) -> Iterator[dict[str, np.ndarray]]:
        """Batches of index, content and label."""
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
            return {"index": row["index"], "content": content, "label": example["label"]}

        yield from records.iterate(rows.map(unconverted(parse), _PARSE_BATCH).batch(_PARSE_BATCH))

    def as_arrays(self) -> ArrayStore | None:
        shape = self._schema.fixed_shape
        if self._decoded or not shape or not self.random_access or self._schema.derived:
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
            yield from map(Example, batch["index"].tolist(), batch["content"], batch["label"])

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
