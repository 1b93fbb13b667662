"""A launch sends only what the run uses, and keeps what may be secret out of images, logs and messages."""

import functools
import http.server
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import zipfile
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import yaml

from tests.launch.cloud import STAND_INS, ZONE
from tests.launch.test_bundle import PYTHON, build, program, users_files
from tests.runs import tiny_flags
from vit_jax import cli
from vit_jax.launch import own_code, record
from vit_jax.launch.manifests import write_folder

JOB = ["launch", *tiny_flags(batch_size=64), "--workdir=gs://bucket/demo", "--tpu=v6e-8"]
JOBSET = [*JOB, "--emit=jobset", "--image=i", "--out=job"]
GET_CONFIG = "from vit_jax.configs.quickstart import get_config\n"
SECRETS = [
    "--env=HF_TOKEN=hunter2",
    "--pip=a @ git+https://hunter2@example.invalid/a.git",
    "--pip=https://me:hunter2@example.invalid/b-1-py3-none-any.whl",
    "--pip=c @ https://example.invalid/hunter2/c.zip?token=hunter2",
    "--setup=true login hunter2",
]
KEY = "-----BEGIN PRIVATE KEY-----\\n" + "madeUp" * 10


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The current folder. What a test imports from it is forgotten afterwards."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield folder
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__spec__", "")):
            del sys.modules[name]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_what_is_imported_in_any_way_is_sent_and_listed_and_nothing_else(tmp_path, capsys, caplog):
    sent = {
        "configs/c.py": f"""import importlib, os, runpy, sys, typing
sys.path += [os.path.dirname(__file__), {str(tmp_path / "library")!r}]
import kit.used
importlib.import_module("com" + "puted")
get_config = runpy.run_path(os.path.join(os.path.dirname(__file__), "base.py"))["get_config"]
def later():
    import beside, elsewhere, numpy, spread.part
    kit.used.later()
    importlib.import_module("by_name")
if typing.TYPE_CHECKING:
    import local_settings
if __name__ == "__main__":
    import local_settings
""",
        "configs/base.py": GET_CONFIG,
        "kit/used.py": "def later():\n    from .deep import lazy\n",
        "kit/deep/lazy.py": "from ..shared import NAME\n",
        "kit/shared.py": "NAME = 1\n",
        "named.py": "def later():\n    import by_named\n",
        **dict.fromkeys(["kit/__init__.py", "kit/deep/__init__.py", "spread/part.py"], ""),
        **dict.fromkeys(["computed.py", "by_name.py", "by_named.py", "list.txt"], ""),
    }
    left = ["local_settings.py", "configs/other.py", "kit/unused.py", "kit/token.json", "spread/unused.py"]
    write(sent | dict.fromkeys([*left, "configs/beside.py", "../library/elsewhere.py"], ""))
    expected = {*sent, "beside.py", "elsewhere.py"}
    flags = ["--config=configs/c.py", "--import=named", "--include=list.txt"]

    assert cli.main([*JOB, *flags, f"--zone={ZONE}", "--dry-run"]) == 0
    listing = capsys.readouterr().out.partition("files of yours:\n")[2].partition("\n\n")[0]
    assert set(listing.replace("#", "").split()) == expected
    assert cli.main([*JOBSET, *flags]) == 0
    assert all(f"  {name}" in caplog.text for name in expected)
    code = Path("job/code").absolute()
    found = {path.relative_to(code).as_posix() for path in code.rglob("*") if path.is_file()}
    assert {name for name in found if not name.startswith("vit_jax/")} == expected
    shutil.rmtree("../library")
    later = "import named, runpy; named.later(); runpy.run_path('configs/c.py')['later']()"
    subprocess.run([sys.executable, "-c", later], cwd=code, env=os.environ | {"PYTHONPATH": ""}, check=True)


def test_the_listing_counts_data_so_that_an_odd_file_stands_out():
    write(dict.fromkeys([*(f"photos/{i}.png" for i in range(30)), "photos/token.txt"], ""))
    assert build(include=["photos"]).listing()[1:] == ["  photos/*.png (30 files)", "  photos/token.txt"]


def test_stray_files_in_a_checkout_stay_behind_and_a_new_module_that_it_imports_goes(project, monkeypatch):
    write({"vit_jax/__init__.py": "", "vit_jax/page.css": "", "vit_jax/deleted.py": ""})
    subprocess.run("git init -q && git add . && rm vit_jax/deleted.py", shell=True, check=True)
    write({"vit_jax/__init__.py": "def later():\n    from vit_jax import new\n"})
    write(dict.fromkeys(["vit_jax/new.py", "vit_jax/local_settings.py", "vit_jax/token.txt"], ""))
    monkeypatch.setattr(own_code, "PACKAGE", project / "vit_jax")
    spec = PathFinder.find_spec("vit_jax", [str(project)])
    monkeypatch.setattr(sys.modules["vit_jax"], "__spec__", spec)
    built = build()
    assert {name for name in built.files if name.startswith("code/")} == {
        f"code/vit_jax/{name}" for name in ("__init__.py", "page.css", "new.py")
    }
    assert built.own == ("vit_jax/new.py",)


def test_other_launches_in_an_included_folder_stay_behind(project, monkeypatch):
    monkeypatch.setenv("VIT_JAX_LAUNCHES", str(project / "launches"))
    write({"launches/old/launch.json": "hunter2", "list.txt": ""})
    assert cli.main([*JOBSET, *SECRETS]) == 0
    assert users_files(build(include=["."])) == {"list.txt"}


