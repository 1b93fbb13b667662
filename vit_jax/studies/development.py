"""Keeps the data that chooses a rate apart from the data that scores it."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from vit_jax import data, storage
from vit_jax.data.sources import HOLDOUT
from vit_jax.data.splits import ROLE_NAMES
from vit_jax.errors import UserError
from vit_jax.experiment.recipe import read_recipe
from vit_jax.runtime.workdir import Workdir

log = logging.getLogger(__name__)


def open_data(config: ConfigDict) -> data.Source:
    """The config's source with the splits that it comes with: none is held out."""
    recipe = read_recipe(config)
    spec = recipe.data if recipe.data.test_split == HOLDOUT else recipe.data.replace(holdout=0)
    return data.open_source(spec, image_size=recipe.image_size)


def ensure_test_split(config: ConfigDict, source: data.Source) -> dict[str, Any]:
    """The settings that give `source` a test split, if it has none."""
    if "train" not in source.splits:
        raise UserError(f"{source.name} has no training split; set --config.data.train_split.")
    if "test" in source.splits:
        return {}
    if config.data.validation_split or (config.data.train_split and "validation" not in source.splits):
        raise UserError(f"The chosen splits of {source.name} leave none to test on; set data.test_split too.")
    if "validation" in source.splits:
        log.info(f"{source.name} has no test split, so its validation split is scored and chooses nothing.")
        return {"data.test_split": _validation_name(config)}
    log.info(f"{source.name} has no test split, so what a plain run would hold out of it is scored.")
    return {"data.test_split": HOLDOUT}


def _validation_name(config: ConfigDict) -> str:
    """The source's own word for it: testing on that name leaves no validation split."""
    spec = read_recipe(config).data.replace(holdout=0)
    for name in ROLE_NAMES["validation"]:
        with contextlib.suppress(UserError):
            renamed = data.open_source(spec.replace(test_split=name), verify=False)
            if "validation" not in renamed.splits:
                return name
    raise UserError(f"{spec.source} has no test split; choose one with --config.data.test_split.")


def check_rates(rates: Sequence[float]) -> list[float]:
    if not rates or not all(0 < rate < float("inf") for rate in rates):
        raise UserError(f"--rates needs one or more learning rates above 0, not {list(rates)}.")
    return sorted(set(rates))


def note_edge(chosen: float, tried: Sequence[Mapping[str, Any]]) -> None:
    rates = [row["learning_rate"] for row in tried]
    if len(rates) > 1 and chosen in (min(rates), max(rates)):
        log.info(f"The best rate, {chosen:g}, is at the end of those tried; a wider --rates may do better.")


def scores(summary: Mapping[str, Any], workdir: storage.PathLike) -> dict[str, Any]:
    if "eval/accuracy" not in summary:
        raise UserError("The run scored no classifier. Keep its objective, and leave evaluators.classify on.")
    names = ["accuracy", "top5", "loss", "count"]
    names += [name for name in ("balanced_accuracy", "macro_f1", "map") if f"eval/{name}" in summary]
    storage.check_object(
        dict(summary), Workdir(workdir).summary, **{f"eval/{name}": int | float for name in names}
    )
    return {name: summary[f"eval/{name}"] for name in names}
