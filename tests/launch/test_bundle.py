import io
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile

import pytest

from tests.launch.cloud import CHECKOUT, STAND_INS
from tests.runs import tiny_flags
from tests.wheel import build_wheel, copy_source
from vit_jax import doctor
from vit_jax.errors import UserError
from vit_jax.launch import bundle
from vit_jax.launch.manifests import write_folder
from vit_jax.launch.request import Job

PYTHON = "{}.{}".format(*sys.version_info)


def build(config="quickstart", **options):
    return bundle.build(Job(config, "gs://bucket/run", **options))


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def users_files(built):
    return {
        name[5:] for name in built.files if name.startswith("code/") and not name.startswith("code/vit_jax/")
    }


def test_the_running_package_is_shipped_and_the_archive_holds_the_same():
    built = build(env={"TOKEN": "secret"}, pip=["einops==0.8.1"])
    assert built.files["code/vit_jax/errors.py"] == (CHECKOUT / "vit_jax/errors.py").read_bytes()
    assert not any("__pycache__" in name for name in built.files)
    wanted = built.files["requirements.txt"].decode().splitlines()
    assert {"jax[tpu]", "einops==0.8.1"} < set(wanted) and not any("torch" in line for line in wanted)
    with tarfile.open(fileobj=io.BytesIO(built.archive())) as tar:
        assert {entry.name: tar.extractfile(entry).read() for entry in tar} == built.files
        assert tar.getmember("env.sh").mode == 0o600


def test_a_dependency_added_since_the_install_is_installed_on_the_workers(monkeypatch):
    monkeypatch.setattr("importlib.metadata.requires", lambda name: ["etils[epath]"])
    wanted = bundle.requirements()
    assert "etils[epath]" in wanted and any(line.startswith("jinja2==") for line in wanted)
    assert not any(line.startswith("tensorflow==") for line in wanted)  # It would overwrite tensorflow-cpu.


def test_included_files_leave_out_secrets_environments_and_loops(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "a b/é.py", ".env", ".git/config", "env/pyvenv.cfg", "env/lib.py", "lists/.named")
    (tmp_path / "a b/loop").symlink_to(tmp_path)
    first = build(include=[".", "lists/.named"])
    assert users_files(first) == {"a b/é.py", "lists/.named"}
    (tmp_path / "a b/é.py").write_text("edited")
    assert build(include=[".", "lists/.named"]).digest != first.digest
    with pytest.raises(UserError, match="outside the current folder"):
        build(include=[".."])
    monkeypatch.setattr(bundle, "MOST_BYTES", 100)
    with pytest.raises(UserError, match="in a bucket"):
        build(include=["."])


@pytest.mark.parametrize(
    "config, shipped, flag",
    [
        ("mine/c.py:a=1,b=x.py", {"mine/c.py"}, "--config=mine/c.py:a=1,b=x.py"),
        ("../other/c.py", {"user_config/c.py"}, "--config=user_config/c.py"),
        ("mine/config.json", {"mine/config.json"}, "--config=mine/config.json"),
        ("gs://bucket/run/config.json", set(), "--config=gs://bucket/run/config.json"),
    ],
)
def test_a_config_file_travels(tmp_path, monkeypatch, config, shipped, flag):
    write(tmp_path, "here/mine/c.py", "here/mine/shared.py", "here/mine/config.json", "other/c.py")
    monkeypatch.chdir(tmp_path / "here")
    built = build(config)
    assert users_files(built) == shipped
    assert f" {flag} " in built.files["job.sh"].decode()


def test_so_does_a_sweeps_base_that_a_flag_names(tmp_path, monkeypatch):
    write(tmp_path, "base.py", "other.py")
    monkeypatch.chdir(tmp_path)
    assert users_files(build(overrides={"sweep.base": "base.py:depth=2"})) == {"base.py"}


