"""`vit_jax.load`: any weights, ready to predict and to embed. It does not need TensorFlow."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from vit_jax import limits, precision, storage, trees, weights
from vit_jax.data import images
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.errors import UserError, check_choice, check_range
from vit_jax.features import LOGITS, Extractor, padded
from vit_jax.forward import Program, precisely
from vit_jax.frequencies import Choice
from vit_jax.models import Classifier, Execution, counting, enlarging
from vit_jax.runtime.stored_weights import read_weights
from vit_jax.training import sharding
from vit_jax.weights.bundle import Weights

log = logging.getLogger(__name__)
_BATCH_SIZE = 32
SCORE_NAMES = {"classes": "probability", "numbers": "value", "masks": "share"}  # In `predict`'s results.
_LESS = "Use a smaller image size, or give fewer images at a time."


def load(
    location: storage.PathLike,
    *,
    num_heads: int | None = None,
    image_size: tuple[int, int] | None = None,
    pixel_range: tuple[float, ...] | None = None,
    dtype: str = "float32",
    merge_tokens: int | None = None,
    frequencies: Choice | None = None,
) -> "Model":
    """Opens a workdir, one of its checkpoints, `hf:OWNER/NAME`, a Hugging Face folder or a weights file.

    A workdir gives the checkpoint that its run selected, or else its last, which "WORKDIR@last" always gives.
    `image_size` gives the grid of a weights file that does not state its own. `pixel_range` is black and
    white in images of more than 8 bits, in the place of the range that the weights were trained with.
    `dtype` is any value of the key `execution.dtype`, such as "fastest". Results are always float32.
    `merge_tokens` is how many tokens each block of a ViT merges. None keeps the weights' own number.
    `frequencies` is how common to expect each class: "equal", "data" for the training data's, or numbers.
    """
    check_choice("dtype", dtype, precision.DTYPES)
    loaded = merging(read_weights(location, num_heads, image_size), merge_tokens)
    return Model(expecting(loaded, frequencies), dtype, pixel_range)


def expecting(loaded: Weights, frequencies: Choice | None) -> Weights:
    """With the biases at which the head's probabilities hold for classes that are this common."""
    if frequencies is None:
        return loaded
    weights.require_head(loaded)
    if not (old := loaded.frequencies):
        raise UserError(
            f"{loaded.origin} does not say which class frequencies its probabilities assume, so they cannot"
            " be changed. Leave the frequencies out, or give it a new head with `vit-jax fit`."
        )
    new = old.expecting(frequencies, loaded.labels or [*map(str, range(loaded.num_classes))], loaded.sigmoid)
    head, shift = loaded.params["head"], new.log_odds(loaded.sigmoid) - old.log_odds(loaded.sigmoid)
    head = head | {"bias": (head["bias"] + shift).astype(np.float32)}
    return dataclasses.replace(loaded, params=loaded.params | {"head": head}, frequencies=new)


def merging(loaded: Weights, merge_tokens: int | None) -> Weights:
    if merge_tokens is None:
        return loaded
    if "merge_tokens" not in loaded.spec.used_keys():
        raise UserError(f"The backbone {loaded.spec.family} cannot merge tokens. Leave out merge_tokens.")
    return dataclasses.replace(loaded, spec=loaded.spec.replace(merge_tokens=merge_tokens))


def resized(loaded: Weights, size: tuple[int, int]) -> Weights:
    """The weights for images of another size, with their position embeddings interpolated."""
    if size == loaded.preprocessing.size:
        return loaded
    preprocessing = dataclasses.replace(loaded.preprocessing, size=size)
    blank = jax.ShapeDtypeStruct((1, *size, preprocessing.channels), np.float32)
    shapes = _affordable(jax.eval_shape(Classifier(loaded.spec, 0).init, jax.random.key(0), blank))
    variables, _ = weights.adapt(loaded, shapes, loaded.spec, size)
    return dataclasses.replace(
        loaded, params=loaded.params | variables["params"], preprocessing=preprocessing
    )


def _affordable(shapes: Any) -> Any:
    limits.check_memory("The model", 4 * counting.count_params(shapes), "Use a smaller image size or head.")
    return shapes


def _highest(values: np.ndarray, count: int) -> list[int]:
    """The start of a stable sort from high to low, which sorts only what can be in it."""
    keys, last = -values, min(count, len(values)) - 1
    candidates = np.flatnonzero(~(keys > np.partition(keys, last)[last]))  # Unlike <=, this keeps NaN.
    return candidates[np.argsort(keys[candidates], kind="stable")[:count]].tolist()


