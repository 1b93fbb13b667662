"""`vit_jax.notebooks`: the installer, the accelerator check, Drive and the sample data."""

import importlib.metadata
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from packaging.requirements import Requirement
from PIL import Image

import vit_jax
from scripts.refresh_notebooks import tagged
from tests.runs import tagged_photos
from tests.test_notebooks import NOTEBOOKS, ROOT, read
from vit_jax import data, notebooks
from vit_jax.errors import RunFailed, UserError
from vit_jax.notebooks import machine, samples
from vit_jax.settings import provenance


class Runtime:
    """A Python with these packages, whose pip only records what it is asked for."""

    def __init__(self, monkeypatch, installed, refuses=None, upgrades=None):
        self.installed, self.refuses, self.upgrades, self.calls = dict(installed), refuses, upgrades or {}, []
        requirements = importlib.metadata.requires("vit-jax")
        monkeypatch.setattr(importlib.metadata, "distributions", self.distributions)
        monkeypatch.setattr(importlib.metadata, "requires", lambda _: requirements)
        monkeypatch.setattr(subprocess, "run", self.pip)

    def distributions(self, name=None):
        found = [(package, version) for package, version in self.installed.items() if name in (None, package)]
        return [types.SimpleNamespace(name=package, version=version) for package, version in found]

    def pip(self, command, **_):
        assert command[:5] == [sys.executable, "-m", "pip", "install", "--quiet"]
        self.calls.append(command[5:])
        self.installed |= self.upgrades
        return types.SimpleNamespace(returncode=int(self.refuses in command), stderr="No such version.")

    def run_install_cell(self, repository, name=NOTEBOOKS[0]):
        def magic(kind, line):
            self.calls.append(f"{kind} {line.format(REPOSITORY=repository)}")

        source = re.sub(
            r'REPOSITORY = ".*?"', f'REPOSITORY = "{repository}"', tagged(read(name), "install").source
        )
        shell = types.SimpleNamespace(run_line_magic=magic)
        exec(TransformerManager().transform_cell(source), {"get_ipython": lambda: shell})
        return self.calls


def names_for_this_platform(requirements):
    parsed = map(Requirement, requirements)
    return [need.name for need in parsed if not need.marker or need.marker.evaluate()]


@pytest.mark.parametrize("tensorflow", ["tensorflow", "tensorflow_cpu"])
def test_the_install_cell_keeps_a_runtimes_jax_and_tensorflow(monkeypatch, tensorflow):
    runtime = Runtime(monkeypatch, {"jax": "0.11.1", "numpy": "2.1.3", tensorflow: "2.21.0"})
    own, rest = runtime.run_install_cell("git+https://example.org/a/b")
    assert own == 'pip install --quiet --no-deps "git+https://example.org/a/b"'
    assert {"jax==0.11.1", "numpy==2.1.3", "importlib_resources"} <= set(rest)
    tensorflows = [need for need in rest if re.match(r"tensorflow(.cpu)?[>=]", need)]
    assert tensorflows == [f"{tensorflow.replace('_', '-')}==2.21.0"]
    assert not any(need.startswith(("torch", "jax[")) for need in rest)


def test_the_install_cell_adds_tensorflow_and_the_planners_compiler_where_they_are_missing(monkeypatch):
    _, rest, compiler = Runtime(monkeypatch, {"jax": "0.11.2"}).run_install_cell("/a/b", "4_sweep_and_plan")
    assert sum(name in ("tensorflow", "tensorflow-cpu") for name in names_for_this_platform(rest)) == 1
    assert "jax==0.11.2" in rest and compiler == ["jax==0.11.2", "jax[tpu]"]


@pytest.mark.parametrize("name", [name for name in NOTEBOOKS if "plan" not in name])
def test_no_other_notebook_installs_the_compiler(monkeypatch, name):
    _, rest = Runtime(monkeypatch, {"jax": "0.11.2"}).run_install_cell("/a/b", name)
    assert "jax[tpu]" not in rest


