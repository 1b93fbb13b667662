"""`vit_jax.load`: any weights, ready to predict and to embed. It does not need TensorFlow."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from PIL import Image

from vit_jax import storage, weights
from vit_jax.data import depth, images
from vit_jax.data.augment import on_device
from vit_jax.errors import UserError, check_choice, check_range
from vit_jax.models import Classifier
from vit_jax.runtime.saving.checkpoint_reader import read_weights
from vit_jax.weights.bundle import Weights

log = logging.getLogger(__name__)
_BATCH_SIZE = 32


def load(
    location: storage.PathLike,
    *,
    num_heads: int | None = None,
    image_size: tuple[int, int] | None = None,
    pixel_range: tuple[float, ...] | None = None,
) -> "Model":
    """Opens a workdir, one of its checkpoints, `hf:OWNER/NAME`, a Hugging Face folder or a weights file.

    A workdir gives its last sound checkpoint, and "WORKDIR@best" the one that scored best on validation data.
    `image_size` gives the grid of a weights file that does not state its own. `pixel_range` is black and
    white in images of more than 8 bits, in the place of the range that the weights were trained with.
    """
    loaded = read_weights(location, num_heads, image_size)
    if pixel_range:
        preprocessing = dataclasses.replace(loaded.preprocessing, pixel_range=tuple(pixel_range))
        loaded = dataclasses.replace(loaded, preprocessing=preprocessing)
    return Model(loaded)


def _highest(values: np.ndarray, count: int) -> list[int]:
    """The start of a stable sort from high to low, which sorts only what can be in it."""
    keys, last = -values, min(count, len(values)) - 1
    candidates = np.flatnonzero(~(keys > np.partition(keys, last)[last]))  # Unlike <=, this keeps NaN.
    return candidates[np.argsort(keys[candidates], kind="stable")[:count]].tolist()


class Model:
    """Weights on the default device, in float32. Images may be paths, PIL images or uint8 arrays."""

    def __init__(self, loaded: Weights) -> None:
        self.weights = loaded
        self.module = Classifier(loaded.spec, loaded.num_classes)
        self._logits = jax.jit(self.module.apply)
        self._features = jax.jit(functools.partial(self.module.apply, method="features"))

    @property
    def params(self) -> dict[str, Any]:
        return self.weights.params

    @property
    def labels(self) -> list[str]:
        return list(self.weights.labels or map(str, range(self.weights.num_classes)))

    @functools.cached_property
    def variables(self) -> dict[str, Any]:
        return jax.device_put(self.weights.variables)

    def logits(self, pixels: Any) -> np.ndarray:
        """For images that are already resized and normalised: [batch, height, width, channels] floats."""
        weights.require_head(self.weights)
        preprocessing, pixels = self.weights.preprocessing, np.asarray(pixels)
        shape = (*preprocessing.size, preprocessing.channels)
        if pixels.shape[1:] != shape or np.issubdtype(pixels.dtype, np.integer):
            raise UserError(
                f"logits takes normalised floats of shape (batch, {str(shape)[1:]}, not {pixels.dtype}"
                f" {pixels.shape}. `predict` takes pictures as they are."
            )
        return self._run(self._logits, pixels)

    def predict(self, pictures: Any, top: int = 5) -> list[list[dict[str, Any]]]:
        """For each image, its `top` classes as {index, label, probability}, the likeliest first."""
        check_range("top", top, 1)
        weights.require_head(self.weights)
        labels, results = self.labels, []
        for pixels, count in self._batches(pictures):
            logits = self._run(self._logits, pixels)[:count]
            scores = np.asarray(self.weights.scores(logits))
            for row, best in zip(scores, (_highest(each, top) for each in logits), strict=True):
                results.append([{"index": i, "label": labels[i], "probability": float(row[i])} for i in best])
        return results

    def features(self, pictures: Any, layer: str = "pooled") -> np.ndarray:
        """[images, width]: the backbone's output, or with layer="pre_logits" the head's input."""
        check_choice("layer", layer, ("pooled", "pre_logits"))
        batches = self._batches(pictures)
        return np.concatenate(
            [self._run(self._features, x)[layer == "pre_logits"][:count] for x, count in batches]
        )

    def as_list(self, pictures: Any) -> list[Any]:
        """One image, or any number. A 3-D array is one image if its last axis could be its channels."""
        if isinstance(pictures, np.ndarray):
            channels = max(4, self.weights.preprocessing.channels)
            is_one = pictures.ndim == 2 or (pictures.ndim == 3 and pictures.shape[-1] <= channels)
        else:
            is_one = isinstance(pictures, str | os.PathLike | Image.Image)
        if not (items := [pictures] if is_one else list(pictures)):
            raise UserError("No images were given.")
        return items

    def _run(self, function: Any, pixels: Any) -> Any:
        with jax.default_matmul_precision("highest"):  # Accelerators round float32 matmuls by default.
            return jax.device_get(function(self.variables, pixels))

    def _batches(self, pictures: Any) -> Iterator[tuple[jax.Array, int]]:
        """Normalised batches of one size, to compile once, and the number of real images in each."""
        items = self.as_list(pictures)
        size, preprocessing = min(_BATCH_SIZE, len(items)), self.weights.preprocessing
        for start in range(0, len(items), size):
            batch = [images.prepare(item, preprocessing) for item in items[start : start + size]]
            if not start:
                depth.warn_if_blank(batch, preprocessing.pixel_range)
            yield (
                on_device.normalise(np.stack(batch + batch[-1:] * (size - len(batch))), preprocessing),
                len(batch),
            )
