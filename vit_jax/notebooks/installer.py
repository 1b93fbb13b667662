"""Completes a `pip install --no-deps` of vit-jax, without replacing what a hosted runtime is built around."""

import importlib
import importlib.metadata
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence

from vit_jax.errors import RunFailed

_KEPT = ("jax", "jaxlib", "libtpu", "numpy", "tensorflow", "tensorflow-cpu")
_TENSORFLOWS = {"tensorflow", "tensorflow-cpu"}  # They own the same files, so one would overwrite the other.


def install(*, tpu_compiler: bool = False) -> None:
    """Installs the missing dependencies. JAX, libtpu, NumPy and TensorFlow stay at their versions.

    `tpu_compiler` also adds the compiler that `plan` uses, if the runtime has none and pip can get it.
    """
    before = _installed()
    needs = [need for need in importlib.metadata.requires("vit-jax") or () if not _is_optional(need)]
    if _TENSORFLOWS & before.keys():
        needs = [need for need in needs if _name(need) not in _TENSORFLOWS]
    if problem := _pip_install([*_pins(before), *needs]):
        kept = ", ".join(_pins(before)) or "nothing"
        raise RunFailed(f"pip could not install the dependencies of vit-jax while keeping {kept}:\n{problem}")
    # Where there is a libtpu already, jax[tpu] might ask for another version of it.
    needs_compiler = tpu_compiler and "libtpu" not in before
    if needs_compiler and (problem := _pip_install([*_pins(_installed()), "jax[tpu]"])):
        print(f"The TPU compiler could not be installed, so plans will be rough estimates.\n{problem}")
    if stale := _replaced_after_import(before):
        print(
            f"pip replaced {', '.join(stale)}, which this notebook had already imported. Restart it (in"
            " Colab, Runtime > Restart session), and run it again from the top."
        )


def _name(requirement: str) -> str:
    """The package's name in normal form: tensorflow_cpu is tensorflow-cpu."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _is_optional(requirement: str) -> bool:
    return bool(re.search(r";.*\bextra\s*==", requirement))


def _installed() -> dict[str, str]:
    """Of two copies of a package, the one that comes first on the path is the one that gets imported."""
    packages = reversed(list(importlib.metadata.distributions()))
    return {_name(package.name): package.version for package in packages if package.name}


def _pins(installed: Mapping[str, str]) -> list[str]:
    return [f"{name}=={installed[name]}" for name in _KEPT if name in installed]


def _pip_install(requirements: Sequence[str]) -> str | None:
    """Returns pip's complaint, if it fails. pip skips a requirement whose marker is for another platform."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", *requirements]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    importlib.invalidate_caches()
    return (done.stderr.strip() or f"pip exited with {done.returncode}.") if done.returncode else None


def _replaced_after_import(before: Mapping[str, str]) -> list[str]:
    now = _installed()
    if not (replaced := {name for name, version in before.items() if now.get(name) != version}):
        return []
    imported = {
        _name(package)
        for module, packages in importlib.metadata.packages_distributions().items()
        # A namespace package, such as google, has no file, and says nothing about its parts.
        if getattr(sys.modules.get(module), "__file__", None)
        for package in packages
    }
    if "google.protobuf" in sys.modules:
        imported.add("protobuf")
    return sorted(replaced & imported)
