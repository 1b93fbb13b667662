"""Parameters and multiply-accumulates, counted by tracing the real modules."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import math
import pathlib
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.extend import core

from vit_jax import environment, storage
from vit_jax.models.classifier import Classifier
from vit_jax.models.execution import Execution
from vit_jax.models.spec import ModelSpec

log = logging.getLogger(__name__)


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
    # Tracing 200 layers takes seconds, so one of each kind is traced and counted as often as it occurs.
    changes, copies = ({}, {}) if spec.backbone.is_users else spec.backbone.abridged()
    short = spec.replace(**changes)
    model = Classifier(short, num_classes, Execution())
    image = jax.ShapeDtypeStruct((1, *image_size, channels), jnp.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), image)

    def encode(variables: Any, images: jax.Array) -> Any:
        return model.apply(variables, method=lambda bound: bound.backbone(images, grid=True))

    def occurrences(path: object) -> int:
        return next((count for name, count in copies.items() if f"/{name}/" in f"/{path}/"), 1)

    with nn.override_named_call(True):  # Each equation is then labelled with its module's path.
        equations = jax.make_jaxpr(encode)(variables, image).jaxpr.eqns
    # A position table is interpolated once for the whole batch.
    equations = [each for each in equations if "/position/" not in f"{each.source_info.name_stack}/"]
    params = traverse_util.flatten_dict(variables["params"], sep="/")
    return Size(
        sum(occurrences(path) * leaf.size for path, leaf in params.items()),
        sum(occurrences(equation.source_info.name_stack) * macs_of(equation) for equation in equations),
    )


def measure_all(specs: Sequence[ModelSpec]) -> list[Size]:
    """`measure` at its defaults, remembered on disk for as long as the models' code stays the same."""
    code = b"".join(path.read_bytes() for path in sorted(pathlib.Path(__file__).parent.rglob("*.py")))
    path = environment.cache_dir("sizes") / f"{hashlib.sha256(code + repr(specs).encode()).hexdigest()}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return [Size(**size) for size in json.loads(path.read_bytes())]
    log.info("Counting, which takes a few seconds the first time...")
    sizes = [measure(spec) for spec in specs]
    with contextlib.suppress(OSError):  # A read-only home only costs time.
        storage.write_json(path, [dataclasses.asdict(size) for size in sizes])
    return sizes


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
