"""Fused self-attention: Pallas on TPUs, cuDNN on NVIDIA GPUs. None gives the attention weights."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from vit_jax.models.execution import BATCH_AXES, Execution
from vit_jax.models.kernels.tiling import MAX_TOKENS, lines_fit

Qkv = Sequence[jax.Array]


def obstacle(path: str, tokens: int, head_dim: int, dtype: str) -> str | None:
    """Why a kernel cannot take such inputs, or None if it can."""
    if head_dim % 8 or head_dim > 128:
        return f"it needs a head size that is a multiple of 8, up to 128, not {head_dim}"
    if path == "pallas" and not 1 < tokens <= MAX_TOKENS:
        return f"it takes 2 to {MAX_TOKENS} tokens, not {tokens}"
    if path == "cudnn" and dtype != "bfloat16":
        return f"it needs bfloat16, not {dtype}"
    return None


def axial_obstacle(path: str, length: int, depth: int, dtype: str) -> str | None:
    """As `obstacle`, for an AxialResNet's lines. `depth` sums a head's query, key and value."""
    if path != "pallas":
        return "it has no relative positions"
    if not lines_fit(length, depth, jnp.dtype(dtype).itemsize):
        return f"lines of {length} positions with {depth} channels a head do not fit in on-chip memory"
    return None


def fused_attention(inputs: Qkv, biases: Qkv, num_heads: int, execution: Execution) -> jax.Array:
    """Runs `execution.attention`'s kernel on each device's images and heads. Off TPUs, Pallas is interpreted.

    Args:
      inputs: Queries, keys and values before their biases, each [batch, tokens, heads * dim].
      biases: Those biases, each [heads * dim] in the same dtype.
      num_heads: Over all devices.
      execution: Its path must not be "plain".
    """
    batch, _, width = inputs[0].shape
    if execution.attention == "cudnn":
        kernel = functools.partial(_cudnn, head_dim=width // num_heads)
    else:
        kernel = functools.partial(
            _pallas, head_dim=width // num_heads, interpret=execution.platform != "tpu"
        )
    images, heads = _split(execution, batch, num_heads)
    spec = PartitionSpec(images, None, heads)
    return _on_each_device(kernel, execution, spec, PartitionSpec(heads))(inputs, biases)


def fused_axial_attention(qkv: jax.Array, tables: Qkv, execution: Execution) -> jax.Array:
    """`axial_resnet.attend_along`, by its Pallas kernel on each device's images and heads."""
    from vit_jax.models.kernels import pallas_axial

    kernel = functools.partial(pallas_axial.attention, interpret=execution.platform != "tpu")
    images, heads = _split(execution, len(qkv), qkv.shape[-1] // sum(table.shape[1] for table in tables))
    spec = PartitionSpec(images, None, None, heads)
    return _on_each_device(kernel, execution, spec, PartitionSpec())(qkv, tables)


def _split(execution: Execution, batch: int, num_heads: int) -> tuple[tuple[str, ...] | None, str | None]:
    """The mesh axes of images and of heads. Whatever does not divide evenly is repeated on each device."""
    if (mesh := execution.mesh) is None:
        return None, None
    images = BATCH_AXES if batch % (mesh.size // mesh.shape["tensor"]) == 0 else None
    return images, "tensor" if num_heads % mesh.shape["tensor"] == 0 else None


def _on_each_device(
    kernel: Callable[..., jax.Array], execution: Execution, activations: PartitionSpec, weights: PartitionSpec
) -> Callable[..., jax.Array]:
    """XLA cannot partition a kernel."""
    if execution.mesh is None:
        return kernel
    return jax.shard_map(
        kernel, mesh=execution.mesh, in_specs=(activations, weights), out_specs=activations, check_vma=False
    )


def _pallas(inputs: Qkv, biases: Qkv, *, head_dim: int, interpret: bool) -> jax.Array:
    from vit_jax.models.kernels import pallas_attention  # Pallas is slow to import.

    return pallas_attention.attention(inputs, biases, len(biases[0]) // head_dim, interpret=interpret)


def _cudnn(inputs: Qkv, biases: Qkv, *, head_dim: int) -> jax.Array:
    batch, tokens, _ = shape = inputs[0].shape
    # JAX refuses to train on an odd length, which a class token nearly always makes.
    padding = tokens % 2
    lengths = jnp.full(batch, tokens, jnp.int32) if padding else None
    q, k, v = (
        jnp.pad(x + bias, ((0, 0), (0, padding), (0, 0))).reshape(batch, tokens + padding, -1, head_dim)
        for x, bias in zip(inputs, biases, strict=True)
    )
    out = jax.nn.dot_product_attention(
        q, k, v, query_seq_lengths=lengths, key_value_seq_lengths=lengths, implementation="cudnn"
    )
    return out[:, :tokens].reshape(shape)
