"""The ViT paper's few-shot probe: ridge regression from frozen features onto targets of -1 and +1."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from vit_jax import data, limits
from vit_jax.errors import UserError, check_range
from vit_jax.features import Streaming, whole
from vit_jax.forward import no_tick

SHOTS = (1, 5, 10, 25)
SEEDS = 3
L2 = 1024.0
_BIAS_INPUT = 100.0  # Large, so that the penalty hardly touches the bias.
_POOL = 65_000
_CHUNK = 4096


class Ridge(NamedTuple):
    mean: np.ndarray
    scale: np.ndarray
    weights: np.ndarray  # [features + 1, classes]

    def inputs(self, features: np.ndarray) -> np.ndarray:
        standard = (features - self.mean) / self.scale
        return np.pad(standard, ((0, 0), (0, 1)), constant_values=_BIAS_INPUT)

    def predict(self, features: np.ndarray) -> np.ndarray:
        chunks = np.split(features, range(_CHUNK, len(features), _CHUNK))
        return np.concatenate([(self.inputs(chunk) @ self.weights).argmax(1) for chunk in chunks])


def fit(features: np.ndarray, labels: np.ndarray, num_classes: int, l2: float = L2) -> Ridge:
    """Solves in float64, through whichever Gram matrix is smaller."""
    features = np.asarray(features, np.float64)
    ridge = Ridge(features.mean(0), features.std(0) + 1e-5, np.empty(0))
    inputs = ridge.inputs(features)

    def solve(gram: np.ndarray, right: np.ndarray) -> np.ndarray:
        # A diverged model's features should score badly, and not stop its run here.
        factors = scipy.linalg.lu_factor(gram + l2 * np.eye(len(gram)), check_finite=False)
        return scipy.linalg.lu_solve(factors, right, check_finite=False)

    if len(inputs) < inputs.shape[1]:
        targets = np.where(labels[:, None] == np.arange(num_classes), 1.0, -1.0)
        return ridge._replace(weights=inputs.T @ solve(inputs @ inputs.T, targets))
    class_sums = np.zeros((num_classes, inputs.shape[1]))  # Gives X'Y without an [examples, classes] Y.
    np.add.at(class_sums, labels, inputs)
    return ridge._replace(weights=solve(inputs.T @ inputs, (2 * class_sums - inputs.sum(0)).T))


class Probe:
    """The training examples that each seed draws. A seed's smaller sets lie inside its larger ones.

    With `shots` None, it takes those of the usual numbers that every class has examples for.
    """

    def __init__(
        self, source: data.Source, shots: Sequence[int] | None = None, seeds: int = SEEDS, l2: float = L2
    ) -> None:
        check_range("The number of shots", min(shots or SHOTS), 1)
        check_range("The number of seeds", seeds, 1)
        limits.REPEATS.check("The number of seeds", seeds)
        check_range("l2", l2, 1e-9)
        self._num_classes, self._l2 = source.num_classes, l2
        pool, labels = _pool(source.splits["train"], source.num_classes, max(shots or SHOTS))
        by_class = np.argsort(labels, kind="stable")[(labels < 0).sum() :]
        members = np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1)
        rarest = min(members, key=len)
        self.shots = sorted(set(shots or (count for count in SHOTS if count <= len(rarest))))
        if self.shots[-1] > len(rarest):
            raise UserError(
                f"{self.shots[-1]} shots need as many training images of every class, but "
                f"{source.class_names[labels[rarest[0]]]!r} of {source.name} has {len(rarest)}. "
                "Ask for fewer shots."
            )
        generators = map(np.random.RandomState, range(seeds))  # Whose stream no NumPy release changes.
        draws = [[rng.permutation(indices)[: self.shots[-1]] for indices in members] for rng in generators]
        needed = np.unique(draws)
        self.support = pool.select(needed)
        self.draws = np.searchsorted(needed, draws)  # [seeds, classes, shots] of `support`'s indices.

    def answer(
        self, features_of: Streaming, held_out: Mapping[str, data.Split], tick: Callable[[], None] = no_tick
    ) -> dict[str, tuple[dict[int, list[np.ndarray]], np.ndarray]]:
        """For each held-out split, the predictions by shots and seed, and the labels."""
        support = whole(features_of, self.support)
        queries = {role: whole(features_of, split) for role, split in held_out.items()}
        found: dict[str, Any] = {role: ({}, rows["label"]) for role, rows in queries.items()}
        for shots, draw in itertools.product(self.shots, self.draws):
            tick()
            chosen = draw[:, :shots].ravel()
            ridge = fit(support["features"][chosen], support["label"][chosen], self._num_classes, self._l2)
            for role, (by_shots, _) in found.items():
                by_shots.setdefault(shots, []).append(ridge.predict(queries[role]["features"]))
        return found


def _pool(train: data.Split, num_classes: int, shots: int) -> tuple[data.Split, np.ndarray]:
    """What to draw from. Reading TFDS's labels reads its images too, so its start serves if it can."""
    if train.store.shuffled and train.count > _POOL >= num_classes * shots:
        start = train.select(range(_POOL))
        labels = start.labels()
        if np.bincount(labels[labels >= 0], minlength=num_classes).min() >= shots:
            return start, labels
    return train, train.labels()
