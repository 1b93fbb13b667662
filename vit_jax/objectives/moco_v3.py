"""MoCo v3: each view's query must pick out the other view's key, among the whole batch's."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from vit_jax.objectives.base import Tree
from vit_jax.objectives.siamese import Pair, Scored, Siamese, Temperature, similarities


class MoCoV3(Siamese):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(Siamese.Config):
        temperature: Temperature | None = None  # The loss divides similarities by this.

    defaults: ClassVar[dict[str, Any]] = dict(
        temperature=0.2,
        hidden_dim=4096,
        output_dim=256,
        projector_layers=3,
        predictor_layers=2,
        predictor_output_norm=True,
    )
    has_teacher = True
    projector_output_norm = True

    def compare(self, online: Pair, targets: Pair, params: Tree, step: jax.Array) -> Scored:
        temperature = self.config.temperature

        def info_nce(queries: jax.Array, keys: jax.Array) -> jax.Array:
            positives = (queries * keys).sum(-1) / temperature
            return jnp.mean(jax.nn.logsumexp(similarities(queries, keys) / temperature, axis=-1) - positives)

        both = info_nce(online[0], targets[1]) + info_nce(online[1], targets[0])
        return 2 * temperature * both, {"loss_over_chance": both / (2 * math.log(max(len(online[0]), 2)))}
