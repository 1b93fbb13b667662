"""Weights for colour photos start models of any channels, which then predict on .npy files."""

import csv
import json

import numpy as np
import pytest

import vit_jax
from tests.runs import tiny
from tests.weights.examples import random_weights, vit
from vit_jax import cli, weights
from vit_jax.data.specs import Preprocessing

pytestmark = pytest.mark.usefixtures("one_device")
MEAN = (0.1, 0.2, 0.6)
FROM_WEIGHTS = {
    f"model.{key}": None for key in ("name", "width", "depth", "mlp_dim", "patch_size", "num_heads")
}


def exported(path, channels=3, mean=MEAN):
    preprocessing = Preprocessing((8, 8), channels, mean=mean)
    return str(weights.export(random_weights(vit(depth=1), preprocessing=preprocessing), "npz", path))


def arrays(path, channels):
    """Only the last channel tells the two classes apart."""
    images, labels = (
        np.random.default_rng(0).integers(0, 60, (48, 8, 8, channels), np.uint8),
        np.arange(48) % 2,
    )
    images[labels == 1, ..., -1] += 190
    np.savez(path, x_train=images[:32], y_train=labels[:32], x_test=images[32:], y_test=labels[32:])
    return str(path)


@pytest.mark.parametrize(
    ("own", "stated", "mean"),
    [(6, None, MEAN * 2), (4, None, (*MEAN, 0.1)), (1, None, MEAN), (3, 1, (0.3,))],
)
def test_fine_tuning_takes_the_datas_channels_and_resumes_with_them(own, stated, mean, tmp_path):
    keys = {"data.source": arrays(tmp_path / "data.npz", own), "data.channels": stated, **FROM_WEIGHTS}
    config = tiny(keys, init_from=exported(tmp_path / "rgb.npz"), image_size=8, total_steps=1)
    vit_jax.train(config, tmp_path / "run")
    longer = vit_jax.load_config(config, {"total_steps": 2, "allow_changes": True})
    assert vit_jax.train(longer, tmp_path / "run")["step"] == 2
    used = vit_jax.load(tmp_path / "run").weights.preprocessing
    assert used.channels == len(mean) and used.mean == pytest.approx(mean)


def test_fit_reads_the_sixth_channel(tmp_path):
    summary = vit_jax.fit(exported(tmp_path / "rgb.npz"), arrays(tmp_path / "data.npz", 6), tmp_path / "run")
    assert summary["eval/accuracy"] == 1


@pytest.mark.parametrize("channels", [1, 3, 6])
def test_npy_files_give_what_their_arrays_give(channels, tmp_path, capsys):
    location = exported(tmp_path / "model.npz", channels, (0.5,))
    images = np.random.default_rng(0).integers(0, 256, (6, 9, 10, channels), np.uint8)
    (folder := tmp_path / "arrays").mkdir()
    np.save(folder / "a.npy", images[0].squeeze())
    np.save(folder / "b.npy", images[1].transpose(2, 0, 1))
    np.save(folder / "c.npy", images[2:4])
    np.save(folder / "d.npy", np.asfortranarray(images[4:] / 255))
    model = vit_jax.load(location)

    assert cli.main(["predict", f"--weights={location}", "--json", str(folder)]) == 0
    rows = json.loads(capsys.readouterr().out)
    names = ["a.npy", "b.npy", "c.npy[0]", "c.npy[1]", "d.npy[0]", "d.npy[1]"]
    assert [row["path"] for row in rows] == [str(folder / name) for name in names]
    assert [row["top"] for row in rows] == model.predict(images)
    assert (
        cli.main(["embed", f"--weights={location}", f"--out={tmp_path}/out.npz", f"{folder}/c.npy[1]"]) == 0
    )
    np.testing.assert_allclose(
        np.load(tmp_path / "out.npz")["features"], model.features(images[3]), atol=1e-6
    )


def test_an_unusable_npy_file_gets_a_row_with_its_error(tmp_path, capsys):
    location, good = exported(tmp_path / "model.npz", 6, (0.5,)), np.zeros((8, 8, 6), np.uint8)
    contents = {"channels": good[..., :5], "cut": good, "good": good, "list": [1, 2], "objects": [{}]}
    (folder := tmp_path / "arrays").mkdir()
    for name, content in contents.items():
        np.save(folder / name, content)
    (folder / "cut.npy").write_bytes((folder / "cut.npy").read_bytes()[:-1])
    assert cli.main(["predict", f"--weights={location}", f"--out={tmp_path}/out.csv", str(folder)]) == 2
    errors = [row["error"] for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())]
    expected = ["takes 6 channel", "header states", "", "[height, width, channels]", "Python objects"]
    assert all(
        words in error and bool(words) == bool(error) for words, error in zip(expected, errors, strict=True)
    )

    np.save(folder / "normalised.npy", good - 1.5)
    assert cli.main(["predict", f"--weights={location}", f"{folder}/normalised.npy"]) == 2
    assert "may be normalised" in capsys.readouterr().err
