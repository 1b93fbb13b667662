"""Multi-head self-attention (Eqs. 5 to 8), with Table 8's relative form."""

import dataclasses
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.models import kernels, layers
from vit_jax.models.execution import Execution
from vit_jax.models.vit_config import ViTConfig

MAPS = "attention_maps"  # Make this collection mutable to get every layer's weights.


@dataclasses.dataclass(frozen=True)
class Sequences:
    """The shape of a Transformer's attention."""

    tokens: int
    heads: int
    head_dim: int

    def obstacle(self, path: str, dtype: str) -> str | None:
        return kernels.obstacle(path, self.tokens, self.head_dim, dtype)


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    num_heads: int,
    bias: jax.Array | None = None,
    on_weights: Callable[[jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """The plain path: softmax((q k' + bias) / sqrt(dim)) v for each head, on [batch, tokens, heads * dim]."""
    shape = q.shape
    q, k, v = (x.reshape(*x.shape[:2], num_heads, -1).swapaxes(1, 2) for x in (q, k, v))
    logits = (q @ k.mT).astype(jnp.float32)
    if bias is not None:
        logits += bias
    weights = jax.nn.softmax(logits * q.shape[-1] ** -0.5)
    if on_weights:
        weights = on_weights(weights)
    return (weights.astype(v.dtype) @ v).swapaxes(1, 2).reshape(shape)


class SelfAttention(nn.Module):
    """Attends along the second-last axis."""

    spec: ViTConfig
    execution: Execution
    class_token_only: bool = False  # Compute the first token's output alone.

    @nn.compact
    def __call__(self, x: jax.Array, keys: layers.Keys) -> jax.Array:
        spec, execution = self.spec, self.execution
        leading = x.shape[:-2]
        x = x.reshape(-1, *x.shape[-2:]).astype(execution.dtype)
        projections = [
            layers.Affine(spec.width, execution, name=name)(spec.width) for name in ("query", "key", "value")
        ]
        relative = self._relative_table(x.shape[1]) if spec.position == "relative" else None

        def on_weights(weights: jax.Array) -> jax.Array:
            if wants_maps(self):
                self.put_variable(MAPS, "weights", weights)
            return layers.dropout(weights, spec.attention_dropout, keys)

        needs_weights = wants_maps(self) or (keys is not None and spec.attention_dropout > 0)
        if self.class_token_only:
            y = self._attend_from_class_token(x, projections, on_weights)
        else:
            inputs = [
                execution.shard_batch(execution.matmul(x, kernel), "tensor") for kernel, _ in projections
            ]
            biases = [bias for _, bias in projections]
            if relative is None and not needs_weights and self._has_kernel(x.shape[1]):
                y = kernels.fused_attention(inputs, biases, spec.num_heads, execution)
            else:
                q, k, v = (projected + bias for projected, bias in zip(inputs, biases, strict=True))
                offsets = None if relative is None else self._relative_bias(q, relative)
                y = attend(q, k, v, spec.num_heads, offsets, on_weights)
        y = layers.dense(spec.width, execution, "out")(y)
        return y.reshape(*leading, *y.shape[1:])

    def _has_kernel(self, tokens: int) -> bool:
        path, head_dim = self.execution.attention, self.spec.width // self.spec.num_heads
        if path == "plain" or self.is_initializing():
            return False
        return kernels.obstacle(path, tokens, head_dim, self.execution.dtype) is None

    def _attend_from_class_token(
        self,
        x: jax.Array,
        projections: Sequence[tuple[jax.Array, jax.Array]],
        on_weights: Callable[[jax.Array], jax.Array],
    ) -> jax.Array:
        """With one query, it is cheaper to project that query and its result than every token.

        q . (x W) = (W q) . x, and a weighted sum of x W is the weighted sum of x, times W. The keys' bias
        adds the same to all of a head's scores, so the softmax cancels it.
        """
        by_head = (self.spec.num_heads, self.spec.width // self.spec.num_heads)
        (w_query, b_query), (w_key, _), (w_value, b_value) = projections
        q = (x[:, 0] @ w_query + b_query).reshape(-1, *by_head)
        probes = jnp.einsum("bhd,whd->bhw", q, w_key.reshape(-1, *by_head))
        logits = jnp.einsum("bhw,bkw->bhk", probes, x, preferred_element_type=jnp.float32)
        weights = on_weights(jax.nn.softmax(logits * by_head[1] ** -0.5)[:, :, None])[:, :, 0]
        mixed = jnp.einsum("bhk,bkw->bhw", weights.astype(x.dtype), x)
        y = jnp.einsum("bhw,whd->bhd", mixed, w_value.reshape(-1, *by_head))
        # After dropout the weights no longer add up to one.
        y += weights.sum(axis=-1, keepdims=True).astype(x.dtype) * b_value.reshape(by_head)
        return y.reshape(len(x), 1, -1)

    def _relative_table(self, tokens: int) -> jax.Array:
        patches, dim = tokens - (self.spec.pool == "token"), self.spec.width // self.spec.num_heads
        return self.param("relative", nn.initializers.normal(0.02), (2 * patches - 1, dim))

    def _relative_bias(self, q: jax.Array, table: jax.Array) -> jax.Array:
        """q_i . r[i - j] between patches. The class token has no place, so its pairs get no bias."""
        first = int(self.spec.pool == "token")
        patches = q.shape[1] - first
        offsets = np.subtract.outer(np.arange(patches), np.arange(patches)) + patches - 1
        queries = q[:, first:].reshape(len(q), patches, self.spec.num_heads, -1)
        bias = jnp.einsum("bqhd,qkd->bhqk", queries, table.astype(q.dtype)[offsets])
        return jnp.pad(bias, ((0, 0), (0, 0), (first, 0), (first, 0)))


def wants_maps(module: nn.Module) -> bool:
    return module.is_mutable_collection(MAPS) and not module.is_initializing()
