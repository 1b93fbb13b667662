"""Finds which of a head's classes each class of a data set is."""

import collections
import dataclasses
import difflib
import functools
import importlib.util
import pathlib
import re
import unicodedata
from collections.abc import Container, Sequence

import numpy as np

from vit_jax.errors import UserError
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files.tensors import some

ORDERS = {
    "sorted": "the names sorted as text, as by torchvision's ImageFolder",
    "numbers": "each name is its class's number",
    "data": "the data's own order",
}


def class_choices(orders: Container[str] = ORDERS) -> str:
    usual = [f"#classes={order} ({meaning}), " for order, meaning in ORDERS.items() if order in orders]
    return f"{''.join(usual)}#classes=NAME,NAME,... or #classes=FILE (with a name on each line)"


def with_classes(weights: Weights, classes: str | tuple[str, ...]) -> Weights:
    """`classes` is their names, or one of `ORDERS`. A lone logit is for the second of two classes."""
    if isinstance(classes, str):
        return dataclasses.replace(weights, labels=None, class_order=classes)
    is_binary = (weights.num_classes, len(classes)) == (1, 2)
    return dataclasses.replace(weights, labels=classes[1:] if is_binary else classes)


@functools.cache
def imagenet_ids() -> tuple[str, ...]:
    """ImageNet's 1,000 WordNet ids in class order, read from TFDS's files without importing it."""
    spec = importlib.util.find_spec("tensorflow_datasets")
    path = pathlib.Path(str(spec and spec.origin)).parent / "datasets/imagenet2012/labels.txt"
    return tuple(path.read_text().split())


def named_labels(weights: Weights) -> tuple[str, ...]:
    """Hugging Face calls classes LABEL_0, LABEL_1, ... when nobody has named them."""
    labels = weights.labels or ()
    return () if all(re.fullmatch(r"LABEL_\d+", label) for label in labels) else labels


def has_imagenet_head(weights: Weights) -> bool:
    """A head of 1,000 classes that are not named is taken to be ImageNet's."""
    first = (*named_labels(weights), "tench")[0].casefold()
    return weights.num_classes == 1000 and ("tench" in first or first in ("n01440764", "0"))


def _fold(name: str) -> str:
    return " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFKC", name).casefold())).strip()


def candidates(names: Sequence[str], weights: Weights) -> list[set[int]]:
    """The classes of the head that each name could be.

    A name matches a label exactly, or but for case and separators, or as one of its comma-separated
    synonyms. ImageNet's WordNet ids work too.
    """
    exact, folded, synonyms = (collections.defaultdict[str, set[int]](set) for _ in range(3))
    for index, label in enumerate(named_labels(weights)):
        exact[label].add(index)
        folded[_fold(label)].add(index)
        for synonym in label.split(","):
            synonyms[_fold(synonym)].add(index)
    if has_imagenet_head(weights):
        exact.update({wordnet_id: {index} for index, wordnet_id in enumerate(imagenet_ids())})
    return [exact[name] or folded[_fold(name)] or synonyms[_fold(name)] for name in names]


def match_classes(
    names: Sequence[str], weights: Weights, where: str = "the data", cure: str = ""
) -> list[int]:
    """The head's class for each of `names`, which may be any of its classes in any order."""
    labels, origin, count = named_labels(weights), weights.origin or "the model", weights.num_classes
    if tuple(names) == labels:  # Even if two classes share a name, as ImageNet's cranes do.
        return list(range(count))
    if all(found := candidates(names, weights)) and not weights.class_order:
        for name, indices in zip(names, found, strict=True):
            if len(indices) > 1:
                choices = " or ".join(f"{labels[index]!r} (class {index})" for index in sorted(indices))
                raise UserError(
                    f"The class {name!r} of {where} could be {choices}. Use the full name, or name every"
                    " class by its number."
                )
        return [min(indices) for indices in found]

    orders: dict[str, list[int]] = {}
    if len(names) == count:
        ranks = {name: rank for rank, name in enumerate(sorted(names))}
        orders = {"sorted": [ranks[name] for name in names], "data": list(range(count))}
    if all(name.isdecimal() and len(name) < 10 and int(name) < count for name in names):
        orders["numbers"] = numbers = [int(name) for name in names]
        # A head with no names may have been trained on these very folders, which put 10 before 2.
        is_clear = (
            not all(label.isdecimal() for label in labels) if labels else orders.get("sorted") == numbers
        )
        if is_clear and not weights.class_order:
            return numbers
    if weights.class_order in orders:
        return orders[weights.class_order]

    missing = [name for name, indices in zip(names, found, strict=True) if not indices] or names
    has = some([*map(repr, labels)], 10) or f"{count:,} classes with no names"
    nearest = [f" Is {missing[0]!r} its {x!r}?" for x in difflib.get_close_matches(missing[0], labels, n=1)]
    raise UserError(
        f"{len(missing):,} class(es) of {where} are unknown to {origin}: {some([*map(repr, missing)], 5)}."
        f" The model has {has}.{''.join(nearest)} Rename them, or state the head's classes by adding to"
        f" the end of its location: {class_choices(orders)}. {cure}".rstrip()
    )


def columns_to_keep(weights: Weights, names: Sequence[str], count: int, cure: str = "") -> list[int]:
    """The head's column for each of the data's `count` classes. `names` is empty if they have none."""
    weights.require("features", "head")
    if not names and count == weights.num_classes:
        return list(range(count))
    names, cure = names or [*map(str, range(count))], cure or "Or set keep_head=False."
    columns = match_classes(names, weights, cure=cure)
    uses = collections.Counter(columns)
    if odd := [repr(name) for name, column in zip(names, columns, strict=True) if uses[column] > 1]:
        raise UserError(f"The data's classes {some(odd, 8)} share a class of the head. Rename them. {cure}")
    return columns


def for_classes(weights: Weights, names: Sequence[str] | None, count: int, cure: str) -> Weights:
    """With a head for the data's `count` classes, which are matched by name. `cure` ends a refusal.

    `names` is None in a plan, which has not opened the data and needs only the head's shape.
    """
    if names is None:
        columns = [index % weights.num_classes for index in range(count)]
    else:
        columns = columns_to_keep(weights, names, count, cure)
    head = {name: np.take(x, columns, axis=-1) for name, x in weights.params["head"].items()}
    labels = weights.labels and tuple(weights.labels[column] for column in columns)
    return dataclasses.replace(
        weights, params={**weights.params, "head": head}, labels=labels, frequencies=None
    )
