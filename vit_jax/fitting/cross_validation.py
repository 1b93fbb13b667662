"""Chooses the penalty, and the scale of the logits, from the training data alone."""

import dataclasses
from typing import Any

import numpy as np
from scipy import optimize

from vit_jax import meter
from vit_jax.data.splits import count_labels
from vit_jax.fitting.feature_table import FeatureTable
from vit_jax.fitting.logistic import BalancedLoss, Linear, Scaling, many_hot, solve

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
    score: float | None = None  # None if no class has two images.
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


def deal(groups: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Each image's fold. The only image of a group gets -1, and is always trained on."""
    folds = np.empty(len(groups), int)
    folds[np.lexsort((random.random(len(groups)), groups))] = np.arange(len(groups)) % FOLDS
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return np.where(sizes[group] > 1, folds, -1)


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


def choose(table: FeatureTable, scaling: Scaling, num_classes: int, sigmoid: bool, seed: int) -> Choice:
    """The best score on images that a fold's head did not see. Of equal scores, the lower loss wins."""
    random, groups = np.random.default_rng(seed), strata(table.labels, num_classes)
    is_kept = sample(groups, MOST_IMAGES, random)
    features, labels = table.select(is_kept)
    folds = deal(groups[is_kept], random)
    tested = folds >= 0
    if not (labels[tested] >= 0).any():
        return Choice()
    heads: dict[int, Linear | None] = dict.fromkeys(np.unique(folds[tested]).tolist())
    held_out_loss = BalancedLoss(labels[tested], num_classes, sigmoid)
    logits, tried = np.empty((len(labels), num_classes), np.float32), []
    penalties = [l2 for l2 in PENALTIES if l2 <= _MOST_PENALTY_AN_IMAGE * len(labels)]
    with meter.counting(len(penalties) * len(heads), "heads in cross-validation") as advance:
        for l2 in penalties:  # Each starts from the one before.
            for fold, start in heads.items():
                seen = features[folds != fold], labels[folds != fold]
                heads[fold] = head = solve(
                    [seen], BalancedLoss(seen[1], num_classes, sigmoid), scaling, l2, start
                )
                logits[folds == fold] = scaling.absorb(head)(features[folds == fold])
                advance(1)
            scale, loss = _calibrate(logits[tested], labels[tested], held_out_loss)
            tried.append(
                {"l2": l2, "score": score(logits[tested], labels[tested]), "loss": loss, "scale": scale}
            )
            best = max(tried, key=lambda each: (round(each["score"], 9), -each["loss"]))
            if len(tried) - 1 - tried.index(best) >= _PATIENCE:
                break
    return Choice(best["l2"], best["scale"], best["score"], int(tested.sum()), tuple(tried))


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
    margins = -float((loss(np.zeros_like(logits), labels)[1] * logits).sum(dtype=np.float64))

    def mean_loss(logarithm: float) -> float:
        scale = float(np.exp(logarithm))
        return (loss(scale * logits, labels)[0] + smoothing * scale * margins) / len(labels)

    found = optimize.minimize_scalar(mean_loss, bounds=np.log(_SCALES), options={"xatol": 0.02})
    return float(np.exp(found.x)), float(found.fun)
