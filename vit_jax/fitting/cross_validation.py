"""Chooses the penalty and the scale of the logits, and finds doubtful labels, from training data alone."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special

from vit_jax import meter
from vit_jax.data.splits import count_labels
from vit_jax.fitting.logistic import BalancedLoss, Linear, Scaling, in_blocks, many_hot, solve
from vit_jax.fitting.table import FeatureTable

FOLDS = 5
PENALTIES = (1e5, 1e4, 1e3, 1e2, 1e1, 1.0, 0.1)
MOST_IMAGES = 20_000
_UNTESTED_PENALTY = 10.0
_FOLD_TOLERANCE = 1e-2
_USUAL_PENALTY_AN_IMAGE = 30  # Beyond this the head does little but shrink.
_LEAST_PENALTY, _MOST_PENALTY_AN_IMAGE = 1e-4, 3000  # Beyond these, rounding decides.
_SCALES = (0.1, 1e6)
_PATIENCE = 2  # Weaker penalties in a row that may do worse before the search ends.


@dataclasses.dataclass(frozen=True)
class Choice:
    l2: float = _UNTESTED_PENALTY
    scale: float = 1.0  # A strong penalty ranks well but makes timid logits, which this factor corrects.
    score: float | None = None  # None if no class can be divided among the folds.
    images: int = 0  # That the score is of.
    tried: tuple[dict[str, Any], ...] = ()


class Doubts(NamedTuple):
    """What heads that never saw an image hold against its label. Each array has a row for each image."""

    row: np.ndarray  # In the table.
    margin: np.ndarray  # The label's logit over its rival's. The lower it is, the more doubtful the label.
    label: np.ndarray  # With several labels an image, this or the rival is -1, for the other's absence.
    rival: np.ndarray
    probability: np.ndarray  # Of the rival.


class Outcome(NamedTuple):
    choice: Choice
    start: Linear | None = None  # The mean of the folds' heads.
    doubts: Doubts | None = None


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


class _Folds:
    """Fits a head to all folds but one, for each of them."""

    def __init__(
        self, table: FeatureTable, scaling: Scaling, num_classes: int, sigmoid: bool, seed: int, kin: Any
    ) -> None:
        random, groups = np.random.default_rng(seed), strata(table.labels, num_classes)
        is_kept = sample(groups, MOST_IMAGES, random)
        self._features, self._labels = table.select(is_kept)
        self._folds = deal(groups[is_kept], random, None if kin is None else kin[is_kept])
        self._scaling, self._num_classes, self._sigmoid = scaling, num_classes, sigmoid
        self._is_tested = self._folds >= 0
        self.count, self.numbers = len(self._labels), np.unique(self._folds[self._is_tested]).tolist()
        self.tested, self._index = self._labels[self._is_tested], np.flatnonzero(is_kept)[self._is_tested]
        self._logits = np.empty((len(self.tested), num_classes), np.float32)

    def fit(self, l2: float, near: list[Linear], advance: Callable[[int], None]) -> list[Linear]:
        """Each fold starts from its head in `near`, grown as much as the fold before it grew."""
        growth, heads, folds = 1.0, [], self._folds
        for place, fold in enumerate(self.numbers):
            seen, last = (self._features[folds != fold], self._labels[folds != fold]), near[place : place + 1]
            start = Linear(growth * last[0].kernel, growth * last[0].bias) if last else None
            loss = BalancedLoss(seen[1], self._num_classes, self._sigmoid)
            heads.append(head := solve([seen], loss, self._scaling, l2, start, _FOLD_TOLERANCE))
            if last and (before := np.vdot(last[0].kernel, last[0].kernel)):
                growth = float(np.vdot(head.kernel, last[0].kernel) / before)
            left_out = self._scaling.absorb(head)(self._features[folds == fold])
            self._logits[folds[self._is_tested] == fold] = left_out
            advance(1)
        return heads

    def scores(self) -> dict[str, float]:
        """Of the last `fit`."""
        scale, least = _calibrate(self._logits, self.tested, self._sigmoid)
        return {"score": score(self._logits, self.tested), "loss": least, "scale": scale}

    def doubts(self, scale: float) -> Doubts:
        """Of the last `fit`."""
        doubt = _doubt_one_of_several if self._sigmoid else _doubt_the_only_one
        blocks = in_blocks([(self._logits, self.tested)], self._num_classes)
        parts = zip(*(doubt(scale * logits, labels) for logits, labels in blocks), strict=True)
        return Doubts(self._index, *map(np.concatenate, parts))


def _doubt_the_only_one(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
    rows, others = np.arange(len(logits)), np.where(many_hot(labels, logits.shape[1]), -np.inf, logits)
    rival, labels = others.argmax(axis=1), labels.ravel()
    return logits[rows, labels] - logits[rows, rival], labels, rival, special.softmax(logits, 1)[rows, rival]


def _doubt_one_of_several(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
    targets = many_hot(labels, logits.shape[1])
    margins = np.where(targets, logits, -logits)
    worst = np.arange(len(logits)), margins.argmin(axis=1)
    label, rival = np.where(targets[worst], worst[1], -1), np.where(targets[worst], -1, worst[1])
    return margins[worst], label, rival, special.expit(-margins[worst])


def choose(
    table: FeatureTable, scaling: Scaling, num_classes: int, sigmoid: bool, seed: int, kin: np.ndarray | None
) -> Outcome:
    """The best score on images that a fold's head did not see. Of equal scores, the lower loss wins.

    The search goes on past either end of the penalties for as long as that end is the best.
    """
    folds = _Folds(table, scaling, num_classes, sigmoid, seed, kin)
    if not (folds.tested >= 0).any():
        return Outcome(Choice())
    tried: list[dict[str, float]] = []
    heads: list[Linear] = []
    waiting = [l2 for l2 in PENALTIES if l2 <= _USUAL_PENALTY_AN_IMAGE * folds.count]
    with meter.counting(len(waiting) * len(folds.numbers), "heads in cross-validation") as advance:
        while waiting:
            heads = folds.fit(l2 := waiting.pop(0), heads, advance)
            tried.append({"l2": l2, **folds.scores()})
            best = max(tried, key=lambda each: (round(each["score"], 9), -each["loss"]))
            if best is tried[-1]:
                best_heads, doubts = heads, folds.doubts(best["scale"])
            if not waiting or sum(each["l2"] < best["l2"] for each in tried) >= _PATIENCE:
                heads, waiting = best_heads, _beyond(best["l2"], [each["l2"] for each in tried], folds.count)
    tried.sort(key=lambda each: -each["l2"])
    mean = Linear(*(np.mean(parts, axis=0) for parts in zip(*best_heads, strict=True)))
    return Outcome(
        Choice(best["l2"], best["scale"], best["score"], len(folds.tested), tuple(tried)), mean, doubts
    )


def _beyond(best: float, tried: list[float], images: int) -> list[float]:
    """The next penalty, if the best is at an end of those tried."""
    following = [best * 10] * (best == max(tried)) + [best / 10] * (best == min(tried))
    return [l2 for l2 in following if _LEAST_PENALTY <= l2 <= _MOST_PENALTY_AN_IMAGE * images]


def scale_on(table: FeatureTable, head: Linear, sigmoid: bool, seed: int) -> float:
    """The factor on the logits of `head` that suits these images best."""
    is_kept = sample(strata(table.labels, len(head.bias)), MOST_IMAGES, np.random.default_rng(seed))
    features, labels = table.select(is_kept)
    return _calibrate(head(features), labels, sigmoid)[0]


def _calibrate(logits: np.ndarray, labels: np.ndarray, sigmoid: bool) -> tuple[float, float]:
    """The factor on the logits that gives the least loss, and that loss for each image."""
    # As in Platt's scaling the labels are smoothed, or a few images that are all right would claim
    # certainty. Smoothing adds its share of the true classes' margins to the loss.
    loss, smoothing = BalancedLoss(labels, logits.shape[1], sigmoid), 2 / (len(labels) + 2)
    blocks = list(in_blocks([(logits, labels)], loss.num_classes))
    margins = -sum(float((loss(np.zeros_like(x), y)[1] * x).sum(dtype=np.float64)) for x, y in blocks)

    def mean_loss(logarithm: float) -> float:
        scale = float(np.exp(logarithm))
        return (sum(loss(scale * x, y)[0] for x, y in blocks) + smoothing * scale * margins) / len(labels)

    found = optimize.minimize_scalar(mean_loss, bounds=np.log(_SCALES), options={"xatol": 0.02})
    return float(np.exp(found.x)), float(found.fun)
