"""Finds the classes of indexed data sets, reading as few of their items as it can."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from vit_jax.components import Section
from vit_jax.data import roles
from vit_jax.data.sources.indexed.items import LABEL_KEYS, Items
from vit_jax.data.splits import Ids, NoLabels, numbered_classes
from vit_jax.errors import UserError

logger = logging.getLogger(__name__)

Label = tuple[int | str, ...] | None  # One class or several. None is a missing label.
_FEW = 1000  # Items that are quick to read, whatever reading one costs.


def plain(label: Any, items: Items, id_: int) -> Label:
    label = label.tolist() if hasattr(label, "tolist") else label
    parts = label if isinstance(label, list | tuple) else sorted(label) if isinstance(label, set) else [label]
    parts = [part.tolist() if hasattr(part, "tolist") else part for part in parts]
    if len(parts) == 1 and (parts[0] in (None, "", -1) or parts[0] != parts[0]):
        return None
    for part in parts:
        is_number = isinstance(part, int | float) and 0 <= part < 2**20 and part == int(part)
        if not is_number and not isinstance(part, str):
            raise UserError(
                f"{items.name(id_)} has the label {label!r:.80}. A label is a class's number from 0, its"
                " name, or a list of those."
            )
    return tuple(str(part) if isinstance(part, str) else int(part) for part in parts)


@dataclasses.dataclass(frozen=True)
class Numbering:
    """Turns one split's labels into the source's class numbers."""

    items: Items
    numbers: Mapping[int | str, int]
    is_hot: bool  # Whether a label has a 0 or 1 for each class.
    width: int | None  # The most labels that an image has, in multi-label data.

    def rows(self, ids: Ids, labels: Iterable[Label]) -> np.ndarray:
        padded = np.full((len(ids), self.width or 1), -1, np.int32)
        for row, (id_, label) in enumerate(zip(ids, labels, strict=True)):
            classes = _classes(label or (), self.is_hot)
            fits = len(classes) <= self.width if self.width else len(classes) == 1
            if label is None or not fits or any(each not in self.numbers for each in classes):
                raise UserError(f"{self.items.name(id_)} {self._problem(label, fits)}")
            padded[row, : len(classes)] = [self.numbers[each] for each in classes]
        return padded if self.width else padded[:, 0]

    def _problem(self, label: Label, fits: bool) -> str:
        if label is None:
            return "has no label, though other images have. Label it, or leave it out."
        if not fits:
            return (
                f"has {len(label)} labels, unlike the images that were read first. Set data.multi_label=True."
            )
        return (
            f"has the label {', '.join(map(repr, label))}, which is not among the data set's"
            f" {len(set(self.numbers.values())):,} classes. Correct its .classes, or data.num_classes."
        )


def _classes(label: tuple[int | str, ...], is_hot: bool) -> Sequence[int | str]:
    return [number for number, on in enumerate(label) if on] if is_hot else label


class _Found(NamedTuple):
    names: tuple[str, ...]  # The split's own, if it has any.
    labels: list[Label]
    is_complete: bool  # Otherwise the labels are the sample's.


class Labelling(NamedTuple):
    class_names: tuple[str, ...]
    splits: dict[str, tuple[Numbering, np.ndarray | None]]  # With every label, if they are known.
    notes: list[str]


def find(spec: Section, samples: Mapping[Items, Mapping[int, Any]], need_labels: bool) -> Labelling:
    """`samples` has some of each split's labels, by index."""
    found = {items: _offered(items, sample) for items, sample in samples.items()}
    given = tuple(dict.fromkeys(name for each in found.values() for name in each.names))
    if len(own := {each.names for each in found.values() if each.names}) == 1:
        given = own.pop()  # Two classes may have one name.
    notes = []
    for items, each in list(found.items()):
        if not each.is_complete and not _can_wait(spec, items, each, bool(given)):
            each = found[items] = _Found(each.names, _read_all(items, need_labels), True)
        if all(label is None for label in each.labels):
            if roles.role_of(items.split) == "train" or len(found) == 1:
                raise NoLabels(
                    f"The {items.split} split of {spec.source} has no labels. Each item must be"
                    ' (image, label) or {"image": ..., "label": ...}.'
                )
            notes.append(f"The {items.split} split has no labels, so it is not used.")
            del found[items]

    distinct = {label for each in found.values() for label in each.labels if label is not None}
    lengths = set(map(len, distinct))
    values = {value for label in distinct for value in label}
    is_hot = len(lengths) == 1 and max(lengths) > 1 and values <= {0, 1}
    counts = {len(_classes(label, is_hot)) for label in distinct}
    width = None if counts == {1} else max(1, *counts)
    if given or not values:
        names = given
    elif all(isinstance(value, str) for value in values):
        words = sorted(map(str, values))
        names = tuple(sorted(words, key=int) if all(map(str.isdecimal, words)) else words)
    elif any(isinstance(value, str) for value in values):
        raise UserError(f"Some labels of {spec.source} are names and others are numbers. Use one form.")
    elif all(each.is_complete for each in found.values()):
        names = numbered_classes(max(lengths) if is_hot else max(map(int, values)) + 1)
    else:
        names = numbered_classes(spec.num_classes)
        notes.append(f"There are {len(names):,} classes, as data.num_classes says.")
    if not names:
        raise NoLabels(f"Every list of labels in {spec.source} is empty.")

    by_name: dict[int | str, int] = {name: number for number, name in enumerate(names)}
    splits = {}
    for items, each in found.items():
        # A split with no images of one class numbers the rest differently, as ImageFolder does.
        order = [by_name[name] for name in each.names] if each.names not in ((), names) else range(len(names))
        numbering = Numbering(items, {**by_name, **dict(enumerate(order))}, is_hot, width)
        rows = numbering.rows(
            range(items.count) if each.is_complete else np.array([*samples[items]]), each.labels
        )
        splits[items.split] = numbering, rows if each.is_complete else None
    return Labelling(names, splits, notes)


