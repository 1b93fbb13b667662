"""All the scores of a classifier on a split, as scikit-learn defines them, gathered a batch at a time."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from vit_jax import data
from vit_jax.data.sources import audit
from vit_jax.evaluation import classification
from vit_jax.evaluation.average_precision import AveragePrecision
from vit_jax.evaluation.evaluator import Better, named
from vit_jax.evaluation.forward import Rows, collect
from vit_jax.runtime import hosts


def metric_directions(multi_label: bool) -> Better:
    """The numbers of `Scorecard.metrics`, and whether each is better high or low."""
    even = "map" if multi_label else "balanced_accuracy"
    return {
        "accuracy": "high",
        "top5": "high",
        "loss": "low",
        "count": "high",
        even: "high",
        "macro_f1": "high",
    }


@dataclasses.dataclass(frozen=True)
class Scorecard:
    rows: Rows  # What `classification.judge` gave, in the split's order.
    names: Sequence[str]
    true: np.ndarray  # For each class: the images that have it,
    predicted: np.ndarray  # those that the model gave it,
    right: np.ndarray  # and those that are both.
    average_precision: np.ndarray | None = None  # For multi-label data.

    def metrics(self, of_data: np.ndarray | None = None) -> dict[str, Any]:
        """`of_data` lists the classes that the data has, if the model has others too."""
        by_class = self._by_class()
        if self.average_precision is None:
            means = {
                "balanced_accuracy": by_class["recall"][self.true > 0],
                "macro_f1": by_class["f1"][self.true + self.predicted > 0],
            }
        else:
            labels = slice(None) if of_data is None else np.unique(of_data)
            means = {"map": self.average_precision[labels], "macro_f1": by_class["f1"][labels]}
        return classification.score(self.rows) | {
            name: float(values.mean()) if len(values) else 0.0 for name, values in means.items()
        }

    def breakdown(self) -> dict[str, Any]:
        """`classification.breakdown`, with more about each class."""
        details = classification.breakdown(self.rows, self.names)
        for name, values in {"predicted": self.predicted, **self._by_class()}.items():
            for entry, value in zip(details["per_class"], values.tolist(), strict=True):
                entry[name] = value
        return details

    def _by_class(self) -> dict[str, np.ndarray]:
        scores = {
            "precision": self.right / np.maximum(self.predicted, 1),
            "recall": self.right / np.maximum(self.true, 1),
            "f1": 2 * self.right / np.maximum(self.true + self.predicted, 1),
        }
        return (
            scores
            if self.average_precision is None
            else scores | {"average_precision": self.average_precision}
        )


class Tally:
    """Takes what `classification.judge` gives for each batch, and keeps a few numbers for each image."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._parts: list[Rows] = []
        self._counts = np.zeros((3, len(names)), np.int64)  # True, predicted and right.
        self._ranking: AveragePrecision | None = None

    def add(self, part: Rows) -> None:
        self._parts.append({name: array for name, array in part.items() if name != "label_scores"})
        if "label_scores" in part:
            self._add_several(part["label_scores"], part["truth"])
            return
        labelled = part["truth"][:, 0] >= 0
        true, predicted = part["truth"][labelled, 0], part["top"][labelled, 0]
        for counts, classes in zip(self._counts, (true, predicted, true[true == predicted]), strict=True):
            np.add.at(counts, classes, 1)

    def _add_several(self, scores: np.ndarray, truth: np.ndarray) -> None:
        is_true, is_predicted = np.zeros(scores.shape, bool), scores > 0
        image, slot = np.nonzero(truth >= 0)
        is_true[image, truth[image, slot]] = True
        self._counts += [each.sum(0) for each in (is_true, is_predicted, is_true & is_predicted)]
        self._ranking = self._ranking or AveragePrecision(len(self._names))
        self._ranking.add(scores, is_true)

    def rows(self) -> Rows:
        return collect(iter(self._parts))

    def scorecard(self) -> Scorecard:
        true, predicted, right = self._counts
        ranked = self._ranking.result() if self._ranking else None
        return Scorecard(self.rows(), self._names, true, predicted, right, ranked)

    def close(self) -> None:
        if self._ranking:
            self._ranking.close()


def scorecard(parts: Iterable[Rows], names: Sequence[str]) -> Scorecard:
    with contextlib.closing(Tally(names)) as tally:
        for part in parts:
            tally.add(part)
        return tally.scorecard()


def of_predictions(draws: Sequence[np.ndarray], labels: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """The scores of a method that gives classes and no probabilities, as means over its `draws`."""
    rows = {"truth": labels[:, None], "loss": np.zeros(len(labels)), "index": np.arange(len(labels))}
    cards = [scorecard([rows | {"top": predicted[:, None]}], names) for predicted in draws]
    metrics, breakdowns = [card.metrics() for card in cards], [card.breakdown() for card in cards]

    def means(each: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> dict[str, Any]:
        return {
            key: None if each[0][key] is None else float(np.mean([one[key] for one in each])) for key in keys
        }

    result = means(metrics, ("accuracy", "balanced_accuracy", "macro_f1")) | {"count": len(labels)}
    if len(draws) == 1:
        return result | breakdowns[0]
    by_class = zip(*(breakdown["per_class"] for breakdown in breakdowns), strict=True)
    varying = ("accuracy", "predicted", "precision", "recall", "f1")
    return result | {"per_class": [entries[0] | means(entries, varying) for entries in by_class]}


def run_metrics(cards: Mapping[str, Scorecard]) -> dict[str, Any]:
    """The "validation/" and "eval/" numbers of a run's row, from each held-out split's scorecard."""
    return named({role: card.metrics() for role, card in cards.items()})


def run_details(cards: Mapping[str, Scorecard], source: data.Source) -> dict[str, Any]:
    """What evaluation.json says about the test split, or else about the validation split."""
    if not cards:
        return {}
    role = "test" if "test" in cards else "validation"
    card, split = cards[role], source.splits[role]
    details = card.breakdown()
    details["mistakes"] = classification.mistakes(card.rows, card.names, split, hosts.is_lead())
    if (trained := audit.class_counts(source, "train")) is not None:
        details["train_counts"] = trained.tolist()
    return {f"eval/{key}": value for key, value in details.items()}


def score_logits(
    source: data.Source,
    batches: Mapping[str, Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]],
    loss: str = "softmax",
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The numbers and evaluation.json that training would give, from logits that are at hand.

    For "validation" and "test", `batches` gives (logits, labels, positions in the split), in any order.
    """
    judge = jax.jit(functools.partial(classification.judge, loss=loss, multi_label=source.multi_label))
    cards = {
        role: scorecard(
            (jax.device_get(judge(logits, labels)) | {"index": index} for logits, labels, index in each),
            source.class_names,
        )
        for role, each in batches.items()
    }
    return run_metrics(cards), run_details(cards, source)
