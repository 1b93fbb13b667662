"""An objective of your own: vit-jax train --config=quickstart --config.objective.name=objective:Focal"""

import dataclasses

import jax

from vit_jax.objectives import Outcome, Supervised


class Focal(Supervised):
    """Cross-entropy that gives less weight to the examples that are already right."""

    @dataclasses.dataclass(frozen=True)
    class Config(Supervised.Config):
        gamma: float = 2.0

    def loss(self, params, state, examples, step):
        images, targets = self.images_and_targets(examples)
        logits, state = self.classify(params, state, images, examples["keys"])
        right = (jax.nn.softmax(logits) * targets).sum(-1)
        weights = (1 - right).clip(1e-6) ** self.config.gamma
        loss = (weights * self.example_losses(logits, targets)).mean()
        return loss, Outcome(state, {"mean_weight": weights.mean()})
