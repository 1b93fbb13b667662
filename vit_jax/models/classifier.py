"""A backbone with the paper's head: an optional tanh layer, then a zero-initialised linear one."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from vit_jax.models.execution import Execution
from vit_jax.models.families import create_backbone
from vit_jax.models.names import model_spec
from vit_jax.models.spec import ModelSpec


class Classifier(nn.Module):
    spec: ModelSpec
    num_classes: int = 1000  # 0 has no head.
    execution: Execution = Execution()

    def setup(self) -> None:
        self.backbone = create_backbone(self.spec, self.execution)
        if self.spec.pre_logits:
            self.pre_logits = nn.Dense(self.spec.pre_logits)
        if self.num_classes:
            bias = nn.initializers.constant(self.spec.head_bias)
            self.head = nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros, bias_init=bias)

    def features(
        self, images: jax.Array, *, train: bool = False, keys: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The backbone's pooled output, and what the head reads: the same if there is no tanh layer."""
        pooled = self.backbone(images, train=train, keys=keys).pooled
        return pooled, jnp.tanh(self.pre_logits(pooled)) if self.spec.pre_logits else pooled

    def __call__(self, images: jax.Array, *, train: bool = False, keys: jax.Array | None = None) -> jax.Array:
        """Float32 logits, or the head's input if there is no head."""
        _, features = self.features(images, train=train, keys=keys)
        return self.head(features) if self.num_classes else features


def create_model(
    name: str, num_classes: int = 1000, *, execution: Execution | None = None, **overrides: Any
) -> Classifier:
    """A Flax module for one of the papers' names, such as "B/16". `overrides` are `ModelSpec` fields."""
    return Classifier(model_spec(name, **overrides), num_classes, execution or Execution())