def _is_quick(items: Items) -> bool:
    return items.count <= _FEW or type(items.given) in (list, tuple)


def _can_wait(spec: Section, items: Items, sample: _Found, has_names: bool) -> bool:
    """Whether a large split's labels can be left until its images are read."""
    if _is_quick(items):
        return False
    if all(label is None for label in sample.labels):
        return True
    if spec.multi_label or not all(label and len(label) == 1 for label in sample.labels):
        return False  # The batch needs room for the longest list.
    return has_names or bool(spec.num_classes and all(type(x[0]) is int for x in sample.labels if x))


def _read_all(items: Items, need_labels: bool) -> list[Label]:
    if not _is_quick(items):
        cure = "Give it .targets or .classes, or set data.num_classes"
        if not need_labels:
            raise NoLabels(f"Finding them would read all of the {items.split} split. {cure}.")
        logger.info(
            f"Reading all {items.count:,} {items.split} items for their labels. {cure}, to spare that."
        )
    read = items.read(range(items.count), with_images=False)
    progress = tqdm(read, total=items.count, unit=" items", disable=None, leave=False, delay=1)
    return [plain(item.label, items, id_) for id_, item in enumerate(progress)]


def _offered(items: Items, sample: Mapping[int, Any]) -> _Found:
    """What the data set says of its labels, if its items bear that out."""
    seen = [plain(label, items, id_) for id_, label in sample.items()]
    names: tuple[str, ...] = ()
    with contextlib.suppress(Exception):  # These attributes may mean something else altogether.
        names, column = items.call(lambda: _attributes(items.given))
        if column is not None and len(column) == items.count:
            labels = [plain(label, items, id_) for id_, label in enumerate(column)]
            if [labels[id_] for id_ in sample] == seen:
                return _Found(names, labels, True)
    return _Found(names, seen, len(seen) == items.count)


def _attributes(given: Any) -> tuple[tuple[str, ...], Sequence[Any] | None]:
    """The names of the classes, and all labels."""
    if hasattr(given, "dataset") and hasattr(given, "indices"):  # PyTorch's Subset.
        names, column = _attributes(given.dataset)
        return names, None if column is None else [column[int(index)] for index in given.indices]
    if getattr(given, "target_transform", None):
        return (), None
    features = getattr(given, "features", None)
    if isinstance(features, Mapping) and (key := next((key for key in LABEL_KEYS if key in features), None)):
        feature = getattr(features[key], "feature", features[key])
        return tuple(getattr(feature, "names", ())), given.with_format(None)[key][:]
    # torchvision's ImageNet has several names for each class.
    names = tuple(str(x[0] if isinstance(x, tuple) else x) for x in getattr(given, "classes", ()))
    found: Any = getattr(given, "targets", getattr(given, "labels", None))
    return names, found.tolist() if hasattr(found, "tolist") else found
