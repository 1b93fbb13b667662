"""MoCo v3's kNN monitor, and collapse measures, from the queue of recent training features.

The queue is filled by the train step, so a check costs one pass over a few held-out images. It stays on the
devices: a tenth of ImageNet's features would take seconds to move to a host.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from vit_jax import data
from vit_jax.data.specs import Preprocessing
from vit_jax.evaluation.forward import Forward, collect
from vit_jax.models import Backbone
from vit_jax.objectives.siamese import unit
from vit_jax.training import sharding
from vit_jax.training.state import TrainState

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
