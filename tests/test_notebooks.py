"""The notebooks: their form, their install cell, and each one run from top to bottom at a small size."""

import importlib.metadata
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import types
from pathlib import Path

import jax
import nbclient
import nbformat
import numpy as np
import pytest
from PIL import Image

from tests.runs import TINY
from tests.trees import randomised
from vit_jax import weights
from vit_jax.data.specs import Preprocessing
from vit_jax.models import Classifier, ModelSpec

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))
_MODEL = {key: value for key, value in TINY.items() if key.startswith("model.")}
# What replaces each notebook's parameters, and what it must then print.
SMALL = {
    "1_classify_and_inspect": ({"WEIGHTS": "tiny.npz"}, r"flower\.jpg\n +\d+\.\d%"),
    "2_fine_tune": (
        {
            "DATA": "photos",
            "WORKDIR": "run",
            "OVERRIDES": {"init_from": "tiny.npz", "image_size": 8, "batch_size": 8, "total_steps": 2},
        },
        r"Accuracy: \d+\.\d% of \d+ held-out(?s:.*)'label': 'dog'(?s:.*)run-hf",
    ),
    "3_pretrain_moco": (
        {
            "DATA": "digits",
            "OVERRIDES": {**_MODEL, "image_size": 16, "batch_size": 16, "total_steps": 2},
            "PROBE_OVERRIDES": {"total_steps": 2},
        },
        r"monitor/knn \d(?s:.*)Linear probe: \d+\.\d% of \d+ test",
    ),
    "4_sweep_and_plan": (
        {
            "RATES": [1e-3, 1e-2],
            "SEEDS": [0],
            "SHARED": TINY,
            "TPU": "v5e-4",
            "PLAN_OVERRIDES": {**_MODEL, "image_size": 32, "batch_size": 32},
        },
        r"Best: \{'optimizer.learning_rate(?s:.*)fits: (?s:.*)chip-hours",
    ),
}


def read(name, root=ROOT):
    return nbformat.read(root / "notebooks" / f"{name}.ipynb", as_version=4)


def tagged(notebook, tag):
    (cell,) = (cell for cell in notebook.cells if tag in cell.metadata.get("tags", ()))
    return cell


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_form(name):
    notebook = read(name)
    nbformat.validate(notebook)
    assert re.search(
        rf"colab\.research\.google\.com/github/\S+/notebooks/{name}\.ipynb", notebook.cells[0].source
    )
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert code[0] is tagged(notebook, "install") and not any(cell.outputs for cell in code)
    assert code[0].source.replace('"extra": "tpu"', '"extra": ""') == read(NOTEBOOKS[0]).cells[1].source
    parameters = {}
    exec(tagged(notebook, "parameters").source, parameters)
    assert set(SMALL[name][0]) <= set(parameters)
    imports = (re.findall(r"^(?:from|import) vit_jax.*", cell.source, re.MULTILINE) for cell in code)
    exec("\n".join(line for lines in imports for line in lines), {})


def pip_calls(monkeypatch, installed, repository, name=NOTEBOOKS[0]):
    """The arguments that the install cell gives pip, on a runtime that has `installed`."""
    calls, requirements = [], importlib.metadata.requires("vit-jax")
    packages = [
        types.SimpleNamespace(name=package, version=version) for package, version in installed.items()
    ]

    def run(command, **_):
        calls.append(command[5:])
        return types.SimpleNamespace(returncode=0)

    source = re.sub(
        r'REPOSITORY = ".*?"', f'REPOSITORY = "{repository}"', tagged(read(name), "install").source
    )
    with monkeypatch.context() as patch:
        patch.setattr(importlib.metadata, "distributions", lambda: packages)
        patch.setattr(importlib.metadata, "requires", lambda _: requirements)
        patch.setattr(subprocess, "run", run)
        exec(source, {})
    return calls


