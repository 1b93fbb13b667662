"""The head and its cross-validation, against scikit-learn."""

import numpy as np
import pytest
from scipy import special
from sklearn import linear_model, metrics, model_selection, pipeline, preprocessing

from vit_jax.fitting import cross_validation, head, logistic
from vit_jax.fitting.table import FeatureTable

SIZES = (60, 25, 9, 5)


def table_of(features, labels):
    table = FeatureTable(np.asarray(labels, np.int32))
    for row in np.random.default_rng(0).permutation(len(features)):
        table.put(row, features[row])
    return table


def fit_table(*arguments, **options):
    fitted, choice, _ = head.fit_table(*arguments, **options)
    return fitted, vars(choice)


def blobs(sizes=SIZES, noise=1.5, seed=0):
    """Features on very different scales, and far from zero."""
    centres, random = np.random.default_rng(0).normal(size=(len(sizes), 12)), np.random.default_rng(seed + 1)
    labels = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    features = (random.normal(centres[labels], noise) + 10) * np.geomspace(0.1, 30, 12)
    return features.astype(np.float32), labels


def tagged():
    features, _ = blobs()
    standard = preprocessing.scale(features.astype(float))
    targets = standard[:, :3] + np.random.default_rng(5).normal(0, 0.7, (len(features), 3)) > [0, 0.8, 1.5]
    return features, -np.sort(-np.where(targets, np.arange(3), -1)), targets


def reference(l2):
    regression = linear_model.LogisticRegression(C=1 / l2, class_weight="balanced", tol=1e-9, max_iter=5000)
    return pipeline.make_pipeline(preprocessing.StandardScaler(), regression)


def solved(table, num_classes, sigmoid, l2):
    scaling, loss = logistic.Scaling.of(table), logistic.BalancedLoss(table.labels, num_classes, sigmoid)
    return scaling.absorb(logistic.solve(table, loss, scaling, l2))


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr("vit_jax.fitting.table._CHUNK_ROWS", 32)
    monkeypatch.setattr(logistic, "_BLOCK_LOGITS", 100)


@pytest.mark.parametrize("l2", [1.0, 100.0, 1e4])
def test_the_softmax_head_is_scikit_learns(l2):
    features, labels = blobs()
    ours = special.softmax(solved(table_of(features, labels), 4, False, l2)(features), axis=1)
    theirs = reference(l2).fit(features.astype(float), labels).predict_proba(features)
    np.testing.assert_allclose(ours, theirs, atol=0.01 * (theirs.max() - theirs.min()))


@pytest.mark.parametrize("l2", [0.1, 1e3])
def test_many_small_classes_and_more_features_than_images(l2):
    random, labels = np.random.default_rng(0), np.repeat(np.arange(30), 3)
    latent = random.normal(size=(30, 100))[labels] + random.normal(size=(90, 100))
    features = np.float32((latent / np.arange(1, 101)) @ random.normal(size=(100, 100)))  # Correlated.
    ours = solved(table_of(features, labels), 30, False, l2)
    scaler, theirs = reference(l2).fit(features.astype(float), labels)
    expected = theirs.coef_.T / scaler.scale_[:, None]
    assert np.linalg.norm(ours.kernel - expected) < 0.005 * np.linalg.norm(expected)


def test_the_sigmoid_head_is_one_of_scikit_learns_for_each_label():
    features, labels, targets = tagged()
    assert (labels[:, 0] == -1).any() and (labels[:, 1] >= 0).any()
    ours = special.expit(solved(table_of(features, labels), 3, True, 10.0)(features))
    for label in range(3):
        theirs = reference(10.0).fit(features.astype(float), targets[:, label]).predict_proba(features)
        np.testing.assert_allclose(ours[:, label], theirs[:, 1], atol=3e-3)


