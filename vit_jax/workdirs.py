"""Applies the rule of `outputs` to the folder that a run is about to train in."""

import json
import re
from collections.abc import Iterable

from vit_jax import outputs, storage
from vit_jax.errors import UserError

_FLAG = "--workdir"
is_config = outputs.json_with(
    *("about", "seed", "batch_size", "allow_changes", "model", "data", "preprocess", "augment", "objective"),
    *("optimizer", "schedule", "mesh", "execution", "monitor", "evaluators"),
)


def check(
    workdir: storage.PathLike, *, inputs: Iterable[storage.PathLike] = (), overwrite: bool = False
) -> list[storage.Path]:
    """Raises `UserError` unless a run can start or resume here without the loss of anything.

    A run of ours that ended before its first checkpoint may be started again. Returns what only `overwrite`
    lets the run replace, for `outputs.remove` once the inputs are read. Our checkpoints are never among it.
    """
    folder = storage.as_path(workdir)
    outputs.check_writable(folder, _FLAG)
    return check_contents(folder, inputs=inputs, overwrite=overwrite) if folder.exists() else []


def check_contents(
    folder: storage.Path, *, inputs: Iterable[storage.PathLike] = (), overwrite: bool = False
) -> list[storage.Path]:
    """`check`, for a folder in a place that is known to be writable."""
    checkpoints = folder / "checkpoints"
    entries = sorted(checkpoints.iterdir()) if checkpoints.is_dir() else []
    saved = [path for path in entries if path.name.isdigit()]
    resumable = any(outputs.recognised(step, _is_checkpoint) for step in saved)
    begun = resumable or outputs.recognised(folder / "config.json", is_config)

    def ours(is_whole: outputs.Recogniser) -> outputs.Recogniser:
        """Other trainers' logs can look like ours, so they count only beside our config or checkpoint."""
        return lambda path: begun and (outputs.recognised(path, is_whole) or (resumable and _is_torn(path)))

    files = {
        "config.json": ours(is_config),
        "metrics.jsonl": ours(_is_journal),
        "gradients.jsonl": ours(_is_journal),
        "evaluation.json": ours(_is_evaluation),
        "summary.json": ours(outputs.json_with("step", "train/loss")),
    }
    if not overwrite and not (begun and saved):
        _refuse_other_results(folder)
    # A run may be started again from the config.json that it wrote.
    inputs = () if resumable or (begun and (folder / "metrics.jsonl").exists()) else inputs
    forced = outputs.check_replaceable(folder, files, inputs=inputs, overwrite=overwrite, flag=_FLAG)
    for path in entries:
        # Beside our config, an unreadable step is a damaged one of ours. In a bucket, Orbax deletes any
        # other folder as an unfinished save.
        if not begun if path.name.isdigit() else storage.is_remote(path) and path.is_dir():
            forced += outputs.permit(path, "is not a checkpoint of vit-jax", overwrite, _FLAG)
    if checkpoints.exists() and not checkpoints.is_dir():
        forced += outputs.permit(checkpoints, "is a file where a folder has to go", overwrite, _FLAG)
    heartbeat = {"lock.json": outputs.json_with("holder", "token")}
    lock = heartbeat if storage.is_remote(folder) else {".lock": _is_lock}
    # At once, since the caller's own lock will have this name.
    outputs.remove(outputs.check_replaceable(folder, lock, overwrite=overwrite, flag=_FLAG))
    return forced


def _refuse_other_results(folder: storage.Path) -> None:
    for name in ("summary.json", "sweep.json", "model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            raise UserError(
                f"{folder} has a {name}, but no checkpoint to resume. Choose another --workdir, or pass"
                " --overwrite."
            )


def _is_checkpoint(path: storage.Path) -> bool:
    about = json.loads((path / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"]
    return about.keys() >= {"format_version", "arrays"}


def _is_journal(path: storage.Path) -> bool:
    """A kill may have cut the first row short."""
    row, is_whole, _ = outputs.beginning(path).partition(b"\n")
    has_ours = b'"train/loss"' in row or b'"gradient_max/' in row
    return row.startswith(b'{"step": ') and (has_ours or not is_whole)


def _is_evaluation(path: storage.Path) -> bool:
    return all(
        name.startswith(("eval/", "validation/", "monitor/")) for name in json.loads(path.read_bytes())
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
