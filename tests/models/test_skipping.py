"""Stochastic depth that leaves out the dropped examples."""

import re

import jax
import numpy as np
import pytest

from tests import learners
from tests.trees import assert_close
from vit_jax.errors import UserError
from vit_jax.models import counting, skipping

KEYS = {"model.depth": 3, "model.drop_path": 0.6, "model.skip_dropped": True, "batch_size": 32}


@pytest.mark.parametrize(("batch", "rate"), [(32, 0.02), (32, 0.3), (12, 0.5), (7, 0.3)])
def test_each_row_is_dropped_at_the_rate_and_only_computed_rows_are_kept(batch, rate):
    def step(key):
        keys, rows = jax.random.split(key, batch), np.arange(1.0, batch + 1)
        return skipping.scales(keys, rate), skipping.on_kept(lambda x: x, keys, rate, rows) == rows

    scales, is_own = map(np.array, jax.jit(jax.vmap(step))(jax.random.split(jax.random.key(0), 4000)))
    assert np.unique(scales) == pytest.approx([0, 1 / (1 - rate)])
    assert (scales == 0).mean(axis=0) == pytest.approx(rate, abs=4 * (rate * (1 - rate) / 4000) ** 0.5)
    assert is_own[scales > 0].all()


@pytest.mark.parametrize(
    "changes",
    [
        {"model.dropout": 0.1, "model.attention_dropout": 0.1, "model.layer_scale": True},
        {"model.position": "rotary", "model.rotary_rescale": 2.0, "execution.remat": "full"},
        {"model.name": "Axial-B/4", "model.depth": 2},
    ],
)
def test_skipping_gives_what_a_scan_gives_by_multiplying(changes):
    skipped, multiplied = (learners.learner(KEYS | changes | {"execution.scan": x}) for x in (False, True))
    assert_close(learners.loss_and_gradients(skipped), learners.loss_and_gradients(multiplied), 2e-5)


@pytest.mark.parametrize("remat", ["none", "full"])
def test_the_work_falls_by_the_mean_rate(remat):
    def work(skips):
        keys = KEYS | {"model.skip_dropped": skips, "model.pool": "mean", "execution.remat": remat}
        learner = learners.learner(keys)
        return counting.count_macs(
            learner.step.jitted.trace(learner.abstract_state, learner.step.abstract_batch).jaxpr.jaxpr
        )

    # The blocks keep 16, 12 and 7 of 16. The patch projection and the head keep all.
    assert work(True) / work(False) == pytest.approx(35 / 48, abs=0.03)


def test_eight_devices_match_one_even_if_a_group_spans_several():
    eight = learners.learner(KEYS | {"mesh.fsdp": 2, "mesh.tensor": 2}, 8)
    assert_close(
        learners.loss_and_gradients(eight), learners.loss_and_gradients(learners.learner(KEYS)), 1e-4
    )


def test_no_example_moves_if_each_device_has_whole_groups():
    text = learners.learner(KEYS | {"batch_size": 128}, 8).step.lower().compile().as_text()
    assert "all-reduce" in text and not re.search("all-gather|all-to-all|collective-permute", text)


def test_microbatches_are_refused():
    with pytest.raises(UserError, match="skip_dropped=False"):
        learners.learner(KEYS | {"microbatch_size": 16})
    learners.learner(KEYS | {"microbatch_size": 16, "model.skip_dropped": False})
