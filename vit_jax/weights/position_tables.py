"""Published formats keep positions as one [tokens, width] table. This converts ours to and from it."""

import dataclasses
import math

import numpy as np

from vit_jax.models.positions import PositionTable, sincos_table
from vit_jax.models.spec import ModelSpec
from vit_jax.weights.bundle import Weights
from vit_jax.weights.tensors import Tensors

FIXED = ("sincos", "sincos_big_vision")


def as_table(weights: Weights) -> np.ndarray:
    """With the class token's row first, if the model has one."""
    spec, grid = weights.spec, weights.spec.grid(weights.preprocessing.size)
    if spec.position == "none":
        return np.zeros((math.prod(grid) + (spec.pool == "token"), spec.width), np.float32)
    return np.asarray(
        PositionTable(spec, grid).apply({"params": weights.params["backbone"].get("position", {})})
    )


def square_image(tensors: Tensors, name: str, spec: ModelSpec) -> tuple[int, int]:
    """The image size that a table implies, for a file that does not state one."""
    rows = tensors.shape(name, 3)[1]
    side = math.isqrt(rows)
    if rows - side**2 > (spec.pool == "token"):
        raise tensors.error(name, f"has {rows} rows, which is not a square grid, and no image size is given")
    return side * spec.stride, side * spec.stride


def take_table(tensors: Tensors, name: str, weights: Weights) -> Weights:
    """Gives weights without positions those of the file's table."""
    spec = weights.spec
    patches = math.prod(spec.grid(weights.preprocessing.size))
    rows = patches + (spec.pool == "token")
    table = tensors.take(name, (1, rows, spec.width), (1, patches, spec.width)).reshape(-1, spec.width)
    # big_vision's tables have no row for the class token.
    return recognise_fixed(_with_table(weights, np.pad(table, ((rows - len(table), 0), (0, 0)))))


def as_learned(weights: Weights) -> Weights:
    """The same model, with its fixed or factored table spelt out as a learned one."""
    return _with_table(weights, as_table(weights))


def recognise_fixed(weights: Weights) -> Weights:
    """Drops a learned table that is all zeros, or equals one of our sine-cosine tables."""
    spec, backbone = weights.spec, dict(weights.params["backbone"])
    if spec.position != "learned" or np.any(backbone["position"].get("class_token", 0)):
        return weights
    cells, grid = backbone.pop("position")["grid"], spec.grid(weights.preprocessing.size)
    tolerance = 2e-7 * max(*grid, 8)  # Float32's error in sin(x), for x up to the grid's side.
    kinds = ["none"] if not cells.any() else []
    if spec.width % 4 == 0:
        kinds += [k for k in FIXED if np.abs(cells - sincos_table(grid, spec.width, k)).max() <= tolerance]
    if not kinds:
        return weights
    params = {**weights.params, "backbone": backbone}
    return dataclasses.replace(weights, spec=spec.replace(position=kinds[0]), params=params)


def _with_table(weights: Weights, table: np.ndarray) -> Weights:
    spec, grid = weights.spec, weights.spec.grid(weights.preprocessing.size)
    position = {"grid": table[-math.prod(grid) :].reshape(*grid, -1)}
    if spec.pool == "token":
        position["class_token"] = table[0]
    params = {**weights.params, "backbone": {**weights.params["backbone"], "position": position}}
    return dataclasses.replace(weights, spec=spec.replace(position="learned"), params=params)
