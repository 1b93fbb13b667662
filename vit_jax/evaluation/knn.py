"""Weighted k-nearest-neighbour classification by cosine similarity, in NumPy."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vit_jax import data
from vit_jax.data import threads
from vit_jax.errors import UserError, check_range
from vit_jax.evaluation.forward import Forward, no_tick

NEIGHBOURS = 200
TEMPERATURE = 0.07
_BANK_CHUNK = 8192
_QUERY_CHUNK = 256


class Neighbours:
    """Each query's nearest rows of a bank that is shown piece by piece, so the bank is never held."""

    def __init__(self, queries: np.ndarray, count: int = NEIGHBOURS) -> None:
        check_range("neighbours", count, 1)
        self._count = count
        self._queries = np.split(_unit(queries), range(_QUERY_CHUNK, len(queries), _QUERY_CHUNK))
        # For each chunk of queries, its neighbours' similarities and labels.
        self._nearest = [
            (np.empty((len(chunk), 0), np.float32), np.empty((len(chunk), 0), np.int32))
            for chunk in self._queries
        ]

    def add(self, bank: np.ndarray, labels: np.ndarray) -> None:
        """Rows with a negative label are left out."""
        for start in range(0, len(bank), _BANK_CHUNK):
            rows = start + np.flatnonzero(labels[start : start + _BANK_CHUNK] >= 0)
            self._merge(_unit(bank[rows]), labels[rows].astype(np.int32))

    def _merge(self, bank: np.ndarray, bank_labels: np.ndarray) -> None:
        def merge(chunk: int) -> tuple[np.ndarray, np.ndarray]:
            similarities, labels = self._nearest[chunk]
            new = self._queries[chunk] @ bank.T
            similarities = np.hstack([similarities, new])
            labels = np.hstack([labels, np.broadcast_to(bank_labels, new.shape)])
            if similarities.shape[1] <= self._count:
                return similarities, labels
            kept = np.argpartition(similarities, -self._count)[:, -self._count :]
            return np.take_along_axis(similarities, kept, 1), np.take_along_axis(labels, kept, 1)

        self._nearest = list(threads.map_ahead(merge, range(len(self._queries)), chunk=1))

    def predict(self, num_classes: int, temperature: float = TEMPERATURE) -> np.ndarray:
        """A neighbour's vote weighs exp(similarity / temperature). With no neighbour the answer is -1."""
        check_range("temperature", temperature, 1e-6)
        predictions = []
        for similarities, labels in self._nearest:
            best = similarities.max(1, keepdims=True, initial=-1)
            votes = np.zeros((len(labels), num_classes))
            np.add.at(
                votes, (np.arange(len(labels))[:, None], labels), np.exp((similarities - best) / temperature)
            )
            predictions.append(np.where(votes.any(1), votes.argmax(1), -1))
        return np.concatenate(predictions)


def _unit(features: np.ndarray) -> np.ndarray:
    features = np.asarray(features, np.float32)
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


def knn_predict(
    bank: np.ndarray,
    bank_labels: np.ndarray,
    queries: np.ndarray,
    num_classes: int,
    neighbours: int = NEIGHBOURS,
    temperature: float = TEMPERATURE,
) -> np.ndarray:
    """Each query's class. Features need not be normalised, and bank rows labelled -1 do not vote."""
    nearest = Neighbours(queries, neighbours)
    nearest.add(np.asarray(bank), np.asarray(bank_labels))
    return nearest.predict(num_classes, temperature)


def require_single_labels(source: data.Source, protocol: str, cure: str = "Use other data.") -> None:
    """What kNN and the few-shot probe need of their data."""
    if not source.labelled or source.multi_label:
        has = "several labels an image" if source.multi_label else "no labels"
        raise UserError(f"{protocol} needs one label an image, but {source.name} has {has}. {cure}")
    if "train" not in source.splits or len(source.splits) < 2:
        raise UserError(
            f"{protocol} needs a training split and a held-out one, but {source.name} has only "
            f"{', '.join(source.splits)}. Give it train and test folders, or more images a class. {cure}"
        )


def evaluate(
    forward: Forward,
    variables: Any,
    bank: data.Split,
    held_out: Mapping[str, data.Split],
    num_classes: int,
    neighbours: int = NEIGHBOURS,
    temperature: float = TEMPERATURE,
    tick: Callable[[], None] = no_tick,
) -> dict[str, float]:
    """Each held-out split's accuracy, from one pass over the bank. `forward` gives "features"."""
    answers = answer(forward, variables, bank, held_out, num_classes, neighbours, temperature, tick)
    return {role: float((predicted == labels).mean()) for role, (predicted, labels) in answers.items()}


def answer(
    forward: Forward,
    variables: Any,
    bank: data.Split,
    held_out: Mapping[str, data.Split],
    num_classes: int,
    neighbours: int,
    temperature: float,
    tick: Callable[[], None],
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each held-out split's predictions and labels."""
    queries = {role: forward(variables, split, tick) for role, split in held_out.items()}
    nearest = {role: Neighbours(rows["features"], neighbours) for role, rows in queries.items()}
    pending: list[dict[str, np.ndarray]] = []

    def flush() -> None:
        features, labels = (np.concatenate([rows[key] for rows in pending]) for key in ("features", "label"))
        for found in nearest.values():
            found.add(features, labels)
        pending.clear()

    with contextlib.closing(forward.batches(bank)) as batches:
        for rows in forward.stream(variables, batches, tick):
            if (len(pending) + 1) * len(rows["label"]) > _BANK_CHUNK and pending:
                flush()
            pending.append(rows)
    flush()
    return {
        role: (found.predict(num_classes, temperature), queries[role]["label"])
        for role, found in nearest.items()
    }
