"""Runs images through a model and reduces each one's attention weights on the device."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from vit_jax import inference
from vit_jax.data import images
from vit_jax.data.augment import on_device
from vit_jax.errors import UserError, check_range
from vit_jax.models import ModelSpec, ViT
from vit_jax.models.attention import MAPS
from vit_jax.models.axial_resnet import AxialResNet
from vit_jax.models.axial_vit import AxialViT
from vit_jax.training import capacity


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


_READS = {
    "token": "the class token",
    "token_and_mean": "the class token and all patches",
    "token_and_distillation": "the class and distillation tokens",
    "attention": "the patches that the attention pooling reads",
}


@dataclasses.dataclass(frozen=True)
class Trace:
    names: list[str]  # Of every image: its path, or "image 3".
    captions: list[str]  # Each image's likeliest class; empty strings if the model does not classify.
    layers: list[str]  # "1", "2", ...; an axial model has "1 row", "1 column", ...
    distance: np.ndarray  # [layers, heads], in pixels, averaged over the images.
    stride: int  # Pixels along one side of a cell of the maps.
    pixels: np.ndarray  # uint8 [shown, height, width, channels], as the model saw them.
    # An AxialResNet changes its grid between layers, and has neither of these.
    rollout: np.ndarray | None  # [images, rows, columns]; what is missing from 1 went to the other tokens.
    heads: np.ndarray | None  # [shown, layers, heads, rows, columns]
    query: str  # Whose attention `heads` shows, in words.


def trace_attention(
    model: inference.Model, pictures: Any, *, show: int = 6, query: tuple[int, int] | None = None
) -> Trace:
    """Rollout for every image, attention distance over all of them, and single heads for the first `show`.

    Single heads' maps start from the patch at `query`, a (row, column) counted from 1. Without one they
    start, like the rollout, from what the classifier reads, which `model.pool` decides.
    """
    spec, preprocessing = model.weights.spec, model.weights.preprocessing
    if not has_attention(spec):
        raise UserError("A ResNet has no attention, and only a ViT's is traced. Try `filter_components`.")
    check_range("show", show, 1)
    grid = spec.grid(preprocessing.size)
    if query:
        check_range("The query's row", query[0], 1, grid[0])
        check_range("The query's column", query[1], 1, grid[1])
    items = model.as_list(pictures)
    preprocessing = model.preprocessing_for(items)
    # One image at a time: ViT-H/14's weights for one at 518 pixels are already 3.8 GB.
    reduce = capacity.checked(
        jax.jit(functools.partial(_reduce, model, model.module, query)),
        "Use smaller weights, or weights for smaller images.",
    )
    results, shown = [], []
    for index, item in enumerate(tqdm(items, unit="image", leave=False, disable=None)):
        pixels = images.prepare(item, preprocessing)
        with jax.default_matmul_precision("highest"):
            result = jax.device_get(reduce(model.variables, pixels))
        if index < show:
            shown.append(pixels)
        else:
            result.pop("heads", None)
        results.append(result)

    def stacked(key: str) -> np.ndarray | None:
        return np.stack([result[key] for result in results if key in result]) if key in results[0] else None

    labels, depth = model.labels * (model.weights.predicts == "classes"), len(results[0]["distance"])
    pooled = _READS.get(spec.pool, "all patches")
    return Trace(
        names=[
            str(item) if isinstance(item, str | os.PathLike) else f"image {number}"
            for number, item in enumerate(items, 1)
        ],
        captions=[f"{r['score']:.0%} {labels[r['label']]}" if labels else "" for r in results],
        layers=_layer_names(spec, depth),
        distance=np.mean([result["distance"] for result in results], axis=0),
        stride=spec.stride,
        pixels=np.stack(shown),
        rollout=stacked("rollout"),
        heads=stacked("heads"),
        query=f"the patch at row {query[0]}, column {query[1]}" if query else pooled,
    )


def has_attention(spec: ModelSpec) -> bool:
    return isinstance(spec.backbone, ViT | AxialResNet)


def _reduce(
    model: inference.Model, module: Any, query: tuple[int, int] | None, variables: Any, pixels: jax.Array
) -> dict[str, jax.Array]:
    spec, preprocessing = model.weights.spec, model.weights.preprocessing
    output: Any
    output, state = module.apply(variables, on_device.normalise(pixels[None], preprocessing), mutable=[MAPS])
    scores = model.weights.scores(output[0])
    grid = spec.grid(preprocessing.size)
    if spec.is_transformer:
        layers = _transformer_layers(spec, grid, state[MAPS]["backbone"])
    else:
        layers = _resnet_layers(spec, state[MAPS]["backbone"])
    distances = [mean_distance(layer) for layer in layers]
    most = max(map(len, distances))  # A narrow AxialResNet has fewer heads in its first stages.
    result = {
        "label": output[0].argmax(),
        "score": scores.max(),
        "distance": jnp.stack([jnp.pad(d, (0, most - len(d)), constant_values=jnp.nan) for d in distances]),
    }
    if not spec.is_transformer:
        return result
    patches, first = grid[0] * grid[1], spec.prefix_tokens
    start = readout = _readout(spec, patches, state[MAPS]["backbone"])
    if query:
        start = jax.nn.one_hot(first + (query[0] - 1) * grid[1] + query[1] - 1, first + patches)
    heads = jnp.stack([attended(layer, start) for layer in layers])
    return result | {
        "rollout": rollout(layers, readout)[first:].reshape(grid),
        "heads": heads[..., first:].reshape(*heads.shape[:2], *grid),
    }


def _readout(spec: ModelSpec, patches: int, maps: Mapping[str, Any]) -> jax.Array:
    """[tokens]: each one's share of what the classifier reads. Two parts that are joined have half each."""
    first = spec.prefix_tokens
    if spec.pool == "attention":
        return jnp.pad(maps["attention_pool"]["attention"]["weights"][0, :, 0].mean(axis=0), (first, 0))
    token, distillation = jnp.eye(2, first + patches)
    mean = jnp.pad(jnp.full(patches, 1 / patches), (first, 0))
    joined = {"token_and_mean": (token + mean) / 2, "token_and_distillation": (token + distillation) / 2}
    return {"token": token, **joined}.get(spec.pool, mean)


