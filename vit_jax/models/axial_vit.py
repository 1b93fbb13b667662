"""Axial-ViT (Appendix D.6): each block becomes row attention + MLP, then column attention + MLP."""

import flax.linen as nn
import jax

from vit_jax.models import layers
from vit_jax.models.block import Block, run_blocks
from vit_jax.models.positions import Grid
from vit_jax.models.vit import ViT


class AxialBlock(Block):
    """Works on [batch, rows, columns, width]."""

    @nn.compact
    def __call__(
        self, x: jax.Array, keys: layers.Keys, path_rate: float | jax.Array, positions: jax.Array | None
    ) -> jax.Array:
        x = self.add_positions(x, positions)
        for site, axis in enumerate(("row", "column")):
            block = Block(self.spec, self.execution, self.train, name=axis)
            x = block(x, layers.fold(keys, site), path_rate, None).swapaxes(1, 2)
        return x


class AxialViT(ViT):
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
        axial = AxialBlock(self.spec, self.execution, block.train, block.own_positions, parent=None)
        on_grid = x.reshape(len(x), *shape, -1)
        return run_blocks(self, axial, range(self.spec.depth), on_grid, keys, positions).reshape(x.shape)
