"""What `train` and `eval` say last, and selecting by the scores that uneven classes need."""

import json

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

import vit_jax
from tests import runs
from tests.evaluation.support import run_eval, write_colours
from vit_jax import UserError, cli, storage
from vit_jax.analysis import caveats
from vit_jax.cli import closing
from vit_jax.evaluation import scorecards
from vit_jax.settings.sweep_format import grid, sweep
from vit_jax.studies import sweep as runner


def result_of(matrix):
    """From a confusion matrix."""
    true, predicted = np.divmod(np.repeat(np.arange(np.size(matrix)), np.ravel(matrix)), len(matrix))
    return scorecards.of_predictions([predicted], true, "abcdef"[: len(matrix)])


@pytest.mark.parametrize(("right", "count"), [(0, 5), (60, 78), (30, 30), (1, 1)])
def test_the_interval_is_scipys_wilson_interval(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert caveats.wilson_interval(right / count, count) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("counts", "recalls"),
    [
        ([200, 50, 20, 6, 4], [0.98, 0.9, 0.8, 0.5, 0.4]),
        ([200, 50, 20, 6, 4], [0.8] * 5),
        ([2] * 30, [0.95] * 30),
        ([100, 100, 100, 2], [0.98, 0.98, 0.98, 0.5]),
    ],
)
def test_the_balanced_accuracys_interval_holds_the_truth_and_is_not_much_too_wide(counts, recalls):
    draws = np.random.default_rng(0).binomial(counts, recalls, (1000, len(counts))) / counts
    lows, highs = np.transpose([caveats.mean_interval(shares, counts) for shares in draws])
    assert np.mean((lows <= np.mean(recalls)) & (np.mean(recalls) <= highs)) > 0.93
    assert np.mean(highs - lows) < 1.5 * 2 * 1.96 * draws.mean(1).std()


def test_a_large_even_test_set_gets_one_number():
    result = result_of([[900, 100], [100, 900]])
    assert closing.scores(result) == "Accuracy: 90.00% of 2,000 images."
    assert "Balanced accuracy: 90.00%, as" in closing.scores(result | {"train_counts": [500, 20]})


def test_a_rare_class_makes_a_large_test_set_small():
    first, second = closing.scores(result_of([[5000, 0], [5, 5]])).splitlines()
    assert "interval" not in first and second.startswith("Balanced accuracy: 75.00% (95% interval: ")


def test_classes_that_are_missed_are_named():
    result = result_of([[59, 0, 1, 0], [10, 0, 0, 0], [8, 0, 0, 0], [0, 0, 0, 0]]) | {"train_counts": [9] * 4}
    assert closing.scores(result).splitlines()[2:] == [
        "Never predicted: 'b'.",
        "Never right: 'c'.",
        "No images to score: 'd'.",
    ]


@pytest.mark.parametrize("classes", [5, 6])
def test_top_5_is_shown_from_six_classes(classes):
    result = result_of(np.eye(classes, dtype=int)) | {"top5": 1.0}
    assert ("Top-5" in closing.scores(result, top5=True)) == (classes == 6)


def test_a_run_of_an_earlier_release_or_with_damaged_details(tmp_path, caplog):
    summary = {"eval/accuracy": 0.9, "eval/top5": 1.0, "eval/count": 10}
    per_class = [{"label": "a", "count": 9, "accuracy": 1.0}, {"label": "b", "count": 1, "accuracy": 0.0}]
    details = {"eval/per_class": per_class, "eval/confusion": [[0, 0, 9], [1, 0, 1]]}
    storage.write_json(tmp_path / "evaluation.json", details)
    first, *rest = closing.run_scores(summary, tmp_path).splitlines()
    assert rest[0].startswith("Balanced accuracy: 50.00%") and rest[1:] == ["Never predicted: 'b'."]
    storage.write_json(tmp_path / "evaluation.json", {"eval/per_class": [3]})
    assert closing.run_scores(summary, tmp_path) == first and "damaged" in caplog.text


