"""The examples, run from their own folder against the installed wheel."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import TINY, rows
from tests.wheel import ROOT, build_wheel, copy_source, install

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
NAMED = re.compile(r"--config\.[\w.]+=[^\s\"]+")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_short_and_the_manual_shows_it(path):
    assert len(path.read_text().splitlines()) < 60
    page, link = (ROOT / "docs/extending.md").read_text(), f"](../examples/{path.name})"
    is_only_linked = path.stem in ("augmentation", "dataset", "embeddings", "own_loop")
    assert (link if is_only_linked else f"{link}:\n\n```python\n{path.read_text()}```") in page


def test_the_examples_run_against_the_wheel(tmp_path):
    site = install(build_wheel(copy_source(tmp_path / "source")), tmp_path / "site")
    folder = Path(shutil.copytree(ROOT / "examples", tmp_path / "project"))

    def run(*command):
        env = {**os.environ, "PYTHONPATH": str(site)}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert run(sys.executable, "-c", "import vit_jax; print(vit_jax.__file__)").startswith(str(site))

    # The components, by the flags that their docstrings give, in one run.
    flags = [flag for path in EXAMPLES for flag in NAMED.findall(path.read_text())]
    small = {key: value for key, value in TINY.items() if key not in ("model.mlp_dim", "model.num_heads")}
    flags += [f"--config.{key}={x}" for key, x in {**small, "total_steps": 60, "log_every": 10}.items()]
    printed = run(site / "bin/vit-jax", "train", "--config=quickstart", "--workdir=all", *flags)
    config, logged = json.loads((folder / "all/config.json").read_text()), rows(folder / "all")
    assert (config["model"]["kernel_size"], config["objective"]["gamma"]) == (None, 2.0)
    assert (config["optimizer"]["beta"], config["augment"]["holes"], config["augment"]["degrees"]) == (
        0.9,
        2,
        15,
    )
    assert logged[-1]["train/loss"] < logged[0]["train/loss"] and 0 < logged[-1]["train/mean_weight"] < 1
    assert 0 < logged[-1]["eval/brier"] < 0.9  # Guessing gives 0.9.
    assert "--import=backbone" in printed
    run(
        site / "bin/vit-jax",
        "export",
        "--weights=all",
        "--import=backbone",
        "--format=onnx",
        "--out=all.onnx",
    )
    assert (folder / "all.onnx").exists()

    printed = run(sys.executable, "dataset.py", "shapes")
    assert "step 100: loss" in printed and float(re.search(r"accuracy: (.*)%", printed)[1]) > 80

    losses = [float(line.split()[1]) for line in run(sys.executable, "own_loop.py", "shapes").splitlines()]
    assert losses[0] == pytest.approx(2.3026) and sum(losses[-10:]) / 10 < 2.28
