"""DINOv3's rotary positions: each patch's queries and keys turn by angles that depend on its place."""

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.models.backbone import Grid
from vit_jax.models.layers import Keys
from vit_jax.models.vit_config import ViTConfig


def rotations(spec: ViTConfig, grid: Grid, keys: Keys) -> jax.Array:
    """The cosines and sines of every token's angles: [2, batch or 1, tokens, head size / 2].

    Coordinates run from -1 to 1 at any image size. Tokens that are not patches have angles of zero. With
    `keys`, each example's coordinates are scaled by its own log-uniform draw.
    """
    count = spec.width // spec.num_heads // 4
    frequencies = 2 * np.pi * spec.rotary_base ** (-np.arange(count) / count)
    places = 2 * (np.indices(grid).reshape(2, -1).T + 0.5) / grid - 1
    by_patch = (places[:, :, None] * frequencies).reshape(len(places), -1)
    angles = np.pad(by_patch, ((spec.prefix_tokens, 0), (0, 0)))[None]
    if keys is None or spec.rotary_rescale == 1:
        return jnp.asarray([np.cos(angles), np.sin(angles)], jnp.float32)
    powers = jax.vmap(lambda key: jax.random.uniform(key, (1, 1), minval=-1, maxval=1))(keys)
    scaled = spec.rotary_rescale**powers * jnp.asarray(angles, jnp.float32)
    return jnp.stack([jnp.cos(scaled), jnp.sin(scaled)])


def rotate(x: jax.Array, rotations: jax.Array) -> jax.Array:
    """In each head of [batch, tokens, heads * size], angle j turns channels j and j + size / 2."""
    cos, sin = rotations[0, :, :, None], rotations[1, :, :, None]
    u, v = jnp.split(x.reshape(*x.shape[:2], -1, 2 * cos.shape[-1]).astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([u * cos - v * sin, v * cos + u * sin], axis=-1).reshape(x.shape).astype(x.dtype)
