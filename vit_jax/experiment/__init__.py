"""Turns a config into a run: source, objective, optimizer and evaluators."""

from vit_jax.experiment.assembly import abstract_step, check, training_flops
from vit_jax.experiment.fitted_run import fit
from vit_jax.experiment.run import has_same_data, train

__all__ = ["abstract_step", "check", "fit", "has_same_data", "train", "training_flops"]
