"""Tiny learners with every parameter randomised, and a batch for them."""

import jax
import numpy as np

from tests.trees import randomised
from vit_jax import experiment, load_config
from vit_jax.training import kernel_choice

SMALL = {
    "image_size": 8,
    "batch_size": 16,
    "total_steps": 10,
    "model.name": "Ti/4",
    "model.depth": 1,
    "model.width": 16,
    "model.mlp_dim": 24,
    "model.num_heads": 2,
    "data.num_classes": 5,
    "objective.hidden_dim": 12,
    "objective.output_dim": 6,
    "objective.prototypes": 7,
    "objective.freeze_prototypes_steps": 0,
    "objective.blur": (0, 0),
    "objective.solarise": (0, 0),
}


def small(overrides=None):
    """As a stored run's keys are, those of `SMALL` are inherited, so any component may be chosen."""
    return load_config({**SMALL, "set_keys": list(SMALL)}, overrides)


def learner(overrides=None, devices=1):
    return experiment.abstract_run(small(overrides), jax.devices()[:devices]).learner


def random_state(learner):
    abstract = learner.abstract_state
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), abstract)
    state = zeros._replace(params=randomised(abstract.params), objective=randomised(abstract.objective, 1))
    return learner.completed(jax.device_put(state.stored, learner.shardings.stored))


def random_batch(learner, seed=0):
    rng = np.random.default_rng(seed)

    def fill(leaf):
        values = rng.integers(256 if leaf.dtype == np.uint8 else 5, size=leaf.shape).astype(leaf.dtype)
        return jax.device_put(values, leaf.sharding)

    return jax.tree.map(fill, learner.step.abstract_batch)


def loss_and_gradients(learner):
    loss, _, gradients = jax.jit(learner.step.gradients)(random_state(learner), random_batch(learner))
    return jax.device_get((loss, gradients))


def with_kernel(path, monkeypatch):
    """Every device then has this attention kernel. A CPU interprets Pallas."""
    monkeypatch.setattr(kernel_choice, "_kernel_for", lambda device: path)
