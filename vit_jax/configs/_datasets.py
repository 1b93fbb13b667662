"""The data sets that the papers' recipes use, and the usual ways to crop them."""

from collections.abc import Iterable
from typing import NamedTuple

from ml_collections import ConfigDict

from vit_jax.errors import check_choice


class Dataset(NamedTuple):
    title: str
    source: str  # Empty if the user has to give it.
    num_classes: int
    num_examples: int
    development: int  # The percentage of the training data on which settings are compared.
    test_split: str | None = "test"
    multi_label: bool | None = False


DATASETS = {
    # ImageNet's test labels are not public, so its validation split is what everyone reports.
    "imagenet": Dataset("ImageNet", "tfds:imagenet2012", 1000, 1_281_167, 1, "validation"),
    "imagenette": Dataset("Imagenette", "tfds:imagenette/160px-v2", 10, 9_469, 0, "validation"),
    "imagenet21k": Dataset("ImageNet-21k", "", 21_843, 14_200_000, 0, None, True),
    "jft": Dataset("JFT-300M", "", 18_291, 303_000_000, 0, None, True),
    "cifar10": Dataset("CIFAR-10", "tfds:cifar10", 10, 50_000, 2),
    "cifar100": Dataset("CIFAR-100", "tfds:cifar100", 100, 50_000, 2),
    "pets": Dataset("Oxford-IIIT Pets", "tfds:oxford_iiit_pet", 37, 3_680, 10),
    "flowers": Dataset("Oxford Flowers-102", "tfds:oxford_flowers102", 102, 1_020, 10),
    # Any source, with its splits found by name. Plans take it to be as large as ImageNet.
    "own": Dataset("your data", "", 1000, 1_281_167, 0, None, None),
}
_HELD_OUT = 51_200  # Of a large set, as big_vision holds out of ImageNet-21k.


def use(config: ConfigDict, name: str, choices: Iterable[str]) -> Dataset:
    check_choice("dataset", name, choices)
    dataset = DATASETS[name]
    config.data.update(
        source=dataset.source,
        test_split=dataset.test_split,
        num_classes=dataset.num_classes,
        num_examples=dataset.num_examples,
        multi_label=dataset.multi_label,
    )
    if dataset.multi_label:
        config.data.holdout = round(_HELD_OUT / dataset.num_examples, 5)
    return dataset


def development_split(name: str) -> dict[str, str]:
    """The settings that take a validation split from the end of the training split, as the papers do."""
    if not (share := DATASETS[name].development):
        return {}
    return {"data.train_split": f"train[:{100 - share}%]", "data.validation_split": f"train[{100 - share}%:]"}


def usual_crops(config: ConfigDict, min_area: float = 0.08) -> None:
    """Random crops and flips to train, and the central 224 of a short side of 256 to evaluate.

    torchvision's crops take at least 8% of the area, and big_vision's 5%.
    """
    config.augment.update(crop="inception", min_area=min_area, flip=True)
    config.preprocess.update(resize="short_side", crop_fraction=0.875)


def imagenet_statistics(config: ConfigDict) -> None:
    config.preprocess.update(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
