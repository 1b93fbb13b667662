"""What a head can predict, in which units, and the scores that it is judged by."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

Prediction = Literal["classes", "numbers", "masks"]  # What a head gives.


@dataclasses.dataclass(frozen=True)
class Units:
    """The mean and the deviation of each number that a regression's head gives in standard units."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, targets: np.ndarray) -> "Units":
        mean, std = targets.mean(axis=0, dtype=np.float64), targets.std(axis=0, dtype=np.float64)
        return cls(tuple(mean.tolist()), tuple(np.where(std > 0, std, 1).tolist()))

    def absorb(self, head: Mapping[str, Any]) -> dict[str, Any]:
        """A head that gives the data's units by itself."""
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        return {"kernel": head["kernel"] * std, "bias": head["bias"] * std + mean}

    def standardise(self, head: Mapping[str, Any]) -> dict[str, Any]:
        """Undoes `absorb`."""
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        return {"kernel": head["kernel"] / std, "bias": (head["bias"] - mean) / std}


class Measure(NamedTuple):
    title: str
    better: Literal["high", "low"] = "high"
    is_share: bool = True

    def shown(self, value: float) -> str:
        return f"{value:.2%}" if self.is_share else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


# For numbers and for masks, the first is the one that selects.
BY_PREDICTION: dict[Prediction, dict[str, Measure]] = {
    "classes": {
        "accuracy": Measure("accuracy"),
        "balanced_accuracy": Measure("balanced accuracy"),
        "map": Measure("mAP"),
        "macro_f1": Measure("macro F1"),
    },
    "numbers": {
        "mae": Measure("mean absolute error", "low", is_share=False),
        "rmse": Measure("root mean squared error", "low", is_share=False),
        "r2": Measure("R²", is_share=False),
    },
    "masks": {"miou": Measure("mean IoU"), "pixel_accuracy": Measure("pixel accuracy")},
}
MEASURES = {name: measure for each in BY_PREDICTION.values() for name, measure in each.items()}


def of(metric: str) -> Measure:
    """For a name such as "validation/mae"."""
    return MEASURES[metric.rpartition("/")[2]]


def main(predicts: Prediction, multi_label: bool = False) -> str:
    """The score that fitted heads are compared by."""
    if predicts == "classes":
        return "map" if multi_label else "balanced_accuracy"
    return next(iter(BY_PREDICTION[predicts]))
