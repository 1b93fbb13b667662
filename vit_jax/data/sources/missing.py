"""Labels that stand for none, in tables and arrays alike."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from vit_jax.components import Section
from vit_jax.data import roles
from vit_jax.data.splits import NoLabels
from vit_jax.errors import UserError

WORDS = frozenset(
    {"nan", "NaN", "NAN", "inf", "NA", "N/A", "n/a", "<NA>", "null", "NULL", "None", "?", "-", "-1"}
    | {"#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}  # A spreadsheet's errors.
)


def words_for_none(spec: Section, trained: set[str]) -> frozenset[str]:
    """`trained` is the training labels. With only 1 beside it, -1 is a binary problem's other class."""
    if spec.unlabelled == "keep":
        return frozenset()
    return WORDS - {"-1"} if trained - {""} == {"-1", "1"} else WORDS


def labelled_rows(
    spec: Section,
    unlabelled: Mapping[str, Sequence[bool] | np.ndarray],
    problem: Callable[[str, int], str],
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Which rows of each split to use, and notes on the rest. `problem` describes one unlabelled row."""
    masks = {split: np.asarray(rows, bool) for split, rows in unlabelled.items()}
    if all(mask.all() for mask in masks.values()):
        raise NoLabels(f"{problem(next(iter(masks)), 0)} Nor has any other image.")
    kept, notes = {}, []
    for split, mask in masks.items():
        if mask.all() and roles.role_of(split) != "train":
            notes.append(f"The {split} split has no labels, so it is not used.")
            continue
        if mask.any() and spec.unlabelled != "skip":
            raise UserError(
                f"{problem(split, int(mask.argmax()))} That is so for {mask.sum():,} of the {len(mask):,} "
                f"{split} images. Label them, or leave them out with data.unlabelled=skip. If a word such "
                "as nan or -1 is a class, set data.unlabelled=keep. If an image may rightly have no "
                "labels, set data.multi_label=True."
            )
        if mask.any():
            notes.append(f"{mask.sum():,} {split} images have no label, and are left out.")
        kept[split] = np.flatnonzero(~mask)
    return kept, notes