def run_set_up(folder, *flags, **env):
    env = {"PATH": f"{STAND_INS}/on_worker:{os.defpath}", "FAKE_PYTHON": sys.executable, **env}
    return subprocess.run(["bash", f"{folder}/setup.sh", *flags], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("key", [f'{{"private_key": "{KEY}"}}', f'{{"refresh_token": "{"madeUp" * 5}"}}'])
def test_a_key_file_is_refused_and_the_cure_gets_it_to_the_workers(capsys, key):
    write({"lists/train.txt": "", "lists/account.json": key})
    assert cli.main([*JOBSET, "--include=lists"]) == 2
    message = capsys.readouterr().err
    assert "account.json" in message and "madeUp" not in message and not Path("job").exists()
    os.rename("lists/account.json", "FILE")
    cure = subprocess.check_output(
        ["bash", "-c", f"printf '%s\\0' {message.partition('add: ')[2]}"], text=True
    )
    assert cli.main([*JOBSET, "--include=lists", *cure.split("\0")[:-1]]) == 0
    assert run_set_up("job").returncode == 0
    assert Path("job/code/key").read_text() == f"{key}\n"


def holders(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path.name: path.stat().st_mode & 0o777 for path in files if b"hunter2" in path.read_bytes()}


def test_secrets_are_in_no_output_and_only_in_private_files(lab, cloud, gcloud, capsys, caplog):
    cloud.hosts = 1
    lab.trainer("")
    launch = [*JOB, *SECRETS, f"--zone={ZONE}"]
    for flags in (["--dry-run"], ["--emit=skypilot", "--out=sky"], ["--poll_seconds=0.02"]):
        assert cli.main([*launch, *flags]) == 0
    for mistake in ("--pip=--index-url=https://hunter2@example.invalid", "--env=a/hunter2=="):
        assert cli.main([*launch, mistake]) == 2
    assert "hunter2" not in f"{capsys.readouterr()}{caplog.text}{gcloud.commands}"
    assert (holders("sky"), holders(record.home())) == ({"env.sh": 0o600}, {"launch.json": 0o600})


def test_the_image_gets_only_the_bundle_and_its_secrets_only_while_it_installs(capsys):
    write({"job/notes.txt": ""})
    assert cli.main([*JOBSET, *SECRETS, "--setup=touch ran-hunter2", "--overwrite"]) == 0
    assert holders("job") == {"env.sh": 0o600, "jobset.yaml": 0o600}
    everything, *rules = Path("job/.dockerignore").read_text().split()
    let_in = {rule[1:] for rule in rules if rule[0] == "!"}
    assert everything == "*" and {"code", "job.sh", "setup.sh"} < let_in
    assert not let_in & {"env.sh", "jobset.yaml", "notes.txt", ".vit-jax"}

    flags = shlex.split(capsys.readouterr().out.splitlines()[0])
    dockerfile = Path("job/Dockerfile").read_text()
    assert {f"--secret=id=env,src={Path('job/env.sh').absolute()}", "--no-cache"} < set(flags)
    assert "slim" not in dockerfile  # It has no git.
    step = re.search(r"RUN --mount=type=secret,id=env,target=/job/env.sh .*setup.sh (.*)", dockerfile)
    assert run_set_up("job", step[1]).returncode == 0 and not Path("job/ran-hunter2").exists()

    (slices,) = yaml.safe_load(Path("job/jobset.yaml").read_text())["spec"]["replicatedJobs"]
    (container,) = slices["template"]["spec"]["template"]["spec"]["containers"]
    os.remove("job/env.sh")
    run_set_up("job", **{each["name"]: each["value"] for each in container["env"]})
    assert Path("job/ran-hunter2").exists()


class PrivateFiles(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers["Authorization"] or self.path.endswith("?token=hunter2"):
            return super().send_head()
        return self.send_error(401)


@pytest.mark.slow
@pytest.mark.parametrize("address", ["http://me:hunter2@{}", "http://{}?token=${{TOKEN}}"])
def test_the_real_uv_installs_a_private_requirement_and_leaves_no_token_behind(project, monkeypatch, address):
    """Downloads uv, if it is not installed."""
    monkeypatch.setattr("vit_jax.launch.bundle.requirements", lambda: [])
    handler = functools.partial(PrivateFiles, directory=project)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        wheel = "mine-1-py3-none-any.whl"
        requirement = f"mine @ {address.format(f'127.0.0.1:{server.server_port}/{wheel}')}"
        write_folder(project / "job", build(pip=[requirement], env={"TOKEN": "hunter2"}, python=PYTHON), {})
        program(project / "bin/python3", f'exec "{sys.executable}" "$@"')
        env = os.environ | {"PATH": f"{project}/bin:{os.environ['PATH']}", "UV_PYTHON_DOWNLOADS": "never"}
        env |= {"UV_NO_CACHE": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        missing = run_set_up("job", **env)
        with zipfile.ZipFile(wheel, "w") as files:
            files.writestr("mine.py", "")
            files.writestr("mine-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
            files.writestr("mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            files.writestr("mine-1.dist-info/RECORD", "")
        done = run_set_up("job", **env)
        server.shutdown()
    assert missing.returncode and "404" in missing.stderr and done.returncode == 0, done.stderr
    assert "hunter2" not in f"{missing}{done}" and not holders("job/venv")
    assert list(project.glob("job/venv/lib/*/site-packages/mine.py"))
