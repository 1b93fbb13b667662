"""What a checkpoint says about its model and its run. `train` and `fit` both write it."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any, Literal

from vit_jax.errors import Diverged
from vit_jax.frequencies import Frequencies
from vit_jax.measures import Prediction, Units

FORMAT_VERSION = 2
Row = dict[str, int | float]
_SCHEDULED = ("learning_rate", "teacher_momentum")  # A row has their latest value, and not a mean.


def is_better(metric: str, value: float, than: float, better: Mapping[str, str] | None = None) -> bool:
    """`better` is what the evaluators say. Where they say nothing, only a loss is better low."""
    direction = (better or {}).get(metric, "low" if metric.endswith("loss") else "high")
    return value < than if direction == "low" else value > than


def has_test_scores(row: Mapping[str, Any]) -> bool:
    """A source with no test split repeats its validation scores as "eval/"."""
    names = [name.removeprefix("eval/") for name in row if name.startswith("eval/")]
    return any(row[f"eval/{name}"] != row.get(f"validation/{name}") for name in names)


@dataclasses.dataclass
class Progress:
    """What the loop remembers beside the state, so that a resumed run logs and selects as an unbroken one."""

    window: list[Row] = dataclasses.field(default_factory=list)  # Steps not yet logged.
    best: Row | None = None  # The row that scored best.
    evaluations_since_best: int = 0
    warnings: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    flops: float | None = None  # Of the steps so far, as they were run. None if they were not counted.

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

    def select(self, row: Mapping[str, Any], metric: str, better: Mapping[str, str] | None = None) -> bool:
        """Records an evaluation, and says whether it is the best so far."""
        if (
            not self.best
            or metric not in self.best
            or is_better(metric, row[metric], self.best[metric], better)
        ):
            self.best = {key: value for key, value in row.items() if not key.startswith("speed/")}
            self.evaluations_since_best = 0
            return True
        self.evaluations_since_best += 1
        return False


@dataclasses.dataclass(frozen=True)
class Architecture:
    model: dict[str, Any]  # A `ModelSpec`.
    preprocessing: dict[str, Any]  # A `Preprocessing`.


@dataclasses.dataclass(frozen=True)
class Description(Architecture):
    """What opening a checkpoint as weights needs."""

    labels: list[Any] | None
    sigmoid: bool
    frequencies: Frequencies | None  # None if it is not known what the head's probabilities assume.
    objective: dict[str, Any]  # Its keys, if it has `kept_parts`.
    kept_parts: list[str]
    params: str  # The subtree of the state with the weights to use,
    batch_stats: str  # and the one with their BatchNorm statistics.
    predicts: Prediction
    units: Units | None  # Of a head that gives standardised numbers.


@dataclasses.dataclass(frozen=True)
class Decisions:
    """What a run has settled because its config left it open. "auto" is still open. See `settle`."""

    inherited: Architecture | None = None  # From `init_from`, which may be gone when the run resumes.
    pixel_range: tuple[float, ...] | Literal["auto"] | None = "auto"
    loss: str = "auto"
    head_competes: bool | Literal["auto"] = "auto"  # Whether the fitted head is handed over if it is best.
    refits_head: bool | Literal["auto"] = "auto"
    shuffle: str = "auto"
    # The fallbacks, which a resumed run keeps for their rounding.
    dtype: Literal["auto", "float32"] = "auto"
    plain_attention: tuple[str, ...] = ()  # Phases, by their changes. "" has the config's own values.


def settle(asked: Any, decided: Any, choose: Callable[[], Any]) -> Any:
    """The one rule: the config's value, or else what the run has already decided, or else a new choice."""
    return asked if asked != "auto" else decided if decided != "auto" else choose()


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Checksums of what a result comes from, beside its config."""

    data: str
    code: dict[str, str]  # By module.
    weights: dict[str, str]  # By the key that names them.
    frozen: str | None = None  # Of what `Objective.load_frozen` gives.
    pixels: str | None = None  # Of the images' content, which `data` may not cover.


@dataclasses.dataclass(frozen=True)
class RunRecord:
    command: Literal["train", "fit"]
    config: dict[str, Any]
    unused_keys: list[str]
    decisions: Decisions
    inputs: Inputs
    machine: dict[str, Any]  # What decides the rounding.
    better: dict[str, str]  # Whether each metric is better "high" or "low".
    select_by: str | None  # The metric that chooses the weights that the run hands over.
    progress: Progress
    fit: dict[str, Any] | None = None  # How the head was fitted.
    fitted_from: tuple[str, str] | None = None  # The weights and the data that `fit` was given.
    wandb_id: str | None = None


@dataclasses.dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    dtype: str
    checksum: int
    copy_of: str | None  # It is not stored itself, and starts as a copy of this one.


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    format_version: int
    step: int
    arrays: dict[str, Array]
    is_best: bool
    weights: Description | None
    run: RunRecord | None  # A study's copy of some weights has none.
