"""The one training loop.

A checkpoint holds a step whose evaluation and log row are still to come, and a resumed run begins with
those. So a stop at any moment, in the middle of an evaluation too, needs no special case.
"""

import contextlib
import copy
import dataclasses
import functools
import logging
import numbers
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import jax

from vit_jax.errors import Diverged, Interrupted, unknown
from vit_jax.runtime import checkpoints, hardware, hosts
from vit_jax.runtime.guards import StopSignals, Watchdog
from vit_jax.runtime.pacing import Pacer
from vit_jax.runtime.profiling import profiling
from vit_jax.runtime.record import Description, Progress, RunRecord
from vit_jax.runtime.reporting import Reporter, tracking
from vit_jax.runtime.reporting.callbacks import Callback, Callbacks
from vit_jax.runtime.workdir import Damaged, Workdir
from vit_jax.training.loop_spec import Hook, LoopSpec
from vit_jax.training.phases import Compiler, Phase, flops_until
from vit_jax.training.stability import StabilityWatch
from vit_jax.training.state import TrainState
from vit_jax.weights.seen import Seen

log = logging.getLogger(__name__)
_GO_ON, _SAVE, _STOP = range(3)
_LONG_SILENCE_SECONDS = 10


def check_listeners(spec: LoopSpec, callbacks: Iterable[Callback]) -> Callbacks:
    """Refuses whatever could not receive the rows. Every host calls this, before any slow work."""
    if spec.wandb_project:
        hosts.on_lead(tracking.check_installed)
    return Callbacks(callbacks)


