"""The `vit-jax` program starts itself again with huge pages, where they help and the user has not chosen."""

import os
import platform
import subprocess
import sys

import pytest

from vit_jax import environment

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")


@pytest.mark.parametrize(
    ("mode", "glibc", "has_tpu", "given", "expected"),
    [
        ("always [madvise] never", "2.36", False, "", ["glibc.malloc.hugetlb=1"]),
        (
            "always [madvise] never",
            "2.36",
            False,
            "glibc.rtld.nns=8",
            ["glibc.rtld.nns=8:glibc.malloc.hugetlb=1"],
        ),
        ("always [madvise] never", "2.36", False, "glibc.malloc.hugetlb=0", []),
        ("always [madvise] never", "2.36", True, "", []),
        ("always [madvise] never", "2.31", False, "", []),
        ("[always] madvise never", "2.36", False, "", []),
        (None, "2.36", False, "", []),
    ],
)
def test_when_it_restarts(mode, glibc, has_tpu, given, expected, tmp_path, monkeypatch):
    if mode:
        (tmp_path / "enabled").write_text(mode)
    restarts = []
    monkeypatch.setattr(environment, "_HUGE_PAGES", tmp_path / "enabled")
    monkeypatch.setattr(environment, "own_program", lambda: "vit-jax")
    monkeypatch.setattr(environment, "_GPU_FILES", ())
    monkeypatch.setattr(environment, "has_tpu_chips", lambda: has_tpu)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
    monkeypatch.setattr(os, "execve", lambda path, command, given: restarts.append(given["GLIBC_TUNABLES"]))
    monkeypatch.setenv("GLIBC_TUNABLES", given)
    monkeypatch.delenv("JAX_PLATFORMS")
    environment.restart_with_huge_pages()
    assert restarts == expected


def test_the_program_restarts_once_and_a_caller_never(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, vit_jax.environment as e\n"
        "e._needs_to_ask_for_huge_pages = lambda: True\n"
        "print('started', os.environ.get('GLIBC_TUNABLES'), flush=True)\n"
    )
    variables = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
    variables["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *sys.path])

    def printed(*how):
        command = [sys.executable, *how, "--version"]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True, timeout=60)
        *starts, version = done.stdout.splitlines()
        assert version.startswith("vit-jax ")
        return starts

    assert printed("-m", "vit_jax") == ["started None", "started glibc.malloc.hugetlb=1"]
    assert printed("-c", "from vit_jax import cli; cli.run_program()") == ["started None"]
    for name, starts in (("vit-jax", 2), ("mine.py", 1)):
        (tmp_path / name).write_text("from vit_jax import cli; cli.run_program()")
        assert len(printed("-u", str(tmp_path / name))) == starts
    # As a notebook's %run and a debugger do.
    host = "import runpy; runpy.run_module('vit_jax', run_name='__main__', alter_sys=True)"
    (tmp_path / "host.py").write_text(host)
    for how in (("-c", host), ("-m", "host"), (str(tmp_path / "host.py"),)):
        assert printed(*how) == ["started None"]
    # As glibc does for a Python that was given capabilities with setcap.
    with (tmp_path / "sitecustomize.py").open("a") as file:
        file.write("os.environ.pop('GLIBC_TUNABLES', None)\n")
    assert len(printed("-m", "vit_jax")) == 2
