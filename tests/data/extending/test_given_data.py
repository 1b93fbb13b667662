"""`vit_jax.train(..., data=...)`."""

import shutil

import numpy as np
import pytest

import vit_jax
from tests import runs
from vit_jax import UserError

PIXELS = np.random.RandomState(0).randint(0, 256, (50, 8, 8), np.uint8)
PAIRS = [(image, index % 10) for index, image in enumerate(PIXELS)]
DATA = {"train": PAIRS[10:], "test": PAIRS[:10]}


def config(**keys):
    return runs.tiny({"augment.crop": "pad"}, checkpoint_every=2, keep_checkpoints=3, **keys)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("given") / "run"
    assert vit_jax.train(config(), workdir, data=DATA)["train_examples"] == 40
    return workdir


def test_a_resumed_run_has_the_same_losses(unbroken, tmp_path):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    (workdir / "summary.json").unlink()
    for step in ("4", "6"):
        shutil.rmtree(workdir / "checkpoints" / step)
    assert (workdir / "checkpoints/2").exists()
    vit_jax.train(config(), workdir, data=DATA)
    assert runs.rows(workdir) == runs.rows(unbroken)


def test_other_data_is_refused(unbroken):
    with pytest.raises(UserError, match="does not have the examples"):
        vit_jax.train(config(), unbroken, data={**DATA, "train": PAIRS[:9:-1]})


def test_the_configs_source_never_stands_in(unbroken, tmp_path):
    for arguments in ((config(allow_changes=True), unbroken), (unbroken / "config.json", tmp_path)):
        with pytest.raises(UserError, match=r"given in Python.*data=\.\.\."):
            vit_jax.train(*arguments)
