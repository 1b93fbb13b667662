"""`vit-jax fit --tune`."""

import shlex

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests import runs
from tests.fitting.examples import add_photos
from tests.trees import assert_close
from tests.weights.examples import random_weights, resnet
from vit_jax import UserError, cli, weights
from vit_jax.experiment import run, tuning
from vit_jax.runtime.workdir import Workdir
from vit_jax.studies import protocols


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(tuning, "_FEWEST_STEPS", 4)
    monkeypatch.setattr(tuning, "_FEWEST_PATCHES_TO_SHRINK", 2)
    with runs.on_one_device():
        yield


def add_stripes(folder, count, seed, signs=(-1, 1), strength=40):
    """On any colour. With both `signs`, each class's mean image is plain."""
    random = np.random.default_rng(seed)
    for name, axis in (("across", 0), ("down", 1)):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            stripes = strength * random.choice(signs) * (np.indices((8, 8, 1))[axis] % 2 * 2 - 1)
            pixels = random.normal(random.uniform(50, 206, 3) + stripes, 4)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name / f"{number}.png")


def trained_with(monkeypatch, **keys):
    real = tuning._config
    monkeypatch.setattr(tuning, "_config", lambda *given: vit_jax.load_config(real(*given), keys))


def test_the_suggested_command_learns_what_the_frozen_features_lack(backbone, photos, monkeypatch, capsys):
    add_stripes(photos / "stripes/train", 100, 0)
    add_stripes(photos / "stripes/test", 50, 1)
    fast = {
        "optimizer.learning_rate": 0.02,
        "augment.crop": "none",
        "schedule.phases": (),
        "total_steps": 150,
    }
    trained_with(monkeypatch, **fast)
    assert cli.main(["fit", f"--weights={backbone}", "--data=photos/stripes", "--workdir=my run"]) == 0
    plain, (_, *suggested) = (
        Workdir("my run").read_summary(),
        shlex.split(capsys.readouterr().out.splitlines()[-1]),
    )
    assert cli.main(suggested) == 0
    printed, tuned = capsys.readouterr(), Workdir("my run").read_summary()
    assert "Tuning took the balanced accuracy on" in printed.out and "Stage 3 of 3" in printed.err
    assert plain["eval/accuracy"] < 0.85 and tuned["eval/accuracy"] > 0.95 and tuned["tuning"]["chosen"]
    assert tuned["train_examples"] == 200  # With those that judged the tuning.
    scored = protocols.evaluate("my run", "photos/stripes", overrides={"execution.dtype": "fastest"})
    assert scored["loss"] == pytest.approx(tuned["eval/loss"], abs=1e-4)
    assert cli.main(["report", "my run"]) == 0
    page = (photos.parent / "my run/report.html").read_text()
    assert all(words in page for words in ("tuned backbone", "Learning rate", "Doubtful labels"))


@pytest.mark.parametrize(
    ("data", "harm", "words"),
    [
        ("faint", {"optimizer.learning_rate": 1e6}, "diverged"),
        ("faint", {"optimizer.learning_rate": 2.0}, "Tuning took"),
        ("faint/train", {"optimizer.learning_rate": 2.0}, "Tuning took"),
    ],
)
def test_tuning_that_does_harm_leaves_the_plain_fit(backbone, photos, monkeypatch, data, harm, words):
    for seed, split in enumerate(("train", "test")):
        add_stripes(photos.parent / "faint" / split, 100, seed, signs=[1], strength=6)
    trained_with(monkeypatch, **harm)
    tuned, plain = vit_jax.fit(backbone, data, "tuned", tune=True), vit_jax.fit(backbone, data, "plain")
    record = tuned["tuning"]
    assert words in tuning.describe(record) and "stays as it was" in tuning.describe(record)
    assert_close(vit_jax.load("tuned").weights.params, vit_jax.load("plain").weights.params, 0)
    assert record["frozen"] == plain.get("validation/balanced_accuracy", record["frozen"])


def test_it_resumes_and_tunes_again_only_for_other_photos(backbone, photos, monkeypatch, caplog):
    keys = {"data.holdout": 0}
    whole = vit_jax.fit(backbone, "photos", "whole", keys, tune=True)
    assert "No validation images" in tuning.describe(whole["tuning"])

    def broken(*arguments, real=run.train, **options):
        return real(*arguments, callbacks=[lambda row: row["step"] < 5 or 1 / 0], **options)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(run, "train", broken)
        vit_jax.fit(backbone, "photos", "run", keys, tune=True)
    with pytest.raises(UserError, match="Pass --tune"):
        vit_jax.fit(backbone, "photos", "run", keys)
    vit_jax.fit(backbone, photos, "run", keys, tune=True)
    assert "Resuming from step" in caplog.text
    assert_close(vit_jax.load("run").weights.params, vit_jax.load("whole").weights.params, 0)

    again = vit_jax.fit(backbone, "photos", "run", keys, tune=True)
    assert "already finished" in caplog.text and again["fit"]["computed"] == 0
    add_photos(photos / "train", (0, 0, 1), seed=2)
    name = vit_jax.fit(backbone, "photos", "run", keys, tune=True)["tuning"]["run"]
    assert [each.path.name for each in Workdir("run").tunings()] == [name] != [whole["tuning"]["run"]]
    assert "tuning" not in vit_jax.fit(backbone, "photos", "run", keys, overwrite=True)
    assert not Workdir("run").tunings()


def test_several_labels_from_python_in_small_batches(backbone, photos):
    tags = {"red": [0, 1], "green": [1], "=blue": [2]}
    pairs = [(np.asarray(Image.open(file)), tags[file.parent.name]) for file in sorted(photos.glob("*/*/*"))]
    summary = vit_jax.fit(backbone, {"train": pairs}, "run", {"batch_size": 4}, tune=True)
    record = summary["tuning"]
    assert summary["validation/map"] == pytest.approx(max(record["frozen"], record["tuned"]))


@pytest.mark.slow
def test_a_resnet_is_tuned_whole(photos):
    start = random_weights(resnet("ResNet14"), (16, 16), 0)
    weights.export(start, "hf", "resnet")
    vit_jax.fit("resnet", "photos", "run", {"data.holdout": 0, "batch_size": 4}, tune=True)
    tuned = vit_jax.load("run").weights
    assert not np.array_equal(*(each.params["backbone"]["root_conv"]["kernel"] for each in (start, tuned)))