def test_a_sweep_selects_and_ranks_by_balanced_accuracy(tmp_path, capsys):
    metric = "validation/balanced_accuracy"
    shared = runs.TINY | {"select_by": metric, "keep_best": True, "eval_every": 2}
    config = sweep(
        "quickstart", grid({"optimizer.learning_rate": (0.001, 0.003)}), metric=metric, shared=shared
    )
    result = runner.run(config, tmp_path)
    bests = [max(row[metric] for row in runs.rows(tmp_path / trial["workdir"])) for trial in result["trials"]]
    assert [row["mean"] for row in result["table"]] == sorted(bests, reverse=True)
    config.sweep.metric = "validation/macro_f1"
    assert runner.run(config, tmp_path)["table"][0]["test_mean"] > 0
    with pytest.raises(UserError, match="validation/map"):
        vit_jax.train(runs.tiny(shared | {"select_by": "validation/map"}), tmp_path / "single")


PROBES = {"objective.name": "linear_probe", "objective.rate_factors": "1,3", "optimizer.name": "sgd"}
PROBES |= {"optimizer.weight_decay": 0, "optimizer.clip_norm": None, "need_validation": True}


def test_the_scores_that_chose_a_probe_are_not_given_as_held_out(tmp_path, capsys):
    source, workdir = write_colours(tmp_path / "photos", {"": 10}), tmp_path / "run"
    flags = runs.tiny_flags(PROBES | {"data.source": source, "data.holdout": 0.4})
    assert cli.main(["train", *flags, f"--workdir={workdir}"]) == 0
    summary, details = (
        json.loads((workdir / f"{name}.json").read_text()) for name in ("summary", "evaluation")
    )
    assert not [name for name in summary | details if name.startswith("eval/")]
    accuracy, printed = summary["validation/accuracy"], capsys.readouterr().out
    assert accuracy == max(rate["accuracy"] for rate in details["validation/rates"])
    assert f"{accuracy:.2%} on the validation images that chose it" in printed and "Accuracy:" not in printed
    assert vit_jax.load(workdir).weights.num_classes == 3
    assert cli.main(["report", str(workdir)]) == 0


def test_multi_label_data_from_training_to_eval(tmp_path, capsys):
    source, workdir = runs.tagged_photos(tmp_path / "photos"), tmp_path / "run"
    settings = {"data.source": source, "data.holdout": 0.4, "select_by": "validation/map"}
    flags = runs.tiny_flags(settings, keep_best=True, eval_every=3)
    assert cli.main(["train", *flags, f"--workdir={workdir}"]) == 0
    summary = json.loads((workdir / "summary.json").read_text())
    assert f"mAP: {summary['eval/map']:.2%}" in capsys.readouterr().out
    assert "validation/map" in summary["best"] and "eval/balanced_accuracy" not in summary

    result = run_eval(capsys, workdir, source, "--split=train")
    tops = vit_jax.load(workdir).predict([tmp_path / f"photos/{number}.bmp" for number in range(24)])
    scores = [[entry["probability"] for entry in sorted(top, key=lambda e: e["index"])] for top in tops]
    truth = np.tile([[1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 1]], (6, 1))
    assert result["map"] == pytest.approx(metrics.average_precision_score(truth, scores))
    assert run_eval(capsys, workdir, source)["map"] == pytest.approx(summary["eval/map"])
    assert cli.main(["eval", f"--weights={workdir}", f"--data={source}"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("mAP: ") == 1 and "Top-5" not in printed and result["top5"] == 1


def test_the_chosen_probe_is_scored_on_multi_label_data(tmp_path):
    source = runs.tagged_photos(tmp_path / "photos")
    split = {"data.source": source, "data.holdout": 0.3, "data.test_split": "holdout"}
    summary = vit_jax.train(runs.tiny(PROBES | split), tmp_path / "run")
    details = json.loads((tmp_path / "run/evaluation.json").read_text())
    assert (
        summary["validation/accuracy"] == details["validation/rates"][summary["validation/probe"]]["accuracy"]
    )
    precisions = [entry["average_precision"] for entry in details["eval/per_class"]]
    assert 0 < summary["eval/map"] == pytest.approx(np.mean(precisions))
