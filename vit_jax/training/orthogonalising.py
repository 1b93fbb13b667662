"""Muon's Newton-Schulz iteration, on stacks of equal matrices that the mesh's devices share out."""

import collections
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from vit_jax.models.backbone import MatrixShape
from vit_jax.models.execution import Execution

_WEIGHT_AXES = ("tensor", "fsdp")  # In the order in which they split a parameter's longest axis.
# optax rounds these to the matrix's dtype. In bfloat16 all three would round down, and the errors add up,
# so there the first is rounded up.
_COEFFICIENTS = {"float32": (3.4445, -4.7750, 2.0315), "bfloat16": (3.453125, -4.78125, 2.03125)}


class Share(NamedTuple):
    """How a stack is dealt to a mesh."""

    matrices: int  # For each device, zero padding included.
    ways: int  # The stack is cut this often along the data axis. The rest of that axis repeats the work.


def share_of(count: int, mesh: Any) -> Share:
    """The least work for a device, with the fewest cuts, since padding is gathered along with the rest.

    Neighbours on the data axis form a group, so a large run does not gather across its slices.
    """
    data, others = mesh.shape["data"], mesh.size // mesh.shape["data"]
    return min(Share(-(-count // (ways * others)), ways) for ways in range(1, data + 1) if data % ways == 0)


def stacks(shapes: Mapping[str, MatrixShape]) -> dict[MatrixShape, list[str]]:
    """The names of the matrices that have each (short, long) pair of sides."""
    found = collections.defaultdict(list)
    for name, shape in sorted(shapes.items()):
        found[min(shape), max(shape)].append(name)
    return dict(found)


def working_dtype(execution: Execution) -> str:
    """The iteration tolerates bfloat16, but a CPU gains nothing by it, and a float32 run asked for more."""
    return "bfloat16" if execution.dtype == "bfloat16" and execution.platform != "cpu" else "float32"


def orthogonalise(
    arrays: Mapping[str, jax.Array], shapes: Mapping[str, MatrixShape], steps: int, execution: Execution
) -> dict[str, jax.Array]:
    """Each array, read as a matrix of its shape in `shapes`, with its singular values brought near 1."""
    iterate, dtype, results = functools.partial(newton_schulz, steps=steps), working_dtype(execution), {}

    def turned(name: str, matrix: jax.Array) -> jax.Array:
        # Square ones too: FSDP splits their rows, and a stack is split by columns.
        return matrix.T if shapes[name][0] >= shapes[name][1] else matrix

    for names in stacks({name: shapes[name] for name in arrays}).values():
        stack = jnp.stack([turned(name, arrays[name].astype(dtype).reshape(shapes[name])) for name in names])
        for name, matrix in zip(names, _shared(iterate, stack, execution.mesh), strict=True):
            results[name] = turned(name, matrix).reshape(arrays[name].shape).astype(arrays[name].dtype)
    return results


def newton_schulz(stack: jax.Array, steps: int) -> jax.Array:
    """optax's Muon without momentum is its iteration alone. A matrix of zeros stays zero."""
    each = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    muon = optax.contrib.scale_by_muon(
        _COEFFICIENTS[stack.dtype.name],
        ns_steps=steps,
        beta=0.0,
        eps=1e-7,
        nesterov=False,
        weight_dimension_numbers=each,
    )
    result: Any = muon.update(stack, muon.init(stack))[0]
    return result


def _shared(function: Callable[[jax.Array], jax.Array], stack: jax.Array, mesh: Any) -> jax.Array:
    """`function(stack)`, with each device computing a few whole matrices.

    The stack arrives and leaves split as the weights are, so under FSDP no device holds all of it. The
    collectives are written out, because XLA would gather the whole stack to change between the two layouts.
    """
    if mesh is None or mesh.size == 1:
        return function(stack)
    (count, _, columns), data = stack.shape, mesh.shape["data"]
    matrices, ways = share_of(count, mesh)
    axes = tuple(axis for axis in _WEIGHT_AXES if mesh.shape[axis] > 1)
    pieces = math.prod(mesh.shape[axis] for axis in axes)
    per_way = matrices * pieces
    groups = [list(range(start, start + ways)) for start in range(0, data, ways)]

    def on_device(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, ((0, ways * per_way - count), (0, 0), (0, 0)))
        x = jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index("data") % ways * per_way, per_way)
        if axes:
            x = jax.lax.all_to_all(x, axes, split_axis=0, concat_axis=2, tiled=True)
        x = function(x)
        if axes:
            x = jax.lax.all_to_all(x, axes, split_axis=2, concat_axis=0, tiled=True)
        if ways > 1:
            x = jax.lax.all_gather(x, "data", axis_index_groups=groups, tiled=True)
        return x[:count]

    layout = PartitionSpec(None, None, axes or None)
    padded = jnp.pad(stack, ((0, 0), (0, 0), (0, -columns % pieces)))  # Columns of zeros change nothing.
    result = jax.shard_map(on_device, mesh=mesh, in_specs=layout, out_specs=layout, check_vma=False)(padded)
    return result[..., :columns]
