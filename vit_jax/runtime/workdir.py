"""A run's folder. Only this module knows the names of its files. The run may be adding and deleting them."""

import contextlib
import json
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from vit_jax import faults, migrations, outputs, storage
from vit_jax.errors import UserError
from vit_jax.runtime import journal
from vit_jax.runtime.record import FORMAT_VERSION, Checkpoint

_FLAG, _TUNING = "--workdir", "tuning"
_METADATA, _COMMIT, _UNFINISHED = "_CHECKPOINT_METADATA", "commit_success.txt", ".orbax-checkpoint-tmp"
_DELETION_SECONDS = 2.0
is_config = outputs.json_with(
    *("about", "seed", "batch_size", "allow_changes", "model", "data", "preprocess", "augment", "objective"),
    *("optimizer", "schedule", "mesh", "execution", "monitor", "evaluators"),
)


class Damaged(UserError):
    """A checkpoint that cannot be read."""


class Workdir:
    def __init__(self, location: storage.PathLike) -> None:
        self.path = path = storage.as_path(location)
        self.config, self.summary = path / "config.json", path / "summary.json"
        self.metrics, self.gradients = path / "metrics.jsonl", path / "gradients.jsonl"
        self.evaluation, self.checkpoints = path / "evaluation.json", path / "checkpoints"

    def __str__(self) -> str:
        return str(self.path)

    @classmethod
    def around(cls, checkpoint: storage.Path) -> "Workdir | None":
        """The workdir in which this is a checkpoint's place, whether or not one is there."""
        workdir = cls(checkpoint.parent.parent)
        is_named = re.fullmatch(rf"\d+({re.escape(_UNFINISHED)}.*)?", checkpoint.name)
        return workdir if is_named and checkpoint.parent == workdir.checkpoints else None

    @property
    def has_begun(self) -> bool:
        return self.path.is_dir() and (self.checkpoints.exists() or self.metrics.exists())

    def checkpoint(self, step: int) -> storage.Path:
        return self.checkpoints / str(step)

    def tuning(self, name: str) -> "Workdir":
        """The run in which `fit --tune` trains the backbone."""
        return Workdir(self.path / _TUNING / name)

    def tunings(self) -> list["Workdir"]:
        found = map(Workdir, (self.path / _TUNING).iterdir()) if (self.path / _TUNING).is_dir() else ()
        return [each for each in found if outputs.recognised(each.config, is_config)]

    def steps(self) -> list[int]:
        """Of the complete checkpoints, oldest first."""
        folder = self.checkpoints
        found = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.exists() else []
        # On a disk a checkpoint is renamed when it is complete. In a bucket it gets a marker.
        if storage.is_remote(folder):
            found = [path for path in found if (path / _COMMIT).exists()]
        return sorted(int(path.name) for path in found)

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint whose record can be read."""
        for step in reversed(self.steps()):
            with contextlib.suppress(Damaged):
                return read_checkpoint(self.checkpoint(step))
        return None

    def rows(self) -> list[dict[str, Any]]:
        return journal.read_rows(self.metrics)

    def read_summary(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        if not self.summary.exists():
            return None
        summary = storage.read_object(self.summary)
        for row in (summary, storage.check_object(summary.get("best") or {}, self.summary)):
            scores = {name: int | float for name in row if "/" in name}
            storage.check_object(row, self.summary, **scores)
        return migrations.summary(summary)

    def read_evaluation(self) -> dict[str, Any]:
        if not self.evaluation.exists():
            return {}
        summary = storage.read_object(self.summary) if self.summary.exists() else {}
        return migrations.evaluation(storage.read_object(self.evaluation), summary)

    def begin(self, config: Mapping[str, Any]) -> None:
        outputs.remove([self.summary, self.evaluation])  # From before the run was extended.
        storage.write_json(self.config, config)

    def finish(self, summary: dict[str, Any], details: Mapping[str, Any]) -> dict[str, Any]:
        if details:
            storage.write_json(self.evaluation, details)
        else:
            self.evaluation.unlink(missing_ok=True)
        storage.write_json(self.summary, summary)  # Last, since it marks the run as finished.
        return summary

    def set_aside(self, step: int) -> storage.Path:
        target = self.path / "damaged" / f"{step}-{time.time_ns()}"
        storage.move_folder(self.checkpoint(step), target)
        for result in (self.summary, self.evaluation):  # A finished run is about to make them again.
            if result.exists() and target.is_dir():
                result.copy(target / result.name, overwrite=True)
        return target

    def check(self, inputs: Iterable[storage.PathLike] = (), overwrite: bool = False) -> list[storage.Path]:
        """Raises `UserError` unless a run can start or resume here without the loss of anything.

        A run of ours that ended before its first checkpoint may be started again. Returns what only
        `overwrite` lets the run replace, for `outputs.remove` later. Our checkpoints are never among it.
        """
        outputs.check_writable(self.path, _FLAG)
        if not self.path.exists():
            return []
        entries = sorted(self.checkpoints.iterdir()) if self.checkpoints.is_dir() else []
        saved = [path for path in entries if path.name.isdigit()]
        resumable = any(outputs.recognised(step, _is_our_checkpoint) for step in saved)
        begun = resumable or outputs.recognised(self.config, is_config)

        def ours(is_whole: outputs.Recogniser) -> outputs.Recogniser:
            """Other trainers' logs can look like ours, so they count only beside our config or checkpoint."""
            return lambda path: (
                begun and (outputs.recognised(path, is_whole) or (resumable and _is_torn(path)))
            )

        files = {
            self.config.name: ours(is_config),
            self.metrics.name: ours(_is_journal),
            self.gradients.name: ours(_is_journal),
            self.evaluation.name: ours(_is_evaluation),
            self.summary.name: ours(outputs.json_with("step", "train/loss")),
        }
        results = (self.summary.name, "sweep.json", "model.safetensors", "pytorch_model.bin")
        for name in () if overwrite or (begun and saved) else results:
            if (self.path / name).exists():
                raise UserError(
                    f"{self} has a {name}, but no checkpoint to resume. Choose another --workdir, or pass"
                    " --overwrite."
                )
        # A run may be started again from the config.json that it wrote.
        inputs = () if resumable or (begun and self.metrics.exists()) else inputs
        forced = outputs.check_replaceable(self.path, files, inputs=inputs, overwrite=overwrite, flag=_FLAG)
        for path in entries:
            # Beside our config, an unreadable step is a damaged one of ours. In a bucket, Orbax deletes any
            # other folder as an unfinished save.
            if not begun if path.name.isdigit() else storage.is_remote(path) and path.is_dir():
                forced += outputs.permit(path, "is not a checkpoint of vit-jax", overwrite, _FLAG)
        if self.checkpoints.exists() and not self.checkpoints.is_dir():
            forced += outputs.permit(self.checkpoints, "is a file where a folder has to go", overwrite, _FLAG)
        heartbeat = {"lock.json": outputs.json_with("holder", "token")}
        lock = heartbeat if storage.is_remote(self.path) else {".lock": _is_lock}
        # At once, since the caller's own lock will have this name.
        outputs.remove(outputs.check_replaceable(self.path, lock, overwrite=overwrite, flag=_FLAG))
        return forced


