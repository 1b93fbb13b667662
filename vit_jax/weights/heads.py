"""Whether weights can classify and which classes, and their head as other libraries read it."""

import collections
import dataclasses
import difflib
import functools
import importlib.util
import pathlib
import re
import unicodedata
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from vit_jax.errors import UserError
from vit_jax.weights import layout
from vit_jax.weights.bundle import Doubt, Weights
from vit_jax.weights.files.tensors import Tensors, some


def has_head(weights: Weights) -> bool:
    return "head" in weights.params and bool(np.any(weights.params["head"]["kernel"]))


def without_head(weights: Weights) -> Weights:
    params = {"backbone": weights.params["backbone"]}
    spec, doubts = weights.spec.replace(pre_logits=0), tuple(x for x in weights.doubts if x.use != "head")
    return dataclasses.replace(weights, spec=spec, params=params, labels=None, doubts=doubts)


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


def require_head(weights: Weights, *other_uses: str) -> None:
    """Refuses weights whose predictions would mean nothing. Google's 21k releases have a zeroed head."""
    if has_head(weights):
        return weights.require("features", "head", *other_uses)
    zeroed = "has a head of zeros, which gives every image the same scores"
    reason = zeroed if weights.num_classes else "has no classification head"
    reason += "".join(f", and {doubt.problem}" for doubt in weights.doubts if doubt.use == "head")
    raise UserError(
        f"{weights.origin or 'This model'} {reason}. "
        "Fine-tune it (`vit-jax train --config=finetune --config.init_from=...`), or use its features "
        "(`vit-jax embed`, `vit-jax eval --protocol=fewshot`)."
    )


# A head that a user's own module put on a backbone. The file does not show which pooling it chose.


def with_users_layers(
    weights: Weights, head: tuple[str, dict[str, np.ndarray]] | None, unplaced: Sequence[str]
) -> Weights:
    if head:
        joined = dataclasses.replace(weights, params={**weights.params, "head": head[1]})
        if (pools := _pools(joined)) and not weights.num_classes:
            problem = f"does not say what its linear layer {head[0]!r} reads"
            return joined.doubting(Doubt("head", ("pool",), problem, _pool_choices(pools)))
        unplaced = [head[0]]
    problem = f"does not say how {some(unplaced, 12)} and the backbone are joined"
    cure = f"#ignore={','.join(unplaced)} (to read the backbone alone, with its own head if it has one)"
    return weights.doubting(Doubt("head", (), problem, cure)) if unplaced else weights


_POOLS = {
    "token": "the class token",
    "patch_mean": "the mean of the patches",
    "token_and_mean": "the class token beside the mean of the patches",
    "token_and_distillation": "the class and distillation tokens",
    "mean": "the mean of all places",
    "attention": "the attention pooling",
    "pooler": "the pooler's output",
}
FEATURES_POOL = Doubt("features", ("pool",), "does not say how it pools", "#pool=token or #pool=patch_mean")


def _pool_choices(pools: Sequence[str]) -> str:
    return " or ".join(f"#pool={pool} ({_POOLS[pool]})" for pool in pools)


def _pools(weights: Weights) -> list[str]:
    """The ways of reading the backbone that fit the head."""
    spec = weights.spec
    if not spec.is_transformer:
        bare = layout.variable_shapes(spec.replace(pre_logits=0), weights.preprocessing, 1)
        widths = {"mean": bare["params"]["head"]["kernel"].shape[0]}
    else:
        pools = ["token", "patch_mean"] if spec.has_class_token else [spec.pool, "mean"]
        pools += ["token_and_mean"] * (spec.has_class_token and not spec.projection)
        widths = {pool: spec.replace(pool=pool).pooled_width for pool in pools}
    widths |= {"pooler": spec.pre_logits} if spec.pre_logits else {}
    inputs = len(weights.params["head"]["kernel"]) if weights.num_classes else 0
    if spec.is_transformer and spec.distillation_token and inputs in (0, spec.width, 2 * spec.width):
        widths["token_and_distillation"] = inputs  # A narrow head reads their mean, as timm's features do.
    return [pool for pool, width in widths.items() if inputs in (0, width)]


