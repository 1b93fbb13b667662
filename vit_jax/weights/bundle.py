"""Weights with everything needed to use them: what importers return and exporters take."""

import dataclasses
from typing import Any

import jax

from vit_jax.data.specs import Preprocessing
from vit_jax.models.spec import ModelSpec
from vit_jax.weights.seen import Seen


@dataclasses.dataclass(frozen=True)
class Pretraining:
    """What an objective trained beside the backbone, such as MAE's decoder. Exports leave it out."""

    keys: dict[str, Any]  # The `objective.*` keys that are known, with its name.
    params: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Weights:
    spec: ModelSpec
    # NumPy trees of `models.Classifier`: "backbone" and, where the model has them, "pre_logits" and "head".
    params: dict[str, Any]
    preprocessing: Preprocessing
    batch_stats: dict[str, Any] = dataclasses.field(default_factory=dict)  # Under "backbone", or empty.
    labels: tuple[str, ...] | None = None
    sigmoid: bool = False  # The head was trained with a sigmoid loss, so its scores are independent.
    origin: str = ""  # Where they were read from, for messages.
    regression: bool = False  # The head gives quantities, so its scores are its logits.
    pretraining: Pretraining | None = None
    seen: Seen | None = None  # None if they do not say which images trained them.

    @property
    def num_classes(self) -> int:
        return len(self.params["head"]["bias"]) if "head" in self.params else 0

    def scores(self, logits: Any) -> Any:
        """What the head's outputs mean: probabilities, unless it is a regression's."""
        if self.regression:
            return logits
        return jax.nn.sigmoid(logits) if self.sigmoid else jax.nn.softmax(logits)

    @property
    def variables(self) -> dict[str, Any]:
        return {"params": self.params, **({"batch_stats": self.batch_stats} if self.batch_stats else {})}
