"""Turns what packs say of their images into splits, one list of classes, and numbers."""

import collections
import logging
import posixpath
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vit_jax import limits
from vit_jax.components import Section
from vit_jax.data.sources import folders
from vit_jax.data.sources.packed.index import Index
from vit_jax.data.sources.packed.inventory import Pack
from vit_jax.data.sources.table import _by_number as by_number
from vit_jax.data.splits import NoLabels, numbered_classes, pad_labels
from vit_jax.errors import UserError

logger = logging.getLogger(__name__)

Indexed = Sequence[tuple[Pack, Index]]


class Labelling(NamedTuple):
    rows: dict[str, list[int]]  # Of each split, counting through the images of all the packs.
    labels: np.ndarray  # For every row.
    class_names: tuple[str, ...]
    notes: Sequence[str] = ()
    cautions: Sequence[str] = ()


def is_missing(label: Any) -> bool:
    return label is None or label == "" or label == -1


def assign(spec: Section, indexed: Indexed) -> Labelling:
    if any(index.labels is not None for _, index in indexed) or indexed[0][0].is_parquet:
        (rows, values), remarks = _as_given(indexed), ((), ())
    else:
        rows, values, remarks = _by_folder(spec, indexed)
    if all(map(is_missing, values)):
        if fields := sorted({field for _, index in indexed for field in index.fields}):
            logger.warning(
                "Found no labels. If one of these is the label, use --label_key: %s.", ", ".join(fields)
            )
        return Labelling(rows, np.full(len(values), -1, np.int32), (), *remarks)
    for split, members in list(rows.items()):
        unlabelled = [row for row in members if is_missing(values[row])]
        if len(unlabelled) == len(members) and split == "test":
            logger.info("Not using the test split, which has no labels.")
            del rows[split]
        elif unlabelled:
            raise UserError(
                f"{len(unlabelled):,} of the {len(members):,} {split} images have no label, or the label -1, "
                f"such as {_name(indexed, unlabelled[0])}. Remove them, or choose another --label_key."
            )
    return Labelling(rows, *_number(indexed, values), *remarks)


def _as_given(indexed: Indexed) -> tuple[dict[str, list[int]], list[Any]]:
    rows: dict[str, list[int]] = collections.defaultdict(list)
    values: list[Any] = []
    for pack, index in indexed:
        rows[pack.role or "train"] += range(len(values), len(values) + len(index.names))
        values += index.labels or [None] * len(index.names)
    return dict(rows), values


def _by_folder(spec: Section, indexed: Indexed) -> tuple[dict[str, list[int]], list[Any], Any]:
    """As if the archives were unpacked. With several, one that has no folders is a class, as cat.tar."""
    by_role: dict[str | None, dict[int, str]] = collections.defaultdict(dict)
    series_in = collections.Counter(role for role, _ in {(pack.role, pack.series) for pack, _ in indexed})
    count, classes = 0, []
    for pack, index in indexed:
        is_class = series_in[pack.role] > 1 and not any("/" in name for name in index.names)
        classes += [pack.name] * is_class
        for name in index.names:
            by_role[pack.role][count] = posixpath.join(pack.stem * is_class, name)
            count += 1
    if classes:
        logger.info("Taking each archive that has no folders, such as %s, as a class.", classes[0])
    found = by_role.pop(None, {})
    for role, files in by_role.items():
        found |= dict(zip(files, folders.as_split([*files.values()], str(role)), strict=True))
    paths, places = [*found.values()], np.array([*found])
    try:
        read = folders.labelled_only(spec, folders.read(spec, paths, need_labels=True), paths, True)
    except NoLabels:
        read = folders.read(spec, paths, need_labels=False)
    values: list[Any] = [None] * count
    for place, label in zip(places[read.image], read.labels.at(), strict=True):
        values[place] = label and label[0]
    rows = {split: places[read.image[members]].tolist() for split, members in read.split.groups().items()}
    return rows, values, (read.notes, read.doubts)


def _number(indexed: Indexed, values: list[Any]) -> tuple[np.ndarray, tuple[str, ...]]:
    multi_label = any(isinstance(value, list) for value in values)
    given: set[int | str] = set()
    for row, value in enumerate(values):
        each = value if isinstance(value, list) else () if is_missing(value) else (value,)
        if not all(isinstance(label, int | str) for label in each) or len(set(each)) < len(each):
            raise UserError(
                f"The label of {_name(indexed, row)} is {str(value)[:80]}. A label is a whole number, a "
                "name, or a list of different ones. Choose another --label_key."
            )
        given.update(each)
    number: dict[Any, int]
    if any(isinstance(label, str) for label in given):
        texts = set(map(str, given))
        numeric = all(text.isascii() and text.isdigit() for text in texts)
        names = tuple(sorted(texts, key=by_number if numeric else None))
        places = {name: place for place, name in enumerate(names)}
        number = {label: places[str(label)] for label in given}
    else:
        declared = _declared_names(indexed)
        limit = len(declared) or limits.CLASSES.most
        if stray := [label for label in given if not 0 <= int(label) < limit]:
            raise UserError(
                f"{indexed[0][0].path} or a file beside it has the label {stray[0]}, but classes are "
                f"numbered from 0 to {limit - 1:,}. Choose another --label_key."
            )
        names = declared or numbered_classes(max(map(int, given), default=0) + 1)
        number = {label: int(label) for label in given}
    if not multi_label:
        return np.fromiter((number.get(value, -1) for value in values), np.int32), names
    lists = (value if isinstance(value, list) else [] if is_missing(value) else [value] for value in values)
    return pad_labels([[number[label] for label in each] for each in lists]), names


def _declared_names(indexed: Indexed) -> tuple[str, ...]:
    declaring = [(pack, index.class_names) for pack, index in indexed if index.class_names]
    if not declaring:
        return ()
    first, names = declaring[0]
    for pack, others in declaring:
        if others != names:
            raise UserError(f"{first.path} and {pack.path} list different classes. Prepare them separately.")
    # TFDS keeps one name a line and refuses two alike, as ImageNet's cranes (a bird and a machine) may be.
    names = [" ".join(name.split()) or str(place) for place, name in enumerate(names)]
    uses = collections.Counter(names)
    return tuple(name if uses[name] == 1 else f"{name} ({place})" for place, name in enumerate(names))


def _name(indexed: Indexed, row: int) -> str:
    for pack, index in indexed:
        if row < len(index.names):
            return f"{index.names[row]} in {pack.path}"
        row -= len(index.names)
    raise IndexError(row)
