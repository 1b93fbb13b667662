"""The Transformer block (Eqs. 2 and 3), and running a stack of them unrolled or scanned."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from vit_jax.models import layers
from vit_jax.models.attention import SelfAttention, wants_maps
from vit_jax.models.execution import REMAT_POLICIES, Execution
from vit_jax.models.positions import PositionTable
from vit_jax.models.vit_config import ViTConfig


class Block(nn.Module):
    spec: ViTConfig
    execution: Execution
    train: bool
    own_positions: tuple[int, int] | None = None  # The grid, if this block learns a table of its own.
    class_token_only: bool = False  # Nothing reads the other tokens' outputs.

    @nn.compact
    def __call__(
        self, x: jax.Array, keys: layers.Keys, path_rate: float | jax.Array, positions: jax.Array | None
    ) -> jax.Array:
        """`positions` is a table that all blocks share, or the rotations of rotary positions."""
        x = self.add_positions(x, positions)
        normed = layers.layer_norm(self.spec, self.execution.dtype, "attention_norm")(x)
        attention = SelfAttention(self.spec, self.execution, self.class_token_only, name="attention")
        rotations = positions if self.spec.position == "rotary" else None
        branch = self._scaled(attention(normed, layers.fold(keys, 0), rotations), "attention_scale")
        x = self._residual(x[:, :1] if self.class_token_only else x, branch, layers.fold(keys, 1), path_rate)
        branch = layers.Mlp(self.spec, self.execution, name="mlp")(self._mlp_norm(x), layers.fold(keys, 2))
        return self._residual(x, self._scaled(branch, "mlp_scale"), layers.fold(keys, 3), path_rate)

    @nn.nowrap
    def add_positions(self, x: jax.Array, shared: jax.Array | None) -> jax.Array:
        if self.spec.position == "rotary":
            return x
        table = (
            PositionTable(self.spec, self.own_positions, name="position")() if self.own_positions else shared
        )
        return x if table is None else x + table.reshape(x.shape[1:]).astype(x.dtype)

    @nn.nowrap
    def _scaled(self, branch: jax.Array, name: str) -> jax.Array:
        if not self.spec.layer_scale:
            return branch
        return layers.LayerScale(self.spec.layer_scale_init, name=name)(branch)

    def _mlp_norm(self, x: jax.Array) -> jax.Array:
        if self.spec.mlp_norm == "layer":
            return layers.layer_norm(self.spec, self.execution.dtype, "mlp_norm")(x)
        return nn.BatchNorm(not self.train, momentum=0.9, dtype=self.execution.dtype, name="mlp_norm")(x)

    def _residual(
        self, x: jax.Array, branch: jax.Array, keys: layers.Keys, path_rate: float | jax.Array
    ) -> jax.Array:
        branch = layers.dropout(branch, self.spec.dropout, layers.fold(keys, 0))
        if self.spec.drop_path:
            branch = layers.drop_path(branch, path_rate, layers.fold(keys, 1))
        return self.execution.pin_tokens(x + branch)


def is_watched(module: nn.Module) -> bool:
    """Whether a caller collects what happens inside, and so needs every block to run whole."""
    return wants_maps(module) or module.is_mutable_collection("intermediates")


def run_blocks(
    owner: nn.Module,
    block: Block,
    indices: Sequence[int],
    x: jax.Array,
    keys: layers.Keys,
    positions: jax.Array | None,
) -> jax.Array:
    """Applies copies of the unbound `block`, which become `owner`'s children `block_{index}`."""
    spec, execution = block.spec, block.execution
    rates = [spec.drop_path * index / max(spec.depth - 1, 1) for index in indices]
    plain = owner.is_initializing() or wants_maps(owner)
    if execution.scan and len(indices) > 1 and not plain and not is_watched(owner):
        return _scan(owner, block, indices, rates, x, keys, positions)
    kind: Any = type(block)
    if execution.remat != "none" and not plain:
        kind = nn.remat(kind, policy=REMAT_POLICIES[execution.remat])
    for index, rate in zip(indices, rates, strict=True):
        child = kind(
            spec, execution, block.train, block.own_positions, block.class_token_only, name=f"block_{index}"
        )
        x = child(x, layers.fold(keys, index), rate, positions)
    return x


def _scan(
    owner: nn.Module,
    block: Block,
    indices: Sequence[int],
    rates: Sequence[float],
    x: jax.Array,
    keys: layers.Keys,
    positions: jax.Array | None,
) -> jax.Array:
    """Stacks the blocks' variables here, inside the step, so that checkpoints never hold a stacked tree."""
    execution = block.execution
    names = [f"block_{index}" for index in indices]
    collections = [name for name in ("params", "batch_stats") if owner.has_variable(name, names[0])]
    mutable = [name for name in collections[1:] if owner.is_mutable_collection(name)]

    def stack(path: Any, *leaves: jax.Array) -> jax.Array:
        # Kernels are cast when used anyway, and casting first halves the copy.
        return jnp.stack(leaves, dtype=execution.dtype if path[-1].key == "kernel" else None)

    def step(x: jax.Array, layer: tuple[Any, jax.Array, jax.Array]) -> tuple[jax.Array, Any]:
        variables, index, rate = layer
        return block.apply(variables, x, layers.fold(keys, index), rate, positions, mutable=mutable)

    if execution.remat != "none":
        step = jax.checkpoint(step, policy=REMAT_POLICIES[execution.remat], prevent_cse=False)
    each: list[dict[str, Any]] = [
        {collection: owner.get_variable(collection, name) for collection in collections} for name in names
    ]
    stacked = jax.tree_util.tree_map_with_path(stack, *each)
    x, updated = jax.lax.scan(step, x, (stacked, jnp.array(indices), jnp.array(rates)))
    for collection in mutable:
        for row, name in enumerate(names):
            owner.put_variable(collection, name, jax.tree.map(lambda a, i=row: a[i], updated[collection]))
    return x