@dataclasses.dataclass
class Loop:
    phases: Sequence[Phase]
    spec: LoopSpec
    workdir: Workdir
    hooks: Sequence[Hook]
    weights: Description
    seen: Seen
    record: RunRecord
    compiler: Compiler
    callbacks: Callbacks
    warmup_steps: int
    start_competes: bool  # Whether the first weights can be the best, as a fitted head can.
    finishing: Callable[[TrainState], TrainState] | None = None  # Changes the last state before it is saved.

    def run(self, state: TrainState, batches: Iterator[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Trains to the end. Returns the last row, and the evaluators' details of the weights to hand over.

        `batches` has one batch for each step that is left, made for that step's phase.
        """
        self.learner, progress = self.phases[0].step.learner, self.record.progress
        self._state, self._progress, self._step = state, progress, int(state.step)
        self._total = self.phases[-1].stop
        self._flops_until = functools.partial(flops_until, self.phases)
        if progress.flops is None:
            progress.flops = self._flops_until(self._step)
        self._saved_step, self._saved_at = self._step, time.monotonic()
        self._started_at = time.monotonic() - progress.seconds
        self._unfetched: list[Any] = []
        self._vote, self._pacer = hosts.Vote(self.learner.mesh), Pacer()
        self._log_every = self.spec.log_interval(self._total)
        with contextlib.ExitStack() as stack:
            self._signals = stack.enter_context(StopSignals())
            self._watchdog = stack.enter_context(Watchdog(self.spec.hang_minutes))
            self._reporter: Reporter | None = None
            if hosts.is_lead():
                self._start_reporting(stack)
            self._saver = checkpoints.Saver(self.workdir, self.spec.keep_checkpoints, self.weights, self.seen)
            stack.callback(self._saver.close)
            profile_at = self.spec.profile_at if hosts.is_lead() else None
            self._profile = stack.enter_context(profiling(self.workdir.path, profile_at))
            try:
                return self._train(batches)
            except Diverged as error:
                kept = (
                    f"The checkpoint of step {self._saved_step} is sound"
                    if self._saved_step
                    else "Nothing was saved"
                )
                raise Diverged(
                    f"{error} {kept}. Try a lower optimizer.learning_rate, a longer warm-up"
                    " or optimizer.clip_norm."
                ) from None

    def _start_reporting(self, stack: contextlib.ExitStack) -> None:
        tracker = tracking.track(
            self.workdir, self._step, self.spec.wandb_project, self.spec.wandb_entity, self.record
        )
        writers, wandb_id = stack.enter_context(tracker)
        self.record = dataclasses.replace(self.record, wandb_id=wandb_id)
        work = self._flops_until if all(phase.flops_per_image for phase in self.phases) else float
        self._reporter = Reporter(
            self.workdir, self._step, self._total, self.learner.batch_size, writers, work
        )
        stack.callback(self._reporter.close)

    def _train(self, batches: Iterator[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        settled, changes = max(self.warmup_steps, self._total // 10), [p.start for p in self.phases[1:]]
        queued = len(self._state.queue["labels"]) if self._state.queue else 0
        self._stability = StabilityWatch(
            settled, self._progress.warnings, changes, queued, self.learner.objective.if_collapsing
        )
        self._restart_clock()
        if self.start_competes and self.spec.selects and not (self._step or self._progress.best):
            self._keep_start_as_best()
        result = self._finish_step() if self._step else None
        if result is None:
            self._watchdog.allow_longer()  # A resumed TFRecord source first reads through its epoch so far.
            batch = next(batches)
            ahead = self._compile(batch)
            (phase, step_function), self._has_forecast = ahead.pop(0), False
            if self._step and self._step == phase.start:
                self._announce(phase)
        while result is None:
            if self._step == phase.stop:
                phase, step_function = ahead.pop(0)  # This lets go of the program before.
                self._begin(phase)
            if self.finishing and self._step == self._total - 1:
                self._save()  # Finishing cannot be cut short, and a stop in it should cost one step.
            with jax.profiler.StepTraceAnnotation("train", step_num=self._step):
                self._state, metrics = step_function(self._state, batch)
            self._step += 1
            self._progress.flops = (self._progress.flops or 0) + phase.flops_per_step
            self._unfetched.append(metrics)
            if self._step < self._total:  # Before any wait, so that it is copied while the step runs.
                if self._step == phase.stop:
                    self._watchdog.allow_longer()  # The next phase's input starts as a resumed one does.
                asked_at = time.perf_counter()
                batch = next(batches)
                self._input_wait += time.perf_counter() - asked_at
            self._keep_pace(metrics["loss"])
            self._profile(self._step)
            if self.finishing and self._step == self._total:
                self._finish_state(self.finishing)
            result = self._finish_step()
        self._saver.check(wait=True)
        row, details = result
        if self.spec.selects and (best := self._progress.best) and best["step"] != self._step:
            details = self._details_at(int(best["step"]))
        self._stop_if_asked()  # Too late for a vote, but a sweep must not go on.
        return row, details

    def _finish_state(self, finishing: Callable[[TrainState], TrainState]) -> None:
        self._fetch()
        idle_since = time.perf_counter()
        with self._watchdog.paused():
            self._state = finishing(self._state)
        self._clock += time.perf_counter() - idle_since

    def _details_at(self, step: int) -> dict[str, Any]:
        for array in jax.tree.leaves(self._state.stored):  # A device may not have room for two.
            array.delete()
        try:
            best, _ = checkpoints.restore_one(self.workdir.checkpoint(step), self.learner.abstract_state)
        except Damaged as error:
            raise hosts.SharedUserError(
                f"{error} It was the run's selection. To finish with the last step instead, add"
                " --config.keep_best=False --config.early_stopping=None --config.allow_changes=True."
            ) from None
        self._state = best._replace(frozen=self._state.frozen, rates=self._state.rates)
        return self._evaluate([hook for hook in self.hooks if hook.better], {})

    def _keep_start_as_best(self) -> None:
        row: dict[str, Any] = {"step": 0}
        self._evaluate(self.hooks, row)
        self._select(row)
        self._saved_step = -1  # Step 0 counts as saved, since other runs can make it again.
        self._save()

    def _select(self, row: dict[str, Any]) -> bool:
        if self.spec.select_by not in row:
            raise unknown("metric in select_by:", self.spec.select_by, row)
        return self._progress.select(row, self.spec.select_by, self.record.better)

    def _compile(self, batch: Any) -> list[tuple[Phase, Any]]:
        """The phases that are left, each with its step."""

        # One host may have had a step cached, and on CPUs a first collective waits only 30 s for the rest.
        def tick() -> None:
            self._watchdog.beat()
            self._stop_if_asked()

        tick()
        left = [phase for phase in self.phases if phase.stop > self._step]
        log.info(
            "Compiling the step..." if len(left) == 1 else f"Compiling the steps of {len(left)} phases..."
        )
        compiled = self.compiler.finish(left, self._state, batch, tick)
        log.info(f"Compiled in {self.compiler.seconds:.0f} s. Timing the first step...")
        self._poll()  # The hosts' first vote compiles too.
        self._restart_clock()
        return list(zip(left, compiled, strict=True))

    def _begin(self, phase: Phase) -> None:
        self._fetch()
        self._pacer = Pacer()  # The last phase's pace would let too many of these steps queue up.
        self._announce(phase)

    def _announce(self, phase: Phase) -> None:
        number = [each.start for each in self.phases].index(phase.start) + 1
        which = f"phase {number} of {len(self.phases)}"
        log.info(f"step {self._step}/{self._total}: {which} begins, with {phase.title}.")

    def _keep_pace(self, result: jax.Array) -> None:
        is_first = self._pacer.step_seconds is None
        self._pacer.add(result)
        if not self._reporter:
            return
        seconds = self._pacer.step_seconds or 0.0
        if not self._has_forecast:
            self._reporter.forecast(self._step, seconds)
            self._has_forecast = True
        self._reporter.advance(self._step)
        if (
            not is_first
            and seconds * self._log_every > _LONG_SILENCE_SECONDS
            and self._step % self._log_every
        ):
            self._reporter.show_pace(self._step, seconds)

    def _finish_step(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """Saves, evaluates and logs as due. Returns the result if the run is over."""
        step, spec, last = self._step, self.spec, self._step >= self._total

        def due(every: int | None) -> bool:
            return last or bool(every and step % every == 0)

        self._poll()
        if due(spec.checkpoint_every):
            self._save()
        hooks = [hook for hook in self.hooks if due(hook.every)]
        if not hooks and not due(self._log_every):
            return None

        self._fetch()
        row: dict[str, Any] = {"step": step, **self._progress.summarise(), **self._speed()}
        details = self._evaluate(hooks, row)
        before, stopping = copy.deepcopy(self._progress), False
        if spec.selects and due(spec.eval_every):
            improved = self._select(row)
            stopping = bool(
                spec.early_stopping and self._progress.evaluations_since_best >= spec.early_stopping
            )
            if improved or stopping:
                self._save(before)
            if stopping and not last:
                log.info(
                    f"Stopping early: {spec.select_by} has not improved in {spec.early_stopping} evaluations."
                )
        if self._reporter:
            self._reporter.write(row, self._progress.window)
            self._stability.observe(row, self._progress.window)
        if (failure := self.callbacks.give(row)) is not None:
            self._fail(failure, before)
        self._progress.window = []
        self._restart_clock()
        if not (last or stopping):
            return None
        self._progress.seconds = time.monotonic() - self._started_at
        return row, details

    def _evaluate(self, hooks: Sequence[Hook], row: dict[str, Any]) -> dict[str, Any]:
        details = {}
        for hook in hooks:
            for name, value in hook.evaluator(self._state, self._poll).items():
                if isinstance(value, numbers.Real):
                    row[name] = int(value) if isinstance(value, numbers.Integral) else float(value)
                else:
                    details[name] = value
        return details

    def _poll(self) -> None:
        """Stops or saves, if the hosts have agreed to."""
        self._watchdog.beat()
        self._saver.check()
        minutes = self.spec.checkpoint_minutes
        overdue = (
            minutes and time.monotonic() - self._saved_at > 60 * minutes and self._saved_step != self._step
        )
        verdict = self._vote.cast(
            _STOP if self._signals.received else _SAVE if overdue else _GO_ON, self._pacer.is_slow
        )
        if verdict == _STOP:
            self._stop()
        if verdict == _SAVE:
            self._save()
            self._vote.forget()

    def _stop_if_asked(self) -> None:
        """Unlike a vote, this waits for every host."""
        if any(hosts.gather(self._signals.received)):
            self._stop()

    def _stop(self) -> NoReturn:
        self._save()
        self._saver.check(wait=True)
        where = f"and saved at step {self._step}" if self._step else "before the first step"
        raise Interrupted(f"Stopped {where}. Rerun the same command to go on.")

    def _fail(self, failure: BaseException, progress: Progress) -> NoReturn:
        """`progress` is from before this step's row, so the resumed run gives that row again."""
        try:
            raise failure
        finally:  # If the save fails too, its traceback shows both errors.
            self._save(progress)
            self._saver.check(wait=True)
            log.info(f"A callback failed. The run is saved at step {self._step}; rerun it to go on.")

    def _fetch(self) -> None:
        """Waits until the devices are idle. Only logging and saving do this."""
        for metrics in self._unfetched:
            self._progress.window.append(
                {name: float(value) for name, value in jax.device_get(metrics).items()}
            )
            self._watchdog.beat()
        self._unfetched.clear()
        self._progress.check_finite(self._step)

    def _save(self, progress: Progress | None = None) -> None:
        if self._saved_step == self._step:
            return
        self._fetch()
        idle_since = time.perf_counter()
        if self._reporter:
            self._reporter.flush()
        progress = dataclasses.replace(
            progress or self._progress, seconds=time.monotonic() - self._started_at
        )
        record, best = dataclasses.replace(self.record, progress=progress), self._progress.best
        with self._signals.held():
            self._saver.save(self._step, self._state.stored, record, int(best["step"]) if best else None)
        self._saved_step, self._saved_at = self._step, time.monotonic()
        self._clock += time.perf_counter() - idle_since
        self._pacer.restart()

    def _restart_clock(self) -> None:
        self._clock_step, self._clock, self._input_wait = self._step, time.perf_counter(), 0.0
        self._pacer.restart()

    def _speed(self) -> dict[str, float]:
        """Since the last row, without the time spent on saves, evaluation and compilation."""
        steps, seconds = self._step - self._clock_step, time.perf_counter() - self._clock
        if not steps:
            return {}
        images = steps * self.learner.batch_size / seconds
        speed = {"speed/images_per_second": images, "speed/input_wait": self._input_wait / seconds}
        if peak := hardware.peak_flops(self.learner.mesh.devices.flat[0]):
            flops = self._flops_until(self._step) - self._flops_until(self._clock_step)
            speed["speed/utilisation"] = flops / seconds / (peak * self.learner.mesh.size)
        return speed
