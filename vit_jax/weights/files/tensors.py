"""A file's named tensors. Every complaint about them names the file and the tensor."""

import contextlib
import dataclasses
import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from vit_jax import faults, limits
from vit_jax.data import zips
from vit_jax.errors import UserError

Shape = tuple[int, ...]
LARGER_MACHINE = "Use a machine with more."

# A file that was cut or corrupted fails as it is opened, so these are the causes that remain.
_VARIANT = "It is a variant that vit-jax does not build"
_MISSING = f"{_VARIANT}, or only a part of a model was saved."
_MISSHAPEN = f"{_VARIANT}, or its tensors and settings come from different models."


class Tensors:
    """An importer takes each tensor once. One left over means a layer that we would silently skip."""

    def __init__(
        self,
        origin: str,
        arrays: Mapping[str, np.ndarray],
        prefix: str = "",
        in_file: Mapping[str, str] | None = None,
    ) -> None:
        self.origin = origin
        self.arrays = dict(arrays)
        self.prefix = prefix  # What the file's own names have in front.
        self.in_file = dict(in_file or {})  # The file's own names, where they differ by more than that.
        # The name and parameters of a linear layer beside the model, which may read it in any way.
        self.users_head: tuple[str, dict[str, np.ndarray]] | None = None

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    def first_of(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self), None)

    def holds(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.arrays)

    def under(self, prefix: str) -> "Tensors":
        inside = {name.removeprefix(prefix): x for name, x in self.arrays.items() if name.startswith(prefix)}
        return Tensors(self.origin, inside, self.prefix + prefix)

    def discard(self, pattern: str) -> None:
        self.arrays = {name: x for name, x in self.arrays.items() if not re.fullmatch(pattern, name)}

    def rename(self, pattern: str, replacement: str) -> None:
        new = {name: re.sub(pattern, replacement, name) for name in self.arrays}
        self.in_file = {new[name]: self._in_file(name) for name in new}
        self.arrays = {new[name]: x for name, x in self.arrays.items()}

    def count(self, pattern: str, first: int = 0) -> int:
        """How many layers there should be, going by the highest number that `pattern` captures."""
        numbers = [int(match[1]) for name in self.arrays if (match := re.match(pattern, name))]
        count = max(numbers) + 1 - first if numbers else 0
        limits.LAYERS.check(self.origin, count, "Check the numbers in its tensors' names.")
        return count

    def shape(self, name: str, ndim: int) -> Shape:
        shape = self._find(name).shape
        if len(shape) != ndim or 0 in shape:
            raise self.error(name, f"has shape {shape}, but should have {ndim} non-empty axes")
        return shape

    def rows(self, name: str) -> int:
        """The outputs of a linear layer that may be absent, or 0. It may be a 1x1 convolution."""
        return self.shape(name, 4 if self.arrays[name].ndim == 4 else 2)[0] if name in self else 0

    def take(self, name: str, *shapes: Shape) -> np.ndarray:
        """Removes a tensor that has one of `shapes`, give or take axes of length 1."""
        array = self._find(name)
        if all(_squeezed(array.shape) != _squeezed(shape) for shape in shapes):
            raise self.error(name, f"has shape {array.shape}, but the rest of the model needs {shapes[0]}")
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise self.error(
                name,
                f"holds {array.dtype}, not floating-point numbers",
                "Save the model from before it was quantised.",
            )
        array = array.astype(np.float32, copy=False)
        if not np.isfinite(array).all():
            raise self.error(
                name, "holds NaN or infinity", "If its training diverged, use an earlier checkpoint."
            )
        del self.arrays[name]
        return array

    def check_only(self, expected: Iterable[str]) -> None:
        """Refuses any other tensor. That tells more about a variant than the first one that it lacks."""
        expected = set(expected)
        if unknown := self.arrays.keys() - expected:
            absent = expected - self.arrays.keys()
            lacks = f" It lacks {self._some(absent)}." if absent else ""
            names = ",".join(sorted(map(self._in_file, unknown)))
            # A variant has its tensors in every block.
            is_stray = expected and not absent and not re.search(r"[./]\d", names)
            cure = f" If they change nothing, add #ignore={names} to the location." if is_stray else ""
            raise UserError(
                f"{self.origin} has tensors with no place in the model: {self._some(unknown)}.{lacks} "
                f"{_VARIANT}, and ignoring them would give wrong answers.{cure}"
            )

    def error(self, name: str, problem: str, advice: str = _MISSHAPEN) -> UserError:
        return UserError(f"{self.origin}: tensor {self._in_file(name)!r} {problem}. {advice}")

    def _in_file(self, name: str) -> str:
        return self.in_file.get(name, self.prefix + name)

    def _some(self, names: Iterable[str]) -> str:
        return some(sorted(map(self._in_file, names)), 3)

    def _find(self, name: str) -> np.ndarray:
        if name not in self:
            raise self.error(name, "is missing", _MISSING)
        return self.arrays[name]


def some(items: Sequence[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


# What a weights file holds, before any of it is chosen or read.


@dataclasses.dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    wrapper: str = ""  # The keys of the dicts around it, as in "checkpoint.state_dict.".


@dataclasses.dataclass(frozen=True)
class Listing:
    """A name starts with the keys of the dicts around it, so a wrapper is only one more prefix."""

    tensors: dict[str, Stored]
    # Every dict in a checkpoint, by the name that its items start with.
    dicts: dict[str, Mapping[Any, Any]] = dataclasses.field(default_factory=dict)
    header: Mapping[str, str] = dataclasses.field(default_factory=dict)  # The metadata of safetensors.


def of_arrays(arrays: Mapping[str, np.ndarray]) -> Listing:
    return Listing({name: Stored(array.shape, array.view) for name, array in arrays.items()})


def damaged(origin: str, tensor: str | None, detail: object) -> UserError:
    where = f" at tensor {tensor!r}" if tensor else ""
    return UserError(f"{origin} is truncated or damaged{where} ({detail}); fetch or save it again.")


@contextlib.contextmanager
def damage_named(origin: str, tensor: str | None = None) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (
        *zips.DAMAGE,
        pickle.UnpicklingError,
        TypeError,
        LookupError,
        AttributeError,
        RecursionError,
    ) as error:
        faults.check(error, origin)
        raise damaged(origin, tensor, error) from None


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