class Model:
    """Weights on the default device. Images may be paths, PIL images or arrays."""

    def __init__(
        self, loaded: Weights, dtype: str = "float32", pixel_range: Sequence[float] | None = None
    ) -> None:
        self._trained, self._stated = loaded, tuple(pixel_range) if pixel_range else None
        if self._stated:
            preprocessing = dataclasses.replace(loaded.preprocessing, pixel_range=self._stated)
            loaded = dataclasses.replace(loaded, preprocessing=preprocessing)
        self.weights, self.dtype = loaded, precision.choose_dtype(dtype)
        self._module = loaded.module(Execution(self.dtype))
        self._logits = Program(precisely(self._module.execution, self._module.apply), _LESS)
        self._made: tuple[list[Any], Extractor] | None = None
        self._scores = jax.jit(lambda logits: loaded.scores(logits))  # The weights have no hash.
        self._is_told_of_module = False

    @functools.cached_property
    def module(self) -> Classifier:
        """The Flax module that these weights were made for."""
        self._is_told_of_module = True
        return self._module

    @property
    def params(self) -> dict[str, Any]:
        self._point_to_module()
        return self.weights.params

    @property
    def variables(self) -> dict[str, Any]:
        self._point_to_module()
        return self._variables

    @functools.cached_property
    def _variables(self) -> dict[str, Any]:
        return jax.device_put(self.weights.variables)

    def _point_to_module(self) -> None:
        """The arrays fit a model of the same name, which would compute another function without a word."""
        spec, was_told, self._is_told_of_module = self.weights.spec, self._is_told_of_module, True
        own = [f"{k}={getattr(spec, k)}" for k in spec.constants() if not spec.is_default(k)]
        if own and not was_told:
            log.warning(
                f"These weights need {', '.join(own)}, which a model from `create_model` may not have. Apply"
                " them with this object's `module`, or start from its `trainable()`."
            )

    @property
    def labels(self) -> list[str]:
        return list(self.weights.labels or map(str, range(self.weights.num_classes)))

    def at_size(self, image_size: int | tuple[int, int]) -> "Model":
        """This model for images of another size, given as pixels or as height and width."""
        height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
        loaded = resized(self._trained, (height, width))
        for caution in loaded.preprocessing.cautions(loaded.spec.unseen_edge((height, width))):
            log.warning(caution)
        return Model(loaded, self.dtype, self._stated)

    def trainable(
        self,
        num_classes: int | None = None,
        image_size: int | tuple[int, int] | None = None,
        *,
        execution: Execution | None = None,
        **changes: Any,
    ) -> tuple[Classifier, dict[str, Any]]:
        """A Flax module and its variables, for a training loop of one's own.

        Args:
          num_classes: For a new head of zeros, or 0 for none. None keeps the weights' own head.
          image_size: Pixels, or height and width. The position table is interpolated to it.
          execution: The precision, rematerialisation and attention path.
          changes: Model keys, such as `drop_path=0.1`.
        """
        loaded, preprocessing = self.weights, self.weights.preprocessing
        size = (image_size, image_size) if isinstance(image_size, int) else image_size or preprocessing.size
        check_range("num_classes", num_classes or 0, 0)
        limits.IMAGE_SIDE.check("image_size", max(size))
        keep_head = num_classes is None and bool(loaded.num_classes)
        inherited = loaded.spec.for_new_run().replace(pre_logits=loaded.spec.pre_logits if keep_head else 0)
        spec = inherited.replace(**changes)
        spec.check_used(changes)
        classes = loaded.num_classes if num_classes is None else num_classes
        module = Classifier(spec, classes, execution or Execution(), keep_head and loaded.segmentation)

        def create() -> Any:
            return module.init(jax.random.key(0), jnp.zeros((1, *size, preprocessing.channels)))

        shapes = _affordable(jax.eval_shape(create))
        variables, _ = weights.adapt(loaded, shapes, spec, size, keep_head, loaded.labels)
        given = trees.flatten(variables)
        new = jax.jit(lambda: {name: x for name, x in trees.flatten(create()).items() if name not in given})()
        return module, jax.device_put(trees.unflatten(given | new))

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
        return jax.device_get(self._logits(self._variables, pixels))

    def predict(self, pictures: Any, top: int = 5) -> list[list[dict[str, Any]]]:
        """For each image, its `top` classes as {index, label, probability}, the likeliest first.

        A head of numbers gives each as {index, label, value}, in its own order. A head of masks gives the
        `top` classes as {index, label, share}, by their share of the pixels.
        """
        return list(self._predictions(self.as_list(pictures), top, strict=True))

    def stream(self, pictures: Sequence[Any], top: int = 5) -> Generator[Any, None, None]:
        """`predict`, one image at a time. For an unreadable file it yields the error, and goes on."""
        return self._predictions(pictures, top, strict=False)

    def _predictions(self, items: Sequence[Any], top: int, strict: bool) -> Generator[Any, None, None]:
        check_range("top", top, 1)
        labels, predicts = self.labels, self.weights.predicts

        def entries(indices: Iterable[int], scores: np.ndarray) -> list[dict[str, Any]]:
            return [
                {"index": i, "label": labels[i], SCORE_NAMES[predicts]: float(scores[i])} for i in indices
            ]

        def tops(pictures: list[Any], outputs: np.ndarray) -> Iterable[list[dict[str, Any]]]:
            if predicts == "numbers":
                return (entries(range(len(labels)), row) for row in outputs)
            if predicts == "masks":
                found = (
                    np.bincount(x.ravel(), minlength=len(labels)) / x.size
                    for x in self._masks(pictures, outputs)
                )
                return (entries(_highest(shares, top), shares) for shares in found)
            scores = padded(self._scores, max(len(outputs), _BATCH_SIZE), outputs)
            return (entries(_highest(row, top), each) for row, each in zip(outputs, scores, strict=True))

        return self._each(items, strict, tops)

    def segment(self, pictures: Any) -> list[np.ndarray]:
        """For each image, uint8 [height, width] at its own size: each pixel's place in `labels`."""
        return list(self.stream_masks(self.as_list(pictures), strict=True))

    def stream_masks(self, pictures: Sequence[Any], strict: bool = False) -> Generator[Any, None, None]:
        """`segment`, as `stream` is `predict`."""
        if not self.weights.segmentation:
            raise UserError(
                f"{self.weights.origin or 'This model'} predicts no masks. Give it a head that does with"
                " `vit-jax fit --config.data.mask_key=...`."
            )
        return self._each(pictures, strict, self._masks)

    def _masks(self, pictures: list[Any], logits: np.ndarray) -> Iterator[np.ndarray]:
        for picture, own in zip(pictures, logits, strict=True):
            loaded = images.load_array(picture, self.weights.preprocessing.channels)
            yield enlarging.likeliest(own, images.size_of(loaded))

    def _each(
        self, items: Sequence[Any], strict: bool, finish: Callable[[list[Any], np.ndarray], Iterable[Any]]
    ) -> Generator[Any, None, None]:
        """For each image its error, or what `finish` makes of a batch's readable images and their outputs."""
        weights.require_head(self.weights, "images")
        left = iter(items)
        with self._outputs(items, LOGITS, strict) as batches:
            for outputs, errors in batches:
                readable = [item for error, item in zip(errors, left, strict=False) if not error]
                results = iter(finish(readable, outputs) if readable else ())
                yield from (error or next(results) for error in errors)

    def features(self, pictures: Any, layer: str = "pooled") -> np.ndarray:
        """What a layer gives for each image.

        "pooled" is the backbone's output and "pre_logits" the head's input, both [images, width]. "grid" is
        [images, rows, columns, width]. A block's name, such as "block_3", gives [images, tokens, width].
        """
        if layer in ("pooled", "pre_logits"):
            is_heads_input = layer == "pre_logits" and self.weights.num_classes
            self.weights.require("images", "features", *["head"] * bool(is_heads_input))
        with self._outputs(self.as_list(pictures), layer) as batches:
            return np.concatenate([features for features, _ in batches])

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

    def preprocessing_for(self, pictures: Sequence[Any]) -> Preprocessing:
        """With black and white for these images. A range that does not suit them is refused."""
        self.weights.require("images")
        return images.scaled_for(pictures, self._trained.preprocessing, self._stated)

    def _extractor(self) -> Extractor:
        """Of the variables as they are now, since a caller may have replaced some."""
        arrays = jax.tree.leaves(self._variables)
        if not self._made or list(map(id, arrays)) != list(map(id, self._made[0])):
            own = jax.device_put(self._variables)
            mesh = sharding.create_mesh(devices=list(jax.tree.leaves(own)[0].devices()))
            self._made = (
                arrays,
                Extractor(self._module, own, self.weights.preprocessing, mesh, _BATCH_SIZE, _LESS),
            )
        return self._made[1]

    def _outputs(self, items: Sequence[Any], layer: str | None, strict: bool = True) -> Any:
        batches = self._extractor().of_pictures(items, self.preprocessing_for(items), layer, strict)
        return contextlib.closing(batches)
