"""Finds which of a model's classes each class of a data set is."""

import difflib
import logging
from collections.abc import Sequence

import numpy as np

from vit_jax.errors import UserError
from vit_jax.weights.bundle import Weights
from vit_jax.weights.classes import candidates, has_imagenet_head, imagenet_ids, named_labels

__all__ = ["has_imagenet_head", "imagenet_ids", "match_classes"]

log = logging.getLogger(__name__)


def match_classes(names: Sequence[str], weights: Weights, where: str = "the data") -> np.ndarray:
    """The model's class for each of `names`, which may be any of its classes in any order.

    A name matches a label exactly, or but for case and separators, or as one of its comma-separated
    synonyms. ImageNet's WordNet ids and class numbers work too.
    """
    labels = named_labels(weights)
    if tuple(names) == labels:  # Even if two classes share a name, as ImageNet's cranes do.
        return np.arange(len(names))
    found = candidates(names, weights)

    if not all(found):
        # Where the model's own names are numbers, another number is another class and not a position.
        numbers = all(name.isdecimal() and int(name) < weights.num_classes for name in names)
        if numbers and not (labels and all(label.isdecimal() for label in labels)):
            log.info(f"The classes of {where} are numbers, so taking them as the model's class numbers.")
            return np.array([int(name) for name in names])
        if not labels and len(names) == weights.num_classes:
            log.warning(f"The weights do not name their classes; taking them to be in the order of {where}.")
            return np.arange(len(names))
        missing = [name for name, indices in zip(names, found, strict=True) if not indices]
        raise _unmatched(missing, labels, weights, where)
    for name, indices in zip(names, found, strict=True):
        if len(indices) > 1:
            choices = " or ".join(f"{labels[index]!r} (class {index})" for index in sorted(indices))
            raise UserError(
                f"The class {name!r} of {where} could be {choices}. Use the full name, or name every class "
                "by its number."
            )
    return np.array([min(indices) for indices in found])


def _unmatched(missing: Sequence[str], labels: Sequence[str], weights: Weights, where: str) -> UserError:
    shown = ", ".join(map(repr, missing[:5])) + (", ..." if len(missing) > 5 else "")
    nearest = difflib.get_close_matches(missing[0], labels, n=1)
    known = f"has {', '.join(map(repr, labels[:10]))}{', ...' if len(labels) > 10 else ''}"
    return UserError(
        f"{len(missing):,} class(es) of {where} are unknown to {weights.origin or 'the model'}: {shown}. "
        f"The model {known if labels else f'has {weights.num_classes:,} classes with no names'}. "
        + (f"Is {missing[0]!r} its {nearest[0]!r}? " if nearest else "")
        + "Rename them, or score the model's features on new classes with --protocol=fewshot, knn or linear."
    )