def test_cross_validation_scores_images_that_were_left_out(monkeypatch):
    features, labels = blobs()
    folds = cross_validation.deal(labels, np.random.default_rng(3))
    assert all(np.ptp(np.bincount(folds[labels == k], minlength=5)) <= 1 for k in range(4))
    monkeypatch.setattr(cross_validation, "deal", lambda *_: folds)
    _, record = fit_table(table_of(features, labels), 4, False, seed=0)
    standard, split = preprocessing.scale(features.astype(float)), model_selection.PredefinedSplit(folds)
    assert len(record["tried"]) >= 3
    for tried in record["tried"]:
        predicted = model_selection.cross_val_predict(reference(tried["l2"])[-1], standard, labels, cv=split)
        assert tried["score"] == pytest.approx(metrics.balanced_accuracy_score(labels, predicted), abs=0.011)
    assert record["score"] == max(tried["score"] for tried in record["tried"]) < 1


def test_copies_share_a_fold_so_noise_scores_as_chance():
    random = np.random.default_rng(0)
    kin = random.permutation(np.repeat(np.arange(60), 3))
    table = table_of(np.float32(random.normal(size=(60, 100)))[kin], kin % 2)
    assert fit_table(table, 2, False, 0)[1]["score"] > 0.9
    assert fit_table(table, 2, False, 0, kin)[1]["score"] < 0.7


def test_patients_with_several_classes_are_spread_by_their_rarest():
    patients = np.repeat(np.arange(21), 2) * 7
    labels = np.int32([[0, 0]] * 15 + [[0, 1]] * 5 + [[0, 2]]).ravel()
    folds = cross_validation.deal(labels, np.random.default_rng(0), patients).reshape(21, 2)
    assert (folds[:, 0] == folds[:, 1]).all()
    assert np.bincount(folds[:15, 0]).tolist() == [3] * 5 and sorted(folds[15:20, 0]) == [0, 1, 2, 3, 4]
    assert folds[20, 0] == -1  # No other patient could teach its class.


def test_probabilities_match_how_often_the_head_is_right():
    fitted, _ = fit_table(table_of(*blobs((200, 80, 40, 20), noise=2)), 4, False, seed=0)
    features, labels = blobs((500,) * 4, noise=2, seed=1)
    scores = special.softmax(fitted(features), axis=1)
    assert scores.max(axis=1).mean() == pytest.approx((scores.argmax(axis=1) == labels).mean(), abs=0.08)


def test_probabilities_hold_when_the_cross_validation_saw_a_small_share(monkeypatch):
    monkeypatch.setattr(cross_validation, "MOST_IMAGES", 160)
    monkeypatch.setattr(cross_validation, "PENALTIES", (100.0,))  # Strong for 160 images, and weak for all.
    monkeypatch.setattr(cross_validation, "_beyond", lambda *_: [])
    monkeypatch.setattr("vit_jax.fitting.table._CHUNK_ROWS", 1024)
    monkeypatch.setattr(logistic, "_BLOCK_LOGITS", 4096)
    fitted, _ = fit_table(table_of(*blobs((1000,) * 4, noise=2)), 4, False, seed=0)
    features, labels = blobs((500,) * 4, noise=2, seed=1)
    scores = special.softmax(fitted(features), axis=1)
    assert scores.max(axis=1).mean() == pytest.approx((scores.argmax(axis=1) == labels).mean(), abs=0.06)


def test_several_labels_are_chosen_for_by_average_precision():
    features, labels, targets = tagged()
    fitted, record = fit_table(table_of(features, labels), 4, True, seed=0)  # No image has the fourth.
    logits = fitted(features)
    assert 0.5 < record["score"] < 1 and (logits[:, 3] < 0).all()
    expected = metrics.average_precision_score(targets, logits[:, :3])
    assert cross_validation.score(logits, labels) == pytest.approx(expected)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (30, 2, 1), (20, 0, 5)])
