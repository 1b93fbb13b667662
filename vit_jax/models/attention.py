"""Multi-head self-attention (Eqs. 5 to 8), with Table 8's relative form and rotary positions; and pooling."""

import dataclasses
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vit_jax import limits
from vit_jax.errors import UserError
from vit_jax.models import kernels, layers, lora, positions
from vit_jax.models.execution import Execution
from vit_jax.models.kernels.rounded_attention import rounded_attention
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
    product: Callable[[jax.Array, jax.Array], jax.Array] = jnp.matmul,
) -> jax.Array:
    """The plain path: softmax((q k' + bias) / sqrt(dim)) v for each head, on [batch, tokens, heads * dim]."""
    shape = q.shape
    q, k, v = (x.reshape(*x.shape[:2], num_heads, -1).swapaxes(1, 2) for x in (q, k, v))
    logits = product(q, k.mT).astype(jnp.float32)
    if bias is not None:
        logits += bias
    weights = jax.nn.softmax(logits * q.shape[-1] ** -0.5)
    if on_weights:
        weights = on_weights(weights)
    return product(weights.astype(v.dtype), v).swapaxes(1, 2).reshape(shape)


def attend_from_one(
    token: jax.Array,
    x: jax.Array,
    projections: Sequence[tuple[jax.Array, jax.Array]],
    num_heads: int,
    on_weights: Callable[[jax.Array], jax.Array],
    rotations: jax.Array | None = None,
    bias: jax.Array | None = None,
) -> jax.Array:
    """The attention of one [batch, width] token, which is no patch, over `x`. Gives [batch, 1, width].

    With one query, it is cheaper to project that query and its result than every token. q . (x W) =
    (W q) . x, and a weighted sum of x W is the weighted sum of x, times W. The keys' bias adds the same to
    all of a head's scores, so the softmax cancels it. Only rotated keys must be computed in full.
    """
    by_head = (num_heads, x.shape[-1] // num_heads)
    (w_query, b_query), (w_key, b_key), (w_value, b_value) = projections
    q = (token @ w_query + b_query).reshape(-1, *by_head)
    if rotations is None:
        probes = jnp.einsum("bhd,whd->bhw", q, w_key.reshape(-1, *by_head))
        logits = jnp.einsum("bhw,bkw->bhk", probes, x, preferred_element_type=jnp.float32)
    else:
        k = positions.rotate(x @ w_key + b_key, rotations).reshape(*x.shape[:2], *by_head)
        logits = jnp.einsum("bhd,bkhd->bhk", q, k, preferred_element_type=jnp.float32)
    if bias is not None:
        logits += bias[:, :, 0]
    weights = on_weights(jax.nn.softmax(logits * by_head[1] ** -0.5)[:, :, None])[:, :, 0]
    mixed = jnp.einsum("bhk,bkw->bhw", weights.astype(x.dtype), x)
    y = jnp.einsum("bhw,whd->bhd", mixed, w_value.reshape(-1, *by_head))
    # After dropout the weights no longer add up to one.
    y += weights.sum(axis=-1, keepdims=True).astype(x.dtype) * b_value.reshape(by_head)
    return y.reshape(len(x), 1, -1)


class SelfAttention(nn.Module):
    """Attends along the second-last axis."""

    spec: ViTConfig
    execution: Execution
    class_token_only: bool = False  # Compute the first token's output alone.

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        keys: layers.Keys,
        rotations: jax.Array | None = None,
        sizes: jax.Array | None = None,
    ) -> jax.Array:
        """A token whose entry in `sizes` is n draws the attention of n copies of itself."""
        spec, execution = self.spec, self.execution
        if spec.position == "rotary" and rotations is None:
            raise UserError("With model.position=rotary, a block must pass its `positions` to SelfAttention.")
        leading = x.shape[:-2]
        x = x.reshape(-1, *x.shape[-2:]).astype(execution.dtype)
        names = "query", "key", "value"
        projections = [
            layers.Affine(spec.width, execution, spec.key_bias or name != "key", name=name)(spec.width)
            for name in names
        ]
        adapters = [lora.factors(spec, name, name, spec.width, spec.width) for name in names]
        relative = self._relative_table(x.shape[1]) if spec.position == "relative" else None

        def on_weights(weights: jax.Array) -> jax.Array:
            if wants_maps(self):
                self.put_variable(MAPS, "weights", weights)
            return layers.dropout(weights, spec.attention_dropout, keys)

        needs_weights = wants_maps(self) or (keys is not None and spec.attention_dropout > 0)
        crowds = (
            None if sizes is None else jnp.log(sizes)[:, None, None] * (spec.width / spec.num_heads) ** 0.5
        )
        if self.class_token_only:
            whole = [(lora.folded(w, each), b) for (w, b), each in zip(projections, adapters, strict=True)]
            y = attend_from_one(x[:, 0], x, whole, spec.num_heads, on_weights, rotations, crowds)
        else:
            inputs = [
                execution.shard_batch(lora.added(execution.matmul(x, kernel), x, each, execution), "tensor")
                for (kernel, _), each in zip(projections, adapters, strict=True)
            ]
            biases = [bias for _, bias in projections]
            if rotations is not None:  # A bias turns with its query or key, so a kernel cannot add it later.
                for index in (0, 1):
                    inputs[index] = positions.rotate(inputs[index] + biases[index], rotations)
                    biases[index] = jnp.zeros_like(biases[index])
            if relative is None and crowds is None and not needs_weights and self._has_kernel(x.shape[1]):
                y = kernels.fused_attention(inputs, biases, spec.num_heads, execution)
            else:
                q, k, v = (projected + bias for projected, bias in zip(inputs, biases, strict=True))
                if execution.rounds_operands and relative is None and not needs_weights:
                    y = rounded_attention(q, k, v, spec.num_heads, crowds)
                else:
                    offsets = crowds if relative is None else self._relative_bias(q, relative)
                    y = attend(q, k, v, spec.num_heads, offsets, on_weights, execution.product)
        adapter = lora.factors(spec, "out", "out", spec.width, spec.width)
        y = lora.added(layers.dense(spec.width, execution, "out")(y), y, adapter, execution)
        return y.reshape(*leading, *y.shape[1:])

    def _has_kernel(self, tokens: int) -> bool:
        path, head_dim = self.execution.attention, self.spec.width // self.spec.num_heads
        if path == "plain" or self.is_initializing():
            return False
        return kernels.obstacle(path, tokens, head_dim, self.execution.dtype) is None

    def _relative_table(self, tokens: int) -> jax.Array:
        patches, dim = tokens - self.spec.prefix_tokens, self.spec.width // self.spec.num_heads
        return self.param("relative", nn.initializers.normal(0.02), (2 * patches - 1, dim))

    def _relative_bias(self, q: jax.Array, table: jax.Array) -> jax.Array:
        """q_i . r[i - j] between patches. Other tokens have no place, so their pairs get no bias."""
        first = self.spec.prefix_tokens
        patches = q.shape[1] - first
        limits.check_memory("model.position=relative", 12 * patches**2, "Use a smaller image_size.")
        offsets = np.subtract.outer(np.arange(patches), np.arange(patches)) + patches - 1
        queries = q[:, first:].reshape(len(q), patches, self.spec.num_heads, -1)
        bias = jnp.einsum("bqhd,qkd->bhqk", queries, table.astype(q.dtype)[offsets])
        return jnp.pad(bias, ((0, 0), (0, 0), (first, 0), (first, 0)))


