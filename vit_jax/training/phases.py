"""A run is a list of phases over one state. Each has its own input, and all compile when the run starts."""

import concurrent.futures
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import flax.errors
import jax

from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import ModelSpec, counting
from vit_jax.objectives import Objective
from vit_jax.training import capacity
from vit_jax.training.state import TrainState
from vit_jax.training.step import Step
from vit_jax.trees import flatten

_MOST_AT_ONCE = 4  # Each takes gigabytes of the host's memory for a large model.


@dataclasses.dataclass(frozen=True)
class Phase:
    start: int  # The number of steps before it.
    stop: int
    objective: Objective
    step: Step  # Phases that differ only on the host share one.
    changes: str = ""  # From the config's own values, as "image_size=96 augment.mixup=0.0".

    @property
    def steps(self) -> int:
        return self.stop - self.start

    @property
    def title(self) -> str:
        return self.changes or "the config's own values"

    @property
    def attention(self) -> str:
        return self.objective.task.execution.attention

    @functools.cached_property
    def flops_per_image(self) -> float:
        """The model's own work in training, as the papers count it: recomputation earns no credit."""
        learner = self.step.learner
        names, own = flatten(learner.abstract_variables["params"]), learner.objective.task.preprocessing
        learning = {name.partition("/")[0] for name in names if name not in learner.frozen}
        # One product gives a layer's input a gradient, and one its weights, unless an adapter stands in.
        return 2.0 * sum(
            macs(each.model, each.made_for or own, each.size, each.train)
            * (1 + (1 if each.model.lora_rank else 2) * (each.trains in learning))
            for each in self.objective.passes
        )

    @property
    def flops_per_step(self) -> float:
        return self.flops_per_image * self.step.learner.batch_size


def flops_until(phases: Sequence[Phase], step: int) -> float:
    return sum(max(0, min(phase.stop, step) - phase.start) * phase.flops_per_step for phase in phases)


def with_own_steps(phases: Sequence[Phase]) -> list[Phase]:
    """The first phase that uses each of the steps."""
    return [phase for at, phase in enumerate(phases) if all(phase.step is not p.step for p in phases[:at])]


def macs(model: ModelSpec, made_for: Preprocessing, size: tuple[int, int], train: bool = True) -> int:
    try:
        return counting.training_macs(model, made_for.size, size, made_for.channels, train=train)
    except flax.errors.ScopeParamShapeError:
        relative = model.is_transformer and model.position == "relative"
        cause = "model.position=relative" if relative else f"model.family={model.family}"
        raise UserError(
            f"With {cause}, the parameters' shapes depend on the image size, so a model for"
            f" {made_for.size[0]}x{made_for.size[1]} cannot train on {size[0]}x{size[1]}. Keep one size for"
            " the whole run and all its views (objective.local_views=0), or fine-tune at another size with"
            " init_from."
        ) from None


def trace(phase: Phase, state: TrainState, batch: Any) -> Any:
    if not phase.changes:
        return phase.step.jitted.trace(state, batch)
    try:
        return phase.step.jitted.trace(state, batch)
    except UserError as error:
        raise UserError(f"In the phase with {phase.changes}: {error}") from error
    except Exception as error:  # Users' code raises all sorts when a shape is not the one that it expects.
        raise UserError(
            f"The step cannot be built for the phase with {phase.changes}. The same parameters must serve"
            f" every phase. It failed with {type(error).__name__}: {error}"
        ) from error


class Compiler:
    """Compiles in other threads, while this one traces the next step or makes the state."""

    def __init__(self) -> None:
        # Hosts share out the tuning of a GPU's kernels, so they must compile everything in one order.
        self._in_turn = jax.process_count() > 1 and jax.default_backend() == "gpu"
        self._pool = concurrent.futures.ThreadPoolExecutor(_MOST_AT_ONCE, "compile")
        self._begun: dict[Any, concurrent.futures.Future[Any]] = {}
        self._started_at: float | None = None
        self.seconds = 0.0  # From the first trace until the last step was ready.

    def begin_early(self, phases: Sequence[Phase]) -> None:
        """Before there is a state or a batch. Only the data says how many labels an image may have."""
        for phase in with_own_steps(phases):
            if not (self._in_turn or phase.objective.task.multi_label):
                self._begin(phase, phase.step.learner.abstract_state, phase.step.abstract_batch)

    def finish(
        self, phases: Sequence[Phase], state: TrainState, batch: Any, tick: Callable[[], None]
    ) -> list[Any]:
        """Every phase's compiled step, so that a run that cannot finish does not begin.

        `batch` is the first phase's. `tick` is called between waits, equally often on all hosts.
        """
        distinct, pending, compiled = with_own_steps(phases), [], {}
        try:
            for phase in distinct:
                own = batch if phase is phases[0] else phase.step.abstract_batch | {"label": batch["label"]}
                pending.append(self._begin(phase, state, own))
                tick()
            for phase, future in zip(distinct, pending, strict=True):
                compiled[phase.step] = step = future.result()
                capacity.check_step(step, "The train step" + f" with {phase.changes}" * bool(phase.changes))
                if len(distinct) > 1:
                    phase.step.jitted.clear_cache()  # Or JAX would keep the program after its phase.
                    _check_fit(phase, step)
                tick()
        finally:
            self.close()
        return [compiled[phase.step] for phase in phases]

    def close(self) -> None:
        """Drops the steps that still wait for a thread. Python would compile them all before it exits."""
        self._begun.clear()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _begin(self, phase: Phase, state: TrainState, batch: Any) -> concurrent.futures.Future[Any]:
        self._started_at = self._started_at or time.perf_counter()
        arrays, structure = jax.tree.flatten(batch)
        key = phase.step, structure, *((x.shape, x.dtype) for x in arrays)
        if key not in self._begun:
            self._begun[key] = self._pool.submit(self._compile, trace(phase, state, batch).lower())
        if self._in_turn:
            self._begun[key].result()
        return self._begun[key]

    def _compile(self, lowered: Any) -> Any:
        compiled = lowered.compile()
        self.seconds = time.perf_counter() - (self._started_at or 0)
        return compiled


def _check_fit(phase: Phase, step: Any) -> None:
    """The TPU's compiler refuses a step that is too large, but a GPU would fail only when it runs."""
    limit, sizes = _memory_limit(phase.step), step.memory_analysis()
    if not limit or not sizes:
        return
    if capacity.bytes_of(sizes) > limit:
        raise jax.errors.JaxRuntimeError(
            f"RESOURCE_EXHAUSTED: From step {phase.start + 1:,} on, with {phase.title}, the step would run"
            f" out of memory allocating {sizes.temp_size_in_bytes / 2**30:.2f}GiB."
        )


def _memory_limit(step: Step) -> int | None:
    return (step.learner.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
