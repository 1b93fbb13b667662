"""Translates a JAX function to an ONNX graph, a primitive at a time, so that every model shares one exporter.

The function is traced at a batch size that is a large prime. Any number that the prime divides grows with
the batch, and is left free in the graph. A second prime must give the same graph, which shows that the batch
size is fixed nowhere else.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import lax
from jax.extend import core
from onnx import helper, numpy_helper

from vit_jax.errors import UserError
from vit_jax.weights.formats import onnx_fusions, onnx_int8
from vit_jax.weights.formats.onnx_operators import Operators, Shape, Unsupported, Value, element_type

# ONNX's Gather. `jnp.take` would be traced to the very primitive that it is to replace.
_take = core.Primitive("take")
_take.def_impl(lambda x, indices, axis: np.take(x, indices, axis))
_take.def_abstract_eval(
    lambda x, indices, axis: jax.core.ShapedArray(
        (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype
    )
)


def _gather(
    x: Any, indices: Any, dimension_numbers: Any, slice_sizes: Shape, mode: Any, fill_value: Any, **_: Any
) -> jax.Array:
    """Merges the indexed axes into one, and looks up places along it."""
    numbers, lookups = dimension_numbers, indices.shape[:-1]
    starts = {axis: indices[..., i].astype(np.int32) for i, axis in enumerate(numbers.start_index_map)}
    for axis, paired in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        starts[axis] = lax.broadcasted_iota(np.int32, lookups, paired)
    indexed = sorted(starts)
    others = [axis for axis in range(x.ndim) if axis not in starts]
    limits = [x.shape[axis] if axis in starts else slice_sizes[axis] for axis in range(x.ndim)]
    if limits != list(x.shape):
        x = lax.slice(x, [0] * x.ndim, limits)

    places, in_bounds = jnp.zeros(lookups, np.int32), jnp.ones(lookups, bool)
    for axis in indexed:
        # Traced, so that an axis which grows with the batch has its true length.
        last = lax.sub(np.int32(x.shape[axis]), np.int32(slice_sizes[axis]))
        start = jnp.clip(starts[axis], 0, last)
        in_bounds &= start == starts[axis]
        start = start.reshape(*lookups, *[1] * (places.ndim - len(lookups)))
        places = (places * x.shape[axis] + start)[..., None] + lax.iota(np.int32, slice_sizes[axis])
    first = indexed[0]
    order = [*others[:first], *indexed, *others[first:]]
    merged = math.prod(x.shape[axis] for axis in indexed)
    x = jnp.transpose(x, order).reshape(*x.shape[:first], merged, *(x.shape[axis] for axis in others[first:]))
    taken = _take.bind(x, places, axis=first)

    # Its axes are the slice's, in `order`, with the lookups' in the midst of them.
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    kept = [axis for axis in sorted(order) if axis not in dropped]
    lookup_dims = [dim for dim in range(len(kept) + len(lookups)) if dim not in numbers.offset_dims]
    homes = dict(zip(kept, numbers.offset_dims, strict=True))
    targets = [*map(homes.get, order[:first]), *lookup_dims, *map(homes.get, order[first:])]
    taken = lax.squeeze(taken, [dim for dim, target in enumerate(targets) if target is None])
    result = taken.transpose(np.argsort([target for target in targets if target is not None]))
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return result
    return jnp.where(lax.expand_dims(in_bounds, numbers.offset_dims), result, np.asarray(fill_value, x.dtype))


def _dynamic_slice(x: Any, *starts: Any, slice_sizes: Shape, **_: Any) -> jax.Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size != x.shape[axis]:
            first = jnp.clip(start, 0, lax.sub(np.int32(x.shape[axis]), np.int32(size)))
            x = _take.bind(x, first.astype(np.int32) + lax.iota(np.int32, size), axis=axis)
    return x


def _with_block(x: Any, part: Any, corner: Shape) -> jax.Array:
    margins = [
        (start, side - start - n, 0) for start, n, side in zip(corner, part.shape, x.shape, strict=True)
    ]
    is_inside = lax.pad(jnp.ones(part.shape), np.float32(0), margins) > 0
    return jnp.where(is_inside, lax.pad(part, np.zeros((), part.dtype), margins), x)


def _dynamic_update_slice(x: Any, part: Any, *starts: Any, **_: Any) -> jax.Array:
    if not all(isinstance(start, np.ndarray) for start in starts):
        raise Unsupported("JAX's dynamic_update_slice at a computed place")
    return _with_block(x, part, np.clip(starts, 0, np.subtract(x.shape, part.shape)).tolist())


def _scatter(combine: Callable[..., Any], x: Any, indices: Any, part: Any, **params: Any) -> jax.Array:
    """Of one block, as in `x.at[:, 0].set(y)`."""
    numbers = params["dimension_numbers"]
    if not isinstance(indices, np.ndarray) or indices.ndim != 1:
        raise Unsupported("JAX's scatter (x.at[...]) with an array of indices or a computed index")
    given = dict(zip(numbers.scatter_dims_to_operand_dims, indices.tolist(), strict=True))
    corner = [given.get(axis, 0) for axis in range(x.ndim)]
    part = lax.expand_dims(part, numbers.inserted_window_dims)
    ends = np.add(corner, part.shape)
    if min(corner) < 0 or (ends > x.shape).any():
        raise Unsupported("JAX's scatter (x.at[...]) out of bounds")
    return _with_block(x, combine(lax.slice(x, corner, ends.tolist()), part), corner)


def _set(*inputs: Any, update_jaxpr: Any, **params: Any) -> jax.Array:
    if update_jaxpr is not None and update_jaxpr.eqns:
        raise Unsupported("JAX's scatter with a function (x.at[...].apply)")
    return _scatter(lambda _, new: new, *inputs, **params)


def _split(x: Any, sizes: Shape, axis: int) -> list[jax.Array]:
    ends = np.cumsum(sizes).tolist()
    return [lax.slice_in_dim(x, end - size, end, axis=axis) for size, end in zip(sizes, ends, strict=True)]


def _unstack(x: Any, axis: int) -> list[jax.Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _tile(x: Any, reps: Shape) -> jax.Array:
    pairs = list(zip(reps, x.shape, strict=True))
    copies = lax.broadcast_in_dim(x, [n for pair in pairs for n in pair], range(1, 2 * x.ndim, 2))
    return copies.reshape([count * length for count, length in pairs])


def _cond(which: Any, *operands: Any, branches: Sequence[Any], **params: Any) -> list[jax.Array]:
    """Computes every branch, unless the choice is known."""
    if platforms := params.get("branches_platforms"):
        which = np.asarray(next(i for i, names in enumerate(platforms) if not names or "cpu" in names))
    if isinstance(which, np.ndarray):
        return core.jaxpr_as_fun(branches[int(which)])(*operands)
    results = [core.jaxpr_as_fun(branch)(*operands) for branch in branches]
    return [lax.select_n(which, *cases) for cases in zip(*results, strict=True)]


# Primitives that ONNX lacks, in terms of those that it has. A constant input comes as a NumPy array.
REWRITES: dict[str, Callable[..., Any]] = {
    "square": lambda x, **_: x * x,
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "log1p": lambda x, **_: jnp.log(1 + x),
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "exp2": lambda x, **_: jnp.exp(x * math.log(2)),
    "cbrt": lambda x, **_: jnp.sign(x) * jnp.abs(x) ** (1 / 3),
    "add_any": lax.add,
    "ne": lambda x, y: ~lax.eq(x, y),
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "reduce_or": lambda x, axes, **_: jnp.max(x.astype(np.int32), axes) > 0,
    "reduce_and": lambda x, axes, **_: jnp.min(x.astype(np.int32), axes) > 0,
    "split": _split,
    "stack": lambda *parts, axis: lax.concatenate([lax.expand_dims(x, [axis]) for x in parts], axis),
    "unstack": _unstack,
    "tile": _tile,
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "scatter": _set,
    "scatter_add": functools.partial(_scatter, jnp.add),
    "scatter_mul": functools.partial(_scatter, jnp.multiply),
    "cond": _cond,
}


OPSET = 17
_BATCHES = (1_000_003, 1_000_033)
_NO_EFFECT = (
    *("stop_gradient", "name", "copy", "copy_p", "optimization_barrier", "reduce_precision"),
    *("device_put", "sharding_constraint", "layout_constraint"),
)
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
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
    may_round: Collection[str] = (),
) -> onnx.GraphProto:
    """The graph of `function(weights, batch)`. The weights are its initializers, under their own names.

    Those in `may_round` are stored and multiplied in int8, if they are the matrices of dense layers.
    """
    matrices = onnx_int8.Matrices({name: weights[name] for name in may_round})

    def graph_at(batch: int) -> onnx.GraphProto:
        examples = jax.ShapeDtypeStruct((batch, *example_shape), np.float32)
        traced = jax.make_jaxpr(function)(dict(weights), examples)
        builder = _Translator(input_name, batch, matrices)
        (result,) = builder.run(traced, [*sorted(weights), input_name])
        builder.nodes.append(helper.make_node("Identity", [builder.name(result)], [output_name]))
        builder.nodes[:0] = matrices.restorers(builder.taken)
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
    for name, array in matrices.stored(weights).items():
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
    for equation in reversed(onnx_fusions.fuse(jaxpr)):
        if wanted.intersection(equation.outvars):
            wanted.update(atom for atom in equation.invars if isinstance(atom, core.Var))
            needed.append(equation)
    return needed[::-1]


class _Translator(Operators):
    """Walks a traced program, and computes at once whatever depends on no input or weight."""

    def __init__(self, input_name: str, batch: int, matrices: onnx_int8.Matrices) -> None:
        super().__init__(input_name, batch)
        self.matrices = matrices

    def dense(self, x: Value, matrix: Value, shape: Shape, out: Shape) -> str:
        if not (isinstance(matrix, str) and matrix in self.matrices.candidates):
            return super().dense(x, matrix, shape, out)
        rows = self.reshape(x, (math.prod(shape[:-1]), shape[-1]))
        return self.reshape(self.matrices.multiply(self, rows, matrix), out)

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
        if isinstance(equation, onnx_fusions.Fused):
            return equation.write(self, *inputs)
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
            return self.scan(inputs, types, outs, params)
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

    def scan(self, inputs: list[Value], types: list[Any], outs: list[Any], params: Any) -> list[str]:
        jaxpr, direction = params["jaxpr"], int(params["reverse"])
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
            inputs, scanned = [*inputs, self.count_to(params["length"])], 1
            ports.append(self.port(self.new_name("step"), np.int64(0)))
        return self.node_with_outputs(
            len(outs),
            "Scan",
            *inputs[shared:],
            body=helper.make_graph(inner, self.new_name("body"), ports, ends),
            num_scan_inputs=scanned,
            scan_input_directions=[direction] * scanned,
            scan_output_directions=[direction] * (len(outs) - carried) or None,
        )
