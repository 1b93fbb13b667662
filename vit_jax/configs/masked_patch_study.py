"""Masked patch prediction's three targets and two corruption rates."""

from ml_collections import ConfigDict

from vit_jax.configs import _datasets, _studies, masked_patch
from vit_jax.errors import check_choice
from vit_jax.settings.sweep_format import grid

STUDY = _studies.Study(
    "Masked patch prediction's three targets, with 15% and 50% of the patches corrupted.",
    "Appendix B.1.2",
    grid({"objective.target": ("mean_colour", "colour_grid", "pixels"), "objective.corruption": (0.15, 0.5)}),
)


def get_config(model: str = "B/16", dataset: str = "jft") -> ConfigDict:
    check_choice("dataset", dataset, masked_patch.DATASETS)
    base = f"masked_patch:model={model},dataset={dataset}"
    shared = {**_studies.FIVE_SHOT_SETTINGS, **_datasets.development_split(dataset)}
    return _studies.as_sweep(STUDY, "ViT", base, _studies.FIVE_SHOT, shared)
