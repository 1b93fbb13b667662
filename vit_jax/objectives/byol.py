"""BYOL: each view predicts the teacher's embedding of the other, with no negatives."""

from typing import Any, ClassVar

import jax

from vit_jax.objectives.base import Tree
from vit_jax.objectives.siamese import Pair, Scored, Siamese


class BYOL(Siamese):
    defaults: ClassVar[dict[str, Any]] = dict(
        hidden_dim=4096, output_dim=256, projector_layers=2, predictor_layers=2
    )
    has_teacher = True

    def compare(self, online: Pair, targets: Pair, params: Tree, step: jax.Array) -> Scored:
        def distance(predictions: jax.Array, taught: jax.Array) -> jax.Array:
            return 2 - 2 * (predictions * taught).sum(-1).mean()

        return distance(online[0], targets[1]) + distance(online[1], targets[0]), {}
