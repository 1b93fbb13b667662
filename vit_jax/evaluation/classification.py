"""Accuracy and loss of a classifier."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from vit_jax.evaluation.forward import Rows
from vit_jax.models import Classifier
from vit_jax.objectives.supervised import cross_entropy, dense_targets


def prediction_function(model: Classifier, loss: str = "softmax") -> Callable[..., dict[str, Any]]:
    """For `Forward`: each example's five best classes and its loss."""

    def predict(variables: Any, pixels: jax.Array, labels: jax.Array) -> dict[str, Any]:
        logits: Any = model.apply(variables, pixels)
        top = jax.lax.top_k(logits, min(5, model.num_classes))[1]
        return {"top": top, "loss": cross_entropy(logits, dense_targets(labels, model.num_classes), loss)}

    return predict


def score(rows: Rows) -> dict[str, Any]:
    """With several labels an example, a prediction is right if it is any of them."""
    labels = rows["label"].reshape(len(rows["label"]), 1, -1)
    hits = (rows["top"][:, :, None] == labels).any(-1)
    return {
        "accuracy": float(hits[:, 0].mean()),
        "top5": float(hits.any(-1).mean()),
        "loss": float(rows["loss"].mean(dtype=np.float64)),
        "count": len(hits),
    }
