"""Every config key, with its type and default, and how what a user typed becomes a value of that type.

Most keys are the fields of the dataclass that uses them.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
import math
import numbers
import os
import re
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from flax import traverse_util
from ml_collections import ConfigDict, FieldReference

from vit_jax import components, limits, precision
from vit_jax.components import Between, Count, Key, Kind, Section, as_tuples, keys_of
from vit_jax.data.specs import Augmentation, Preprocessing, SourceSpec
from vit_jax.errors import UserError, check_choice, check_range, unknown_key
from vit_jax.evaluation.built_in import EvaluatorsSpec
from vit_jax.models import ModelSpec
from vit_jax.models.execution import ATTENTION_PATHS, REMAT_POLICIES
from vit_jax.objectives import ObjectiveSpec
from vit_jax.training.loop_spec import LoopSpec
from vit_jax.training.optimizers import OptimizerSpec
from vit_jax.training.schedules import ScheduleSpec
from vit_jax.training.sharding import MeshSpec

_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "text",
    Any: "a number, text, True, False, None or a list of those",
}
# Infinity turns these off.
_LIMITS = ("optimizer.clip_norm", "checkpoint_minutes", "augment.antialias_above")


@dataclasses.dataclass(frozen=True)
class TopLevel:
    # Seeds the initial weights, the order of the data and every augmentation.
    seed: Annotated[int, Between(0, 2**31 - 1)] = 0
    image_size: object = 224  # Pixels, or height and width as in `224x320`.
    batch_size: Annotated[Count, limits.BATCH] = 512  # Images per step, over all devices.
    # Gradient accumulation: images that go through the model at once, over all devices.
    microbatch_size: Annotated[int, Between(0)] | None = None
    # The length of the run, in passes over the training data.
    epochs: Annotated[float, Between(0)] | None = None
    # The length of the run in steps. It wins over `epochs`.
    total_steps: Annotated[int, Between(0)] | None = None
    init_from: str | None = None  # Weights to start from. See docs/weights.md.
    keep_head: bool = False  # Keep the classifier of `init_from` instead of making a new one.
    # Start from the head that `vit-jax fit` would give, not zeros. See docs/fitting.md.
    fit_head: bool = False
    # Fit the head again after the last step. None does so if `fit_head` is set and the classes are balanced,
    # by `objective.class_weights` or `data.sampling`.
    refit_head: bool | None = None
    need_validation: bool = False  # Hold a validation split out of training if the source has none.
    allow_changes: bool = False  # Resume although the recipe has changed.

    def __post_init__(self) -> None:
        for name, key in keys_of(TopLevel).items():
            components.check(name, key.hint, getattr(self, name))


@dataclasses.dataclass(frozen=True)
class _ModelName:
    name: str | None = "B/16"  # The model's name in the papers. None takes the model of `init_from`.


@dataclasses.dataclass(frozen=True)
class About:
    """The `about.*` keys: where a recipe comes from. They change nothing."""

    summary: str = ""  # What the config is.
    source: str = ""  # Where its values come from.
    # Others' result for exactly this recipe, ending in a checksum of the recipe. Empty if any key is assumed.
    published: str = ""
    assumed: tuple[str, ...] = ()  # The keys whose values no source gives.
    # Says that the recipe has not been rerun at its scale, as is true of every paper's recipe here.
    status: str = ""


@dataclasses.dataclass(frozen=True)
class ExecutionSpec:
    """The `execution.*` keys."""

    # The precision of computation: `auto`, `fastest`, `float32`, `bfloat16`, `bfloat16_matmul` or `int8`.
    # `auto` is bfloat16 on accelerators that have it, and otherwise float32. `fastest` also uses
    # `bfloat16_matmul` on a CPU with bfloat16 instructions. Parameters stay float32. See
    # docs/performance.md#precision.
    dtype: str = "auto"
    # What the backward pass recomputes: `none`, all but the `matmuls`, or the `full` block.
    remat: str = "none"
    scan: bool = False  # Compile one block and loop over it.
    attention: str = "auto"  # The implementation of attention: `auto`, `plain`, `pallas` or `cudnn`.

    def __post_init__(self) -> None:
        check_choice("execution.dtype", self.dtype, precision.DTYPES)
        check_choice("execution.remat", self.remat, REMAT_POLICIES)
        check_choice("execution.attention", self.attention, ("auto", *ATTENTION_PATHS))


@dataclasses.dataclass(frozen=True)
class MonitorSpec:
    """The `monitor.*` keys, for self-supervised runs."""

    # Training features to keep for the kNN monitor and the collapse measures. 0 turns both off.
    queue_size: int = 0
    every: int = 50  # Steps between the monitor's measurements, at least 1.
    queries: int = 2048  # Held-out images that the kNN scores, at least 1.
    neighbours: int = 200  # Neighbours that vote in the kNN, at least 1.
    temperature: float = 0.07  # The temperature of their votes, at least 0.001.
    gradients: bool = False  # Log the largest gradients of the first and last layers at every step.

    def __post_init__(self) -> None:
        for name, low in dict(queue_size=0, every=1, queries=1, neighbours=1, temperature=1e-3).items():
            check_range(f"monitor.{name}", getattr(self, name), low)


SECTIONS: dict[str, type] = {
    "data": SourceSpec,
    "augment": Augmentation,
    "objective": ObjectiveSpec,
    "optimizer": OptimizerSpec,
    "schedule": ScheduleSpec,
    "mesh": MeshSpec,
    "execution": ExecutionSpec,
    "monitor": MonitorSpec,
    "evaluators": EvaluatorsSpec,
}
# Each dataclass that declares keys, after the name of its section.
DECLARATIONS: tuple[tuple[str, type], ...] = (
    ("", TopLevel),
    ("", LoopSpec),
    ("about", About),
    ("model", ModelSpec),
    *SECTIONS.items(),
    ("preprocess", Preprocessing),
    ("model", _ModelName),
)
_CHOOSING: dict[str, Any] = {name: spec for name, spec in DECLARATIONS if issubclass(spec, Section)}
# By the key that names a component.
CHOICES: dict[str, Kind] = {kind.key: kind for spec in _CHOOSING.values() for kind in spec.KINDS}


def keys(config: Any = None) -> dict[str, Key]:
    """By dotted name: the built-in keys, and those of the components that `config` names.

    `config` is a ConfigDict, or a dict by dotted name.
    """
    found = dict(_built_in_keys())
    for section, spec in _CHOOSING.items() if config is not None else ():
        found |= _dotted(section, spec.keys_with({kind.field: config.get(kind.key) for kind in spec.KINDS}))
    return found


@functools.cache
def _built_in_keys() -> dict[str, Key]:
    found: dict[str, Key] = {}
    for section, spec in DECLARATIONS:
        found |= _dotted(section, spec.built_in_keys() if issubclass(spec, Section) else keys_of(spec))
    del found["preprocess.size"], found["preprocess.channels"], found["preprocess.pixel_range"]
    return found | {"model.name": keys_of(_ModelName)["name"]}


def _dotted(section: str, keys: Mapping[str, Key]) -> dict[str, Key]:
    if section in ("model", "preprocess"):  # None leaves what the model's name or its weights give.
        keys = {name: Key(key.kind, None, True, key.hint, False) for name, key in keys.items()}
    return {f"{section}.{name}" if section else name: key for name, key in keys.items()}


def key_of(name: str, config: Any = None) -> Key:
    """`config` brings the keys of the components that it names."""
    known = keys(config)
    if name not in known:
        is_own = name.startswith("model.") and config is not None and not config.get("model.family")
        hint = " Your own backbone has its keys once model.family names it." if is_own else ""
        raise UserError(f"{unknown_key('config key', name, known)}{hint}")
    return known[name]


def within(section: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """One section's part of a dict by dotted name."""
    prefix = f"{section}."
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


