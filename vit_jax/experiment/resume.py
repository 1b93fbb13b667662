"""Decides whether a run may go on from a checkpoint, and says what will differ."""

import json
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from vit_jax import storage
from vit_jax.components import is_external
from vit_jax.experiment.recipe import Recipe
from vit_jax.runtime import hosts
from vit_jax.settings import provenance, schema
from vit_jax.training import sharding
from vit_jax.training.state import TrainState

log = logging.getLogger(__name__)

# The source is compared by its fingerprint, so it may move, and keys may settle how it is read.
_READING = ("source", "image_key", "image_dir", "split_key", "label_separator", "unlabelled", "layout")
OPERATIONAL = (*provenance.NEUTRAL, *(f"data.{key}" for key in _READING))


def flat(values: Mapping[str, Any]) -> dict[str, Any]:
    return traverse_util.flatten_dict(dict(values), sep=".")


def differences(recipe: Recipe, about: Mapping[str, Any], fingerprint: str) -> list[str]:
    # A key that is newer than the checkpoint had, in effect, its default.
    defaults = {name: key.default for name, key in schema.keys(flat(recipe.values)).items()}
    before = json.loads(json.dumps(defaults)) | flat(about["config"])
    free = [key for key in OPERATIONAL if not (key == "eval_every" and recipe.loop.early_stopping)]
    free += set(about.get("unused_keys", ())) & recipe.unused_keys().keys()
    if not about.get("progress", {}).get("best"):  # It has chosen nothing yet, so it may be corrected.
        free.append("select_by")
    changed = [
        f"{key}: was {before[key]!r}, is now {value!r}"
        for key, value in flat(recipe.values).items()
        if value != before.get(key, value) and not any(f"{key}.".startswith(f"{name}.") for name in free)
    ]
    if fingerprint != about["data"]["fingerprint"]:
        changed.append(
            f"data: {recipe.data.source} does not have the examples that {before['data.source']} had"
        )
    return changed


def check_recipe(recipe: Recipe, about: Mapping[str, Any], fingerprint: str, workdir: storage.Path) -> bool:
    """Whether the recipe has changed. That is refused unless the config allows it."""
    return _allow(differences(recipe, about, fingerprint), recipe, workdir)


def check_components(
    recipe: Recipe, before: Mapping[str, Any], now: Mapping[str, Any], workdir: storage.Path
) -> None:
    """What a user's code decides and no config shows: its backbone's defaults, and its frozen weights."""
    changed = [
        f"model.{key}: was {before['model'][key]!r}, is now {value!r}"
        for key, value in json.loads(json.dumps(now["model"])).items()
        if is_external(now["model"]["family"])
        and recipe.values["model"][key] is None
        and before["model"].get(key, value) != value
    ]
    if before.get("frozen") != now["frozen"]:
        changed.append("the objective's frozen weights are not those that the run had")
    _allow(changed, recipe, workdir)


def _allow(changed: list[str], recipe: Recipe, workdir: storage.Path) -> bool:
    if not changed:
        return False
    listing = "".join(f"\n  {line}" for line in changed)
    if not recipe.allow_changes:
        raise hosts.SharedUserError(
            f"{workdir} holds a run with another recipe:{listing}\nUse a new --workdir, or pass"
            " --config.allow_changes=True to go on from its checkpoint with these changes."
        )
    log.warning(f"Going on with a changed recipe:{listing}")
    return True


def with_seed(state: TrainState, seed: int) -> TrainState:
    """The input pipeline takes the recipe's seed, so the step's own draws must follow it too."""
    if int(state.seed) == seed:
        return state
    log.warning(
        f"From step {int(state.step):,} on, the data's order, augmentation and dropout follow seed={seed}."
        f" The weights so far come from seed={int(state.seed)}; an independent run needs a new --workdir."
    )
    return state._replace(seed=sharding.place(np.uint32(seed), state.seed.sharding))


def note_new_machine(before: Mapping[str, Any], now: Mapping[str, Any], random_access: bool) -> None:
    if changed := [
        f"{key} {before.get(key)} -> {value}" for key, value in now.items() if before.get(key) != value
    ]:
        log.info(f"Since the checkpoint: {', '.join(changed)}. Rounding may differ from an unbroken run's.")
    if before["hosts"] != now["hosts"] and not random_access:
        log.warning(
            "This source is read in sequence, a share to each host, so with another number of hosts the"
            " batches from here on differ, and this epoch may repeat or miss examples."
            " `vit-jax data prepare` writes a format with no such limit."
        )
