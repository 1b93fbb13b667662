"""Ties a workdir to its Weights & Biases run.

The run's id is kept in the checkpoints. So it reaches any machine that can resume, and a run that starts
from its first step again is a new run there too.
"""

import contextlib
import importlib.util
import logging
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vit_jax import storage
from vit_jax.errors import UserError
from vit_jax.runtime.record import RunRecord
from vit_jax.runtime.workdir import Workdir

log = logging.getLogger(__name__)
Writer = Callable[[Mapping[str, Any]], None]  # Takes a row, and never raises.
_PATIENCE_SECONDS = 60  # By default the client waits for ever, at a login prompt or for its last upload.


def check_installed() -> None:
    found = importlib.util.find_spec("wandb")
    # The client's own wandb/ folder of logs looks like a package with no origin.
    if not (found and found.origin):
        raise UserError("wandb_project needs the wandb extra: pip install wandb")


@contextlib.contextmanager
def track(
    workdir: Workdir, step: int, project: str | None, entity: str | None, record: RunRecord
) -> Iterator[tuple[list[Writer], str | None]]:
    """Gives the writers for a run that starts at `step`, and the id that its checkpoints must note."""
    known = record.wandb_id if step else None
    if not project:
        yield [], known  # A later attempt may turn it on again.
        return
    run_id = known or uuid.uuid4().hex[:12]
    tracker = _Tracker(record.config, project=project, entity=entity, id=run_id, **_placement(workdir.path))
    try:
        if step and not known:
            for row in workdir.rows():
                if row["step"] < step:
                    tracker.write(row)
        # Without an id, the next attempt sends the rows that this one could not.
        yield [tracker.write], run_id if known or tracker.is_open else None
    except BaseException:
        tracker.close(exit_code=1)
        raise
    tracker.close()


class _Tracker:
    """Takes the arguments of `wandb.init`. A failure is a warning, after which it writes nothing more."""

    def __init__(self, config: Mapping[str, Any], **arguments: Any) -> None:
        self._run: Any = None
        with self._guarded():
            import wandb

            if "WANDB_LOGIN_TIMEOUT" not in os.environ:
                wandb.setup().settings.login_timeout = _PATIENCE_SECONDS  # The prompt ignores a run's own.
            settings = {} if "WANDB_FINISH_TIMEOUT" in os.environ else {"finish_timeout": _PATIENCE_SECONDS}
            # "create_new" leaves alone any run that the calling program has opened.
            self._run = wandb.init(resume="allow", reinit="create_new", settings=settings, **arguments)
            # W&B drops rows whose own step goes back, as ours does after a crash. So ours is a column.
            self._run.define_metric("step", hidden=True)
            self._run.define_metric("*", step_metric="step")
            self._run.config.update(dict(config), allow_val_change=True)

    @property
    def is_open(self) -> bool:
        return self._run is not None and not self._run.disabled

    def write(self, row: Mapping[str, Any]) -> None:
        """The client uploads from a process of its own, and a save does not wait for that."""
        if self._run is not None:
            with self._guarded():
                self._run.log(dict(row))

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


def _placement(workdir: storage.Path) -> dict[str, str]:
    """The run's name, group and folder, each unless the client's own variable sets it."""
    offered = {
        ("name", "WANDB_NAME"): workdir.name,
        ("group", "WANDB_RUN_GROUP"): workdir.parent.parent.name if workdir.parent.name == "trials" else "",
        ("dir", "WANDB_DIR"): "" if storage.is_remote(workdir) else str(workdir),
    }
    return {key: value for (key, variable), value in offered.items() if value and not os.getenv(variable)}
