"""How a picture becomes model input outside training."""

import dataclasses
import math
import statistics
from collections.abc import Mapping
from typing import Any

from vit_jax import limits, migrations
from vit_jax.errors import UserError, check_choice, check_range

INTERPOLATIONS = ("bilinear", "bicubic", "area")


def check_pixel_range(values: tuple[float, ...] | None) -> None:
    if values and not (len(values) == 2 and -math.inf < values[0] < values[1] < math.inf):
        raise UserError(f"pixel_range is the values of black and white, as in 0,4095, not {values}.")


def check_scale(changes: Mapping[str, Any]) -> None:
    """For the `preprocess.*` keys. Weights keep whatever values they were trained with."""
    if wrong := [key for key in ("mean", "std") if max(map(abs, changes.get(key) or [0])) > 2]:
        scaled = (f"preprocess.{key}={','.join(f'{x / 255:.4g}' for x in changes[key])}" for key in wrong)
        raise UserError(
            f"preprocess.{' and '.join(wrong)} must be on the scale of pixels from 0 to 1, not from 0 to 255."
            f" Divide by 255: set {' '.join(scaled)}."
        )


WHOLE = {"resize": "squash", "crop_fraction": 1.0}  # Crops nothing away.


def check_whole(preprocessing: "Preprocessing") -> None:
    if any(getattr(preprocessing, key) != value for key, value in WHOLE.items()):
        raise UserError(
            "A mask is predicted for the whole image, so nothing may be cropped away. Leave out"
            " preprocess.resize and preprocess.crop_fraction."
        )


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How evaluation and prediction turn a picture into model input. It travels with the weights."""

    size: tuple[int, int] = (224, 224)  # Height and width.
    channels: int = 3
    # How evaluation resizes: `squash` ignores the aspect ratio, and `short_side` keeps it.
    resize: str = "squash"
    # The central share of each side that is kept, from 0.01 to 1. Images are first resized to `image_size /
    # crop_fraction`.
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"  # `bilinear`, `bicubic` or `area`. Antialiased, as in Pillow.
    mean: tuple[float, ...] = (0.5,)  # Subtracted from pixels in [0, 1]: one value, or one per channel.
    std: tuple[float, ...] = (0.5,)  # Pixels are then divided by this: one value, or one per channel.
    # Black and white in images of more than 8 bits. None takes the data set's, and () each file's usual ones.
    pixel_range: tuple[float, ...] | None = None
    # The offset of the central crop is rounded to the `nearest` pixel, as in torchvision and timm, or `down`,
    # as in transformers.
    crop_rounding: str = "nearest"

    def __post_init__(self) -> None:
        if len(self.size) != 2 or min(self.size) < 1:
            raise UserError(f"An image size is a positive height and width, not {self.size}.")
        limits.IMAGE_SIDE.check("The image size", max(self.size))
        check_range("channels", self.channels, 1)
        check_choice("resize", self.resize, ("squash", "short_side"))
        check_choice("interpolation", self.interpolation, INTERPOLATIONS)
        check_choice("crop_rounding", self.crop_rounding, ("nearest", "down"))
        check_range("crop_fraction", self.crop_fraction, 0.01, 1)
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channels):
                raise UserError(
                    f"The pixels' {name} has {len(values)} values, but the images have {self.channels} "
                    "channel(s). Give one value, or one a channel."
                )
        if not min(self.std) > 0:
            raise UserError(f"The pixels' std must be above 0, but is {self.std}.")
        check_pixel_range(self.pixel_range)

    def with_channels(self, channels: int) -> "Preprocessing":
        """For images with other channels. Each gets the mean and std of those that it stands in for."""
        if channels == self.channels:
            return self

        def spread(values: tuple[float, ...]) -> tuple[float, ...]:
            cycle = min(len(values), channels)
            shared = [statistics.fmean(values[first::cycle]) for first in range(cycle)]
            return tuple(shared[index % cycle] for index in range(channels if cycle > 1 else 1))

        return dataclasses.replace(self, channels=channels, mean=spread(self.mean), std=spread(self.std))

    def cautions(self, unseen: tuple[int, int] = (0, 0)) -> list[str]:
        """`unseen` is the model's `unseen_edge`."""
        caution = (
            f"Whole patches do not cover {self.size[0]}x{self.size[1]} images, so the last {unseen[0]} row(s)"
            f" and {unseen[1]} column(s) are never seen. Make image_size a multiple of the patch size."
        )
        return [caution] if any(unseen) else []

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Preprocessing":
        """From JSON, which has lists for tuples."""
        stored = migrations.preprocessing(stored)
        fields: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in stored.items()}
        return cls(**fields)
