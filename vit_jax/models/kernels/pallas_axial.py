"""AxialResNet's attention for TPUs, forward and backward, with relative positions on query, key and value.

Its heads have as few as 4 channels, which would leave the matrix units all but empty. So each of the vector
unit's lanes takes one line of the feature map, as [channels, positions, lines], and scores never reach HBM.
A grid step is one head of 128 lines, and loops over the queries.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vit_jax.models.kernels.pallas_attention import Interpret
from vit_jax.models.kernels.tiling import LANES

Ref = Any


def attention(qkv: jax.Array, tables: Sequence[jax.Array], *, interpret: Interpret = False) -> jax.Array:
    """`axial_resnet.attend_along`, on one device."""
    batch, per_image, length, _ = qkv.shape
    lines = per_image * batch
    # XLA's convolutions keep the batch inside the rows, so this order saves a copy.
    across = qkv.swapaxes(0, 1).reshape(lines, length, -1).T
    # Lines of zeros add nothing to the tables' gradients.
    across = jnp.pad(across, ((0, 0), (0, 0), (0, -lines % LANES)))
    # In this order, what query i needs for keys 0, 1, ... is the rows from length - 1 - i on.
    of_query, of_key, of_value = tables
    table = jnp.concatenate([of_query[::-1], of_key, of_value[::-1]], axis=1).T
    table = jnp.broadcast_to(table[..., None].astype(jnp.float32), (*table.shape, LANES))
    out = _attention(of_query.shape[1], interpret, across, table)
    return out[..., :lines].T.reshape(per_image, batch, length, -1).swapaxes(0, 1)


def _channels(key_depth: int, table_ref: Ref) -> tuple[range, range, range]:
    """Those of a head that are its query, key and value."""
    return range(key_depth), range(key_depth, 2 * key_depth), range(2 * key_depth, table_ref.shape[0])


def _weights(key_depth: int, qkv: Ref, table: Ref, i: Any, offsets: Any) -> jax.Array:
    """[keys, lines], of query i."""
    queries, keys, _ = _channels(key_depth, table)
    terms = (
        qkv[q, i] * (qkv[k] + table[q, offsets]) + qkv[k] * table[k, offsets]
        for q, k in zip(queries, keys, strict=True)
    )
    scores = functools.reduce(jnp.add, terms)
    weights = jnp.exp(scores - scores.max(axis=0, keepdims=True))
    return weights * (1 / _over_keys(weights))


def _over_keys(x: jax.Array) -> jax.Array:
    return x.sum(axis=0, keepdims=True)


def _for_each_query(length: int, body: Callable[[Any, Any], None]) -> None:
    """Calls `body` with the query's row, and the rows of the table that hold its offsets to every key."""
    lax.fori_loop(0, length, lambda i, _: body(pl.ds(i, 1), pl.ds(length - 1 - i, length)), None)


def _forward_kernel(key_depth: int, qkv_ref: Ref, table: Ref, out_ref: Ref, qkv: Ref, out: Ref) -> None:
    qkv[...] = qkv_ref[...].astype(jnp.float32)

    def attend(i: Any, offsets: Any) -> None:
        weights = _weights(key_depth, qkv, table, i, offsets)
        for channel, v in enumerate(_channels(key_depth, table)[2]):
            out[channel, i] = _over_keys(weights * (qkv[v] + table[v, offsets]))

    _for_each_query(qkv.shape[1], attend)
    out_ref[...] = out[...].astype(out_ref.dtype)