def is_checkpoint(path: storage.Path) -> bool:
    return (path / _METADATA).exists()


def read_checkpoint(path: storage.Path) -> Checkpoint:
    """Its record, in today's shape."""
    try:
        stored = json.loads((path / _METADATA).read_bytes())["custom_metadata"]
        if stored["format_version"] <= FORMAT_VERSION:
            return storage.typed(Checkpoint, migrations.checkpoint(stored))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise unreadable(path, f"it has no {_METADATA}") from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise not_ours(path, error) from None
    raise UserError(
        f"{path} has format {stored['format_version']}, and this vit-jax reads up to {FORMAT_VERSION};"
        " upgrade it."
    )


def mend_record(path: storage.Path, record: dict[str, Any]) -> None:
    """Orbax rewrites the file as it commits. If it fails to read it first, it drops the record silently."""
    stored = json.loads((path / _METADATA).read_bytes())
    if not stored.get("custom_metadata"):
        storage.write_json(path / _METADATA, stored | {"custom_metadata": record})


def not_ours(path: storage.Path, error: Exception) -> Damaged:
    faults.check(error, path)
    return unreadable(path, f"its {_METADATA} is not as vit-jax writes it ({error})")


def unreadable(path: storage.Path, reason: str) -> Damaged:
    """The error for a failed read. A checkpoint that its run is writing or deleting is not called damaged."""
    workdir = Workdir.around(path)
    if workdir and path.name.isdecimal() and not workdir.summary.exists():
        # Files are deleted one by one, and only once there is a newer checkpoint.
        is_old = int(path.name) < max(workdir.steps(), default=0)
        deadline = time.monotonic() + _DELETION_SECONDS
        while is_old and path.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
    if _UNFINISHED in path.name or (
        storage.is_remote(path) and path.exists() and not (path / _COMMIT).exists()
    ):
        return Damaged(
            f"{path} is not complete: its run is at work on it, or was stopped before it had finished."
        )
    if not path.exists():
        return Damaged(f"{path} does not exist. A run deletes all but its last keep_checkpoints checkpoints.")
    return Damaged(f"{path} is damaged: {reason.rstrip('.')}.")


def _is_our_checkpoint(path: storage.Path) -> bool:
    return json.loads((path / _METADATA).read_bytes())["custom_metadata"].keys() >= {
        "format_version",
        "arrays",
    }


def _is_journal(path: storage.Path) -> bool:
    """A kill may have cut the first row short."""
    row, is_whole, _ = outputs.beginning(path).partition(b"\n")
    has_ours = b'"train/loss"' in row or b'"gradient_max/' in row
    return row.startswith(b'{"step": ') and (has_ours or not is_whole)


def _is_evaluation(path: storage.Path) -> bool:
    return all(
        name.startswith(("eval/", "validation/", "monitor/", "train/suspects"))
        for name in json.loads(path.read_bytes())
    )


def _is_lock(path: storage.Path) -> bool:
    return bool(re.match(rb"process \d+ on ", outputs.beginning(path)))


def _is_torn(path: storage.Path) -> bool:
    """Damage must not keep a run from resuming, as a user's own well-formed file does."""
    content = path.read_bytes()
    first = content.partition(b"\n")[0] if path.suffix == ".jsonl" else content
    try:
        return not (isinstance(value := json.loads(first), dict) and value)
    except ValueError:
        return True
