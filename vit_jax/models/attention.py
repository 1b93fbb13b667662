"""Multi-head self-attention (Eqs. 5 to 8), with Table 8's relative form."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.models import layers
from vit_jax.models.execution import Execution
from vit_jax.models.spec import ModelSpec

MAPS = "attention_maps"  # Make this collection mutable to get every layer's weights.


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    num_heads: int,
    execution: Execution,
    bias: jax.Array | None = None,
    on_weights: Callable[[jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """softmax((q k' + bias) / sqrt(dim)) v for each head, on [batch, tokens, heads * dim]."""
    shape = q.shape
    q, k, v = (x.reshape(*x.shape[:2], num_heads, -1) for x in (q, k, v))
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32)
    if bias is not None:
        logits += bias
    weights = jax.nn.softmax(logits * q.shape[-1] ** -0.5)
    if on_weights:
        weights = on_weights(weights)
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v).reshape(shape)


class SelfAttention(nn.Module):
    """Attends along the second-last axis."""

    spec: ModelSpec
    execution: Execution
    class_token_only: bool = False  # Compute the first token's output alone.

    @nn.compact
    def __call__(self, x: jax.Array, keys: layers.Keys) -> jax.Array:
        spec, execution = self.spec, self.execution
        leading = x.shape[:-2]
        x = x.reshape(-1, *x.shape[-2:])
        inputs = {"query": x[:, :1] if self.class_token_only else x, "key": x, "value": x}
        q, k, v = (
            execution.shard_batch(layers.dense(spec.width, execution, name)(tokens), "tensor")
            for name, tokens in inputs.items()
        )
        bias = self._relative_bias(q, x.shape[1]) if spec.position == "relative" else None

        def on_weights(weights: jax.Array) -> jax.Array:
            if wants_maps(self):
                self.put_variable(MAPS, "weights", weights)
            return layers.dropout(weights, spec.attention_dropout, keys)

        needs_weights = wants_maps(self) or (keys is not None and spec.attention_dropout > 0)
        y = attend(q, k, v, spec.num_heads, execution, bias, on_weights if needs_weights else None)
        y = layers.dense(spec.width, execution, "out")(y)
        return y.reshape(*leading, *y.shape[1:])

    def _relative_bias(self, q: jax.Array, tokens: int) -> jax.Array | None:
        """q_i . r[i - j] between patches. The class token has no place, so its pairs get no bias."""
        spec = self.spec
        first = int(spec.pool == "token")
        patches, dim = tokens - first, spec.width // spec.num_heads
        table = self.param("relative", nn.initializers.normal(0.02), (2 * patches - 1, dim))
        if self.class_token_only:
            return None
        offsets = np.subtract.outer(np.arange(patches), np.arange(patches)) + patches - 1
        queries = q[:, first:].reshape(len(q), patches, spec.num_heads, dim)
        bias = jnp.einsum("bqhd,qkd->bhqk", queries, table.astype(q.dtype)[offsets])
        return jnp.pad(bias, ((0, 0), (0, 0), (first, 0), (first, 0)))


def wants_maps(module: nn.Module) -> bool:
    return module.is_mutable_collection(MAPS) and not module.is_initializing()
