"""Muon against its formula in NumPy, and across devices."""

import functools

import jax
import numpy as np
import optax
import pytest

from tests import learners
from tests.trees import assert_close
from vit_jax.models import Execution
from vit_jax.training.optimizers import OptimizerSpec, create_optimizer
from vit_jax.training.sharding import MeshSpec, create_mesh

MUON = {"optimizer.name": "muon", "optimizer.learning_rate": 0.01, "schedule.decay": "constant"}
SHAPES = {"tall": (9, 4), "wide": (4, 9), "square": (6, 6), "other": (6, 6), "conv": (3, 3, 2, 5)}
MATRICES = SHAPES | {"conv": (18, 5)}


def orthogonalised(u, steps=5):
    is_tall = u.shape[0] > u.shape[1]
    x = (u.T if is_tall else u) / (np.linalg.norm(u) + 1e-7)
    for _ in range(steps):
        a = x @ x.T
        x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
    return x.T if is_tall else x


def on_mesh(devices, **axes):
    return Execution(mesh=create_mesh(MeshSpec(**axes), jax.devices()[:devices]))


@pytest.mark.parametrize(
    ("devices", "axes", "keys"),
    [
        (1, {}, {}),
        (1, {}, {"muon_momentum": 0.7, "newton_schulz_steps": 3}),
        (8, {}, {}),  # More devices than matrices.
        (6, {"fsdp": 3}, {}),
        (8, {"fsdp": 2, "tensor": 2}, {}),  # The long sides do not divide by 4.
    ],
    ids=str,
)
def test_updates_follow_the_formula(devices, axes, keys):
    rng, beta, steps = (
        np.random.default_rng(0),
        keys.get("muon_momentum", 0.95),
        keys.get("newton_schulz_steps", 5),
    )
    expected = {
        name: rng.standard_normal(shape) for name, shape in (SHAPES | {"head": (4, 9), "bias": (4,)}).items()
    }
    params, decayed = (
        {name: value.astype(np.float32) for name, value in expected.items()},
        ["tall", "square", "head"],
    )
    optimizer = create_optimizer(
        OptimizerSpec("muon", weight_decay=0.3, **keys),
        lambda step: 0.1 / (step + 1),
        decayed,
        {"square": 0.5},
        hidden_matrices=MATRICES,
        execution=on_mesh(devices, **axes),
    )
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    m, v = dict.fromkeys(params, 0), dict.fromkeys(params, 0)
    for t in (1, 2, 3, 4):
        gradients = {name: rng.standard_normal(p.shape).astype(np.float32) / t for name, p in params.items()}
        updates, state = jax.device_get(update(gradients, state, params))
        params = optax.apply_updates(params, updates)
        for name, p in expected.items():
            g = gradients[name].astype(np.float64)
            if name in MATRICES:
                m[name] = beta * m[name] + (1 - beta) * g
                u = ((1 - beta) * g + beta * m[name]).reshape(MATRICES[name])
                step = 0.2 * np.sqrt(max(u.shape)) * orthogonalised(u, steps).reshape(p.shape)
            else:
                m[name], v[name] = 0.9 * m[name] + 0.1 * g, 0.999 * v[name] + 0.001 * g * g
                step = m[name] / (1 - 0.9**t) / (np.sqrt(v[name] / (1 - 0.999**t)) + 1e-8)
            rate = 0.1 / t * (0.5 if name == "square" else 1)
            expected[name] = (1 - rate * 0.3 * (name in decayed)) * p - rate * step
    assert_close(params, expected)


@functools.cache
def after_two_steps(devices, **overrides):
    learner = learners.learner({**MUON, "model.depth": 2, "optimizer.epsilon": 1e-3, **overrides}, devices)
    state = learners.random_state(learner)
    for seed in range(2):
        state, _ = learner.step(state, learners.random_batch(learner, seed))
    return jax.device_get(state.params)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"mesh.fsdp": 8},
        {"mesh.fsdp": 2, "mesh.tensor": 2, "mesh.shard_optimizer": True, "microbatch_size": 8},
    ],
    ids=str,
)
def test_eight_devices_match_one(layout):
    assert_close(after_two_steps(8, **layout), after_two_steps(1), 2e-5)
