"""Published formats keep positions as one [tokens, width] table. This converts ours to and from it."""

import dataclasses
import logging
import math

import numpy as np

from vit_jax.models.positions import PositionTable, sincos_table
from vit_jax.models.spec import ModelSpec
from vit_jax.models.vit_config import FIXED_POSITIONS
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files.tensors import Tensors

log = logging.getLogger(__name__)

# MAE's table is fixed only in a file that is known to be MAE's. In others it is a learned one.
_ALWAYS_FIXED = ("sincos", "sincos_big_vision")
_TOKENS = ("class_token", "distillation_token")


@dataclasses.dataclass(frozen=True)
class Size:
    """An image size from the user."""

    pixels: tuple[int, int]
    is_trained: bool  # The weights were trained at it. Otherwise it is about to be used, and may be new.


def token_rows(spec: ModelSpec) -> int:
    """The rows before the patches' in a published table. Registers have none."""
    return spec.prefix_tokens - spec.registers


def as_table(weights: Weights) -> np.ndarray:
    """On the table's own grid, after the rows of the class and distillation tokens, if the model has them."""
    spec, grid = weights.spec, weights.spec.table_grid(weights.preprocessing.size)
    if spec.has_position_table:
        return _on_grid(weights, grid)
    return np.zeros((token_rows(spec) + math.prod(grid), spec.width), np.float32)


def _on_grid(weights: Weights, grid: tuple[int, int]) -> np.ndarray:
    spec, params = weights.spec, weights.params["backbone"].get("position", {})
    table = np.asarray(PositionTable(spec.backbone.config, grid).apply({"params": params}))
    return np.delete(table, range(token_rows(spec), spec.prefix_tokens), axis=0)


def on_image_grid(weights: Weights) -> Weights:
    """The same function at the weights' image size, for a library that does not interpolate as it runs."""
    if not weights.spec.is_transformer or not weights.spec.position_grid:
        return weights
    grid = weights.spec.grid(weights.preprocessing.size)
    loose = dataclasses.replace(weights, spec=weights.spec.replace(position_grid=()))
    if grid == weights.spec.position_grid or not weights.spec.has_position_table:
        return loose
    return _with_table(loose, _on_grid(weights, grid))


def keep_grid(weights: Weights) -> Weights:
    """Ties the table to its present grid, so that the image size is free to change."""
    if not weights.spec.has_position_table:
        return weights
    grid = tuple(weights.spec.table_grid(weights.preprocessing.size))
    return dataclasses.replace(weights, spec=weights.spec.replace(position_grid=grid))


def as_noted(weights: Weights, noted: ModelSpec) -> Weights:
    """Gives an export's table what its format has no field for, as far as the values still agree."""
    spec, size = weights.spec.replace(position_resize=noted.position_resize), weights.preprocessing.size
    if spec.table_grid(size) == noted.table_grid(size):
        spec = spec.replace(position_grid=noted.position_grid)
    backbone = dict(weights.params["backbone"])
    position = backbone.get("position", {})
    if not noted.class_position and not any(np.any(position.get(token, 0)) for token in _TOKENS):
        spec = spec.replace(class_position=False)
        backbone |= {"position": {"grid": position["grid"]}} if position else {}
    weights = dataclasses.replace(weights, spec=spec, params={**weights.params, "backbone": backbone})
    return recognise_fixed(weights, FIXED_POSITIONS if noted.position in FIXED_POSITIONS else _ALWAYS_FIXED)


