"""Parameters and multiply-accumulates, counted by tracing the real modules."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from vit_jax.models.classifier import Classifier
from vit_jax.models.execution import Execution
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
    if spec.is_transformer and spec.depth > 2:  # Blocks are all alike, and tracing 32 takes seconds.
        one, two = (measure(spec.replace(depth=depth), image_size, channels, num_classes) for depth in (1, 2))
        more = spec.depth - 1
        return Size(one.params + more * (two.params - one.params), one.macs + more * (two.macs - one.macs))
    model = Classifier(spec, num_classes, Execution())
    image = jax.ShapeDtypeStruct((1, *image_size, channels), jnp.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), image)

    def encode(variables: Any, images: jax.Array) -> Any:
        return model.apply(variables, method=lambda bound: bound.backbone(images, grid=True))

    return Size(count_params(variables["params"]), count_macs(jax.make_jaxpr(encode)(variables, image).jaxpr))


def count_macs(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        options = equation.params
        if equation.primitive.name == "dot_general":
            contracted = options["dimension_numbers"][0][0]
            inner = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += equation.outvars[0].aval.size * inner
        elif equation.primitive.name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            inner = kernel.size // kernel.shape[options["dimension_numbers"].rhs_spec[0]]
            total += equation.outvars[0].aval.size * inner
        else:
            trips = options["length"] if equation.primitive.name == "scan" else 1
            total += trips * sum(count_macs(inner) for inner in core.jaxprs_in_params(options))
    return total
