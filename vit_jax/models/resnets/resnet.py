"""The standard BatchNorm ResNet, in the form that MoCo v3 trains (stride on the 3x3 convolution)."""

from typing import ClassVar

import flax.linen as nn
import jax

from vit_jax.models.backbone import Features
from vit_jax.models.resnets import residual


class ResNet(residual.Residual):
    unit: ClassVar[type[residual.Unit]] = residual.PostActivationUnit

    @nn.compact
    def __call__(
        self, images: jax.Array, *, train: bool = False, keys: jax.Array | None = None, grid: bool = False
    ) -> Features:
        x = residual.root_conv(self.config, self.execution, images)
        x = nn.relu(residual.BatchNorm(train, name="root_norm")(x))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        return residual.pool(residual.stages(self.config, self.execution, self.unit, x, train), grid)
