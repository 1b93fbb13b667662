"""How a model is run. None of this changes its parameter tree or, beyond rounding, its outputs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vit_jax.errors import check_choice

MESH_AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")

# What a block keeps for the backward pass, from the most memory to the least.
REMAT_POLICIES: dict[str, Callable[..., bool] | None] = {
    "none": None,
    "matmuls": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}
ATTENTION_PATHS = ("plain", "pallas", "cudnn")


@dataclasses.dataclass(frozen=True)
class Execution:
    dtype: str = "float32"  # Of activations and matmuls. Parameters are always float32.
    remat: str = "none"
    scan: bool = False  # Compile one block and loop over it.
    attention: str = "plain"
    mesh: Mesh | None = None
    traced_for: str | None = None  # The platform, when a step is only traced and the mesh stands in for it.

    def __post_init__(self) -> None:
        check_choice("execution.dtype", self.dtype, ("float32", "bfloat16"))
        check_choice("execution.remat", self.remat, REMAT_POLICIES)
        check_choice("execution.attention", self.attention, ATTENTION_PATHS)

    @property
    def platform(self) -> str:
        if self.traced_for:
            return self.traced_for
        return jax.default_backend() if self.mesh is None else self.mesh.devices.flat[0].platform

    def shard_batch(self, x: jax.Array, features: str | None = None) -> jax.Array:
        """Pins an activation's first axis to the batch axes, and its last to `features`.

        Left alone under FSDP, XLA may shard activations like the weights and move those instead.
        """
        if self.mesh is None or self.mesh.size == 1:
            return x
        axes: list[Any] = [BATCH_AXES, *[None] * (x.ndim - 1)]
        if features and x.shape[-1] % self.mesh.shape[features] == 0:
            axes[-1] = features
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, PartitionSpec(*axes)))

    def pin_tokens(self, x: jax.Array) -> jax.Array:
        """Pins the residual stream's sharding and, for the TPU's kernels, its layout.

        XLA may otherwise put the tokens innermost, and pad 197 of them to 256.
        """
        x = self.shard_batch(x)
        if self.attention == "pallas" and self.platform == "tpu" and x.shape[-2] > 1:
            x = with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))
        return x

    def matmul(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """x @ kernel"""
        if self.platform != "cpu":
            return x @ kernel
        # Given a plain matrix, the CPU's matmul reads it transposed for the kernel's gradient. If XLA can see
        # the reshape, it makes a transposed copy, and recomputes whatever feeds it with strided reads.
        rows = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]) @ kernel)
        return rows.reshape(*x.shape[:-1], -1)