def with_pool(weights: Weights, pool: str) -> Weights:
    if pool not in (pools := _pools(weights)):
        raise UserError(f"#pool={pool} does not fit {weights.origin}. It takes {_pool_choices(pools)}.")
    if pool == "pooler" or not weights.spec.is_transformer:
        return weights
    spec, params = weights.spec.replace(pool=pool), dict(weights.params)
    if any(doubt.keys == ("pool",) for doubt in weights.doubts):  # Otherwise the head is known to read it.
        spec, _ = spec.replace(pre_logits=0), params.pop("pre_logits", None)
    if pool != "attention":
        params["backbone"] = {name: x for name, x in params["backbone"].items() if name != "attention_pool"}
    weights = dataclasses.replace(weights, spec=spec, params=params)
    if weights.num_classes and len(params["head"]["kernel"]) < (spec.pre_logits or spec.pooled_width):
        return _with_kernel(weights, np.tile(params["head"]["kernel"], (2, 1)) / 2)
    return weights


# Finds which of a head's classes each class of a data set is.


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


# Rewrites a linear head for a library that reads a ViT's tokens in another way. The logits stay the same.


# The poolings that join two vectors, and the pooling that gives each of the two alone.
_HALVES = {"token_and_mean": ("token", "patch_mean"), "token_and_distillation": ("token", None)}


def holds_read_out(joined: str, pool: str) -> bool:
    """Whether a head on the pooling `joined` can do whatever one on `pool` does."""
    return pool == joined or pool in _HALVES.get(joined, ())


def widened(weights: Weights, joined: str) -> Weights:
    """With a head that reads `joined`, and gives the other half of it no weight."""
    if weights.spec.pool == joined:
        return weights
    kernel = np.asarray(weights.params["head"]["kernel"])
    halves = [kernel if pool == weights.spec.pool else np.zeros_like(kernel) for pool in _HALVES[joined]]
    return _with_kernel(weights, np.concatenate(halves), pool=joined)


def narrowed(weights: Weights, pool: str) -> Weights:
    """Undoes `widened`, unless the other half has been trained since."""
    if not weights.num_classes or pool not in (halves := _HALVES.get(weights.spec.pool, ())):
        return weights
    kernels = np.split(weights.params["head"]["kernel"], 2)
    kept = kernels.pop(halves.index(pool))
    return weights if kernels[0].any() else _with_kernel(weights, kept, pool=pool)


def _with_kernel(weights: Weights, kernel: np.ndarray, **changes: Any) -> Weights:
    params = {**weights.params, "head": {**weights.params["head"], "kernel": kernel}}
    return dataclasses.replace(weights, spec=weights.spec.replace(**changes), params=params)


def projection_as_head(weights: Weights) -> Weights:
    """Makes one linear layer of the projection and the head, if there is one."""
    if not weights.spec.projection:
        return weights
    backbone = dict(weights.params["backbone"])
    kernel = np.asarray(backbone.pop("projection")["kernel"], np.float64)
    head = {"kernel": kernel, "bias": np.zeros(weights.spec.projection)}
    if own := weights.params.get("head"):
        head = {**own, "kernel": kernel @ np.asarray(own["kernel"])}
    params = {"backbone": backbone, "head": head}
    return dataclasses.replace(weights, spec=weights.spec.replace(projection=0), params=params)


def head_as_projection(weights: Weights) -> Weights:
    """For a head with no bias, whose outputs are an embedding and not classes."""
    backbone = {**weights.params["backbone"], "projection": {"kernel": weights.params["head"]["kernel"]}}
    spec = weights.spec.replace(projection=weights.num_classes)
    return dataclasses.replace(weights, spec=spec, params={"backbone": backbone})


def join_heads(tensors: Tensors, heads: tuple[str, ...], joined: str, width: int) -> None:
    """The mean of DeiT's two PyTorch heads is one linear layer on the two tokens side by side."""
    count = tensors.shape(f"{heads[0]}.weight", 2)[0]
    kernels = [tensors.take(f"{head}.weight", (count, width)).reshape(count, width) for head in heads]
    biases = [tensors.take(f"{head}.bias", (count,)).reshape(count) for head in heads]
    tensors.arrays[f"{joined}.weight"] = np.concatenate(kernels, axis=1) / len(heads)
    tensors.arrays[f"{joined}.bias"] = np.mean(biases, axis=0)


def split_head(arrays: dict[str, np.ndarray], joined: str, heads: tuple[str, ...]) -> None:
    """Undoes `join_heads`. Each head gets the whole bias."""
    kernels, bias = np.split(arrays.pop(f"{joined}.weight"), len(heads), axis=1), arrays.pop(f"{joined}.bias")
    for head, kernel in zip(heads, kernels, strict=True):
        arrays |= {f"{head}.weight": np.ascontiguousarray(kernel * len(heads)), f"{head}.bias": bias}