class AttentionPool(nn.Module):
    """SigLIP's and big_vision's pooling: y = MHA(probe, patches), and then y + MLP(LN(y)), in float32."""

    spec: ViTConfig
    execution: Execution

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        spec, execution = self.spec, self.execution
        probe = self.param("probe", nn.initializers.normal(spec.width**-0.5), (spec.width,))
        y = _ProbeAttention(spec, execution, name="attention")(probe, x)
        mlp = layers.Mlp(dataclasses.replace(spec, swiglu=False, lora_rank=0), execution, name="mlp")
        return y.astype(jnp.float32) + mlp(layers.layer_norm(spec, execution.dtype, "mlp_norm")(y), None)


class _ProbeAttention(nn.Module):
    spec: ViTConfig
    execution: Execution

    @nn.compact
    def __call__(self, probe: jax.Array, x: jax.Array) -> jax.Array:
        width, dtype = self.spec.width, self.execution.dtype
        projections = [
            layers.Affine(width, self.execution, name=name)(width) for name in ("query", "key", "value")
        ]

        def on_weights(weights: jax.Array) -> jax.Array:
            if wants_maps(self):
                self.put_variable(MAPS, "weights", weights)
            return weights

        probes = jnp.broadcast_to(probe.astype(dtype), (len(x), width))
        y = attend_from_one(probes, x.astype(dtype), projections, self.spec.num_heads, on_weights)
        return layers.dense(width, self.execution, "out")(y[:, 0])


def wants_maps(module: nn.Module) -> bool:
    return module.is_mutable_collection(MAPS) and not module.is_initializing()
