"""The small layers of a Transformer. Random ones take a key an example."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.errors import UserError
from vit_jax.models import lora
from vit_jax.models.execution import Execution
from vit_jax.models.vit_config import ViTConfig

Keys = jax.Array | None


def fold(keys: Keys, site: int | jax.Array) -> Keys:
    """Each example's key for one place in the model."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, site)


def training_keys(spec: ViTConfig, train: bool, keys: Keys) -> Keys:
    """The keys if anything random is to be done, and otherwise None, which turns it all off."""
    drops = spec.dropout or spec.attention_dropout or spec.drop_path or spec.patch_dropout
    if not (train and (drops or (spec.position == "rotary" and spec.rotary_rescale > 1))):
        return None
    if keys is None:
        cause = "dropout" if drops else "model.rotary_rescale"
        raise UserError(f"Training with {cause} needs `keys`: jax.random.split(key, len(images)).")
    return keys


def dropout(x: jax.Array, rate: float, keys: Keys) -> jax.Array:
    """The first axis of `x` may hold several rows of each example, as in axial attention."""
    if keys is None or not rate:
        return x
    shape = (len(x) // len(keys), *x.shape[1:])
    keep = jax.vmap(lambda key: _cheap_bits(key, shape))(keys) >= jnp.uint32(int(rate * 2**32))
    return jnp.where(keep.reshape(x.shape), x / (1 - rate), 0)


def _cheap_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A keyed hash of each element's place, whose high bits are as good as random.

    Threefry for every activation nearly doubles a TPU step, and the TPU's own generator depends on the
    sharding. The multipliers are those of Chris Wellons's lowbias32.
    """
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) + first
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x7FEB352D) + second
    return (bits ^ (bits >> 15)) * jnp.uint32(0x846CA68B)


def path_scales(keys: jax.Array, rate: float | jax.Array) -> jax.Array:
    """Stochastic depth: what each example's residual branch is multiplied by."""
    return jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate))(keys) / (1 - rate)


def draw_patches(keys: Keys, patches: int, count: int) -> jax.Array:
    """[batch, count] indices of different patches, drawn uniformly with each example's own key."""
    return jax.vmap(lambda key: jnp.argsort(jax.random.bits(key, (patches,)))[:count])(keys)


def select_patches(tokens: jax.Array, kept: jax.Array, patches: int) -> jax.Array:
    """Of [batch or 1, tokens, width], which end with `patches` patches: the other tokens, then those kept."""
    others = tokens.shape[1] - patches
    rows = jnp.concatenate([jnp.tile(jnp.arange(others), (len(kept), 1)), others + kept], axis=1)
    return pick(jax.nn.one_hot(rows, tokens.shape[1], dtype=tokens.dtype), tokens)


def pick(choice: jax.Array, tokens: jax.Array) -> jax.Array:
    """choice @ tokens, unrounded. A gather's gradient would be a scatter, which is slow on a TPU."""
    return jnp.matmul(choice, tokens, precision="highest" if tokens.dtype == jnp.float32 else None)


def ranks(values: jax.Array) -> jax.Array:
    """Each value's place in a stable sort of the last axis, which must be short."""
    own, others = values[..., :, None], values[..., None, :]
    return jnp.where(np.tri(values.shape[-1], k=-1, dtype=bool), others <= own, others < own).sum(axis=-1)


def layer_norm(spec: ViTConfig, dtype: str, name: str) -> nn.Module:
    return nn.LayerNorm(epsilon=spec.norm_eps, dtype=dtype, name=name)


def dense(width: int, execution: Execution, name: str, bias_std: float = 0.0) -> nn.Module:
    return nn.Dense(
        width,
        dtype=execution.dtype,
        kernel_init=nn.initializers.xavier_uniform(),
        bias_init=nn.initializers.normal(bias_std) if bias_std else nn.initializers.zeros,
        dot_general=lambda x, kernel, *_, **__: execution.matmul(x, kernel),
        name=name,
    )


