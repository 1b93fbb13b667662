"""What an augmentation subclasses: `Crop`, `HostOperation` or `DeviceOperation`."""

import abc
import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image

from vit_jax.components import is_external
from vit_jax.data import images, masks, parallel
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.errors import UserError, blamed

Arrays = np.ndarray | Sequence[np.ndarray]


class Operation:
    """The fields of a subclass's `Config` become `augment.*` keys, and their values are in `self.config`."""

    @dataclasses.dataclass(frozen=True)
    class Config:
        pass

    name = ""  # As the config names it.

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def is_on(self) -> bool:
        return True

    @property
    def is_built_in(self) -> bool:
        return not is_external(self.name)

    @property
    def carries_masks(self) -> bool:
        """A subclass does by a method `on_mask`: `__call__` for a uint8 [H, W] mask, with the same draws."""
        return hasattr(self, "on_mask")

    def check_size(self, size: tuple[int, ...]) -> None:
        """Raises `UserError` if it cannot work on a view of this height and width."""

    @property
    def _stream(self) -> int:
        """Randomness goes by name and not by place, so that adding an operation changes no other's."""
        return zlib.crc32(self.name.encode())

    def _for(self: Any, array: Any) -> Any:
        return self.on_mask if array.ndim == 2 else self

    def _refusal(self, wanted: str, result: Any) -> UserError:
        is_array = hasattr(result, "dtype") and hasattr(result, "shape")
        found = f"{result.dtype} {list(result.shape)}" if is_array else type(result).__name__
        return UserError(f"The augmentation {self.name} must return {wanted}, but returned {found}.")


class DeviceOperation(Operation, abc.ABC):
    """Runs inside the training step."""

    normalised = False  # Whether it takes the image after the mean and std are applied, and so runs last.

    @abc.abstractmethod
    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        """One float32 [H, W, C] image in [0, 1], to another of the same shape and type."""

    def on_array(self, key: jax.Array, image: jax.Array) -> jax.Array:
        """For an image, or for a mask, which has no axis of channels."""
        with blamed(f"The augmentation {self.name}", self):
            result = self._for(image)(jax.random.fold_in(key, np.uint32(self._stream)), image)
        if (getattr(result, "dtype", None), getattr(result, "shape", None)) != (image.dtype, image.shape):
            raise self._refusal(f"{image.dtype} {list(image.shape)}, as it was given", result)
        return result


class OnHost(Operation):
    """Runs on uint8 images: as a Python function, unless it has a form in TensorFlow."""

    in_graph: Any = None  # (pixels, target, seed) -> pixels
    while_decoding: Any = None  # For a crop that can spare the decoder the rest of a JPEG.

    def takes_arrays(self, shape: tuple[int, ...], target: Preprocessing) -> bool:
        """Whether `on_arrays` serves a source whose images have this shape."""
        return not self.in_graph

    def on_arrays(self, batch: Arrays, target: Preprocessing, seeds: np.ndarray) -> np.ndarray:
        def one(row: int) -> np.ndarray:
            return self.on_array(images.to_array(batch[row], target.channels), target, seeds[row])

        return np.stack(list(parallel.map_ahead(one, range(len(batch)))))

    def on_array(self, image: np.ndarray, target: Preprocessing, seed: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _called(self, image: np.ndarray, seed: np.ndarray) -> Any:
        rng = np.random.default_rng([*seed.tolist(), self._stream])
        with blamed(f"The augmentation {self.name}", self):
            result = self._for(image)(
                rng, image.copy()
            )  # The data set and the other views keep their pixels.
        result = np.asarray(result) if isinstance(result, Image.Image) else result
        return np.atleast_3d(result) if isinstance(result, np.ndarray) and image.ndim == 3 else result


class HostOperation(OnHost, abc.ABC):
    """Runs after the crop, on several threads at once."""

    @abc.abstractmethod
    def __call__(self, rng: np.random.Generator, image: np.ndarray) -> images.Picture:
        """One uint8 [H, W, C] image, to an array or a Pillow image of the same shape and type."""

    def on_array(self, image: np.ndarray, target: Preprocessing, seed: np.ndarray) -> np.ndarray:
        result = self._called(image, seed)
        if not isinstance(result, np.ndarray) or (result.dtype, result.shape) != (image.dtype, image.shape):
            raise self._refusal(f"uint8 {list(image.shape)}, as it was given", result)
        return result


class Crop(OnHost, abc.ABC):
    """Runs first, on several threads at once."""

    @abc.abstractmethod
    def __call__(self, rng: np.random.Generator, image: np.ndarray) -> images.Picture:
        """The whole uint8 [H, W, C] image, to a part of any size. That is then resized to the view's."""

    def on_array(self, image: np.ndarray, target: Preprocessing, seed: np.ndarray) -> np.ndarray:
        part = self._called(image, seed)
        is_image = isinstance(part, np.ndarray) and part.dtype == np.uint8 and part.size
        if not is_image or part.shape[2:] != image.shape[2:]:
            shape = ", ".join(["height", "width", *map(str, image.shape[2:])])
            raise self._refusal(f"uint8 [{shape}] with at least one pixel", part)
        fit = masks.fit if image.ndim == 2 else images.fit
        return fit(part, dataclasses.replace(target, resize="squash", crop_fraction=1.0))
