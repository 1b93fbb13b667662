"""k-nearest neighbours by cosine similarity. A vote weighs exp(cosine / temperature)."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from vit_jax import data
from vit_jax.data import parallel
from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError
from vit_jax.features import Streaming, whole
from vit_jax.forward import Forward, Rows, collect
from vit_jax.models import Backbone
from vit_jax.objectives.siamese import unit
from vit_jax.training import sharding
from vit_jax.training.state import TrainState

NEIGHBOURS = 200
TEMPERATURE = 0.07
_BANK_CHUNK = 8192
_QUERY_CHUNK = 256


def classify(
    bank: Iterable[Rows],
    queries: np.ndarray,
    num_classes: int,
    neighbours: int = NEIGHBOURS,
    temperature: float = TEMPERATURE,
) -> np.ndarray:
    """Each query's class, or -1 if nothing votes. The bank comes in batches, and is never held whole."""
    chunks = np.split(_unit(queries), range(_QUERY_CHUNK, len(queries), _QUERY_CHUNK))
    # For each chunk of queries, its neighbours' similarities and labels.
    nearest = [(np.empty((len(x), 0), np.float32), np.empty((len(x), 0), np.int32)) for x in chunks]

    def merge(features: np.ndarray, labels: np.ndarray, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        new = chunks[chunk] @ features.T
        similarities = np.hstack([nearest[chunk][0], new])
        labels = np.hstack([nearest[chunk][1], np.broadcast_to(labels, new.shape)])
        if similarities.shape[1] <= neighbours:
            return similarities, labels
        kept = np.argpartition(similarities, -neighbours)[:, -neighbours:]
        return np.take_along_axis(similarities, kept, 1), np.take_along_axis(labels, kept, 1)

    def elect(similarities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        weights = np.exp((similarities - similarities.max(1, keepdims=True, initial=-1)) / temperature)
        votes = np.zeros((len(labels), num_classes))
        np.add.at(votes, (np.arange(len(labels))[:, None], labels), weights)
        return np.where(votes.any(1), votes.argmax(1), -1)

    for voters in _voters(bank):
        nearest = list(parallel.map_ahead(functools.partial(merge, *voters), range(len(chunks)), chunk=1))
    return np.concatenate([elect(*found) for found in nearest])


def _voters(bank: Iterable[Rows]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The unit features and the labels of the labelled rows, from several batches at a time."""
    batches = (rows for rows in bank if len(rows["label"]))
    for first in batches:
        group = [first, *itertools.islice(batches, (_BANK_CHUNK - 1) // len(first["label"]))]
        features, labels = (np.concatenate([rows[key] for rows in group]) for key in ("features", "label"))
        yield _unit(features[labels >= 0]), labels[labels >= 0].astype(np.int32)


def _unit(features: np.ndarray) -> np.ndarray:
    features = np.asarray(features, np.float32)
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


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


def answer(
    features_of: Streaming,
    bank: data.Split,
    held_out: Mapping[str, data.Split],
    num_classes: int,
    neighbours: int,
    temperature: float,
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each split's predictions and labels, from one pass over the bank."""
    queries = [whole(features_of, split) for split in held_out.values()]
    with features_of(bank) as batches:
        features = np.concatenate([rows["features"] for rows in queries])
        predicted = classify(batches, features, num_classes, neighbours, temperature)
    parts = np.split(predicted, np.cumsum([len(rows["label"]) for rows in queries]))
    return {role: (part, rows["label"]) for role, part, rows in zip(held_out, parts, queries, strict=False)}


# MoCo v3's kNN monitor, and collapse measures, from the queue of recent training features.
#
# The queue is filled by the train step, so a check costs one pass over a few held-out images. It stays on the
# devices: a tenth of ImageNet's features would take seconds to move to a host.


_QUERY_BATCH = 256  # Bounds the [queries, queue] similarities.


class Monitor:
    def __init__(
        self,
        backbone: Backbone,
        source: data.Source,
        preprocessing: Preprocessing,
        mesh: Mesh,
        *,
        queries: int,
        neighbours: int,
        temperature: float,
    ) -> None:
        def predict(held: Any, pixels: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
            features: Any = backbone.apply(held["variables"], pixels)
            return {"vote": vote(features.pooled, held["queue"], source.num_classes, neighbours, temperature)}

        self._forward = Forward(predict, preprocessing, mesh, min(queries, _QUERY_BATCH))
        self._moments = jax.jit(moments, out_shardings=sharding.replicated(mesh))
        self._queries = None
        held_out = source.splits.get("validation") or source.splits.get("test")
        if held_out and source.labelled and not source.multi_label:
            spaced = np.linspace(0, held_out.count - 1, min(queries, held_out.count))
            self._queries = held_out.select(spaced.round().astype(int))
        self._batches: list[Any] = []

    def __call__(self, state: TrainState, tick: Callable[[], None]) -> dict[str, Any]:
        results: dict[str, Any] = collapse_measures(*jax.device_get(self._moments(state.queue["features"])))
        if self._queries:
            self._batches = self._batches or list(self._forward.batches(self._queries))
            variables = {name: tree["backbone"] for name, tree in state.variables.items() if tree}
            rows = collect(
                self._forward.stream({"variables": variables, "queue": state.queue}, self._batches, tick)
            )
            results |= {"knn": np.mean(rows["vote"] == rows["label"]), "count": len(rows["label"])}
        return {f"monitor/{name}": value for name, value in results.items()}


def vote(features: jax.Array, queue: Any, num_classes: int, neighbours: int, temperature: float) -> jax.Array:
    """Each neighbour votes for its class with exp(cosine / temperature). Empty slots have label -1."""
    labels = queue["labels"].reshape(-1)
    cosines = unit(features) @ unit(queue["features"].reshape(len(labels), -1)).T
    nearest, rows = jax.lax.top_k(jnp.where(labels >= 0, cosines, -jnp.inf), min(neighbours, len(labels)))
    # Given a slice such as nearest[:, :1], XLA would sort whole rows on a CPU.
    weights = jnp.exp((nearest - nearest.max(-1, keepdims=True)) / temperature)
    return (jax.nn.one_hot(labels[rows], num_classes) * weights[..., None]).sum(axis=1).argmax(-1)


def moments(features: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean and covariance of the filled slots' directions."""
    filled = (features != 0).any(-1, keepdims=True)
    directions, count = unit(features), jnp.maximum(filled.sum(), 1)
    mean = directions.sum((0, 1)) / count
    centred = jnp.where(filled, directions - mean, 0)
    return mean, jnp.einsum("sbi,sbj->ij", centred, centred, precision="highest") / count


def collapse_measures(mean: np.ndarray, covariance: np.ndarray) -> dict[str, float]:
    """Spread runs from 0 to 1. The rank is exp(entropy) of the singular values, from 1 to the width."""
    second_moment = covariance.astype(np.float64) + np.outer(mean.astype(np.float64), mean)
    singular = np.sqrt(np.maximum(np.linalg.eigvalsh(second_moment), 1e-30))
    shares = singular / singular.sum()
    return {
        "feature_spread": float(np.sqrt(np.trace(covariance))),
        "effective_rank": float(np.exp(-(shares * np.log(shares)).sum())),
    }
