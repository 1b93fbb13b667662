"""LeJEPA: an image's views are pulled together, and SIGReg keeps the embeddings a standard Gaussian."""

import dataclasses
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.components import Between, Probability, Repeats, Width
from vit_jax.data.specs import Augmentation
from vit_jax.objectives.base import Tree
from vit_jax.objectives.siamese import Pair, Scored, Siamese, similarities, unit

_POINTS = np.linspace(0, 3, 17, dtype=np.float32)


def sigreg(embeddings: jax.Array, directions: jax.Array) -> jax.Array:
    """How far [batch, ..., width] embeddings are from a standard Gaussian along each unit direction.

    This is the mean of the Epps-Pulley statistic, which compares characteristic functions. It is about 1
    for a true Gaussian at any batch size.
    """
    angles = similarities(embeddings, directions)[..., None] * _POINTS
    gaussian = np.exp(-(_POINTS**2) / 2)
    errors = jnp.square(jnp.cos(angles).mean(axis=0) - gaussian) + jnp.square(jnp.sin(angles).mean(axis=0))
    # The errors are even, so the integral from -3 to 3 is twice this one.
    return len(embeddings) * 2 * jnp.trapezoid(errors * gaussian, _POINTS).mean()


class LeJEPA(Siamese):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(Siamese.Config):
        # The number of views of each image. They take the two values of `blur` and `solarise` in turn.
        view_count: Annotated[Repeats, Between(2)] = 4
        sigreg_weight: Probability = 0.02  # SIGReg's share of the loss. The views' agreement has the rest.
        directions: Width = 256  # The number of random directions that SIGReg tests at each step.

    defaults: ClassVar[dict[str, Any]] = dict(hidden_dim=2048, output_dim=16, projector_layers=3)
    if_collapsing = "Raise objective.sigreg_weight, or lower optimizer.learning_rate."
    unit_embeddings = False
    heads_see_both_views = True

    @property
    def views(self) -> tuple[Augmentation, ...]:
        pair = super().views
        return tuple(pair[at % 2] for at in range(self.config.view_count))

    def compare(self, online: Pair, targets: Pair, params: Tree, step: jax.Array) -> Scored:
        embeddings, weight = jnp.stack(online, axis=1), self.config.sigreg_weight
        shape = (self.config.directions, embeddings.shape[-1])
        directions = unit(jax.random.normal(jax.random.key(step), shape))
        invariance, regulariser = embeddings.var(axis=1).mean(), sigreg(embeddings, directions)
        loss = (1 - weight) * invariance + weight * regulariser
        return loss, {"invariance_loss": invariance, "sigreg_loss": regulariser}
