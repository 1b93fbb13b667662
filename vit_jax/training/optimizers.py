"""AdamW, SGD, LAMB and LARS, over a flat dict of parameters keyed by names like "head/kernel"."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import optax

from vit_jax.errors import UserError, check_choice, check_range, unknown


@dataclasses.dataclass(frozen=True)
class OptimizerSpec:
    """The `optimizer.*` keys."""

    name: str = "adamw"
    learning_rate: float = 1e-3
    reference_batch: int | None = None  # If set, the rate is multiplied by batch_size / reference_batch.
    # AdamW and LAMB: p -= rate * weight_decay * p. SGD and LARS: an L2 term in the gradient.
    weight_decay: float = 0.0
    # Patterns, as for `matching`.
    decay_on: tuple[str, ...] = ("kernel",)
    freeze: tuple[str, ...] = ()
    clip_norm: float | None = None
    momentum: float = 0.9  # Also Adam's beta 1.
    beta2: float = 0.999
    epsilon: float = 1e-8
    momentum_dtype: str = "float32"
    trust: float = 0.001  # LARS
    polyak: float | None = None  # Evaluate and export an exponential average of the parameters.

    def __post_init__(self) -> None:
        check_choice("optimizer.name", self.name, ("adamw", "sgd", "lamb", "lars"))
        check_choice("optimizer.momentum_dtype", self.momentum_dtype, ("float32", "bfloat16"))
        for name in ("learning_rate", "reference_batch", "weight_decay", "clip_norm", "epsilon", "trust"):
            check_range(f"optimizer.{name}", getattr(self, name) or 0, 0)
        for name in ("momentum", "beta2", "polyak"):
            check_range(f"optimizer.{name}", getattr(self, name) or 0, 0, 1 - 1e-7)
        if self.name in ("adamw", "lamb") and not self.epsilon:
            raise UserError("optimizer.epsilon=0 divides by zero wherever a gradient is 0; set it above 0.")
        if self.name == "lars" and not self.trust:
            raise UserError("optimizer.trust=0 stops LARS from training any matrix; set it above 0.")

    def peak_rate(self, batch_size: int) -> float:
        return self.learning_rate * (batch_size / self.reference_batch if self.reference_batch else 1)


def matching(patterns: Iterable[str], names: Iterable[str], key: str) -> set[str]:
    """The names in which a pattern, a regular expression, matches one or more whole parts.

    So "block_1" is every parameter of that block and none of block_10's, and ".*" is everything.
    """
    names = list(names)
    found: set[str] = set()
    for pattern in patterns:
        try:
            expression = re.compile(f"(?:^|/)(?:{pattern})(?:/|$)")
        except re.error as error:
            raise UserError(f"{key} has {pattern!r}, which is not a regular expression: {error}.") from None
        if not (matches := set(filter(expression.search, names))):
            raise unknown(
                f"parameter in {key}:", pattern, sorted({p for name in names for p in name.split("/")})
            )
        found |= matches
    return found


def create_optimizer(
    spec: OptimizerSpec, schedule: optax.Schedule, decayed: Iterable[str]
) -> optax.GradientTransformation:
    decayed = set(decayed)

    def decay_mask(params: Mapping[str, Any]) -> dict[str, bool]:
        return {name: name in decayed for name in params}

    def is_matrix(params: Mapping[str, Any]) -> dict[str, bool]:
        return {name: value.ndim > 1 for name, value in params.items()}

    decay = (
        optax.add_decayed_weights(spec.weight_decay, decay_mask) if spec.weight_decay else optax.identity()
    )
    adam = optax.scale_by_adam(spec.momentum, spec.beta2, spec.epsilon, mu_dtype=spec.momentum_dtype)
    momentum = optax.trace(spec.momentum, accumulator_dtype=spec.momentum_dtype)
    # Unlike optax.lars, MoCo v3's LARS applies the rate after the momentum.
    lars = optax.masked(optax.scale_by_trust_ratio(trust_coefficient=spec.trust), is_matrix)
    stages = {
        "adamw": [("adam", adam), ("decay", decay)],
        "lamb": [("adam", adam), ("decay", decay), ("trust", optax.scale_by_trust_ratio())],
        "sgd": [("decay", decay), ("momentum", momentum)],
        "lars": [("decay", decay), ("trust", lars), ("momentum", momentum)],
    }[spec.name]
    clip = optax.clip_by_global_norm(spec.clip_norm) if spec.clip_norm else optax.identity()
    # Named stages give the state's arrays stable names in checkpoints.
    return optax.named_chain(("clip", clip), *stages, ("rate", optax.scale_by_learning_rate(schedule)))
