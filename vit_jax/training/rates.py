"""The numbers that sweeps vary, as inputs of the step, so that trials share one program."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from vit_jax.components import is_external
from vit_jax.errors import UserError
from vit_jax.training import schedules
from vit_jax.training.optimizers import OptimizerSpec
from vit_jax.trees import Tree


@dataclasses.dataclass(frozen=True)
class Rule:
    """How the parameters are updated."""

    schedule: optax.Schedule
    optimizer: optax.GradientTransformation


class Rates:
    """Makes the update rule from the config's numbers, or from arrays that stand for them."""

    def __init__(
        self,
        optimizer: OptimizerSpec,
        schedule: schedules.ScheduleSpec,
        multipliers: Mapping[str, float],
        create_optimizer: Callable[..., optax.GradientTransformation],
        *,
        batch_size: int,
        warmup_steps: int,
        total_steps: int,
    ) -> None:
        """`create_optimizer` lacks only its `schedule`, `multipliers` and `decays`."""
        self._schedule, self._steps = schedule, (warmup_steps, total_steps)
        self._names, self._create_optimizer = list(multipliers), create_optimizer
        self._is_users = is_external(optimizer.name)
        # A user's function is promised a plain weight_decay, and may test its value or its type.
        decays = () if self._is_users else ("weight_decay", "final_weight_decay")
        self._numbers: Tree = {
            "schedule": schedules.rates_of(schedule, optimizer.peak_rate(batch_size)),
            "decays": {name: x for name in decays if (x := getattr(optimizer, name)) is not None},
        }
        if multipliers:  # One array, since each input adds to the cost of launching a step.
            self._numbers["multipliers"] = np.array(list(multipliers.values()), np.float32)
        self.constant = self._rule(self._numbers)

    def as_arrays(self, trainable: Tree) -> Tree:
        """For `TrainState.rates`. It is empty if the optimizer needs constants. `trainable` may be shapes."""
        arrays = jax.tree.map(lambda x: np.asarray(x, np.float32), self._numbers)
        if self._is_users:
            try:
                jax.eval_shape(self._update_once, arrays, trainable)
            except UserError:  # As from `float(learning_rate(0))`. Any other fault will show in the step.
                return {}
        return arrays

    def rule(self, arrays: Tree) -> Rule:
        """For what `as_arrays` gave, inside a trace."""
        return self._rule(arrays) if arrays else self.constant

    def _rule(self, numbers: Tree) -> Rule:
        schedule = schedules.create_schedule(self._schedule, numbers["schedule"], *self._steps)
        multipliers = dict(zip(self._names, numbers.get("multipliers", ()), strict=True))
        optimizer = self._create_optimizer(
            schedule=schedule, multipliers=multipliers, decays=numbers["decays"]
        )
        return Rule(schedule, optimizer)

    def _update_once(self, arrays: Tree, params: Tree) -> Any:
        return self._rule(arrays).optimizer.update(params, self.constant.optimizer.init(params), params)
