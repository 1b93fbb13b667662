"""The Transformer block (Eqs. 2 and 3), and running a stack of them."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from vit_jax.models import layers, lora, merging, skipping
from vit_jax.models.attention import SelfAttention, wants_maps
from vit_jax.models.execution import REMAT_POLICIES, Execution
from vit_jax.models.merging import Sized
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
        self, x: Any, keys: layers.Keys, path_rate: float | jax.Array, positions: jax.Array | None
    ) -> Any:
        """`positions` is a table that all blocks share, or the rotations of rotary positions.

        Once `after_attention` has given the tokens sizes, they go from block to block as a `Sized`.
        """
        x, sizes = x if isinstance(x, Sized) else (x, None)
        x = self.add_positions(x, positions)
        normed = layers.layer_norm(self.spec, self.execution.dtype, "attention_norm")(x)
        attention = SelfAttention(self.spec, self.execution, self.class_token_only, name="attention")

        def attend(x: jax.Array, keys: layers.Keys, turns: Any, sizes: jax.Array | None) -> jax.Array:
            return attention(x, keys, None if turns is None else jnp.stack(turns), sizes)

        turns = tuple(positions) if positions is not None and self.spec.position == "rotary" else None
        inputs = normed, layers.fold(keys, 0), turns, sizes
        branch = self._branch(attend, inputs, "attention_scale", layers.fold(keys, 1), path_rate)
        x = self.execution.pin_tokens((x[:, :1] if self.class_token_only else x) + branch)
        if not self.class_token_only:
            x, sizes = self.after_attention(x, normed, sizes)
        mlp = layers.Mlp(self.spec, self.execution, name="mlp")
        branch = self._branch(
            mlp, (self._mlp_norm(x), layers.fold(keys, 2)), "mlp_scale", layers.fold(keys, 3), path_rate
        )
        x = self.execution.pin_tokens(x + branch)
        return x if sizes is None or self.class_token_only else Sized(x, sizes)

    @nn.nowrap
    def after_attention(
        self, x: jax.Array, attended: jax.Array, sizes: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """The tokens that the MLP and the later blocks get, and their sizes. Here they are merged.

        `attended` is what the attention read. `sizes` is as in `Sized`, or None while all are 1.
        """
        spec = self.spec
        if not spec.merge_tokens or self.is_initializing():
            return x, sizes
        # The keys' mean over the heads, at a fraction of the keys' cost.
        params, adapters = lora.split(self.get_variable("params", "attention"))
        key = jax.tree.map(
            lambda each: each.reshape(*each.shape[:-1], spec.num_heads, -1).mean(axis=-2).astype(x.dtype),
            params["key"] | {"kernel": lora.folded(params["key"]["kernel"], adapters.get("key/kernel"))},
        )
        likeness = attended @ key["kernel"] + key.get("bias", 0)
        return merging.merge(x, likeness, sizes, spec.merge_tokens, spec.prefix_tokens)

    @nn.nowrap
    def add_positions(self, x: jax.Array, shared: jax.Array | None) -> jax.Array:
        if self.spec.position == "rotary":
            return x
        table = (
            PositionTable(self.spec, self.own_positions, name="position")() if self.own_positions else shared
        )
        return x if table is None else x + table.reshape(x.shape[1:]).astype(x.dtype)

    def _mlp_norm(self, x: jax.Array) -> jax.Array:
        if self.spec.mlp_norm == "layer":
            return layers.layer_norm(self.spec, self.execution.dtype, "mlp_norm")(x)
        return nn.BatchNorm(not self.train, momentum=0.9, dtype=self.execution.dtype, name="mlp_norm")(x)

    @nn.nowrap
    def _branch(
        self,
        layer: Callable[..., jax.Array],
        inputs: tuple[Any, ...],
        gain: str,
        keys: layers.Keys,
        path_rate: float | jax.Array,
    ) -> jax.Array:
        """`layer(*inputs)`, with LayerScale, dropout and stochastic depth."""
        spec = self.spec
        draws = layers.fold(keys, 1) if spec.drop_path else None
        # In a scan the rate is an array, so the same examples are dropped but all are computed.
        if draws is not None and spec.skip_dropped and isinstance(path_rate, float) and not is_watched(self):
            branch = skipping.on_kept(layer, draws, path_rate, *inputs)
        else:
            branch = layer(*inputs)
        if spec.layer_scale:
            branch = layers.LayerScale(spec.layer_scale_init, name=gain)(branch)
        branch = layers.dropout(branch, spec.dropout, layers.fold(keys, 0))
        if draws is None:
            return branch
        scales = (skipping.scales if spec.skip_dropped else layers.path_scales)(draws, path_rate)
        return branch * scales.astype(branch.dtype).reshape(-1, *[1] * (branch.ndim - 1))


def is_watched(module: nn.Module) -> bool:
    """Whether a caller collects what happens inside, and so needs every block to run whole."""
    return wants_maps(module) or module.is_mutable_collection("intermediates")


def run_blocks(
    owner: nn.Module,
    block: Block,
    indices: Sequence[int],
    x: Any,
    keys: layers.Keys,
    positions: jax.Array | None,
) -> Any:
    """Applies copies of the unbound `block`, which become `owner`'s children `block_{index}`."""
    spec, execution = block.spec, block.execution
    rates = [spec.drop_path * index / max(spec.depth - 1, 1) for index in indices]
    plain = owner.is_initializing() or wants_maps(owner)
    # A loop needs one shape for all the blocks.
    keeps_tokens = not spec.merge_tokens and type(block).after_attention is Block.after_attention
    if execution.scan and len(indices) > 1 and keeps_tokens and not plain and not is_watched(owner):
        return _scan(owner, block, indices, rates, x, keys, positions)
    kind: Any = type(block)
    if execution.remat != "none" and not plain:
        kind = nn.remat(kind, policy=REMAT_POLICIES[execution.remat], static_argnums=3)  # The rate.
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
