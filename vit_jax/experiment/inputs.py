"""Opens what a run takes in, and says whether it is what the run began with."""

import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from flax import traverse_util

from vit_jax import data, migrations, storage, trees, user_code
from vit_jax.components import is_external
from vit_jax.data import sources
from vit_jax.data.specs import Preprocessing
from vit_jax.errors import TemporaryFailure, UserError
from vit_jax.experiment import build
from vit_jax.experiment.recipe import Recipe
from vit_jax.objectives import objective_class
from vit_jax.runtime import hosts, stored_weights
from vit_jax.runtime.record import Checkpoint, Decisions, Description, Inputs, RunRecord
from vit_jax.runtime.workdir import Workdir, read_checkpoint
from vit_jax.settings import provenance, schema
from vit_jax.weights import Weights

log = logging.getLogger(__name__)

# The source is compared by its fingerprint, so it may move, and keys may settle how it is read.
_READING = (
    *("source", "image_key", "image_dir", "split_key", "label_separator", "unlabelled", "layout"),
    *("join", "ignore", "encoding", "copies"),
)
OPERATIONAL = (*provenance.NEUTRAL, *(f"data.{key}" for key in _READING))


def flat(values: Mapping[str, Any]) -> dict[str, Any]:
    return traverse_util.flatten_dict(dict(values), sep=".")


def latest(workdir: Workdir) -> Checkpoint | None:
    """The same on every host."""
    step = hosts.on_lead(lambda: (found := workdir.latest()) and found.step)
    return None if step is None else read_checkpoint(workdir.checkpoint(step))


def open_source(
    recipe: Recipe,
    inherited: Preprocessing | None,
    earlier: RunRecord | None = None,
    given: Any = None,
    *,
    need_validation: bool = False,
) -> data.Source:
    spec = recipe.data
    if earlier and earlier.config["data"]["source"] == sources.FROM_PYTHON:
        spec = spec.replace(source=sources.FROM_PYTHON)  # Never the config's own source.
    if inherited and spec.channels is None:
        spec = spec.replace(channels=inherited.channels)
    reopen = earlier and functools.partial(sources.reopen_source, fingerprint=earlier.inputs.data)
    source = (reopen or data.open_source)(
        spec,
        image_size=recipe.image_size,
        need_validation=recipe.need_validation or (need_validation and bool(spec.holdout)),
        need_labels=objective_class(recipe.objective.name).reads_labels(recipe.objective),
        data=given,
        may_keep_channels=not earlier and recipe.data.channels is None,
    )
    if "train" not in source.splits:
        raise UserError(
            f"{spec.source} has no training split, only {', '.join(source.splits)}. Set data.train_split"
            " to what is left, such as train[:90%]."
        )
    return source


def preprocessing_of(
    recipe: Recipe, source: data.Source, inherited: Preprocessing | None, decisions: Decisions
) -> Preprocessing:
    """Settles the source's scale. A run that has begun keeps its range, unless another is stated."""
    scale, decided = source.scale, decisions.pixel_range
    may_have_grown = decided is None and recipe.allow_changes  # By its first images of more than 8 bits.
    if decided == "auto" or may_have_grown or (scale.applied or scale.stated or decided) != decided:
        scale = scale.settle((inherited and inherited.pixel_range) or None)
    else:
        scale = scale.keeping(decided)
    for split in source.splits.values():
        split.store.scale = scale
    preprocessing = recipe.preprocessing(
        source.channels, inherited and inherited.with_channels(source.channels)
    )
    return dataclasses.replace(preprocessing, pixel_range=scale.pixel_range)


def checksum_of(weights: Weights) -> str:
    """With how they read images. Defaults are left out, so that a new setting changes nothing."""
    usual = vars(Preprocessing())
    reading = {name: value for name, value in vars(weights.preprocessing).items() if value != usual[name]}
    return provenance.checksum([trees.checksum(weights.variables), reading, weights.labels, weights.sigmoid])


def checksums(
    recipe: Recipe, source: data.Source, earlier: RunRecord | None, initial: str | None = None
) -> Inputs:
    """`initial` is the checksum of `init_from`, if its weights have been read. Every host calls this."""

    def of_weights() -> dict[str, str]:
        found = dict(earlier.inputs.weights) if earlier else {}
        values = flat(recipe.values)
        for key in schema.weights_keys(values):
            # The checkpoint stands in for initial weights that are gone. An objective that misses its own
            # says so itself.
            with contextlib.suppress(UserError, *([TemporaryFailure] if earlier else [])):
                if key != "init_from":
                    found[key] = checksum_of(stored_weights.read_weights(values[key]))
                elif initial or key in found:
                    found[key] = initial or checksum_of(build.read_initial_weights(recipe))
        return found

    code = user_code.checksums(recipe.external_components())
    frozen = earlier.inputs.frozen if earlier else None
    return Inputs(source.fingerprint, code, hosts.on_lead(of_weights), frozen, source.content)


