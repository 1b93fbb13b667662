"""Examines an installation. Whatever might crash or hang is tried in another process."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

import vit_jax
from vit_jax import environment
from vit_jax.doctor.findings import Finding
from vit_jax.doctor.findings import describe as describe
from vit_jax.doctor.run_checks import check_config_and_data, check_writable

CONSTRAINTS = Path(__file__).parents[1] / "launch" / "constraints.txt"
PROBE_SECONDS = 180.0
_TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu", "tf-nightly")
_MAIN = ("jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", *_TENSORFLOWS, "tensorflow-datasets")
_IMPORTS = """
import json, tensorflow, tensorflow_datasets, flax.linen, optax, orbax.checkpoint, ml_collections
from clu import metric_writers
print(json.dumps(None))
"""
_DEVICES = """
import json, jax
devices = jax.local_devices()
assert float(jax.jit(lambda x: x + x)(2.0)) == 4.0
print(json.dumps([devices[0].platform, devices[0].device_kind, len(devices), jax.device_count()]))
"""


@dataclasses.dataclass(frozen=True)
class Package:
    version: str
    requires: Sequence[str] = ()


def examine(
    *,
    config: str | None = None,
    overrides: Mapping[str, str] | None = None,
    data: str | None = None,
    workdir: str | None = None,
) -> list[Finding]:
    clashes = list(check_name_clash())
    if any(finding.level == "problem" for finding in clashes):
        return clashes  # The other checks would run a mixture of the two packages.
    packages = installed_packages()
    findings = [*check_versions(packages), *clashes, *check_conflicts(packages), check_imports()]
    findings.append(check_devices(attached_accelerator(), packages))
    if config or data:
        findings += check_config_and_data(config, dict(overrides or {}), data)
    if workdir:
        findings.append(check_writable("workdir", workdir))
    findings.append(
        check_writable("cache", str(environment.cache_dir("")), "Set VIT_JAX_CACHE to another folder.")
    )
    if program := shutil.which("gcloud"):
        return [*findings, Finding("ok", "gcloud", program)]
    return [
        *findings,
        Finding("note", "gcloud", "not on PATH", "To use `launch`, install the Google Cloud CLI."),
    ]


def installed_packages() -> dict[str, Package]:
    packages: dict[str, Package] = {}
    for found in importlib.metadata.distributions():  # In sys.path's order, so the first is the one imported.
        if (name := found.name) and not is_googles(found):
            packages.setdefault(canonicalize_name(name), Package(found.version, found.requires or ()))
    return packages


def tested_versions(python: str | None = None) -> dict[str, str]:
    lines = [line for line in CONSTRAINTS.read_text().splitlines() if line and not line.startswith("#")]
    where = {"python_version": python} if python else {}
    pins = [pin for pin in map(Requirement, lines) if not pin.marker or pin.marker.evaluate(where)]
    return {canonicalize_name(pin.name): next(iter(pin.specifier)).version for pin in pins}


def check_versions(packages: Mapping[str, Package]) -> Iterator[Finding]:
    python = f"Python {platform.python_version()} ({sys.executable})"
    machine = f"{platform.system()} {platform.machine()}"
    yield Finding("ok", "vit-jax", f"{vit_jax.__version__} on {python}, {machine}")
    yield Finding("ok", "versions", ", ".join(f"{n} {packages[n].version}" for n in _MAIN if n in packages))
    untested = [
        f"{name} {packages[name].version} (tested: {version})"
        for name, version in tested_versions().items()
        if name in packages and packages[name].version != version
    ]
    if untested:
        cure = f"If something fails, install again with pip's `-c {CONSTRAINTS}`."
        yield Finding("note", "versions", ", ".join(untested), cure)


def check_conflicts(packages: Mapping[str, Package]) -> Iterator[Finding]:
    yield from _unmet_requirements(packages)
    builds = [name for name in _TENSORFLOWS if name in packages]
    again = f"pip uninstall -y {' '.join(builds)} && pip install tensorflow-cpu"
    if "tensorflow-tpu" in builds:
        yield Finding("problem", "conflict", "tensorflow-tpu competes with JAX for the TPU.", again)
    elif len(builds) > 1:
        mixed = len({packages[name].version for name in builds}) > 1
        message = f"{' and '.join(builds)} overwrite each other's files."
        yield Finding("problem" if mixed else "note", "conflict", message, again)
    if "libtpu" in packages and "libtpu-nightly" in packages:
        cure = 'pip uninstall -y libtpu libtpu-nightly && pip install "jax[tpu]"'
        yield Finding("problem", "conflict", "libtpu and libtpu-nightly overwrite each other's files.", cure)
    plugins = [name for name in packages if re.fullmatch(r"jax-cuda\d+-plugin", name)]
    if len(plugins) > 1:
        cure = f"pip uninstall -y {min(plugins)} {min(plugins).replace('plugin', 'pjrt')}"
        yield Finding("problem", "conflict", f"{' and '.join(sorted(plugins))} both claim the GPU.", cure)
    extras = {"libtpu": "tpu"} | {plugin: plugin.split("-")[1] for plugin in plugins}
    for name, extra in extras.items():
        for wanted in _requirements(packages, "jax", extra) if name in packages else ():
            if canonicalize_name(wanted.name) == name and not _allows(wanted, packages[name]):
                jax, found = packages["jax"].version, packages[name].version
                message = f"jax {jax} was built for {name}{wanted.specifier}, not {found}."
                yield Finding("problem", "conflict", message, f'pip install "jax[{extra}]=={jax}"')


def _unmet_requirements(packages: Mapping[str, Package]) -> Iterator[Finding]:
    """Ours and our dependencies', as `pip check` would find them after an install with --no-deps."""
    for owner in ["vit-jax", *tested_versions()]:
        for wanted in _requirements(packages, owner):
            name = canonicalize_name(wanted.name)
            alike = _TENSORFLOWS if name in _TENSORFLOWS else (name,)
            found = next((packages[each] for each in alike if each in packages), None)
            if found is None or not _allows(wanted, found):
                need, has = f"{wanted.name}{wanted.specifier}", found.version if found else "none"
                yield Finding(
                    "problem", "conflict", f"{owner} needs {need}, but finds {has}.", f'pip install "{need}"'
                )


