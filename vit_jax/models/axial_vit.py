"""Axial-ViT (Appendix D.6): each block becomes row attention + MLP, then column attention + MLP."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax

from vit_jax.errors import UserError
from vit_jax.models import layers
from vit_jax.models.blocks import Block, run_blocks
from vit_jax.models.positions import Grid
from vit_jax.models.vit import ViT
from vit_jax.models.vit_config import ViTConfig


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
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(ViTConfig):
        def __post_init__(self) -> None:
            super().__post_init__()
            if self.has_class_token:
                raise UserError("An axial ViT keeps its grid and has no class token; use model.pool=mean.")
            if self.registers:
                raise UserError("An axial ViT keeps its grid and has no registers; set model.registers=0.")
            if self.position == "rotary":
                raise UserError("An axial ViT has no rotary positions; use model.position=relative.")

        @property
        def needs_every_patch(self) -> str:
            return "An axial ViT"

    block = AxialBlock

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
        on_grid = x.reshape(len(x), *shape, -1)
        return run_blocks(self, block, range(self.config.depth), on_grid, keys, positions).reshape(x.shape)

    @nn.nowrap
    def attention_shapes(self, image_size: tuple[int, int]) -> list[Any]:
        (whole,) = super().attention_shapes(image_size)
        return [dataclasses.replace(whole, tokens=side) for side in set(self.config.grid(image_size))]