def read_section(section: str, values: Mapping[str, Any]) -> Any:
    return SECTIONS[section](**{name: as_tuples(x) for name, x in within(section, values).items()})


def read_model(values: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """The model's name, unless the weights decide it, and the keys that change it."""
    changes = {key: value for key, value in within("model", values).items() if value is not None}
    name = changes.pop("name", None)
    if components.is_external(changes.get("family")):  # Weights say more about it than a built-in name does.
        name = None if values["init_from"] else name or changes["family"]
    return name, changes


def weights_keys(config: ConfigDict) -> list[str]:
    """The keys that are set to a location of weights."""
    return ["init_from"] * bool(config["init_from"]) + objective_weights_keys(config)


def objective_weights_keys(config: ConfigDict) -> list[str]:
    """Those that the objective opens itself, such as a teacher's. Its step cannot be built without them."""
    own = ObjectiveSpec.keys_with({"name": config["objective.name"]})
    named = (f"objective.{name}" for name in components.marked(own, components.NAMES_WEIGHTS))
    return [key for key in named if config[key]]


class Slot(FieldReference):
    """A key's place in a config. It knows whether it was set, since a default depends on the component."""

    def __init__(self, name: str, default: Any) -> None:
        self.name = ""
        # `convert` checks types, with clearer messages than ConfigDict's and lists taken for tuples.
        super().__init__(default, field_type=object)
        self.name, self.is_set = name, False
        self.is_given = False  # The user set it, so it must be obeyed or refused.

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.is_set, self.is_given = True, bool(self.name) and not _is_in_installed_config()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


def _is_in_installed_config() -> bool:
    """A user's file calls installed configs as plain functions, so only the stack tells whose a key is."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("vit_jax.configs."):
        frame = frame.f_back
    return frame is not None


class _Slots(ConfigDict):
    """A section. Naming a component brings its keys and defaults, and takes away those of the one before."""

    def __setitem__(self, key: str, value: Any) -> None:
        slots = vars(self)["_fields"]
        kind = CHOICES.get(getattr(slots.get(key), "name", ""))
        super().__setitem__(key, value)
        if not kind:
            return
        own = within(kind.section, keys({f"{kind.section}.{each}": self[each] for each in slots}))
        for name in slots.keys() - own.keys():
            del slots[name]
        for name, known in own.items():
            slot = slots.setdefault(name, Slot(f"{kind.section}.{name}", known.default))
            if not getattr(slot, "is_set", True):
                slot.__init__(slot.name, known.default)  # In place, since other keys may refer to it.


def defaults() -> ConfigDict:
    """A locked config, so that assigning to a misspelt key is an error."""
    slots = {name: Slot(name, key.default) for name, key in keys().items()}
    nested = traverse_util.unflatten_dict(slots, sep=".")
    return ConfigDict({k: _Slots(x) if isinstance(x, dict) else x for k, x in nested.items()}).lock()


def fields_of(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """In the order in which they were made, which ConfigDict's own methods do not keep."""
    for key, field in (vars(config)["_fields"] if isinstance(config, ConfigDict) else config).items():
        inner = field._value if isinstance(field, FieldReference) else field
        if prefix or key != "sweep":
            if isinstance(inner, ConfigDict | Mapping):
                yield from fields_of(inner, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", field


def flat(config: ConfigDict) -> dict[str, Any]:
    """Every key's value by its dotted name, without any sweep."""
    return {name: x.get() if isinstance(x, FieldReference) else x for name, x in fields_of(config)}


def choices(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that name components, converted."""
    return {name: convert(name, value) for name, value in settings.items() if name in CHOICES}


def convert(name: str, value: Any, key: Key | None = None) -> Any:
    key = key or key_of(name)
    limits.check_nesting(name, value)
    # "none" is a real choice of several text keys.
    is_none = value is None or (isinstance(value, str) and value in ("None", "null"))
    if key.optional and (is_none or (key.kind is not str and isinstance(value, str) and value == "none")):
        return None
    if name in _LIMITS and str(value).lower() in ("inf", "infinity"):
        return math.inf
    is_tuple = typing.get_origin(key.kind) is tuple
    kind = typing.get_args(key.kind)[0] if is_tuple else key.kind
    if name == "schedule.phases" and isinstance(value, str) and not value.lstrip().startswith(("(", "[")):
        value = [] if is_none else split_outside_brackets(value, ",")
    try:
        if key.kind is object:
            return _size(name, value)
        if key.kind is Any:
            return literal(value)
        return tuple(_scalar(kind, item) for item in _items(value)) if is_tuple else _scalar(kind, value)
    except UserError:
        raise
    except OverflowError:
        raise UserError(f"{name} must be a finite number of a sensible size, not {_shown(value)}.") from None
    except (ValueError, TypeError):
        wanted = _WORDS.get(kind, "a number of pixels, or height and width as in 224x320")
        raise UserError(
            f"{name} must be {'a list, each item ' if is_tuple else ''}{wanted}, not {_shown(value)}."
        ) from None


def _shown(value: Any) -> str:
    return text if len(text := repr(value)) <= 200 else f"{text[:200]} (and more)"


def _scalar(kind: type, value: Any) -> Any:
    if kind is str:
        return os.fspath(value)
    if kind is bool:
        word = str(value).lower()
        if word not in ("true", "false", "1", "0"):
            raise ValueError(value)
        return word in ("true", "1")
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(value)
    if not abs(float(value)) < (2**53 if kind is int else math.inf):  # NaN fails this too.
        raise OverflowError(value)
    if kind is int and float(value) != int(float(value)):  # 1e4 is a whole number.
        raise ValueError(value)
    return kind(float(value))


def literal(value: Any) -> Any:
    """For a key whose type is not declared: what Python would make of the text, or else the text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError):
            value = _parsed({"true": "True", "false": "False"}.get(value, value))
    if not components.is_plain(value := as_tuples(value)):
        raise TypeError(value)
    return value


def _parsed(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (RecursionError, MemoryError):  # The parser's own stack is what has run out.
        raise SyntaxError from None


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        try:
            parsed = _parsed(value)
        except (ValueError, SyntaxError):
            parsed = None
        if not isinstance(parsed, tuple | list):
            return [item.strip() for item in value.split(",") if item.strip()]
        value = parsed
    return list(value) if isinstance(value, tuple | list) else [value]


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """`separator` is a pattern for one character."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if depth <= 0 and re.match(separator, character):
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def _size(name: str, value: Any) -> int | tuple[int, ...]:
    text = re.sub(r"(?<=\d)x(?=\d)", ",", value) if isinstance(value, str) else value
    sides = tuple(_scalar(int, side) for side in _items(text))
    if len(sides) not in (1, 2) or min(sides) < 1:
        raise ValueError(value)
    limits.IMAGE_SIDE.check(name, max(sides))
    return sides[0] if len(sides) == 1 else sides


def like(default: Any, name: str, text: str) -> Any:
    """A config's argument, with the type of its default if that is a number or a truth value."""
    kind = type(default)
    try:
        return _scalar(kind, text) if kind in (int, float, bool) else text
    except (ValueError, OverflowError):
        raise UserError(f"The argument {name} must be {_WORDS[kind]}, not {text!r}.") from None
