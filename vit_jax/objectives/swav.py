"""SwAV: each view predicts the other's balanced assignment to prototypes."""

import dataclasses
import math
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from vit_jax.components import Between, Repeats, Width
from vit_jax.objectives.base import Tree
from vit_jax.objectives.siamese import Pair, Scored, Siamese, Temperature, similarities, unit


def sinkhorn(scores: jax.Array, epsilon: Any, rounds: int, where: Any = None) -> jax.Array:
    """Soft assignments [examples, prototypes]: rows sum to 1, and prototypes share the batch evenly.

    In log space, where a small epsilon cannot overflow. The constant masses 1/K and 1/B cancel.
    `where` is [examples, 1], and false for rows that only pad the batch. Those get no mass.
    """
    log_q = scores.astype(jnp.float32) / epsilon
    for _ in range(rounds):
        log_q = jax.nn.log_softmax(jax.nn.log_softmax(log_q, axis=0, where=where), axis=1, where=where)
    return jnp.exp(log_q)


class SwAV(Siamese):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(Siamese.Config):
        temperature: Temperature | None = None
        prototypes: Width = 3000  # The number of prototypes.
        # The prototypes stay fixed for this many steps.
        freeze_prototypes_steps: Annotated[int, Between(0, 2**31 - 1)] = 313
        sinkhorn_epsilon: Temperature = 0.05  # A lower value makes Sinkhorn's assignments sharper.
        sinkhorn_rounds: Repeats = 3  # The number of Sinkhorn iterations.

    # MoCo v3 trained SwAV's ViTs with no BatchNorm in the head.
    defaults: ClassVar[dict[str, Any]] = dict(
        temperature=0.1, hidden_dim=2048, output_dim=128, projector_layers=2, head_norm=False
    )
    heads_see_both_views = True

    def init(self, key: jax.Array) -> Tree:
        key, prototype_key = jax.random.split(key)
        variables = super().init(key)
        shape = (self.config.prototypes, self.projector.output_dim)
        variables["params"]["prototypes"] = unit(jax.random.uniform(prototype_key, shape, minval=-1))
        return variables

    def compare(self, online: Pair, targets: Pair, params: Tree, step: jax.Array) -> Scored:
        spec, prototypes = self.config, params["prototypes"]
        prototypes = jnp.where(
            step < spec.freeze_prototypes_steps, jax.lax.stop_gradient(prototypes), prototypes
        )
        scores = [similarities(view, prototypes) for view in online]
        codes = [
            sinkhorn(jax.lax.stop_gradient(s), spec.sinkhorn_epsilon, spec.sinkhorn_rounds) for s in scores
        ]
        swapped = zip(scores, codes[::-1], strict=True)
        loss = jnp.stack([optax.softmax_cross_entropy(s / spec.temperature, q) for s, q in swapped]).mean()
        # Sinkhorn always spreads the codes, so use is read from the raw scores.
        chosen = jax.nn.one_hot(scores[0].argmax(-1), spec.prototypes).max(axis=0).sum()
        return loss, {
            "loss_over_chance": loss / math.log(max(spec.prototypes, 2)),
            "prototype_use": chosen / min(scores[0].shape),
        }

    def after_update(self, params: Tree, state: Tree, next_step: jax.Array) -> tuple[Tree, Tree]:
        return {**params, "prototypes": unit(params["prototypes"])}, state