def _transformer_layers(spec: ModelSpec, grid: tuple[int, int], maps: Mapping[str, Any]) -> list[Layer]:
    blocks = [maps[f"block_{index}"] for index in range(spec.depth)]
    if not isinstance(spec.backbone, AxialViT):
        return [Layer(block["attention"]["weights"][0], grid, spec.stride) for block in blocks]
    return [
        Layer(block[along]["attention"]["weights"], grid, spec.stride, along)
        for block in blocks
        for along in ("row", "column")
    ]


def _resnet_layers(spec: ModelSpec, maps: Mapping[str, Any]) -> list[Layer]:
    layers = []
    for stage, units in enumerate(spec.units):
        for unit in range(units):
            # A stage's first unit attends before it halves the grid.
            stride = 4 * 2 ** (stage - (stage > 0 and unit == 0))
            found = maps[f"stage_{stage}"][f"unit_{unit}"]
            columns, rows = (found[name]["weights"][0] for name in ("height", "width"))
            grid = (len(rows), len(columns))
            layers += [Layer(columns, grid, stride, "column"), Layer(rows, grid, stride, "row")]
    return layers


def _layer_names(spec: ModelSpec, count: int) -> list[str]:
    if spec.is_transformer and not isinstance(spec.backbone, AxialViT):
        return [str(index + 1) for index in range(count)]
    order = ("row", "column") if spec.is_transformer else ("column", "row")
    return [f"{index // 2 + 1} {order[index % 2]}" for index in range(count)]
