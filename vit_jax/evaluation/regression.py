"""The scores of predicted numbers, as scikit-learn defines them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vit_jax import data
from vit_jax.data import fields
from vit_jax.evaluation import scorecards
from vit_jax.forward import Rows, collect

_MOST_POINTS, _MOST_DRAWN, _WORST = 1000, 12, 24


def score(
    parts: Iterator[Rows], split: data.Split, keys: Sequence[str], thumbnails: bool = False
) -> dict[str, Any]:
    """`parts` have the "outputs" for the fields `keys`. With several numbers, each score is their mean."""
    rows, names = collect(parts), fields.target_names(split.store.fields, keys)
    true, predicted = split.targets(keys, rows).astype(np.float64), rows["outputs"].astype(np.float64)
    errors, variance = predicted - true, true.var(axis=0)
    squared = np.square(errors).mean(axis=0)
    # Of a target that never varies, a prediction explains all or nothing.
    unexplained = np.divide(squared, variance, out=np.sign(squared), where=variance > 0)
    each = {"mae": abs(errors).mean(axis=0), "rmse": np.sqrt(squared), "r2": 1 - unexplained}
    per_target: list[dict[str, Any]] = [
        {"label": name, **{metric: float(values[at]) for metric, values in each.items()}}
        for at, name in enumerate(names)
    ]
    drawn = slice(None, None, -(-len(true) // _MOST_POINTS))
    for at, entry in enumerate(per_target[:_MOST_DRAWN]):
        entry |= {"true": true[drawn, at].tolist(), "predicted": predicted[drawn, at].tolist()}
    sizes = abs(errors) / np.sqrt(np.where(variance > 0, variance, 1))
    worst = np.argsort(-sizes.max(axis=1), kind="stable")[:_WORST]
    mistakes = [
        {"target": names[at], "true": float(true[row, at]), "predicted": float(predicted[row, at])}
        for row, at in zip(worst, sizes[worst].argmax(axis=1), strict=True)
    ]
    return {metric: float(values.mean()) for metric, values in each.items()} | {
        "count": len(true),
        "per_target": per_target,
        "mistakes": scorecards.pictured(mistakes, split.select(rows["index"][worst]), thumbnails),
    }
