"""The scores of predicted masks, over all labelled pixels at each mask's own size, as scikit-learn's are."""

import heapq
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from vit_jax import data
from vit_jax.data import masks, parallel
from vit_jax.data.fields import MASK
from vit_jax.data.splits import Example
from vit_jax.evaluation import scorecards
from vit_jax.forward import Rows
from vit_jax.models import enlarging

_SHOWN = 6  # Of the worst images, and as many from all over the split.
_SIDE = 192
_PALETTE = ("#000000", "#e6194b", "#3cb44b", "#ffe119", "#4363d8", "#f58231", "#911eb4", "#42d4f4", "#f032e6")


def colour_of(number: int) -> str:
    """In which a class is drawn. The first class, which is mostly the background, only darkens."""
    return _PALETTE[number and 1 + (number - 1) % (len(_PALETTE) - 1)]


def with_examples(
    parts: Iterator[Rows], split: data.Split, name: str
) -> Iterator[tuple[Example, np.ndarray]]:
    """Masks of many sizes cannot travel in a batch, so they are read beside it."""
    waiting: dict[int, np.ndarray] = {}
    for example in split.examples():
        while example.position not in waiting:
            rows = next(parts)
            waiting.update(zip(rows["index"].tolist(), rows[name], strict=True))
        yield example, waiting.pop(example.position)
    list(parts)  # It tidies up at its end.


def score(
    parts: Iterator[Rows], split: data.Split, classes: masks.Classes, thumbnails: bool = False
) -> dict[str, Any]:
    """`parts` have the logits of each patch as "outputs". `classes` gives the masks the model's numbers."""
    count = len(classes.names)

    def compare(pair: tuple[Example, np.ndarray]) -> tuple[np.ndarray, Example, np.ndarray]:
        true = classes(pair[0].fields[MASK])
        cells = (true.astype(np.int32) * count + enlarging.likeliest(pair[1], true.shape))[
            true != masks.IGNORED
        ]
        return np.bincount(cells, minlength=count**2).reshape(count, count), *pair

    confusion, spread = np.zeros((count, count), np.int64), -(-split.count // _SHOWN)
    worst: list[tuple[float, int, Example, np.ndarray]] = []
    samples = []
    pairs = with_examples(parts, split, "outputs")
    for own, example, logits in parallel.map_ahead(compare, pairs, remote=split.store.remote, chunk=1):
        confusion += own
        entry = _mean_iou(own) if own.any() else 1.0, example.position, example, logits
        worst = heapq.nsmallest(_SHOWN, [*worst, entry], key=lambda each: each[:2])
        samples += [entry] * (example.position % spread == 0)

    def pictured(miou: float, position: int, example: Example, logits: np.ndarray) -> dict[str, Any]:
        drawn = {"thumbnail": _overlays(split, classes, example, logits)} if thumbnails else {}
        return {"name": split.name_of(position), "miou": miou, **drawn}

    true, predicted, right = confusion.sum(axis=1), confusion.sum(axis=0), confusion.diagonal()
    return {
        "miou": _mean_iou(confusion),
        "pixel_accuracy": float(right.sum() / max(true.sum(), 1)),
        "count": split.count,
        "per_mask_class": [
            {"label": name, "colour": colour_of(at), "pixels": int(true[at])}
            | {"iou": float(right[at] / union) if (union := true[at] + predicted[at] - right[at]) else None}
            for at, name in enumerate(classes.names)
        ],
        "mistakes": [pictured(*each) for each in worst],
        "samples": [pictured(*each) for each in sorted(samples, key=lambda each: each[1])],
    }


def _mean_iou(confusion: np.ndarray) -> float:
    """Over the classes that occur or are predicted."""
    right = confusion.diagonal()
    unions = confusion.sum(axis=0) + confusion.sum(axis=1) - right
    return float((right[unions > 0] / unions[unions > 0]).mean()) if unions.any() else 0.0


def _overlays(split: data.Split, classes: masks.Classes, example: Example, logits: np.ndarray) -> str:
    """The photo twice: under its true mask, and under the predicted one."""
    photo = np.asarray(scorecards.small(split.store.picture(example.content), _SIDE))
    size = photo.shape[:2]
    colours = np.array([[*bytes.fromhex(colour_of(number)[1:])] for number in range(256)])
    colours[masks.IGNORED] = 255
    true = masks.fit(classes(example.fields[MASK]), data.Preprocessing(size))
    both = np.hstack(
        [0.6 * photo + 0.4 * colours[mask] for mask in (true, enlarging.likeliest(logits, size))]
    )
    return scorecards.as_thumbnail(Image.fromarray(both.astype(np.uint8)))
