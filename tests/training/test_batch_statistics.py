"""BatchNorm's statistics under Polyak's average and under optimizer.freeze."""

import jax
import numpy as np
import pytest
import torch

from tests import learners
from tests.trees import assert_close, randomised
from vit_jax.models import Classifier
from vit_jax.training import averaging
from vit_jax.training.state import flatten

RESNET = {key: None for key in ("model.depth", "model.width", "model.mlp_dim", "model.num_heads")}
RESNET |= {"model.name": "ResNet14", "model.units": (1,), "model.width_factor": 0.0625}
VIT = {"model.mlp_norm": "batch", "model.depth": 2}
FAST = {"optimizer.name": "sgd", "optimizer.learning_rate": 0.5, "schedule.decay": "constant"}


def start(learner):
    variables = randomised(learner.abstract_variables)
    variables["batch_stats"] = jax.tree.map(lambda x: np.abs(x) + 0.5, variables["batch_stats"])
    return learner.init(0, variables), variables


def test_the_average_is_evaluated_with_statistics_of_its_own_activations():
    learner = learners.learner(RESNET | FAST | {"optimizer.polyak": 0.9})
    state, variables = start(learner)
    expected = variables["batch_stats"]["backbone"]["root_norm"]
    for seed in range(4):
        batch = learners.random_batch(learner, seed)
        state, _ = learner.step(state, batch)
        pixels = torch.tensor(np.array(batch["views"][0]) / 127.5 - 1).permute(0, 3, 1, 2)
        kernel = torch.tensor(np.float64(state.average["backbone"]["root_conv"]["kernel"]))
        out = torch.nn.functional.conv2d(pixels, kernel.permute(3, 2, 0, 1), stride=2, padding=3).numpy()
        measured = {"mean": out.mean((0, 2, 3)), "var": out.var((0, 2, 3))}
        expected = {name: 0.9 * expected[name] + 0.1 * measured[name] for name in measured}
    assert_close(jax.device_get(state.variables["batch_stats"]["backbone"]["root_norm"]), expected, 1e-4)
    live = state.objective["batch_stats"]["backbone"]["root_norm"]
    assert not np.allclose(live["mean"], expected["mean"], atol=1e-3)


def test_a_slow_average_is_measured_rarely_but_in_all_the_last_steps():
    steps = np.arange(20_000)
    due = np.array(averaging.statistics_are_due(averaging.share_of_step(0.9999, steps), steps, 20_000))
    assert due[:190].all() and due[-50:].all()
    assert np.flatnonzero(due[3200:3250]).tolist() == [0, 16, 32, 48]


@pytest.mark.parametrize("model", [RESNET | {"optimizer.polyak": 0.5}, VIT], ids=["resnet", "vit"])
def test_a_frozen_backbone_trains_the_head_on_the_features_that_evaluation_sees(model):
    learner = learners.learner(model | FAST | {"optimizer.freeze": "backbone"})
    (state, variables), batch = start(learner), learners.random_batch(learner)
    state, metrics = learner.step(state, batch)
    assert_close(jax.device_get(state.objective["batch_stats"]), variables["batch_stats"], 0)
    assert_close(jax.device_get(state.variables["batch_stats"]), variables["batch_stats"], 0)
    evaluate = jax.jit(Classifier(learner.objective.task.model, 5).apply)
    logits = torch.tensor(np.array(evaluate(variables, np.array(batch["views"][0]) / 127.5 - 1)))
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(np.int64(batch["label"])))
    assert float(metrics["loss"]) == pytest.approx(float(loss), rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "frozen"),
    [
        (RESNET | {"execution.remat": "full"}, "norm2"),
        (VIT | {"execution.scan": True, "objective.name": "byol", "optimizer.polyak": 0.5}, "block_0"),
    ],
    ids=["rematerialised", "scanned"],
)
def test_only_the_frozen_layers_keep_their_statistics(settings, frozen):
    learner = learners.learner(settings | FAST | {"optimizer.freeze": frozen}, devices=2)
    state, variables = start(learner)
    state, _ = learner.step(state, learners.random_batch(learner))
    before = flatten(variables["batch_stats"])
    for statistics in (state.objective["batch_stats"], state.variables["batch_stats"]):
        unchanged = {name for name, value in flatten(statistics).items() if (value == before[name]).all()}
        assert unchanged and unchanged == {name for name in before if f"/{frozen}/" in name}
