"""Rollout (Appendix D.8) and attention distance (Appendix D.7), from one image's attention weights."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Layer(NamedTuple):
    """One attention layer. Tokens are in raster order, after any class token and registers."""

    # [heads, queries, keys]; an axial layer has one of those for each row, or each column, in front.
    weights: jax.Array
    grid: tuple[int, int]
    stride: int  # Pixels from one token to the next.
    along: str | None = None  # "row" or "column" for an axial layer.


def attended(layer: Layer, queries: jax.Array) -> jax.Array:
    """[heads, tokens]: where each head's attention goes from `queries`, a distribution over the tokens."""
    if layer.along is None:
        return jnp.einsum("q,hqk->hk", queries, layer.weights)
    rule = "rq,rhqk->hrk" if layer.along == "row" else "qc,chqk->hkc"
    return jnp.einsum(rule, queries.reshape(layer.grid), layer.weights).reshape(-1, len(queries))


def rollout(layers: Sequence[Layer], readout: jax.Array) -> jax.Array:
    """[tokens]: the share of the output that each input token accounts for.

    A layer mixes tokens by (A + I) / 2, where A is the mean over heads and I the residual connection.
    Only `readout`'s row of their product is wanted, so it is carried down from the last layer.
    """
    for layer in reversed(layers):
        readout = (attended(layer, readout).mean(axis=0) + readout) / 2
    return readout


def mean_distance(layer: Layer) -> jax.Array:
    """[heads]: pixels from a query to the patches that it attends to, weighted by attention.

    Other tokens have no place, so they are left out and the weights of the patches are scaled to sum to one.
    """
    rows, columns = layer.grid
    shape = {None: (rows, columns), "row": (1, columns), "column": (rows, 1)}[layer.along]
    places = np.indices(shape).reshape(2, -1).T * layer.stride
    between = np.linalg.norm(places[:, None] - places, axis=-1).astype(np.float32)
    weights = layer.weights.reshape(-1, *layer.weights.shape[-3:])[..., -len(places) :, -len(places) :]
    on_patches = weights.sum(axis=-1)
    counts = on_patches > 0  # A query may give everything to those tokens.
    by_query = (weights * between).sum(axis=-1) / jnp.where(counts, on_patches, 1)
    return by_query.sum(axis=(0, 2)) / jnp.maximum(counts.sum(axis=(0, 2)), 1)
