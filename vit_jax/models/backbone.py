"""The interface of every backbone: images to pooled features and a feature grid, with no head."""

import dataclasses
import enum
import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from vit_jax.components import Section, is_external, narrow
from vit_jax.errors import UserError
from vit_jax.models.execution import Execution

Grid = tuple[int, int]
ImageShape = tuple[int, int, int]  # Height, width and channels.
MatrixShape = tuple[int, int]  # Inputs and outputs.


class Role(enum.Enum):
    """How a key relates to pretrained weights. An unmarked key is taken from them, and may be changed."""

    SIZE = "the model's name gives it, and the weights must agree"
    MEANING = "the weights mean something else with another value"
    RUN = "belongs to a run, and is not taken from the weights"
    INIT = "matters only for new weights"


class Features(NamedTuple):
    pooled: jax.Array  # [batch, width], float32
    grid: jax.Array | None = None  # [batch, rows, columns, width]; None unless asked for


class Backbone(nn.Module):
    """A subclass must write `__call__`. The other answers are then found by tracing it."""

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config:
        """Its fields are `model.*` keys."""

    # For `mesh.tensor`: a pattern that ends a parameter's name, and the axis to split.
    tensor_axes: ClassVar[tuple[tuple[str, int], ...]] = ()

    spec: Section  # A `ModelSpec`.
    execution: Execution = Execution()

    def __call__(
        self, images: jax.Array, *, train: bool = False, keys: jax.Array | None = None, grid: bool = False
    ) -> Features:
        """Encodes normalised [batch, height, width, channels] images.

        Args:
          images: The batch.
          train: Use batch statistics (and update `batch_stats` if mutable), and apply dropout.
          keys: One random key per example, so that its dropout does not depend on how the batch is cut.
          grid: Also return the feature grid, which may cost extra work.
        """
        raise NotImplementedError

    @property
    def config(self) -> Any:
        return narrow(self.Config, self.spec)

    @property
    def is_users(self) -> bool:
        """Whether it may differ from the built-in class that it extends, whose shortcuts then do not hold."""
        return is_external(self.spec.family)

    @nn.nowrap
    def has_batch_statistics(self, image: ImageShape) -> bool:
        return _trace(self, image).has_batch_statistics

    @nn.nowrap
    def layers_by_depth(self, image: ImageShape) -> list[str]:
        """The layers' names among the parameters, from the input to the output."""
        return list(_trace(self, image).layers)

    @nn.nowrap
    def layer_groups(self, image: ImageShape) -> list[list[str]]:
        """The names that share a depth, from the input to the output, for layer-wise learning rate decay.

        A name is a module's or a parameter's, and may be absent. A part that is in no group joins the layer
        that was made before it, or the head if it was made after the last group.
        """
        return [[name] for name in self.layers_by_depth(image)]

    @nn.nowrap
    def hidden_matrices(
        self, image: ImageShape, shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, MatrixShape]:
        """The parameters that map features to features, each with the matrix that it is reshaped to.

        Optimizers such as Muon treat these apart. `shapes` has all its parameters, by names like
        "block_0/mlp/out/kernel". By default they are the kernels in `layer_groups`, but for the first group
        that has any, since that reads the pixels.
        """
        kernels = [name for name, shape in shapes.items() if name.endswith("kernel") and len(shape) > 1]
        groups = (tuple(f"{layer}/" for layer in group) for group in self.layer_groups(image))
        by_depth = [found for group in groups if (found := [k for k in kernels if f"{k}/".startswith(group)])]
        return {name: _as_matrix(name, shapes[name]) for found in by_depth[1:] for name in found}

    @nn.nowrap
    def feature_grid(self, image: ImageShape) -> Grid | None:
        return _trace(self, image).grid

    @nn.nowrap
    def unseen_edge(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """The rows and columns of pixels that the model drops."""
        return 0, 0

    @nn.nowrap
    def attention_shapes(self, image_size: tuple[int, int]) -> list[Any]:
        """The shapes that it gives to the fused attention kernels, which are checked at those shapes."""
        return []

    @nn.nowrap
    def abridged(self) -> tuple[dict[str, Any], dict[str, int]]:
        """To count its cost quickly: keys that shorten the model, and how often each layer left occurs."""
        return {}, {}

    @nn.nowrap
    def resized(
        self, params: Mapping[str, Any], old: tuple[int, int], new: tuple[int, int], shapes: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Parameters that were trained on `old` images, for `new` ones, whose parameters have `shapes`."""
        return dict(params)

    @nn.nowrap
    def outline(self) -> str:
        """A few words on its size."""
        return ", ".join(f"{name} {value}" for name, value in vars(self.config).items()) or "no options"


def _as_matrix(name: str, shape: tuple[int, ...]) -> MatrixShape:
    """A kernel's outputs are its last axis, except that Flax's attention splits them into heads."""
    has_heads = len(shape) == 3 and name.split("/")[-2:-1] in (["query"], ["key"], ["value"])
    outputs = math.prod(shape[1:]) if has_heads else shape[-1]
    return math.prod(shape) // outputs, outputs


class _Traced(NamedTuple):
    layers: tuple[str, ...]
    has_batch_statistics: bool
    grid: Grid | None


@functools.lru_cache
def _trace(backbone: Backbone, image: ImageShape) -> _Traced:
    layers: list[str] = []
    name = type(backbone).__name__
    try:
        inspect.signature(backbone.__call__).bind(None, train=False, keys=None, grid=False)
    except TypeError:
        raise UserError(
            f"{name}.__call__ must take (images, *, train=False, keys=None, grid=False)."
        ) from None

    def run(images: jax.Array) -> Any:
        features, variables = backbone.init_with_output(jax.random.key(0), images, grid=True)
        layers.extend(variables.get("params", ()))  # In the order of their making, until JAX sorts them.
        return features, variables

    features, variables = jax.eval_shape(run, jax.ShapeDtypeStruct((2, *image), jnp.float32))
    if not isinstance(features, Features) or features.pooled.ndim != 2:
        raise UserError(
            f"{name} must return Features(pooled, grid), with pooled of shape [batch, width], but gave"
            f" {jax.tree.map(jnp.shape, features)}."
        )
    if others := variables.keys() - {"params", "batch_stats"}:
        raise UserError(f"{name} has the collection {min(others)}; only params and batch_stats are kept.")
    grid = None if features.grid is None else (features.grid.shape[1], features.grid.shape[2])
    return _Traced(tuple(layers), "batch_stats" in variables, grid)
