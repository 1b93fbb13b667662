"""Attention for TPUs, forward and backward, on [batch, tokens, heads * dim].

An image has few enough tokens for all of a head's keys to stay on the chip, so there is no running
softmax, and scores never reach HBM. Scores are held as [keys, queries]: the softmax then reduces across
vector registers instead of within them, and a head of any size is a slice of rows of a transposed operand.

The kernels fetch each block once, which `vit-jax plan` relies on to cost them.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vit_jax.models.kernels.tiling import LANES, Tiling, choose_tiling, padded_head_dim, sequences_to_pack

Ref = Any
Interpret = bool | pltpu.InterpretParams
Qkv = Sequence[jax.Array]
_MASKED = -1e30


@dataclasses.dataclass(frozen=True)
class _Problem:
    tiling: Tiling
    tokens: int
    segment: int | None  # The length of each packed sequence, if there are several.
    scale: float
    interpret: Interpret

    @property
    def query_blocks(self) -> int:
        return pl.cdiv(self.tokens, self.tiling.queries)

    @property
    def log2_scale(self) -> float:
        """The hardware's exponential is base 2, so one multiplication both scales and changes base."""
        return self.scale * math.log2(math.e)


def attention(inputs: Qkv, biases: Qkv, num_heads: int, *, interpret: Interpret = False) -> jax.Array:
    """softmax(q k' / sqrt(dim)) v for each head, where (q, k, v) = inputs + biases, on one device.

    The biases come apart so that the backward kernel can sum their gradients while it has the terms at
    hand. XLA cannot fuse into a kernel, and would read all three gradients again.
    """
    batch, tokens, width = shape = inputs[0].shape
    dim, packed = width // num_heads, sequences_to_pack(batch, tokens)
    tiling = choose_tiling(batch // packed, packed * tokens, num_heads, padded_head_dim(tokens, dim))
    problem = _Problem(tiling, packed * tokens, tokens if packed > 1 else None, dim**-0.5, interpret)
    inputs = tuple(x.reshape(batch // packed, -1, width) for x in inputs)
    inputs, biases = jax.tree.map(
        lambda x: _resize_heads(x, num_heads, tiling.head_dim), (inputs, tuple(biases))
    )
    return _resize_heads(_attention(problem, inputs, biases), num_heads, dim).reshape(shape)


def _resize_heads(x: jax.Array, num_heads: int, dim: int) -> jax.Array:
    """Pads each head with zeros, or cuts that padding off."""
    if x.shape[-1] == num_heads * dim:
        return x
    heads = x.reshape(*x.shape[:-1], num_heads, -1)
    padding = [(0, 0, 0)] * x.ndim + [(0, dim - heads.shape[-1], 0)]
    return lax.pad(heads, jnp.zeros((), x.dtype), padding).reshape(*x.shape[:-1], -1)


class _Operand:
    """A block of [images, tokens, heads * dim], read a head at a time."""

    def __init__(self, ref: Ref, head_dim: int, valid_tokens: jax.Array | None = None):
        self._ref, self._head_dim, self._valid_tokens = ref, head_dim, valid_tokens
        self._transposed_tile = functools.cache(self._transpose_tile)

    def _bounds(self, head: int) -> tuple[int, int, int, int]:
        """The head's first and last features, inside those of the lane tiles that cover it."""
        start, stop = head * self._head_dim, (head + 1) * self._head_dim
        return start // LANES * LANES, start, stop, min(pl.cdiv(stop, LANES) * LANES, self._ref.shape[-1])

    def _transpose_tile(self, image: int, start: int) -> jax.Array:
        tile = self._ref[image, :, start : min(start + LANES, self._ref.shape[-1])].T
        if self._valid_tokens is None:
            return tile
        # A block that overhangs the array holds arbitrary bits there, NaN among them.
        return jnp.where(lax.broadcasted_iota(jnp.int32, tile.shape, 1) < self._valid_tokens, tile, 0)

    def transposed(self, image: int, head: int) -> jax.Array:
        """[dim, tokens]"""
        low, start, stop, high = self._bounds(head)
        tiles = [self._transposed_tile(image, first) for first in range(low, high, LANES)]
        return jnp.concatenate(tiles)[start - low : stop - low]

    def times(self, other: "_Operand", image: int, head: int) -> jax.Array:
        """[own tokens, other's tokens]. Zeros cancel the neighbouring heads, which saves shifting lanes."""
        low, start, stop, high = self._bounds(head)
        right = other.transposed(image, head)
        before, after = (
            [jnp.zeros((n, right.shape[1]), right.dtype)] * (n > 0) for n in (start - low, high - stop)
        )
        return _dot(self._ref[image, :, low:high], jnp.concatenate([*before, right, *after]))


class _Result:
    """Takes heads in order, as [dim, tokens], and stores each lane tile once it is complete."""

    def __init__(self, ref: Ref, total_ref: Ref | None = None):
        self._ref, self._total_ref, self._stored = ref, total_ref, 0
        self._pending: list[jax.Array] = []

    def append(self, image: int, head: jax.Array) -> None:
        rows, width = jnp.concatenate([*self._pending, head.astype(self._ref.dtype)]), self._ref.shape[-1]
        ready = len(rows) if self._stored + len(rows) == width else len(rows) // LANES * LANES
        if ready:
            lanes, tile = slice(self._stored, self._stored + ready), rows[:ready].T
            self._ref[image, :, lanes] = tile
            if self._total_ref is not None:
                self._total_ref[:, lanes] += tile.astype(jnp.float32).sum(axis=0, keepdims=True)
        self._pending = [rows[ready:]] if ready < len(rows) else []
        self._stored = (self._stored + ready) % width


def _dot(a: jax.Array, b: jax.Array, *, transpose_b: bool = False) -> jax.Array:
    contracted = ((1,), (int(transpose_b),))
    # Named, since Mosaic rejects bfloat16 operands under a raised `jax_default_matmul_precision`.
    precision = lax.Precision.DEFAULT if a.dtype == jnp.bfloat16 else None
    return lax.dot_general(a, b, (contracted, ((), ())), precision, preferred_element_type=jnp.float32)


def _each_head(
    tiling: Tiling, lookahead: int, begin: Callable[[int, int], Any]
) -> Iterator[tuple[int, int, Any]]:
    """Yields (image, head, begin(image, head)), calling `begin` some heads early.

    The compiler keeps matmuls in program order, so without this the matrix units idle through each softmax.
    """
    begun: collections.deque[tuple[int, int, Any]] = collections.deque()
    for image, head in itertools.product(range(tiling.images), range(tiling.heads)):
        begun.append((image, head, begin(image, head)))
        if len(begun) > lookahead:
            yield begun.popleft()
    yield from begun


def _valid_queries(problem: _Problem) -> jax.Array | None:
    block = problem.tiling.queries
    return problem.tokens - pl.program_id(2) * block if problem.tokens % block else None


def _segment_mask(problem: _Problem) -> Callable[[jax.Array], jax.Array]:
    """Hides packed sequences from each other."""
    if (length := problem.segment) is None:
        return lambda scores: scores
    positions = (lax.broadcasted_iota(jnp.int32, (problem.tokens,) * 2, axis) for axis in (0, 1))
    of_key, of_query = (jnp.floor((p.astype(jnp.float32) + 0.5) * (1 / length)) for p in positions)
    together = of_key == of_query
    return lambda scores: jnp.where(together, scores, _MASKED)


def _forward_kernel(
    problem: _Problem, q_ref: Ref, k_ref: Ref, v_ref: Ref, out_ref: Ref, log_sum_ref: Ref
) -> None:
    dim, mask = problem.tiling.head_dim, _segment_mask(problem)
    q, k, v = _Operand(q_ref, dim, _valid_queries(problem)), _Operand(k_ref, dim), _Operand(v_ref, dim)
    out = _Result(out_ref)
    for image, head, scores in _each_head(
        problem.tiling, problem.tiling.lookahead, functools.partial(k.times, q)
    ):
        scores = mask(scores) * problem.log2_scale
        peak = scores.max(axis=0, keepdims=True)
        weights = jnp.exp2(scores - peak)
        total = weights.sum(axis=0, keepdims=True)
        out.append(image, _dot(v.transposed(image, head), weights.astype(v_ref.dtype)) * (1 / total))
        log_sum_ref[image, head : head + 1, :] = peak + jnp.log2(total)


def _backward_kernel(problem: _Problem, *refs: Ref) -> None:
    q_ref, k_ref, v_ref, d_out_ref, log_sum_ref, dq_ref, dk_ref, dv_ref, dq_total, dv_total, *sums = refs
    tiling, dim, mask = problem.tiling, problem.tiling.head_dim, _segment_mask(problem)
    q, d_out = (_Operand(ref, dim, _valid_queries(problem)) for ref in (q_ref, d_out_ref))
    k, v = _Operand(k_ref, dim), _Operand(v_ref, dim)
    dq, dk, dv = _Result(dq_ref, dq_total), _Result(dk_ref), _Result(dv_ref, dv_total)

    # `sums` gather the keys' and values' gradients over blocks of queries, if there are several.
    @pl.when(pl.program_id(2) == 0 if sums else True)
    def _clear() -> None:
        for ref in (dq_total, dv_total, *sums):
            ref[...] = jnp.zeros_like(ref)

    def begin(image: int, head: int) -> tuple[jax.Array, jax.Array]:
        return k.times(q, image, head), v.times(d_out, image, head)

    for image, head, (scores, d_weights) in _each_head(tiling, max(1, tiling.lookahead // 2), begin):
        weights = jnp.exp2(mask(scores) * problem.log2_scale - log_sum_ref[image, head : head + 1, :])
        d_scores = weights * (d_weights - (weights * d_weights).sum(axis=0, keepdims=True))
        weights, d_scores = weights.astype(q_ref.dtype), d_scores.astype(q_ref.dtype)
        dv_head = _dot(d_out.transposed(image, head), weights, transpose_b=True)
        dk_head = _dot(q.transposed(image, head), d_scores, transpose_b=True) * problem.scale
        dq.append(image, _dot(k.transposed(image, head), d_scores) * problem.scale)
        if sums:
            sums[0][image, head] += dk_head
            sums[1][image, head] += dv_head
        else:
            dk.append(image, dk_head)
            dv.append(image, dv_head)

    if sums:

        @pl.when(pl.program_id(2) == problem.query_blocks - 1)
        def _store() -> None:
            for image, head in itertools.product(range(tiling.images), range(tiling.heads)):
                dk.append(image, sums[0][image, head])
                dv.append(image, sums[1][image, head])


def _blocks(problem: _Problem) -> tuple[pl.BlockSpec, pl.BlockSpec, pl.BlockSpec]:
    """Of queries, of keys, and of the softmax's log-sums. The grid is (images, heads, queries)."""
    tiling = problem.tiling
    return (
        pl.BlockSpec((tiling.images, tiling.queries, tiling.width), lambda i, h, q: (i, q, h)),
        pl.BlockSpec((tiling.images, problem.tokens, tiling.width), lambda i, h, q: (i, 0, h)),
        pl.BlockSpec((tiling.images, None, tiling.heads, tiling.queries), lambda i, h, q: (i, h, 0, q)),
    )


def _call(kernel: Callable[..., None], problem: _Problem, query: jax.Array, **options: Any) -> Any:
    tiling = problem.tiling
    return pl.pallas_call(
        functools.partial(kernel, problem),
        grid=(query.shape[0] // tiling.images, query.shape[2] // tiling.width, problem.query_blocks),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        interpret=problem.interpret,
        **options,
    )


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


# Jitted so that a model's blocks share one trace and one lowering of each kernel.
@functools.partial(jax.jit, static_argnums=0)
def _forward(
    problem: _Problem, query: jax.Array, key: jax.Array, value: jax.Array
) -> tuple[jax.Array, jax.Array]:
    tiling = problem.tiling
    queries, keys, log_sums = _blocks(problem)
    shape = (len(query), query.shape[2] // tiling.width, tiling.heads, problem.query_blocks * tiling.queries)
    return _call(
        _forward_kernel,
        problem,
        query,
        name="attention_forward",
        in_specs=[queries, keys, keys],
        out_specs=(queries, log_sums),
        out_shape=(_like(query), jax.ShapeDtypeStruct(shape, jnp.float32)),
    )(query, key, value)


@functools.partial(jax.jit, static_argnums=0)
def _backward(problem: _Problem, saved: tuple[jax.Array, ...], d_out: jax.Array) -> tuple[Qkv, Qkv]:
    query, key, value, log_sum = saved
    tiling = problem.tiling
    queries, keys, log_sums = _blocks(problem)
    totals = pl.BlockSpec((None, 1, tiling.width), lambda i, h, q: (i, 0, h))
    total = jax.ShapeDtypeStruct((len(query) // tiling.images, 1, query.shape[2]), jnp.float32)
    running_sum = pltpu.VMEM((tiling.images, tiling.heads, tiling.head_dim, problem.tokens), jnp.float32)
    dq, dk, dv, dq_totals, dv_totals = _call(
        _backward_kernel,
        problem,
        query,
        name="attention_backward",
        in_specs=[queries, keys, keys, queries, log_sums],
        out_specs=(queries, keys, keys, totals, totals),
        out_shape=(_like(query), _like(key), _like(value), total, total),
        scratch_shapes=[running_sum] * 2 if problem.query_blocks > 1 else [],
    )(query, key, value, d_out, log_sum)
    dq_bias, dv_bias = (x.sum(axis=(0, 1)).astype(query.dtype) for x in (dq_totals, dv_totals))
    # The keys' bias moves all of a query's scores alike, which the softmax cancels.
    return (dq, dk, dv), (dq_bias, jnp.zeros_like(dq_bias), dv_bias)


def _forward_and_save(problem: _Problem, inputs: Qkv, biases: Qkv) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    inputs = [x + bias for x, bias in zip(inputs, biases, strict=True)]
    out, log_sum = _forward(problem, *inputs)
    return out, (*inputs, log_sum)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(problem: _Problem, inputs: Qkv, biases: Qkv) -> jax.Array:
    return _forward_and_save(problem, inputs, biases)[0]


_attention.defvjp(_forward_and_save, _backward)
