"""Class-balanced logistic regression by L-BFGS, which reads the features one chunk at a time.

The objective is scikit-learn's with `class_weight="balanced"` and `C = 1 / l2`. That library's solvers need
all the features in memory.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl
from scipy import optimize

from vit_jax import meter
from vit_jax.data.splits import count_labels
from vit_jax.fitting import lbfgs
from vit_jax.fitting.table import Chunk, FeatureTable

MOST_ITERATIONS = 500
_TOLERANCE, _FOLD_TOLERANCE = 1e-3, 1e-2  # A head's distance from the best, as a share of its size.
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
        count = sum(len(labels) for _, labels in chunks)
        mean = np.sum([x.sum(axis=0, dtype=np.float64) for x, _ in chunks], axis=0) / count
        covariance = np.zeros((len(mean), len(mean)))
        for features, _ in chunks:
            centred = features - mean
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


def in_blocks(chunks: Iterable[Chunk], num_classes: int) -> Iterator[Chunk]:
    """In parts whose logits take little memory."""
    size = max(_BLOCK_LOGITS // num_classes, 1)
    for rows, labels in chunks:
        for start in range(0, len(labels), size):
            yield rows[start : start + size], labels[start : start + size]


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
    loss: BalancedLoss,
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
        for features, labels in in_blocks(chunks, loss.num_classes):
            centred = features - scaling.mean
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


# Chooses the penalty, and the scale of the logits, from the training data alone.


FOLDS = 5
PENALTIES = (1e5, 1e4, 1e3, 1e2, 1e1, 1.0, 0.1)
MOST_IMAGES = 20_000
_UNTESTED_PENALTY = 10.0
_MOST_PENALTY_AN_IMAGE = 30  # Beyond this the head only shrinks, until its logits drown in rounding.
_SCALES = (0.1, 1000.0)
_PATIENCE = 2  # Weaker penalties in a row that may do worse before the search ends.


@dataclasses.dataclass(frozen=True)
class Choice:
    l2: float = _UNTESTED_PENALTY
    scale: float = 1.0  # A strong penalty ranks well but makes timid logits, which this factor corrects.
    score: float | None = None  # None if no class can be divided among the folds.
    images: int = 0  # That the score is of.
    tried: tuple[dict[str, Any], ...] = ()


def strata(labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Each image's rarest label, or -1 if it has none."""
    each = labels.reshape(len(labels), -1)
    counts = np.append(count_labels(labels, num_classes), len(labels) + 1)
    return each[np.arange(len(each)), counts[each].argmin(axis=1)]


def sample(groups: np.ndarray, most: int, random: np.random.Generator) -> np.ndarray:
    """A mask of at most `most` images, which thins the largest groups first."""
    order = np.lexsort((random.random(len(groups)), groups))
    place_in_group = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    is_kept = np.zeros(len(groups), bool)
    is_kept[order[np.argsort(place_in_group, kind="stable")[:most]]] = True
    return is_kept


def deal(groups: np.ndarray, random: np.random.Generator, kin: np.ndarray | None = None) -> np.ndarray:
    """Each image's fold. Images with one number in `kin` are a family, and share a fold.

    A family that has all the images of a group gets -1, and is always trained on.
    """
    family = np.arange(len(groups)) if kin is None else np.unique(kin, return_inverse=True)[1]
    group = np.unique(groups, return_inverse=True)[1]
    families_with = np.bincount(np.unique([family, group], axis=1)[1])
    # A family is dealt with its rarest group, so that every group is spread over the folds.
    order = np.lexsort((families_with[group], family))
    rarest = group[order[np.unique(family[order], return_index=True)[1]]]
    folds = np.empty(len(rarest), int)
    folds[np.lexsort((random.random(len(rarest)), rarest))] = np.arange(len(rarest)) % FOLDS
    return np.where(families_with[rarest] > 1, folds, -1)[family]


def score(logits: np.ndarray, labels: np.ndarray) -> float:
    """Balanced accuracy, or mean average precision if an image may have several labels."""
    if labels.ndim == 1:
        counts = np.bincount(labels)
        right = np.bincount(labels, logits.argmax(axis=1) == labels)
        return float(np.mean(right[counts > 0] / counts[counts > 0]))
    from sklearn import metrics  # Slow to import.

    targets = many_hot(labels, logits.shape[1])
    present = np.flatnonzero(targets.any(axis=0))
    return float(np.mean([metrics.average_precision_score(targets[:, k], logits[:, k]) for k in present]))


