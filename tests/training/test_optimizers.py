"""Optimizers and schedules against plain NumPy."""

import math

import jax
import numpy as np
import optax
import pytest

from tests import learners
from tests.trees import assert_close
from vit_jax.errors import UserError
from vit_jax.training.optimizers import OptimizerSpec, create_optimizer, matching
from vit_jax.training.schedules import ScheduleSpec, create_schedule, rates_of, warmup_length

norm = np.linalg.norm


@pytest.mark.parametrize("name", ["adamw", "sgd", "lamb", "lars"])
def test_updates_follow_the_formulas(name):
    rng = np.random.default_rng(0)
    expected = {"a/kernel": rng.standard_normal((3, 4)), "a/bias": rng.standard_normal(4)}
    params = {key: value.astype(np.float32) for key, value in expected.items()}
    spec = OptimizerSpec(name, weight_decay=0.3, clip_norm=2.0, trust=0.5)
    optimizer = create_optimizer(spec, lambda step: 0.1 / (step + 1), decayed=["a/kernel"])
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    m, v = dict.fromkeys(params, 0), dict.fromkeys(params, 0)
    for t in (1, 2, 3):
        gradients = {key: rng.standard_normal(p.shape).astype(np.float32) / t**2 for key, p in params.items()}
        updates, state = update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        clip = min(1, 2 / math.hypot(*map(norm, gradients.values())))
        for key, p in expected.items():
            g, decay = gradients[key] * clip, 0.3 * p * (key == "a/kernel")
            if name in ("adamw", "lamb"):
                m[key], v[key] = 0.9 * m[key] + 0.1 * g, 0.999 * v[key] + 0.001 * g * g
                step = m[key] / (1 - 0.9**t) / (np.sqrt(v[key] / (1 - 0.999**t)) + 1e-8) + decay
                step *= norm(p) / norm(step) if name == "lamb" else 1
            else:
                trust = 0.5 * norm(p) / norm(g + decay) if name == "lars" and p.ndim > 1 else 1
                step = m[key] = 0.9 * m[key] + trust * (g + decay)
            expected[key] = p - 0.1 / t * step
    assert_close(params, expected)


@pytest.mark.parametrize(
    ("decay", "after_warmup"),
    [
        ("cosine", lambda t: 0.2 + 1.8 * (1 + math.cos(math.pi * (t - 10) / 90)) / 2),
        ("linear", lambda t: 2 - 1.8 * (t - 10) / 90),
        ("step", lambda t: 2 * 0.1 ** sum(t >= drop for drop in (30, 60, 90))),
        ("constant", lambda t: 2),
    ],
)
def test_schedules(decay, after_warmup):
    spec = ScheduleSpec(decay, start_rate=0.5, end_rate=0.2)
    schedule = create_schedule(spec, rates_of(spec, 2.0), 10, 100)
    expected = [0.5 + 0.15 * t if t < 10 else after_warmup(t) for t in range(100)]
    assert_close(jax.jit(jax.vmap(schedule))(np.arange(100)), np.array(expected))


def test_warmup_follows_the_length_of_the_run():
    assert warmup_length(ScheduleSpec(warmup_steps=10_000), 50_000, 0) == 10_000
    assert warmup_length(ScheduleSpec(warmup_steps=10_000), 200, 0) == 20
    assert warmup_length(ScheduleSpec(warmup_epochs=40), 3000, 10) == 400


def test_rate_follows_the_batch_and_warmup_follows_total_steps():
    overrides = {
        "optimizer.reference_batch": 8,
        "epochs": 100,
        "total_steps": 50,
        "schedule.warmup_epochs": 40,
    }
    schedule = learners.learner(overrides).rates.constant.schedule
    assert [float(schedule(10)), float(schedule(20))] == pytest.approx([1e-3, 2e-3])


def test_patterns_match_whole_parts_of_names():
    names = ["block_1/kernel", "block_10/kernel", "block_1/bias"]
    assert matching(["block_1"], names, "key") == {"block_1/kernel", "block_1/bias"}
    with pytest.raises(UserError, match="Did you mean 'kernel'"):
        matching(["kernal"], names, "key")
    with pytest.raises(UserError, match="regular expression"):
        matching(["*"], names, "key")


def test_freezing_and_polyak_averaging():
    learner = learners.learner(
        {"optimizer.freeze": "backbone", "optimizer.polyak": 0.5, "optimizer.learning_rate": 0.1}
    )
    start = learners.random_state(learner)
    backbone = jax.tree.map(np.array, start.params["backbone"])
    state, heads = start._replace(average=jax.tree.map(lambda x: x + 0, start.params)), []
    for _ in range(3):
        state, _ = learner.step(state, learners.random_batch(learner))
        heads.append(np.array(state.params["head"]["kernel"]))
    assert_close(state.params["backbone"], backbone, 0)
    assert list(state.optimizer["adam"].mu) == ["head/bias", "head/kernel"]
    assert_close(state.variables["params"]["head"]["kernel"], (heads[0] + 2 * heads[1] + 4 * heads[2]) / 7)