def image_size(
    tensors: Tensors,
    name: str,
    spec: ModelSpec,
    stated: tuple[int, int] | None,
    given: Size | None,
    token_row: bool = False,
) -> tuple[int, int]:
    """The image size that a table is for. It holds the number of patches, but not their grid.

    `stated` is the file's own size. With `token_row`, the table is known to have a row for the class token.
    """
    shape = tensors.shape(name, 2 if name in tensors and tensors.arrays[name].ndim == 2 else 3)
    rows, tokens = shape[-2], token_rows(spec) * spec.class_position
    counts = [rows - tokens, *([rows] if tokens and not token_row else [])]
    fitting = given.pixels if given and math.prod(spec.grid(given.pixels)) in counts else None
    declare = f"add the size that it was trained at to the location, as in {_examples(counts[0], spec)}"
    if given and given.is_trained:
        if not fitting:
            raise tensors.error(
                name, f"has {rows} rows, which do not fit {_show(given.pixels)}", f"Instead, {declare}."
            )
        return fitting
    if stated and math.prod(spec.grid(stated)) in (rows - tokens, rows):
        return stated
    if stated and not fitting:
        problem = (
            f"has shape {shape}, which does not fit the image size {_show(stated)} in the model's settings"
        )
        raise tensors.error(name, problem, f"Correct them, or {declare}.")

    side = next((math.isqrt(count) for count in counts if math.isqrt(count) ** 2 == count > 0), 0)
    square = side * spec.stride, side * spec.stride
    if not side:
        if not fitting:
            advice = (
                f"The file does not state its image size. Set image_size to it when you train, or {declare}."
            )
            raise tensors.error(name, f"has {rows} rows, which is not a square grid", advice)
        log.info(
            f"Taking {tensors.origin} to be trained at image_size={_show(fitting)}, which fits its positions."
        )
        return fitting
    cells = tensors.arrays[name].reshape(rows, -1)[-(side**2) :].reshape(side, side, -1)
    other = None
    if fitting and spec.grid(fitting) != (side, side) and not _fixed_kinds(cells):
        other = fitting
    elif side**2 != counts[0] and side > 2 and name == "pos_embed":  # timm's may lack the class token's row.
        other = (side - 1) * spec.stride, (side + 1) * spec.stride
    if other:
        raise tensors.error(
            name,
            f"has {rows} rows, which fit both {_show(square)} and {_show(other)}",
            f"Add the size that it was trained at to the location: #{_show(square)} or #{_show(other)}.",
        )
    return square


def _show(size: tuple[int, int]) -> str:
    return f"{size[0]}x{size[1]}"


def _examples(patches: int, spec: ModelSpec) -> str:
    """The grids that are nearest to a square."""
    grids = [(rows, patches // rows) for rows in range(1, patches + 1) if patches % rows == 0]
    nearest = sorted(grids, key=lambda grid: abs(grid[0] - grid[1]))[:4]
    return " or ".join(f"#{rows * spec.stride}x{columns * spec.stride}" for rows, columns in nearest)


def take_table(tensors: Tensors, name: str, weights: Weights) -> Weights:
    """Gives weights without positions those of the file's table."""
    spec = weights.spec
    patches = math.prod(spec.grid(weights.preprocessing.size))
    rows = patches + token_rows(spec)
    table = tensors.take(name, (1, rows, spec.width), (1, patches, spec.width)).reshape(-1, spec.width)
    # big_vision's tables have no row for the class token.
    return recognise_fixed(_with_table(weights, np.pad(table, ((rows - len(table), 0), (0, 0)))))


def as_learned(weights: Weights) -> Weights:
    """The same model, with its fixed or factored table spelt out as a learned one."""
    return _with_table(weights, as_table(weights))


def recognise_fixed(weights: Weights, among: tuple[str, ...] = _ALWAYS_FIXED) -> Weights:
    """Drops a learned table that is all zeros, or equals one of our sine-cosine tables."""
    spec, backbone = weights.spec, dict(weights.params["backbone"])
    if spec.position != "learned" or any(np.any(backbone["position"].get(token, 0)) for token in _TOKENS):
        return weights
    if not (kinds := _fixed_kinds(backbone.pop("position")["grid"], among)):
        return weights
    params = {**weights.params, "backbone": backbone}
    return dataclasses.replace(weights, spec=spec.replace(position=kinds[0]), params=params)


def _fixed_kinds(cells: np.ndarray, among: tuple[str, ...] = _ALWAYS_FIXED) -> list[str]:
    rows, columns, width = cells.shape
    tolerance = 2e-7 * max(rows, columns, 8)  # Float32's error in sin(x), for x up to the grid's side.
    kinds = ["none"] if not cells.any() else []
    if width % 4 == 0:
        kinds += [
            k for k in among if np.abs(cells - sincos_table((rows, columns), width, k)).max() <= tolerance
        ]
    return kinds


def _with_table(weights: Weights, table: np.ndarray) -> Weights:
    spec, grid = weights.spec, weights.spec.table_grid(weights.preprocessing.size)
    position = {"grid": table[-math.prod(grid) :].reshape(*grid, -1)}
    if spec.class_position:
        position |= dict(zip(_TOKENS[: token_rows(spec)], table, strict=False))
    params = {**weights.params, "backbone": {**weights.params["backbone"], "position": position}}
    return dataclasses.replace(weights, spec=spec.replace(position="learned"), params=params)
