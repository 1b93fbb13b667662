"""What was understood of a source, and the signs that it was misread or will give a misleading score."""

import collections
import itertools
import unicodedata
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from vit_jax.data.depth import PixelRange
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


def cautions(source: Source) -> Iterator[str]:
    for pair, count in overlaps(source).items():
        role, other = pair.split("/")
        yield (
            f"{count:,} of the {source.splits[other].count:,} {other} images of {source.name} are in its "
            f"{role} split too, so their score is no fair test. Choose slices that do not overlap."
        )
    spellings = collections.defaultdict(list)
    for name in dict.fromkeys(source.class_names):
        spellings[unicodedata.normalize("NFKC", name).casefold().strip(".,;:'\"") or name].append(name)
    # Cat beside cat is usually a slip, but A and a are two letters.
    if twins := [", ".join(names) for names in spellings.values() if len(names) > 1]:
        yield f"{source.name} has classes that are spelt nearly alike: {'; '.join(twins[:5])}."
    if (trained := class_counts(source, "train")) is None:
        return
    held = [counts for role in ("validation", "test") if (counts := class_counts(source, role)) is not None]
    if held and (absent := np.flatnonzero((np.sum(held, axis=0) > 0) & (trained == 0)).tolist()):
        yield (
            f"{source.name} has no training images of {_names(source, absent, 10)}, so those held-out "
            "images can only count as wrong. Is a class spelt in two ways, or are the splits sorted by class?"
        )
    labels = np.sort(_LABELS[source.splits["train"]], axis=1)
    if len(labels) > 1 and (labels == labels[0]).all():
        yield (
            f"Every training image of {source.name} has the same label(s), "
            f"{_names(source, labels[0][labels[0] >= 0].tolist(), 5)}, so there is nothing to learn and any "
            "score will be perfect. Check the class folders, or choose the column with data.label_key."
        )
    elif len(labels) >= 10 and np.count_nonzero(trained == 1) > 0.9 * len(labels):
        yield (
            f"Nearly every training image of {source.name} is a class of its own. If the labels are ids, "
            "captions or measurements, choose another column with data.label_key."
        )


def _names(source: Source, classes: list[int], most: int) -> str:
    more = f" and {len(classes) - most:,} more" if len(classes) > most else ""
    return ", ".join(repr(source.class_names[n]) for n in classes[:most]) + more


def understood(source: Source, used_range: PixelRange | None = None) -> list[str]:
    """Lines for the start-up summary and `data check`. `used_range` may come from a run's weights."""
    lines = list(source.notes)
    if source.held_out:
        lines.append("The validation split is held out of the training images, since the source has none.")
    if source.labelled:
        several = "; an image may have several" * source.multi_label
        lines.append(f"Classes: {_names(source, list(range(source.num_classes)), 5)}{several}.")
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


def record(source: Source, used_range: PixelRange | None = None) -> dict[str, Any]:
    """For summary.json and `data check --json`."""
    return {
        "understood": understood(source, used_range),
        "cautions": list(source.cautions),
        "overlap": overlaps(source),
    }
