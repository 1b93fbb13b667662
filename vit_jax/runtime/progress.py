"""The little that the loop remembers beside the state."""

import dataclasses
import math
import statistics
from collections.abc import Mapping
from typing import Any

from vit_jax.errors import Diverged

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
    """Saved as JSON in each checkpoint, so that a resumed run logs and selects as an unbroken one does."""

    window: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # Steps not yet logged.
    best: dict[str, Any] | None = None  # The row that scored best.
    evaluations_since_best: int = 0
    warnings: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    flops: float | None = None  # Of the steps so far, as they were run. Older checkpoints do not say.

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
