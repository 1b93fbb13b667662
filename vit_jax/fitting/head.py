"""From a source and a frozen backbone to a head, with its scores."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from vit_jax import data, limits, meter
from vit_jax.data.splits import count_labels
from vit_jax.errors import UserError
from vit_jax.evaluation import scorecards
from vit_jax.features import Extractor
from vit_jax.fitting import logistic
from vit_jax.fitting.logistic import BalancedLoss, Linear, Scaling
from vit_jax.fitting.table import FeatureTable, extract

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Fitted:
    head: Linear
    details: dict[str, Any]  # As evaluation.json has them.
    record: dict[str, Any]  # How the head was chosen, and its "scores" as a run's log row has them.


def check(source: data.Source, sigmoid: bool) -> None:
    """Refuses data that no head can be fitted to, before any image is read."""
    cure = "Train one with `vit-jax train --config=finetune`."
    limits.FITTED_CLASSES.check(source.name, source.num_classes, cure)
    if source.multi_label and not sigmoid:
        raise UserError(
            f"{source.name} has images with several labels, so a fitted head needs objective.loss=sigmoid."
        )
    counts = count_labels(source.splits["train"].labels(), source.num_classes)
    if np.count_nonzero(counts) < (1 if source.multi_label else 2):
        raise UserError(
            f"The training images of {source.name} have {np.count_nonzero(counts)} class(es), so there is"
            " nothing to tell apart. See what `vit-jax data check` says of it."
        )
    if absent := [name for name, count in zip(source.class_names, counts, strict=True) if not count]:
        log.warning(f"{len(absent):,} class(es), such as {absent[0]!r}, have no training image.")


def fit_table(
    table: FeatureTable, num_classes: int, sigmoid: bool, seed: int, kin: np.ndarray | None = None
) -> tuple[Linear, dict[str, Any]]:
    """A head on the table's own features, and a record of how it was chosen. `kin` is `Split.kin`."""
    scaling = Scaling.of(table)
    choice, start = logistic.choose(table, scaling, num_classes, sigmoid, seed, kin)
    metric = "balanced_accuracy" if table.labels.ndim == 1 else "map"
    loss = BalancedLoss(table.labels, num_classes, sigmoid)
    with meter.counting(logistic.MOST_ITERATIONS, "iterations, at most") as advance:
        head = scaling.absorb(logistic.solve(table, loss, scaling, choice.l2, start, tick=lambda: advance(1)))
    choice = logistic.for_whole_table(choice, table, head, sigmoid, seed)
    head = Linear(*((choice.scale * part).astype(np.float32) for part in head))
    return head, {**dataclasses.asdict(choice), "metric": metric}


def fit(extractor: Extractor, source: data.Source, sigmoid: bool, seed: int) -> Fitted:
    """Fits to the training split, and scores every split. Only the host that calls this takes part."""
    with contextlib.ExitStack() as stack:
        tables = {
            role: stack.enter_context(contextlib.closing(extract(extractor, split, f"{role} images")))
            for role, split in source.splits.items()
        }
        total = sum(map(len, tables.values()))
        if extractor.computed < total:
            log.info(f"The features of {total - extractor.computed:,} of the {total:,} images were cached.")
        kin = source.splits["train"].kin()
        head, record = fit_table(tables["train"], source.num_classes, sigmoid, seed, kin)
        train, loss = tables.pop("train"), "sigmoid" if sigmoid else "softmax"
        held_out = {role: _logits(head, table) for role, table in tables.items()}
        metrics, details = scorecards.score_logits(source, held_out, loss)
        balanced = BalancedLoss(train.labels, source.num_classes, sigmoid)
        blocks = logistic.in_blocks(train, source.num_classes)
        metrics["train/loss"] = sum(balanced(head(x), labels)[0] for x, labels in blocks) / len(train)
    return Fitted(head, details, record | {"computed": extractor.computed, "scores": metrics})


def _logits(head: Linear, table: FeatureTable) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    start = 0
    for features, labels in logistic.in_blocks(table, len(head.bias)):
        yield head(features), labels, np.arange(start, start := start + len(labels))


def describe(record: dict[str, Any]) -> str:
    """One sentence about a `Fitted.record`."""
    if record["score"] is None:
        return f"No class has two unrelated training images, so the penalty is l2={record['l2']:g}, untested."
    metric = "mAP" if record["metric"] == "map" else "balanced accuracy"
    return (
        f"Cross-validation on {record['images']:,} training images chose the penalty l2={record['l2']:g},"
        f" with {record['score']:.2%} {metric}."
    )