def program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    "options, cache",
    [
        ({}, "gs://bucket/a $run/compilation-cache"),
        ({"env": {"JAX_COMPILATION_CACHE_DIR": "gs://mine"}}, "gs://mine"),
        ({"env": {"JAX_COMPILATION_CACHE_DIR": ""}}, ""),
        ({"benchmark": True}, "unset"),
    ],
)
def test_the_compilation_cache_is_in_the_workdir_unless_the_user_says_otherwise(tmp_path, options, cache):
    write_folder(tmp_path, bundle.build(Job("quickstart", "gs://bucket/a $run/", **options)), {})
    (tmp_path / "venv").mkdir()
    program(tmp_path / "venv/bin/python", 'printf %s "${JAX_COMPILATION_CACHE_DIR-unset}"')
    assert (
        subprocess.check_output(["bash", tmp_path / "job.sh"], env={"PATH": os.defpath}, text=True) == cache
    )


def test_set_up_fetches_uv_where_there_is_no_pip(tmp_path):
    write_folder(tmp_path / "job", build(), {})
    program(tmp_path / "bin/uv", "exit 1")
    program(tmp_path / "bin/python3", "exit 1")
    installer = f'mkdir -p "$UV_UNMANAGED_INSTALL" && cp {STAND_INS}/on_worker/uv "$UV_UNMANAGED_INSTALL"'
    program(tmp_path / "bin/curl", f"echo '{installer}'")
    env = {"PATH": f"{tmp_path}/bin:{os.defpath}", "FAKE_PYTHON": sys.executable}
    subprocess.run(["bash", tmp_path / "job/setup.sh"], env=env, check=True)
    assert (tmp_path / "job/venv/bin/python").exists() and (tmp_path / "job/installed").exists()


@pytest.mark.slow
@pytest.mark.skipif(sysconfig.get_platform() != "linux-x86_64", reason="libtpu is for x86 Linux.")
def test_set_up_really_installs_the_tested_versions_and_the_job_runs_on_them(tmp_path):
    """Downloads about 1 GB of packages."""
    job = tmp_path / "job"
    write_folder(job, build(python=PYTHON), {})
    program(tmp_path / "bin/python3", f'exec "{sys.executable}" "$@"')
    env = os.environ | {"PATH": f"{tmp_path}/bin:{os.defpath}", "UV_PYTHON_DOWNLOADS": "never"}
    env |= {"UV_CACHE_DIR": str(tmp_path / "uv"), "UV_PYTHON_INSTALL_DIR": str(tmp_path / "pythons")}
    try:
        subprocess.run(["bash", job / "setup.sh"], env=env, check=True)
        found = {
            path.stem.lower().replace("_", "-") for path in job.glob("venv/lib/*/site-packages/*.dist-info")
        }
        tested = {
            f"{name}-{version}" for name, version in doctor.tested_versions().items() if name != "tensorflow"
        }
        assert tested <= found
        done = subprocess.run(["bash", job / "job.sh"], env=env, capture_output=True, text=True)
        assert done.returncode == 2 and "--platform=tpu was asked for" in done.stderr
        train = [
            job / "venv/bin/python",
            "-m",
            "vit_jax",
            "train",
            *tiny_flags(),
            f"--workdir={tmp_path}/run",
        ]
        subprocess.run(train, cwd=job / "code", env=env, check=True)
        assert (tmp_path / "run/summary.json").exists()
    finally:
        shutil.rmtree(job / "venv", ignore_errors=True)
        shutil.rmtree(tmp_path / "uv", ignore_errors=True)


@pytest.mark.slow
def test_a_wheel_ships_what_the_checkout_ships(tmp_path):
    source, site = copy_source(tmp_path / "source"), tmp_path / "site"
    zipfile.ZipFile(build_wheel(source)).extractall(site)
    flags = ["--config=quickstart", "--workdir=gs://b/run", "--tpu=v6e-8", "--emit=skypilot"]
    command = [sys.executable, "-m", "vit_jax", "launch", *flags, f"--out={tmp_path}/out"]
    (site / "vit_jax/stray.txt").touch()
    (site / "vit_jax/py.typed").write_text("from the wheel")
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)

    def names(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}

    assert names(tmp_path / "out/code/vit_jax") == names(source / "vit_jax")
    assert (tmp_path / "out/code/vit_jax/py.typed").read_text() == "from the wheel"
    assert "flax" in (tmp_path / "out/requirements.txt").read_text()
