"""Fused self-attention: Pallas on TPUs, cuDNN on NVIDIA GPUs. Neither gives weights or biases scores."""

import functools
from collections.abc import Sequence

import jax
from jax.sharding import PartitionSpec

from vit_jax.models.execution import BATCH_AXES, Execution
from vit_jax.models.kernels.tiling import MAX_TOKENS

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


def fused_attention(inputs: Qkv, biases: Qkv, num_heads: int, execution: Execution) -> jax.Array:
    """Runs `execution.attention`'s kernel on each device's images and heads. Off TPUs, Pallas is interpreted.

    Args:
      inputs: Queries, keys and values before their biases, each [batch, tokens, heads * dim].
      biases: Those biases, each [heads * dim] in the same dtype.
      num_heads: Over all devices.
      execution: Its path must not be "plain".
    """
    batch, _, width = inputs[0].shape
    mesh = execution.mesh
    if execution.attention == "cudnn":
        kernel = functools.partial(_cudnn, head_dim=width // num_heads)
    else:
        kernel = functools.partial(
            _pallas, head_dim=width // num_heads, interpret=execution.platform != "tpu"
        )
    if mesh is None:
        return kernel(inputs, biases)
    # XLA cannot partition a kernel. Whatever does not divide evenly is repeated on each device.
    images = BATCH_AXES if batch % (mesh.size // mesh.shape["tensor"]) == 0 else None
    heads = "tensor" if num_heads % mesh.shape["tensor"] == 0 else None
    spec = PartitionSpec(images, None, heads)
    on_each = jax.shard_map(
        kernel, mesh=mesh, in_specs=(spec, PartitionSpec(heads)), out_specs=spec, check_vma=False
    )
    return on_each(inputs, biases)


def _pallas(inputs: Qkv, biases: Qkv, *, head_dim: int, interpret: bool) -> jax.Array:
    from vit_jax.models.kernels import pallas_attention  # Pallas is slow to import.

    return pallas_attention.attention(inputs, biases, len(biases[0]) // head_dim, interpret=interpret)


def _cudnn(inputs: Qkv, biases: Qkv, *, head_dim: int) -> jax.Array:
    shape = inputs[0].shape
    q, k, v = ((x + bias).reshape(*shape[:2], -1, head_dim) for x, bias in zip(inputs, biases, strict=True))
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn").reshape(shape)