def identity(workdir: Workdir) -> str | None:
    """The same for all of a run's checkpoints, and another for a run with another recipe or other inputs."""
    if not (checkpoint := workdir.latest()) or not (run := checkpoint.run):
        return None
    return provenance.checksum([decisive(run.config), run.inputs.data])


def decisive(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that differ from their defaults, and that a run may not change when it resumes."""
    usual = _defaults({})
    return {k: x for k, x in flat(config).items() if x != usual.get(k) and not _is_among(k, OPERATIONAL)}


def _defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON holds them, with those of the components that `values` names."""
    return json.loads(json.dumps({name: key.default for name, key in schema.keys(values).items()}))


def _is_among(key: str, names: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def changed_keys(recipe: Recipe, earlier: RunRecord) -> list[str]:
    now = flat(recipe.values)
    before = migrations.recipe_values(flat(earlier.config), _defaults(now))
    free = [key for key in OPERATIONAL if not (key == "eval_every" and earlier.select_by)]
    free += recipe.unused_keys()  # If the run did use one, the key that has turned it off is named.
    if not earlier.progress.best:  # It has chosen nothing yet, so it may be corrected.
        free.append("select_by")
    return [
        f"{key}: was {before[key]!r}, is now {value!r}"
        for key, value in now.items()
        if value != before.get(key, value) and not _is_among(key, free)
    ]


def changed_inputs(recipe: Recipe, now: Inputs, earlier: RunRecord) -> list[str]:
    before, values = earlier.inputs, flat(recipe.values)
    source = earlier.config["data"]["source"]
    changes = [f"data: {recipe.data.source} does not have the examples that {source} had"] * (
        now.data != before.data
    )
    if not changes and before.pixels and now.pixels != before.pixels:
        changes.append(f"data: some images of {recipe.data.source} have other pixels than they had")
    changes += [f"code: {name} has changed" for name, x in now.code.items() if before.code.get(name, x) != x]
    return changes + [
        f"{key}: {values[key]} holds other weights, or other preprocessing, than the run began with"
        for key, checksum in now.weights.items()
        if before.weights.get(key, checksum) != checksum
    ]


def changed_parts(recipe: Recipe, model: Description, frozen: str | None, earlier: Checkpoint) -> list[str]:
    """What shows only once the run is built: the defaults of a user's backbone, and the frozen weights."""
    before = earlier.weights.model if earlier.weights and is_external(model.model["family"]) else {}
    changes = [
        f"model.{key}: was {before[key]!r}, is now {value!r}"
        for key, value in json.loads(json.dumps(model.model)).items()
        if key not in recipe.model_changes and before.get(key, value) != value
    ]
    if earlier.run and earlier.run.inputs.frozen != frozen:
        changes.append("the objective's frozen weights are not those that the run had")
    return changes


def changes_since(recipe: Recipe, workdir: Workdir, has_to_open: bool) -> list[str]:
    """What has changed among the inputs of the run in `workdir`. Every host calls this."""
    if not ((checkpoint := latest(workdir)) and (earlier := checkpoint.run)):
        return []
    stored = earlier.decisions.inherited
    inherited = stored_weights.rebuild(stored, workdir.path)[1] if stored else None
    try:
        source = open_source(
            recipe, inherited, earlier, need_validation=earlier.decisions.head_competes is True
        )
    except UserError:
        if has_to_open or storage.as_path(recipe.data.source).exists():
            raise
        return []
    return changed_inputs(recipe, checksums(recipe, source, earlier), earlier)


def allow(changes: list[str], recipe: Recipe, holder: str) -> bool:
    """Whether there are any changes. They are refused unless the config allows them."""
    if not changes:
        return False
    listing = "".join(f"\n  {line}" for line in changes)
    if not recipe.allow_changes:
        raise hosts.SharedUserError(
            f"{holder} with another recipe:{listing}\nUse a new --workdir, or pass"
            " --config.allow_changes=True to go on with these changes."
        )
    log.warning(f"Going on with a changed recipe:{listing}")
    return True
