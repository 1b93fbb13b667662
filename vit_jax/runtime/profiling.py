"""A trace of five steps, for TensorBoard."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from vit_jax import storage


@contextlib.contextmanager
def profiling(workdir: storage.Path, first_step: int | None) -> Iterator[Callable[[int], Any]]:
    """Gives a function to call after each step."""
    if first_step is None:
        yield lambda step: None
        return
    from clu import periodic_actions

    try:
        yield periodic_actions.Profile(
            logdir=str(workdir),
            first_profile=max(first_step, 2),  # CLU spends its first call on starting up.
            num_profile_steps=5,
            profile_duration_ms=None,
            every_secs=None,
        )
    finally:
        with contextlib.suppress(RuntimeError):  # Raised unless the run has ended in mid-trace.
            jax.profiler.stop_trace()
