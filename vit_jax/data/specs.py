"""Plain descriptions of what to read and how to prepare it. Their fields are config keys."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from vit_jax.errors import UserError, check_choice, check_range

INTERPOLATIONS = ("bilinear", "bicubic", "area")


def _check_pixel_range(values: tuple[float, ...] | None) -> None:
    if values and not (len(values) == 2 and -math.inf < values[0] < values[1] < math.inf):
        raise UserError(f"pixel_range is the values of black and white, as in 0,4095, not {values}.")


@dataclasses.dataclass(frozen=True)
class SourceSpec:
    """The `data.*` keys."""

    source: str = "synthetic"
    data_dir: str | None = None  # Where TFDS keeps its data sets.
    # Which of the source's splits play each role, in TFDS's slicing syntax. None finds it by name.
    train_split: str | None = None
    validation_split: str | None = None
    test_split: str | None = None
    label_key: str | None = None  # A TFDS feature or derived label, or a table's columns with commas between.
    fraction: float = 1.0  # A fixed random share of the training split.
    holdout: float = 0.1  # The share held out of training when a validation split has to be made.
    exclude: str | None = None  # A list of training examples to leave out, from `vit-jax data dedup`.
    skip_unreadable: bool = False
    # What `synthetic` generates, and what planning assumes without opening the source.
    num_classes: int | None = None
    num_examples: int | None = None
    channels: int | None = None  # None keeps an array's own; photos are RGB.
    multi_label: bool | None = None
    max_labels: int = 32  # The most that one example of a multi-label TFDS data set may have.
    shuffle_buffer: int | None = None  # Examples a host, for TFRecord. None holds 2 GiB of them.
    shuffle: str = "auto"  # "full", or "blocks" of neighbouring records, which is auto for large ArrayRecord.
    # What a table leaves open. None works it out, and refuses if there is doubt.
    image_key: str | None = None  # The column that names the images.
    image_dir: str | None = None  # The folder that they are in, relative to the table.
    split_key: str | None = None  # The column with each row's split, or "none".
    label_separator: str | None = None  # Between the labels in one cell: any text, "space" or "none".
    unlabelled: str = "refuse"  # Examples labelled nan, -1 or the like: "skip" them, or "keep" the class.
    layout: str = "auto"  # "plain" takes the names of folders and columns literally.
    pixel_range: tuple[float, ...] | None = None  # Black and white, beyond 8 bits. None measures them.

    def __post_init__(self) -> None:
        if not 0 < self.fraction <= 1:
            raise UserError(f"data.fraction must be above 0 and at most 1, but is {self.fraction}.")
        if not 0 <= self.holdout < 1:
            raise UserError(f"data.holdout must be at least 0 and below 1, but is {self.holdout}.")
        check_choice("data.shuffle", self.shuffle, ("auto", "full", "blocks"))
        check_choice("data.unlabelled", self.unlabelled, ("refuse", "skip", "keep"))
        check_choice("data.layout", self.layout, ("auto", "plain"))
        if self.label_separator == "":
            raise UserError('data.label_separator is empty. Give some text, "space" or "none".')
        _check_pixel_range(self.pixel_range)
        check_range("data.num_classes", self.num_classes or 0, 0)
        for name in ("num_examples", "channels", "max_labels", "shuffle_buffer"):
            if (value := getattr(self, name)) is not None:
                check_range(f"data.{name}", value, 1)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How evaluation and prediction turn a picture into model input. It travels with the weights."""

    size: tuple[int, int] = (224, 224)  # Height and width.
    channels: int = 3
    resize: str = "squash"  # "squash" ignores the aspect ratio; "short_side" keeps it.
    crop_fraction: float = 1.0  # Resize to size / crop_fraction, then take the centre.
    interpolation: str = "bilinear"  # Or "bicubic", "area". Antialiased, as Pillow's.
    mean: tuple[float, ...] = (0.5,)  # Of pixels in [0, 1]: one value, or one a channel.
    std: tuple[float, ...] = (0.5,)
    # Black and white in images of more than 8 bits. None takes the data set's, and () each file's usual ones.
    pixel_range: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if len(self.size) != 2 or min(self.size) < 1:
            raise UserError(f"An image size is a positive height and width, not {self.size}.")
        check_range("channels", self.channels, 1)
        check_choice("resize", self.resize, ("squash", "short_side"))
        check_choice("interpolation", self.interpolation, INTERPOLATIONS)
        check_range("crop_fraction", self.crop_fraction, 0.01, 1)
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channels):
                raise UserError(
                    f"The pixels' {name} has {len(values)} values, but the images have {self.channels} "
                    "channel(s). Give one value, or one a channel."
                )
        if not min(self.std) > 0:
            raise UserError(f"The pixels' std must be above 0, but is {self.std}.")
        _check_pixel_range(self.pixel_range)

    def cautions(self, unseen: tuple[int, int] = (0, 0)) -> list[str]:
        """Settings that run, but are seldom meant. `unseen` is the model's `unseen_edge`."""
        found = []
        if max(map(abs, (*self.mean, *self.std))) > 2:
            found.append(
                f"preprocess.mean={self.mean} and std={self.std} apply to pixels from 0 to 1. If they are on"
                " the scale from 0 to 255, divide them by 255."
            )
        if any(unseen):
            found.append(
                f"Whole patches do not cover {self.size[0]}x{self.size[1]} images, so the last {unseen[0]}"
                f" row(s) and {unseen[1]} column(s) are never seen. Make image_size a multiple of the patch"
                " size."
            )
        return found

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Preprocessing":
        """From JSON, which has lists for tuples."""
        fields: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in stored.items()}
        # Weights that were stored without the key were trained on each file's usual range.
        return cls(**{"pixel_range": (), **fields})


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The `augment.*` keys: how one training view is made. The defaults change nothing."""

    # On the host.
    crop: str = "none"  # "none" is evaluation's resize; "inception"; "resize_crop" (BiT's); "pad" (shifts).
    min_area: float = 0.08  # inception
    crop_fraction: float = 0.875  # resize_crop: squash to size / crop_fraction, then crop at random
    padding: int = 4  # pad: pixels on each side
    interpolation: str = "bilinear"
    antialias_above: float = 3.0  # A random crop that shrinks by more than this factor is antialiased.
    randaugment_ops: int = 0
    randaugment_magnitude: float = 10.0
    randaugment_std: float = 0.0
    randaugment_style: str = "big_vision"  # Or "timm", as DeiT uses it.
    repeats: int = 1  # Repeated augmentation: differently augmented copies of each image in a batch.
    fast_decode: bool = False  # Decode large JPEGs at reduced scale. Faster, but changes pixels.

    # On the device.
    flip: bool = False
    jitter: float = 0.0  # Probability, as are greyscale, blur, solarise and erase.
    jitter_strength: tuple[float, ...] = (0.4, 0.4, 0.2, 0.1)  # Brightness, contrast, saturation, hue.
    greyscale: float = 0.0
    blur: float = 0.0
    blur_sigma: tuple[float, ...] = (0.1, 2.0)
    solarise: float = 0.0
    erase: float = 0.0
    mixup: float = 0.0  # Beta's alpha, as is cutmix.
    cutmix: float = 0.0
    cutmix_share: float = 0.5  # Of batches, when both are on.

    def __post_init__(self) -> None:
        check_choice("augment.crop", self.crop, ("none", "inception", "resize_crop", "pad"))
        check_choice("augment.interpolation", self.interpolation, INTERPOLATIONS)
        check_choice("augment.randaugment_style", self.randaugment_style, ("big_vision", "timm"))
        for name in ("flip", "fast_decode"):
            check_choice(f"augment.{name}", getattr(self, name), (False, True))
        for name in ("jitter", "greyscale", "blur", "solarise", "erase", "cutmix_share"):
            check_range(f"augment.{name}", getattr(self, name), 0, 1)
        for name in ("padding", "randaugment_ops", "randaugment_std", "mixup", "cutmix"):
            check_range(f"augment.{name}", getattr(self, name), 0)
        for name in ("repeats", "antialias_above"):
            check_range(f"augment.{name}", getattr(self, name), 1)
        check_range("augment.min_area", self.min_area, 0.001, 1)
        check_range("augment.crop_fraction", self.crop_fraction, 0.01, 1)
        check_range("augment.randaugment_magnitude", self.randaugment_magnitude, 0, 30)
        if len(self.jitter_strength) != 4 or min(self.jitter_strength) < 0 or self.jitter_strength[3] > 0.5:
            raise UserError(
                "augment.jitter_strength is brightness, contrast, saturation and hue: four values from 0, "
                f"with hue at most 0.5, not {self.jitter_strength}."
            )
        if len(self.blur_sigma) != 2 or not 0 < self.blur_sigma[0] <= self.blur_sigma[1]:
            raise UserError(f"augment.blur_sigma is a positive (lowest, highest), not {self.blur_sigma}.")

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)
