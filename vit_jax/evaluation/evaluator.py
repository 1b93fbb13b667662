"""The interface of what scores a run while it trains."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from vit_jax import data
from vit_jax.forward import Forward
from vit_jax.models import Classifier
from vit_jax.training.optimizers import OptimizerSpec
from vit_jax.training.state import TrainState
from vit_jax.training.step import Learner

Tick = Callable[[], None]
Better = Mapping[str, Literal["high", "low"]]


@dataclasses.dataclass(frozen=True)
class Context:
    """What an evaluator may need to know about the run."""

    learner: Learner
    optimizer: OptimizerSpec
    source: data.Source
    source_spec: data.SourceSpec
    batch_size: int
    need_validation: bool
    may_stop_early: bool

    @property
    def model(self) -> Classifier:
        """With the parts of a classifier that the objective has, so it takes `state.variables`."""
        objective, params = self.learner.objective, self.learner.abstract_variables["params"]
        task = objective.task
        spec = task.model if "pre_logits" in params else task.model.replace(pre_logits=0)
        outputs = task.num_classes if "head" in params else 0
        return Classifier(spec, outputs, task.execution, objective.predicts == "masks", task.units)

    def may_be_last(self, state: TrainState) -> bool:
        """Whether the run may end at this evaluation, whose details are then kept."""
        return self.may_stop_early or int(state.step) >= self.learner.objective.task.total_steps

    def forward(self, function: Callable[..., dict[str, Any]], fields: Sequence[str] = ()) -> Forward:
        """Runs `function(variables, images, labels) -> {name: [batch, ...]}` over a split, on any mesh.

        With `fields`, the function gets a dict of them as a fourth argument.
        """
        preprocessing = self.learner.objective.task.preprocessing
        return Forward(function, preprocessing, self.learner.mesh, self.batch_size, names=fields)


class Evaluator:
    """A subclass says which `metrics` it gives, and writes `score`."""

    @dataclasses.dataclass(frozen=True)
    class Config:
        """Its fields are `evaluators.*` keys."""

    fields: ClassVar[tuple[str, ...]] = ()  # Those that it reads. Data without one of them is refused.

    def __init__(self, config: Any, context: Context) -> None:
        self.config, self.context = config, context

    @classmethod
    def is_on(cls, config: Any) -> bool:
        return True

    @property
    def metrics(self) -> Better:
        """Each number that it gives, and whether that is better "high" or "low"."""
        return {}

    def score(self, variables: Any, split: data.Split, tick: Tick) -> Mapping[str, Any]:
        """Every host calls this, and must call `tick` once a batch so that the run can stop."""
        raise NotImplementedError

    def __call__(self, state: TrainState, tick: Tick) -> dict[str, Any]:
        splits = held_out(self.context.source)
        return named({role: self.score(state.variables, split, tick) for role, split in splits.items()})


def held_out(source: data.Source) -> dict[str, data.Split]:
    return {role: split for role, split in source.splits.items() if role != "train"}


def named(results: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Names the validation split's results "validation/", and the test split's (or else those) "eval/"."""
    validation = results.get("validation", {})
    by_prefix = {"validation": validation, "eval": results.get("test", validation)}
    return {f"{prefix}/{key}": x for prefix, scores in by_prefix.items() for key, x in scores.items()}
