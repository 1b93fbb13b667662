"""Translates a JAX function to an ONNX graph, a primitive at a time, so that every model shares one exporter.

The function is traced at a batch size that is a large prime. Any number that the prime divides grows with
the batch, and is left free in the graph. A second prime must give the same graph, which shows that the batch
size is fixed nowhere else.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend import core
from onnx import helper, numpy_helper

from vit_jax.errors import UserError
from vit_jax.weights.formats.onnx_operators import Operators, Shape, Unsupported, Value, element_type
from vit_jax.weights.formats.onnx_rewrites import REWRITES

OPSET = 17
_BATCHES = (1_000_003, 1_000_033)
_NO_EFFECT = (
    *("stop_gradient", "name", "copy", "copy_p", "optimization_barrier", "reduce_precision"),
    *("device_put", "sharding_constraint", "layout_constraint"),
)
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum},
    **{"eq": np.equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"abs": np.abs, "and": np.bitwise_and, "select_n": lambda which, *cases: np.choose(which, cases)},
}


def translate(
    function: Callable[[dict[str, Any], jax.Array], jax.Array],
    weights: Mapping[str, np.ndarray],
    example_shape: Shape,
    input_name: str,
    output_name: str,
) -> onnx.GraphProto:
    """The graph of `function(weights, batch)`. The weights are its initializers, under their own names."""

    def graph_at(batch: int) -> onnx.GraphProto:
        examples = jax.ShapeDtypeStruct((batch, *example_shape), np.float32)
        traced = jax.make_jaxpr(function)(dict(weights), examples)
        builder = _Translator(input_name, batch)
        (result,) = builder.run(traced, [*sorted(weights), input_name])
        builder.nodes.append(helper.make_node("Identity", [builder.name(result)], [output_name]))
        ports = [builder.port(input_name, examples)], [builder.port(output_name, traced.out_avals[0])]
        return helper.make_graph(builder.nodes, "vit_jax", *ports, builder.constants.values())

    try:
        graph, other = map(graph_at, _BATCHES)
        if graph.SerializeToString() != other.SerializeToString():
            raise Unsupported("a number computed from the batch size")
    except Unsupported as error:
        where = f" in {'/'.join(error.modules)}" if error.modules else ""
        raise UserError(
            f"This model uses {error}{where}, which the ONNX exporter cannot translate."
            " Write that part with other operations, or try another format."
        ) from None
    for name, array in weights.items():
        graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
    return graph


def _constant(value: Any) -> Any:
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return value if is_key else np.asarray(value)


def _compute(equation: Any, inputs: list[Any]) -> Any:
    """JAX compiles a program for each primitive that it runs, so NumPy does the commonest."""
    name, params, out = equation.primitive.name, equation.params, equation.outvars[0].aval
    if all(isinstance(x, np.ndarray) for x in inputs) and out.dtype in (np.float32, np.int32, np.bool_):
        if name in _IN_NUMPY:
            with np.errstate(all="ignore"):
                return np.asarray(_IN_NUMPY[name](*inputs), out.dtype)
        if name == "broadcast_in_dim":
            new_axes = [axis for axis in range(out.ndim) if axis not in params["broadcast_dimensions"]]
            return np.broadcast_to(np.expand_dims(inputs[0], new_axes), out.shape)
    return jax.tree.map(_constant, equation.primitive.bind(*inputs, **params))


def _needed(jaxpr: Any) -> list[Any]:
    """The equations that the outputs depend on. The others need not be translatable."""
    wanted, needed = {atom for atom in jaxpr.outvars if isinstance(atom, core.Var)}, []
    for equation in reversed(jaxpr.eqns):
        if wanted.intersection(equation.outvars):
            wanted.update(atom for atom in equation.invars if isinstance(atom, core.Var))
            needed.append(equation)
    return needed[::-1]


class _Translator(Operators):
    """Walks a traced program, and computes at once whatever depends on no input or weight."""

    def run(self, traced: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, constants = getattr(traced, "jaxpr", traced), map(_constant, getattr(traced, "consts", ()))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Any) -> Value:
            if isinstance(atom, core.Var):
                return values[atom]
            number = np.asarray(atom.val, atom.aval.dtype)
            if not number.ndim and 0 < float(number.real) < 2**31 and self.grows(float(number.real)):
                return self.cast(self.reshape(self.lengths([int(number.real)]), ()), number.dtype)
            return number

        for equation in _needed(jaxpr):
            try:
                results = self.apply(equation, [read(atom) for atom in equation.invars])
            except Unsupported as error:
                error.modules[:0] = filter(None, [str(equation.source_info.name_stack)])
                raise
            results = results if isinstance(results, list | tuple) else [results]
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def apply(self, equation: Any, inputs: list[Value]) -> Any:
        name, params = equation.primitive.name.replace("-", "_"), equation.params
        types, outs = ([atom.aval for atom in atoms] for atoms in (equation.invars, equation.outvars))
        if name in _CALLS:
            return self.run(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], inputs)
        if name in _NO_EFFECT:
            return inputs
        grows = any(self.grows(length) for out in outs for length in out.shape)
        if not grows and not any(isinstance(x, str) for x in inputs):
            return _compute(equation, inputs)
        if len(outs) == 1 and 0 in outs[0].shape:  # Runtimes differ on how empty arrays broadcast.
            return self.cast(self.node("ConstantOfShape", self.lengths(outs[0].shape)), outs[0].dtype)
        if name in REWRITES:
            return self.rewrite(lambda *arrays: REWRITES[name](*arrays, **params), inputs, types)
        if name == "scan":
            return self.scan(inputs, types, outs, **params)
        return self.operate(name, inputs, types, outs[0], params)

    def rewrite(self, function: Callable[..., Any], inputs: list[Value], types: list[Any]) -> list[Value]:
        """Translates `function` in a primitive's place. It gets constants as NumPy arrays."""
        live = [i for i, x in enumerate(inputs) if isinstance(x, str)]

        def on_live(*arrays: jax.Array) -> Any:
            given = dict(zip(live, arrays, strict=True))
            return function(*(given.get(i, x) for i, x in enumerate(inputs)))

        abstract = (jax.ShapeDtypeStruct(types[i].shape, types[i].dtype) for i in live)
        return self.run(jax.make_jaxpr(on_live)(*abstract), [inputs[i] for i in live])

    def port(self, name: str, array: Any) -> onnx.ValueInfoProto:
        shape = ["batch" if n == self.batch else None if self.grows(n) else int(n) for n in array.shape]
        return helper.make_tensor_value_info(name, element_type(array.dtype), shape)

    def scan(
        self,
        inputs: list[Value],
        types: list[Any],
        outs: list[Any],
        jaxpr: Any,
        length: int,
        reverse: bool,
        **_: Any,
    ) -> list[str]:
        body = getattr(jaxpr, "jaxpr", jaxpr)
        takes, gives = [atom.aval for atom in body.invars], [atom.aval for atom in body.outvars]
        # Inputs are shared, carried, then scanned. JAX's versions state the counts differently; ranks tell.
        scanned = sum(outer.ndim > inner.ndim for outer, inner in zip(types, takes, strict=True))
        carried = sum(outer.ndim == inner.ndim for outer, inner in zip(outs, gives, strict=True))
        shared = len(inputs) - scanned - carried
        ports = [self.port(self.new_name("step"), array) for array in takes[shared:]]
        outer, self.nodes = self.nodes, []
        results = self.run(jaxpr, [*inputs[:shared], *(port.name for port in ports)])
        ends = [self.port(self.node("Identity", x), array) for x, array in zip(results, gives, strict=True)]
        inner, self.nodes = self.nodes, outer
        if not scanned:  # ONNX takes the number of steps from a scanned input.
            inputs, scanned = [*inputs, self.count_to(length)], 1
            ports.append(self.port(self.new_name("step"), np.int64(0)))
        stacked = len(outs) - carried
        return self.node_with_outputs(
            len(outs),
            "Scan",
            *inputs[shared:],
            body=helper.make_graph(inner, self.new_name("body"), ports, ends),
            num_scan_inputs=scanned,
            scan_input_directions=[int(reverse)] * scanned,
            scan_output_directions=[int(reverse)] * stacked or None,
        )
