"""Everything that a run carries from step to step."""

from typing import Any, NamedTuple

import jax

from vit_jax.trees import Tree, flatten, path_name, unflatten

__all__ = ["TrainState", "Tree", "flatten", "path_name", "unflatten"]


class TrainState(NamedTuple):
    step: jax.Array  # Updates done so far.
    seed: jax.Array  # An array, so that runs which differ in seed share a compiled step.
    params: Tree
    optimizer: Any
    objective: Tree  # No gradient: BatchNorm statistics, a teacher.
    average: Tree  # Polyak's average of `params`, or empty.
    queue: Tree  # Recent training "features" and "labels", [slots, batch, ...], or empty.
    average_stats: Tree = {}  # BatchNorm statistics of `average`, or empty.  # noqa: RUF012
    frozen: Tree = {}  # The objective's fixed weights, which no checkpoint holds.  # noqa: RUF012
    rates: Tree = {}  # The config's rates and weight decay, which none holds either.  # noqa: RUF012

    @property
    def stored(self) -> "TrainState":
        """What a checkpoint holds."""
        return self._replace(frozen={}, rates={})

    @property
    def variables(self) -> Tree:
        """What to evaluate."""
        statistics = self.average_stats or self.objective["batch_stats"]
        return {"params": self.average or self.params, "batch_stats": statistics}