def _requirements(packages: Mapping[str, Package], owner: str, extra: str = "") -> Iterator[Requirement]:
    for line in packages[owner].requires if owner in packages else ():
        with contextlib.suppress(InvalidRequirement):
            wanted = Requirement(line)
            if not wanted.marker or wanted.marker.evaluate({"extra": extra}):
                yield wanted


def _allows(wanted: Requirement, package: Package) -> bool:
    return wanted.specifier.contains(package.version, prereleases=True)


def check_imports() -> Finding:
    _, failure = _probe(_IMPORTS)
    if not failure:
        return Finding("ok", "imports", "JAX, Flax, Optax, Orbax, TensorFlow, TFDS and CLU load together")
    if "no answer" in failure:  # The first import compiles thousands of files.
        return Finding("note", "imports", failure, "If the machine is busy or the install new, try again.")
    if "protobuf" in failure.lower():
        cure = "pip install --upgrade protobuf"
    elif "SIGILL" in failure:
        cure = "TensorFlow and jaxlib need a processor with AVX. In an emulator, use a native Python instead."
    else:
        cure = f"Install vit-jax in a new virtual environment, with pip's `-c {CONSTRAINTS}`."
    return Finding("problem", "imports", failure, cure)


def attached_accelerator() -> str | None:
    """What the machine has, whatever JAX sees."""
    if environment.has_tpu_chips():
        return "tpu"
    return "gpu" if any(Path("/dev").glob("nvidia[0-9]*")) else None


