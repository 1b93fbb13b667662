"""Plain descriptions of what to read and how to prepare it. Their fields are config keys."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SourceSpec:
    """The `data.*` keys."""

    source: str = "synthetic"
    data_dir: str | None = None  # Where TFDS keeps its data sets.
    # Which of the source's splits play each role, in TFDS's slicing syntax. None finds it by name.
    train_split: str | None = None
    validation_split: str | None = None
    test_split: str | None = None
    label_key: str | None = None  # The TFDS feature with the label, or the name of a derived label.
    fraction: float = 1.0  # A fixed random share of the training split.
    holdout: float = 0.1  # The share held out of training when a validation split has to be made.
    exclude: str | None = None  # A list of training examples to leave out, from `vit-jax data dedup`.
    skip_unreadable: bool = False
    # What `synthetic` generates, and what planning assumes without opening the source.
    num_classes: int | None = None
    num_examples: int | None = None
    channels: int | None = None  # None keeps an array's own; photos are RGB.
    multi_label: bool | None = None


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


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The `augment.*` keys: how one training view is made. The defaults change nothing."""

    # On the host.
    crop: str = "none"  # "none" is evaluation's resize; "inception"; "resize_crop" (BiT's); "pad" (shifts).
    min_area: float = 0.08  # inception
    crop_fraction: float = 0.875  # resize_crop: squash to size / crop_fraction, then crop at random
    padding: int = 4  # pad: pixels on each side
    interpolation: str = "bilinear"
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
