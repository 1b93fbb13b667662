"""The loop's settings, and the little that it remembers beside the state."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from vit_jax.errors import Diverged, UserError, check_range

if TYPE_CHECKING:  # Reports read this module, and need no JAX.
    from vit_jax.training.state import TrainState


class Evaluator(Protocol):
    def __call__(self, state: "TrainState", tick: Callable[[], None]) -> Mapping[str, Any]:
        """Numbers are logged; the last step's other values go to evaluation.json.

        Every host calls this, and each must call `tick` once a batch so that the run can stop.
        """


class Hook(NamedTuple):
    evaluator: Evaluator
    every: int | None  # It also runs at the last step.


@dataclasses.dataclass(frozen=True)
class LoopSpec:
    """Top-level config keys. None or 0 turns an interval off."""

    log_every: int = 50
    eval_every: int | None = 1000
    checkpoint_every: int | None = 1000
    checkpoint_minutes: float | None = 10.0
    keep_checkpoints: int = 3
    keep_best: bool = False
    early_stopping: int | None = None  # Stop after this many evaluations without a new best.
    select_by: str = "validation/accuracy"
    profile_at: int | None = None  # Trace five steps from this one, for TensorBoard.
    hang_minutes: float | None = 30.0

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if isinstance(value, int | float):
                check_range(name, value, 1 if name in ("log_every", "keep_checkpoints") else 0)
        if not self.select_by.startswith("validation/"):
            raise UserError(
                f"select_by={self.select_by} would let test data choose the model; use a validation/ metric."
            )
        if self.selects and not self.eval_every:
            raise UserError("keep_best and early_stopping compare evaluations; set eval_every too.")

    @property
    def selects(self) -> bool:
        return self.keep_best or bool(self.early_stopping)


def is_better(metric: str, value: float, than: float) -> bool:
    return value < than if metric.endswith("loss") else value > than


def has_test_scores(row: Mapping[str, Any]) -> bool:
    """A source with no test split repeats its validation scores as "eval/"."""
    names = [name.removeprefix("eval/") for name in row if name.startswith("eval/")]
    return any(row[f"eval/{name}"] != row.get(f"validation/{name}") for name in names)


@dataclasses.dataclass
class Progress:
    """Saved as JSON in each checkpoint, so that a resumed run logs and selects as an unbroken one does."""

    window: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # Steps not yet logged.
    best: dict[str, Any] | None = None  # The row that scored best.
    evaluations_since_best: int = 0
    warnings: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    seconds: float = 0.0

    def check_finite(self, last_step: int) -> None:
        for step, metrics in enumerate(self.window, last_step - len(self.window) + 1):
            for name in ("loss", "gradient_norm"):
                if not math.isfinite(metrics[name]):
                    raise Diverged(f"The {name.replace('_', ' ')} is {metrics[name]} at step {step}.")

    def summarise(self) -> dict[str, float]:
        row = {}
        for name, latest in self.window[-1].items():
            values = [metrics[name] for metrics in self.window]
            if name.startswith("gradient_max/"):
                row[name] = max(values)
            else:
                row[f"train/{name}"] = latest if name == "learning_rate" else statistics.fmean(values)
        return row

    def select(self, row: Mapping[str, Any], metric: str) -> bool:
        """Records an evaluation, and says whether it is the best so far."""
        if self.best is None or is_better(metric, row[metric], self.best[metric]):
            self.best = {key: value for key, value in row.items() if not key.startswith("speed/")}
            self.evaluations_since_best = 0
            return True
        self.evaluations_since_best += 1
        return False
