"""SimCLR: each embedding must pick out its other view among the other 2N - 1."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from vit_jax.objectives.base import Tree
from vit_jax.objectives.siamese import Pair, Scored, Siamese, Temperature, similarities


class SimCLR(Siamese):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(Siamese.Config):
        temperature: Temperature | None = None

    defaults: ClassVar[dict[str, Any]] = dict(
        temperature=0.1, hidden_dim=4096, output_dim=128, projector_layers=3
    )
    projector_output_norm = True
    heads_see_both_views = True

    def compare(self, online: Pair, targets: Pair, params: Tree, step: jax.Array) -> Scored:
        temperature, count = self.config.temperature, len(online[0])

        def nt_xent(anchors: jax.Array, others: jax.Array) -> jax.Array:
            own_view = jnp.where(jnp.eye(count, dtype=bool), -jnp.inf, similarities(anchors, anchors))
            logits = jnp.concatenate([similarities(anchors, others), own_view], axis=1) / temperature
            return jnp.mean(jax.nn.logsumexp(logits, axis=-1) - (anchors * others).sum(-1) / temperature)

        loss = nt_xent(online[0], online[1]) + nt_xent(online[1], online[0])
        return loss, {"loss_over_chance": loss / (2 * math.log(max(2 * count - 1, 2)))}
