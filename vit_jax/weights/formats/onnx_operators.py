"""The ONNX nodes for each JAX primitive that has a close counterpart."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper

Value = str | np.ndarray  # A tensor of the graph, or a constant.
Shape = Sequence[int]

_SAME_NAME = (
    *("add", "sub", "mul", "div", "max", "min", "neg", "abs", "sign", "floor", "ceil", "exp", "log", "sqrt"),
    *("erf", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    "pow",
)
_LOGICAL = ("and", "or", "xor", "not")
_SAME_OPERATOR = {name: name.title() for name in (*_SAME_NAME, *_LOGICAL)} | {
    **{"logistic": "Sigmoid", "eq": "Equal", "lt": "Less", "gt": "Greater"},
    **{"le": "LessOrEqual", "ge": "GreaterOrEqual"},
}
_REDUCTIONS = {"reduce_max": "ReduceMax", "reduce_min": "ReduceMin", "reduce_prod": "ReduceProd"}
_SEARCHES = {"argmax": "ArgMax", "argmin": "ArgMin"}
_END = np.iinfo(np.int64).max


class Unsupported(Exception):
    """Its text completes "This model uses ..."."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.modules: list[str] = []  # Where, from the outside in.


def element_type(dtype: Any) -> int:
    """Every float becomes float32, since runtimes have few operators for the others."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise Unsupported("complex numbers, as an FFT does")
    if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
        raise Unsupported("random numbers")
    return helper.np_dtype_to_tensor_dtype(
        np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else dtype)
    )


def _ints(values: Any) -> np.ndarray:
    return np.asarray(values, np.int64)


class Nodes:
    """A graph under construction, for a program that was traced with `batch` examples."""

    def __init__(self, input_name: str, batch: int) -> None:
        self.input_name, self.batch = input_name, batch
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[Any, onnx.TensorProto] = {}
        self.taken: set[str] = set()  # What some node reads, even in the body of a loop.
        self._numbers = itertools.count()

    def grows(self, length: float) -> bool:
        return length > 0 and length % self.batch == 0

    def new_name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        dtype = helper.tensor_dtype_to_np_dtype(element_type(value.dtype))
        value = value.astype(dtype, copy=False)
        key = value.dtype, value.shape, value.tobytes()
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(value, f"constant_{len(self.constants)}")
        return self.constants[key].name

    def node_with_outputs(self, count: int, operator: str, *inputs: Value, **attributes: Any) -> list[str]:
        outputs = [self.new_name(operator) for _ in range(count)]
        self.nodes.append(
            helper.make_node(operator, [*map(self.name, inputs)], outputs, outputs[0], **attributes)
        )
        self.taken.update(self.nodes[-1].input)
        return outputs

    def node(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        return self.node_with_outputs(1, operator, *inputs, **attributes)[0]

    def lengths(self, lengths: Shape) -> Value:
        """These numbers, as they are at the batch size that the graph is run with."""
        fixed = _ints([0 if self.grows(length) else length for length in lengths])
        if not any(map(self.grows, lengths)):
            return fixed
        per_example = _ints([length // self.batch if self.grows(length) else 0 for length in lengths])
        batch = self.node("Shape", self.input_name, start=0, end=1)
        return self.node("Add", fixed, self.node("Mul", batch, per_example))

    def count_to(self, length: int) -> str:
        return self.node("Range", _ints(0), self.reshape(self.lengths([length]), ()), _ints(1))

    def cast(self, x: Value, dtype: Any) -> str:
        return self.node("Cast", x, to=element_type(dtype))

    def reshape(self, x: Value, shape: Shape) -> str:
        if sum(map(self.grows, shape)) > 1:
            return self.node("Reshape", x, self.lengths(shape))
        return self.node("Reshape", x, _ints([-1 if self.grows(length) else length for length in shape]))

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = [int(axis) for axis in order]
        return x if order == sorted(order) else self.node("Transpose", x, perm=order)

    def pad_last_axes(self, x: Value, padding: Any, filler: float = 0) -> Value:
        """All but the first two. A negative amount crops."""
        if not np.any(padding):
            return x
        return self.node(
            "Pad", x, _ints([(0, 0), (0, 0), *padding]).T.ravel(), np.asarray(filler, np.float32)
        )


# Each takes the graph `g`, and then what an `op_NAME` method takes.
_SHORT: dict[str, Callable[..., Value]] = {
    "convert_element_type": lambda g, x, out_type, **_: g.cast(x, out_type),
    "rsqrt": lambda g, x, **_: g.node("Reciprocal", g.node("Sqrt", x)),
    "integer_pow": lambda g, x, y, **_: g.node("Pow", x, np.asarray(y, np.float32)),
    "rem": lambda g, x, y, **_: g.node("Mod", x, y, fmod=1),
    "cumsum": lambda g, x, axis, reverse, **_: g.node("CumSum", x, _ints(axis), reverse=int(reverse)),
    "reshape": lambda g, x, out, dimensions, **_: g.reshape(g.transpose(x, dimensions or ()), out),
    "squeeze": lambda g, x, out, **_: g.reshape(x, out),
    "transpose": lambda g, x, permutation, **_: g.transpose(x, permutation),
    "concatenate": lambda g, *parts, dimension, **_: g.node("Concat", *parts, axis=dimension),
    "take": lambda g, x, indices, axis, **_: g.node("Gather", x, indices, axis=axis),
}


class Operators(Nodes):
    """Has an `op_NAME` method for each primitive that none of the tables above has."""

    def operate(
        self, name: str, inputs: list[Value], types: list[Any], out: Any, params: Mapping[str, Any]
    ) -> Any:
        if name in _LOGICAL and out.dtype != np.bool_:
            raise Unsupported(f"JAX's {name} on the bits of integers")
        if name in _SAME_OPERATOR:
            return self.node(_SAME_OPERATOR[name], *inputs)
        if name in _REDUCTIONS:
            axes = [int(axis) for axis in params["axes"]]
            return self.node(_REDUCTIONS[name], *inputs, axes=axes, keepdims=0) if axes else inputs
        if name in _SEARCHES:
            return self.cast(
                self.node(_SEARCHES[name], *inputs, axis=params["axes"][0], keepdims=0), out.dtype
            )
        if not (write := _SHORT.get(name) or getattr(Operators, f"op_{name}", None)):
            raise Unsupported("random numbers" if name.startswith("random_") else f"JAX's {name}")
        known = {"shapes": [array.shape for array in types], "out": out.shape, "out_type": out.dtype}
        return write(self, *inputs, **known, **params)

    def op_reduce_sum(self, x: Value, axes: Shape, **_: Any) -> str:
        return self.node("ReduceSum", x, _ints(axes), keepdims=0, noop_with_empty_axes=1)

    def op_round(self, x: Value, rounding_method: Any, **_: Any) -> str:
        if rounding_method.name != "TO_NEAREST_EVEN":
            raise Unsupported("JAX's round away from zero")
        return self.node("Round", x)

    def op_select_n(self, which: Value, *cases: Value, out_type: Any, **_: Any) -> Value:
        if out_type == np.bool_:  # onnxruntime has no Where for these.
            numbers = (self.cast(case, np.int32) for case in cases)
            return self.cast(self.op_select_n(which, *numbers, out_type=np.int32), np.bool_)
        if len(cases) == 2:
            return self.node("Where", self.cast(which, np.bool_), cases[1], cases[0])
        chosen, which = cases[0], self.cast(which, np.int64)
        for number, case in enumerate(cases[1:], start=1):
            chosen = self.node("Where", self.node("Equal", which, _ints(number)), case, chosen)
        return chosen

    def op_top_k(self, x: Value, k: int, axis: int = -1, **_: Any) -> list[str]:
        values, places = self.node_with_outputs(2, "TopK", x, _ints([k]), axis=axis)
        return [values, self.cast(places, np.int32)]

    def op_broadcast_in_dim(
        self, x: Value, shapes: list[Shape], out: Shape, broadcast_dimensions: Shape, **_: Any
    ) -> str:
        kept = dict(zip(broadcast_dimensions, shapes[0], strict=True))
        x = self.reshape(x, [kept.get(axis, 1) for axis in range(len(out))])
        repeats = [1 if length == kept.get(axis) else length for axis, length in enumerate(out)]
        return x if math.prod(repeats) == 1 else self.node("Expand", x, self.lengths(repeats))

    def op_iota(self, out: Shape, out_type: Any, dimension: int, **_: Any) -> str:
        numbers = self.cast(self.count_to(out[dimension]), out_type)
        return self.op_broadcast_in_dim(numbers, [(out[dimension],)], out, (dimension,))

    def op_slice(self, x: Value, shapes: list[Shape], strides: Shape | None, **params: Any) -> str:
        def bound(index: int, length: int) -> int:
            if index == length:
                return _END
            # Near the batch's end, count from there, as `jnp.pad` needs in its "edge" mode.
            return index - length if self.grows(length) and length - index < self.batch // 2 else index

        starts, ends = (list(map(bound, params[f"{side}_indices"], shapes[0])) for side in ("start", "limit"))
        axes, steps = _ints(range(len(ends))), _ints(strides or [1] * len(ends))
        return self.node("Slice", x, self.lengths(starts), self.lengths(ends), axes, steps)

    def op_rev(self, x: Value, dimensions: Shape, **_: Any) -> str:
        back = _ints([-1] * len(dimensions))
        return self.node("Slice", x, back, back * _END, _ints(dimensions), back)

    def op_pad(
        self, x: Value, filler: Value, shapes: list[Shape], padding_config: Sequence[Shape], **_: Any
    ) -> str:
        before, after, between = map(list, zip(*padding_config, strict=True))
        shape = list(shapes[0])
        for axis in np.flatnonzero(between):  # Pads each element, and takes the last one's back off.
            gaps = np.zeros((2, len(shape) + 1), np.int64)
            gaps[1, axis + 1] = between[axis]
            x = self.node("Pad", self.node("Unsqueeze", x, _ints([axis + 1])), gaps.ravel(), filler)
            shape[axis] *= between[axis] + 1
            after[axis] -= between[axis]
            x = self.reshape(x, shape)
        return self.node("Pad", x, self.lengths([*before, *after]), filler)

    def op_dot_general(
        self, x: Value, y: Value, shapes: list[Shape], out: Shape, dimension_numbers: Any, **_: Any
    ) -> str:
        """As a MatMul, which runtimes optimise and Einsum they do not."""
        (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
        x_free, y_free = (
            [axis for axis in range(len(shape)) if axis not in (*summed, *batch)]
            for shape, summed, batch in zip(shapes, *dimension_numbers, strict=True)
        )
        if len(shapes[1]) == 2 and not x_batch and [*x_summed, *y_summed] == [len(shapes[0]) - 1, 0]:
            return self.dense(x, y, shapes[0], out)
        if len(x_free) == len(x_summed) == len(y_free) == 1:  # A reshape would keep runtimes from fusing.
            x = self.transpose(x, [*x_batch, *x_free, *x_summed])
            return self.node("MatMul", x, self.transpose(y, [*y_batch, *y_summed, *y_free]))

        def as_matrices(value: Value, shape: Shape, *groups: Shape) -> str:
            moved = self.transpose(value, [axis for group in groups for axis in group])
            return self.reshape(moved, [math.prod(shape[axis] for axis in group) for group in groups])

        x = as_matrices(x, shapes[0], x_batch, x_free, x_summed)
        y = as_matrices(y, shapes[1], y_batch, y_summed, y_free)
        return self.reshape(self.node("MatMul", x, y), out)

    def dense(self, x: Value, matrix: Value, shape: Shape, out: Shape) -> str:
        return self.node("MatMul", x, matrix)

    def op_conv_general_dilated(
        self, x: Value, kernel: Value, shapes: list[Shape], dimension_numbers: Any, **params: Any
    ) -> Value:
        if params["batch_group_count"] != 1:
            raise Unsupported("a convolution with groups of examples")
        x_order, kernel_order, out_order = dimension_numbers
        x, kernel = self.transpose(x, x_order), self.transpose(kernel, kernel_order)
        strides, spread, dilations, padding = (
            _ints(params[name]) for name in ("window_strides", "lhs_dilation", "rhs_dilation", "padding")
        )
        groups, is_transposed = params["feature_group_count"], spread.max() > 1
        y: Value
        if is_transposed and groups == strides.max() == 1:
            axes = range(2, len(x_order))
            kernel = self.transpose(self.op_rev(kernel, axes), [1, 0, *axes])
            y = self.node("ConvTranspose", x, kernel, strides=spread.tolist(), dilations=dilations.tolist())
            # That is the convolution with as much padding as the kernel can reach.
            reach = (_ints([shapes[1][axis] for axis in kernel_order[2:]]) - 1) * dilations
            y = self.pad_last_axes(y, padding - reach[:, None])
        else:
            if is_transposed:
                gaps = [(0, 0, gap) for gap in (0, 0, *(spread - 1).tolist())]
                x = self.op_pad(x, np.zeros((), np.float32), [[shapes[0][axis] for axis in x_order]], gaps)
            y = self.node(
                "Conv",
                self.pad_last_axes(x, padding.clip(max=0)),
                kernel,
                strides=strides.tolist(),
                pads=padding.clip(min=0).T.ravel().tolist(),
                dilations=dilations.tolist(),
                group=groups,
            )
        return self.transpose(y, np.argsort(out_order))

    def op_reduce_window_max(self, x: Value, **params: Any) -> Value:
        return self._pool("MaxPool", x, **params)

    def op_reduce_window_min(self, x: Value, **params: Any) -> Value:
        return self.node("Neg", self._pool("MaxPool", self.node("Neg", x), **params))

    def op_reduce_window_sum(self, x: Value, **params: Any) -> Value:
        size = np.asarray(math.prod(params["window_dimensions"]), np.float32)
        return self.node("Mul", self._pool("AveragePool", x, **params), size)

    def _pool(
        self, operator: str, x: Value, shapes: list[Shape], out: Shape, out_type: Any, **params: Any
    ) -> Value:
        window, strides, padding = (
            _ints(params[n]) for n in ("window_dimensions", "window_strides", "padding")
        )
        pooled = np.flatnonzero((window > 1) | (strides > 1) | padding.any(1)).tolist()
        if {*params["base_dilation"], *params["window_dilation"]} != {1}:
            raise Unsupported("dilated pooling")
        if len(pooled) > 3 or not jnp.issubdtype(out_type, jnp.floating):
            raise Unsupported("pooling of integers, or over more than three axes")
        if not pooled:
            return x
        others = [axis for axis in range(len(out)) if axis not in pooled]
        order, window, padding = [*others, *pooled], window[pooled], padding[pooled]
        x = self.transpose(x, order)
        if len(others) != 2:  # ONNX wants one axis of examples and one of channels.
            x = self.reshape(x, [math.prod(out[axis] for axis in others), 1, *_ints(shapes[0])[pooled]])
        is_max = operator == "MaxPool"
        if padding.min() < 0 or (padding >= window[:, None]).any():  # onnxruntime refuses these.
            x, padding = self.pad_last_axes(x, padding, -np.inf if is_max else 0), 0 * padding
        y = self.node(
            operator,
            x,
            kernel_shape=window.tolist(),
            strides=strides[pooled].tolist(),
            pads=padding.T.ravel().tolist(),
            count_include_pad=None if is_max else 1,
        )
        if len(others) != 2:
            y = self.reshape(y, [out[axis] for axis in order])
        return self.transpose(y, np.argsort(order))
