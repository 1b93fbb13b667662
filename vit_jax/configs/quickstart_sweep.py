"""A first sweep: three learning rates and two seeds on the embedded digits."""

from ml_collections import ConfigDict

from vit_jax.settings.sweep_format import grid, sweep


def get_config() -> ConfigDict:
    trials = grid({"optimizer.learning_rate": (3e-4, 3e-3, 3e-2)})
    config = sweep("quickstart", trials, seeds=(0, 1), shared={"total_steps": 200})
    config.about.summary = "Three learning rates and two seeds on the embedded digits; needs no download."
    return config
