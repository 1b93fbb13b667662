"""Balanced accuracy, F1 and average precision are scikit-learn's."""

import contextlib
import dataclasses
import tracemalloc

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from vit_jax import data
from vit_jax.data.splits import pad_labels
from vit_jax.evaluation import scorecards

# scikit-learn warns of the absent classes, which are the point here.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def digits():
    return data.open_source(data.SourceSpec("digits"))


def scored(source, logits, labels, loss="softmax", size=100):
    order = np.random.default_rng(0).permutation(len(labels))
    batches = [(np.float32(logits[rows]), labels[rows], rows) for rows in order.reshape(-1, size)]
    return scorecards.score_logits(source, {"test": batches}, loss)


def column(details, name):
    return [entry[name] for entry in details["eval/per_class"]]


def check_classes(details, truth, predicted):
    expected = metrics.precision_recall_fscore_support(truth, predicted, labels=np.arange(10))
    for name, values in zip(("precision", "recall", "f1", "count"), expected, strict=True):
        assert column(details, name) == pytest.approx(values), name


def test_one_label_an_image(digits):
    rng = np.random.default_rng(0)
    labels = rng.choice(8, 300, p=np.arange(1, 9) / 36)  # No image is an 8 or a 9.
    logits = (rng.normal(size=(300, 10)) + 2 * np.eye(10)[labels]).round() + 5  # Many ties.
    logits[:, [1, 9]] = -9  # Neither is ever predicted, but 8 is.
    numbers, details = scored(digits, logits, labels)
    predicted = logits.argmax(1)
    assert 8 in predicted and 1 in labels
    assert numbers["eval/balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(labels, predicted)
    )
    assert numbers["eval/macro_f1"] == pytest.approx(
        metrics.f1_score(labels, predicted, labels=np.arange(8), average="macro")
    )
    assert numbers.keys() == {f"eval/{name}" for name in scorecards.metric_directions(False)}
    check_classes(details, labels, predicted)
    assert column(details, "predicted") == np.bincount(predicted, minlength=10).tolist()
    assert details["eval/train_counts"] == np.bincount(digits.splits["train"].labels()).tolist()
    assert (numbers, details) == scored(digits, logits, labels, size=300)


@pytest.mark.parametrize("loss", ["sigmoid", "softmax"])
def test_several_labels_an_image(digits, loss, monkeypatch):
    monkeypatch.setattr(scorecards, "_BYTES_IN_MEMORY", 1000)
    monkeypatch.setattr(scorecards, "_SCORES_A_BLOCK", 170)
    rng = np.random.default_rng(1)
    truth = rng.random((300, 10)) < np.linspace(0, 0.4, 10)  # No image has label 0, and some have none.
    logits = rng.normal(size=(300, 10)) + 2 * truth - 1
    if loss == "sigmoid":
        logits = logits.round()  # Ties, and both 0.0 and -0.0.
        logits[:, 3] = -2
    probabilities = special.expit(logits) if loss == "sigmoid" else special.softmax(logits, 1)
    labels = pad_labels([np.flatnonzero(row) for row in truth])
    numbers, details = scored(dataclasses.replace(digits, multi_label=True), logits, labels, loss)
    assert numbers["eval/map"] == pytest.approx(
        metrics.average_precision_score(truth[:, 1:], probabilities[:, 1:])
    )
    assert numbers["eval/macro_f1"] == pytest.approx(
        metrics.f1_score(truth, probabilities > 0.5, labels=np.arange(1, 10), average="macro")
    )
    assert numbers.keys() == {f"eval/{name}" for name in scorecards.metric_directions(True)}
    expected = metrics.average_precision_score(truth, probabilities, average=None)
    assert column(details, "average_precision") == pytest.approx(expected)
    check_classes(details, truth, probabilities > 0.5)


def test_scores_that_are_not_finite_are_ranked():
    with contextlib.closing(scorecards.AveragePrecision(1)) as ranking:
        ranking.add(np.float32([[np.inf], [1], [np.nan], [-np.inf]]), np.bool_([[1], [0], [1], [0]]))
        assert ranking.result() == pytest.approx([(1 + 2 / 4) / 2])


def test_memory_does_not_grow_with_images_times_labels(monkeypatch):
    monkeypatch.setattr(scorecards, "_BYTES_IN_MEMORY", 1 << 16)
    monkeypatch.setattr(scorecards, "_SCORES_A_BLOCK", 1 << 14)
    rng, images, labels = np.random.default_rng(0), 2000, 2000

    def batches():
        for index in np.arange(images).reshape(-1, 20):
            truth = rng.integers(0, labels, (20, 2))
            scores = rng.random((20, labels), np.float32)
            yield {"label_scores": scores, "truth": truth, "top": truth, "index": index}

    tracemalloc.start()
    card = scorecards.scorecard(batches(), [""] * labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert card.average_precision.mean() > 0 and peak < 4 * images * labels / 5
