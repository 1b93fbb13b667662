"""Whether weights can classify."""

import numpy as np

from vit_jax.errors import UserError
from vit_jax.weights.bundle import Weights


def has_head(weights: Weights) -> bool:
    return "head" in weights.params and bool(np.any(weights.params["head"]["kernel"]))


def require_head(weights: Weights) -> None:
    """Refuses weights whose predictions would mean nothing. Google's 21k releases have a zeroed head."""
    if has_head(weights):
        return
    zeroed = "has a head of zeros, which gives every image the same scores"
    reason = zeroed if weights.num_classes else "has no classification head"
    raise UserError(
        f"{weights.origin or 'This model'} {reason}. "
        "Fine-tune it (`vit-jax train --config=finetune --config.init_from=...`), or use its features "
        "(`vit-jax embed`, `vit-jax eval --protocol=fewshot`)."
    )
