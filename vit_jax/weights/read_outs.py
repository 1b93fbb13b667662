"""Rewrites a linear head for a library that reads a ViT's tokens in another way. The logits stay the same."""

import dataclasses
from typing import Any

import numpy as np

from vit_jax.weights.bundle import Weights
from vit_jax.weights.files.tensors import Tensors

# The poolings that join two vectors, and the pooling that gives each of the two alone.
_HALVES = {"token_and_mean": ("token", "patch_mean"), "token_and_distillation": ("token", None)}


def holds(joined: str, pool: str) -> bool:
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
