"""Translates a JAX function to an ONNX graph, a primitive at a time, so that every model shares one exporter.

The function is traced at a batch size that is a large prime. Any axis that the prime divides grows with
the batch, and is left free in the graph.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend import core
from onnx import helper, numpy_helper

from vit_jax.errors import UserError

OPSET = 17
_BATCH = 1_000_003
_SAME_OPERATOR = {
    **{
        name: name.title()
        for name in ("add", "sub", "mul", "div", "max", "min", "neg", "exp", "tanh", "sqrt")
    },
    "erf": "Erf",
    "logistic": "Sigmoid",
}
_NO_EFFECT = ("stop_gradient", "name", "copy", "copy_p", "optimization_barrier")
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call")
_REARRANGEMENTS = ("gather", "rev", "tile")

Value = str | np.ndarray  # A tensor of the graph, or a constant.
Shape = Sequence[int]


def translate(
    function: Callable[[dict[str, Any], jax.Array], jax.Array],
    weights: Mapping[str, np.ndarray],
    example_shape: Shape,
    input_name: str,
    output_name: str,
) -> onnx.GraphProto:
    """The graph of `function(weights, batch)`. The weights are its initializers, under their own names."""
    batch = jax.ShapeDtypeStruct((_BATCH, *example_shape), np.float32)
    traced = jax.make_jaxpr(function)(dict(weights), batch)
    builder = _Builder(input_name)
    (result,) = builder.run(traced, [*sorted(weights), input_name])
    builder.nodes.append(helper.make_node("Identity", [builder.name(result)], [output_name]))

    def port(name: str, shape: Shape) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])

    ports = [port(input_name, example_shape)], [port(output_name, traced.out_avals[0].shape[1:])]
    graph = helper.make_graph(builder.nodes, "vit_jax", *ports, builder.constants.values())
    for name, array in weights.items():
        graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
    return graph


def _grows(length: int) -> bool:
    return length > 0 and length % _BATCH == 0


def _ints(values: Any) -> np.ndarray:
    return np.asarray(values, np.int64)


def _unsupported(what: str) -> UserError:
    return UserError(f"This model uses {what}, which the ONNX exporter cannot translate; try another format.")


class _Builder:
    """Has an `op_NAME` method for each primitive that is not simply one ONNX operator."""

    def __init__(self, input_name: str) -> None:
        self.input_name = input_name
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[Any, onnx.TensorProto] = {}

    def name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        key = value.dtype, value.shape, value.tobytes()
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(value, f"constant_{len(self.constants)}")
        return self.constants[key].name

    def node(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(operator, [*map(self.name, inputs)], [output], output, **attributes)
        )
        return output

    def run(self, traced: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = traced.jaxpr
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*map(np.asarray, traced.consts), *arguments], strict=True)
        )

        def read(atom: Any) -> Value:
            return values[atom] if isinstance(atom, core.Var) else np.asarray(atom.val, atom.aval.dtype)

        for equation in jaxpr.eqns:
            results = self.apply(equation, [read(atom) for atom in equation.invars])
            values.update(
                zip(equation.outvars, results if isinstance(results, list) else [results], strict=True)
            )
        return [read(atom) for atom in jaxpr.outvars]

    def apply(self, equation: Any, inputs: list[Value]) -> Any:
        name, params = equation.primitive.name, equation.params
        shapes = [atom.aval.shape for atom in equation.invars]
        out = equation.outvars[0].aval.shape
        if name in _CALLS:
            return self.run(params.get("jaxpr") or params["call_jaxpr"], inputs)
        if name in _NO_EFFECT:
            return inputs
        if not any(isinstance(x, str) for x in inputs) and not any(map(_grows, out)):
            return jax.tree.map(np.asarray, equation.primitive.bind(*inputs, **params))
        if name in _SAME_OPERATOR:
            return self.node(_SAME_OPERATOR[name], *inputs)
        if name in ("reshape", "squeeze") and (name == "squeeze" or params["dimensions"] is None):
            return self.reshape(inputs[0], out)
        if name in _REARRANGEMENTS:
            return self.rearrange(equation, inputs)
        if not hasattr(self, f"op_{name}"):
            raise _unsupported(f"JAX's {name}")
        return getattr(self, f"op_{name}")(*inputs, shapes=shapes, out=out, **params)

    def reshape(self, x: Value, shape: Shape) -> str:
        return self.node("Reshape", x, _ints([-1 if _grows(length) else length for length in shape]))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        order = [int(axis) for axis in order]
        return x if order == sorted(order) else self.node("Transpose", x, perm=order)

    def rearrange(self, equation: Any, inputs: list[Value]) -> str:
        """Runs a fixed shuffle of a position table on its row numbers, and looks those rows up."""
        shape, (table, *rest) = equation.invars[0].aval.shape, inputs
        if any(map(_grows, shape)) or any(isinstance(x, str) for x in rest):
            raise _unsupported(f"JAX's {equation.primitive.name} on activations")
        places = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
        taken = _ints(equation.primitive.bind(places, *rest, **equation.params))
        rows = taken[..., 0] // shape[-1]
        if len(shape) != 2 or not np.array_equal(_ints(places)[rows], taken):
            raise _unsupported(f"JAX's {equation.primitive.name} on parts of a table's rows")
        return self.node("Gather", table, rows)

    def op_convert_element_type(self, x: Value, new_dtype: Any, **_: Any) -> str:
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(new_dtype)))

    def op_rsqrt(self, x: Value, **_: Any) -> str:
        return self.node("Reciprocal", self.node("Sqrt", x))

    def op_erfc(self, x: Value, **_: Any) -> str:
        return self.node("Sub", np.ones((), np.float32), self.node("Erf", x))

    def op_square(self, x: Value, **_: Any) -> str:
        return self.node("Mul", x, x)

    def op_integer_pow(self, x: Value, y: int, **_: Any) -> str:
        return self.node("Pow", x, np.asarray(y, np.float32))

    def op_reduce_sum(self, x: Value, axes: Shape, **_: Any) -> str:
        return self.node("ReduceSum", x, _ints(axes), keepdims=0, noop_with_empty_axes=1)

    def op_reduce_max(self, x: Value, axes: Shape, **_: Any) -> str:
        return self.node("ReduceMax", x, axes=list(axes), keepdims=0)

    def op_transpose(self, x: Value, permutation: Shape, **_: Any) -> Value:
        return self.transpose(x, permutation)

    def op_concatenate(self, *parts: Value, dimension: int, **_: Any) -> str:
        return self.node("Concat", *parts, axis=dimension)

    def op_broadcast_in_dim(
        self, x: Value, shapes: list[Shape], out: Shape, broadcast_dimensions: Shape, **_: Any
    ) -> str:
        kept = dict(zip(broadcast_dimensions, shapes[0], strict=True))
        x = self.reshape(x, [kept.get(axis, 1) for axis in range(len(out))])
        repeats = [length // kept.get(axis, 1) for axis, length in enumerate(out)]
        if math.prod(repeats) == 1:
            return x
        target: Value = _ints([0 if _grows(count) else count for count in repeats])
        if any(map(_grows, repeats)):
            batch = self.node("Shape", self.input_name, start=0, end=1)
            per_example = _ints([count // _BATCH if _grows(count) else 0 for count in repeats])
            target = self.node("Add", target, self.node("Mul", batch, per_example))
        return self.node("Expand", x, target)

    def op_slice(
        self,
        x: Value,
        shapes: list[Shape],
        start_indices: Shape,
        limit_indices: Shape,
        strides: Shape | None,
        **_: Any,
    ) -> str:
        ends = [
            np.iinfo(np.int64).max if end == length else end
            for end, length in zip(limit_indices, shapes[0], strict=True)
        ]
        steps = strides or [1] * len(ends)
        return self.node("Slice", x, _ints(start_indices), _ints(ends), _ints(range(len(ends))), _ints(steps))

    def op_split(self, x: Value, sizes: Shape, axis: int, **_: Any) -> list[str]:
        ends = np.cumsum(sizes)
        return [
            self.node("Slice", x, _ints([end - size]), _ints([end]), _ints([axis]))
            for size, end in zip(sizes, ends, strict=True)
        ]

    def op_pad(self, x: Value, filler: Value, padding_config: Sequence[Shape], **_: Any) -> str:
        before, after, between = zip(*padding_config, strict=True)
        if any(between):
            raise _unsupported("interior padding")
        return self.node("Pad", x, _ints([*before, *after]), filler)

    def op_dot_general(
        self, x: Value, y: Value, shapes: list[Shape], out: Shape, dimension_numbers: Any, **_: Any
    ) -> str:
        """As a MatMul, which runtimes optimise and Einsum they do not."""
        (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
        x_free, y_free = (
            [axis for axis in range(len(shape)) if axis not in (*summed, *batch)]
            for shape, summed, batch in zip(shapes, *dimension_numbers, strict=True)
        )
        if len(shapes[1]) == 2 and (tuple(x_summed), tuple(y_summed), x_batch) == (
            (len(shapes[0]) - 1,),
            (0,),
            (),
        ):
            return self.node("MatMul", x, y)

        def as_matrices(value: Value, shape: Shape, *groups: Shape) -> str:
            moved = self.transpose(value, [axis for group in groups for axis in group])
            return self.reshape(moved, [math.prod(shape[axis] for axis in group) for group in groups])

        x, y = (
            as_matrices(x, shapes[0], x_batch, x_free, x_summed),
            as_matrices(y, shapes[1], y_batch, y_summed, y_free),
        )
        return self.reshape(self.node("MatMul", x, y), out)

    def op_conv_general_dilated(
        self, x: Value, kernel: Value, dimension_numbers: Any, **params: Any
    ) -> Value:
        if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1:
            raise _unsupported("a transposed convolution")
        x_order, kernel_order, out_order = dimension_numbers
        y = self.node(
            "Conv",
            self.transpose(x, x_order),
            self.transpose(kernel, kernel_order),
            strides=list(params["window_strides"]),
            pads=_ints(params["padding"]).T.ravel().tolist(),
            dilations=list(params["rhs_dilation"]),
            group=params["feature_group_count"],
        )
        return self.transpose(y, np.argsort(out_order).tolist())

    def op_reduce_window_max(
        self, x: Value, window_dimensions: Shape, window_strides: Shape, padding: Any, **_: Any
    ) -> Value:
        """Over the rows and columns of an NHWC map."""
        y = self.node(
            "MaxPool",
            self.transpose(x, (0, 3, 1, 2)),
            kernel_shape=list(window_dimensions[1:3]),
            strides=list(window_strides[1:3]),
            pads=_ints(padding[1:3]).T.ravel().tolist(),
        )
        return self.transpose(y, (0, 2, 3, 1))
