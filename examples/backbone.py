"""A backbone of your own: vit-jax train --config=quickstart --config.model.family=backbone:ConvMixer"""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp

from vit_jax.models import Backbone, Features


class ConvMixer(Backbone):
    @dataclasses.dataclass(frozen=True)
    class Config:
        width: int = 64
        depth: int = 2
        patch_size: int = 2
        kernel_size: int = 3

    @nn.compact
    def __call__(self, images, *, train=False, keys=None, grid=False):
        width, dtype = self.config.width, self.execution.dtype
        patch, window = (self.config.patch_size,) * 2, (self.config.kernel_size,) * 2

        x = nn.Conv(width, patch, strides=patch, dtype=dtype, name="patch_embedding")(images)
        for index in range(self.config.depth):
            y = nn.Conv(width, window, feature_group_count=width, dtype=dtype, name=f"space_{index}")(x)
            y = nn.LayerNorm(dtype=dtype, name=f"norm_{index}")(y)
            x += nn.Dense(width, dtype=dtype, name=f"channels_{index}")(nn.gelu(y))
        return Features(x.mean((1, 2), dtype=jnp.float32), x if grid else None)
