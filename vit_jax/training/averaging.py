"""Polyak's average of the parameters, and the BatchNorm statistics that belong to it.

Averaged weights give other activations than the live ones, so neither the live statistics nor an average
of them fits. They are measured, by passing the step's batch through the averaged weights too.
"""

import jax
import jax.numpy as jnp

_LONGEST_GAP = 16
_SETTLING_STEPS = 50  # BatchNorm's running statistics keep 0.9**50 = 0.5% of what came before.


def share_of_step(polyak: float, step: jax.Array) -> jax.Array:
    """The weight of the newest parameters in the average.

    Debiased, as Adam's moments are: at 0.9999 the untrained start would otherwise keep 14% of the weight
    after a 20,000-step fine-tuning.
    """
    forget = 1 - polyak
    return forget / -jnp.expm1((step + 1) * jnp.log1p(-forget))


def statistics_are_due(share: jax.Array, step: jax.Array, total_steps: int) -> jax.Array:
    """Whether to spend a forward pass on this step.

    The statistics remember ten passes, and those should span at most a tenth of what the average remembers.
    The last steps all have one, so that a run ends well even if it resumed without such statistics.
    """
    gap = jnp.clip(0.01 / share, 1, _LONGEST_GAP).astype(jnp.int32)
    return (step % gap == 0) | (step >= total_steps - _SETTLING_STEPS)
