"""What to learn. An objective's config name is its module's name, and the module defines `OBJECTIVE`."""

import importlib
import pkgutil

from vit_jax.errors import check_choice
from vit_jax.objectives.base import Objective, Outcome, Task
from vit_jax.objectives.spec import ObjectiveSpec

__all__ = ["Objective", "ObjectiveSpec", "Outcome", "Task", "names", "objective_class"]

_SHARED = {"base", "heads", "microbatches", "siamese", "spec"}


def names() -> list[str]:
    return sorted({module.name for module in pkgutil.iter_modules(__path__)} - _SHARED)


def objective_class(name: str) -> type[Objective]:
    check_choice("objective.name", name, names())
    return importlib.import_module(f"{__name__}.{name}").OBJECTIVE
