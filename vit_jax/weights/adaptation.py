"""Fits pretrained weights to the model that is about to be trained."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vit_jax.errors import UserError
from vit_jax.models import ModelSpec, Role
from vit_jax.weights import classes, position_tables
from vit_jax.weights.bundle import Weights
from vit_jax.weights.layout import flatten

_HEAD = ("pre_logits", "head")


@dataclasses.dataclass(frozen=True)
class Report:
    origin: str
    loaded: dict[str, int]  # The number of values in each top-level part.
    resized: list[str]
    new: list[str]
    dropped: list[str]
    differences: list[str]  # Constants that moved, which training absorbs, and a kept head's new order.

    def __str__(self) -> str:
        loaded = [f"{name} ({count:,} parameters)" for name, count in self.loaded.items()]
        rows = {"loaded": loaded, "resized": self.resized, "new": self.new, "dropped": self.dropped}
        if self.differences:
            rows["changed"] = self.differences
        lines = [f"  {verb}: {', '.join(items) or 'nothing'}" for verb, items in rows.items()]
        return "\n".join([f"Weights from {self.origin}", *lines])


def adapt(
    weights: Weights,
    target_variables_shapes: Mapping[str, Any],
    target_spec: ModelSpec,
    image_size: tuple[int, int],
    keep_head: bool = False,
    class_names: Sequence[str] | None = None,
) -> tuple[dict[str, Any], Report]:
    """The target's variables that `weights` supplies, and what was done.

    As in the paper, fine-tuning drops the whole head, pre-logits included, and interpolates positions.
    A kept head is matched to `class_names`, which may be any of its classes in any order.
    """
    origin = weights.origin or "the given weights"
    differences = []
    if weights.spec.position in position_tables.FIXED and target_spec.position == "learned":
        differences.append(f"position {weights.spec.position} -> learned, starting from the fixed table")
        at_new_size = dataclasses.replace(weights.preprocessing, size=image_size)
        weights = position_tables.as_learned(dataclasses.replace(weights, preprocessing=at_new_size))
    _check_same_meaning(origin, weights.spec, target_spec)
    differences += [
        f"{field} {getattr(weights.spec, field)} -> {getattr(target_spec, field)}"
        for field in _differing(weights.spec, target_spec, weights.spec.constants())
    ]

    target = target_variables_shapes["params"]
    sizes = weights.preprocessing.size, image_size
    params = {
        "backbone": weights.spec.backbone.resized(weights.params["backbone"], *sizes, target["backbone"])
    }
    if keep_head:
        params |= _kept_head(origin, weights, target)
        columns = classes.columns_to_keep(weights, class_names or (), target["head"]["bias"].shape[0])
        if columns != list(range(weights.num_classes)):
            params["head"] = {name: np.take(x, columns, axis=-1) for name, x in params["head"].items()}
            differences.append(
                f"head: {len(columns):,} of its {weights.num_classes:,} classes, matched by name"
            )
    variables = {"params": params, **({"batch_stats": weights.batch_stats} if weights.batch_stats else {})}
    added: list[str] = []  # The layers that a subclass adds start anew.
    for collection, tree in variables.items():
        for part in tree:
            found, wanted = (
                flatten(tree[part]),
                flatten(target_variables_shapes.get(collection, {}).get(part, {})),
            )
            if target_spec.extends(weights.spec):
                added += [f"{part}/{name}" for name in wanted if name not in found and collection == "params"]
                wanted = {name: shape for name, shape in wanted.items() if name in found}
            _check_shapes(origin, part, found, wanted)

    before, after = flatten(weights.params["backbone"]), flatten(params["backbone"])
    resized = [
        f"{name} {x.shape} -> {after[name].shape}"
        for name, x in before.items()
        if x.shape != after[name].shape
    ]
    return variables, Report(
        origin,
        loaded={part: sum(x.size for x in flatten(tree).values()) for part, tree in params.items()},
        resized=resized if len(resized) <= 3 else [*resized[:2], f"and {len(resized) - 2} more tables"],
        new=[part for part in target if part not in params] + added,
        dropped=[part for part in weights.params if part not in params],
        differences=differences,
    )


def _differing(ours: ModelSpec, theirs: ModelSpec, fields: Sequence[str]) -> list[str]:
    return [field for field in fields if getattr(ours, field) != getattr(theirs, field)]


def _check_same_meaning(origin: str, source: ModelSpec, target: ModelSpec) -> None:
    """Some keys, such as the head count, change what the weights mean without changing any shape."""
    if differing := _differing(source, target, [] if target.extends(source) else ["family"]) or _differing(
        source, target, source.keys_of(Role.SIZE, Role.MEANING)
    ):
        theirs, ours = (", ".join(f"{f}={getattr(spec, f)}" for f in differing) for spec in (source, target))
        raise UserError(
            f"{origin} has {theirs}, but the model to train has {ours}. Set model.name and its options to "
            "match, or start from other weights."
        )


def _kept_head(origin: str, weights: Weights, target: Mapping[str, Any]) -> dict[str, Any]:
    cure = "Let the head be replaced instead."
    if not weights.num_classes:
        raise UserError(f"{origin} has no head to keep. {cure}")
    theirs, ours = ([part for part in _HEAD if part in tree] for tree in (weights.params, target))
    if theirs != ours:
        raise UserError(
            f"The head of {origin} is {' and '.join(theirs)}, but the model to train has "
            f"{' and '.join(ours) or 'none'}. {cure}"
        )
    return {part: weights.params[part] for part in theirs}


def _check_shapes(origin: str, part: str, source: Mapping[str, Any], target: Mapping[str, Any]) -> None:
    found, wanted = ({name: tuple(np.shape(x)) for name, x in tree.items()} for tree in (source, target))
    for name in sorted(found | wanted):
        theirs, ours = found.get(name), wanted.get(name)
        if theirs == ours:
            continue
        if (
            theirs
            and ours
            and name.endswith(("root_conv/kernel", "patch_embedding/kernel"))
            and theirs[2] != ours[2]
        ):
            raise UserError(
                f"{origin} takes images of {theirs[2]} channels, but the data has {ours[2]}. "
                f"Set data.channels={theirs[2]}."
            )
        raise UserError(
            f"{origin} does not fit the model to train: {part}/{name} is {theirs or 'absent'} there and "
            f"{ours or 'absent'} here. Set model.name and its options to match."
        )
