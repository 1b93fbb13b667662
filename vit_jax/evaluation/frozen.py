"""Fixed weights on every device, and the protocols that need no training."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax import data, inference, precision, weights
from vit_jax.data import fields
from vit_jax.data.preprocessing import check_whole
from vit_jax.data.sources import audit
from vit_jax.errors import UserError, check_range
from vit_jax.evaluation import fewshot, knn, regression, scorecards, segmentation
from vit_jax.features import LOGITS, Extractor, padded
from vit_jax.forward import Rows
from vit_jax.models import Execution
from vit_jax.runtime import hosts
from vit_jax.training import sharding
from vit_jax.weights import seen
from vit_jax.weights.classes import match_classes

log = logging.getLogger(__name__)
_IMAGES_A_DEVICE = 32
_OTHER_CLASSES = "Or score the model's features on new classes with --protocol=fewshot, knn or linear."


class Frozen:
    """`changes` replace fields of the weights' preprocessing. A new size interpolates the positions."""

    def __init__(
        self, loaded: weights.Weights, batch_size: int | None = None, dtype: str = "float32", **changes: Any
    ) -> None:
        loaded = loaded.settled(changes)
        loaded.require("images", "features")
        dtype = precision.choose_dtype(dtype)
        self.mesh = sharding.create_mesh()
        self._batch_size = _IMAGES_A_DEVICE * self.mesh.size if batch_size is None else batch_size
        check_range("batch_size", self._batch_size, 1)
        self.model = loaded.module(Execution(dtype=dtype, mesh=self.mesh))
        self.weights, self.preprocessing = loaded, dataclasses.replace(loaded.preprocessing, **changes)
        if changes:
            for caution in self.preprocessing.cautions(loaded.spec.unseen_edge(self.preprocessing.size)):
                log.warning(caution)

    @functools.cached_property
    def _extractor(self) -> Extractor:
        variables = inference.resized(self.weights, self.preprocessing.size).variables
        placed = jax.tree.map(lambda array: sharding.place(array, sharding.replicated(self.mesh)), variables)
        return Extractor(self.model, placed, self.preprocessing, self.mesh, self._batch_size)

    def features(self, split: data.Split, layer: str | None) -> AbstractContextManager[Iterator[Rows]]:
        """Batches of "features", "label" and "index"."""
        return contextlib.closing(self._extractor.of_split(split.reduced_for(self.preprocessing.size), layer))

    def judged(self, split: data.Split, judge: Callable[[Any, Any], dict[str, Any]]) -> Iterator[Rows]:
        """Batches of `judge(logits, labels)`, with their "label" and "index"."""
        compiled, size = jax.jit(judge), 0
        with self.features(split, LOGITS) as batches:
            for rows in batches:
                size = max(size, len(rows["label"]))
                yield padded(compiled, size, rows.pop("features"), rows["label"]) | rows

    def unseen(self, split: data.Split, where: str, cure: str = "") -> tuple[data.Split, dict[str, Any]]:
        """The images that did not train the weights, and a result's "left_out", if the weights know."""
        if not self.weights.seen:
            return split, {"left_out": None}
        found = self.weights.seen.among(split)
        hosts.check_same({"training images among those to score": len(found)})
        if len(found) == split.count:
            raise UserError(
                f"All {split.count:,} images to score in {where} have trained {self.weights.origin}, so none"
                f" can test it. Give new images with --data.{cure}"
            )
        return seen.without(split, found), {"left_out": len(found)}

    def classify(self, source: data.Source, role: str) -> dict[str, Any]:
        """Scores the head on one split. Predictions range over all of the model's classes."""
        weights.require_head(self.weights)
        split = source.splits[role]
        model_class_of = np.array(
            match_classes(source.class_names, self.weights, source.name, _OTHER_CLASSES)
        )
        loss = "sigmoid" if self.weights.sigmoid else "softmax"
        names = self.weights.labels or [str(index) for index in range(self.weights.num_classes)]

        def judge(logits: jax.Array, labels: jax.Array) -> dict[str, Any]:
            truth = jnp.where(labels < 0, -1, jnp.asarray(model_class_of)[labels])
            return scorecards.judge(logits, truth, loss, source.multi_label)

        card = scorecards.scorecard(self.judged(split, judge), names)
        if not card.true.any():
            raise UserError(f"The {role} split of {source.name} has no labels. Choose another with --split.")
        result = card.metrics() | card.breakdown()
        result["mistakes"] = scorecards.mistakes(card.rows, names, split, thumbnails=False)
        return result | _train_counts(source, role, model_class_of, len(names))

    def measure(self, source: data.Source, role: str, keys: Sequence[str]) -> dict[str, Any]:
        """`classify` for a head of masks, or of the numbers in the fields `keys`."""
        weights.require_head(self.weights)
        split, own = source.splits[role], self.weights.labels or ()
        with self.features(split, LOGITS) as batches:
            if self.weights.segmentation and split.store.masks:
                check_whole(self.preprocessing)
                parts = ({"outputs": rows.pop("features"), **rows} for rows in batches)
                return segmentation.score(parts, split, split.store.masks.renumbered(own, source.name))
            names = fields.target_names(source.fields, keys)
            if {*names} <= {*own}:
                columns = [own.index(name) for name in names]
            elif len(names) == self.weights.num_classes and {*names}.isdisjoint(own):
                columns = list(range(len(names)))
            else:
                raise UserError(
                    f"{self.weights.origin} predicts {', '.join(own) or self.weights.num_classes},"
                    f" but data.target_key gives {', '.join(names)}. Name a field for each, in that order."
                )
            parts = ({"outputs": rows.pop("features")[:, columns], **rows} for rows in batches)
            return regression.score(parts, split, keys)

    def fewshot(
        self,
        source: data.Source,
        role: str,
        shots: Sequence[int] | None = None,
        seeds: int = fewshot.SEEDS,
        l2: float = fewshot.L2,
        layer: str = "pre_logits",
    ) -> dict[str, Any]:
        """The headline accuracy is the mean over the seeds, at the most shots."""
        knn.require_single_labels(source, "The few-shot probe")
        probe, split = fewshot.Probe(source, shots, seeds, l2), source.splits[role]
        predictions, labels = probe.answer(functools.partial(self.features, layer=layer), {role: split})[role]
        scores = {
            count: [float((one == labels).mean()) for one in each] for count, each in predictions.items()
        }
        by_shots = [
            {"shots": count, "accuracy": float(np.mean(each)), "std": float(np.std(each)), "by_seed": each}
            for count, each in scores.items()
        ]
        result = _of_predictions(predictions[probe.shots[-1]], labels, source, role)
        return result | {"by_shots": by_shots, "layer": layer}

    def knn(
        self,
        source: data.Source,
        role: str,
        neighbours: int = knn.NEIGHBOURS,
        temperature: float = knn.TEMPERATURE,
        layer: str = "pooled",
    ) -> dict[str, Any]:
        knn.require_single_labels(source, "kNN")
        check_range("neighbours", neighbours, 1)
        check_range("temperature", temperature, 1e-6)
        bank, split = source.splits["train"], source.splits[role]
        features = functools.partial(self.features, layer=layer)
        answers = knn.answer(features, bank, {role: split}, source.num_classes, neighbours, temperature)
        predicted, labels = answers[role]
        result = _of_predictions([predicted], labels, source, role)
        return result | {"neighbours": min(neighbours, bank.count), "layer": layer}


def _of_predictions(
    draws: Sequence[np.ndarray], labels: np.ndarray, source: data.Source, role: str
) -> dict[str, Any]:
    result = scorecards.of_predictions(draws, labels, source.class_names)
    return result | _train_counts(source, role, np.arange(source.num_classes), source.num_classes)


def _train_counts(source: data.Source, role: str, model_class_of: np.ndarray, classes: int) -> dict[str, Any]:
    """The training images of each of the model's classes, if they are other than those scored."""
    if role == "train" or (counts := audit.class_counts(source, "train")) is None:
        return {}
    return {"train_counts": np.bincount(model_class_of, counts, classes).astype(int).tolist()}
