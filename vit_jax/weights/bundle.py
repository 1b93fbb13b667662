"""Weights with everything needed to use them: what importers return and exporters take."""

import dataclasses
from collections.abc import Container
from typing import Any

import jax

from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError
from vit_jax.frequencies import Frequencies
from vit_jax.measures import Prediction
from vit_jax.models import Classifier, Execution, ModelSpec
from vit_jax.weights.seen import Seen


@dataclasses.dataclass(frozen=True)
class Pretraining:
    """What an objective trained beside the backbone, such as MAE's decoder. Exports leave it out."""

    keys: dict[str, Any]  # The `objective.*` keys that are known, with its name.
    params: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Adapters:
    """What LoRA trained. The weights that carry these have them merged in already."""

    base: str  # The location of the weights that they were added to.
    factors: dict[str, tuple[Any, Any]]  # By the name of the kernel, as in "backbone/block_0/mlp/out/kernel".


@dataclasses.dataclass(frozen=True)
class Doubt:
    """Something that a file does not state. Whatever depends on it is refused until the user states it."""

    use: str  # What depends on it: the whole "model", reading "images", its "features", or only its "head".
    keys: tuple[str, ...]  # A location's keys that together settle it.
    problem: str
    choices: str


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
    adapters: Adapters | None = None
    frequencies: Frequencies | None = None  # None if it is not known what the probabilities assume.
    doubts: tuple[Doubt, ...] = ()
    class_order: str = ""  # One of `classes.ORDERS`, if the user has stated it in place of names.
    segmentation: bool = False  # The head reads each patch, and `labels` are the values of masks.
    mask_keys: dict[str, Any] = dataclasses.field(default_factory=dict)  # How its training masks were read.

    def require(self, *uses: str) -> None:
        """Refuses weights that leave open something which one of `uses` depends on."""
        doubts = [doubt for doubt in self.doubts if doubt.use in uses]
        lines = [f"{self.origin} {x.problem}. Add to the end of its location: {x.choices}" for x in doubts]
        if lines:
            raise UserError("\n".join(lines))

    def settled(self, stated: Container[str]) -> "Weights":
        """Without the doubts whose keys have been stated."""
        left = (x for x in self.doubts if not x.keys or not all(key in stated for key in x.keys))
        return dataclasses.replace(self, doubts=tuple(left))

    def prepared(self, **changes: Any) -> "Weights":
        """With other values in the preprocessing. The parameters stay as they are."""
        return dataclasses.replace(self, preprocessing=dataclasses.replace(self.preprocessing, **changes))

    def doubting(self, *doubts: Doubt) -> "Weights":
        return dataclasses.replace(self, doubts=(*self.doubts, *doubts))

    @property
    def num_classes(self) -> int:
        return len(self.params["head"]["bias"]) if "head" in self.params else 0

    @property
    def predicts(self) -> Prediction:
        return "numbers" if self.regression else "masks" if self.segmentation else "classes"

    def module(self, execution: Execution | None = None) -> Classifier:
        return Classifier(self.spec, self.num_classes, execution or Execution(), self.segmentation)

    def scores(self, logits: Any) -> Any:
        """What the head's outputs mean: probabilities, unless it is a regression's."""
        if self.regression:
            return logits
        return jax.nn.sigmoid(logits) if self.sigmoid else jax.nn.softmax(logits)

    @property
    def variables(self) -> dict[str, Any]:
        return {"params": self.params, **({"batch_stats": self.batch_stats} if self.batch_stats else {})}
