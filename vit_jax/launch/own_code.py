"""Finds the files of the user's own components, which workers cannot install."""

import importlib.metadata
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vit_jax import components
from vit_jax.errors import UserError


def named_by(runs: Iterable[Any]) -> list[str]:
    """The modules of the components that these configs name."""
    from vit_jax.settings import phases, provenance, schema

    names = {
        name
        for run in runs
        for name in (*schema.components_of(run), *phases.components_of(provenance.flat(run)))
    }
    return sorted({name.partition(":")[0] for name in names if components.is_external(name)})


def paths(modules: Iterable[str], requirements: Iterable[str]) -> list[Path]:
    """Each imported module's file or package, and what has been imported from the folder that it is in.

    Those that `requirements` install are left out.
    """
    tops = {module.partition(".")[0] for module in modules} - {"vit_jax"}
    if not tops:
        return []
    installed = {_distribution(line) for line in requirements}
    owners = importlib.metadata.packages_distributions()
    found = []
    for top in sorted(tops):
        if installed & set(map(canonicalize_name, owners.get(top, ()))):
            continue
        if top == "__main__" or not (path := _path(top)):
            raise UserError(f"The module {top} has no file to give the workers. Move its classes into one.")
        found.append(path)
    libraries = {Path(sysconfig.get_path(name)) for name in ("purelib", "platlib", "stdlib")}
    folders = {path.parent for path in found} - libraries
    others = {name for name in sys.modules if name.isidentifier() and name not in ("__main__", "vit_jax")}
    return sorted({*found, *(path for path in map(_path, others) if path and path.parent in folders)})


def _distribution(requirement: str) -> str:
    try:
        return canonicalize_name(Requirement(requirement).name)
    except ValueError:  # A path or an address, which names no package.
        return ""


def _path(top: str) -> Path | None:
    spec = getattr(sys.modules.get(top), "__spec__", None)
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))).absolute()
    return Path(spec.origin).absolute() if spec and spec.has_location else None