def test_the_install_cell_keeps_a_tpu_runtimes_libtpu(monkeypatch):
    runtime = Runtime(monkeypatch, {"jax": "0.11.2", "libtpu": "0.0.50"})
    _, rest = runtime.run_install_cell("/a/b", "4_sweep_and_plan")
    assert {"jax==0.11.2", "libtpu==0.0.50"} <= set(rest) and "jax[tpu]" not in rest


def test_the_install_cell_explains_the_placeholder_unless_the_package_is_there(monkeypatch):
    runtime, placeholder = Runtime(monkeypatch, {}), "git+https://github.com/OWNER/REPOSITORY"
    with pytest.raises(AssertionError, match=r"placeholder\. Set it to"):
        runtime.run_install_cell(placeholder)
    assert runtime.calls == []
    runtime.installed["vit-jax"] = "0.1.0"
    (rest,) = runtime.run_install_cell(placeholder)
    assert "flax" in names_for_this_platform(rest)


def test_a_failed_install_stops_the_notebook_with_pips_reason(monkeypatch):
    Runtime(monkeypatch, {"jax": "0.4.0"}, refuses="jax==0.4.0")
    with pytest.raises(RunFailed, match=r"keeping jax==0\.4\.0:\nNo such version"):
        notebooks.install()


def test_a_compiler_that_cannot_be_installed_only_makes_plans_rough(monkeypatch, capsys):
    Runtime(monkeypatch, {"jax": "0.11.2"}, refuses="jax[tpu]")
    notebooks.install(tpu_compiler=True)
    assert "rough estimates.\nNo such version" in capsys.readouterr().out


def test_install_asks_for_a_restart_only_if_it_replaced_an_imported_package(monkeypatch, capsys):
    Runtime(monkeypatch, {"Pillow": "10", "idle": "1", "pytest": "9"}, upgrades={"Pillow": "11", "idle": "2"})
    owners = {"PIL": ["Pillow"], "never_imported": ["idle"], "pytest": ["pytest"]}
    monkeypatch.setattr(importlib.metadata, "packages_distributions", lambda: owners)
    notebooks.install()
    assert re.match(r"pip replaced pillow, which .*Restart", capsys.readouterr().out)
    notebooks.install()
    assert capsys.readouterr().out == ""


def test_the_installer_needs_only_the_standard_library():
    program = (
        "import importlib.util as u, vit_jax.notebooks as n; print(n.install.__name__, u.find_spec('numpy'))"
    )
    printed = subprocess.check_output([sys.executable, "-E", "-S", "-c", program], cwd=ROOT, text=True)
    assert printed == "install None\n"


def test_without_an_accelerator_the_check_says_how_to_get_one(capsys):
    assert not notebooks.has_accelerator("the run is short")
    assert re.search(r"so the run is short\.\n.*Change runtime type", capsys.readouterr().out)


@pytest.mark.parametrize(("platform", "kind"), [("gpu", "Tesla T4"), ("tpu", "TPU v5 lite")])
def test_the_check_names_an_accelerator(monkeypatch, capsys, platform, kind):
    monkeypatch.setattr(jax, "devices", lambda: [types.SimpleNamespace(platform=platform, device_kind=kind)])
    assert notebooks.has_accelerator("the run is short")
    assert capsys.readouterr().out == f"Running on 1 x {kind}.\n"


@pytest.fixture
def drive(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "DRIVE", tmp_path / "drive")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "drive"


