"""Everything that a run carries from step to step, and the names of its arrays."""

from typing import Any, NamedTuple

import jax
from flax import traverse_util

Tree = dict[str, Any]


class TrainState(NamedTuple):
    step: jax.Array  # Updates done so far.
    seed: jax.Array  # An array, so that runs which differ in seed share a compiled step.
    params: Tree
    optimizer: Any
    objective: Tree  # No gradient: BatchNorm statistics, a teacher.
    average: Tree  # Polyak's average of `params`, or empty.
    queue: Tree  # Recent training "features" and "labels", [slots, batch, ...], or empty.
    average_stats: Tree = {}  # BatchNorm statistics of `average`, or empty.  # noqa: RUF012

    @property
    def variables(self) -> Tree:
        """What to evaluate."""
        statistics = self.average_stats or self.objective["batch_stats"]
        return {"params": self.average or self.params, "batch_stats": statistics}


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten(tree: Any) -> Tree:
    """Any pytree as {"a/b/c": leaf}."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def unflatten(flat: Tree) -> Tree:
    return traverse_util.unflatten_dict(flat, sep="/")
