"""Predicts the numbers that `data.target_key` names."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.data import fields
from vit_jax.objectives.base import Objective, Outcome, Tree
from vit_jax.objectives.supervised import Supervised


class Regression(Supervised):
    """The head learns standardised numbers, and the model turns them back into the data's units."""

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(Objective.Config):  # type: ignore[override]
        # What regression minimises. `absolute` is swayed less by a few wrong targets.
        error: Literal["squared", "absolute"] = "squared"

    needs_labels = False
    predicts = "numbers"

    def targets(self, rows: Tree) -> jax.Array:
        return fields.targets(rows["fields"], self.task.target_keys)

    def example_losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        errors = (logits - targets) / np.array(self.task.units.std if self.task.units else 1, np.float32)
        return (jnp.square(errors) if self.config.error == "squared" else jnp.abs(errors)).mean(-1)

    def loss(self, params: Tree, state: Tree, examples: Tree, step: jax.Array) -> tuple[jax.Array, Outcome]:
        images, targets = self.images_and_targets(examples)
        predicted, state = self.classify(params, state, images, examples["keys"])
        loss = self.example_losses(predicted, targets).mean()
        return loss, Outcome(state, {"mae": jnp.abs(predicted - targets).mean()})
