"""Predicts each pixel's class, with a linear head on the grid of patches."""

import jax
import jax.numpy as jnp

from vit_jax.data.augment import on_device
from vit_jax.data.masks import IGNORED
from vit_jax.models.enlarging import enlarge
from vit_jax.objectives.base import Objective, Outcome, Tree
from vit_jax.objectives.supervised import Supervised


def pixel_losses(logits: jax.Array, masks: jax.Array) -> jax.Array:
    """Each image's mean cross-entropy, from [batch, rows, columns, classes] logits and its mask.

    An ignored pixel counts as 0. So every labelled pixel weighs the same, however the batch is cut.
    """
    with jax.default_matmul_precision("highest"):
        enlarged = enlarge(logits, masks.shape[1:])
    truth = jax.nn.one_hot(masks.astype(jnp.int32), logits.shape[-1], axis=1)
    losses = jax.nn.logsumexp(enlarged, axis=1) - (enlarged * truth).sum(axis=1)
    return jnp.where(masks == IGNORED, 0, losses).mean(axis=(1, 2))


class Segmentation(Supervised):
    Config = Objective.Config  # type: ignore[assignment]

    needs_labels = False
    predicts = "masks"
    fields = ("mask",)

    def targets(self, rows: Tree) -> jax.Array:
        return on_device.augment_masks(rows["keys"], rows["fields"]["mask"], self.task.augmentation)

    def example_losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return pixel_losses(logits, targets)

    def loss(self, params: Tree, state: Tree, examples: Tree, step: jax.Array) -> tuple[jax.Array, Outcome]:
        images, masks = self.images_and_targets(examples)
        logits, state = self.classify(params, state, images, examples["keys"])
        return self.example_losses(logits, masks).mean(), Outcome(state, {})
