"""Fits pretrained weights to the model that is about to be trained."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from vit_jax.components import as_tuples
from vit_jax.errors import UserError
from vit_jax.models import ModelSpec, Role, conv_stem, lora
from vit_jax.models.vit_config import FIXED_POSITIONS
from vit_jax.weights import classes, position_tables
from vit_jax.weights.bundle import Weights
from vit_jax.weights.layout import flatten, unflatten

_HEAD = ("pre_logits", "head")
_READ_OUT = ("pool", "final_norm", "projection")
_TABLE = ("position_grid", "position_resize")
# By the pooling that was asked for, and whether the weights have a class token.
_AVERAGES = {
    ("mean", True): " model.pool=patch_mean averages the patches and keeps the class token.",
    ("patch_mean", False): " model.pool=mean averages the patches and needs no class token.",
}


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
        rows["changed"] = self.differences
        lines = [f"  {verb}: {', '.join(items)}" for verb, items in rows.items() if items]
        return "\n".join([f"Weights from {self.origin}", *lines])


def adapt(
    weights: Weights,
    target_variables_shapes: Mapping[str, Any],
    target_spec: ModelSpec,
    image_size: tuple[int, int],
    keep_head: bool = False,
    class_names: Sequence[str] | None = None,
    parts: Sequence[str] = (),
    objective: Mapping[str, Any] | None = None,
    given_keys: Container[str] = (),
) -> tuple[dict[str, Any], Report]:
    """The target's variables that `weights` supplies, and what was done.

    As in the paper, fine-tuning drops the whole head, pre-logits included, and interpolates positions.
    A new head may read the tokens in another way: see `_with_read_out`.
    A kept head is matched to `class_names`, which may be any of its classes in any order.
    `parts` come from the weights' pre-training, if they fit. `objective` has the new run's keys. Only
    those among `given_keys`, which the user chose, may cost a part its weights.
    """
    origin = weights.origin or "the given weights"
    differences = []
    if target_spec.lora_rank:  # Adapters always start anew, and change nothing at first.
        target_variables_shapes, _ = lora.split(target_variables_shapes)
    if weights.spec.position in FIXED_POSITIONS and target_spec.position == "learned":
        differences.append(f"position {weights.spec.position} -> learned, starting from the fixed table")
        weights = position_tables.as_learned(weights.prepared(size=image_size))
    target, source = target_variables_shapes["params"], weights
    anew: list[str] = []
    if not keep_head:
        weights, anew = _with_read_out(weights, target_spec)
    _check_same_meaning(origin, weights.spec, target_spec)
    moved = [*source.spec.constants(), *(_READ_OUT if anew else ())]
    differences += [
        f"{field} {getattr(source.spec, field)} -> {getattr(target_spec, field)}"
        for field in _differing(source.spec, target_spec, moved)
    ]

    sizes = weights.preprocessing.size, image_size
    # The model to train says which grid its table has, and how that is interpolated.
    resizing = {key: getattr(target_spec, key) for key in _TABLE if key in weights.spec.used_keys()}
    backbone = weights.spec.replace(**resizing).backbone
    params = {"backbone": backbone.resized(weights.params["backbone"], *sizes, target["backbone"])}
    params["backbone"] = _for_channels(params["backbone"], weights, target["backbone"])
    if keep_head:
        params |= _kept_head(origin, weights, target)
        columns = classes.columns_to_keep(weights, class_names or (), target["head"]["bias"].shape[0])
        if columns != list(range(weights.num_classes)):
            params["head"] = {name: np.take(x, columns, axis=-1) for name, x in params["head"].items()}
            differences.append(
                f"head: {len(columns):,} of its {weights.num_classes:,} classes, matched by name"
            )
    offered = weights.pretraining.params if weights.pretraining else {}
    if shared := [part for part in parts if part in offered]:
        assert weights.pretraining
        changed = {
            f"objective.{key}": (was, now)
            for key, was in weights.pretraining.keys.items()
            if as_tuples(now := (objective or {}).get(key, was)) != as_tuples(was)
        }
        differences += [f"{key} {was} -> {now}" for key, (was, now) in changed.items()]
        inherited = {key: values for key, values in changed.items() if key not in given_keys}
        for part in shared:
            if _shapes(offered[part]) == _shapes(target[part]):
                params[part] = offered[part]
            elif inherited:
                theirs, ours = (
                    " ".join(f"--config.{key}={_as_flag(values[side])}" for key, values in inherited.items())
                    for side in (0, 1)
                )
                raise UserError(
                    f"The {part} of {origin} has another shape than the config's, so it would start from"
                    f" random. To follow the weights, pass {theirs}. For a new {part}, pass {ours}."
                )
    variables = {"params": params, **({"batch_stats": weights.batch_stats} if weights.batch_stats else {})}
    added = [f"backbone/{name}" for name in anew if name in target["backbone"]]
    lost = [f"backbone/{name}" for name in anew if name in source.params["backbone"]]
    for collection, tree in variables.items():
        for part in tree:
            found, wanted = (
                flatten(tree[part]),
                flatten(target_variables_shapes.get(collection, {}).get(part, {})),
            )
            if part == "backbone":
                wanted = {name: x for name, x in wanted.items() if name.partition("/")[0] not in anew}
            if target_spec.extends(weights.spec):  # The layers that a subclass adds start anew.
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
        dropped=[part for part in (*weights.params, *offered) if part not in params] + lost,
        differences=differences,
    )


def _with_read_out(weights: Weights, target: ModelSpec) -> tuple[Weights, list[str]]:
    """The weights with the target's way from the last block to the features, and the layers that this costs.

    The blocks must see the tokens that they were trained on, so a class token can neither come nor go. The
    final norm may move only along with the pooling, and then starts anew, as in MAE's fine-tuning.
    """
    spec = weights.spec
    if not (spec.is_transformer and target.is_transformer) or spec.has_class_token != target.has_class_token:
        return weights, []
    keys = _READ_OUT if spec.pool != target.pool else ("projection",)
    if (
        not (changed := _differing(spec, target, keys))
        or spec.distillation_token != target.distillation_token
    ):
        return weights, []
    anew = (
        ["final_norm"] * ("final_norm" in changed) + ["attention_pool"] * ("pool" in changed) + ["projection"]
    )
    backbone = {name: tree for name, tree in weights.params["backbone"].items() if name not in anew}
    spec = spec.replace(**{key: getattr(target, key) for key in changed})
    return dataclasses.replace(weights, spec=spec, params={**weights.params, "backbone": backbone}), anew


def _for_channels(backbone: dict[str, Any], weights: Weights, target: Mapping[str, Any]) -> dict[str, Any]:
    """Shares each channel's filters among the new channels that stand in for it, in turn.

    So an image that repeats its channels, or a grey one, gives what it gave before, unless the layer
    standardises its filters.
    """
    flat, wanted, own = flatten(backbone), flatten(target), weights.preprocessing
    layers = weights.spec.backbone.layers_by_depth((*own.size, own.channels))
    name = next((f"{layer}/kernel" for layer in layers if f"{layer}/kernel" in flat), "")
    if name not in wanted or np.ndim(flat[name]) != 4 or len(wanted[name].shape) != 4:
        return backbone
    if (old := flat[name].shape[2]) == (new := wanted[name].shape[2]):
        return backbone
    shares = np.arange(new)[:, None] % min(old, new) == np.arange(old) % min(old, new)
    kernel = np.asarray(flat[name])
    if whitens := weights.spec.is_transformer and weights.spec.conv_stem:  # That depends on the channels.
        kernel = (conv_stem.whitening(old) @ kernel.reshape(9 * old, -1)).reshape(kernel.shape)
    kernel = (shares / shares.sum(0)) @ kernel
    if whitens:
        kernel = np.linalg.solve(conv_stem.whitening(new), kernel.reshape(9 * new, -1)).reshape(kernel.shape)
    return unflatten(flat | {name: kernel.astype(np.float32)})


def _differing(ours: ModelSpec, theirs: ModelSpec, fields: Sequence[str]) -> list[str]:
    return [field for field in fields if getattr(ours, field) != getattr(theirs, field)]


def _check_same_meaning(origin: str, source: ModelSpec, target: ModelSpec) -> None:
    """Some keys, such as the head count, change what the weights mean without changing any shape."""
    if differing := _differing(source, target, [] if target.extends(source) else ["family"]) or _differing(
        source, target, source.keys_of(Role.SIZE, Role.MEANING)
    ):
        theirs, ours = (", ".join(f"{f}={getattr(spec, f)}" for f in differing) for spec in (source, target))
        hint = _AVERAGES.get((target.pool, source.has_class_token), "") if "pool" in differing else ""
        raise UserError(
            f"{origin} has {theirs}, but the model to train has {ours}. Set model.name and its options to "
            f"match, or start from other weights.{hint}"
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


def _as_flag(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _shapes(tree: Any) -> Any:
    return jax.tree.map(np.shape, tree)


def _check_shapes(origin: str, part: str, source: Mapping[str, Any], target: Mapping[str, Any]) -> None:
    found, wanted = ({name: tuple(np.shape(x)) for name, x in tree.items()} for tree in (source, target))
    for name in sorted(found | wanted):
        theirs, ours = found.get(name), wanted.get(name)
        if theirs == ours:
            continue
        raise UserError(
            f"{origin} does not fit the model to train: {part}/{name} is {theirs or 'absent'} there and "
            f"{ours or 'absent'} here. Set model.name and its options to match."
        )
