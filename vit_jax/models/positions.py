"""Table 8's position embeddings, MoCo v3's sine-cosine table, and moving them to a new grid."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.models.backbone import Grid
from vit_jax.models.vit_config import LEARNED_POSITIONS, ViTConfig


class PositionTable(nn.Module):
    """E_pos of Eq. 1: [tokens, width], with the class token's row first if the model has one."""

    spec: ViTConfig
    grid: Grid

    @nn.compact
    def __call__(self) -> jax.Array:
        spec, (rows, columns), width = self.spec, self.grid, self.spec.width
        init = nn.initializers.normal(width**-0.5 if spec.init == "big_vision" else 0.02)
        if spec.position == "learned":
            table = self._learned("grid", init, (rows, columns, width))
        elif spec.position == "learned_2d":
            by_row = self._learned("rows", init, (rows, width // 2))[:, None]
            by_column = self._learned("columns", init, (columns, width // 2))[None]
            table = jnp.concatenate(jnp.broadcast_arrays(by_column, by_row), axis=-1)
        else:
            table = jnp.asarray(sincos_table(self.grid, width, spec.position))
        table = table.reshape(-1, width)
        if spec.pool != "token":
            return table
        first = jnp.zeros(width)
        if spec.position in LEARNED_POSITIONS:
            # big_vision adds positions before it attaches the class token.
            first_init = nn.initializers.zeros if spec.init == "big_vision" else init
            first = self.param("class_token", first_init, (width,))
        return jnp.concatenate([first[None], table])

    @nn.nowrap
    def _learned(self, name: str, init: Any, shape: tuple[int, ...]) -> jax.Array:
        """A table keeps the grid that it was made for, and is interpolated to the input's."""
        stored = jnp.shape(self.get_variable("params", name)) if self.has_variable("params", name) else shape
        table = self.param(name, init, (*stored[: len(shape) - 1], shape[-1]))
        for axis, (old, new) in enumerate(zip(table.shape, shape, strict=True)):
            if old != new:
                shares = stretch(np.eye(old, dtype=np.float32), new)
                table = jnp.moveaxis(jnp.tensordot(shares, table, (1, axis), precision="highest"), 0, axis)
        return table


def sincos_table(grid: Grid, width: int, kind: str = "sincos") -> np.ndarray:
    """[rows, columns, width]. big_vision's puts columns first, and its last frequency is exactly 1e-4."""
    count = width // 4
    moco = kind == "sincos"
    frequencies = 10000.0 ** (-np.arange(count) / (count if moco else max(count - 1, 1)))
    rows, columns = (index[..., None] * frequencies for index in np.indices(grid))
    first, second = (rows, columns) if moco else (columns, rows)
    waves = [np.sin(first), np.cos(first), np.sin(second), np.cos(second)]
    return np.concatenate(waves, axis=-1).astype(np.float32)


def resize_positions(params: Mapping[str, Any], old: Grid, new: Grid) -> dict[str, Any]:
    """A Transformer's parameters for another grid.

    Interpolation is linear with the corners aligned, as in the paper's code; `jax.image.resize` aligns
    pixel centres instead. Sine-cosine tables are not parameters, and are computed for any grid.
    """
    if tuple(old) == tuple(new):
        return dict(params)

    def resize(path: Any, leaf: Any) -> Any:
        names = [entry.key for entry in path]
        match names[-2:]:
            case ["position", "grid"]:
                return stretch(stretch(leaf, new[0], axis=0), new[1], axis=1)
            case ["position", "rows"]:
                return stretch(leaf, new[0])
            case ["position", "columns"]:
                return stretch(leaf, new[1])
            case ["attention", "relative"] if "row" in names or "column" in names:
                return stretch(leaf, 2 * new[1 if "row" in names else 0] - 1)
            case ["attention", "relative"]:
                return _resize_raster_offsets(np.asarray(leaf), old, new)
        return leaf

    return jax.tree_util.tree_map_with_path(resize, dict(params))


def stretch(table: Any, length: int, axis: int = 0) -> np.ndarray:
    """Linear interpolation along one axis, keeping both ends."""
    table = np.moveaxis(np.asarray(table), axis, 0)
    return np.moveaxis(_sample(table, np.linspace(0, len(table) - 1, length)), 0, axis)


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
