"""The evaluators of a run, and the protocols that train."""

import base64
import dataclasses
import io
import json

import jax
import numpy as np
import optax
import pytest
from PIL import Image

import vit_jax
from tests import runs
from tests.evaluation.support import random_weights, refusal, run_eval, write_colours
from tests.trees import assert_close, randomised
from vit_jax import data, experiment, weights
from vit_jax.errors import UserError
from vit_jax.experiment import evaluators
from vit_jax.models import Classifier
from vit_jax.studies import development, finetune
from vit_jax.studies.request import Request


def read(path):
    return json.loads(path.read_text())


def as_flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def test_a_runs_evaluators_agree_with_eval(colours, tmp_path, capsys):
    settings = {
        "evaluators.knn": True,
        "evaluators.fewshot": (1, 5),
        "evaluators.fewshot_source": str(colours),
    }
    summary = vit_jax.train(runs.tiny(settings), tmp_path)
    details, result = read(tmp_path / "evaluation.json"), run_eval(capsys, tmp_path, "digits")
    assert result["accuracy"] == summary["eval/accuracy"] and result["left_out"] == 0
    assert (
        details["eval/confusion"] == result["confusion"] and details["eval/per_class"] == result["per_class"]
    )

    split = data.open_source(data.SourceSpec("digits")).splits["test"]
    examples = {split.name_of(example.position): example for example in split.examples()}
    assert len(details["eval/mistakes"]) == 24
    for mistake in details["eval/mistakes"]:
        example = examples[mistake["name"]]
        shown = Image.open(io.BytesIO(base64.b64decode(mistake["thumbnail"]))).convert("L")
        assert np.abs(np.float32(shown) - np.squeeze(split.store.picture(example.content))).mean() < 8
        assert mistake["predicted"] != mistake["label"] == str(example.label)

    knn = run_eval(capsys, tmp_path, "digits", "--protocol=knn")
    assert knn["accuracy"] == pytest.approx(summary["eval/knn"], abs=0.003)
    by_shots = run_eval(capsys, tmp_path, colours, "--protocol=fewshot", "--shots=1,5")["by_shots"]
    expected = [summary["eval/fewshot_1"], summary["eval/fewshot_5"]]
    assert [row["accuracy"] for row in by_shots] == pytest.approx(expected)
    assert not any(name.startswith("validation/") for name in summary)  # Both sources have only test data.


def probe_run(settings):
    given = {"objective.name": "linear_probe", "optimizer.name": "sgd", "data.num_classes": 3}
    given |= {"optimizer.weight_decay": 0, "optimizer.clip_norm": None, "objective.label_smoothing": 0}
    given |= {"schedule.decay": "constant", "schedule.warmup_share": 0, "model.dropout": 0.5}
    return experiment.abstract_run(runs.tiny(given | settings), jax.devices()[:1])


def test_a_grid_of_probes_equals_separate_runs():
    factors = (0.1, 1.0, 3.0)
    built = probe_run({"objective.rate_factors": factors, "optimizer.learning_rate": 0.2})
    learner, rng = built.learner, np.random.default_rng(0)
    params = randomised(learner.abstract_variables["params"])
    images, labels = rng.integers(0, 256, (16, 8, 8, 3), np.uint8), rng.integers(0, 3, 16, np.int32)
    state = learner.init(0, {"params": params})
    for _ in range(3):
        state, _ = learner.step(state, {"views": (images,), "label": labels, "index": np.arange(16)})
    assert_close(jax.device_get(state.params["backbone"]), params["backbone"], 0)

    features = jax.jit(Classifier(built.task.model, 0).apply)({"params": params}, images / 127.5 - 1)
    features = np.float64(features)
    for index, factor in enumerate(factors):
        head = params[f"probe_{index}"]
        momentum = jax.tree.map(np.zeros_like, head)
        for _ in range(3):
            scores = np.exp(features @ head["kernel"] + head["bias"])
            error = (scores / scores.sum(1, keepdims=True) - np.eye(3)[labels]) / 16
            gradient = {"kernel": features.T @ error, "bias": error.sum(0)}
            momentum = optax.tree.add_scale(gradient, 0.9, momentum)
            head = optax.tree.add_scale(head, -0.2 * factor, momentum)
        assert_close(jax.device_get(state.params[f"probe_{index}"]), head, 1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer.name": "adamw"}, "only under SGD"),
        ({"optimizer.clip_norm": 1}, "only under SGD"),
        ({}, "needs validation"),
    ],
)
def test_a_grid_that_would_mislead_is_refused(settings, message):
    built = probe_run({"objective.rate_factors": (1, 2), **settings})
    with pytest.raises(UserError, match=message):
        evaluators.create_hooks(built, data.open_source(data.SourceSpec("digits")))


@pytest.mark.parametrize("layout", [("",), ("train", "val"), ("train", "test"), ("train", "valid", "test")])
def test_what_chooses_a_rate_never_scores_it(layout, tmp_path):
    folder = write_colours(tmp_path / "data", dict.fromkeys(layout, 20))
    config = vit_jax.load_config("finetune", {"data.source": str(folder)})
    settings = development.ensure_test_split(config, development.open_data(config))
    spec = data.SourceSpec(
        str(folder), **{key.removeprefix("data."): value for key, value in settings.items()}
    )
    splits = data.open_source(spec, need_validation=True).splits
    names = [split.name_of(index) for split in splits.values() for index in range(split.count)]
    assert list(splits) == ["train", "validation", "test"]
    assert len(names) == len(set(names)) == 60 * len(layout)


