"""What to read and how to prepare it. The fields of these classes are config keys."""

import dataclasses

from vit_jax.data.augment.spec import Augmentation
from vit_jax.data.preprocessing import INTERPOLATIONS, Preprocessing, check_pixel_range
from vit_jax.errors import UserError, check_choice, check_range

__all__ = ["INTERPOLATIONS", "Augmentation", "Preprocessing", "SourceSpec"]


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
        check_pixel_range(self.pixel_range)
        check_range("data.num_classes", self.num_classes or 0, 0)
        for name in ("num_examples", "channels", "max_labels", "shuffle_buffer"):
            if (value := getattr(self, name)) is not None:
                check_range(f"data.{name}", value, 1)
