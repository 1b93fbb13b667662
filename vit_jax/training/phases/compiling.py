"""Builds the steps of all phases when a run starts."""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any

import jax

from vit_jax.errors import UserError
from vit_jax.training.phases import Phase, with_own_steps
from vit_jax.training.state import TrainState
from vit_jax.training.step import Learner


def trace(phase: Phase, state: TrainState, batch: Any) -> Any:
    """`batch` may be of any phase."""
    if not phase.changes:
        return _trace(phase.learner, state, batch)
    try:
        return _trace(phase.learner, state, batch)
    except UserError as error:
        raise UserError(f"In the phase with {phase.changes}: {error}") from error
    except Exception as error:  # Users' code raises all sorts when a shape is not the one that it expects.
        raise UserError(
            f"The step cannot be built for the phase with {phase.changes}. The same parameters must serve"
            f" every phase. It failed with {type(error).__name__}: {error}"
        ) from error


def _trace(learner: Learner, state: TrainState, batch: Any) -> Any:
    return learner.step.trace(state, {**batch, "views": learner.abstract_batch["views"]})


def compile_steps(
    phases: Sequence[Phase], state: TrainState, batch: Any, tick: Callable[[], None]
) -> list[Any]:
    """Every phase's compiled step, so that a run that cannot finish does not begin.

    One step is traced while those before it compile. `tick` is called between waits, equally on all hosts.
    """
    distinct = with_own_steps(phases)
    if len(distinct) == 1:
        return [trace(phases[0], state, batch).lower().compile()] * len(phases)
    # Hosts share out the tuning of a GPU's kernels, so they must compile in one order.
    in_turn = jax.process_count() > 1 and jax.default_backend() == "gpu"
    pool = concurrent.futures.ThreadPoolExecutor(1 if in_turn else len(distinct), "compile")
    try:
        pending, compiled = [], {}
        for phase in distinct:
            pending.append(pool.submit(trace(phase, state, batch).lower().compile))
            tick()
        for phase, future in zip(distinct, pending, strict=True):
            compiled[id(phase.learner.step)] = step = future.result()
            phase.learner.step.clear_cache()  # Or JAX would keep the program after its phase is over.
            _check_fit(phase, step)
            tick()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # A stop must not wait for what it will not use.
    return [compiled[id(phase.learner.step)] for phase in phases]


def _check_fit(phase: Phase, step: Any) -> None:
    """The TPU's compiler refuses a step that is too large, but a GPU would fail only when it runs."""
    limit, sizes = _memory_limit(phase.learner), step.memory_analysis()
    if not limit or not sizes:
        return
    fresh_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    if sizes.argument_size_in_bytes + fresh_outputs + sizes.temp_size_in_bytes > limit:
        raise jax.errors.JaxRuntimeError(
            f"RESOURCE_EXHAUSTED: From step {phase.start + 1:,} on, with {phase.title}, the step would run"
            f" out of memory allocating {sizes.temp_size_in_bytes / 2**30:.2f}GiB."
        )


def _memory_limit(learner: Learner) -> int | None:
    return (learner.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
