"""Classification, with a softmax or a sigmoid loss."""

import dataclasses
import math
import numbers
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from vit_jax.components import Above, Probability, Section, is_external
from vit_jax.data.augment import on_device
from vit_jax.errors import UserError
from vit_jax.models import Classifier
from vit_jax.objectives.base import Objective, Outcome, Task, Tree, example_keys

BALANCED = "balanced"


class ClassWeights(NamedTuple):
    """Arrays with one number per class."""

    present: np.ndarray  # For the images that have the class.
    absent: np.ndarray  # For the others. Only the sigmoid loss has a term for them.


def check_class_weights(setting: Any) -> None:
    if setting is None or setting == BALANCED:
        return
    if not isinstance(setting, tuple) or not all(map(_is_weight, setting)) or not any(setting):
        raise UserError(
            "objective.class_weights must be balanced, or one number per class in the classes' order, as in"
            f" 1,1,4. No number may be negative, and not all may be 0. It is {setting!r}."
        )


def _is_weight(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def resolve_class_weights(setting: str | tuple[float, ...], loss: str, task: Task) -> ClassWeights:
    """Balanced weights are scikit-learn's, which average 1 over the training images."""
    ones = np.ones(task.num_classes)
    if setting != BALANCED:
        if len(setting) != task.num_classes:
            raise UserError(
                f"objective.class_weights has {len(setting):,} numbers, but the data has"
                f" {task.num_classes:,} classes. Give one per class, in the order of `vit-jax data check`."
            )
        return ClassWeights(np.array(setting, float), ones)
    if task.class_counts is None:
        raise UserError("objective.class_weights=balanced needs the Task's class_counts.")
    counts = np.array(task.class_counts, float)
    if loss == "softmax":
        share = counts.sum() / max(np.count_nonzero(counts), 1)
        return ClassWeights(np.divide(share, counts, out=ones.copy(), where=counts > 0), ones)
    # Each label is a question with two answers. If it only ever has one, there is nothing to balance.
    total = task.num_examples or counts.sum()
    both = np.stack([counts, total - counts])
    return ClassWeights(*np.divide(total / 2, both, out=np.ones_like(both), where=both.min(axis=0) > 0))


def weighted_cross_entropy(
    logits: jax.Array, targets: jax.Array, kind: str, smoothing: float, weights: ClassWeights
) -> jax.Array:
    """Each example's loss. It does not depend on the rest of the batch, so microbatches are exact.

    The weights follow the true labels, not the smoothed ones. Otherwise the share that smoothing gives a
    very rare class would outweigh the true label of every common image.
    """
    present, absent = (jnp.asarray(each, jnp.float32) for each in weights)
    spread = smoothing / targets.shape[-1]
    if kind == "softmax":
        weighted = present * targets / jnp.maximum(targets.sum(-1, keepdims=True), 1)
        smoothed = (1 - smoothing) * weighted + spread * weighted.sum(-1, keepdims=True)
        return -(smoothed * jax.nn.log_softmax(logits)).sum(-1)
    if_present, if_absent = (
        optax.sigmoid_binary_cross_entropy(logits, jnp.full(logits.shape, target))
        for target in (1 - smoothing + spread, spread)
    )
    return (present * targets * if_present + absent * (1 - targets) * if_absent).sum(-1)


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
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(Objective.Config):
        # The kind of cross-entropy. If no config or flag sets it, a new run on multi-label data takes
        # `sigmoid`.
        loss: Literal["softmax", "sigmoid"] = "softmax"
        label_smoothing: Probability = 0.0  # The amount of label smoothing, below 1.
        # The loss sees the logits times this. Below 1, a head that is already right leaves more to learn.
        logit_scale: Annotated[float, Above(0)] = 1.0
        # `balanced`, or one weight per class. See docs/training.md#layer-decay-and-class-weights.
        class_weights: str | tuple[float, ...] | None = None

        def __post_init__(self) -> None:
            check_class_weights(self.class_weights)
            if self.label_smoothing == 1:
                raise UserError("objective.label_smoothing=1 erases the labels; set it below 1.")

    needs_labels = True

    def __init__(self, spec: Section, task: Task) -> None:
        super().__init__(spec, task)
        setting: Any = getattr(self.config, "class_weights", None)  # A subclass's Config need not have it.
        is_weighted = setting and self.reads_labels(spec)
        self._class_weights = resolve_class_weights(setting, self.config.loss, task) if is_weighted else None

    @classmethod
    def needs_class_counts(cls, spec: Section) -> bool:
        return spec.class_weights == BALANCED and cls.reads_labels(spec)

    def assumed_frequencies(self, shares: np.ndarray) -> np.ndarray | None:
        if is_external(self.spec.name):  # Its loss may weigh the classes in any way.
            return None
        present, absent = self._class_weights or (1.0, 1.0)
        yes, no = present * shares, absent * (1 - shares)
        return yes / np.maximum(yes + no if self.config.loss == "sigmoid" else yes.sum(), 1e-30)

    def describe(self) -> dict[str, str]:
        if not self._class_weights:
            return {}
        weights = self._class_weights.present
        low, high = f"{weights.min():.3g}", f"{weights.max():.3g}"
        span = f"every class has weight {low}" if low == high else f"class weights range from {low} to {high}"
        return {"weights": span}

    @property
    def model(self) -> Classifier:
        task = self.task
        return Classifier(task.model, task.num_classes, task.execution, self.predicts == "masks", task.units)

    def init(self, key: jax.Array) -> Tree:
        return dict(self.model.init(key, self.blank_images()))

    def prepare(self, batch: Tree, key: jax.Array) -> Tree:
        count = len(batch["label"])
        view_key, mix_key, model_key = jax.random.split(key, 3)
        (view,) = batch["views"]
        own = {"pixels": view, "labels": batch["label"], "keys": example_keys(view_key, count)}
        own["fields"] = batch.get("fields", {})
        # A microbatch does not hold its rows' neighbours, so it is handed them.
        apart = self.task.augmentation.mixes and self.task.microbatches > 1
        return {
            "own": own,
            "partners": on_device.partners(own) if apart else None,
            "mix_key": jnp.broadcast_to(mix_key, (count,)),
            "keys": example_keys(model_key, count),
        }

    def targets(self, rows: Tree) -> jax.Array:
        """What the head should give, from the "labels", "fields" and augmentation "keys" of some examples."""
        return dense_targets(rows["labels"], self.task.num_classes)

    def images_and_targets(self, examples: Tree) -> on_device.Labelled:
        task = self.task

        def augment(rows: Tree) -> on_device.Labelled:
            images = on_device.augment(rows["keys"], rows["pixels"], task.augmentation, task.preprocessing)
            return images, self.targets(rows)

        own = augment(examples["own"])
        others = augment(examples["partners"]) if examples["partners"] else on_device.partners(own)
        images, targets = on_device.mix(examples["mix_key"][0], own, others, task.augmentation)
        return images.astype(task.execution.dtype), targets

    def classify(
        self, params: Tree, state: Tree, images: jax.Array, keys: jax.Array, method: str | None = None
    ) -> tuple[Any, Tree]:
        """The logits in training, or what the model's `method` gives, and the state after it."""
        variables = {"params": params, "batch_stats": state.get("batch_stats", {})}
        logits, updated = self.model.apply(
            variables, images, train=True, keys=keys, mutable=["batch_stats"], method=method
        )
        return logits, {**state, **updated}

    def example_losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """One loss for each row of the [batch, classes] logits and targets."""
        kind, smoothing = self.config.loss, self.config.label_smoothing
        if (scale := getattr(self.config, "logit_scale", 1)) != 1:
            logits = scale * logits
        if self._class_weights:
            return weighted_cross_entropy(logits, targets, kind, smoothing, self._class_weights)
        return cross_entropy(logits, targets, kind, smoothing)

    def loss(self, params: Tree, state: Tree, examples: Tree, step: jax.Array) -> tuple[jax.Array, Outcome]:
        images, targets = self.images_and_targets(examples)
        logits, state = self.classify(params, state, images, examples["keys"])
        loss = self.example_losses(logits, targets).mean()
        accuracy = (jax.nn.one_hot(logits.argmax(-1), logits.shape[-1]) * targets).sum(-1).mean()
        return loss, Outcome(state, {"accuracy": accuracy})
