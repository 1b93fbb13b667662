"""Ties a workdir to its Weights & Biases run.

The run's id is kept in the checkpoints. So it reaches any machine that can resume, and a run that starts
from its first step again is a new run there too.
"""

import contextlib
import importlib.util
import os
import uuid
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from vit_jax import storage
from vit_jax.errors import UserError
from vit_jax.runtime import journal
from vit_jax.runtime.reporting.callbacks import write_row
from vit_jax.runtime.saving import checkpoint_metadata
from vit_jax.runtime.saving.checkpoint_folders import FOLDER, Damaged

if TYPE_CHECKING:  # CLU's writers import TensorFlow.
    from clu.metric_writers import MetricWriter

_ID_KEY = "wandb_id"


def check_installed() -> None:
    found = importlib.util.find_spec("wandb")
    # The client's own wandb/ folder of logs looks like a package with no origin.
    if not (found and found.origin):
        raise UserError("wandb_project needs the wandb extra: pip install wandb")


@contextlib.contextmanager
def track(
    workdir: storage.Path, step: int, project: str | None, entity: str | None, config: Mapping[str, Any]
) -> Iterator[tuple[list["MetricWriter"], dict[str, str]]]:
    """Gives the writers for a run that starts at `step`, and what its checkpoints must note."""
    known = _stored_id(workdir, step)
    if not project:
        yield [], {_ID_KEY: known} if known else {}  # A later attempt may turn it on again.
        return
    from vit_jax.runtime.reporting.wandb_writer import WandbWriter

    run_id = known or uuid.uuid4().hex[:12]
    writer = WandbWriter(project=project, entity=entity, id=run_id, **_placement(workdir))
    try:
        writer.write_hparams(config)
        if step and not known:
            for row in journal.read_rows(workdir / "metrics.jsonl"):
                if row["step"] < step:
                    write_row(writer, row)
        # Without an id, the next attempt sends the rows that this one could not.
        yield [writer], {_ID_KEY: run_id} if known or writer.is_open else {}
    except BaseException:
        writer.close(exit_code=1)
        raise
    writer.close()


def _stored_id(workdir: storage.Path, step: int) -> str | None:
    try:
        found = step and checkpoint_metadata.read_about(workdir / FOLDER / str(step)).get(_ID_KEY)
    except Damaged:  # A state that was given to the loop, and not restored.
        return None
    return found if isinstance(found, str) else None


def _placement(workdir: storage.Path) -> dict[str, str]:
    """The run's name, group and folder, each unless the client's own variable sets it."""
    is_remote = storage.is_remote(workdir)
    path = workdir if is_remote else storage.Path(os.path.abspath(workdir))
    offered = {
        ("name", "WANDB_NAME"): path.name,
        ("group", "WANDB_RUN_GROUP"): path.parent.parent.name if path.parent.name == "trials" else "",
        ("dir", "WANDB_DIR"): "" if is_remote else str(path),
    }
    return {key: value for (key, variable), value in offered.items() if value and not os.getenv(variable)}
