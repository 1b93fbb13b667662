"""Table 8's position embeddings, the sine-cosine tables, and moving them to a new grid."""

import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vit_jax import limits
from vit_jax.models.backbone import Grid
from vit_jax.models.layers import Keys
from vit_jax.models.vit_config import LEARNED_POSITIONS, ViTConfig


class PositionTable(nn.Module):
    """E_pos of Eq. 1: [tokens, width]. A token with no position, such as a register, has a row of zeros."""

    spec: ViTConfig
    grid: Grid

    @nn.compact
    def __call__(self) -> jax.Array:
        spec, width = self.spec, self.spec.width
        rows, columns = spec.position_grid or self.grid
        init = nn.initializers.normal(width**-0.5 if spec.init == "big_vision" else 0.02)
        if spec.position == "learned":
            table = self._fitted(self._learned("grid", init, (rows, columns, width)), self.grid)
        elif spec.position == "learned_2d":
            by_row = self._fitted(self._learned("rows", init, (rows, width // 2)), self.grid[:1])
            by_column = self._fitted(self._learned("columns", init, (columns, width // 2)), self.grid[1:])
            table = jnp.concatenate(jnp.broadcast_arrays(by_column[None], by_row[:, None]), axis=-1)
        else:
            table = self._fitted(jnp.asarray(sincos_table((rows, columns), width, spec.position)), self.grid)
        table = table.reshape(-1, width)
        if not spec.prefix_tokens:
            return table
        first = []
        if spec.position in LEARNED_POSITIONS and spec.class_position:
            # big_vision adds positions before it attaches the class token.
            first_init = nn.initializers.zeros if spec.init == "big_vision" else init
            names = ["class_token"] * spec.has_class_token + ["distillation_token"] * spec.distillation_token
            first = [self.param(name, first_init, (width,))[None] for name in names]
        if unplaced := spec.prefix_tokens - len(first):
            first.append(jnp.zeros((unplaced, width)))
        return jnp.concatenate([*first, table])

    @nn.nowrap
    def _learned(self, name: str, init: Any, shape: tuple[int, ...]) -> jax.Array:
        """A table keeps the grid that it was made for."""
        stored = jnp.shape(self.get_variable("params", name)) if self.has_variable("params", name) else shape
        return self.param(name, init, (*stored[: len(shape) - 1], shape[-1]))

    @nn.nowrap
    def _fitted(self, table: jax.Array, sides: tuple[int, ...]) -> jax.Array:
        """Interpolates the leading axes to the input's `sides`. An offset moves even an equal axis."""
        method = self.spec.position_resize
        for axis, (old, new) in enumerate(zip(table.shape, sides, strict=False)):
            if old != new or (method == "bicubic_offset" and table.shape[:-1] != tuple(sides)):
                shares = _interpolated(np.eye(old, dtype=np.float32), new, method)
                table = jnp.moveaxis(jnp.tensordot(shares, table, (1, axis), precision="highest"), 0, axis)
        return table


def sincos_table(grid: Grid, width: int, kind: str = "sincos") -> np.ndarray:
    """[rows, columns, width]. Only MoCo's puts rows first, and only big_vision's last frequency is 1e-4."""
    limits.check_memory(
        "The position table", 20 * math.prod(grid) * width, "Use a smaller image_size or model."
    )
    count = width // 4
    frequencies = 10000.0 ** (
        -np.arange(count) / (max(count - 1, 1) if kind == "sincos_big_vision" else count)
    )
    rows, columns = (index[..., None] * frequencies for index in np.indices(grid))
    first, second = (rows, columns) if kind == "sincos" else (columns, rows)
    waves = [np.sin(first), np.cos(first), np.sin(second), np.cos(second)]
    return np.concatenate(waves, axis=-1).astype(np.float32)


def resize_positions(
    params: Mapping[str, Any], old: Grid, new: Grid, method: str = "linear"
) -> dict[str, Any]:
    """A Transformer's parameters for another grid.

    `method` is as in `stretch`; relative positions are always interpolated linearly. Sine-cosine tables
    are not parameters, and are computed for any grid.
    """

    def resize(path: Any, leaf: Any) -> Any:
        names = [entry.key for entry in path]
        match names[-2:]:
            case ["position", "grid"]:
                return stretch(stretch(leaf, new[0], 0, method), new[1], 1, method)
            case ["position", "rows"]:
                return stretch(leaf, new[0], 0, method)
            case ["position", "columns"]:
                return stretch(leaf, new[1], 0, method)
            case _ if tuple(old) == tuple(new):
                return leaf
            case ["attention", "relative"] if "row" in names or "column" in names:
                return stretch(leaf, 2 * new[1 if "row" in names else 0] - 1)
            case ["attention", "relative"]:
                return _resize_raster_offsets(np.asarray(leaf), old, new)
        return leaf

    return jax.tree_util.tree_map_with_path(resize, dict(params))


def stretch(table: Any, length: int, axis: int = 0, method: str = "linear") -> np.ndarray:
    """Interpolates along one axis. "linear" keeps both ends, as the paper does; the rest are PyTorch's."""
    if np.shape(table)[axis] == length:
        return np.asarray(table)
    return np.moveaxis(_interpolated(np.moveaxis(np.asarray(table), axis, 0), length, method), 0, axis)


def _interpolated(table: np.ndarray, length: int, method: str) -> np.ndarray:
    if method == "linear":
        return _sample(table, np.linspace(0, len(table) - 1, length))
    # DINOv2's authors ask PyTorch for a tenth of a cell more, which shifts every sample.
    offset = 0.1 if method == "bicubic_offset" else 0.0
    shares = _cubic_shares(len(table), length, method == "bicubic_antialias", offset)
    return np.tensordot(shares, table, 1).astype(table.dtype)


def _cubic_shares(old: int, new: int, antialias: bool, offset: float) -> np.ndarray:
    """[new, old] weights of Keys's cubic convolution, with the cells' centres aligned.

    Without antialiasing, the edge cells repeat outwards. With it, the kernel has another coefficient, widens
    when the table shrinks, and is normalised over the cells that exist.
    """
    centres = (np.arange(new) + 0.5) * old / (new + offset) - 0.5
    a, reach, cells = (
        (-0.5, max(old / new, 1), np.arange(old)) if antialias else (-0.75, 1, np.arange(-2, old + 2))
    )
    x = np.abs(centres[:, None] - cells) / reach
    near, far = ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4)
    weights = np.select([x < 1, x < 2], [near, far]) @ np.eye(old)[np.clip(cells, 0, old - 1)]
    return weights / weights.sum(axis=1, keepdims=True)


def _sample(table: np.ndarray, at: np.ndarray) -> np.ndarray:
    at = np.clip(at, 0, len(table) - 1)
    below = np.floor(at).astype(int)
    share = (at - below).reshape(-1, *[1] * (table.ndim - 1))
    above = np.minimum(below + 1, len(table) - 1)
    return ((1 - share) * table[below] + share * table[above]).astype(table.dtype)


def _resize_raster_offsets(table: np.ndarray, old: Grid, new: Grid) -> np.ndarray:
    """Reads each 1-D offset as its shortest (down, across) step, so that 'the patch above' stays that."""
    reach = new[0] * new[1] - 1
    offsets = np.arange(-reach, reach + 1)
    down = np.clip(np.round(offsets / new[1]), 1 - new[0], new[0] - 1)
    across = offsets - down * new[1]
    down, across = (
        step * (a - 1) / max(b - 1, 1) for step, a, b in zip((down, across), old, new, strict=True)
    )
    centre, upper, share = len(table) // 2, np.floor(down), (down % 1)[:, None]
    near, far = (_sample(table, centre + row * old[1] + across) for row in (upper, upper + 1))
    return ((1 - share) * near + share * far).astype(table.dtype)


# DINOv3's rotary positions: each patch's queries and keys turn by angles that depend on its place.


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