def test_the_install_cell_keeps_a_gpu_runtimes_jax_and_tensorflow(monkeypatch):
    own, rest = pip_calls(monkeypatch, {"jax": "0.11.1", "tensorflow": "2.21.0"}, "https://example.org/a/b")
    assert own == ["--no-deps", "git+https://example.org/a/b"]
    assert {"jax==0.11.1", "tensorflow==2.21.0", "importlib_resources"} <= set(rest)
    assert not any(need.startswith(("tensorflow-cpu", "torch", "jax[")) for need in rest)


def test_the_install_cell_adds_tensorflow_and_the_planners_compiler_where_they_are_missing(monkeypatch):
    own, rest = pip_calls(monkeypatch, {"jax": "0.11.2"}, "/a/checkout", "4_sweep_and_plan")
    assert own == ["--no-deps", "/a/checkout"] and {"jax==0.11.2", "jax[tpu]"} <= set(rest)
    assert len([need for need in rest if re.match(r"tensorflow(-cpu)?>", need)]) == 1


def test_the_install_cell_keeps_a_tpu_runtimes_libtpu(monkeypatch):
    _, rest = pip_calls(monkeypatch, {"jax": "0.11.2", "libtpu": "0.0.50"}, "/a/checkout", "4_sweep_and_plan")
    assert {"jax==0.11.2", "libtpu==0.0.50"} <= set(rest) and "jax[tpu]" not in rest


def test_the_install_cell_explains_the_placeholder(monkeypatch):
    with pytest.raises(RuntimeError, match=r"placeholder.*set_repository\.py"):
        pip_calls(monkeypatch, {}, "https://github.com/OWNER/REPOSITORY")


def test_set_repository_can_be_run_again(tmp_path, monkeypatch, capsys):
    for folder in ("notebooks", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "README.md").write_text(read(NOTEBOOKS[0]).cells[0].source)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["set_repository.py", *arguments])
        runpy.run_path(str(tmp_path / "scripts/set_repository.py"), run_name="__main__")

    run("https://github.com/first/vit.jax/", "--branch=try/it")
    assert "github/first/vit.jax/blob/try/it/notebooks/" in (tmp_path / "README.md").read_text()
    assert '"https://github.com/first/vit.jax@try/it"' in read(NOTEBOOKS[0], tmp_path).cells[1].source
    run("git@github.com:second/vit-jax.git")
    for name in NOTEBOOKS:
        badge, install = (cell.source for cell in read(name, tmp_path).cells[:2])
        assert f"/github/second/vit-jax/blob/main/notebooks/{name}.ipynb)" in badge
        assert 'REPOSITORY = "https://github.com/second/vit-jax"' in install
    with pytest.raises(SystemExit, match="2"):
        run("https://example.org/a/b")
    assert "GitHub only" in capsys.readouterr().err


def write_inputs(folder):
    spec = ModelSpec(width=16, depth=1, mlp_dim=16, num_heads=2, patch_size=4)
    shapes = jax.eval_shape(Classifier(spec, 3).init, jax.random.key(0), np.zeros((1, 8, 8, 3)))
    weights.export(
        weights.Weights(spec, randomised(shapes)["params"], Preprocessing((8, 8))), "npz", folder / "tiny.npz"
    )
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (40, 12, 12, 3), np.uint8)):
        path = folder / "photos" / ("cat", "dog")[index % 2] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_runs_from_top_to_bottom(name, tmp_path, monkeypatch):
    notebook, (parameters, expected) = read(name), SMALL[name]
    notebook.cells.remove(tagged(notebook, "install"))
    tagged(notebook, "parameters").source += "".join(
        f"\n{key} = {value!r}" for key, value in parameters.items()
    )
    write_inputs(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    nbclient.execute(notebook, cwd=str(tmp_path), startup_timeout=300)
    nbformat.write(notebook, tmp_path / "executed.ipynb")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)
    assert re.search(expected, text), text
    shown = [kind for output in outputs for kind in output.get("data", ()) if kind != "text/plain"]
    assert shown == (["image/png"] * 5 if "inspect" in name else ["text/html"])
