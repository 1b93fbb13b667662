"""From a source and a frozen backbone to a head, with its scores."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vit_jax import data, limits, measures, meter
from vit_jax.data.splits import count_labels
from vit_jax.errors import UserError
from vit_jax.evaluation import scorecards
from vit_jax.features import Extractor
from vit_jax.fitting import cross_validation, logistic
from vit_jax.fitting.cross_validation import Choice, Doubts
from vit_jax.fitting.logistic import BalancedLoss, Linear, Scaling
from vit_jax.fitting.table import FeatureTable, extract
from vit_jax.forward import Rows

log = logging.getLogger(__name__)
SUSPECTS = "train/suspects"  # In evaluation.json.
_SUSPECT_SHARE, _FEWEST_SUSPECTS = 0.1, 24


@dataclasses.dataclass(frozen=True)
class Fitted:
    head: Linear
    details: dict[str, Any]  # As evaluation.json has them.
    record: dict[str, Any]  # How the head was chosen, and its "scores" as a run's log row has them.
    choice: Choice
    doubts: Doubts | None = None

    @classmethod
    def of(
        cls,
        head: Linear,
        choice: Choice,
        metric: str,
        extractor: Extractor,
        results: Mapping[str, Mapping[str, Any]],
        loss: float,
    ) -> "Fitted":
        """From the `results` of each held-out split, and the training loss."""
        scores, details = scorecards.for_a_run(results)
        record = {"metric": metric, "computed": extractor.computed, "scores": scores | {"train/loss": loss}}
        return cls(head, details, dataclasses.asdict(choice) | record, choice)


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


def outputs(head: Linear, extractor: Extractor, split: data.Split, role: str) -> Iterator[Rows]:
    for rows in extractor.of_split(split, extractor.heads_input, f"{role} images"):
        yield {"outputs": head(rows.pop("features")), **rows}


def only(source: data.Source, *roles: str) -> data.Source:
    return dataclasses.replace(source, splits={k: x for k, x in source.splits.items() if k in roles})


def fit_table(
    table: FeatureTable,
    num_classes: int,
    sigmoid: bool,
    seed: int,
    kin: np.ndarray | None = None,
    *,
    chosen: Choice | None = None,
    calibration: FeatureTable | None = None,
) -> tuple[Linear, Choice, Doubts | None]:
    """A head on the table's own features, and how it was chosen. `kin` is `Split.kin`.

    Cross-validation chooses the penalty unless it is `chosen`, and the scale unless a `calibration` does.
    """
    scaling = Scaling.of(table)
    choice, start, doubts = (
        cross_validation.Outcome(chosen)
        if chosen
        else cross_validation.choose(table, scaling, num_classes, sigmoid, seed, kin)
    )
    loss = BalancedLoss(table.labels, num_classes, sigmoid)
    with meter.counting(logistic.MOST_ITERATIONS, "iterations, at most") as advance:
        head = scaling.absorb(logistic.solve(table, loss, scaling, choice.l2, start, tick=lambda: advance(1)))
    if calibration:
        choice = dataclasses.replace(
            choice, scale=cross_validation.scale_on(calibration, head, sigmoid, seed)
        )
    elif not chosen and len(table) > cross_validation.MOST_IMAGES:
        # The same penalty shrinks a head less the more images it has, so a scale from a thinned table is too
        # large. So is a scale from the head's own training images, and the smaller of the two is the better.
        own = cross_validation.scale_on(table, head, sigmoid, seed)
        choice = dataclasses.replace(choice, scale=min(choice.scale, own))
    return Linear(*((choice.scale * part).astype(np.float32) for part in head)), choice, doubts


def fit(
    extractor: Extractor,
    source: data.Source,
    sigmoid: bool,
    seed: int,
    *,
    chosen: Choice | None = None,
    is_tuned: bool = False,
) -> Fitted:
    """Fits to the training split, and scores every split. Only the host that calls this takes part.

    A backbone that `is_tuned` to the training images flatters every fold, so validation images set the scale.
    """
    with contextlib.ExitStack() as stack:
        before = extractor.computed
        tables = {
            role: stack.enter_context(contextlib.closing(FeatureTable(split.labels())))
            for role, split in source.splits.items()
        }
        for role, table in tables.items():
            collections.deque(extract(extractor, source.splits[role], f"{role} images", table), maxlen=0)
        total = sum(map(len, tables.values()))
        if cached := total - (extractor.computed - before):
            log.info(f"The features of {cached:,} of the {total:,} images were cached.")
        train, loss = tables.pop("train"), "sigmoid" if sigmoid else "softmax"
        head, choice, doubts = fit_table(
            train,
            source.num_classes,
            sigmoid,
            seed,
            source.splits["train"].kin(),
            chosen=chosen,
            calibration=tables.get("validation") if is_tuned else None,
        )
        held_out = {role: _logits(head, table) for role, table in tables.items()}
        metrics, details = scorecards.score_logits(source, held_out, loss)
        balanced = BalancedLoss(train.labels, source.num_classes, sigmoid)
        blocks = logistic.in_blocks(train, source.num_classes)
        metrics["train/loss"] = sum(balanced(head(x), labels)[0] for x, labels in blocks) / len(train)
    metric = measures.main("classes", source.multi_label)
    record = {"metric": metric, "computed": extractor.computed, "scores": metrics}
    return Fitted(head, details, dataclasses.asdict(choice) | record, choice, doubts)


def suspects(doubts: Doubts | None, source: data.Source) -> list[dict[str, Any]]:
    """The training images whose labels are most likely wrong, the worst first."""
    if not doubts:
        return []
    count = max(round(_SUSPECT_SHARE * len(doubts.row)), _FEWEST_SUSPECTS)
    worst, names = np.argsort(doubts.margin, kind="stable")[:count], source.class_names
    found = [
        {
            "label": names[label] if label >= 0 else f"not {names[rival]}",
            "predicted": names[rival] if rival >= 0 else f"not {names[label]}",
            "probability": float(probability),
        }
        for label, rival, probability in zip(*(each[worst] for each in doubts[2:]), strict=True)
    ]
    return scorecards.pictured(found, source.splits["train"].select(doubts.row[worst]))


def _logits(head: Linear, table: FeatureTable) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    start = 0
    for features, labels in logistic.in_blocks(table, len(head.bias)):
        yield head(features), labels, np.arange(start, start := start + len(labels))


def describe(record: dict[str, Any]) -> str:
    """One sentence about a `Fitted.record`."""
    measure = measures.of(record["metric"])
    if record["metric"] == "miou":
        return "The head is fitted to every patch of the training images."
    if record["score"] is None:
        return f"No class has two unrelated training images, so the penalty is l2={record['l2']:g}, untested."
    return (
        f"Cross-validation on {record['images']:,} training images chose the penalty l2={record['l2']:g},"
        f" where the {measure.title} was {measure.shown(record['score'])}."
    )
