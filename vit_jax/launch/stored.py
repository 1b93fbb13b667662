"""Dataclasses from the JSON that they were saved as, with every value's type checked."""

import dataclasses
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")


def rebuild(kind: type[T], saved: dict[str, Any]) -> T:
    """Raises `TypeError` for a key that is missing, unknown or of the wrong type."""
    hints = typing.get_type_hints(kind)
    fields = {}
    for name, value in saved.items():
        hint = hints.get(name)
        if isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(value, dict):
            value = rebuild(hint, value)
        elif hint is None or not _fits(value, hint):
            raise TypeError(f"its {name!r} is not valid")
        fields[name] = value
    return kind(**fields)


def _fits(value: Any, hint: Any) -> bool:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return any(_fits(value, option) for option in inner)
    if origin in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, origin) and all(_fits(item, inner[-1]) for item in items)
    return isinstance(value, int | float if hint is float else hint)
