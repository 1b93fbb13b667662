"""An address of a kind that we do not serve is refused, and never becomes a local folder."""

import pathlib

import pytest
from PIL import Image

from tests.runs import tiny_flags
from vit_jax import UserError, cli, storage

WEIGHTS = f"--weights={pathlib.Path(__file__).parent / 'fixtures/workdir-v1'}"


@pytest.mark.parametrize(
    "path", ["s3://x/y", "az://x", "https://x/y.npz", "file:///tmp/x", "hf://x/y", pathlib.Path("s3://x")]
)
def test_other_schemes_are_refused(path):
    with pytest.raises(UserError, match="local path or a gs:// bucket"):
        storage.as_path(path)


@pytest.mark.parametrize("path", ["gs:/x", "GS://x", "gcs://x", pathlib.Path("gs://x")])
def test_a_misspelt_bucket_is_refused(path):
    with pytest.raises(UserError, match="gs://BUCKET/PATH"):
        storage.as_path(path)


def test_a_colon_is_still_allowed_in_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run:1", "runs/12:30/a", "./s3:/x", "lr=1:/a"):
        assert str(storage.as_path(name)) == str(tmp_path / name)
    (tmp_path / "s3:/x").mkdir(parents=True)
    with pytest.raises(UserError, match=r"write \./s3://x"):
        storage.as_path("s3://x")


@pytest.mark.parametrize(
    "command",
    [
        ["train", *tiny_flags(), "--workdir=s3://x"],
        ["train", *tiny_flags({"data.source": "s3://x"})],
        ["train", *tiny_flags({"data.source": "tfds:mnist", "data.data_dir": "s3://x"})],
        ["train", *tiny_flags({"data.exclude": "s3://x"})],
        ["train", *tiny_flags(init_from="s3://x")],
        ["train", "--config=s3://x/config.json"],
        ["sweep", "--config=quickstart_sweep", "--workdir=s3://x"],
        ["predict", WEIGHTS, "s3://x/1.jpg"],
        ["predict", "--weights=s3://x", "1.jpg"],
        ["embed", WEIGHTS, "1.jpg", "--out=s3://x/features.npz"],
        ["inspect", WEIGHTS, "--out=s3://x"],
        ["export", WEIGHTS, "--format=npz", "--out=s3://x/a.npz"],
        ["eval", WEIGHTS, "--data=s3://x"],
        ["report", "s3://x"],
        ["data", "prepare", "digits", "--out=s3://x"],
        ["data", "dedup", "digits", "--against=digits", "--out=s3://x/a.txt"],
    ],
    ids=lambda command: " ".join([command[0], *(word for word in command if "s3:" in word)]),
)
def test_every_command_refuses_it(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.new("L", (8, 8)).save("1.jpg")
    assert cli.main(command) == 2
    assert "is not a kind of path" in capsys.readouterr().err and not (tmp_path / "s3:").exists()
