"""A run is a sequence of phases over one state. Each has its own compiled step and its own input."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from vit_jax.objectives import Objective
from vit_jax.training.state import TrainState
from vit_jax.training.step import Learner


@dataclasses.dataclass(frozen=True)
class Phase:
    start: int  # The number of steps before it.
    stop: int
    learner: Learner  # Phases that differ only on the host have the very same `learner.step`.
    flops_per_image: float = 0.0
    changes: str = ""  # From the config's own values, as "image_size=96 augment.mixup=0.0".

    @property
    def steps(self) -> int:
        return self.stop - self.start

    @property
    def flops_per_step(self) -> float:
        return self.flops_per_image * self.learner.batch_size

    @property
    def title(self) -> str:
        return self.changes or "the config's own values"


def flops_until(phases: Sequence[Phase], step: int) -> float:
    return sum(max(0, min(phase.stop, step) - phase.start) * phase.flops_per_step for phase in phases)


def with_objective(learner: Learner, objective: Objective, step_of: Learner | None = None) -> Learner:
    """`learner` on another objective with the same variables. The step of `step_of` serves it too.

    The optimizer, the state's shapes and the frozen weights are the original's.
    """
    for view in objective.views:
        view.check_size(objective.task.preprocessing)
    return _Twin(learner, objective, step_of)


class _Twin(Learner):
    def __init__(self, original: Learner, objective: Objective, step_of: Learner | None) -> None:
        vars(self).update({name: value for name, value in vars(original).items() if name != "step"})
        self.objective, self.original, self.step_of = objective, original, step_of

    @functools.cached_property
    def step(self) -> Any:
        if self.step_of:
            return self.step_of.step
        self.objective.load_frozen()  # It may keep something for `loss`, such as the teacher's module.
        return super().step

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        return self.original.abstract_state

    @functools.cached_property
    def frozen_weights(self) -> Any:
        return self.original.frozen_weights


def with_own_steps(phases: Sequence[Phase]) -> list[Phase]:
    """The first phase that uses each of the steps."""
    return [
        p for at, p in enumerate(phases) if all(p.learner.step is not q.learner.step for q in phases[:at])
    ]