def choose(
    table: FeatureTable, scaling: Scaling, num_classes: int, sigmoid: bool, seed: int, kin: np.ndarray | None
) -> tuple[Choice, Linear | None]:
    """The best score on images that a fold's head did not see, and the mean of its folds' heads.

    Of equal scores, the lower loss wins.
    """
    random, groups = np.random.default_rng(seed), strata(table.labels, num_classes)
    is_kept = sample(groups, MOST_IMAGES, random)
    features, labels = table.select(is_kept)
    folds = deal(groups[is_kept], random, None if kin is None else kin[is_kept])
    tested = folds >= 0
    if not (labels[tested] >= 0).any():
        return Choice(), None
    heads: dict[int, Linear | None] = dict.fromkeys(np.unique(folds[tested]).tolist())
    held_out_loss = BalancedLoss(labels[tested], num_classes, sigmoid)
    logits, tried = np.empty((tested.sum(), num_classes), np.float32), []
    penalties = [l2 for l2 in PENALTIES if l2 <= _MOST_PENALTY_AN_IMAGE * len(labels)]
    with meter.counting(len(penalties) * len(heads), "heads in cross-validation") as advance:
        for l2 in penalties:
            # Each fold starts from its head for the last penalty, grown as much as the fold before it grew.
            growth, solved = 1.0, []
            for fold, last in heads.items():
                seen = features[folds != fold], labels[folds != fold]
                start = last and Linear(growth * last.kernel, growth * last.bias)
                loss = BalancedLoss(seen[1], num_classes, sigmoid)
                heads[fold] = head = solve([seen], loss, scaling, l2, start, _FOLD_TOLERANCE)
                if last and (before := np.vdot(last.kernel, last.kernel)):
                    growth = float(np.vdot(head.kernel, last.kernel) / before)
                logits[folds[tested] == fold] = scaling.absorb(head)(features[folds == fold])
                solved.append(head)
                advance(1)
            scale, least = _calibrate(logits, labels[tested], held_out_loss)
            tried.append({"l2": l2, "score": score(logits, labels[tested]), "loss": least, "scale": scale})
            best = max(tried, key=lambda each: (round(each["score"], 9), -each["loss"]))
            if best is tried[-1]:
                mean = Linear(*(np.mean(parts, axis=0) for parts in zip(*solved, strict=True)))
            elif len(tried) - 1 - tried.index(best) >= _PATIENCE:
                break
    return Choice(best["l2"], best["scale"], best["score"], int(tested.sum()), tuple(tried)), mean


def for_whole_table(choice: Choice, table: FeatureTable, head: Linear, sigmoid: bool, seed: int) -> Choice:
    """`choice`, with a scale that suits `head`, which was fitted to the whole table.

    The same penalty shrinks a head less the more images it has, so a scale from a thinned table is too large.
    So is a scale from the head's own training images, and the smaller of the two is the better.
    """
    if len(table) <= MOST_IMAGES:
        return choice
    num_classes = len(head.bias)
    is_kept = sample(strata(table.labels, num_classes), MOST_IMAGES, np.random.default_rng(seed))
    features, labels = table.select(is_kept)
    scale, _ = _calibrate(head(features), labels, BalancedLoss(labels, num_classes, sigmoid))
    return dataclasses.replace(choice, scale=min(choice.scale, scale))


def _calibrate(logits: np.ndarray, labels: np.ndarray, loss: BalancedLoss) -> tuple[float, float]:
    """The factor on the logits that gives the least loss, and that loss for each image."""
    # As in Platt's scaling the labels are smoothed, or a few images that are all right would claim
    # certainty. Smoothing adds its share of the true classes' margins to the loss.
    smoothing = 2 / (len(labels) + 2)
    blocks = list(in_blocks([(logits, labels)], loss.num_classes))
    margins = -sum(float((loss(np.zeros_like(x), y)[1] * x).sum(dtype=np.float64)) for x, y in blocks)

    def mean_loss(logarithm: float) -> float:
        scale = float(np.exp(logarithm))
        return (sum(loss(scale * x, y)[0] for x, y in blocks) + smoothing * scale * margins) / len(labels)

    found = optimize.minimize_scalar(mean_loss, bounds=np.log(_SCALES), options={"xatol": 0.02})
    return float(np.exp(found.x)), float(found.fun)
