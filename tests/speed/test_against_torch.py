"""Our side of the comparison with PyTorch."""

import jax

import vit_jax
from benchmarks import against_torch
from vit_jax import experiment


def test_a_round_of_several_steps_waits_for_no_donated_state():
    """A round is one step on a CPU, and twenty on a GPU."""
    keys = {"batch_size": 2, "image_size": 16, "model.depth": 1, "model.width": 12, "model.mlp_dim": 12}
    assembly = experiment.abstract_step(vit_jax.load_config("benchmark:model=Ti/16", keys), jax.devices()[:1])
    step = against_torch.train_step(assembly)
    assert against_torch.time_steps(step, 3).shape == (2,)
    assert step()[0] == 4
