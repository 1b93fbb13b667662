"""Classification, with a softmax or a sigmoid loss."""

import jax
import jax.numpy as jnp
import optax

from vit_jax.data import device, mixing
from vit_jax.models import Classifier
from vit_jax.objectives.base import Objective, Outcome, Tree, example_keys


def dense_targets(labels: jax.Array, num_classes: int) -> jax.Array:
    """One-hot rows for [batch] labels, and many-hot for [batch, n] labels padded with -1."""
    return jax.nn.one_hot(labels.reshape(len(labels), -1), num_classes).max(axis=1)


def cross_entropy(logits: jax.Array, targets: jax.Array, kind: str, smoothing: float = 0.0) -> jax.Array:
    """Each example's loss. The sigmoid loss is summed over classes, as in the paper's code."""
    if kind == "softmax":
        targets = targets / jnp.maximum(targets.sum(-1, keepdims=True), 1)
    targets = optax.smooth_labels(targets, smoothing)
    if kind == "softmax":
        return optax.softmax_cross_entropy(logits, targets)
    return optax.sigmoid_binary_cross_entropy(logits, targets).sum(-1)


class Supervised(Objective):
    needs_labels = True

    @property
    def model(self) -> Classifier:
        return Classifier(self.task.model, self.task.num_classes, self.task.execution)

    def init(self, key: jax.Array) -> Tree:
        return dict(self.model.init(key, self.blank_images()))

    def prepare(self, batch: Tree, key: jax.Array) -> Tree:
        task, count = self.task, len(batch["label"])
        view_key, mix_key, model_key = jax.random.split(key, 3)
        (view,) = batch["views"]
        images = device.augment(example_keys(view_key, count), view, task.augmentation, task.preprocessing)
        targets = dense_targets(batch["label"], task.num_classes)
        images, targets = mixing.mix(mix_key, images, targets, task.augmentation)
        images = images.astype(task.execution.dtype)
        return {"images": images, "targets": targets, "keys": example_keys(model_key, count)}

    def loss(self, params: Tree, state: Tree, examples: Tree, step: jax.Array) -> tuple[jax.Array, Outcome]:
        logits, updated = self.model.apply(
            {"params": params, **state},
            examples["images"],
            train=True,
            keys=examples["keys"],
            mutable=["batch_stats"],
        )
        targets = examples["targets"]
        loss = cross_entropy(logits, targets, self.spec.loss, self.spec.label_smoothing).mean()
        accuracy = (jax.nn.one_hot(logits.argmax(-1), logits.shape[-1]) * targets).sum(-1).mean()
        return loss, Outcome({**state, **updated}, {"accuracy": accuracy})


OBJECTIVE = Supervised
