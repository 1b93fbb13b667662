"""Ridge regression on standardised features, with the penalty that cross-validation chooses."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from vit_jax import data
from vit_jax.data import fields
from vit_jax.evaluation import regression
from vit_jax.evaluation.evaluator import held_out
from vit_jax.features import Extractor
from vit_jax.fitting import cross_validation, head
from vit_jax.fitting.cross_validation import Choice
from vit_jax.fitting.logistic import Linear, Scaling
from vit_jax.fitting.table import Chunk, FeatureTable, extract

PENALTIES = tuple(float(f"{10 ** (half / 2):.2g}") for half in range(12, -5, -1))


def solve(chunks: Iterable[Chunk], penalties: Sequence[float]) -> Iterator[Linear]:
    """For each l2, the head that minimises the summed squared errors + l2 * |kernel|^2, as `Ridge` does."""
    scaling, count = Scaling.of(chunks), sum(len(targets) for _, targets in chunks)
    mean = np.sum([targets.sum(axis=0, dtype=np.float64) for _, targets in chunks], axis=0) / count
    products = scaling.matrix.T @ sum((x - scaling.mean).T @ (y - mean) for x, y in chunks)
    for l2 in penalties:
        solved = scaling.absorb(Linear(products / (count * scaling.variances[:, None] + l2), mean))
        yield Linear(*(part.astype(np.float32) for part in solved))


def _loss(errors: np.ndarray, targets: np.ndarray) -> float:
    """Every target counts the same, whatever its unit."""
    variance = targets.var(axis=0, dtype=np.float64)
    return float(np.mean(np.square(errors, dtype=np.float64) / np.where(variance > 0, variance, np.inf)))


def choose(table: FeatureTable, seed: int, kin: np.ndarray | None) -> Choice:
    random, alike = np.random.default_rng(seed), np.zeros(len(table), int)
    is_kept = cross_validation.sample(alike, cross_validation.MOST_IMAGES, random)
    features, targets = table.select(is_kept)
    folds = cross_validation.deal(alike[is_kept], random, None if kin is None else kin[is_kept])
    if folds.min() < 0:
        return Choice()
    errors = np.empty((len(PENALTIES), *targets.shape), np.float32)
    for is_tested in (folds == fold for fold in np.unique(folds)):
        for each, fitted in zip(
            errors, solve([(features[~is_tested], targets[~is_tested])], PENALTIES), strict=True
        ):
            each[is_tested] = fitted(features[is_tested]) - targets[is_tested]
    tried = tuple(
        {"l2": l2, "score": float(abs(each).mean()), "loss": _loss(each, targets)}
        for l2, each in zip(PENALTIES, errors, strict=True)
    )
    best = min(tried, key=lambda each: each["loss"])
    return Choice(best["l2"], 1.0, best["score"], len(targets), tried)


def fit(
    extractor: Extractor, source: data.Source, keys: Sequence[str], seed: int, chosen: Choice | None = None
) -> head.Fitted:
    """`head.fit`, for the numbers in the fields `keys`."""
    train = source.splits["train"]
    blank = np.zeros((train.count, len(fields.target_names(source.fields, keys))), np.float32)
    with contextlib.closing(FeatureTable(blank)) as table:
        for rows in extract(extractor, train, "train images", table):
            table.labels[rows["index"]] = train.targets(keys, rows)
        choice = chosen or choose(table, seed, train.kin())
        (fitted,) = solve(table, [choice.l2])
        loss = _loss(np.concatenate([fitted(x) - y for x, y in table]), table.labels)
    results = {
        role: regression.score(head.outputs(fitted, extractor, split, role), split, keys, thumbnails=True)
        for role, split in held_out(source).items()
    }
    return head.Fitted.of(fitted, choice, "mae", extractor, results, loss)
