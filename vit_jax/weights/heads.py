"""Whether weights can classify, what their head reads, and that head as other libraries read it."""

import dataclasses
from collections.abc import Sequence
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
    return dataclasses.replace(
        weights, spec=spec, params=params, labels=None, doubts=doubts, segmentation=False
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
