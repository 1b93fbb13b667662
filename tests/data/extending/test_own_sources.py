import dataclasses
import json
import os
import sys

import numpy as np
import pytest

import vit_jax
from tests import runs
from tests.data.samples import open_source, photo, write_photos
from vit_jax import UserError, cli, data
from vit_jax.components import only_imported
from vit_jax.data import SourceSpec
from vit_jax.data.sources.spec import is_path
from vit_jax.doctor.run_checks import check_config_and_data
from vit_jax.settings import sweep_format
from vit_jax.studies import protocols, sweep

MODULE = """
import dataclasses
import numpy as np
from vit_jax import data

class Noise(data.Reader):
    @dataclasses.dataclass(frozen=True)
    class Config:
        count: int = 40

    def splits(self):
        pixels = np.random.RandomState(0).randint(0, 256, (self.config.count, 8, 8), np.uint8)
        pairs = [(image, index % 10) for index, image in enumerate(pixels)]
        return {"train": pairs[10:], "test": pairs[:10]}
"""


class Empty(data.Reader):
    pass


class Failing(data.Reader):
    def splits(self):
        raise OSError("the server is down")


class Bare(data.Reader):
    def splits(self):
        return [(photo(0), 0)]


@pytest.fixture
def noise(tmp_path, monkeypatch):
    """A source in the current folder, which nothing has imported."""
    (tmp_path / "noisy.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield "noisy:Noise"
    sys.modules.pop("noisy", None)


@pytest.mark.parametrize(
    ("source", "used", "unused"),
    [
        ("digits", "holdout", "label_key"),
        ("tfds:mnist", "max_labels", "image_dir"),
        ("gs://bucket/set.NPZ", "unlabelled", "layout"),
        ("labels.csv", "image_dir", "data_dir"),
        ("photos.tar.gz", "image_key", "split_key"),
        ("gs://bucket/photos", "image_dir shuffle_buffer", ""),
        ("hf:mnist", "layout", ""),
    ],
)
def test_the_text_alone_says_which_keys_apply(source, used, unused, monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("stat", "lstat", "scandir"):
            patch.setattr(os, name, lambda *_, **__: 1 / 0)
        keys = SourceSpec(source).used_keys()
    assert set(used.split()) <= set(keys) and unused not in keys


@pytest.mark.parametrize("name", ["noisy:Noise", "photos.csv", "folder"])
def test_a_folder_is_a_folder_whatever_its_name(name, noise, tmp_path):
    write_photos(tmp_path / name, ["a/0.png", "b/1.png"])
    assert open_source(name, holdout=0).class_names == ("a", "b")
    assert is_path(name) and "noisy" not in sys.modules


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent:v2", "no module absent .* Nor does a file or folder absent:v2 exist"),
        (f"{__name__}:Empty", "must define splits"),
        (f"{__name__}:MODULE", "not a subclass of .*Reader"),
        (f"{__name__}:Failing", r"test_own_sources.py, line \d+: OSError: the server is down"),
        (f"{__name__}:Bare", "must be a dict of splits"),
    ],
)
def test_mistakes_are_named(source, message):
    with pytest.raises(UserError, match=message):
        open_source(source)


def test_a_source_brings_its_keys_and_a_stored_name_imports_nothing(noise):
    with only_imported(), pytest.raises(UserError, match="never imports"):
        SourceSpec(noise)
    assert "noisy" not in sys.modules
    spec = dataclasses.replace(SourceSpec(noise, count=30), fraction=0.5)
    assert data.open_source(spec).splits["train"].count == 10
    assert "count" in spec.used_keys() and "layout" not in spec.used_keys() and not is_path(noise)
    assert spec.replace(source="digits") == SourceSpec("digits", fraction=0.5)


def test_check_prepare_and_doctor_take_it_with_its_keys(noise, tmp_path, capsys):
    assert cli.main(["data", "check", noise, "--config.data.count=22", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["splits"]["train"]["count"] == 12
    assert cli.main(["data", "check", noise, "--config.data.cuont=22"]) == 2
    assert "Did you mean 'data.count'" in capsys.readouterr().err
    assert cli.main(["data", "prepare", noise, "--config.data.count=22", f"--out={tmp_path}/out"]) == 0
    pictures = [
        sorted(np.asarray(split.store.picture(example.content)).tobytes() for example in split.examples())
        for source in (open_source(tmp_path / "out"), data.open_source(SourceSpec(noise, count=22)))
        for split in [source.splits["train"]]
    ]
    assert pictures[0] == pictures[1]
    findings = list(check_config_and_data("quickstart", {"data.count": "22"}, noise))
    assert {finding.level for finding in findings} == {"ok"} and "12 train" in findings[-1].message
    assert [finding.level for finding in check_config_and_data(None, {}, "noisy:Nose")] == ["problem"]


def test_it_is_swept_and_scored_and_its_weights_open_without_it(noise, tmp_path):
    shared = {**runs.TINY, "data.source": noise}
    config = sweep_format.sweep("quickstart", sweep_format.grid({"data.count": [30]}), shared=shared)
    sweep.run(config, tmp_path / "sweep")
    (summary,) = (tmp_path / "sweep").glob("**/summary.json")
    assert json.loads(summary.read_text())["train_examples"] == 10
    assert (
        protocols.evaluate(summary.parent, noise, overrides={"data.count": "12"}, split="train")["count"] == 2
    )
    del sys.modules["noisy"]
    vit_jax.load(summary.parent)
    assert "noisy" not in sys.modules
