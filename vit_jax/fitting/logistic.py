"""Class-balanced logistic regression by L-BFGS, which reads the features one chunk at a time.

The objective is scikit-learn's with `class_weight="balanced"` and `C = 1 / l2`. That library's solvers need
all the features in memory.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import threadpoolctl

from vit_jax.data.splits import count_labels
from vit_jax.fitting import lbfgs
from vit_jax.fitting.table import Chunk

MOST_ITERATIONS = 500
_TOLERANCE = 1e-3  # A head's distance from the best, as a share of its size.
_BLOCK_LOGITS = 2**21  # That are worked on at once.
_LEAST_EXPONENT = -50.0  # Processors are slow with numbers near the smallest float32.
_WORTH_THREADS = 2e8  # Multiplications in a pass. Below this, threads spend their time waiting for others.


class Linear(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        logits = features @ self.kernel
        logits += self.bias
        return logits


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Gives each feature mean 0 and deviation 1, so that one range of penalties suits any backbone.

    Then it turns them to their principal axes, which changes no penalty and makes the Hessian more diagonal.
    """

    mean: np.ndarray
    matrix: np.ndarray  # [features, axes]
    variances: np.ndarray  # Along the axes.

    @classmethod
    def of(cls, chunks: Iterable[Chunk]) -> "Scaling":
        sums = [(len(rows_of(x)), rows_of(x).sum(axis=0, dtype=np.float64)) for x, _ in chunks]
        count = sum(size for size, _ in sums)
        mean = np.sum([total for _, total in sums], axis=0) / count
        covariance = np.zeros((len(mean), len(mean)))
        for features, _ in chunks:
            centred = rows_of(features) - mean
            covariance += centred.T @ centred / count
        deviation = np.sqrt(covariance.diagonal())
        # A feature that hardly varies holds only rounding errors, which must not be magnified.
        is_constant = deviation <= 1e-5 * max(np.abs(mean).mean(), deviation.mean())
        deviation = np.where(is_constant, np.inf, deviation)
        variances, axes = np.linalg.eigh(covariance / np.outer(deviation, deviation))
        kept = slice(-count, None)  # The images span no more axes than this.
        parts = mean, axes[:, kept] / deviation[:, None], variances[kept].clip(0)
        return cls(*(part.astype(np.float32) for part in parts))

    def absorb(self, head: Linear) -> Linear:
        """The same function, of features that are not scaled."""
        kernel = self.matrix @ head.kernel
        return Linear(kernel, head.bias - self.mean @ kernel)


def rows_of(features: np.ndarray) -> np.ndarray:
    """With a row for each patch, if they are grids."""
    return features.reshape(-1, features.shape[-1])


def in_blocks(chunks: Iterable[Chunk], logits_a_row: int) -> Iterator[Chunk]:
    """In parts whose logits take little memory."""
    size = max(_BLOCK_LOGITS // logits_a_row, 1)
    for rows, labels in chunks:
        for start in range(0, len(labels), size):
            yield rows[start : start + size], labels[start : start + size]


def many_hot(labels: np.ndarray, num_classes: int) -> np.ndarray:
    targets = np.zeros((len(labels), num_classes + 1), bool)  # The padding, -1, falls in the last column.
    targets[np.arange(len(labels))[:, None], labels.reshape(len(labels), -1)] = True
    return targets[:, :-1]


class Loss(Protocol):
    count: int  # Of the rows of features.
    num_classes: int
    logits_a_row: int  # Of the table.

    def __call__(self, logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
        """The sum over these examples, and its gradient with respect to the logits."""


class BalancedLoss:
    """Under a softmax, every class weighs the same. Under sigmoids, so do each label's yes and no."""

    def __init__(self, labels: np.ndarray, num_classes: int, sigmoid: bool) -> None:
        self.count, self.num_classes, self._sigmoid = len(labels), num_classes, sigmoid
        self.logits_a_row = num_classes
        counts = count_labels(labels, num_classes)
        groups = 2 if sigmoid else np.count_nonzero(counts)
        self._yes = (self.count / (groups * np.maximum(counts, 1))).astype(np.float32)
        self._no = (self.count / (2 * np.maximum(self.count - counts, 1))).astype(np.float32)

    def __call__(self, logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
        if self._sigmoid:
            targets = many_hot(labels, self.num_classes)
            weights = np.where(targets, self._yes, self._no)
            wrong = np.where(targets, -logits, logits)
            losses = np.maximum(wrong, 0) + np.log1p(np.exp(np.maximum(-abs(wrong), _LEAST_EXPONENT)))
            slope = np.where(targets, weights, -weights) * np.expm1(-losses)
            return float((weights * losses).sum(dtype=np.float64)), slope
        true = np.arange(len(labels)), labels.ravel()
        weights, slope = self._yes[true[1]], logits - logits.max(axis=1, keepdims=True)
        margins = slope[true]
        np.exp(np.maximum(slope, _LEAST_EXPONENT, out=slope), out=slope)
        sums = slope.sum(axis=1)
        slope *= (weights / sums)[:, None]
        slope[true] -= weights
        return float((weights * (np.log(sums) - margins)).sum(dtype=np.float64)), slope


def solve(
    chunks: Iterable[Chunk],
    loss: Loss,
    scaling: Scaling,
    l2: float,
    start: Linear | None = None,
    tolerance: float = _TOLERANCE,
    tick: Callable[[], None] = lambda: None,
) -> Linear:
    """The head on scaled features that minimises the summed loss + l2 / 2 * |kernel|^2."""

    def penalty(kernel: np.ndarray) -> float:
        return l2 / 2 * float(np.square(kernel).sum(dtype=np.float64))

    def evaluate(rows: np.ndarray) -> lbfgs.Point:
        head = Linear(scaling.matrix @ rows[:-1], rows[-1])
        total, of_kernel, of_bias = penalty(rows[:-1]), np.zeros_like(head.kernel), np.zeros_like(head.bias)
        errors = np.full_like(head.bias, 1e-6)
        for features, labels in in_blocks(chunks, loss.logits_a_row):
            centred = rows_of(features) - scaling.mean
            value, slope = loss(head(centred), labels)
            total += value
            of_kernel += centred.T @ slope
            of_bias += slope.sum(axis=0)
            errors += np.abs(slope, out=slope).sum(axis=0)
        gradient = np.vstack([scaling.matrix.T @ of_kernel + l2 * rows[:-1], of_bias])
        # A logit's curvature, p * (1 - p), is about half of its error.
        curvature = np.vstack([np.outer(scaling.variances, errors / 2) + l2, errors / 2])
        return lbfgs.Point(rows, total, gradient, curvature)

    rows = np.vstack(start) if start else np.zeros((len(scaling.variances) + 1, loss.num_classes), np.float32)
    is_small = loss.count * rows.size < _WORTH_THREADS
    with threadpoolctl.threadpool_limits(1 if is_small else None, "blas"):
        for point, excess in itertools.islice(lbfgs.descend(evaluate, rows), MOST_ITERATIONS):
            # The excess that an error as large as the kernel would cause, in the penalty or in the loss.
            kernel, bias = point.position[:-1], point.position[-1]
            whole = min(penalty(kernel), scaling.variances @ np.square(kernel) @ point.curvature[-1] / 2)
            if excess <= tolerance**2 * whole:
                break
            tick()
    return Linear(kernel, bias)
