"""Where a run's metrics go: the terminal, metrics.jsonl and TensorBoard. Only the lead host has one."""

import logging
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from vit_jax import storage, uploads
from vit_jax.training.journal import Journal

log = logging.getLogger(__name__)
_PLAIN_LINE_SECONDS = 10
_HEADLINES = ("accuracy", "knn", "fewshot")


class Reporter:
    def __init__(self, workdir: storage.Path, start_step: int, total_steps: int, batch_size: int) -> None:
        self._workdir, self._total_steps, self._batch_size = workdir, total_steps, batch_size
        self._metrics = Journal(workdir / "metrics.jsonl", start_step)
        self._gradients: Journal | None = None
        # TensorFlow's builds differ in whether they can write to a bucket, so events are copied there.
        self._staging = tempfile.TemporaryDirectory() if storage.is_remote(workdir) else None
        self._events = _event_writer(self._staging.name if self._staging else str(workdir))
        self._event_copies: dict[str, uploads.GrowingCopy] = {}
        self._bar: Any = None
        self._printed_at = float("-inf")

    def advance(self, step: int) -> None:
        if self._bar is None and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            layout = "{percentage:3.0f}%|{bar:16}| {n}/{total} {desc}"
            self._bar = tqdm(total=self._total_steps, bar_format=layout, leave=False, mininterval=0.5)
        if self._bar is not None:
            self._bar.update(step - self._bar.n)

    def write(self, row: Mapping[str, Any], steps: Sequence[Mapping[str, float]]) -> None:
        """`row` sums up `steps`, the steps since the last row."""
        if steps and "gradient_max/first_layer" in steps[0]:
            first_step = row["step"] - len(steps) + 1
            self._gradients = self._gradients or Journal(self._workdir / "gradients.jsonl", first_step)
            self._gradients.add(
                *(
                    {
                        "step": step,
                        **{key: value for key, value in metrics.items() if key.startswith("gradient_max/")},
                    }
                    for step, metrics in enumerate(steps, first_step)
                )
            )
        self._metrics.add(row)
        if self._events:
            self._events.write_scalars(
                row["step"], {key: value for key, value in row.items() if key != "step"}
            )
        self._show(row)

    def _show(self, row: Mapping[str, Any]) -> None:
        step, parts = row["step"], [f"loss {row['train/loss']:.4f}"]
        if speed := row.get("speed/images_per_second"):
            left = tqdm.format_interval((self._total_steps - step) * self._batch_size / speed)
            parts += [f"{speed:,.{0 if speed > 20 else 1}f} images/s", f"{left} left"]
        if self._bar is not None:
            self._bar.set_description_str(", ".join(parts))
        scores = [
            f"{key} {value:.2%}"
            for key, value in row.items()
            if not key.startswith("train/") and key.partition("/")[2].startswith(_HEADLINES)
        ]
        if scores or (self._bar is None and time.monotonic() - self._printed_at > _PLAIN_LINE_SECONDS):
            log.info(f"step {step}/{self._total_steps}: {', '.join(parts + scores)}")
            self._printed_at = time.monotonic()

    def flush(self) -> None:
        for sink in (self._metrics, self._gradients, self._events):
            if sink:
                sink.flush()
        if self._staging:
            for file in storage.Path(self._staging.name).iterdir():
                if file.name not in self._event_copies:
                    self._event_copies[file.name] = uploads.GrowingCopy(file, self._workdir / file.name)
                self._event_copies[file.name].update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self.flush()
        if self._events:
            self._events.close()
        if self._staging:
            self._staging.cleanup()


def _event_writer(folder: str) -> Any:
    try:
        from clu import metric_writers
    except ImportError as error:
        log.warning(f"No TensorBoard events will be written: {error}.")
        return None
    return metric_writers.SummaryWriter(folder)
