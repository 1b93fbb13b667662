"""Stochastic depth that does not compute the examples that it drops.

Shapes must be static, so every group of neighbouring rows drops about the same number. A group is the same
rows on any mesh, and lies on one device if each has a multiple of `GROUP` examples.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from vit_jax.models import layers

GROUP = 16


def _draw(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[groups, rows]: each example's rank in its group, and that plus a fraction, which is uniform."""
    draws = jax.vmap(lambda key: jax.random.uniform(key, (2,)))(keys).reshape(
        -1, math.gcd(len(keys), GROUP), 2
    )
    ranks = layers.ranks(draws[..., 0])
    return ranks, ranks + draws[..., 1]


def scales(keys: jax.Array, rate: float | jax.Array) -> jax.Array:
    """What each example's branch is multiplied by: 0 with the probability `rate`, or else 1 / (1 - rate)."""
    _, places = _draw(keys)
    return (places < places.shape[1] * (1 - rate)).reshape(-1) / (1 - rate)


def on_kept(branch: Callable[..., jax.Array], keys: jax.Array, rate: float, *inputs: Any) -> jax.Array:
    """`branch(*inputs)` for the examples that `scales` may keep. The others' rows hold no meaning.

    Each input has a row for each example, or one for all, or is None.
    """
    ranks, _ = _draw(keys)
    groups, rows = ranks.shape
    if (kept := math.ceil(rows * (1 - rate))) == rows:
        return branch(*inputs)

    def taken(x: jax.Array, indices: jax.Array) -> jax.Array:
        by_group = x.reshape(groups, -1, *x.shape[1:])
        return jax.vmap(lambda group, own: group[own])(by_group, indices).reshape(-1, *x.shape[1:])

    chosen = (ranks[:, None] == jnp.arange(kept)[:, None]).argmax(axis=-1)
    results = branch(*jax.tree.map(lambda x: x if len(x) == 1 else taken(x, chosen), inputs))
    return taken(results, jnp.minimum(ranks, kept - 1))
