"""What the papers' sweeps share."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from vit_jax.settings import provenance, sweep_format
from vit_jax.settings.sweep_format import Settings

# The ViT paper compares pre-trained models by this wherever fine-tuning each would cost too much.
FIVE_SHOT = "validation/fewshot_5"
FIVE_SHOT_SETTINGS = {"evaluators.fewshot": (5,), "evaluators.fewshot_source": "tfds:imagenet2012"}


class Study(NamedTuple):
    summary: str
    where: str  # In the paper.
    trials: Sequence[Settings]
    assumed: tuple[str, ...] = ()  # The keys whose values here no source gives.
    published: str = ""
    shared: Mapping[str, Any] = {}


def as_sweep(study: Study, paper: str, base: str, metric: str, shared: Mapping[str, Any]) -> ConfigDict:
    """A sweep that assumes whatever the recipe of any of its trials does."""
    config = sweep_format.sweep(base, study.trials, metric=metric, shared={**shared, **study.shared})
    arguments = dict.fromkeys(
        tuple(item for item in trial.items() if item[0].startswith(sweep_format.ARGUMENT))
        for trial in study.trials
    )
    inherited = [
        key for one in arguments for key in sweep_format.with_arguments(base, dict(one)).about.assumed
    ]
    return provenance.describe(
        config,
        study.summary,
        f"{paper}, {study.where}",
        assumed=(*study.assumed, *inherited),
        published=study.published,
    )
