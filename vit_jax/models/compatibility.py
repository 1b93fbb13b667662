"""Lets Colab's Flax run on Colab's JAX."""

import flax
import jax.core
import jax.extend.core
from packaging.version import Version


def restore_what_old_flax_needs() -> None:
    """Flax 0.11 looks for this function in `jax.core`, from where JAX 0.11 moved it."""
    if Version(flax.__version__) < Version("0.12.8"):
        vars(jax.core).setdefault("get_opaque_trace_state", jax.extend.core.get_opaque_trace_state)
