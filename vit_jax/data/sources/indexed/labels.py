"""Finds the classes of indexed data sets, reading as few of their items as it can."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vit_jax.components import Section
from vit_jax.data.sources import table
from vit_jax.data.sources.indexed.items import LABEL_KEYS, Items
from vit_jax.data.sources.table import Column, Label, Rows
from vit_jax.data.splits import NoLabels, numbered_classes
from vit_jax.errors import UserError

logger = logging.getLogger(__name__)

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


def _classes(label: Label, is_hot: bool, own: Sequence[str] = ()) -> Label:
    """`is_hot` is for a 0 or 1 for each class. `own` is the names of a split that has its own numbers."""
    if label and is_hot:
        label = tuple(number for number, on in enumerate(label) if on)
    return label and tuple(own[x] if isinstance(x, int) and x < len(own) else x for x in label)


class _Found(NamedTuple):
    names: tuple[str, ...]  # The split's own, if it has any.
    ids: np.ndarray  # All, or only the sample's.
    labels: Column[Label]


class Labelling(NamedTuple):
    rows: Rows  # Those whose labels are known by now. `image` counts within each split.
    class_names: tuple[str, ...]
    multi_label: bool
    meanings: Mapping[str, Callable[[Label], Label]]  # By split: the classes that a `plain` label stands for.


def find(spec: Section, samples: Mapping[Items, Mapping[int, Any]], need_labels: bool) -> Labelling:
    """`samples` has some of each split's labels, by index."""
    found = {items: _offered(items, sample) for items, sample in samples.items()}
    names = tuple(dict.fromkeys(name for each in found.values() for name in each.names))
    if len(own := {each.names for each in found.values() if each.names}) == 1:
        names = own.pop()  # Two classes may have one name.
    for items, each in found.items():
        if len(each.ids) < items.count and not _can_wait(spec, items, each.labels.values, bool(names)):
            found[items] = _Found(each.names, np.arange(items.count), _read_all(items, need_labels))
    distinct = {label for each in found.values() for label in each.labels.values if label is not None}
    lengths, values = set(map(len, distinct)), {value for label in distinct for value in label}
    is_hot = len(lengths) == 1 and max(lengths) > 1 and values <= {0, 1}
    # A split with no images of one class numbers the rest differently, as ImageFolder does.
    meanings = {
        items.split: functools.partial(_classes, is_hot=is_hot, own=each.names * (each.names != names))
        for items, each in found.items()
    }
    every = Rows.chain(
        [Rows.of_split(x.split, each.ids, each.labels.map(meanings[x.split])) for x, each in found.items()]
    )

    def problem(row: int) -> str:
        form = 'Each item must be (image, label) or {"image": ..., "label": ...}.'
        return f"{every.split[row]}[{every.image[row]}] has no label. {form}"

    rows = table.labelled(spec, every, True, problem, has_cells=False)
    is_lazy = any(len(each.ids) < x.count and x.split in rows.split.values for x, each in found.items())
    if not names and len(set(map(type, values))) > 1:
        raise UserError(f"Some labels of {spec.source} are names and others are numbers. Use one form.")
    if not names and is_lazy:
        names = numbered_classes(spec.num_classes)
        rows = rows.noting([f"There are {len(names):,} classes, as data.num_classes says."])
    elif not names and is_hot:
        names = numbered_classes(max(lengths))
    multi_label = any(len(label or ()) != 1 for label in rows.labels.values)
    return Labelling(rows, table.numbered(rows.labels, names)[1], multi_label, meanings)


def _is_quick(items: Items) -> bool:
    return items.count <= _FEW or type(items.given) in (list, tuple)


def _can_wait(spec: Section, items: Items, sample: Sequence[Label], has_names: bool) -> bool:
    """Whether a large split's labels can be left until its images are read."""
    if _is_quick(items) or items.group_key:
        return False
    if all(label is None for label in sample):
        return True
    if spec.multi_label or not all(label and len(label) == 1 for label in sample):
        return False  # The batch needs room for the longest list.
    return has_names or bool(spec.num_classes and all(type(x[0]) is int for x in sample if x))


def _read_all(items: Items, need_labels: bool) -> Column[Label]:
    if not _is_quick(items):
        cure = "Give it .targets or .classes, or set data.num_classes"
        if not need_labels:
            raise NoLabels(f"Finding them would read all of the {items.split} split. {cure}.")
        logger.info(
            f"Reading all {items.count:,} {items.split} items for their labels. {cure}, to spare that."
        )
    return Column.of(plain(item.label, items, id_) for id_, item in enumerate(items.read_all()))


def _offered(items: Items, sample: Mapping[int, Any]) -> _Found:
    """What the data set says of its labels, if its items bear that out."""
    seen = [plain(label, items, id_) for id_, label in sample.items()]
    names: tuple[str, ...] = ()
    with contextlib.suppress(Exception):  # These attributes may mean something else altogether.
        names, column = items.call(lambda: _attributes(items.given))
        if column is not None and len(column) == items.count:
            labels = [plain(label, items, id_) for id_, label in enumerate(column)]
            if [labels[id_] for id_ in sample] == seen:
                return _Found(names, np.arange(items.count), Column.of(labels))
    return _Found(names, np.array([*sample]), Column.of(seen))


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
