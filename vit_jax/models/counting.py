"""Parameters and multiply-accumulates, counted by tracing the real modules."""

import dataclasses
import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend import core

from vit_jax import trees
from vit_jax.models.backbone import ImageShape
from vit_jax.models.classifier import Classifier
from vit_jax.models.spec import ModelSpec


@dataclasses.dataclass(frozen=True)
class Size:
    params: int
    macs: int  # One image through the backbone: convolutions, dense layers and attention's matmuls.


def count_params(tree: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


@functools.cache
def measure(
    spec: ModelSpec, image_size: tuple[int, int] = (224, 224), channels: int = 3, num_classes: int = 1000
) -> Size:
    """Counts every token of the last block, as the papers do, though the step may skip some."""
    short, copies = _abridged(spec)
    variables = _variables(short, image_size, channels, num_classes)
    macs = _traced_macs(spec, variables, (*image_size, channels), train=False, grid=not spec.is_transformer)
    params = trees.flatten(variables["params"])
    return Size(sum(_occurrences(path, copies) * leaf.size for path, leaf in params.items()), macs)


@functools.cache
def training_macs(
    spec: ModelSpec, made_for: tuple[int, int], size: tuple[int, int], channels: int, train: bool = True
) -> int:
    """`measure`'s count for a view of `size` in training, with parameters that are `made_for` another size.

    Patches that are dropped cost only their embedding.
    """
    variables = _variables(_as_made(_abridged(spec)[0], made_for), made_for, channels, 0)
    return _traced_macs(spec, variables, (*size, channels), train=train, grid=False)


def _as_made(spec: ModelSpec, image_size: tuple[int, int]) -> ModelSpec:
    """One spec for a ViT's phases, which have the same parameters, so that those are traced once."""
    if not spec.is_transformer or spec.backbone.is_users:
        return spec
    return spec.for_new_run().replace(position_grid=spec.table_grid(image_size), position_resize="linear")


def _abridged(spec: ModelSpec) -> tuple[ModelSpec, dict[str, int]]:
    """Tracing 200 layers takes seconds, so one of each kind is traced and counted as often as it occurs."""
    changes, copies = ({}, {}) if spec.backbone.is_users else spec.backbone.abridged()
    if spec.is_transformer and spec.pool == "token" and not spec.backbone.is_users:
        changes["pool"] = "patch_mean"  # The same parameters, and the last block has every token.
    return spec.replace(**changes), copies


@functools.cache
def _variables(spec: ModelSpec, image_size: tuple[int, int], channels: int, num_classes: int) -> Any:
    image = jax.ShapeDtypeStruct((1, *image_size, channels), jnp.float32)
    return jax.eval_shape(Classifier(spec, num_classes).init, jax.random.key(0), image)


def _occurrences(path: object, copies: dict[str, int]) -> int:
    return next((count for name, count in copies.items() if f"/{name}/" in f"/{path}/"), 1)


def _traced_macs(spec: ModelSpec, variables: Any, image: ImageShape, *, train: bool, grid: bool) -> int:
    short, copies = _abridged(spec)

    def encode(variables: Any, images: jax.Array) -> Any:
        key = jax.random.key(0)
        keys = key[None] if train else None
        return Classifier(short, 0).apply(
            variables,
            method=lambda bound: bound.backbone(images, train=train, keys=keys, grid=grid),
            mutable=["batch_stats"],
            rngs={"params": key},  # The step has the better words for a layer that asks Flax for a key.
        )

    images = jax.ShapeDtypeStruct((1, *image), jnp.float32)
    with nn.override_named_call(True):  # Each equation is then labelled with its module's path.
        equations = jax.make_jaxpr(encode)(variables, images).jaxpr.eqns
    drops = train and short.is_transformer and short.patch_dropout > 0
    places = [(f"{equation.source_info.name_stack}/", equation) for equation in equations]
    return sum(
        _occurrences(place, copies) * macs_of(equation)
        for place, equation in places
        # A position table is interpolated once for the whole batch, and choosing patches is no arithmetic.
        if "/position/" not in place and not (drops and place.endswith(".encode_tokens/"))
    )


def count_macs(jaxpr: Any) -> int:
    return sum(map(macs_of, jaxpr.eqns))


def macs_of(equation: Any) -> int:
    options = equation.params
    if equation.primitive.name == "dot_general":
        contracted = options["dimension_numbers"][0][0]
        inner = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return equation.outvars[0].aval.size * inner
    if equation.primitive.name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        inner = kernel.size // kernel.shape[options["dimension_numbers"].rhs_spec[0]]
        return equation.outvars[0].aval.size * inner
    trips = options["length"] if equation.primitive.name == "scan" else 1
    return trips * sum(count_macs(inner) for inner in core.jaxprs_in_params(options))