def check_devices(attached: str | None, packages: Mapping[str, Package]) -> Finding:
    answer, failure = _probe(_DEVICES)
    if failure:
        if "in use" in failure or "busy" in failure:
            cure = (
                "Another process holds the accelerator. End it; `sudo lsof /dev/accel* /dev/vfio/*` names it."
            )
        elif attached == "tpu" and "no answer" in failure:
            cure = "A pod's TPUs start only together. Run this on all of its workers at once."
        else:
            cure = "Reinstall JAX for this machine, or set JAX_PLATFORMS=cpu to do without an accelerator."
        return Finding("problem", "devices", failure, cure)
    kind, model, local, total = answer
    seen = f"{local} x {model}" + (f" on this host, {total} in all" if total > local else "")
    if kind != "cpu" or not attached:
        return Finding("ok", "devices", seen)
    extra = "tpu" if attached == "tpu" else "cuda"
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        cure = "unset JAX_PLATFORMS"
    elif any(name.startswith("libtpu" if attached == "tpu" else "jax-cuda") for name in packages):
        cure = f"Run `JAX_PLATFORMS={extra} vit-jax doctor` to see why it does not start."
    else:
        cure = f'pip install "jax[{"tpu" if attached == "tpu" else "cuda13"}]"'
    return Finding("problem", "devices", f"This machine has a {attached.upper()}, but JAX sees {seen}.", cure)


def _probe(code: str) -> tuple[Any, str]:
    """What the code printed as JSON, or else why it failed."""
    try:  # -P: a file in the current folder must not stand in for a library.
        done = subprocess.run(
            [sys.executable, "-P", "-c", code], capture_output=True, errors="replace", timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return None, f"There was no answer in {PROBE_SECONDS:.0f} s."
    if done.returncode < 0:
        return None, f"Python was killed by {signal.Signals(-done.returncode).name}."
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"Python exited with status {done.returncode}."]
        return None, next((line for line in reversed(lines) if re.match(r"[\w.]*Error\b", line)), lines[-1])
    return json.loads(done.stdout.splitlines()[-1]), ""


# Finds Google's vision_transformer, whose package and distribution are also named vit_jax.
#
# These are the cases in which our package still starts. vit_jax_start.py explains those in which it cannot.


_GOOGLES = "Google's vision_transformer"
_OWN_FOLDER = Path(__file__).resolve().parents[1]
_APART = "Keep the two in separate virtual environments."


def check_name_clash() -> Iterator[Finding]:
    if _has_googles_files(_OWN_FOLDER):
        yield Finding(
            "problem",
            "conflict",
            f"{_OWN_FOLDER} also holds files of {_GOOGLES}, whose package has the same name.",
            f"Install vit-jax again in a new virtual environment. {_APART}",
        )
        return
    here = Path(os.path.realpath("vit_jax")) if os.path.isdir("vit_jax") else None
    if here and _has_googles_files(here):
        yield Finding(
            "note",
            "conflict",
            f"The current folder has the vit_jax of {_GOOGLES}. `python` and notebooks that start here import"
            " that package instead of this one.",
            "Start them in another folder. The `vit-jax` command works here.",
        )
    on_path = dict.fromkeys(Path(entry, "vit_jax").resolve() for entry in sys.path)
    others = [folder for folder in on_path if _has_googles_files(folder)]
    # An editable install may be found through an import hook, and not through the path.
    installs = [found.locate_file("") for found in importlib.metadata.distributions() if is_googles(found)]
    places = [str(folder.parent) for folder in others] + [os.path.realpath(str(each)) for each in installs]
    for place in dict.fromkeys(places):
        if not here or place != str(here.parent):
            yield Finding(
                "note",
                "conflict",
                f"{place} has {_GOOGLES}, whose package is also named vit_jax. This package hides it, so code"
                " that is written for it fails here.",
                f"{_APART} pip takes them for one project, so installing either removes the other.",
            )


def is_googles(distribution: importlib.metadata.Distribution) -> bool:
    addresses = distribution.metadata.get_all("Home-page") or ()
    return any(address.rstrip("/").endswith("google-research/vision_transformer") for address in addresses)


def _has_googles_files(folder: Path) -> bool:
    return os.path.isfile(folder / "input_pipeline.py")  # We have no module of this name.
