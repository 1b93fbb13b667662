"""What a weights file holds, before any of it is chosen or read."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping

import numpy as np


@dataclasses.dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    wrapper: str = ""  # The keys of the dicts around it, as in "checkpoint.state_dict.".


@dataclasses.dataclass(frozen=True)
class Listing:
    """A name starts with the keys of the dicts around it, so a wrapper is only one more prefix."""

    tensors: dict[str, Stored]
    strings: dict[str, str] = dataclasses.field(default_factory=dict)


def of_arrays(arrays: Mapping[str, np.ndarray]) -> Listing:
    return Listing({name: Stored(array.shape, array.view) for name, array in arrays.items()})


def parts(name: str) -> list[str]:
    """PyTorch joins names with dots, and Flax with slashes."""
    return [part for part in re.split(r"[./]", name) if part]


def shared_start(*names: str) -> str:
    """The whole parts that all of `names` start with, and the separator after them."""
    return re.sub(r"[^./]*$", "", os.path.commonprefix(names))  # noqa: RUF071 (These are not paths.)


def dotted(name: str) -> str:
    """With a dot on each side of each part, so that a match of text is a match of whole parts."""
    return "".join(f".{part}" for part in parts(name)) + "."


def has_word(name: str, words: str) -> bool:
    """Whether `name` has one of `words` ("a|b"). "ema" is in model_ema and modelEMA, but not in schema."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", spaced))
