"""What users stored or wrote with release 0.1.0 works in every later one. Never regenerate the fixtures.

Internals may change, so these tests keep to the command line and the documented names.
"""

import hashlib
import json
import math
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import vit_jax
from vit_jax.cli import main
from vit_jax.settings import sweep_format

ROOT = Path(__file__).parents[1]
RELEASE = ROOT / "tests/fixtures/release-0.1"
FINISHED, UNFINISHED, WEIGHTS, SWEEP, TRIAL_IDS, ORDER, METHODS = (
    json.loads((RELEASE / f"pins/{name}.json").read_text())
    for name in ("finished", "unfinished", "weights", "sweep", "trial-ids", "order", "methods")
)


@pytest.fixture
def project(tmp_path, monkeypatch, one_device):
    """Works in a copy, whose files have new times, and in which `code/` can be imported."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "project", copy_function=shutil.copy))
    monkeypatch.syspath_prepend(tmp_path / "project/code")
    modules = [path.stem for path in RELEASE.glob("code/*.py")]
    for name in modules:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield
    for name in modules:
        sys.modules.pop(name, None)


def slow_unless(quick, names):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def read(path):
    return json.loads(Path(path).read_text())


def steps(workdir):
    """The rows of the training steps, with their timings."""
    rows = map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if "train/loss" in row]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def losses_of(workdir):
    return [row["train/loss"] for row in steps(workdir)]


def assert_outputs(location, pin):
    model = vit_jax.load(location)
    if "features" in pin:
        found, wanted = model.features([np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)]), pin["features"]
    else:
        channels = model.weights.preprocessing.channels
        pixels = np.linspace(-1, 1, 64 * channels).reshape(1, 8, 8, channels)
        found, wanted = model.logits(pixels), pin["logits"]
    np.testing.assert_allclose(found[0], wanted, rtol=1e-4, atol=1e-5)
    return model


def assert_went_on(workdir, losses):
    """A run that began again would have the same losses, but not the old rows' timings."""
    old, now = steps(RELEASE / workdir)[:-1], steps(workdir)  # The checkpoint's own row is written again.
    assert any(key.startswith("speed/") for row in old for key in row)
    assert all(before.items() <= after.items() for before, after in zip(old, now, strict=False))
    assert losses_of(workdir) == pytest.approx(losses, rel=1e-4)


def assert_ended_as_the_unbroken_run(name):
    pin, summary = UNFINISHED[name], read(f"unfinished/{name}/summary.json")
    assert_went_on(f"unfinished/{name}", pin["losses"])
    assert {key: summary[key] for key in pin["summary"]} == pytest.approx(pin["summary"], rel=1e-4)
    assert (summary["best"] and summary["best"]["step"]) == pin["best_step"]


@pytest.mark.parametrize("name", UNFINISHED)
def test_a_run_resumes_by_the_call_that_began_it(name, project):
    pin, workdir = UNFINISHED[name], f"unfinished/{name}"
    if "command" in pin:
        assert main([*pin["command"], f"--workdir={workdir}"]) == 0
    else:
        vit_jax.train(vit_jax.load_config(pin["config"], pin["overrides"]), workdir)
    assert_ended_as_the_unbroken_run(name)


@pytest.mark.parametrize("name", slow_unless(("supervised", "backbone", "multi_label"), UNFINISHED))
def test_a_run_resumes_from_its_own_config(name, project):
    workdir, imports = f"unfinished/{name}", ["--import=backbone"] if name == "backbone" else []
    assert main(["train", f"--config={workdir}/config.json", f"--workdir={workdir}", *imports]) == 0
    assert_ended_as_the_unbroken_run(name)


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_run_opens(name, project):
    if name == "backbone":
        __import__("backbone")
    assert_outputs(f"unfinished/{name}@last", UNFINISHED[name])


def test_a_finished_run_is_not_trained_again(project):
    before, logged = contents("finished/checkpoints"), []
    config = vit_jax.load_config(FINISHED["config"], FINISHED["overrides"])
    summary = vit_jax.train(config, "finished", callbacks=[logged.append])
    assert read(RELEASE / "finished/summary.json").items() <= summary.items()
    assert not logged and contents("finished/checkpoints") == before


@pytest.mark.parametrize("location", WEIGHTS)
def test_workdirs_and_exports_give_the_same_logits(location, project):
    if location.endswith(".onnx"):
        pytest.importorskip("onnx")
    labels = assert_outputs(location, WEIGHTS[location]).weights.labels
    assert (labels and list(labels)) == WEIGHTS[location]["labels"]


@pytest.mark.parametrize("workdir", slow_unless(("fitted",), ("fitted", "resnet")))
def test_a_workdir_gets_a_report(workdir, project):
    assert main(["report", workdir]) == 0
    accuracy = read(f"{workdir}/summary.json")["eval/accuracy"]
    shown = re.findall(r">(\d+(?:\.\d+)?)%", Path(workdir, "report.html").read_text())
    assert pytest.approx(100 * accuracy, abs=0.05) in map(float, shown)


def test_a_sweep_trains_only_what_is_left(project):
    finished, begun, *_ = SWEEP
    before = contents(f"sweep/trials/{finished}")
    assert main(["sweep", "--config=code/my_sweep.py", "--workdir=sweep"]) == 0
    trials = read("sweep/sweep.json")["trials"]
    assert [(trial["id"], trial["status"]) for trial in trials] == [(name, "finished") for name in SWEEP]
    assert {path.name for path in Path("sweep/trials").iterdir()} == set(SWEEP)
    assert before.items() <= contents(f"sweep/trials/{finished}").items()
    assert_went_on(f"sweep/trials/{begun}", SWEEP[begun])
    for name, losses in SWEEP.items():
        assert losses_of(f"sweep/trials/{name}") == pytest.approx(losses, rel=1e-4)