class Affine(nn.Module):
    """A dense layer's kernel and bias in the compute dtype, for a caller that applies them itself."""

    width: int
    execution: Execution
    use_bias: bool = True  # Otherwise the bias is zero, and is no parameter.

    @nn.compact
    def __call__(self, inputs: int) -> tuple[jax.Array, jax.Array]:
        kernel = self.param("kernel", nn.initializers.xavier_uniform(), (inputs, self.width))
        bias = _bias(self, self.width, self.use_bias)
        return kernel.astype(self.execution.dtype), bias.astype(self.execution.dtype)


def _bias(owner: nn.Module, width: int, is_learned: bool) -> jax.Array:
    return owner.param("bias", nn.initializers.zeros, (width,)) if is_learned else jnp.zeros(width)


def gelu(x: jax.Array, kind: str, is_rounded_next: bool = False) -> jax.Array:
    if kind == "erf" and is_rounded_next:  # JAX's erfc keeps the far tail's digits, at twice a CPU's time.
        return x / 2 * (1 + jax.lax.erf(x * 0.5**0.5))
    return x * nn.sigmoid(1.702 * x) if kind == "quick" else nn.gelu(x, approximate=kind == "tanh")


class LayerScale(nn.Module):
    """A learned gain for each channel of a residual branch."""

    initial: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.param("gain", nn.initializers.constant(self.initial), x.shape[-1:]).astype(x.dtype)


class Mlp(nn.Module):
    spec: ViTConfig
    execution: Execution

    @nn.compact
    def __call__(self, x: jax.Array, keys: Keys) -> jax.Array:
        spec = self.spec
        bias_std = 0.0 if spec.init == "moco" else 1e-6

        def linear(x: jax.Array, width: int, name: str) -> jax.Array:
            y = dense(width, self.execution, name, bias_std)(x)
            return lora.added(y, x, lora.factors(spec, "mlp", name, x.shape[-1], width), self.execution)

        def widen(name: str) -> jax.Array:
            return self.execution.shard_batch(linear(x, spec.mlp_dim, name), "tensor")

        if spec.swiglu:
            x = nn.silu(widen("gate")) * widen("hidden")
        else:
            x = gelu(widen("hidden"), spec.gelu, self.execution.precision in ("bfloat16_matmul", "int8"))
        return linear(dropout(x, spec.dropout, keys), spec.width, "out")


class PatchEmbedding(nn.Module):
    """E of Eq. 1. The kernel has a convolution's shape, as in every published checkpoint."""

    spec: ViTConfig
    execution: Execution

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        size, width, dtype = self.spec.patch_size, self.spec.width, self.execution.dtype
        init = nn.initializers.lecun_normal()
        if self.spec.init == "moco":
            init = nn.initializers.xavier_uniform(in_axis=(0, 1, 2), out_axis=3)
        kernel = self.param("kernel", init, (size, size, images.shape[-1], width))
        if self.spec.patch_norm == "weight":  # Each filter's length is learned apart from its direction.
            lengths = jnp.sqrt(jnp.square(kernel).sum(axis=(0, 1, 2)))
            kernel *= self.param("gain", lambda _: lengths) / lengths
        bias = _bias(self, width, self.spec.patch_bias)
        patches = cut_patches(images.astype(dtype), size)
        unquantised = self.execution.unquantised
        multiply = unquantised.matmul if unquantised.rounds_operands else jnp.matmul
        return multiply(patches, kernel.reshape(-1, width).astype(dtype)) + bias.astype(dtype)


def join_patches(patches: jax.Array, grid: tuple[int, int], size: int) -> jax.Array:
    """[batch, rows * columns, size * size * channels] to [batch, height, width, channels]."""
    x = patches.reshape(len(patches), *grid, size, size, -1).swapaxes(2, 3)
    return x.reshape(len(x), grid[0] * size, grid[1] * size, -1)


def cut_patches(images: jax.Array, size: int) -> jax.Array:
    """[batch, height, width, channels] to [batch, rows, columns, size * size * channels]."""
    batch, height, width, channels = images.shape
    rows, columns = height // size, width // size
    if not rows or not columns:
        raise UserError(
            f"A {height}x{width} input is smaller than one {size}x{size} patch. Raise image_size,"
            " or the size of the view, such as augment.size or objective.local_size."
        )
    x = images[:, : rows * size, : columns * size].reshape(batch, rows, size, columns, size * channels)
    return x.swapaxes(2, 3).reshape(batch, rows, columns, -1)
