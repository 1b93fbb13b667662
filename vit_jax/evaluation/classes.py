"""Finds which of a model's classes each class of a data set is."""

import collections
import difflib
import functools
import importlib.util
import logging
import pathlib
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from vit_jax.errors import UserError
from vit_jax.weights.bundle import Weights

log = logging.getLogger(__name__)


@functools.cache
def imagenet_ids() -> tuple[str, ...]:
    """ImageNet's 1,000 WordNet ids in class order, read from TFDS's files without importing it."""
    spec = importlib.util.find_spec("tensorflow_datasets")
    path = pathlib.Path(str(spec and spec.origin)).parent / "datasets/imagenet2012/labels.txt"
    return tuple(path.read_text().split())


def _named_labels(weights: Weights) -> tuple[str, ...]:
    """Hugging Face calls classes LABEL_0, LABEL_1, ... when nobody has named them."""
    labels = weights.labels or ()
    return () if all(re.fullmatch(r"LABEL_\d+", label) for label in labels) else labels


def has_imagenet_head(weights: Weights) -> bool:
    """A head of 1,000 classes that are not named is taken to be ImageNet's."""
    first = (*_named_labels(weights), "tench")[0].casefold()
    return weights.num_classes == 1000 and ("tench" in first or first in ("n01440764", "0"))


def _fold(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFKC", name).casefold())).strip()


def match_classes(names: Sequence[str], weights: Weights, where: str = "the data") -> np.ndarray:
    """The model's class for each of `names`, which may be any of its classes in any order.

    A name matches a label exactly, or but for case and separators, or as one of its comma-separated
    synonyms. ImageNet's WordNet ids and class numbers work too.
    """
    labels = _named_labels(weights)
    if tuple(names) == labels:  # Even if two classes share a name, as ImageNet's cranes do.
        return np.arange(len(names))
    exact, folded, synonyms = (collections.defaultdict[str, set[int]](set) for _ in range(3))
    for index, label in enumerate(labels):
        exact[label].add(index)
        folded[_fold(label)].add(index)
        for synonym in label.split(","):
            synonyms[_fold(synonym)].add(index)
    if has_imagenet_head(weights):
        exact.update({wordnet_id: {index} for index, wordnet_id in enumerate(imagenet_ids())})
    found = [exact[name] or folded[_fold(name)] or synonyms[_fold(name)] for name in names]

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
