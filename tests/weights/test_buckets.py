"""Exports to and reads from gs:// paths, against a server on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import bucket

PROGRAM = """
from tests.trees import assert_close
from tests.weights.examples import random_weights, vit
from vit_jax import weights

ours = random_weights(vit())
for format in ("hf", "timm", "npz", "onnx"):
    path = f"gs://bucket/exports/model.{format}"
    weights.export(ours, format, path)
    back = weights.read(path)
    assert_close(back.params, ours.params, 0)
    assert back.labels == ours.labels
"""


@pytest.mark.slow
def test_every_format_goes_through_a_bucket(tmp_path):
    with bucket.serve(tmp_path) as server:
        result = subprocess.run(
            [sys.executable, "-c", PROGRAM],
            env={**os.environ, **server.env},
            cwd=Path(__file__).parents[2],
            capture_output=True,
            text=True,
            timeout=500,
        )
        assert result.returncode == 0, result.stderr[-3000:]
        assert "exports/model.hf/config.json" in server.objects
