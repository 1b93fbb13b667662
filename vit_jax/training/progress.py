"""The loop's settings, and the little that it remembers beside the state."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from vit_jax.errors import Diverged, UserError, check_choice, check_range

if TYPE_CHECKING:  # Reports read this module, and need no JAX.
    from vit_jax.training.state import TrainState

_FEWEST_ROWS = 10
_SCHEDULED = ("learning_rate", "teacher_momentum")  # A row has their latest value, and not a mean.


class Evaluator(Protocol):
    def __call__(self, state: "TrainState", tick: Callable[[], None]) -> Mapping[str, Any]:
        """Numbers are logged; the last step's other values go to evaluation.json.

        Every host calls this, and each must call `tick` once a batch so that the run can stop.
        """


class Hook(NamedTuple):
    evaluator: Evaluator
    every: int | None  # It also runs at the last step.
    metrics: tuple[str, ...] | None = None  # The "validation/" numbers that it gives, if known beforehand.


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
        check_range("hang_minutes", self.hang_minutes or 0, 0, 10**7)  # The system's timers overflow.
        if self.select_by.startswith(("eval/", "test/")):
            raise UserError(
                f"select_by={self.select_by} would let test data choose the model; use a validation/ metric."
            )
        if not self.select_by.startswith("validation/"):
            raise UserError(
                f"select_by={self.select_by} is not a validation/ metric."
                f" Did you mean 'validation/{self.select_by.rpartition('/')[2] or 'accuracy'}'?"
            )
        if self.selects and not self.eval_every:
            raise UserError("keep_best and early_stopping compare evaluations; set eval_every too.")

    @property
    def selects(self) -> bool:
        return self.keep_best or bool(self.early_stopping)

    def log_interval(self, total_steps: int) -> int:
        """`log_every`, or a divisor of it if a long interval would leave a short run without a curve."""
        longest = max(1, total_steps // _FEWEST_ROWS)
        if self.log_every <= max(longest, _FEWEST_ROWS):
            return self.log_every
        return next(steps for steps in range(longest, 0, -1) if self.log_every % steps == 0)

    def check_select_by(self, hooks: Sequence[Hook]) -> None:
        if not self.selects or any(hook.metrics is None for hook in hooks):
            return
        if not (names := [name for hook in hooks for name in hook.metrics or ()]):
            raise UserError(
                f"keep_best and early_stopping compare select_by={self.select_by}, but this run scores"
                " nothing on validation data. Give it an evaluator, such as evaluators.knn=True with"
                " select_by=validation/knn, or turn them off."
            )
        check_choice("metric in select_by:", self.select_by, names)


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
            values = [metrics[name] for metrics in self.window if name in metrics]
            if name.startswith("gradient_max/"):
                row[name] = max(values)
            else:
                row[f"train/{name}"] = latest if name.startswith(_SCHEDULED) else statistics.fmean(values)
        return row

    def select(self, row: Mapping[str, Any], metric: str) -> bool:
        """Records an evaluation, and says whether it is the best so far."""
        if not self.best or metric not in self.best or is_better(metric, row[metric], self.best[metric]):
            self.best = {key: value for key, value in row.items() if not key.startswith("speed/")}
            self.evaluations_since_best = 0
            return True
        self.evaluations_since_best += 1
        return False
