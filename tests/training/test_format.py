"""What users have stored must open in every later release. Never regenerate this fixture."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import vit_jax
from tests.runs import rows
from vit_jax.errors import UserError

FIXTURE = Path(__file__).parents[1] / "fixtures/workdir-v1"
EXPECTED = json.loads((FIXTURE.parent / "workdir-v1.json").read_text())


def test_version_1_loads():
    pixels = np.linspace(-1, 1, 64).reshape(1, 8, 8, 1)
    np.testing.assert_allclose(vit_jax.load(FIXTURE).logits(pixels)[0], EXPECTED["logits"], atol=1e-5)


def test_version_1_resumes_as_it_did_when_it_was_written(tmp_path):
    workdir = shutil.copytree(FIXTURE, tmp_path / "run")
    vit_jax.train(vit_jax.load_config(workdir / "config.json"), workdir)
    assert [row["train/loss"] for row in rows(workdir)] == pytest.approx(EXPECTED["losses"], rel=1e-5)


def test_a_newer_format_is_refused(tmp_path):
    (metadata,) = shutil.copytree(FIXTURE, tmp_path / "run").glob("checkpoints/*/_CHECKPOINT_METADATA")
    metadata.write_text(metadata.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(UserError, match="upgrade"):
        vit_jax.load(tmp_path / "run")
