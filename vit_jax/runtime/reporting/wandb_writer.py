"""Weights & Biases as a CLU writer."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from clu import metric_writers

log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 60  # By default the client waits for ever, at a login prompt or for its last upload.


class WandbWriter(metric_writers.MetricWriter):
    """Takes the arguments of `wandb.init`, and continues the run `id` if it exists.

    It writes scalars and hyperparameters. A failure is a warning, after which it writes nothing more.
    """

    def __init__(self, **arguments: Any) -> None:
        self._run: Any = None
        with self._guarded():
            import wandb

            if "WANDB_LOGIN_TIMEOUT" not in os.environ:
                wandb.setup().settings.login_timeout = _PATIENCE_SECONDS  # The prompt ignores a run's own.
            settings = {} if "WANDB_FINISH_TIMEOUT" in os.environ else {"finish_timeout": _PATIENCE_SECONDS}
            # "create_new" leaves alone any run that the calling program has opened.
            defaults: dict[str, Any] = {"resume": "allow", "reinit": "create_new", "settings": settings}
            self._run = wandb.init(**(defaults | arguments))
            # W&B drops rows whose own step goes back, as ours does after a crash. So ours is a column.
            self._run.define_metric("step", hidden=True)
            self._run.define_metric("*", step_metric="step")

    @property
    def is_open(self) -> bool:
        return self._run is not None and not self._run.disabled

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        if self._run is not None:
            with self._guarded():
                self._run.log({**scalars, "step": step})

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        if self._run is not None:
            with self._guarded():
                self._run.config.update(dict(hparams), allow_val_change=True)

    def _skip(self, *_: Any, **__: Any) -> None:
        """Training makes no media."""

    write_summaries = write_images = write_videos = write_audios = write_texts = write_histograms = _skip

    def flush(self) -> None:
        """The client uploads from a process of its own, and a save must not wait for that."""

    def close(self, exit_code: int = 0) -> None:
        run, self._run = self._run, None
        if run is not None:
            with self._guarded():
                run.finish(exit_code)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = str(error).strip()[:300] or type(error).__name__
            log.warning(f"Nothing more goes to Weights & Biases; metrics.jsonl has every row. {reason}")
            self.close(exit_code=1)
