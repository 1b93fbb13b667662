"""Distillation: a student matches a fixed teacher's logits or features, on the same augmented images."""

import dataclasses
import functools
import operator
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import vit_jax
from vit_jax import weights
from vit_jax.components import Probability, Section, WeightsLocation
from vit_jax.data.augment import on_device
from vit_jax.data.specs import Augmentation, Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import Classifier
from vit_jax.objectives.base import Outcome, Pass, Tree
from vit_jax.objectives.siamese import Temperature, unit
from vit_jax.objectives.supervised import Supervised, cross_entropy


class Distill(Supervised):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(Supervised.Config):
        teacher: WeightsLocation  # The teacher: anything that --weights takes.
        # What the student learns: the teacher's probabilities, its likeliest class, or its pooled features.
        target: Literal["soft", "hard", "features"] = "soft"
        temperature: Temperature = 1.0  # A higher temperature softens both models' probabilities.
        label_weight: Probability = 0.0  # The labels' share of the loss. At 0, the data needs none.

    @classmethod
    def unused_keys(cls, config: Any) -> list[str]:
        unused = {"soft": [], "hard": ["temperature"], "features": ["temperature", "loss", "label_weight"]}
        return unused[config.target] + ["label_smoothing", "logit_scale", "class_weights"] * (
            not cls.reads_labels(config)
        )

    @classmethod
    def classifies(cls, spec: Section) -> bool:
        return spec.target != "features"

    @classmethod
    def reads_labels(cls, spec: Section) -> bool:
        return cls.classifies(spec) and spec.label_weight > 0

    @functools.cached_property
    def teacher(self) -> weights.Weights:
        """Its head has the data's classes, in their order. Unlabelled data takes the teacher's classes."""
        try:
            loaded, task = vit_jax.load(self.config.teacher).weights, self.task
            loaded.require("images", "features", *["head"] * self.classifies(self.spec))
        except UserError as error:
            raise UserError(f"objective.teacher could not be opened: {error}") from error
        if not self.classifies(self.spec):
            return weights.without_head(loaded)
        cure = "Fit it a head with `vit-jax fit`, or set objective.target=features."
        if not weights.has_head(loaded) or loaded.predicts != "classes":
            raise UserError(f"The teacher {self.config.teacher} is not a classifier. {cure}")
        if (own := "sigmoid" if loaded.sigmoid else "softmax") != self.config.loss:
            raise UserError(f"The teacher's scores come from a {own}; set objective.loss={own}.")
        if not task.num_classes:
            return loaded
        return weights.for_classes(loaded, task.class_names, task.num_classes, cure)

    @property
    def model(self) -> Classifier:
        return Classifier(self.task.model, self.teacher.num_classes, self.task.execution)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.task.class_names if self.task.num_classes else self.teacher.labels

    @property
    def seen(self) -> Preprocessing:
        """The student's input in training."""
        return self.task.augmentation.preprocessing_from(self.task.preprocessing)

    @property
    def views(self) -> tuple[Augmentation, ...]:
        """One view, with enough pixels for both models, so that they see the same crop and the same mixup."""
        view, own = self.task.augmentation, self.seen.size
        scale = max(1, *map(operator.truediv, self.teacher.preprocessing.size, own))
        size = tuple(round(scale * side) for side in own)
        return (view.replace(size=size, padding=round(scale * view.padding)),)

    @property
    def passes(self) -> list[Pass]:
        spec, theirs = self.teacher.spec, self.teacher.preprocessing
        return [
            Pass(self.task.model, self.seen.size, "backbone"),
            Pass(spec.for_new_run(), theirs.size, None, theirs, train=False),
        ]

    def assumed_frequencies(self, shares: Any) -> None:
        """They are the teacher's."""

    def describe(self) -> dict[str, str]:
        (height, width), origin = self.teacher.preprocessing.size, self.config.teacher
        return super().describe() | {"teacher": f"{origin} at {height}x{width}; {self.config.target} targets"}

    def load_frozen(self) -> Tree:
        return self.teacher.variables

    def _teach(self, variables: Tree, images: jax.Array) -> Any:
        teacher = Classifier(self.teacher.spec, self.teacher.num_classes, self.task.execution)
        images = on_device.convert(images, self.task.preprocessing, self.teacher.preprocessing)
        return teacher.apply(variables, images)

    def init(self, key: jax.Array) -> Tree:
        features, variables = self.model.init_with_output(key, self.blank_images())
        if not self.teacher.num_classes:
            width = jax.eval_shape(self._teach, self.load_frozen(), self.blank_images()).shape[-1]
            projector = nn.Dense(width).init(jax.random.fold_in(key, 1), features)["params"]
            return {**variables, "params": {**variables["params"], "projector": projector}}
        return dict(variables)

    def loss(self, params: Tree, state: Tree, examples: Tree, step: jax.Array) -> tuple[jax.Array, Outcome]:
        config, task = self.config, self.task
        images, labels = self.images_and_targets(examples)
        taught = self._teach(state["frozen"], images)
        images = on_device.convert(images, task.preprocessing, self.seen)
        (pooled, features), state = self.classify(params, state, images, examples["keys"], method="features")
        if config.target == "features":
            projected = features @ params["projector"]["kernel"] + params["projector"]["bias"]
            loss = 1 - (unit(projected) * unit(taught)).sum(-1).mean()
            return loss, Outcome(state, {}, pooled)

        head = params["head"]
        for_labels = for_teacher = logits = features @ head["kernel"] + head["bias"]
        if task.model.pool == "token_and_distillation" and config.label_weight and not task.model.pre_logits:
            # The head is the mean of DeiT's two: the class token's and the distillation token's.
            halves = zip(jnp.split(features, 2, axis=1), jnp.split(head["kernel"], 2), strict=True)
            for_labels, for_teacher = (2 * token @ kernel + head["bias"] for token, kernel in halves)
        loss = self._against_teacher(for_teacher, taught).mean()
        if config.label_weight:
            loss += config.label_weight * (self.example_losses(for_labels, labels).mean() - loss)
        return loss, Outcome(state, {"agreement": (logits.argmax(-1) == taught.argmax(-1)).mean()}, pooled)

    def _against_teacher(self, logits: jax.Array, taught: jax.Array) -> jax.Array:
        kind, temperature = self.config.loss, self.config.temperature
        if self.config.target == "hard":
            chosen = taught > 0 if kind == "sigmoid" else jax.nn.one_hot(taught.argmax(-1), taught.shape[-1])
            return cross_entropy(logits, chosen.astype(jnp.float32), kind)
        if kind == "sigmoid":  # Each class is a softmax of two.
            logits, taught = (jnp.stack([x, jnp.zeros_like(x)], axis=-1) for x in (logits, taught))
        log_q, log_p = (jax.nn.log_softmax(x / temperature) for x in (logits, taught))
        divergence = optax.losses.kl_divergence_with_log_targets(log_q, log_p)
        return temperature**2 * divergence.reshape(len(logits), -1).sum(-1)
