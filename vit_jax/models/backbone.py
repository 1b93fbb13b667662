"""The interface of every backbone: images to pooled features and a feature grid, with no head."""

from typing import NamedTuple

import flax.linen as nn
import jax

from vit_jax.models.execution import Execution
from vit_jax.models.spec import ModelSpec


class Features(NamedTuple):
    pooled: jax.Array  # [batch, width], float32
    grid: jax.Array | None  # [batch, rows, columns, width]; None unless asked for


class Backbone(nn.Module):
    spec: ModelSpec
    execution: Execution = Execution()

    def __call__(
        self, images: jax.Array, *, train: bool = False, keys: jax.Array | None = None, grid: bool = False
    ) -> Features:
        """Encodes normalised [batch, height, width, channels] images.

        Args:
          images: The batch.
          train: Use batch statistics (and update `batch_stats` if mutable), and apply dropout.
          keys: One random key an example, so that its dropout does not depend on how the batch is cut.
          grid: Also return the feature grid, which may cost extra work.
        """
        raise NotImplementedError
