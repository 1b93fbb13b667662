"""A classifier's accuracy and loss, and where it goes wrong."""

import base64
import io
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from vit_jax import data
from vit_jax.data import images
from vit_jax.data.pipeline import eval_input
from vit_jax.evaluation.forward import Rows
from vit_jax.models import Classifier
from vit_jax.objectives.supervised import cross_entropy, dense_targets

_MISTAKES = 24
_THUMBNAIL_PIXELS = 96


def judge(
    logits: jax.Array, labels: jax.Array, loss: str = "softmax", multi_label: bool = False
) -> dict[str, Any]:
    """Each example's five best classes, the first one's probability, its loss, and its true classes.

    `multi_label` adds "label_scores", which rise with each label's probability and are 0 at one half.
    """
    classes = logits.shape[-1]
    # On a CPU, XLA sorts whole rows if top_k's values are sliced or are not float32.
    best, top = logits.max(-1), jax.lax.top_k(logits.astype(jnp.float32), min(5, classes))[1]
    softmax = jnp.exp(best - jax.nn.logsumexp(logits, -1))
    judged = {
        "top": top,
        "probability": softmax if loss == "softmax" else jax.nn.sigmoid(best),
        "loss": cross_entropy(logits, dense_targets(labels, classes), loss),
        "truth": labels.reshape(len(labels), -1),
    }
    if multi_label:
        exact = logits.astype(jnp.float32)
        judged["label_scores"] = jax.nn.log_softmax(exact) + jnp.log(2) if loss == "softmax" else exact
    return judged


def prediction_function(
    model: Classifier,
    loss: str = "softmax",
    model_class_of: np.ndarray | None = None,
    multi_label: bool = False,
) -> Callable[..., dict[str, Any]]:
    """For `Forward`. `model_class_of` translates the data's labels, if the model numbers them otherwise."""

    def predict(variables: Any, pixels: jax.Array, labels: jax.Array) -> dict[str, Any]:
        logits: Any = model.apply(variables, pixels)
        if model_class_of is not None:
            labels = jnp.where(labels < 0, -1, jnp.asarray(model_class_of)[labels])
        return judge(logits, labels, loss, multi_label)

    return predict


def hits(rows: Rows) -> np.ndarray:
    """[examples, ranks]. With several labels an example, a prediction is right if it is any of them."""
    return (rows["top"][:, :, None] == rows["truth"][:, None]).any(-1)


def score(rows: Rows) -> dict[str, Any]:
    right = hits(rows)
    return {
        "accuracy": float(right[:, 0].mean()),
        "top5": float(right.any(-1).mean()),
        "loss": float(rows["loss"].mean(dtype=np.float64)),
        "count": len(right),
    }


def _true_class(rows: Rows) -> np.ndarray:
    """One class an example: of several labels, the predicted one if it is among them, else the first."""
    return np.where(hits(rows)[:, 0], rows["top"][:, 0], rows["truth"][:, 0])


def breakdown(rows: Rows, names: Sequence[str]) -> dict[str, Any]:
    """A "per_class" entry for every class, and the "confusion" matrix's non-zero [true, predicted, count].

    The matrix's classes are positions in "per_class". A class with no example has the accuracy None.
    """
    example, slot = np.nonzero(rows["truth"] >= 0)
    labels = rows["truth"][example, slot]
    counts = np.bincount(labels, minlength=len(names)).tolist()
    right = np.bincount(labels, hits(rows)[example, 0], minlength=len(names)).tolist()
    pairs = np.stack([_true_class(rows), rows["top"][:, 0]], axis=1)
    cells, sizes = np.unique(pairs[pairs[:, 0] >= 0], axis=0, return_counts=True)
    return {
        "per_class": [
            {"label": name, "count": count, "accuracy": won / count if count else None}
            for name, count, won in zip(names, counts, right, strict=True)
        ],
        "confusion": np.column_stack([cells, sizes]).tolist(),
    }


def mistakes(rows: Rows, names: Sequence[str], split: data.Split, thumbnails: bool) -> list[dict[str, Any]]:
    """The most confident errors, which is where wrong labels show. A thumbnail is a JPEG in base64."""
    truth = _true_class(rows)
    wrong = np.flatnonzero((truth != rows["top"][:, 0]) & (truth >= 0))
    worst = wrong[np.argsort(-rows["probability"][wrong], kind="stable")[:_MISTAKES]]
    found = [
        {
            "name": split.name_of(rows["index"][row]),
            "label": names[truth[row]],
            "predicted": names[rows["top"][row, 0]],
            "probability": float(rows["probability"][row]),
        }
        for row in worst
    ]
    if thumbnails and found:
        for example, thumbnail in eval_input.map_pictures(split.select(rows["index"][worst]), _thumbnail):
            found[example.position]["thumbnail"] = thumbnail
    return found


def _thumbnail(picture: images.Picture) -> str:
    if isinstance(picture, np.ndarray) and picture.shape[2] > 4:  # Spectral bands: show the first three.
        picture = picture[..., :3]
    small = Image.fromarray(images.to_array(picture, 3))
    small.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    file = io.BytesIO()
    small.save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
