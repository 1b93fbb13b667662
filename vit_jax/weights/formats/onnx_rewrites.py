"""JAX primitives that ONNX lacks, written in terms of those that it has.

Each rewrite takes a primitive's inputs and parameters. An input that is a constant comes as a NumPy array.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from vit_jax.weights.formats.onnx_operators import Shape, Unsupported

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


def _placed(part: Any, starts: Shape, shape: Shape) -> jax.Array:
    margins = [
        (start, whole - start - n, 0) for start, n, whole in zip(starts, part.shape, shape, strict=True)
    ]
    return lax.pad(part, np.zeros((), part.dtype), margins)


def _dynamic_update_slice(x: Any, part: Any, *starts: Any, **_: Any) -> jax.Array:
    if not all(isinstance(start, np.ndarray) for start in starts):
        raise Unsupported("JAX's dynamic_update_slice at a computed place")
    corner = np.clip(starts, 0, np.subtract(x.shape, part.shape)).tolist()
    return jnp.where(_placed(jnp.ones(part.shape), corner, x.shape) > 0, _placed(part, corner, x.shape), x)


def _scatter(
    combine: Callable[..., Any], x: Any, indices: Any, part: Any, dimension_numbers: Any, **_: Any
) -> Any:
    """Of one block, as in `x.at[:, 0].set(y)`."""
    numbers = dimension_numbers
    if not isinstance(indices, np.ndarray) or indices.ndim != 1:
        raise Unsupported("JAX's scatter (x.at[...]) with an array of indices or a computed index")
    given = dict(zip(numbers.scatter_dims_to_operand_dims, indices.tolist(), strict=True))
    corner = [given.get(axis, 0) for axis in range(x.ndim)]
    part = lax.expand_dims(part, numbers.inserted_window_dims)
    ends = np.add(corner, part.shape)
    if min(corner) < 0 or (ends > x.shape).any():
        raise Unsupported("JAX's scatter (x.at[...]) out of bounds")
    return _dynamic_update_slice(
        x, combine(lax.slice(x, corner, ends.tolist()), part), *map(np.asarray, corner)
    )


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
