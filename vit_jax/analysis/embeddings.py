"""What the weights show without any image: Figure 7's position similarity and filter components."""

from typing import NamedTuple

import numpy as np

from vit_jax import trees
from vit_jax.errors import UserError, check_range
from vit_jax.models import ModelSpec, conv_stem
from vit_jax.models.positions import PositionTable
from vit_jax.weights.bundle import Weights


class Components(NamedTuple):
    filters: np.ndarray  # [count, height, width, channels], each of length 1.
    variance: np.ndarray  # [count]: each one's share of the filters' variance.


def has_position_table(spec: ModelSpec) -> bool:
    return spec.is_transformer and spec.has_position_table


def position_similarity(weights: Weights) -> np.ndarray:
    """[rows, columns, rows, columns]: the cosine between every two patches' position embeddings.

    Where each block has a table of its own, this is the first block's.
    """
    spec, backbone = weights.spec, weights.params["backbone"]
    if not has_position_table(spec):
        raise UserError(
            "This model adds no position embeddings to its patches, so there are none to compare."
        )
    grid = spec.grid(weights.preprocessing.size)
    owner = backbone["block_0"] if spec.position_at == "each_layer" else backbone
    table = np.asarray(PositionTable(spec.backbone.config, grid).apply({"params": owner.get("position", {})}))
    table = table[-grid[0] * grid[1] :]
    unit = table / np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1e-12)
    return (unit @ unit.T).reshape(*grid, *grid)


def similarity_by_relation(similarity: np.ndarray) -> dict[str, float]:
    """The mean cosine of patches side by side, further along a row or a column, and sharing neither."""
    row, column, other_row, other_column = np.ix_(*(range(side) for side in similarity.shape))
    down, across = abs(row - other_row), abs(column - other_column)
    pairs = {
        "neighbours": down + across == 1,
        "same_row": (down == 0) & (across > 1),
        "same_column": (across == 0) & (down > 1),
        "others": (down > 0) & (across > 0),
    }
    return {name: float(similarity[chosen].mean()) for name, chosen in pairs.items() if chosen.any()}


def reads_patches(spec: ModelSpec) -> bool:
    return spec.is_transformer and not spec.has_stem


def filter_components(weights: Weights, count: int = 28) -> Components:
    """The principal components of the filters that read pixels.

    Those are a ViT's patch embedding, and the first convolution of a hybrid or a ResNet.
    """
    check_range("count", count, 1)
    spec, backbone = weights.spec, weights.params["backbone"]
    first = spec.backbone.layers_by_depth((*weights.preprocessing.size, weights.preprocessing.channels))
    arrays = trees.flatten(backbone)
    kernels = (arrays[name] for layer in first if (name := f"{layer}/kernel") in arrays)
    if (kernel := np.asarray(next(kernels, ()), np.float64)).ndim != 4:
        raise UserError(f"{spec.family} does not begin with a convolution, so it has no filters to draw.")
    filters = kernel.reshape(-1, kernel.shape[-1]).T
    if spec.is_transformer and spec.conv_stem:
        filters = filters @ conv_stem.whitening(kernel.shape[2])
    if "conv_standardisation" in spec.used_keys():  # These standardise each filter before they use it.
        filters = (filters - filters.mean(1, keepdims=True)) / (filters.std(1, keepdims=True) + 1e-12)
    _, singular, directions = np.linalg.svd(filters - filters.mean(axis=0), full_matrices=False)
    directions = directions[: min(count, max(len(filters) - 1, 1))]
    # A component's sign is arbitrary. Fixing it gives the same picture on every machine.
    directions *= np.sign(np.take_along_axis(directions, abs(directions).argmax(1)[:, None], axis=1))
    variance = singular**2 / max(np.sum(singular**2), 1e-300)
    return Components(
        directions.reshape(-1, *kernel.shape[:3]).astype(np.float32), variance[: len(directions)]
    )
