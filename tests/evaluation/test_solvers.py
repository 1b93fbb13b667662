"""The protocols' arithmetic, against scikit-learn."""

import tracemalloc

import numpy as np
import pytest
from sklearn import metrics
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsClassifier

from vit_jax import data
from vit_jax.errors import UserError
from vit_jax.evaluation import fewshot, knn, probes, scorecards


def clusters(count, width, classes, seed):
    rng, labels = np.random.default_rng(seed), np.arange(count) % classes
    centres = np.random.default_rng(0).normal(size=(classes, width))
    features = (0.5 * centres[labels] + rng.normal(size=(count, width))) * rng.uniform(0.5, 3, (count, 1))
    return features.astype(np.float32), labels


@pytest.mark.parametrize("count", [15, 300], ids=["fewer examples than features", "more"])
@pytest.mark.parametrize("l2", [1.0, 1024.0])
def test_the_ridge_is_scikit_learns(count, l2):
    (train, labels), (test, _) = clusters(count, 40, 5, 1), clusters(5000, 40, 5, 2)
    train[:, 3] = test[:, 3] = 7  # A dead feature.

    def design(x):
        standard = (x - train.mean(0, np.float64)) / (train.std(0, np.float64) + 1e-5)
        return np.c_[standard, np.full(len(x), 100)]

    expected = Ridge(l2, fit_intercept=False).fit(design(train), 2 * np.eye(5)[labels] - 1)
    ridge = fewshot.fit(train, labels, 5, l2)
    np.testing.assert_allclose(ridge.weights, expected.coef_.T, atol=1e-9)
    np.testing.assert_array_equal(ridge.predict(test), expected.predict(design(test)).argmax(1))


def test_each_seed_draws_its_own_balanced_shots():
    source = data.open_source(data.SourceSpec("digits"))
    probe = fewshot.Probe(source, shots=(5, 1), seeds=3)
    assert probe.shots == [1, 5] and probe.support.count <= 3 * 10 * 5
    drawn = probe.support.labels()[probe.draws]
    np.testing.assert_array_equal(drawn, np.broadcast_to(np.arange(10)[:, None], (3, 10, 5)))
    sets = [frozenset(draw.ravel()) for draw in probe.draws]
    assert {len(each) for each in sets} == {50} and len(set(sets)) == 3
    alone = fewshot.Probe(source, shots=(1,), seeds=3)  # Asking for other shots too changes no result.
    np.testing.assert_array_equal(alone.support.ids[alone.draws], probe.support.ids[probe.draws[..., :1]])


def test_shots_that_a_class_cannot_give_are_refused_or_left_out(colours):
    source = data.open_source(data.SourceSpec(str(colours)))
    assert fewshot.Probe(source).shots == [1, 5, 10]
    with pytest.raises(UserError, match=r"21 shots .* 'blue' .* has 20"):
        fewshot.Probe(source, (21,))


def knn_predict(bank, labels, *arguments, **options):
    batches = (slice(start, start + 32) for start in range(0, len(bank), 32))
    return knn.classify(
        ({"features": bank[at], "label": labels[at]} for at in batches), *arguments, **options
    )


@pytest.mark.parametrize("neighbours", [1, 20, 200])
def test_knn_is_scikit_learns_in_any_chunks(neighbours, monkeypatch):
    monkeypatch.setattr(knn, "_BANK_CHUNK", 90)
    monkeypatch.setattr(knn, "_QUERY_CHUNK", 64)
    (bank, labels), (queries, _) = clusters(700, 12, 6, 1), clusters(150, 12, 6, 2)
    reference = KNeighborsClassifier(neighbours, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.2))
    expected = reference.fit(bank, labels).predict(queries)
    np.testing.assert_array_equal(knn_predict(bank, labels, queries, 6, neighbours, 0.2), expected)


def test_knn_with_a_short_or_unlabelled_bank():
    bank, queries = np.float32([[1, 0], [1, 0.2], [0, 1], [0, 0]]), np.float32([[2, 0], [0, 3]])
    assert knn_predict(bank, np.array([-1, 2, 1, 0]), queries, 3, temperature=1e-4).tolist() == [2, 1]
    assert knn_predict(bank, np.full(4, -1), queries, 3).tolist() == [-1, -1]
    assert knn_predict(bank[:0], np.zeros(0, int), queries, 3).tolist() == [-1, -1]


def test_knn_memory_does_not_grow_with_the_bank():
    def peak(count):
        (bank, labels), (queries, _) = clusters(count, 8, 5, 1), clusters(64, 8, 5, 2)
        tracemalloc.start()
        knn_predict(bank, labels, queries, 5)
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    assert peak(160_000) < 1.2 * peak(20_000)


def judged(logits, labels):
    rows = {name: np.asarray(x) for name, x in scorecards.judge(np.float32(logits), labels).items()}
    return rows | {"index": np.arange(len(labels))}


def test_scores_and_confusion_are_scikit_learns():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 8, 300)  # The ninth class has no example.
    logits = rng.normal(size=(300, 9)) + 1.5 * np.eye(9)[labels]
    rows, classes = judged(logits, labels), np.arange(9)
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert scorecards.score(rows) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, logits.argmax(1)),
            "top5": metrics.top_k_accuracy_score(labels, logits, k=5, labels=classes),
            "loss": metrics.log_loss(labels, probabilities, labels=classes),
            "count": 300,
        }
    )
    details, matrix = scorecards.breakdown(rows, "abcdefghi"), np.zeros((9, 9), int)
    for true, predicted, count in details["confusion"]:
        matrix[true, predicted] = count
    np.testing.assert_array_equal(matrix, metrics.confusion_matrix(labels, logits.argmax(1), labels=classes))
    recalls = metrics.recall_score(labels, logits.argmax(1), labels=classes[:8], average=None)
    assert [entry["accuracy"] for entry in details["per_class"][:8]] == pytest.approx(recalls)
    assert details["per_class"][8] == {"label": "i", "count": 0, "accuracy": None}

    split = data.open_source(data.SourceSpec("digits")).splits["test"]
    worst = scorecards.mistakes(rows, "abcdefghi", split, thumbnails=False)
    confidence = np.where(logits.argmax(1) != labels, probabilities.max(1), 0)
    assert [entry["name"] for entry in worst] == [split.name_of(i) for i in np.argsort(-confidence)[:24]]
    assert worst[0]["probability"] == pytest.approx(confidence.max())


def test_any_of_several_labels_is_right():
    rows = judged(np.eye(3)[[1, 2, 0]], np.array([[0, 1], [0, 1], [0, -1]]))
    assert scorecards.score(rows)["accuracy"] == pytest.approx(2 / 3)
    details = scorecards.breakdown(rows, "abc")
    assert [entry["count"] for entry in details["per_class"]] == [3, 2, 0]
    assert details["confusion"] == [[0, 0, 1], [0, 2, 1], [1, 1, 1]]


def test_probes_that_tie_on_accuracy_are_told_apart_by_loss():
    labels = np.array([0, 1, 2])
    each = [judged(scale * np.eye(3)[labels], labels) for scale in (1, 3, -1)]
    assert probes.best_of(each) == (1, [1.0, 1.0, 0.0])
