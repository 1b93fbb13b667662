"""How a model is run. None of this changes its parameter tree or, beyond rounding, its outputs."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vit_jax.errors import check_choice
from vit_jax.models import int8
from vit_jax.models.hoisting import once
from vit_jax.precision import choose_dtype

MESH_AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")

# What a block keeps for the backward pass, from the most memory to the least.
REMAT_POLICIES: dict[str, Callable[..., bool] | None] = {
    "none": None,
    "matmuls": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}
ATTENTION_PATHS = ("plain", "pallas", "cudnn")
PRECISIONS = ("float32", "bfloat16", "bfloat16_matmul", "int8")
# Whether XLA on a CPU multiplies a.T @ b in bfloat16. In jax 0.10 it widens both to float32.
_READS_LEFT_TRANSPOSED = jax.__version_info__ >= (0, 12, 2)


@dataclasses.dataclass(frozen=True)
class Execution:
    """`dtype` may be given as "bfloat16_matmul". It then reads "float32", and `rounds_operands` is set.

    Given as "int8", it sets `quantises`, and all but `matmul` has the device's fastest other precision.
    """

    dtype: str = (
        "float32"  # Of activations, and so fit to give to a Flax layer. Parameters are always float32.
    )
    remat: str = "none"
    scan: bool = False  # Compile one block and loop over it.
    attention: str = "plain"
    mesh: Mesh | None = None
    traced_for: str | None = None  # The platform, when a step is only traced and the mesh stands in for it.
    rounds_operands: bool = False  # Whether `matmul` multiplies float32 arrays in bfloat16.
    quantises: bool = False  # Whether it multiplies in int8.

    def __post_init__(self) -> None:
        check_choice("execution.dtype", self.dtype, PRECISIONS)
        if self.dtype == "int8":
            device = self.mesh and self.mesh.devices.flat[0]
            object.__setattr__(self, "quantises", True)
            object.__setattr__(
                self, "dtype", "bfloat16" if self.traced_for else choose_dtype("fastest", device)
            )
        rounds = self.dtype == "bfloat16_matmul" or (self.rounds_operands and self.dtype == "float32")
        object.__setattr__(self, "rounds_operands", rounds)
        object.__setattr__(self, "dtype", "float32" if rounds else self.dtype)
        check_choice("execution.remat", self.remat, REMAT_POLICIES)
        check_choice("execution.attention", self.attention, ATTENTION_PATHS)

    @property
    def precision(self) -> str:
        """The value of the key `execution.dtype` that gives this."""
        return "int8" if self.quantises else "bfloat16_matmul" if self.rounds_operands else self.dtype

    @property
    def unquantised(self) -> "Execution":
        """For products that are too small to gain from int8."""
        return dataclasses.replace(self, quantises=False)

    def as_precise_as_named(self) -> AbstractContextManager[Any]:
        """Accelerators round the operands of float32 matmuls, except in this context."""
        return jax.default_matmul_precision("highest" if self.precision == "float32" else "default")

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
        """x @ kernel, where the kernel is one matrix."""
        if self.platform != "cpu" and not (self.quantises or self.rounds_operands):
            return x @ kernel
        rows = x.reshape(-1, x.shape[-1])
        if self.quantises:
            if self.platform == "cpu":  # Rounding reads the rows thrice, and XLA would recompute them.
                rows = jax.lax.optimization_barrier(rows)
            rows = int8.matmul(rows.astype(self.dtype), kernel.astype(self.dtype), self._weight_gradient)
        elif self.rounds_operands:
            rows = _rounded_product(
                rows.astype(jnp.float32), kernel.astype(jnp.float32), once(operand(kernel))
            )
        else:
            # Given a plain matrix, the CPU's matmul reads it transposed for the kernel's gradient. If XLA
            # sees the reshape, it makes a transposed copy, and recomputes what feeds it with strided reads.
            rows = jax.lax.optimization_barrier(rows @ kernel)
        return rows.reshape(*x.shape[:-1], -1)

    def _weight_gradient(self, x: jax.Array, slope: jax.Array) -> jax.Array:
        if self.rounds_operands:
            return contract(operand(x), operand(slope), -2, -2)
        if self.platform == "cpu":  # As in `matmul`, XLA must not see how the rows were made.
            x, slope = jax.lax.optimization_barrier((x, slope))
        return jnp.einsum("ri,ro->io", x, slope)

    def product(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """a @ b, for two matrices or two stacks of as many."""
        if not self.rounds_operands:
            return a @ b
        return _rounded_product(a.astype(jnp.float32), b.astype(jnp.float32), operand(b))


@jax.custom_vjp
def _rounded_product(a: jax.Array, b: jax.Array, rounded_b: jax.Array) -> jax.Array:
    """a @ b from operands rounded to bfloat16, summed in float32. Both gradients are computed likewise.

    JAX's own rule would multiply in float32 on the way back, and then round the gradients.
    """
    return _round_and_multiply(a, b, rounded_b)[0]


def _round_and_multiply(
    a: jax.Array, b: jax.Array, rounded_b: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    a = operand(a)
    return contract(a, rounded_b, -1, -2), (a, rounded_b)


def _gradients(operands: tuple[jax.Array, jax.Array], slope: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    (a, b), slope = operands, operand(slope)
    return contract(slope, b, -1, -1), contract(a, slope, -2, -2), None


_rounded_product.defvjp(_round_and_multiply, _gradients)


def operand(x: jax.Array) -> jax.Array:
    """`x` in bfloat16, stored row by row.

    XLA's CPU compiler widens a matmul to float32 if an operand comes from a transpose. A reshape that it
    cannot remove hides the transpose.
    """
    return jax.lax.optimization_barrier(x.astype(jnp.bfloat16).reshape(1, *x.shape)).reshape(x.shape)


def contract(a: jax.Array, b: jax.Array, axis_of_a: int, axis_of_b: int) -> jax.Array:
    """The float32 product of two `operand`s, summed along one of the last two axes of each."""
    if axis_of_a == -2 and not _READS_LEFT_TRANSPOSED:
        if a.size > b.size and axis_of_b == -2:  # Copy the smaller.
            return contract(operand(b.mT), a, -1, -2).mT
        a, axis_of_a = operand(a.mT), -1
    stack = tuple(range(a.ndim - 2))
    axes = ((a.ndim + axis_of_a,), (b.ndim + axis_of_b,)), (stack, stack)
    product = jax.lax.dot_general(a, b, axes, jax.lax.Precision.DEFAULT, jnp.float32)
    # Alone, it goes to the library's bfloat16 kernel whatever is done with the result.
    return jax.lax.optimization_barrier(product)
