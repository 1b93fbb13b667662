"""Class-balanced logistic regression by L-BFGS, which reads the features one chunk at a time.

The objective is scikit-learn's with `class_weight="balanced"` and `C = 1 / l2`. That library's solvers need
all the features in memory.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import threadpoolctl
from scipy import optimize, special

from vit_jax.data.splits import count_labels
from vit_jax.fitting.feature_table import Chunk

MOST_ITERATIONS = 500
_WORTH_THREADS = 2e8  # Multiplications in a pass. Below this, threads spend their time waiting for others.


class Linear(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Gives each feature mean 0 and deviation 1, so that one range of penalties suits any backbone."""

    mean: np.ndarray
    deviation: np.ndarray

    @classmethod
    def of(cls, chunks: Iterable[Chunk]) -> "Scaling":
        count = sum(len(labels) for _, labels in chunks)
        mean = np.sum([x.sum(axis=0, dtype=np.float64) for x, _ in chunks], axis=0) / count
        deviation = np.sqrt(np.sum([np.square(x - mean).sum(axis=0) for x, _ in chunks], axis=0) / count)
        # A feature that hardly varies holds only rounding errors, which must not be magnified.
        is_constant = deviation <= 1e-5 * max(np.abs(mean).mean(), deviation.mean())
        return cls(mean.astype(np.float32), np.where(is_constant, np.inf, deviation).astype(np.float32))

    def absorb(self, head: Linear) -> Linear:
        """The same function, of features that are not scaled."""
        kernel = head.kernel / self.deviation[:, None]
        return Linear(kernel, head.bias - self.mean @ kernel)


def many_hot(labels: np.ndarray, num_classes: int) -> np.ndarray:
    targets = np.zeros((len(labels), num_classes + 1), bool)  # The padding, -1, falls in the last column.
    targets[np.arange(len(labels))[:, None], labels.reshape(len(labels), -1)] = True
    return targets[:, :-1]


class BalancedLoss:
    """Under a softmax, every class weighs the same. Under sigmoids, so do each label's yes and no."""

    def __init__(self, labels: np.ndarray, num_classes: int, sigmoid: bool) -> None:
        self.count, self.num_classes, self._sigmoid = len(labels), num_classes, sigmoid
        counts = count_labels(labels, num_classes)
        groups = 2 if sigmoid else np.count_nonzero(counts)
        self._yes = (self.count / (groups * np.maximum(counts, 1))).astype(np.float32)
        self._no = (self.count / (2 * np.maximum(self.count - counts, 1))).astype(np.float32)

    def __call__(self, logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
        """The sum over these examples, and its gradient with respect to the logits."""
        targets = many_hot(labels, self.num_classes)
        if self._sigmoid:
            weights = np.where(targets, self._yes, self._no)
            losses = -special.log_expit(np.where(targets, logits, -logits))
            scores = special.expit(logits)
        else:
            weights = self._yes[labels.reshape(-1, 1)]
            logarithms = special.log_softmax(logits, axis=1)
            losses, scores = -logarithms[targets][:, None], np.exp(logarithms)
        return float((weights * losses).sum(dtype=np.float64)), weights * (scores - targets)


def solve(
    chunks: Iterable[Chunk],
    loss: BalancedLoss,
    scaling: Scaling,
    l2: float,
    start: Linear | None = None,
    tick: Callable[[], None] = lambda: None,
) -> Linear:
    """The head on scaled features that minimises the summed loss + l2 / 2 * |kernel|^2."""
    shape = len(scaling.mean) + 1, loss.num_classes
    # The penalty curves the kernel and not the bias. Measuring the kernel in these units evens that out.
    unit = 1 / np.sqrt(1 + l2 / loss.count)

    def unpack(flat: np.ndarray) -> Linear:
        rows = flat.reshape(shape)
        return Linear((unit * rows[:-1]).astype(np.float32), rows[-1].astype(np.float32))

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        head = unpack(flat)
        total, gradient = l2 / 2 * float(np.square(head.kernel).sum(dtype=np.float64)), np.zeros(shape)
        kernel = head.kernel / scaling.deviation[:, None]
        for features, labels in chunks:
            centred = features - scaling.mean
            value, slope = loss(centred @ kernel + head.bias, labels)
            total += value
            gradient[:-1] += centred.T @ slope
            gradient[-1] += slope.sum(axis=0, dtype=np.float64)
        gradient[:-1] = unit * (gradient[:-1] / scaling.deviation[:, None] + l2 * head.kernel)
        return total / loss.count, gradient.ravel() / loss.count

    first = np.zeros(shape) if start is None else np.vstack([start.kernel / unit, start.bias])
    is_small = loss.count * first.size < _WORTH_THREADS
    with threadpoolctl.threadpool_limits(1 if is_small else None, "blas"):
        found = optimize.minimize(
            objective,
            first.ravel().astype(np.float64),
            jac=True,
            method="L-BFGS-B",
            callback=lambda _: tick(),
            options={"maxiter": MOST_ITERATIONS, "gtol": 1e-5, "ftol": 1e-7},
        )
    return unpack(found.x)