def test_only_a_run_on_drive_saves_rarely(drive, capsys):
    Path("link").symlink_to(drive / "MyDrive")
    for elsewhere in ("runs", "drive-2/runs", "drive/../runs"):
        assert notebooks.checkpoint_settings(elsewhere) == {}
    assert capsys.readouterr().out == ""
    for workdir in (drive / "MyDrive/runs", "drive/MyDrive/runs", "link/runs"):
        settings = notebooks.checkpoint_settings(workdir)
        config = vit_jax.load_config("finetune_adamw", settings)
        assert (config.checkpoint_minutes, config.checkpoint_every, config.keep_checkpoints) == (30, None, 2)
        assert "trash" in capsys.readouterr().out
    assert set(settings) <= set(provenance.NEUTRAL)  # So a run that is moved to or from Drive resumes.


def test_drive_is_mounted_once_and_only_when_a_path_needs_it(drive, monkeypatch):
    mounts = []

    def mount(where):
        mounts.append(where)
        Path(where, "MyDrive").mkdir(parents=True)

    monkeypatch.setitem(sys.modules, "google.colab.drive", types.SimpleNamespace(mount=mount))
    notebooks.mount_drive(None, "runs", "hf:facebook/dinov2-small")
    assert mounts == []
    for _ in range(2):
        notebooks.mount_drive("runs", drive / "MyDrive/photos")
    assert mounts == [str(drive)]


def test_drive_outside_colab_is_explained(drive, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.colab.drive", None)
    with pytest.raises(UserError, match="only Colab can mount"):
        notebooks.mount_drive(drive / "MyDrive/photos")


def test_the_sample_is_a_class_folder_with_the_sources_own_images(tmp_path):
    folder = notebooks.write_sample("digits", tmp_path / "sample", per_class=2)
    written, digits = (data.open_source(data.SourceSpec(source=name)) for name in (folder, "digits"))
    assert {role: split.count for role, split in written.splits.items()} == {"train": 20, "test": 20}
    assert written.class_names == digits.class_names and os.listdir(tmp_path) == ["sample"]
    first = next(digits.splits["test"].examples())
    pixels = data.images.to_array(digits.splits["test"].store.picture(first.content), 1)
    np.testing.assert_array_equal(Image.open(Path(folder, "test", str(first.label), "0.png")), pixels[..., 0])


def test_the_sample_never_replaces_files(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    assert notebooks.write_sample("digits", tmp_path) == str(tmp_path)
    with pytest.raises(UserError, match="is a file"):
        notebooks.write_sample("digits", tmp_path / "mine.txt")
    assert os.listdir(tmp_path) == ["mine.txt"] and (tmp_path / "mine.txt").read_text() == "mine"


def test_a_slash_in_a_class_name_makes_no_further_folder(tmp_path):
    for name, colour in (("a", "red"), ("b", "blue")):
        Image.new("RGB", (8, 8), colour).save(tmp_path / f"{name}.png")
    (tmp_path / "labels.csv").write_text("path,label,split\na.png,T-shirt/top,train\nb.png,Bag,test\n")
    notebooks.write_sample(str(tmp_path / "labels.csv"), tmp_path / "sample")
    assert (tmp_path / "sample/train/T-shirt or top/0.png").is_file()


def test_a_sample_of_several_labels_per_image_is_refused(tmp_path):
    with pytest.raises(UserError, match="several labels"):
        notebooks.write_sample(tagged_photos(tmp_path / "tagged"), tmp_path / "sample")


def test_an_interrupted_sample_leaves_nothing(tmp_path, monkeypatch):
    def files(*_):
        yield "train/0/0.png", b""
        raise KeyboardInterrupt

    monkeypatch.setattr(samples, "_files", files)
    with pytest.raises(KeyboardInterrupt):
        notebooks.write_sample("digits", tmp_path / "sample")
    assert os.listdir(tmp_path) == []


def test_only_a_tfds_source_is_downloaded(monkeypatch):
    asked = []
    monkeypatch.setattr("vit_jax.data.sources.tfds.tfds_builders.download", asked.append)
    for source in ("digits", "photos", "tfds:fashion_mnist"):
        notebooks.download(source)
    assert asked == ["fashion_mnist"]
