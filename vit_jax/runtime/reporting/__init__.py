"""Where a run's metrics go: the terminal, metrics.jsonl, TensorBoard and other writers. On the lead host."""

import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from vit_jax import measures, meter
from vit_jax.runtime.journal import Journal
from vit_jax.runtime.reporting.events import Events
from vit_jax.runtime.reporting.tracking import Writer
from vit_jax.runtime.workdir import Workdir

log = logging.getLogger(__name__)
_PLAIN_LINE_SECONDS = 10
_HEADLINES = re.compile(r"(accuracy|knn|fewshot).*|balanced_accuracy|map|mae|miou")


class Reporter:
    def __init__(
        self,
        workdir: Workdir,
        start_step: int,
        total_steps: int,
        batch_size: int,
        writers: Sequence[Writer] = (),
        work_until: Callable[[int], float] = float,
    ) -> None:
        """`work_until(step)` is the work of the first steps in any unit, if the steps are not all alike."""
        self._writers, self._work_until, self._start_step = writers, work_until, start_step
        self._workdir, self._total_steps, self._batch_size = workdir, total_steps, batch_size
        self._metrics = Journal(workdir.metrics, start_step)
        self._gradients: Journal | None = None
        self._events = Events(workdir.path)
        self._bar: Any = None
        self._printed_at = float("-inf")
        self._latest: list[str] = []  # What the last row said of the loss.

    def advance(self, step: int) -> None:
        if self._bar is None and meter.is_watched():
            layout = "{percentage:3.0f}%|{bar:16}| {n}/{total} {desc}"
            self._bar = tqdm(
                total=self._total_steps,
                initial=step,
                bar_format=layout,
                leave=False,
                mininterval=0.5,
                miniters=1,
            )
        if self._bar is not None:
            self._bar.update(step - self._bar.n)

    def forecast(self, step: int, seconds: float) -> None:
        """After the first step that this process has run, which took `seconds`."""
        line = f"step {step}/{self._total_steps} took {seconds:.3g} s."
        # Most of a quick first step is start-up, and the true pace is known a moment later.
        if seconds >= 1 and (left := self._total_steps - step):
            line += f" At that pace the {left:,} left take {self._time_left(step, seconds)}."
        log.info(line)

    def _time_left(self, step: int, step_seconds: float, timed: int = 1) -> str:
        """The last `timed` steps took `step_seconds` each. Later ones take as long for the same work."""
        done, timed = self._work_until(step), max(1, min(timed, step - self._start_step))
        work_per_step = (done - self._work_until(step - timed)) / timed
        steps_left = (self._work_until(self._total_steps) - done) / work_per_step
        return tqdm.format_interval(steps_left * step_seconds)

    def show_pace(self, step: int, step_seconds: float) -> None:
        """For steps so slow that the next row is a long way off."""
        self._status(step, self._batch_size / step_seconds)

    def write(self, row: Mapping[str, Any], steps: Sequence[Mapping[str, float]]) -> None:
        """`row` sums up `steps`, the steps since the last row."""
        if steps and "gradient_max/first_layer" in steps[0]:
            first_step = row["step"] - len(steps) + 1
            self._gradients = self._gradients or Journal(self._workdir.gradients, first_step)
            peaks = [{k: x for k, x in metrics.items() if k.startswith("gradient_max/")} for metrics in steps]
            self._gradients.add(*({"step": step} | each for step, each in enumerate(peaks, first_step)))
        self._metrics.add(row)
        for write in (self._events.write, *self._writers):
            write(row)
        self._show(row, len(steps))

    def _show(self, row: Mapping[str, Any], steps: int) -> None:
        self._latest = [f"loss {row['train/loss']:.4f}"]
        if "train/teacher_momentum" in row:
            self._latest.append(f"teacher momentum {row['train/teacher_momentum']:.5g}")
        scores = [
            f"{key} " + (measures.of(key).shown(value) if key.endswith("/mae") else f"{value:.2%}")
            for key, value in row.items()
            if not key.startswith("train/") and _HEADLINES.fullmatch(key.partition("/")[2])
        ]
        if "validation/probe_rate" in row:
            scores.append(f"by the probe at the rate {row['validation/probe_rate']:g}")
        self._status(row["step"], row.get("speed/images_per_second"), scores, steps)

    def _status(self, step: int, speed: float | None, scores: Sequence[str] = (), timed: int = 1) -> None:
        parts = list(self._latest)
        if speed:
            left = self._time_left(step, self._batch_size / speed, timed)
            parts += [f"{speed:,.{0 if speed > 20 else 1}f} images/s", f"{left} left"]
        if self._bar is not None:
            self._bar.set_description_str(", ".join(parts))
        if scores or (self._bar is None and time.monotonic() - self._printed_at > _PLAIN_LINE_SECONDS):
            log.info(f"step {step}/{self._total_steps}: {', '.join([*parts, *scores])}")
            self._printed_at = time.monotonic()

    def flush(self) -> None:
        for sink in (self._metrics, self._gradients, self._events):
            if sink:
                sink.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        try:
            self.flush()
        finally:
            self._events.close()
