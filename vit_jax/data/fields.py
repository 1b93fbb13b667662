"""The numbers that an example has beside its image and its label."""

import contextlib
import csv
import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vit_jax.components import Section
from vit_jax.errors import UserError

MASK = "mask"  # The field that `data.mask_key` fills.
PREFIX = "fields/"  # Before a field's name, among a store's rows and in prepared data.
_INT32 = np.iinfo(np.int32)


@dataclasses.dataclass(frozen=True)
class Field:
    shape: tuple[int, ...] = ()  # For one example. A mask has the size of its image instead.
    dtype: str = "float32"
    classes: tuple[str, ...] = ()  # A mask's.

    @classmethod
    def of(cls, name: str, values: Iterable[np.ndarray]) -> "Field":
        """What holds all of these arrays."""
        if name == MASK:
            return cls(dtype="uint8")
        forms = {(value.shape, value.dtype.kind in "biu" and _fits_int32(value)) for value in values}
        if len(shapes := sorted({shape for shape, _ in forms})) > 1:
            raise UserError(
                f"The field {name!r} has the shape {list(shapes[0])} for some images and {list(shapes[1])}"
                " for others. Pad its values to one shape."
            )
        return cls(shapes[0], "int32" if all(is_whole for _, is_whole in forms) else "float32")

    def cast(self, value: np.ndarray, what: str) -> np.ndarray:
        held = value.astype(self.dtype)
        if value.shape != self.shape or (self.dtype == "int32" and (held != value).any()):
            raise UserError(
                f"{what} is {value.dtype} {list(value.shape)}, but those read first were {self.dtype}"
                f" {list(self.shape)}. Give them all in one shape and type."
            )
        return held


def _fits_int32(value: np.ndarray) -> bool:
    return not value.size or _INT32.min <= int(value.min()) <= int(value.max()) <= _INT32.max


def numbers(value: Any) -> np.ndarray | None:
    """A copy as an array. None unless it is a number, or lists of numbers with one length."""
    with contextlib.suppress(ValueError):
        if (array := np.array(value)).dtype.kind in "buif":
            return array
    return None


def column(name: str, values: Sequence[Any]) -> np.ndarray:
    """Every example's value of one field. Masks that are still encoded stay so."""
    return np.array(values, object if name == MASK else Field.of(name, values).dtype)


def target_keys(spec: Section) -> tuple[str, ...]:
    """A name with a comma is quoted, as in a CSV file."""
    keys = next(csv.reader([spec.target_key or ""], skipinitialspace=True), [])
    return tuple(dict.fromkeys(key.strip() for key in keys if key.strip()))


def wanted(spec: Section) -> dict[str, str]:
    """The fields to read, each with its key in the source."""
    names = [*target_keys(spec), *spec.extra_fields, *[MASK] * bool(spec.mask_key)]
    return {name: (spec.mask_key or MASK) if name == MASK else name for name in names}


def assumed(spec: Section, classes: tuple[str, ...] = ()) -> dict[str, Field]:
    """Without the data, each is taken to be one number, or a mask with these classes."""
    return {name: Field((), "uint8", classes) if name == MASK else Field() for name in wanted(spec)}


def missing(spec: Section, name: str, present: Iterable[str] = ()) -> UserError:
    key = "target_key" if name in target_keys(spec) else "mask_key" if name == MASK else "extra_fields"
    has = f"It has: {listed}." if (listed := ", ".join(list(present)[:20])) else "It has no fields."
    has += " A name with a comma must be in double quotes." * (
        "," in (spec.target_key or "") and key == "target_key"
    )
    why = "the run reads" if key == "extra_fields" else f"data.{key} needs"
    return UserError(f"{spec.source} has no field {wanted(spec)[name]!r}, which {why}. {has}")


def target_names(fields: Mapping[str, Field], keys: Sequence[str]) -> tuple[str, ...]:
    """One for each number that `targets` gives."""
    sizes = {key: math.prod(fields[key].shape) for key in keys}
    return tuple(f"{key}[{n}]" if size > 1 else key for key, size in sizes.items() for n in range(size))


def target_key_for(names: Iterable[str]) -> str:
    """Undoes `target_names` and `target_keys`."""
    keys = dict.fromkeys(re.sub(r"\[\d+\]$", "", name) for name in names)
    return ",".join('"{}"'.format(key.replace('"', '""')) for key in keys)


def targets(values: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """float32 [batch, numbers]: some fields of a batch side by side, in NumPy or in JAX."""
    parts = [values[key].reshape(len(values[key]), -1).astype(np.float32) for key in keys]
    return parts[0].__array_namespace__().concatenate(parts, axis=1)


def stacked(examples: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """Several examples' fields as a batch."""
    return {
        name: column(name, [each[name] for each in examples]) for name in (examples[0] if examples else ())
    }


def at(arrays: Mapping[str, np.ndarray], rows: Any) -> dict[str, Any]:
    return {name: array[rows] for name, array in arrays.items()}


def as_bytes(values: Mapping[str, Any]) -> bytes:
    """For a checksum. That of the masks is in their `Classes`."""
    return b"".join(value.tobytes() for name, value in values.items() if name != MASK)


def described(arrays: Mapping[str, np.ndarray]) -> dict[str, Field]:
    """The fields of arrays with a row for each example."""
    return {
        name: Field(dtype="uint8") if name == MASK else Field(array.shape[1:], array.dtype.name)
        for name, array in arrays.items()
    }


def as_rows(values: Mapping[str, Any]) -> dict[str, Any]:
    return {PREFIX + name: value for name, value in values.items()}


def from_rows(rows: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(PREFIX): value for name, value in rows.items() if name.startswith(PREFIX)}
