"""Token merging (Bolya et al., 2023): each block joins its most alike tokens, so later ones have fewer.

Only comparisons and matmuls are used. Sorts, gathers and scatters are slow on a TPU.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from vit_jax.models import layers


class Sized(NamedTuple):
    tokens: jax.Array  # [batch, tokens, width]
    sizes: jax.Array  # [batch, tokens] float32: how many of the first block's tokens each one stands for.


def merge(
    x: jax.Array, likeness: jax.Array, sizes: jax.Array | None, count: int, protected: int
) -> tuple[jax.Array, jax.Array | None]:
    """Gives up to `count` fewer tokens, and their sizes. The first `protected` stay as they are.

    Every second token looks for the most alike of the others, by the cosine of `likeness`, which is
    [batch, tokens, features]. The `count` with the best matches are averaged into those, by size.
    """
    movers, targets = slice(protected + 1, None, 2), slice(protected, None, 2)
    if not (count := min(count, (x.shape[1] - protected) // 2)):
        return x, sizes
    sizes = jnp.ones(x.shape[:2]) if sizes is None else sizes
    likeness = jax.lax.stop_gradient(likeness).astype(jnp.float32)
    likeness /= jnp.sqrt(jnp.square(likeness).sum(axis=-1, keepdims=True) + 1e-30)
    cosines = likeness[:, movers] @ likeness[:, targets].mT
    moves = layers.ranks(-cosines.max(axis=-1)) < count
    # The tokens that stay come first, in their order, and then the targets.
    staying = cosines.shape[1] - count
    slots = jnp.where(moves, staying + cosines.argmax(axis=-1), jnp.cumsum(~moves, axis=1) - 1)
    shares = jax.nn.one_hot(slots, staying + cosines.shape[2], axis=1) * sizes[:, None, movers]
    own = jnp.pad(sizes[:, targets], ((0, 0), (staying, 0)))
    joined = own + shares.sum(axis=-1)
    merged = layers.pick((shares / joined[..., None]).astype(x.dtype), x[:, movers])
    merged += (own / joined)[..., None].astype(x.dtype) * jnp.pad(
        x[:, targets], ((0, 0), (staying, 0), (0, 0))
    )
    return (
        jnp.concatenate([x[:, :protected], merged], axis=1),
        jnp.concatenate([sizes[:, :protected], joined], axis=1),
    )


def repeated(sized: Sized, count: int) -> jax.Array:
    """Each token as often as its size, `count` in all, so that any pooling weighs it rightly."""
    ends, places = jnp.cumsum(sized.sizes, axis=1)[:, None], jnp.arange(count)[:, None]
    is_held = (ends - sized.sizes[:, None] <= places) & (places < ends)
    return layers.pick(is_held.astype(sized.tokens.dtype), sized.tokens)
