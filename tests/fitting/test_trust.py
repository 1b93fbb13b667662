"""Class frequencies, the report's checks of a result, and an export that is run without vit-jax."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import calibration

import vit_jax
from tests import runs
from tests.fitting.examples import add_photos
from tests.weights.examples import random_weights, vit
from vit_jax import UserError, cli, inference, migrations, weights
from vit_jax.data.specs import Preprocessing
from vit_jax.evaluation import scorecards
from vit_jax.frequencies import Frequencies
from vit_jax.runtime.workdir import Workdir


def overlapping(count, seed, share=0.08):
    """Grey images. The rare class is a little brighter."""
    random = np.random.default_rng(seed)
    labels = (np.arange(count) < share * count).astype(int)
    pixels = random.normal(120 + 12 * labels, 15)[:, None, None, None] + np.zeros((8, 8, 3))
    return pixels.clip(0, 255).astype(np.uint8), labels


def mean_probability(model, pictures, label):
    return np.mean(
        [{each["label"]: each["probability"] for each in top}[label] for top in model.predict(pictures)]
    )


@pytest.mark.parametrize("keys", [{}, {"data.multi_label": True}])
def test_a_rare_class_gets_its_share_of_the_probability(backbone, photos, keys):
    pictures, labels = overlapping(1500, 0)
    np.savez("set.npz", images=pictures, labels=labels)
    vit_jax.fit(backbone, "set.npz", "run", keys)
    new, _ = overlapping(1000, 1)
    assert mean_probability(vit_jax.load("run"), new, "1") > 0.35
    assert mean_probability(vit_jax.load("run", frequencies="data"), new, "1") == pytest.approx(
        0.08, abs=0.015
    )
    new, _ = overlapping(1000, 1, share=0.7)
    for given in ("0.3,0.7", "1=0.7, 0=0.3", {"0": 0.3, "1": 0.7}, [0.3, 0.7]):
        assert mean_probability(vit_jax.load("run", frequencies=given), new, "1") == pytest.approx(
            0.7, abs=0.03
        )


def test_commands_say_what_they_assume_and_an_export_remembers_it(backbone, photos, capsys):
    def printed(*words):
        assert cli.main(list(words)) == 0
        return capsys.readouterr()

    photo = str(photos / "test/red/1-0.png")
    assert "equally common" in printed("fit", f"--weights={backbone}", "--data=photos", "--workdir=run").out
    equal = printed("predict", "--weights=run", "--json", photo)
    assert "equally common. In the training data they range from 10.6% to 63.8%" in equal.err
    own = printed("predict", "--weights=run", "--json", "--frequencies=data", photo)
    assert "frequencies of the training data" in own.err and own.out != equal.out
    listed = printed(
        "predict", "--weights=run", "--frequencies==blue=1,red=0,green=3", "--out=table.csv", photo
    )
    assert "these class frequencies: from 0% to 75%" in listed.err
    for kind in ("onnx", "npz"):
        said = printed(
            "export", "--weights=run", "--frequencies=data", f"--format={kind}", f"--out=model.{kind}"
        )
        assert "frequencies of the training data" in said.err
        for flags, wanted in (([], own), (["--frequencies=equal"], equal)):
            found = printed("predict", f"--weights=model.{kind}", "--json", *flags, photo)
            ours, theirs = (
                [x["probability"] for x in json.loads(each.out)[0]["top"]] for each in (found, wanted)
            )
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
    add_photos(photos / "even", (9, 9, 8))
    assert "assume" not in printed("fit", f"--weights={backbone}", "--data=photos/even", "--workdir=even").out
    assert "assume" not in printed("predict", "--weights=even", photo).err


@pytest.mark.parametrize(
    ("keys", "assumed"),
    [
        ({}, [5, 12, 30]),
        ({"objective.class_weights": "balanced"}, [1, 1, 1]),
        ({"objective.class_weights": (2, 1, 1)}, [10, 12, 30]),
        ({"data.sampling": "balanced"}, [1, 1, 1]),
        ({"fit_head": True, "keep_best": False}, None),
    ],
)
def test_a_training_run_records_what_its_loss_assumes(backbone, photos, keys, assumed):
    start = {"init_from": backbone, "data.source": "photos", "image_size": 8, "total_steps": 1}
    with runs.on_one_device():
        vit_jax.train(vit_jax.load_config("finetune", start | keys), "run")
    found = vit_jax.load("run").weights.frequencies
    if assumed is None:
        assert found is None
    else:
        np.testing.assert_allclose(
            [found.assumed, found.data], [np.divide(assumed, sum(assumed)), np.divide([5, 12, 30], 47)]
        )


@pytest.mark.parametrize(
    ("known", "given", "message"),
    [
        (None, "equal", "does not say which"),
        (Frequencies((0.5, 0.5), None), "data", "as numbers"),
        *(
            (Frequencies((0.5, 0.5), (0.9, 0.1)), given, message)
            for given, message in {
                "own": "must be equal, data",
                "cat=1,2": "must be equal, data",
                "cat=1,cat=2": "must be equal, data",
                "1,2,3": "3 frequencies",
                "cat=1,dogs=2": "'dog'",
                "cat=1": "leave out 1",
                "0,0": "above 0",
                "1,nan": "finite",
                "2,-1": "not negative",
            }.items()
        ),
    ],
)
def test_unusable_frequencies_are_refused(known, given, message):
    model = random_weights(vit(), num_classes=2, labels=("cat", "dog"), frequencies=known)
    with pytest.raises(UserError, match=message):
        inference.expecting(model, given)


def test_a_head_that_was_fitted_before_frequencies_were_recorded_assumes_equal_ones(backbone, photos):
    vit_jax.fit(backbone, "photos", "run")
    stored = dataclasses.asdict(Workdir("run").latest())
    del stored["weights"]["frequencies"]
    assert migrations.checkpoint(stored)["weights"]["frequencies"] == {"assumed": [1 / 3] * 3, "data": None}


def test_the_reliability_plot_has_scikit_learns_points():
    random = np.random.default_rng(0)
    probability = random.uniform(0.3, 1, 500)
    is_right = random.random(500) < probability**2
    bins = scorecards.reliability(
        {"probability": probability, "top": np.ones((500, 1)), "truth": is_right[:, None]}
    )
    right, stated = calibration.calibration_curve(is_right, probability, n_bins=10)
    np.testing.assert_allclose(
        [[each["accuracy"], each["probability"]] for each in bins], np.c_[right, stated]
    )


def test_the_report_names_the_misfiled_photos_first(backbone, photos):
    add_photos(photos / "train", (30, 30, 30), seed=2)
    (photos / "train/red/2-0.png").rename(photos / "train/green/<b>misfiled.png")
    vit_jax.fit(backbone, "photos", "run")
    first = Workdir("run").read_evaluation()["train/suspects"][0]
    assert first["name"].endswith("misfiled.png") and (first["label"], first["predicted"]) == ("green", "red")
    assert cli.main(["report", "run"]) == 0
    page = Path("run/report.html").read_text()
    assert "&lt;b&gt;misfiled.png" in page.partition("Doubtful labels")[2] and "<b>misfiled" not in page
    assert "Accuracy against probability" in page and "equally common" in page


@pytest.mark.parametrize(
    "how",
    [
        Preprocessing((12, 16)),
        Preprocessing(
            (12, 12), 3, "short_side", 0.875, "bicubic", (0.4, 0.5, 0.6), (0.2,), crop_rounding="down"
        ),
        Preprocessing((16, 12), 3, "short_side", 0.9, "area"),
    ],
)
def test_the_documented_lines_run_an_onnx_export_as_predict_does(tmp_path, monkeypatch, capsys, how):
    page = (Path(vit_jax.__file__).parents[1] / "docs/deploying.md").read_text()
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    monkeypatch.chdir(tmp_path)
    model = random_weights(vit(), how.size, preprocessing=how, labels=("cat", "dog", "owl"))
    weights.export(model, "onnx", "model.onnx")
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (31, 47, 3), np.uint8)).save(
        "photo.jpg", exif=turned
    )
    exec(code, found := {})
    (top,) = inference.Model(model).predict("photo.jpg")
    assert "vit_jax " not in code and capsys.readouterr().out.split()[0] == top[0]["label"]
    np.testing.assert_allclose(
        sorted(found["probabilities"])[::-1], [each["probability"] for each in top], atol=1e-5
    )
