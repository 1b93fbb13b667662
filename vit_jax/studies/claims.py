"""protocol.json, which ties a protocol's workdir to one set of weights."""

import contextlib
import hashlib
import json
from typing import Any

import numpy as np

from vit_jax import inference, outputs, storage
from vit_jax.errors import UserError
from vit_jax.runtime.stored_weights import run_of
from vit_jax.runtime.workdir import Workdir, is_config
from vit_jax.settings import provenance
from vit_jax.studies import sweep_table
from vit_jax.training.state import flatten
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files import folders

FILE = "protocol.json"
DEFAULT_PARENT = "runs"
_is_claim = outputs.json_with("protocol", "fingerprint", "weights")
_RESULTS = {
    "finetune": {"finetune.json": outputs.json_with("accuracy", "top5", "count", "learning_rate", "workdir")},
    "vtab": {"vtab.json": outputs.json_with("tasks", "groups", "mean", "complete")},
}


def check_workdir(folder: storage.Path, protocol: str, overwrite: bool) -> None:
    """All that can be told without the weights."""
    files = {FILE: _is_claim, **_RESULTS.get(protocol, {})}
    outputs.check_writable(folder, "--workdir")
    outputs.check_replaceable(folder, files, overwrite=overwrite, flag="--workdir")
    signs = {Workdir(folder).config: is_config, folder / "sweep.json": sweep_table.is_record}
    is_claimed = outputs.recognised(folder / FILE, _is_claim)
    if not is_claimed and any(outputs.recognised(*sign) for sign in signs.items()):
        raise UserError(f"{folder} holds another run. Give the protocol a --workdir of its own.")
    if protocol == "linear":  # Its workdir is its one run's.
        Workdir(folder).check(overwrite=overwrite)


def claim(folder: storage.Path, ours: dict[str, Any]) -> None:
    with storage.writing(folder, "--workdir"):  # Of two commands at once, the first one wins.
        storage.write_if_absent(folder / FILE, json.dumps(ours | {"finished": False}))
    theirs = storage.read_object(folder / FILE) if outputs.recognised(folder / FILE, _is_claim) else ours
    if any(theirs[key] != ours[key] for key in ("protocol", "fingerprint")):
        raise UserError(
            f"{folder} holds --protocol={theirs['protocol']} of the weights that were at "
            f"{theirs['weights']}, which is not what this command asks. Choose another --workdir."
        )
    with storage.writing(folder, "--workdir"):
        storage.write_json(folder / FILE, ours | {"finished": False})


def finish(folder: storage.Path) -> None:
    storage.write_json(folder / FILE, storage.read_object(folder / FILE) | {"finished": True})


def fingerprint(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(flatten(weights.variables).items()):
        digest.update(name.encode() + np.asarray(array).tobytes())
    return digest.hexdigest()[:16]


def absolute(location: str) -> str:
    return location if location.startswith("hf:") else str(storage.as_path(location))


def history(checkpoint: str) -> str | None:
    """The run's log before this checkpoint. Training on does not change it, but training anew does."""
    run, step = run_of(checkpoint), storage.as_path(checkpoint).name
    if not run or not step.isdigit():
        return None
    return provenance.checksum([row for row in run.rows() if row["step"] < int(step)])


def to_resume(
    workdir: storage.PathLike | None, protocol: str, location: str, command: str
) -> tuple[str, str] | None:
    """The folder of a study that began from the run at `location`, and the checkpoint that it began from.

    Without `workdir`, only an unfinished study of the same `command` counts.
    """
    wanted: dict[str, Any] = {"protocol": protocol, "location": absolute(location)}
    if workdir:
        paths = [storage.as_path(workdir) / FILE]
    else:
        paths = sorted(storage.as_path(DEFAULT_PARENT).glob(f"{protocol}-*/{FILE}"))
        wanted |= {"command": command, "finished": False}
    for path in paths:
        if outputs.recognised(path, _is_claim) and wanted.items() <= storage.read_object(path).items():
            found = storage.read_object(path, origin=str)
            if _is_same_run(location, found):
                return str(path.parent), found["origin"]
    return None


def _is_same_run(location: str, found: dict[str, Any]) -> bool:
    """A run that is gone counts, but not another that has taken its place."""
    if not storage.as_path(folders.split_step(location)[0]).exists():
        return True
    if storage.as_path(found["origin"]).exists():
        with contextlib.suppress(UserError):  # It may be deleted just now.
            return fingerprint(inference.read_weights(found["origin"])) == found["fingerprint"]
    return bool(run_of(location)) and history(found["origin"]) == found.get("history")
