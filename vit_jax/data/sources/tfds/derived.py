"""Labels that are computed from a TFDS example's other features, named by `data.label_key`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class DerivedLabel:
    """Both functions work on one example, in NumPy."""

    features: tuple[str, ...]  # What `label` reads. Nested features are joined by "/": "objects/size".
    num_classes: int
    label: Callable[[dict[str, Any]], Any]  # Given {name in `features`: array}, returns the class.
    image: Callable[[np.ndarray], np.ndarray] | None = None  # uint8 [H, W, C] to the same.


def _band(value: float, edges: tuple[float, ...]) -> int:
    """The last edge that is strictly below `value`."""
    return int(np.searchsorted(edges, value, side="left")) - 1


def _clevr_count(example: dict[str, Any]) -> int:
    # Scenes have 3 to 10 objects. Those of CLEVR's own test split list none, and so have no label.
    return max(len(example["objects/size"]) - 3, -1)


def _clevr_distance(example: dict[str, Any]) -> int:
    depths = example["objects/pixel_coords"][:, 2]
    return _band(depths.min(), (0, 8, 8.5, 9, 9.5, 10)) if len(depths) else -1


def _kitti_distance(example: dict[str, Any]) -> int:
    vehicles = example["objects/type"] < 3  # Cars, vans and trucks.
    return _band(example["objects/location"][vehicles, 2].min(initial=1000), (-100, 8, 20, 999))


def _dsprites(feature: str, values: int) -> DerivedLabel:
    """Groups a factor's values into 16 classes. The stored pixels are 0 and 1."""
    return DerivedLabel(
        (feature,), 16, lambda example: example[feature] * 16 // values, image=lambda pixels: pixels * 255
    )


_REGISTRY = {
    "clevr_count": DerivedLabel(("objects/size",), 8, _clevr_count),
    "clevr_distance": DerivedLabel(("objects/pixel_coords",), 6, _clevr_distance),
    "kitti_distance": DerivedLabel(("objects/type", "objects/location"), 4, _kitti_distance),
    "dsprites_location": _dsprites("label_x_position", 32),
    "dsprites_orientation": _dsprites("label_orientation", 40),
}


def register(name: str, derived: DerivedLabel) -> None:
    _REGISTRY[name] = derived


def registered() -> dict[str, DerivedLabel]:
    """Every derived label, VTAB's included."""
    return dict(_REGISTRY)
