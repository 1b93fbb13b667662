"""Attention with bfloat16 operands and a float32 softmax, arranged for a CPU.

The [tokens, tokens] matrices are most of the memory traffic. So the weights are stored once, in bfloat16 and
not yet divided by their sum, and that division is done on the much smaller results.
"""

import functools

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from vit_jax.models.execution import contract, operand

_Saved = tuple[jax.Array, ...]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def rounded_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, num_heads: int, bias: jax.Array | None = None
) -> jax.Array:
    """`attend` on float32 [batch, tokens, heads * dim]. The bias gets no gradient."""
    return _forward(q, k, v, num_heads, bias)[0]


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, num_heads: int, bias: jax.Array | None
) -> tuple[jax.Array, _Saved]:
    q, k, v = (operand(_split(x, num_heads)) for x in (q, k, v))
    scores = contract(q, k, -1, -1)
    if bias is not None:
        scores += bias
    # Without the barriers XLA hands these steps to a library that wants each broadcast written out.
    highest = optimization_barrier(scores.max(axis=-1, keepdims=True))
    weights = operand(jnp.exp((scores - highest) * q.shape[-1] ** -0.5))
    share = 1 / optimization_barrier(weights.sum(axis=-1, keepdims=True, dtype=jnp.float32))
    mixed = contract(weights, v, -1, -2)
    return _join(mixed * share), (q, k, v, weights, share, mixed)


def _backward(num_heads: int, saved: _Saved, slope: jax.Array) -> tuple[jax.Array | None, ...]:
    q, k, v, weights, share, mixed = saved
    d_mixed = operand(_split(slope, num_heads) * share)
    # The softmax subtracts each row's mean of d_weights, and d_weights . weights = d_mixed . mixed.
    mean = optimization_barrier((d_mixed * mixed).sum(axis=-1, keepdims=True)) * share
    d_scores = operand(weights * (contract(d_mixed, v, -1, -1) - mean) * q.shape[-1] ** -0.5)
    d_q, d_k = contract(d_scores, k, -1, -2), contract(d_scores, q, -2, -2)
    return _join(d_q), _join(d_k), _join(contract(weights, d_mixed, -2, -2)), None


rounded_attention.defvjp(_forward, _backward)


def _split(x: jax.Array, num_heads: int) -> jax.Array:
    return x.reshape(*x.shape[:2], num_heads, -1).swapaxes(1, 2)


def _join(x: jax.Array) -> jax.Array:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)
