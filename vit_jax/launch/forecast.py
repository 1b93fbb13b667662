"""What a launch will roughly take, and whether its step will fit, before any machine is paid for."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

from vit_jax import configs
from vit_jax.experiment import phasing, plan
from vit_jax.experiment.recipe import Recipe, read_recipe
from vit_jax.launch.request import Request
from vit_jax.models import Execution
from vit_jax.objectives import Task
from vit_jax.settings import provenance, schema
from vit_jax.training import phases

MOST_PLANS = 6  # Each takes seconds. A sweep's other shapes are scaled from these.
# Trials that agree on these keys have steps that cost about the same.
_SHAPE = re.compile(
    r"model\.(?!dropout|attention_dropout|drop_path|head_bias)|mesh\.|execution\.|(objective|optimizer)\.name"
    r"|image_size|(micro)?batch_size|data\.(channels|num_classes)|schedule\.(phases|all_patches_share)"
    r"|augment\.size"
)


@dataclasses.dataclass(frozen=True)
class Forecast:
    summary: str
    warnings: list[str]

    def __str__(self) -> str:
        return "\n".join([self.summary, *(f"WARNING: {warning}" for warning in self.warnings)]).strip()


@dataclasses.dataclass
class _Shape:
    config: Any  # Of its first trial.
    recipe: Recipe
    rate: float | None = None  # Images per second, on all of a run's slices.

    @functools.cached_property
    def _macs_by_phase(self) -> list[tuple[float, int]]:
        recipe, steps = self.recipe, 10**6
        preprocessing = recipe.preprocessing(recipe.data.channels or 3)
        own = Task(recipe.model(), Execution(), preprocessing, recipe.augment, 0, False, total_steps=steps)
        return [
            ((stop - start) / steps, phases.macs(task.model, preprocessing, task.view_size))
            for start, stop, task, _ in phasing.spans(recipe, own)
        ]

    @property
    def macs(self) -> float:
        """The mean over the run's steps."""
        return sum(share * macs for share, macs in self._macs_by_phase)

    @property
    def largest_step(self) -> int:
        most = max(macs for _, macs in self._macs_by_phase)
        return most * (self.recipe.microbatch_size or self.recipe.batch_size)


def make(request: Request, runs: Sequence[Any]) -> Forecast:
    recipes = [read_recipe(run) for run in runs]
    steps = [_steps(recipe) for recipe in recipes]
    lines = [] if request.job.benchmark else [_length(recipes, steps)]
    if not all(recipe.model_name for recipe in recipes):
        lines.append("No estimate: the model comes from init_from, which `vit-jax plan` can read.")
        return Forecast("\n".join(lines), [])

    by_key: dict[str, _Shape] = {}
    shapes = [by_key.setdefault(_key(run), _Shape(run, r)) for run, r in zip(runs, recipes, strict=True)]
    try:
        warnings = _find_rates(request, list(by_key.values()))
    except Exception as error:  # It only guesses the data's shape, so its failure must not stop a launch.
        return Forecast("\n".join([*lines, f"No estimate: {error}"]), [])
    hours = [
        count * recipe.batch_size / shape.rate / 3600
        for count, recipe, shape in zip(steps, recipes, shapes, strict=True)
        if count and shape.rate
    ]
    if len(hours) < len(runs) or request.job.benchmark:
        return Forecast("\n".join(lines), warnings)

    longest = max(sum(hours[shard :: request.shards]) for shard in range(request.shards))
    chip_hours = sum(hours) * request.machines.accelerator.chips * request.slices_per_shard
    lines.append(
        f"Rough estimate: {_amount(longest)} hours and {_amount(chip_hours)} chip-hours of training steps"
        + (", once they fit." if warnings else ".")
    )
    if len(by_key) > MOST_PLANS:
        lines.append(
            f"Of the {len(by_key)} shapes of step, {MOST_PLANS} were planned and the rest scaled by FLOPs."
        )
    if (limit := request.policy.max_hours) and longest > limit:
        warnings.append(
            f"At roughly {_amount(longest)} hours, this will not finish within --max_hours={limit:g}."
        )
    return Forecast("\n".join(lines), warnings)


def _key(run: Any) -> str:
    return provenance.checksum({key: value for key, value in schema.flat(run).items() if _SHAPE.match(key)})


def _steps(recipe: Recipe) -> int | None:
    examples = recipe.data.num_examples
    if not recipe.total_steps and not examples:
        return None
    return recipe.total_steps or recipe.steps(max(1, round((examples or 0) * recipe.data.fraction)))[0]


def _length(recipes: Sequence[Recipe], steps: Sequence[int | None]) -> str:
    trials = f"{len(recipes):,} trials" if len(recipes) > 1 else "1 run"
    if None in steps:
        return f"{trials}. For the steps and the hours, give the data's size with --config.data.num_examples."
    total = sum(filter(None, steps))
    if len(recipes) > 1:
        return f"{trials}, {total:,} steps in all."
    (recipe,) = recipes
    assumed = "" if recipe.total_steps else f", if the data has {recipe.data.num_examples:,} examples"
    return f"{trials} of {total:,} steps of {recipe.batch_size:,} images{assumed}."


def _find_rates(request: Request, shapes: list[_Shape]) -> list[str]:
    """Gives each shape its rate, and returns a warning for each that was found not to fit."""
    planned = shapes
    if len(shapes) > MOST_PLANS:  # From the least work per step to the most, which is least likely to fit.
        shapes.sort(key=lambda shape: shape.largest_step)
        planned = [shapes[round(i * (len(shapes) - 1) / (MOST_PLANS - 1))] for i in range(MOST_PLANS)]
    # The search for flags that fit plans many times over, and they would change every trial.
    warnings = [warning for shape in planned if (warning := _plan(request, shape, find_fit=len(shapes) == 1))]
    known = [shape for shape in planned if shape.rate]
    for shape in shapes:
        if known and not shape.rate:
            nearest = min(known, key=lambda other: abs(math.log(other.macs / shape.macs)))
            shape.rate = (nearest.rate or 0) * nearest.macs / shape.macs
    return list(dict.fromkeys(warnings))


def _plan(request: Request, shape: _Shape, find_fit: bool) -> str:
    """Plans one slice's share of the batch. The traffic between slices is not counted."""
    recipe, slices, tpu = shape.recipe, request.slices_per_shard, request.machines.tpu
    share = {
        "batch_size": recipe.batch_size // slices,
        "microbatch_size": recipe.microbatch_size and recipe.microbatch_size // slices,
    }
    report = plan.plan_training(
        configs.load_config(shape.config, share), tpu, find_fit=find_fit, basis="rough"
    )
    fitting = report if report["fits"] else report.get("suggestion")
    shape.rate = (
        fitting.get("mean_images_per_second", fitting["images_per_second"]) * slices if fitting else None
    )
    if report["fits"]:
        return ""
    cure = "Choose a larger slice, or ask `vit-jax plan` for settings that fit."
    if fitting:
        flags = re.sub(r"(?<=microbatch_size=)\d+", lambda size: str(int(size[0]) * slices), fitting["flags"])
        cure = f"It should fit with {flags}"
    needed, capacity = (f"{report[key] / 2**30:,.1f} GiB" for key in ("hbm_bytes", "hbm_capacity_bytes"))
    return (
        f"The step of {recipe.model_name} will probably not fit on {tpu}: it needs roughly "
        f"{needed} of each device's {capacity}. {cure}"
    )


def _amount(value: float) -> str:
    """Two significant digits, which is more than the estimate deserves."""
    return "under 0.01" if value < 0.01 else f"{float(f'{value:.2g}'):,.10g}"
