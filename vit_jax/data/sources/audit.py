"""Refuses splits that would give a misleading score, and says what was understood of a source."""

import difflib
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from vit_jax.components import Section
from vit_jax.data import roles
from vit_jax.data.depth import PixelRange
from vit_jax.data.sources import doubts
from vit_jax.data.splits import Source, Split, count_labels
from vit_jax.errors import UserError

_LABELS: weakref.WeakKeyDictionary[Split, np.ndarray] = weakref.WeakKeyDictionary()


def class_counts(source: Source, role: str) -> np.ndarray | None:
    """The images of each class in a split, unless counting them would read a whole large data set."""
    split = source.splits.get(role)
    if not (source.labelled and split and split.store.labels_at_hand):
        return None
    if split not in _LABELS:
        try:
            _LABELS[split] = split.labels().reshape(split.count, -1)
        except UserError:  # Whoever needs a damaged file will say so.
            return None
    return count_labels(_LABELS[split], source.num_classes)


def overlaps(source: Source) -> dict[str, int]:
    """How many examples each two splits have in common, if any, as in {"train/validation": 12}."""
    counts = {}
    for (role, split), (other_role, other) in itertools.combinations(source.splits.items(), 2):
        ids, shared = split.ids, split.store.same_examples(other.store, other.ids)
        inside = (
            (ids.start <= shared) & (shared < ids.stop) if isinstance(ids, range) else np.isin(shared, ids)
        )
        counts[f"{role}/{other_role}"] = int(inside.sum())
    return {pair: count for pair, count in counts.items() if count}


def check_splits(source: Source, spec: Section, idle: Sequence[str]) -> None:
    """`idle` names the source's splits that have no role."""
    for pair, count in overlaps(source).items():
        role, other = pair.split("/")
        cure = f"Part them, as in data.train_split='train[:90%]' data.{other}_split='train[90%:]'."
        if role == "validation":
            cure = "Give no validation split, and one is held out of the training images."
        raise UserError(
            f"{count:,} of the {source.splits[other].count:,} {other} images of {source.name} are in its "
            f"{role} split too, so their score would be no fair test. {cure}"
        )
    for name in idle:
        if (role := roles.role_of(name) or "") in source.splits and role not in roles.requested(spec):
            raise UserError(
                f"{source.name} has a split {name!r} that would not be used. Add it with "
                f"{roles.setting(f'{role}_split', f'{role}+{name}')}, or do without it with "
                f"data.{role}_split={role}."
            )


def check_labels(source: Source, spec: Section) -> Source:
    """For training on the labels."""
    if (trained := class_counts(source, "train")) is None:
        return source
    labels = np.sort(_LABELS[source.splits["train"]], axis=1)
    if (labels == labels[0]).all():
        raise UserError(
            f"Every training image of {source.name} has the same label(s), "
            f"{_names(source, labels[0][labels[0] >= 0].tolist(), 5)}, so there is nothing to learn. Give "
            "images of at least two classes, each in its folder, or choose a column with data.label_key."
        )
    found = (class_counts(source, role) for role in ("validation", "test"))
    held = sum((counts for counts in found if counts is not None), np.zeros_like(trained))
    if len(labels) >= 10 and np.count_nonzero((trained == 1) & (held == 0)) > 0.9 * len(labels):
        doubt = (
            f"Nearly every training image of {source.name} is a class of its own, as if labelled by its id"
        )
        doubts.settle(spec, [f"{doubt} or a caption. Choose a column with data.label_key. {doubts.ACCEPT}"])
    if not (absent := np.flatnonzero((held > 0) & (trained == 0)).tolist()):
        return source
    note = f"{source.name} has no training images of {_names(source, absent, 10)}, so those count as wrong."
    unscored = [source.class_names[n] for n in np.flatnonzero((held == 0) & (trained > 0))]
    words = [source.class_names[n] for n in absent[:20] if not any(map(str.isdigit, source.class_names[n]))]
    if 4 * held[absent].sum() >= held.sum() or any(
        difflib.get_close_matches(x, unscored, 1, 0.8) for x in words
    ):
        doubts.settle(
            spec, [f"{note} Is a class spelt in two ways, or sorted into one split? {doubts.ACCEPT}"]
        )
    return source.noting([note])


def check_groups(source: Source, spec: Section) -> None:
    """Only the user knows whether images that share an id may be parted."""
    is_parted = sum(split.store is source.splits["train"].store for split in source.splits.values()) > 1
    if is_parted and source.repeated_ids and not spec.group_key:
        raise UserError(
            f"Several images of {source.name} have the same {' or '.join(map(repr, source.repeated_ids))}, "
            "and some of them would be held out while the rest are trained on. Keep them on one side with "
            f"{roles.setting('group_key', source.repeated_ids[0])}, or set data.group_key=none."
        )


def _names(source: Source, classes: list[int], most: int) -> str:
    more = f" and {len(classes) - most:,} more" if len(classes) > most else ""
    return ", ".join(repr(source.class_names[n]) for n in classes[:most]) + more


def understood(source: Source, used_range: PixelRange | None = None) -> list[str]:
    """Lines for the start-up summary and `data check`. `used_range` may come from a run's weights."""
    lines = list(source.notes)
    if source.held_out:
        lines.append("The validation split is held out of the training images, since the source has none.")
    lines += [
        f"{split.count:,} {role} images, such as {split.key_of(0)}, are left out: each has a copy, or a "
        "member of its group, among the held-out images."
        for role, split in source.left_out
    ]
    if source.labelled:
        several = "; an image may have several" * source.multi_label
        lines.append(f"Classes: {_names(source, list(range(source.num_classes)), 5)}{several}.")
    if masks := next(iter(source.splits.values())).store.masks:
        more = f" and {len(masks.names) - 10:,} more" * (len(masks.names) > 10)
        ignored = f" Ignored: {', '.join(masks.ignored)}." * bool(masks.ignored)
        lines.append(f"The masks' classes: {', '.join(masks.names[:10])}{more}.{ignored}")
    role = next(iter(source.splits))
    if (counts := class_counts(source, role)) is not None:
        largest, smallest = (_names(source, [int(n)], 1) for n in (counts.argmax(), counts.argmin()))
        lines.append(
            f"In {role}, every class has {counts.max():,} images."
            if largest == smallest
            else f"In {role}, the largest class is {largest} with {counts.max():,} images, and the smallest "
            f"is {smallest} with {counts.min():,}."
        )
    if pixel_range := used_range or source.pixel_range:
        lines.append(
            f"In pixels of more than 8 bits, {pixel_range[0]:g} is black and {pixel_range[1]:g} white."
        )
    return lines


def record(
    source: Source, used_range: PixelRange | None = None, cautions: Sequence[str] = ()
) -> dict[str, Any]:
    """For summary.json and `data check --json`."""
    return {
        "understood": understood(source, used_range),
        "cautions": list(cautions),
        "overlap": overlaps(source),
        "left_out": sum(split.count for _, split in source.left_out),
    }
