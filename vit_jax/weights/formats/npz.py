"""What Google's two .npz layouts share. Neither has a field for anything but tensors."""

import dataclasses
import io
import json
from typing import Any

import numpy as np

from vit_jax.weights import epsilons, notes
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files.tensors import Tensors

IMAGENET_21K_CLASSES = 21_843  # Every published head of this size was trained with a sigmoid loss.


def outputs(tensors: Tensors, kernel: str, ndim: int) -> int:
    """The width of an optional layer, or 0."""
    return tensors.shape(kernel, ndim)[-1] if kernel in tensors else 0


def take_note(tensors: Tensors) -> Weights | None:
    note = tensors.arrays.pop(notes.KEY, None)
    return None if note is None else notes.parse(note.tobytes(), tensors.origin)


def finish(weights: Weights, noted: Weights | None) -> Weights:
    if noted is None:
        return dataclasses.replace(weights, sigmoid=weights.num_classes == IMAGENET_21K_CLASSES)
    weights = epsilons.convert(weights, epsilons.of_convolutions(noted.spec))
    kept = "labels", "sigmoid", "regression", "seen", "frequencies"
    return dataclasses.replace(weights, **{name: getattr(noted, name) for name in kept})


def pack(arrays: dict[str, Any], weights: Weights) -> bytes:
    # As bytes, not a string: some readers turn every entry into a device array.
    note: Any = np.frombuffer(json.dumps(notes.write(weights)).encode(), np.uint8)
    buffer = io.BytesIO()
    np.savez(buffer, **(arrays | {notes.KEY: note}))
    return buffer.getvalue()
