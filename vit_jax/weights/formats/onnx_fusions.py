"""Finds the functions that runtimes compute in one pass, and that JAX traces to several primitives each.

A function is recognised by tracing it on the same shapes, so no pattern depends on the version of JAX.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from vit_jax.models import layers
from vit_jax.models.vit_config import ViTConfig
from vit_jax.weights.formats.onnx_operators import Nodes, Shape, Value


class Fusion(NamedTuple):
    function: Callable[..., jax.Array]  # Its result has the shape of its first argument.
    write: Callable[..., str]  # Takes the graph, and then the same arguments.
    vectors: int = 0  # How many further arguments have one number for each place on the last axis.
    constants: int = 0  # How many after those are plain numbers.


def _layer_norm(x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: Any) -> Any:
    norm = layers.layer_norm(ViTConfig(), "float32", "norm").clone(epsilon=epsilon)
    return norm.apply({"params": {"scale": scale, "bias": bias}}, x)


def _write_layer_norm(graph: Nodes, x: Value, scale: Value, bias: Value, epsilon: np.ndarray) -> str:
    return graph.node("LayerNormalization", x, scale, bias, epsilon=float(epsilon))


def _write_gelu(graph: Nodes, x: Value) -> str:
    """This opset has no Gelu, but runtimes know this spelling of it."""
    root, one, half = (np.asarray(number, np.float32) for number in (2**0.5, 1, 0.5))
    twice_the_share = graph.node("Add", graph.node("Erf", graph.node("Div", x, root)), one)
    return graph.node("Mul", graph.node("Mul", x, twice_the_share), half)


_FUSIONS = (
    Fusion(jax.nn.softmax, lambda graph, x: graph.node("Softmax", x)),
    Fusion(functools.partial(jax.nn.gelu, approximate=False), _write_gelu),
    Fusion(_layer_norm, _write_layer_norm, vectors=2, constants=1),
)


class Fused(NamedTuple):
    """Stands in a traced program for the last equation of a function."""

    write: Callable[..., str]
    invars: list[Any]
    outvars: list[Any]


def fuse(jaxpr: Any) -> list[Any]:
    """The program's equations. Those that led up to a `Fused` stay, since something else may need them."""
    makers = _makers(jaxpr)
    return [_fused(equation, makers) or equation for equation in jaxpr.eqns]


def _makers(jaxpr: Any) -> dict[Any, Any]:
    return {equation.outvars[0]: equation for equation in jaxpr.eqns if len(equation.outvars) == 1}


def _fused(equation: Any, makers: Mapping[Any, Any]) -> Fused | None:
    if equation.primitive.name not in _last_primitives():
        return None
    (result,) = equation.outvars
    for fusion in _FUSIONS if result.aval.shape else ():
        arguments = _match(_traced(fusion, result.aval.shape), result, makers)
        if arguments and all(isinstance(x, core.Literal) for x in arguments[1 + fusion.vectors :]):
            return Fused(fusion.write, arguments, [result])
    return None


@functools.cache
def _last_primitives() -> set[str]:
    return {_traced(fusion, (2, 2)).eqns[-1].primitive.name for fusion in _FUSIONS}


@functools.lru_cache(maxsize=256)
def _traced(fusion: Fusion, shape: Shape) -> Any:
    shapes = [shape, *[shape[-1:]] * fusion.vectors, *[()] * fusion.constants]
    return jax.make_jaxpr(fusion.function)(*(jax.ShapeDtypeStruct(x, np.float32) for x in shapes)).jaxpr


def _match(pattern: Any, result: Any, makers: Mapping[Any, Any]) -> list[Any] | None:
    """The arguments for which `pattern` computes `result` by the very same steps, if there are any."""
    steps = _makers(pattern)
    arguments: dict[Any, Any] = {}

    def same(wanted: Any, found: Any) -> bool:
        if (wanted.aval.shape, wanted.aval.dtype) != (found.aval.shape, found.aval.dtype):
            return False
        if isinstance(wanted, core.Literal):
            return isinstance(found, core.Literal) and np.array_equal(wanted.val, found.val)
        if wanted in pattern.invars:
            return arguments.setdefault(wanted, found) is found
        if isinstance(found, core.Literal) or found not in makers or wanted not in steps:
            return False
        step, maker = steps[wanted], makers[found]
        is_alike = step.primitive is maker.primitive and step.params == maker.params
        return is_alike and all(map(same, step.invars, maker.invars))

    return [arguments[each] for each in pattern.invars] if same(pattern.outvars[0], result) else None
