"""Labels that are computed from a TFDS example's other features, named by `data.label_key`."""

import dataclasses
import importlib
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


_REGISTRY: dict[str, DerivedLabel] = {}


def register(name: str, derived: DerivedLabel) -> None:
    _REGISTRY[name] = derived


def registered() -> dict[str, DerivedLabel]:
    """Every derived label, VTAB's included."""
    importlib.import_module("vit_jax.data.vtab")  # Which registers its own.
    return dict(_REGISTRY)
