"""Every config key, with its type and default. Most are the fields of the dataclass that uses them."""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple

from flax import traverse_util
from ml_collections import ConfigDict, FieldReference

from vit_jax.data.specs import Augmentation, Preprocessing, SourceSpec
from vit_jax.models import ModelSpec
from vit_jax.objectives import ObjectiveSpec
from vit_jax.settings.sections import About, EvaluatorsSpec, ExecutionSpec, MonitorSpec
from vit_jax.training.loop_spec import LoopSpec
from vit_jax.training.optimizers import OptimizerSpec
from vit_jax.training.schedules import ScheduleSpec
from vit_jax.training.sharding import MeshSpec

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


@dataclasses.dataclass(frozen=True)
class _TopLevel:
    seed: int = 0
    image_size: object = 224  # Pixels, or (height, width).
    batch_size: int = 512  # Over all devices, as is microbatch_size.
    microbatch_size: int | None = None
    epochs: float | None = None
    total_steps: int | None = None  # Overrides epochs.
    init_from: str | None = None
    keep_head: bool = False  # Go on with init_from's classifier instead of a new one.
    need_validation: bool = False  # Hold a validation split out of training if the source has none.
    allow_changes: bool = False  # Resume although the recipe has changed.


class Key(NamedTuple):
    kind: Any  # int, float, bool, str, tuple[X, ...] or object
    default: Any
    optional: bool


def _keys_of(spec: type, prefix: str = "") -> dict[str, Key]:
    keys = {}
    for field in dataclasses.fields(spec):
        kind = typing.get_type_hints(spec)[field.name]
        optional = isinstance(kind, types.UnionType)
        keys[prefix + field.name] = Key(
            typing.get_args(kind)[0] if optional else kind, field.default, optional
        )
    return keys


@functools.cache
def keys() -> dict[str, Key]:
    """By dotted name."""
    found = _keys_of(_TopLevel) | _keys_of(LoopSpec) | _keys_of(About, "about.")
    for section, spec in SECTIONS.items():
        found |= _keys_of(spec, f"{section}.")
    # These change what the model's name or its pretrained weights give; None leaves that as it is.
    changes = _keys_of(ModelSpec, "model.") | _keys_of(Preprocessing, "preprocess.")
    del changes["preprocess.size"], changes["preprocess.channels"], changes["preprocess.pixel_range"]
    found |= {name: Key(key.kind, None, True) for name, key in changes.items()}
    return found | {"model.name": Key(str, "B/16", True)}


def defaults() -> ConfigDict:
    """A locked config, so that assigning to a misspelt key is an error."""
    # `set_value` checks types, with clearer messages than ConfigDict's and lists taken for tuples.
    flat = {name: FieldReference(key.default, field_type=object) for name, key in keys().items()}
    return ConfigDict(traverse_util.unflatten_dict(flat, sep=".")).lock()


def read_section(spec: type, values: Mapping[str, Any]) -> Any:
    return spec(
        **{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
    )