def test_a_folder_with_no_splits_is_scored_on_what_training_left_out(tmp_path):
    spec = data.SourceSpec(str(write_colours(tmp_path, {"": 100})))
    plain = data.open_source(spec).splits
    probe = data.open_source(dataclasses.replace(spec, test_split="holdout"), need_validation=True).splits
    assert list(probe["test"].ids) == list(plain["validation"].ids)
    assert 15 <= probe["validation"].count <= 40


def test_each_final_rate_has_its_own_run_and_adamw_keeps_its_rate(colours, tmp_path, monkeypatch):
    trained = []

    def train(config, workdir, overwrite):
        trained.append((config.optimizer.learning_rate, workdir.name))
        return {f"eval/{name}": 1 for name in ("accuracy", "top5", "loss", "count")}

    monkeypatch.setattr(experiment, "train", train)
    request = Request("weights", random_weights(0), str(colours), {})
    finetune.run(request, tmp_path, "moco_finetune:dataset=own")
    finetune.run(request, tmp_path, "moco_finetune:dataset=own", rates=[0.1])
    assert trained == [(5e-4, "final-0.0005"), (0.1, "final-0.1")]


@pytest.mark.parametrize(("side", "size", "resized"), [(95, 128, 160), (96, 384, 448)])
def test_bits_rule_measures_the_data(side, size, resized, tmp_path):
    folder = write_colours(tmp_path / "data", {"train": 2}, side)
    train = data.open_source(data.SourceSpec(str(folder), holdout=0)).splits["train"]
    request = Request("weights", random_weights(0), str(folder), {})
    config = vit_jax.load_config(finetune.bit_config(request, train))
    assert (config.image_size, config.augment.crop_fraction) == (size, size / resized)
    assert (config.total_steps, config.augment.mixup) == (500, 0)
    many = dataclasses.replace(train, ids=np.arange(20_000) % 6)
    config = vit_jax.load_config(finetune.bit_config(request, many))
    assert (config.total_steps, config.augment.mixup) == (10_000, 0.1)


@pytest.mark.slow
def test_a_self_supervised_run_serves_every_feature_protocol(colours, tmp_path, capsys):
    settings = {"objective.name": "moco_v3", "objective.hidden_dim": 16, "objective.output_dim": 8}
    settings |= {"data.source": str(colours), "evaluators.knn": True, "evaluators.fewshot": (5,)}
    summary = vit_jax.train(runs.tiny(settings, total_steps=2, need_validation=True), "ssl")
    assert (
        min(summary[f"{split}/{name}"] for split in ("validation", "eval") for name in ("knn", "fewshot_5"))
        > 0.6
    )
    assert "no classification head" in refusal(capsys, "eval", "--weights=ssl", f"--data={colours}")
    assert run_eval(capsys, "ssl", colours, "--protocol=fewshot")["accuracy"] > 0.6

    flags = ["--protocol=linear", "--rates=1e-9,3", "--config.epochs=3"]
    result = run_eval(capsys, "ssl", colours, *flags)
    assert result["learning_rate"] == 3 and result["rates"][0]["accuracy"] < result["rates"][1]["accuracy"]
    assert result["accuracy"] > 0.9 and result["count"] == 21
    assert run_eval(capsys, result["workdir"], colours)["accuracy"] == result["accuracy"]
    assert run_eval(capsys, "ssl", colours, *flags) == result and len(list(tmp_path.glob("runs/*"))) == 1

    weights.export(random_weights(3), "hf", "other")
    command = ["eval", "--weights=other", f"--data={colours}", *flags, f"--workdir={result['workdir']}"]
    assert "Choose another --workdir" in refusal(capsys, *command)


@pytest.mark.slow
def test_finetuning_chooses_on_development_data_and_reruns_on_all(exported, colours, tmp_path, capsys):
    settings = {"image_size": 8, "batch_size": 16, "total_steps": 12, "eval_every": None}
    flags = ["--protocol=finetune", "--rates=1e-9,0.1", "--workdir=tuned", *as_flags(settings)]
    result = run_eval(capsys, exported, colours, *flags)
    trials = [read(path) for path in tmp_path.glob("tuned/rates/trials/*/summary.json")]
    assert [trial["train_examples"] + trial["validation/count"] for trial in trials] == [60, 60]
    assert sorted(t["validation/accuracy"] for t in trials) == sorted(r["accuracy"] for r in result["rates"])
    final = tmp_path / "tuned/final-0.1"
    assert read(final / "config.json")["optimizer"]["learning_rate"] == result["learning_rate"] == 0.1
    assert read(final / "summary.json")["train_examples"] == 60
    assert result["accuracy"] == run_eval(capsys, final, colours)["accuracy"] > 0.9

    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("summary.json")}
    assert run_eval(capsys, exported, colours, *flags) == result
    assert written == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("summary.json")}
