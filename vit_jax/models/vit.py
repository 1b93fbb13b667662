"""The Vision Transformer (Eqs. 1 to 4), on pixels or, as a hybrid, on a ResNet's feature map."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from vit_jax.models import layers
from vit_jax.models.attention import wants_maps
from vit_jax.models.backbone import Backbone, Features
from vit_jax.models.block import Block, run_blocks
from vit_jax.models.positions import Grid, PositionTable


class ViT(Backbone):
    @nn.compact
    def __call__(
        self,
        images: jax.Array,
        *,
        train: bool = False,
        keys: jax.Array | None = None,
        grid: bool = False,
        edit_patches: Callable[[jax.Array], jax.Array] | None = None,
    ) -> Features:
        """See `Backbone`. `edit_patches` may change the [batch, patches, width] embeddings."""
        spec, execution = self.spec, self.execution
        keys = layers.training_keys(spec, train, keys)
        if spec.hybrid:
            from vit_jax.models.resnets.hybrid import ResNetStem

            images = ResNetStem(spec, execution, name="stem")(images)
        x = layers.PatchEmbedding(spec, execution, name="patch_embedding")(images)
        batch, rows, columns, width = x.shape
        x = x.reshape(batch, rows * columns, width)
        if edit_patches:
            x = edit_patches(x)
        if spec.pool == "token":
            init = nn.initializers.normal(1e-6) if spec.init == "moco" else nn.initializers.zeros
            token = self.param("class_token", init, (width,)).astype(x.dtype)
            x = jnp.concatenate([jnp.broadcast_to(token, (batch, 1, width)), x], axis=1)

        positions = None
        if spec.position not in ("none", "relative") and spec.position_at != "each_layer":
            positions = PositionTable(spec, (rows, columns), name="position")()
            if spec.position_at == "stem":
                x, positions = x + positions.astype(x.dtype), None
        x = execution.shard_batch(layers.dropout(x, spec.dropout, layers.fold(keys, spec.depth)))

        own_positions = (rows, columns) if spec.position_at == "each_layer" else None
        block = Block(spec, execution, train, own_positions, parent=None)
        x = self.encode(block, x, keys, positions, (rows, columns), grid)

        if spec.final_norm == "before_pool":
            x = layers.layer_norm(spec, "float32", "final_norm")(x)
        pooled = x[:, 0].astype(jnp.float32) if spec.pool == "token" else x.mean(axis=1, dtype=jnp.float32)
        if spec.final_norm == "after_pool":
            pooled = layers.layer_norm(spec, "float32", "final_norm")(pooled)
        return Features(
            pooled, x[:, -rows * columns :].reshape(batch, rows, columns, width) if grid else None
        )

    @nn.nowrap
    def encode(
        self,
        block: Block,
        x: jax.Array,
        keys: layers.Keys,
        positions: jax.Array | None,
        shape: Grid,
        needs_grid: bool,
    ) -> jax.Array:
        spec = self.spec
        every_token_is_read = spec.pool != "token" or needs_grid or spec.has_batch_norm or wants_maps(self)
        if every_token_is_read:
            return run_blocks(self, block, range(spec.depth), x, keys, positions)
        x = run_blocks(self, block, range(spec.depth - 1), x, keys, positions)
        return run_blocks(self, block.clone(class_token_only=True), [spec.depth - 1], x, keys, positions)
