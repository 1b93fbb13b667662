"""The middle of `fit --tune`: a training run in a folder of the workdir, and whether it has helped."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from vit_jax import configs, measures
from vit_jax.errors import Diverged
from vit_jax.experiment import heads, inputs, run
from vit_jax.experiment.recipe import Recipe, read_recipe
from vit_jax.fitting import head
from vit_jax.fitting.cross_validation import Choice
from vit_jax.models import ModelSpec
from vit_jax.runtime import checkpoints, stored_weights
from vit_jax.runtime.record import Inputs
from vit_jax.runtime.workdir import Workdir, read_checkpoint
from vit_jax.settings import provenance
from vit_jax.trees import Tree

log = logging.getLogger(__name__)
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 6, 300, 10_000
_FEWEST_PATCHES_TO_SHRINK = 12  # Along a side. A coarser grid has too little to spare.


class Tuned(NamedTuple):
    spec: ModelSpec
    variables: Tree  # Of the backbone, with its adapters apart.
    choice: Choice  # Of its head's penalty and scale.


def tune(
    recipe: Recipe,
    keys: Mapping[str, Any],
    model: ModelSpec,
    examples: int,
    checksums: Inputs,
    folder: Workdir,
    given: Any,
) -> tuple[Tuned | None, dict[str, Any]]:
    """The tuned backbone unless the frozen one is better, and "tuning" in summary.json.

    `recipe` is that of the plain fit, and `keys` are the settings that training shares with it.
    """
    config = _config(recipe, keys, model, examples)
    own = read_recipe(config)
    # Each set of inputs has a run of its own, so that one is always resumed and never refused.
    name = provenance.checksum([inputs.decisive(own.values), dataclasses.asdict(checksums)])
    workdir, record = folder.tuning(name), {"run": name, "chosen": False, "frozen": None, "tuned": None}
    log.info("Stage 2 of 3: tuning the backbone.")
    try:
        summary = run.train(config, workdir.path, data=given)
    except Diverged:
        return None, record

    log.info("Stage 3 of 3: fitting the head again.")
    stored = read_checkpoint(last := workdir.checkpoint(summary["step"]))
    assert stored.weights and stored.run
    spec, preprocessing = stored_weights.rebuild(stored.weights, last)
    arrays = checkpoints.read_arrays(last, ["params/backbone", "objective/batch_stats"])
    variables = {"params": arrays["params"], **arrays.get("objective", {})}
    source = head.only(inputs.open_source(own, preprocessing, stored.run, given), "train", "validation")
    batch_size = recipe.batch_size if "batch_size" in keys else None
    extractor = heads.extractor(own, spec, variables, preprocessing, stored.run.machine["dtype"], batch_size)
    fitted = heads.fit(recipe, extractor, source, is_tuned=True)

    metric, scores = f"validation/{fitted.record['metric']}", fitted.record["scores"]
    before, after = summary["fit"]["scores"].get(metric), scores.get(metric)
    sign = 1 if measures.of(metric).better == "high" else -1
    is_chosen = before is None or sign * round(after - before, 9) >= 0
    record |= {"chosen": is_chosen, "frozen": before, "tuned": after}
    record |= {"metric": metric, "images": scores.get("validation/count", 0)}
    return Tuned(spec.for_new_run(), variables, fitted.choice) if is_chosen else None, record


def _config(recipe: Recipe, keys: Mapping[str, Any], model: ModelSpec, examples: int) -> Any:
    lora = "finetune_lora" + f":predicts={recipe.predicts}" * (recipe.predicts != "classes")
    preset = configs.load_config(lora if model.is_transformer else "finetune_adamw")
    batch_size = math.lcm(preset.batch_size, jax.device_count())
    settings: dict[str, Any] = {
        "batch_size": batch_size,
        "total_steps": int(np.clip(_EPOCHS * examples / batch_size, _FEWEST_STEPS, _MOST_STEPS)),
        "need_validation": bool(recipe.data.holdout),
        # `fit` scores, compares and fits again by itself, so the run spends no pass on that.
        "evaluators.classify": False,
        "keep_best": False,
        "refit_head": False,
        "keep_checkpoints": 1,
        "checkpoint_minutes": 1.0,
    }
    if model.is_transformer:
        # The backward pass then ends above the lowest third of the blocks.
        settings["optimizer.freeze"] = tuple(f"block_{index}" for index in range(model.depth // 3))
        if model.needs_every_patch or min(model.grid(recipe.image_size)) < _FEWEST_PATCHES_TO_SHRINK:
            settings["schedule.phases"] = ()
            if recipe.predicts == "classes":
                settings |= {"augment.min_area": 0.3, "augment.max_area": 1.0}
    elif recipe.predicts == "numbers":
        settings |= {"augment.crop": "pad", "augment.flip": False}
    return configs.load_config(preset, {**keys, **settings})


def describe(record: Mapping[str, Any]) -> str:
    """One or two sentences about what `tune` recorded."""
    if record["tuned"] is None and not record["chosen"]:
        return "Tuning diverged, so the backbone stays as it was."
    if record["frozen"] is None:
        return "The backbone is tuned. No validation images were there to check that this helped."
    measure = measures.of(record["metric"])
    return (
        f"Tuning took the {measure.title} on {record['images']:,} validation images from"
        f" {measure.shown(record['frozen'])} to {measure.shown(record['tuned'])}."
    ) + " So the backbone stays as it was." * (not record["chosen"])
