"""What to learn: one file for each method, with its own `Config`."""

from vit_jax.objectives.base import Objective, Outcome, Pass, Task
from vit_jax.objectives.dino import DINO
from vit_jax.objectives.siamese import Siamese
from vit_jax.objectives.spec import OBJECTIVES, ObjectiveSpec
from vit_jax.objectives.supervised import Supervised

__all__ = [
    "DINO",
    "OBJECTIVES",
    "Objective",
    "ObjectiveSpec",
    "Outcome",
    "Pass",
    "Siamese",
    "Supervised",
    "Task",
    "objective_class",
]


def objective_class(name: str) -> type[Objective]:
    return OBJECTIVES.find(name)
