"""AxialResNet: a ResNet with height and width attention for each 3x3 convolution (arXiv 2003.07853)."""

import math
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from vit_jax.models import residual
from vit_jax.models.attention import MAPS, wants_maps
from vit_jax.models.resnet import ResNet
from vit_jax.models.spec import ModelSpec


def by_offset(table: jax.Array) -> jax.Array:
    """Spreads a [2L - 1, d] table to [L, L, d], where entry (i, j) is row i - j + L - 1.

    Repeating the rows with one spare and refolding them shifts each line by one, with no gather.
    """
    span, depth = table.shape
    length = (span + 1) // 2
    repeated = jnp.tile(jnp.pad(table[::-1], ((0, 1), (0, 0))), (length, 1))
    return repeated[: length * span].reshape(length, span, depth)[:, length - 1 :]


class AxisAttention(nn.Module):
    """Attention along axis 1 or 2 of a feature map, with relative positions that the heads share.

    y_i = sum_j softmax_j(q_i . k_j + q_i . rq[i - j] + k_j . rk[j - i]) (v_j + rv[i - j])
    """

    spec: ModelSpec
    axis: int
    train: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        length, width = x.shape[self.axis], x.shape[-1]
        heads = math.gcd(self.spec.num_heads, width)
        value_depth = width // heads
        key_depth = max(value_depth // 2, 1)

        def relative(name: str, depth: int) -> jax.Array:
            table = self.param(name, nn.initializers.normal(value_depth**-0.5), (2 * length - 1, depth))
            return by_offset(table).astype(x.dtype)

        qkv = nn.Dense(heads * (2 * key_depth + value_depth), use_bias=False, dtype=x.dtype, name="qkv")(x)
        qkv = residual.BatchNorm(self.train, name="qkv_norm")(qkv).swapaxes(self.axis, 2)
        q, k, v = jnp.split(qkv.reshape(*qkv.shape[:3], heads, -1), (key_depth, 2 * key_depth), axis=-1)

        # Each term is one dense matmul; the position terms take every line of the batch as their rows.
        logits = (
            jnp.einsum("bnihd,bnjhd->bnhij", q, k).astype(jnp.float32)
            + jnp.einsum("bnihd,ijd->bnhij", q, relative("relative_query", key_depth))
            + jnp.einsum("bnjhd,jid->bnhij", k, relative("relative_key", key_depth))
        )
        weights = jax.nn.softmax(logits)
        if wants_maps(self):
            self.put_variable(MAPS, "weights", weights)
        weights = weights.astype(x.dtype)
        y = jnp.einsum("bnhij,bnjhd->bnihd", weights, v)
        y += jnp.einsum("bnhij,ijd->bnihd", weights, relative("relative_value", value_depth))
        y = y.reshape(*y.shape[:3], width).swapaxes(self.axis, 2)
        return residual.BatchNorm(self.train, name="out_norm")(y)


class AxialUnit(residual.PostActivationUnit):
    def mix_pixels(self, x: jax.Array) -> jax.Array:
        x = AxisAttention(self.spec, 1, self.train, name="height")(x)
        x = AxisAttention(self.spec, 2, self.train, name="width")(x)
        return _halve(x) if self.stride == 2 else x


def _halve(x: jax.Array) -> jax.Array:
    """A 2x2 average. An odd side repeats its edge, so that the result is as large as the shortcut's."""
    batch, rows, columns, width = x.shape
    if rows % 2:
        x = jnp.concatenate([x, x[:, -1:]], axis=1)
    if columns % 2:
        x = jnp.concatenate([x, x[:, :, -1:]], axis=2)
    return x.reshape(batch, (rows + 1) // 2, 2, (columns + 1) // 2, 2, width).mean((2, 4))


class AxialResNet(ResNet):
    unit: ClassVar[type[residual.Unit]] = AxialUnit
