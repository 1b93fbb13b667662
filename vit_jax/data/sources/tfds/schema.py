"""Finds the image and the label among a TFDS data set's features, and parses them from its records."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vit_jax.components import Section
from vit_jax.data import fields, masks
from vit_jax.data.fields import MASK, Field
from vit_jax.data.libraries import tensorflow, tensorflow_datasets, unconverted
from vit_jax.data.sources.tfds import checksums, records, vtab
from vit_jax.data.splits import Encoding, NoLabels, numbered_classes
from vit_jax.errors import UserError, unknown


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
        prepared = metadata.get("mask_classes") if MASK in fields.wanted(spec) else None
        self.masks = masks.Classes.named(dict(enumerate(prepared))) if prepared else None
        self._field_keys = {name: self._field_key(spec, name) for name in fields.wanted(spec)}
        self.fields = {name: self._field(name, key) for name, key in self._field_keys.items()}

    def _field_key(self, spec: Section, name: str) -> str:
        def suits(feature: Any, listed: bool) -> bool:
            is_image = isinstance(feature, tensorflow_datasets().features.Image)
            is_numeric = (
                not is_image and np.dtype(feature.np_dtype).kind in "buif" and None not in feature.shape
            )
            return not listed and (is_image if name == MASK else is_numeric)

        usable = [key for key, found in self._features.items() if suits(*found) and key != self._image_key]
        for key in (fields.PREFIX + name, fields.wanted(spec)[name]):
            if key in usable:
                return key
        raise fields.missing(spec, name, (key.removeprefix(fields.PREFIX) for key in usable))

    def _field(self, name: str, key: str) -> Field:
        feature = self._features[key][0]
        return Field.of(name, () if name == MASK else [np.zeros(feature.shape, feature.np_dtype)])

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
        keys = "".join(f" {key}" for key in self._field_keys.values())
        return f"{self._image_key} {self._label_key} {self.derived and self.derived.features}{keys}"

    def parse(self, record: Any) -> dict[str, Any]:
        tf = tensorflow()
        label_keys = self.derived.features if self.derived else [self._label_key] if self._label_key else []
        keys = self._image_key, *label_keys, *self._field_keys.values()
        values = tf.io.parse_single_example(record, {key: self._specs[key] for key in keys})
        content = values[self._image_key]
        encoding = tf.constant(int(Encoding.OTHER))
        if self._plain and not (self.derived and self.derived.image):
            start = tf.strings.substr(content, 0, 2)
            matches = tf.cast(tf.equal(start, [b"\xff\xd8", b"\x89P"]), tf.int32)
            encoding = tf.reduce_sum(matches * [int(Encoding.JPEG), int(Encoding.PNG)])
        found = {name: self._parse_field(name, values[key]) for name, key in self._field_keys.items()}
        return {
            "content": content,
            "encoding": encoding,
            "label": self._label(values),
            **fields.as_rows(found),
        }

    def _parse_field(self, name: str, stored: Any) -> Any:
        if name == MASK:
            return stored
        value = self._features[self._field_keys[name]][0].decode_example(stored)
        return tensorflow().cast(
            tensorflow().reshape(value, self.fields[name].shape), self.fields[name].dtype
        )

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
