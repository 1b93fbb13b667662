"""The baseline: a ViT from Flax's stock layers and a data-parallel AdamW step, as most people write them.

It makes big_vision's choices of precision: float32 parameters, with matmuls, the residual stream and the
softmax in the compute dtype.
"""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vit_jax.models import ModelSpec

CLASSES = 1000


class PlainViT(nn.Module):
    spec: ModelSpec
    dtype: str

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        spec, dtype = self.spec, self.dtype
        patch = (spec.patch_size, spec.patch_size)
        x = nn.Conv(spec.width, patch, patch, padding="VALID", dtype=dtype)(images)
        x = x.reshape(len(x), -1, spec.width)
        x += self.param("position", nn.initializers.normal(0.02), x.shape[1:]).astype(dtype)
        token = self.param("class_token", nn.initializers.zeros, (1, 1, spec.width)).astype(dtype)
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        for _ in range(spec.depth):
            x += nn.MultiHeadDotProductAttention(spec.num_heads, dtype=dtype)(nn.LayerNorm()(x))
            hidden = nn.gelu(nn.Dense(spec.mlp_dim, dtype=dtype)(nn.LayerNorm()(x)))
            x += nn.Dense(spec.width, dtype=dtype)(hidden)
        return nn.Dense(CLASSES)(nn.LayerNorm()(x)[:, 0])


def training(model: PlainViT, size: int = 224) -> tuple[Callable[[], Any], Callable[..., Any]]:
    """A function that makes the state, and the step: (state, images, labels) to (state, loss)."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    def initial_state() -> Any:
        params = model.init(jax.random.key(0), jnp.zeros((1, size, size, 3)))
        return params, optimizer.init(params)

    def loss_of(params: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, images), labels).mean()

    def step(state: Any, images: jax.Array, labels: jax.Array) -> Any:
        params, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(params, images, labels)
        updates, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    return initial_state, step


def lower_step(spec: ModelSpec, batch: int, devices: Sequence[Any], size: int = 224) -> jax.stages.Lowered:
    """The bfloat16 step on abstract arrays, with the global `batch` split over `devices`."""
    mesh = Mesh(list(devices), ("data",))
    whole, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
    initial_state, step = training(PlainViT(spec, "bfloat16"), size)
    jitted = jax.jit(step, in_shardings=(whole, split, split), out_shardings=whole, donate_argnums=0)
    images = jax.ShapeDtypeStruct((batch, size, size, 3), jnp.float32)
    return jitted.lower(jax.eval_shape(initial_state), images, jax.ShapeDtypeStruct((batch,), jnp.int32))
