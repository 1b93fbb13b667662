"""The built-in crops and host operations."""

import dataclasses
import math
from typing import Annotated, Any, Literal

import numpy as np

from vit_jax import limits
from vit_jax.components import Between
from vit_jax.data import images, masks
from vit_jax.data.augment import crops
from vit_jax.data.augment.base import Arrays, OnHost
from vit_jax.data.libraries import tf
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.errors import UserError

Tensor = Any


class NoCrop(OnHost):
    """Evaluation's resize."""

    carries_masks = True

    def in_graph(self, pixels: Tensor, target: Preprocessing, seed: Tensor) -> Tensor:
        return crops.fit(pixels, target)

    def takes_arrays(self, shape: tuple[int, ...], target: Preprocessing) -> bool:
        return images.is_prepared(shape, target)

    def on_arrays(self, batch: Arrays, target: Preprocessing, seeds: np.ndarray) -> np.ndarray:
        return batch if isinstance(batch, np.ndarray) else np.stack([images.fit(x, target) for x in batch])


class Pad(NoCrop):
    """Shifts the image."""

    @dataclasses.dataclass(frozen=True)
    class Config:
        # Pixels added on each side before a random crop.
        padding: Annotated[int, Between(0), limits.IMAGE_SIDE] = 4

    def in_graph(self, pixels: Tensor, target: Preprocessing, seed: Tensor) -> Tensor:
        padding, (height, width) = self.config.padding, target.size
        sides, fill = [[padding] * 2] * 2 + [[0, 0]], masks.IGNORED if crops.is_mask(pixels) else 0
        padded = tf.pad(super().in_graph(pixels, target, seed), sides, constant_values=fill)
        return crops.random_window(padded, (height + 2 * padding, width + 2 * padding), target.size, seed)

    def on_arrays(self, batch: Arrays, target: Preprocessing, seeds: np.ndarray) -> np.ndarray:
        pixels, padding = super().on_arrays(batch, target, seeds), self.config.padding
        sides = (side + 2 * padding for side in pixels.shape[1:3])
        limits.check_memory("The padded batch", len(pixels) * math.prod(sides), "Lower augment.padding.")
        padded = np.pad(pixels, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, pixels.shape[1:], axis=(1, 2, 3))
        top, left = (seeds % (2 * padding + 1)).T
        return windows[np.arange(len(pixels)), top, left, 0]


class _Resizing(OnHost):
    carries_masks = True

    @dataclasses.dataclass(frozen=True)
    class Config:
        interpolation: Literal["bilinear", "bicubic", "area"] = "bilinear"  # How crops are resized.
        # A crop that shrinks by more than this factor is antialiased.
        antialias_above: Annotated[float, Between(1)] = 3.0

    @classmethod
    def unused_keys(cls, config: Any) -> dict[str, str]:
        return {"antialias_above": "augment.interpolation=bilinear"} if config.interpolation == "area" else {}

    def resized(self, pixels: Tensor, size: tuple[int, int]) -> Tensor:
        return crops.resize(pixels, size, self.config.interpolation, self.config.antialias_above)


class Inception(_Resizing):
    """A box of random area and aspect ratio."""

    @dataclasses.dataclass(frozen=True)
    class Config(_Resizing.Config):
        min_area: Annotated[float, Between(0.001, 1)] = 0.08  # The smallest share of the image in a crop.
        max_area: Annotated[float, Between(0.001, 1)] = 1.0  # The largest share of the image in a crop.

        def __post_init__(self) -> None:
            if self.min_area > self.max_area:
                raise UserError(f"augment.min_area={self.min_area} is above max_area={self.max_area}.")

    @property
    def _area(self) -> tuple[float, float]:
        return self.config.min_area, self.config.max_area

    def in_graph(self, pixels: Tensor, target: Preprocessing, seed: Tensor) -> Tensor:
        return self.resized(crops.inception_crop(pixels, self._area, target.size, seed), target.size)

    def while_decoding(self, example: Any, whole: Any, target: Preprocessing, seed: Any, **how: bool) -> Any:
        return self.resized(crops.decode_crop(self._area, example, whole, target, seed, **how), target.size)


class ResizeCrop(_Resizing):
    """BiT's: squashes to size / crop_fraction, then crops at random."""

    @dataclasses.dataclass(frozen=True)
    class Config(_Resizing.Config):
        crop_fraction: Annotated[float, Between(0.01, 1)] = 0.875  # The share of each side that is kept.

    def in_graph(self, pixels: Tensor, target: Preprocessing, seed: Tensor) -> Tensor:
        larger = images.enlarged(target.size, self.config.crop_fraction)
        return crops.random_window(self.resized(pixels, larger), larger, target.size, seed)


class RandAugment(OnHost):
    @dataclasses.dataclass(frozen=True)
    class Config:
        # Operations per image. 0 turns RandAugment off.
        randaugment_ops: Annotated[int, Between(0), limits.REPEATS] = 0
        randaugment_magnitude: Annotated[float, Between(0, 30)] = 10.0  # The strength of the operations.
        # The standard deviation of noise on that strength.
        randaugment_std: Annotated[float, Between(0)] = 0.0
        # Whose form of RandAugment to use. DeiT uses timm's.
        randaugment_style: Literal["big_vision", "timm"] = "big_vision"
        fast_randaugment: Literal[False, True] = False  # Has no effect, since RandAugment is always compiled.

    @classmethod
    def unused_keys(cls, config: Any) -> dict[str, str]:
        settings = ("randaugment_magnitude", "randaugment_std", "randaugment_style", "fast_randaugment")
        return {} if config.randaugment_ops else dict.fromkeys(settings, "augment.randaugment_ops=2")

    @property
    def is_on(self) -> bool:
        return bool(self.config.randaugment_ops)

    def in_graph(self, pixels: Tensor, target: Preprocessing, seed: Tensor) -> Tensor:
        from vit_jax.data.augment import randaugment  # It imports TensorFlow.

        return randaugment.apply(pixels, self.config, target, seed + 1)