def test_tiny_and_empty_classes_and_constant_features(sizes):
    features, labels = blobs(sizes, noise=0.1)
    features[:, 3] = 7.0
    fitted, record = fit_table(table_of(features, labels), 3, False, seed=0)
    assert (fitted(features).argmax(axis=1) == labels).all() and not fitted.kernel[3].any()
    assert record["images"] == sum(size for size in sizes if size > 1)
    assert ("untested" in head.describe(record | {"metric": "balanced_accuracy"})) == (max(sizes) == 1)


def test_a_large_table_is_thinned_for_cross_validation_but_keeps_its_rare_classes(monkeypatch):
    features, labels = blobs()
    kept = cross_validation.sample(labels, 40, np.random.default_rng(0))
    assert np.bincount(labels[kept]).tolist() == [13, 13, 9, 5]
    table = table_of(features, labels)
    np.testing.assert_array_equal(table.select(kept)[0], features[kept])
    monkeypatch.setattr(cross_validation, "MOST_IMAGES", 40)
    fitted, record = fit_table(table, 4, False, seed=0)
    on_all = solved(table, 4, False, record["l2"])
    assert record["images"] == 40
    np.testing.assert_allclose(fitted.kernel, record["scale"] * on_all.kernel, rtol=0.02)


@pytest.mark.parametrize("grid", [(1e3,), (1e3, 1e2), (1e-2, 1e-3)])
def test_a_best_penalty_at_an_edge_extends_the_grid(monkeypatch, grid):
    features, labels = blobs((120,) * 4, noise=2)
    table = table_of(
        features @ (np.eye(12) / features.std(0)[:, None] + np.tri(12) / features.std(0)[:, None]), labels
    )
    monkeypatch.setattr(cross_validation, "PENALTIES", grid)
    _, record = fit_table(table, 4, False, seed=0)
    tried = [each["l2"] for each in record["tried"]]
    assert len(tried) > len(grid) and tried[0] > record["l2"] > tried[-1]
    np.testing.assert_allclose(np.diff(np.log10(tried)), -1)


def test_flipped_labels_are_the_most_doubted():
    features, labels = blobs((100,) * 4, noise=0.3)
    flipped, noisy = np.arange(0, 400, 25), labels.copy()
    noisy[flipped] = (labels[flipped] + 1) % 4
    doubts = head.fit_table(table_of(features, noisy), 4, False, seed=0)[2]
    worst = np.argsort(doubts.margin)[: len(flipped)]
    assert sorted(doubts.row[worst]) == flipped.tolist()
    assert (doubts.rival[worst] == labels[doubts.row[worst]]).all() and doubts.probability[worst].min() > 0.5


def test_a_missing_and_a_surplus_label_are_the_most_doubted():
    features, labels = blobs((100,) * 3, noise=0.15)
    tags = np.stack([labels, np.full(300, -1)], axis=1)
    tags[[0, 2]], tags[1, 1] = -1, (labels[1] + 1) % 3
    doubts = head.fit_table(table_of(features, tags), 3, True, seed=0)[2]
    worst = np.sort(np.argsort(doubts.margin)[:3])[:2]
    assert doubts.row[worst].tolist() == [0, 1]
    assert (doubts.label[worst].tolist(), doubts.rival[worst].tolist()) == ([-1, tags[1, 1]], [labels[0], -1])


def test_new_images_set_the_scale_if_the_features_flatter_the_training_images():
    train, (features, labels) = blobs((100,) * 4, noise=0.3), blobs((200,) * 4, noise=2, seed=1)
    gaps = []
    for calibration in (None, table_of(*blobs((50,) * 4, noise=2, seed=2))):
        fitted, _ = fit_table(table_of(*train), 4, False, seed=0, calibration=calibration)
        scores = special.softmax(fitted(features), axis=1)
        gaps.append(abs(scores.max(axis=1).mean() - (scores.argmax(axis=1) == labels).mean()))
    assert gaps[1] < 0.07 and gaps[0] > 0.15
