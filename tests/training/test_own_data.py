"""Whole runs on users' own files: what they say, keep and refuse."""

import json

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.runs import tagged_photos, tiny, tiny_flags
from vit_jax import cli, weights
from vit_jax.errors import UserError

pytestmark = pytest.mark.usefixtures("one_device")
GREY = {"data.channels": 1}


def test_multi_label_data_gets_the_sigmoid_unless_told_otherwise(tmp_path, caplog):
    caplog.set_level("INFO", "vit_jax")
    settings = {**GREY, "data.source": tagged_photos(tmp_path / "photos")}
    vit_jax.train(tiny(settings), tmp_path / "new")
    assert vit_jax.load(tmp_path / "new").weights.sigmoid and "with a sigmoid loss" in caplog.text
    assert "labels 'tags'" in caplog.text and "the smallest is 'owl'" in caplog.text
    assert json.loads((tmp_path / "new/config.json").read_text())["objective"]["loss"] == "sigmoid"
    assert vit_jax.train(tiny(settings), tmp_path / "new")["step"] == 6  # The same command is no change.

    config = tiny(settings)
    assert config.objective.loss == "softmax"
    config.objective.loss = "softmax"
    summary = vit_jax.train(config, tmp_path / "told")
    assert not vit_jax.load(tmp_path / "told").weights.sigmoid
    assert "objective.loss is softmax" in summary["data"]["cautions"][-1]


def test_the_summary_records_doubtful_settings(tmp_path, caplog):
    vit_jax.train(tiny({"image_size": 9}), tmp_path)
    recorded = json.loads((tmp_path / "summary.json").read_text())["data"]
    assert "last 1 row(s)" in caplog.text and "last 1 row(s)" in " ".join(recorded["cautions"])


def test_a_checkpoint_and_its_exports_keep_the_range_for_prediction(tmp_path, capsys):
    shares = np.random.RandomState(0).rand(8, 8, 8)
    for number, image in enumerate(shares):
        (tmp_path / f"set/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 1023).round().astype(np.uint16)).save(
            tmp_path / f"set/{number % 2}/{number}.png"
        )
    vit_jax.train(tiny({**GREY, "data.source": str(tmp_path / "set")}), tmp_path / "run")
    deep, plain = tmp_path / "set/0/0.png", ((shares[0] * 1023).round() * 255 / 1023).round().astype(np.uint8)
    model = vit_jax.load(tmp_path / "run")
    np.testing.assert_allclose(model.features(deep), model.features(plain), atol=1e-6)
    for format in ("hf", "timm", "npz"):
        exported = weights.read(weights.export(model.weights, format, tmp_path / f"out.{format}"))
        assert exported.preprocessing.pixel_range == (0, 1023)
    predict = ["predict", f"--weights={tmp_path}/run", str(deep)]
    assert cli.main([*predict, "--pixel_range=0,65535"]) == 2
    assert cli.main([*predict, capsys.readouterr().err.split()[-1]]) == 0
    Image.fromarray((shares[0] * 16383).astype(np.uint16)).save(deep)
    with pytest.raises(UserError, match=r"clipping.*pixel_range=0,16383"):
        model.at_size(8).predict(deep)
    stated = vit_jax.load(tmp_path / "run", pixel_range=(0, 16383)).at_size(8)
    np.testing.assert_allclose(stated.features(deep), model.features(plain), atol=0.05)


def test_weights_for_another_instrument_are_refused_until_a_printed_range_is_stated(tmp_path, capsys):
    for white in (4095, 16383):
        pixels = np.random.RandomState(white).randint(0, white, (40, 8, 8)).astype(np.uint16)
        np.savez(tmp_path / f"{white}", x_train=pixels, y_train=np.arange(40) % 2)
    vit_jax.train(tiny({"data.source": f"{tmp_path}/4095.npz"}), tmp_path / "run")
    given = [f"--weights={tmp_path}/run", f"--data={tmp_path}/16383.npz"]
    for command in (["eval", *given], ["fit", *given, f"--workdir={tmp_path}/fit"]):
        assert cli.main(command) == 2
        cures = [word for word in capsys.readouterr().err.split() if word.startswith("--config.data.pixel")]
        assert len(cures) == 2
        for cure in cures:
            assert cli.main([*command, cure, *["--overwrite"] * (command[0] == "fit")]) == 0


def test_the_summary_gives_the_range_that_the_run_uses(tmp_path, caplog):
    def summary(name, white, **settings):
        pixels = np.random.RandomState(0).randint(0, white, (24, 8, 8)).astype(np.uint16)
        np.savez(tmp_path / name, x_train=pixels, y_train=np.arange(24) % 2)
        return vit_jax.train(tiny({"data.source": f"{tmp_path}/{name}.npz", **settings}), tmp_path / name)

    stated = summary("first", 1000, **{"data.pixel_range": "0,2000"})["data"]
    assert "2000 white" in stated["understood"][-1] and not stated["cautions"]
    inherited = summary("second", 1000, init_from=str(tmp_path / "first"))["data"]
    assert "2000 white" in inherited["understood"][-1]


def test_keep_head_follows_the_names_of_the_classes(tmp_path):
    random = np.random.RandomState(0)
    labels = np.arange(48) % 3
    pixels = (random.randint(0, 60, (48, 8, 8)) + 90 * labels[:, None, None]).astype(np.uint8)
    for name, order in {"first": [0, 1, 2], "second": [1, 2, 0]}.items():
        numbers, names = np.argsort(order)[labels], np.array(["dark", "grey", "light"])[order]
        np.savez(
            tmp_path / name,
            x_train=pixels,
            y_train=numbers,
            x_test=pixels ^ 1,
            y_test=numbers,
            class_names=names,
        )
    first = vit_jax.train(tiny({"data.source": f"{tmp_path}/first.npz"}, total_steps=40), tmp_path / "a")
    settings = {"data.source": f"{tmp_path}/second.npz", "optimizer.learning_rate": 0.0}
    second = vit_jax.train(tiny(settings, init_from=str(tmp_path / "a"), keep_head=True), tmp_path / "b")
    assert second["eval/accuracy"] == first["eval/accuracy"] > 0.6
    assert second["eval/loss"] == pytest.approx(first["eval/loss"], rel=1e-5)


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl"])
def test_train_replaces_a_folders_own_files_only_on_request(name, tmp_path, capsys):
    (tmp_path / name).write_text(mine := '{"mine": 1}\n')
    with pytest.raises(UserError, match=f"{name}.*--overwrite"):
        vit_jax.train(tiny(), tmp_path)
    assert (tmp_path / name).read_text() == mine
    assert cli.main(["train", *tiny_flags(), f"--workdir={tmp_path}", "--overwrite"]) == 0
    assert json.loads((tmp_path / "summary.json").read_text())["step"] == 6
