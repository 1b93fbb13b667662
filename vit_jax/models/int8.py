"""Matmuls of 8-bit integers: a scale for each row of the activations and for each column of the weights.

As in SwitchBack, the product and the gradient of the activations are in int8. The gradient of the weights
sums over every token of the batch, which would add up the rounding errors too, so it is left to the caller.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from vit_jax.models.hoisting import once

_SMALLEST_SCALE = 1e-30  # A row of zeros stays zero.
Contraction = Callable[[jax.Array, jax.Array], jax.Array]


class Kernel(NamedTuple):
    levels: jax.Array  # int8 [inputs, outputs]
    scales: jax.Array  # [1, outputs]
    sums: jax.Array  # [1, outputs]: of the levels.


def matmul(x: jax.Array, kernel: jax.Array, weight_gradient: Contraction) -> jax.Array:
    """x @ kernel for two matrices, in `x`'s dtype. `weight_gradient(x, slope)` gives x.T @ slope."""
    levels, scales = _symmetric(jax.lax.stop_gradient(kernel), axis=0)
    sums = levels.sum(axis=0, keepdims=True, dtype=jnp.int32).astype(jnp.float32)
    return _product(x, kernel, once(Kernel(levels, scales, sums)), weight_gradient)


def _symmetric(x: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    x = x.astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(x).max(axis, keepdims=True) / 127, _SMALLEST_SCALE)
    return jnp.round(x * (1 / scales)).astype(jnp.int8), scales


def _dot(a: jax.Array, b: jax.Array, axis_of_b: int) -> jax.Array:
    axes = ((1,), (axis_of_b,)), ((), ())
    return jax.lax.dot_general(a, b, axes, jax.lax.Precision.DEFAULT, jnp.int32).astype(jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _product(x: jax.Array, kernel: jax.Array, rounded: Kernel, weight_gradient: Contraction) -> jax.Array:
    """The levels span each row's own range, since a GELU's outputs would waste the negative half.

    One level is exactly 0. Beside an outlier most outputs are near it, and would all be off the same way.
    """
    wide = x.astype(jnp.float32)
    low, high = wide.min(axis=1, keepdims=True, initial=0), wide.max(axis=1, keepdims=True, initial=0)
    step = jnp.maximum((high - low) / 255, _SMALLEST_SCALE)
    zero = jnp.round(-low / step) - 128
    levels = jnp.clip(jnp.round(wide * (1 / step)) + zero, -128, 127).astype(jnp.int8)
    product = step * (_dot(levels, rounded.levels, 0) - zero * rounded.sums)
    return (product * rounded.scales).astype(x.dtype)


def _forward(
    x: jax.Array, kernel: jax.Array, rounded: Kernel, weight_gradient: Contraction
) -> tuple[jax.Array, tuple[jax.Array, Kernel]]:
    return _product(x, kernel, rounded, weight_gradient), (x, rounded)


def _backward(
    weight_gradient: Contraction, saved: tuple[jax.Array, Kernel], slope: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    x, rounded = saved
    # The columns' scales move to the slope, so the same levels serve both directions.
    levels, scales = _symmetric(slope * rounded.scales, axis=1)
    return (scales * _dot(levels, rounded.levels, 1)).astype(x.dtype), weight_gradient(x, slope), None


_product.defvjp(_forward, _backward)
