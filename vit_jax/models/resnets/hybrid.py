"""The ResNet that feeds a hybrid ViT: post-activation, with GroupNorm and standardised convolutions."""

import flax.linen as nn
import jax

from vit_jax.models.execution import Execution
from vit_jax.models.resnets import residual


class ResNetStem(nn.Module):
    spec: residual.GroupNormConfig
    execution: Execution = Execution()

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        """Images to a [batch, rows, columns, channels] feature map."""
        x = residual.root_conv(self.spec, self.execution, images)
        x = nn.relu(residual.GroupNorm(self.spec, name="root_norm")(x))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        return residual.stages(self.spec, self.execution, residual.PostActivationUnit, x, train=False)
