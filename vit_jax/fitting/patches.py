"""Logistic regression on every patch's features, whose logits are enlarged before they meet the masks."""

import contextlib
import math

import jax
import numpy as np

from vit_jax import data, meter
from vit_jax.data import masks
from vit_jax.data.fields import MASK
from vit_jax.evaluation import segmentation
from vit_jax.evaluation.evaluator import held_out
from vit_jax.features import Extractor
from vit_jax.fitting import head, logistic
from vit_jax.fitting.cross_validation import Choice
from vit_jax.fitting.logistic import Scaling
from vit_jax.fitting.table import FeatureTable, extract
from vit_jax.objectives.segmentation import pixel_losses

PIXELS_A_PATCH = 4  # Along each side, at which the masks are sampled for the loss.
_TOLERANCE = 3e-2


class PixelLoss:
    """`logistic.BalancedLoss` for masks. Each patch weighs as one example does there."""

    def __init__(self, images: int, grid: tuple[int, int], num_classes: int) -> None:
        self.count, self.num_classes = images * math.prod(grid), num_classes
        self.logits_a_row = math.prod(grid) * PIXELS_A_PATCH**2 * num_classes

        def summed(logits: jax.Array, sampled: jax.Array) -> jax.Array:
            return math.prod(grid) * pixel_losses(logits.reshape(len(sampled), *grid, -1), sampled).sum()

        self._with_slope = jax.jit(jax.value_and_grad(summed))

    def __call__(self, logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = self._with_slope(logits, labels)
        return float(value), np.array(slope)


def fit(extractor: Extractor, source: data.Source) -> head.Fitted:
    """`head.fit`, for masks. There are so many patches that one weak penalty suits any data."""
    train, choice = source.splits["train"], Choice()
    classes, (rows, columns) = train.store.masks, extractor.grid
    assert classes
    sampling = data.Preprocessing((PIXELS_A_PATCH * rows, PIXELS_A_PATCH * columns))
    with contextlib.closing(FeatureTable(np.empty((train.count, *sampling.size), np.uint8))) as table:
        parts = extract(extractor, train, "train images", table)
        for example, _ in segmentation.with_examples(parts, train, "index"):
            table.labels[example.position] = masks.fit(classes(example.fields[MASK]), sampling)
        scaling, loss = Scaling.of(table), PixelLoss(train.count, (rows, columns), len(classes.names))
        with meter.counting(logistic.MOST_ITERATIONS, "iterations, at most") as advance:
            solved = logistic.solve(table, loss, scaling, choice.l2, None, _TOLERANCE, lambda: advance(1))
        fitted = scaling.absorb(solved)
        total = sum(
            loss(logistic.rows_of(fitted(x)), y)[0] for x, y in logistic.in_blocks(table, loss.logits_a_row)
        )
    results = {
        role: segmentation.score(
            head.outputs(fitted, extractor, split, role), split, classes, thumbnails=True
        )
        for role, split in held_out(source).items()
    }
    return head.Fitted.of(fitted, choice, "miou", extractor, results, total / loss.count)