def _backward_kernel(key_depth: int, *refs: Ref) -> None:
    qkv_ref, table, d_out_ref, d_qkv_ref, d_table, qkv, d_out, d_qkv = refs
    queries, keys, values = _channels(key_depth, table)
    qkv[...], d_out[...] = qkv_ref[...].astype(jnp.float32), d_out_ref[...].astype(jnp.float32)
    d_qkv[...] = jnp.zeros_like(d_qkv)

    @pl.when(pl.program_id(1) == 0)
    def _clear() -> None:
        d_table[...] = jnp.zeros_like(d_table)

    def pull_back(i: Any, offsets: Any) -> None:
        weights = _weights(key_depth, qkv, table, i, offsets)
        terms = (d_out[channel, i] * (qkv[v] + table[v, offsets]) for channel, v in enumerate(values))
        d_weights = functools.reduce(jnp.add, terms)
        d_scores = weights * (d_weights - _over_keys(weights * d_weights))
        for channel, v in enumerate(values):
            d_value = weights * d_out[channel, i]
            d_qkv[v] += d_value
            d_table[v, offsets] += d_value
        for q, k in zip(queries, keys, strict=True):
            d_qkv[q, i] = _over_keys(d_scores * (qkv[k] + table[q, offsets]))
            by_query = d_scores * qkv[q, i]
            d_qkv[k] += by_query + d_scores * table[k, offsets]
            d_table[q, offsets] += by_query
            d_table[k, offsets] += d_scores * qkv[k]

    _for_each_query(qkv.shape[1], pull_back)
    d_qkv_ref[...] = d_qkv[...].astype(d_qkv_ref.dtype)


def _call(
    kernel: Callable[..., None], key_depth: int, qkv: jax.Array, table: jax.Array, **options: Any
) -> Any:
    return pl.pallas_call(
        functools.partial(kernel, key_depth),
        grid=(len(qkv) // len(table), qkv.shape[2] // LANES),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        **options,
    )


def _blocks(key_depth: int, qkv: jax.Array, table: jax.Array) -> tuple[pl.BlockSpec, ...]:
    """Of the projections, the table and the output. The grid is (heads, lines)."""
    length = qkv.shape[1]
    return (
        pl.BlockSpec((len(table), length, LANES), lambda head, lines: (head, 0, lines)),
        pl.BlockSpec(table.shape, lambda head, lines: (0, 0, 0)),
        pl.BlockSpec((len(table) - 2 * key_depth, length, LANES), lambda head, lines: (head, 0, lines)),
    )


def _float32_copies(*blocks: Any) -> list[Any]:
    return [pltpu.VMEM(block.block_shape, jnp.float32) for block in blocks]


# Jitted so that a stage's units share one trace and one lowering of each kernel.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(key_depth: int, interpret: Interpret, qkv: jax.Array, table: jax.Array) -> jax.Array:
    projections, whole_table, outputs = _blocks(key_depth, qkv, table)
    width = len(qkv) // len(table) * (len(table) - 2 * key_depth)
    return _call(
        _forward_kernel,
        key_depth,
        qkv,
        table,
        name="axial_forward",
        in_specs=[projections, whole_table],
        out_specs=outputs,
        out_shape=jax.ShapeDtypeStruct((width, *qkv.shape[1:]), qkv.dtype),
        scratch_shapes=_float32_copies(projections, outputs),
        interpret=interpret,
    )(qkv, table)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(
    key_depth: int, interpret: Interpret, saved: tuple[jax.Array, jax.Array], d_out: jax.Array
) -> tuple[jax.Array, jax.Array]:
    qkv, table = saved
    projections, whole_table, outputs = _blocks(key_depth, qkv, table)
    # It is written once for each head, which is too seldom to be worth a second buffer.
    heads_table = pl.BlockSpec(table.shape, lambda head, lines: (head, 0, 0), pipeline_mode=pl.Buffered(1))
    d_qkv, d_tables = _call(
        _backward_kernel,
        key_depth,
        qkv,
        table,
        name="axial_backward",
        in_specs=[projections, whole_table, outputs],
        out_specs=(projections, heads_table),
        out_shape=(
            jax.ShapeDtypeStruct(qkv.shape, qkv.dtype),
            jax.ShapeDtypeStruct((len(qkv), *table.shape[1:]), jnp.float32),
        ),
        scratch_shapes=_float32_copies(projections, outputs, projections),
        interpret=interpret,
    )(qkv, table, d_out)
    return d_qkv, d_tables.reshape(-1, *table.shape).sum(axis=0)


def _forward_and_save(
    key_depth: int, interpret: Interpret, qkv: jax.Array, table: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _forward(key_depth, interpret, qkv, table), (qkv, table)


_attention = jax.custom_vjp(_forward, nondiff_argnums=(0, 1))
_attention.defvjp(_forward_and_save, _backward)
