"""The `objective.*` keys."""

import dataclasses
from typing import Any

from vit_jax.errors import UserError, check_choice, check_range


class Unchosen(str):
    """A default that the data may decide. It equals the same word chosen by the user, who overrules it."""


@dataclasses.dataclass(frozen=True)
class ObjectiveSpec:
    name: str = "supervised"

    # supervised
    loss: str = Unchosen("softmax")  # Left as it is, it becomes "sigmoid" on multi-label data.
    label_smoothing: float = 0.0

    # linear_probe, which takes those two as well: a probe for each of these multiples of the learning rate.
    rate_factors: tuple[float, ...] = (1.0,)

    # moco_v3, simclr, byol, swav. None takes the method's own value.
    temperature: float | None = None
    hidden_dim: int | None = None
    output_dim: int | None = None
    projector_layers: int | None = None
    predictor_layers: int | None = None
    head_norm: bool | None = None  # BatchNorm in the heads.
    predictor_output_norm: bool | None = None
    momentum: float = 0.99
    momentum_schedule: str = "cosine"  # Rises to 1, or stays "constant".
    freeze_patches: bool = False  # The fixed random patch projection.
    blur: tuple[float, ...] = (1.0, 0.1)  # Probabilities in the two views, as is solarise.
    solarise: tuple[float, ...] = (0.0, 0.2)

    # swav
    prototypes: int = 3000
    freeze_prototypes_steps: int = 313
    sinkhorn_epsilon: float = 0.05
    sinkhorn_rounds: int = 3

    # masked_patch
    corruption: float = 0.5
    target: str = "mean_colour"

    def __post_init__(self) -> None:
        check_choice("objective.loss", self.loss, ("softmax", "sigmoid"))
        check_choice("objective.momentum_schedule", self.momentum_schedule, ("cosine", "constant"))
        check_choice("objective.target", self.target, ("mean_colour", "colour_grid", "pixels"))
        for name in ("label_smoothing", "momentum", "corruption"):
            check_range(f"objective.{name}", getattr(self, name), 0, 1)
        lowest = dict(temperature=1e-6, sinkhorn_epsilon=1e-6, predictor_layers=0)
        lowest |= dict.fromkeys(("hidden_dim", "output_dim", "projector_layers"), 1)
        lowest |= dict.fromkeys(("prototypes", "sinkhorn_rounds"), 1)
        for name, low in lowest.items():
            if getattr(self, name) is not None:
                check_range(f"objective.{name}", getattr(self, name), low)
        check_range("objective.freeze_prototypes_steps", self.freeze_prototypes_steps, 0, 2**31 - 1)
        if self.name == "masked_patch" and not self.corruption:
            raise UserError("objective.corruption=0 leaves no patch to predict; set it above 0.")
        if self.name in ("supervised", "linear_probe") and self.label_smoothing == 1:
            raise UserError("objective.label_smoothing=1 erases the labels; set it below 1.")
        if not self.rate_factors or not all(0 < factor < float("inf") for factor in self.rate_factors):
            raise UserError(f"objective.rate_factors needs one or more above 0, not {self.rate_factors}.")
        for name in ("blur", "solarise"):
            if len(getattr(self, name)) != 2:
                raise UserError(f"objective.{name} needs two probabilities, one for each view.")
            for probability in getattr(self, name):
                check_range(f"Each of objective.{name}", probability, 0, 1)

    def with_defaults(self, **defaults: Any) -> "ObjectiveSpec":
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **unset)