def trial_ids(config, begun=()):
    """`sweep --dry-run` lists them too, but it builds every model and asks for the data."""
    return [trial.id for trial in sweep_format.expand(vit_jax.load_config(config), begun)]


def test_a_sweep_over_an_installed_config_keeps_its_trial_id():
    pinned = {name: [pin] for name, pin in TRIAL_IDS.items() if isinstance(pin, str)}
    begun = pinned["ssl_adapt"]  # A new sweep over this one has another objective.
    assert {name: trial_ids(sweep_format.sweep(name), begun) for name in pinned} == pinned


@pytest.mark.slow
def test_the_installed_sweeps_keep_their_trial_ids():
    def described(ids):
        return {"trials": len(ids), "sha256": hashlib.sha256(" ".join(ids).encode()).hexdigest()[:16]}

    pinned = {name: pin for name, pin in TRIAL_IDS.items() if isinstance(pin, dict)}
    assert {name: described(trial_ids(name)) for name in pinned} == pinned


def test_preparing_again_keeps_the_prepared_data(project):
    """That its fingerprint holds shows in the run `from_prepared`, which would refuse to resume."""
    before = contents("prepared")
    shards = {path: path.stat().st_mtime_ns for path in before if "array_record" in path.name}
    assert main(["data", "prepare", "photos", "--out=prepared"]) == 0
    assert shards and {path: path.stat().st_mtime_ns for path in shards} == shards
    assert before.items() <= contents("prepared").items()


@pytest.mark.parametrize(
    "case", slow_unless(("arrays, full", "photos, balanced", "prepared arrays, blocks"), ORDER)
)
def test_examples_come_in_the_same_order(case, project):
    """Each case runs past the end of an epoch."""
    vit_jax.train(vit_jax.load_config("quickstart", ORDER[case]["overrides"]), "new")
    rows = steps("new")
    assert [[round(row[f"train/row_{i}"]) for i in range(8)] for row in rows] == ORDER[case]["batches"]


@pytest.mark.parametrize("name", slow_unless(("my_mae:MAE",), METHODS))
def test_a_copy_of_a_released_objective_trains_as_it_did(name, project):
    vit_jax.train(vit_jax.load_config({}, METHODS[name]["overrides"]), "new")
    assert losses_of("new") == pytest.approx(METHODS[name]["losses"], rel=1e-4)


def test_the_released_examples_of_components_train_together(project):
    """By the flags that their docstrings give."""
    texts = [path.read_text() for path in sorted(RELEASE.glob("code/*.py"))]
    flags = [flag for text in texts for flag in re.findall(r"--config\.[\w.]+=[^\s\"]+", text)]
    small = FINISHED["overrides"].items()
    flags += [f"--config.{key}={x}" for key, x in small if key not in ("model.mlp_dim", "model.num_heads")]
    assert main(["train", "--config=quickstart", "--workdir=new", *flags]) == 0
    config = read("new/config.json")
    assert (config["optimizer"]["beta"], config["augment"]["holes"], config["augment"]["degrees"]) == (
        0.9,
        2,
        15,
    )
    assert config["model"]["family"] == "backbone:ConvMixer"
    assert 0 < steps("new")[-1]["train/mean_weight"] < 1 and 0 < read("new/summary.json")["eval/brier"] < 1


@pytest.mark.slow
def test_the_released_example_programs_run(project, monkeypatch, capsys):
    def printed(program):
        monkeypatch.setattr(sys, "argv", [program, "shapes"])
        runpy.run_path(f"code/{program}", run_name="__main__")
        return capsys.readouterr().out

    # Nearly all its training images are copies of its test images, so its score needs the upgrade step.
    with monkeypatch.context() as patch:
        load = vit_jax.load_config
        patch.setattr(vit_jax, "load_config", lambda name, keys: load(name, keys | {"data.copies": "keep"}))
        assert float(re.search(r"Test accuracy: (.*)%", printed("dataset.py"))[1]) > 80
    shutil.rmtree("shapes")
    assert "Test accuracy" in printed("dataset.py")
    losses = [float(loss) for loss in re.findall(r"^loss (.*)", printed("own_loop.py"), re.MULTILINE)]
    assert losses[0] == pytest.approx(math.log(10), abs=1e-4) and np.mean(losses[-10:]) < 2.28


RELEASED_PROGRAMS = ("vit_jax.main", "vit_jax.data.fashion_mnist", "vit_jax.settings.key_page")
MANUAL = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
PROGRAMS = sorted({*RELEASED_PROGRAMS, *re.findall(r"python3? -m (\w+(?:\.\w+)*)", MANUAL)})
# These take no arguments, and so run whole.
PRINTS = {"vit_jax.settings.key_page": "`optimizer.learning_rate`", "benchmarks.rough_plan": "Best fit"}


@pytest.mark.parametrize("module", slow_unless(RELEASED_PROGRAMS, PROGRAMS))
def test_a_program_in_the_manual_runs(module):
    command = [sys.executable, "-m", module, *([] if module in PRINTS else ["--help"])]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert PRINTS.get(module, "usage: ") in done.stdout
