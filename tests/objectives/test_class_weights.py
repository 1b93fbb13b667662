"""Weighted losses against PyTorch, and balanced weights against scikit-learn."""

import dataclasses
import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.utils.class_weight import compute_sample_weight

import vit_jax
from tests import learners
from tests.runs import rows, tiny
from tests.trees import assert_close
from vit_jax.errors import UserError
from vit_jax.experiment import build
from vit_jax.objectives import ObjectiveSpec, Supervised

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.standard_normal((40, 5)).astype(np.float32)
LABELS = np.repeat([0, 1, 2, 4], [25, 10, 4, 1])  # No image has class 3.
ONE_HOT = np.eye(5, dtype=np.float32)[LABELS]
TAGS = (RANDOM.random((40, 5)) < [0.8, 0.3, 0.1, 0, 1]).astype(np.float32)
WEIGHTS = (0.5, 1.0, 4.0, 2.0, 0.0)
THREE = {"objective.class_weights": (1, 2, 3)}


def losses(targets, **keys):
    counts = tuple(targets.sum(0).round().astype(int).tolist())
    task = dataclasses.replace(learners.learner().objective.task, class_counts=counts, num_examples=40)
    return np.asarray(Supervised(ObjectiveSpec(**keys), task).example_losses(LOGITS, targets))


def test_numbers_are_pytorchs_weight_and_pos_weight():
    logits, weights = torch.tensor(LOGITS), torch.tensor(WEIGHTS)
    mixed = 0.7 * ONE_HOT + 0.3 * ONE_HOT[::-1]
    for targets in (ONE_HOT, mixed):
        expected = F.cross_entropy(logits, torch.tensor(targets), weights, reduction="none")
        assert_close(losses(targets, class_weights=WEIGHTS), expected.numpy())
    for targets in (TAGS, mixed):
        expected = F.binary_cross_entropy_with_logits(
            logits, torch.tensor(targets), pos_weight=weights, reduction="none"
        )
        assert_close(losses(targets, class_weights=WEIGHTS, loss="sigmoid"), expected.sum(1).numpy())


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_balanced_weights_are_scikit_learns(smoothing):
    logits, keys = torch.tensor(LOGITS), dict(class_weights="balanced", label_smoothing=smoothing)
    plain = F.cross_entropy(logits, torch.tensor(LABELS), reduction="none", label_smoothing=smoothing)
    assert_close(losses(ONE_HOT, **keys), compute_sample_weight("balanced", LABELS) * plain.numpy())

    smoothed = torch.tensor((1 - smoothing) * TAGS + smoothing / 5)
    plain = F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none")
    weights = np.stack([compute_sample_weight("balanced", column) for column in TAGS.T], axis=1)
    assert_close(losses(TAGS, loss="sigmoid", **keys), (weights * plain.numpy()).sum(1))


@pytest.mark.parametrize("name", ["supervised", "linear_probe"])
def test_microbatches_and_shards_change_nothing(name):
    settings = {"objective.name": name, "objective.class_weights": "0.5,1,4,2,0", "augment.mixup": 0.5}
    whole = learners.loss_and_gradients(learners.learner(settings))
    cut = learners.learner(settings | {"microbatch_size": 4, "mesh.fsdp": 2}, devices=4)
    assert_close(learners.loss_and_gradients(cut), whole)


@pytest.mark.parametrize("wrong", ["balance", 2, (1, -1), (0, 0), ("a", "b"), (), True, (1, float("nan"))])
def test_other_values_are_refused(wrong):
    with pytest.raises(UserError, match="class_weights must be balanced, or"):
        ObjectiveSpec(class_weights=wrong)


def test_the_number_of_weights_is_checked_once_the_classes_are_known():
    build.check(learners.small({"data.num_classes": None, **THREE}))
    with pytest.raises(UserError, match="has 3 numbers, but the data has 5 classes"):
        learners.learner(THREE)


def test_a_run_counts_its_training_split(tmp_path, one_device, caplog):
    def split(counts):
        return [(np.zeros((8, 8, 1), np.uint8), label) for label in np.repeat([0, 1, 2], counts).tolist()]

    keys = {"objective.class_weights": "balanced", "objective.label_smoothing": 0.0, "data.copies": "keep"}
    config = tiny(keys, total_steps=1, batch_size=32)
    with caplog.at_level(logging.INFO):
        vit_jax.train(config, tmp_path, data={"train": split([20, 8, 4]), "test": split([1, 1, 5])})
    # The new head is zero, and the batch is the whole split, whose balanced weights average 1.
    assert rows(tmp_path)[0]["train/loss"] == pytest.approx(np.log(3), rel=1e-5)
    assert rows(tmp_path)[0]["train/gradient_norm"] < 1e-5  # Without weights it would be large.
    assert "range from 0.533 to 2.67" in caplog.text
