"""Saving and restoring with Orbax. docs/checkpoints.md describes the format."""

import concurrent.futures
import json
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

from vit_jax import storage
from vit_jax.errors import Diverged, RunFailed, UserError
from vit_jax.training import hosts
from vit_jax.training.state import TrainState, Tree, flatten, unflatten

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
FOLDER = "checkpoints"
_METADATA_FILE = "_CHECKPOINT_METADATA"


class Damaged(UserError):
    pass


def saved_steps(workdir: storage.Path) -> list[int]:
    """The steps of the complete checkpoints, oldest first."""
    folder = workdir / FOLDER
    found = [path for path in folder.iterdir() if path.name.isdigit()] if folder.exists() else []
    # On a disk a checkpoint gets its name when it is complete. A bucket cannot rename, so it gets a marker.
    if storage.is_remote(folder):
        found = [path for path in found if (path / "commit_success.txt").exists()]
    return sorted(int(path.name) for path in found)


def is_checkpoint(path: storage.Path) -> bool:
    return (path / _METADATA_FILE).exists()


def read_about(path: storage.Path) -> dict[str, Any]:
    """What a checkpoint says about itself."""
    try:
        about = json.loads((path / _METADATA_FILE).read_bytes())["custom_metadata"]
        version = about["format_version"]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged or is not a vit-jax checkpoint ({error!r}).") from None
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, and this vit-jax reads up to {FORMAT_VERSION}; upgrade it."
        )
    return about


def newest_about(workdir: storage.Path) -> dict[str, Any] | None:
    for step in reversed(saved_steps(workdir)):
        try:
            return read_about(workdir / FOLDER / str(step))
        except Damaged:
            continue
    return None


def read_arrays(path: storage.Path, groups: Sequence[str]) -> Tree:
    """Parts of a state, such as "params", as NumPy trees, whatever devices wrote them."""
    listed = read_about(path)["arrays"]
    wanted = {
        name: np.empty(entry["shape"], jnp.dtype(entry["dtype"]))
        for name, entry in listed.items()
        if name.startswith(tuple(f"{group}/" for group in groups))
    }
    arrays = _load(path, wanted)
    _verify(path, listed, {name: _checksum(array) for name, array in arrays.items()})
    return unflatten(arrays)


def restore(workdir: storage.Path, abstract: TrainState) -> tuple[TrainState, dict[str, Any]] | None:
    """The newest sound checkpoint, sharded as `abstract` is, and what it says about itself."""
    problems: dict[int, str] = {}
    for step in reversed(hosts.on_lead(lambda: saved_steps(workdir))):
        try:
            restored = _restore_one(workdir / FOLDER / str(step), abstract)
        except Damaged as error:
            problems[step] = str(error)
            continue
        # Only now: if none had loaded, the fault would more likely be ours or the network's.
        hosts.on_lead(lambda: _set_aside(workdir, problems))
        return restored
    if problems:
        reasons = "\n".join(f"  {reason}" for reason in problems.values())
        raise hosts.SharedUserError(
            f"No checkpoint could be read, and none was changed. To start again, use another --workdir."
            f"\n{reasons}"
        )
    return None


def _restore_one(path: storage.Path, abstract: TrainState) -> tuple[TrainState, dict[str, Any]]:
    wanted, problem = flatten(abstract), None
    try:
        about = read_about(path)
        _check_fit(path, about["arrays"], wanted)
        try:
            arrays = _load(path, wanted)
        except Damaged:  # A network's passing fault looks the same, and must not cost a checkpoint.
            time.sleep(10 if storage.is_remote(path) else 0)
            arrays = _load(path, wanted)
    except Damaged as error:
        problem = str(error)
    if problem := next(filter(None, hosts.gather(problem)), None):  # Each host reads its own shards.
        raise Damaged(problem)
    _verify(path, about["arrays"], jax.device_get(_survey(arrays)[0]))
    return jax.tree.unflatten(jax.tree.structure(abstract), [arrays[name] for name in wanted]), about


def _check_fit(path: storage.Path, listed: Mapping[str, Any], wanted: Tree) -> None:
    stored = {name: tuple(entry["shape"]) for name, entry in listed.items()}
    needed = {name: leaf.shape for name, leaf in wanted.items()}
    if name := min((n for n in {*stored, *needed} if stored.get(n) != needed.get(n)), default=None):
        raise hosts.SharedUserError(
            f"{path} does not fit this config: {name} is {stored.get(name, 'absent')} there and"
            f" {needed.get(name, 'absent')} here. To reuse its weights, start a new --workdir with"
            f" --config.init_from={path}."
        )


def _load(path: storage.Path, wanted: Tree) -> Tree:
    context = ocp.Context()
    context.pytree.loading.partial_load = True
    # With no barrier between hosts, one that fails cannot strand the others.
    context.multiprocessing.active_processes = {jax.process_index()}
    context.multiprocessing.primary_host = jax.process_index()
    try:
        with context:
            return flatten(ocp.load_checkpointables(path, {"state": unflatten(wanted)})["state"])
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax and TensorStore report bad files with many types, even `Exception`.
        raise Damaged(f"{path} is damaged: {str(error).strip().splitlines()[0][:300]}") from error


def _checksum(array: Any) -> Any:
    """The sum of the elements' bit patterns, modulo 2**32. Unlike a hash, any sharding gives the same."""
    return array.view(f"uint{8 * array.dtype.itemsize}").sum(dtype=np.uint32)


@jax.jit
def _survey(arrays: Tree) -> tuple[Tree, jax.Array]:
    finite = jnp.stack([jnp.isfinite(array).all() for array in arrays.values()]).all()
    return {name: _checksum(array) for name, array in arrays.items()}, finite


def _verify(path: storage.Path, listed: Mapping[str, Any], checksums: Tree) -> None:
    for name, checksum in checksums.items():
        if int(checksum) != listed[name]["checksum"]:
            raise Damaged(f"{path} is damaged: {name} does not match its checksum.")


def _set_aside(workdir: storage.Path, problems: Mapping[int, str]) -> None:
    for step, problem in problems.items():
        target = workdir / "damaged" / f"{step}-{time.time_ns()}"
        storage.move_folder(workdir / FOLDER / str(step), target)
        log.warning(f"{problem} It is now at {target}, and the run goes on from the checkpoint before.")


def _is_news(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a traceback for a full disk, which `Saver` explains in a line."""
    return not (record.exc_info and storage.is_disk_full(record.exc_info[1]))


class _Keep:
    """Orbax's preservation policy: the last few, and the best."""

    def __init__(self, last: int) -> None:
        self.last = last
        self.best: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        kept = {*sorted(checkpoint.step for checkpoint in checkpoints)[-self.last :], self.best}
        return [checkpoint.step in kept for checkpoint in checkpoints]


class Saver:
    """Writes in the background. An old checkpoint is deleted only after a newer one is complete."""

    def __init__(self, workdir: storage.Path, keep: int, about: Mapping[str, Any]) -> None:
        logging.getLogger("absl").addFilter(_is_news)
        self._folder, self._about, self._keep = workdir / FOLDER, about, _Keep(keep)
        self._checkpointer = ocp.training.Checkpointer(
            self._folder,
            # The loop decides when to save; Orbax's default would skip a step while it is busy.
            save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(1),
            preservation_policy=self._keep,
            cleanup_tmp_directories=True,
            lightweight_initialize=True,  # Do not read old checkpoints, which may be damaged.
        )
        self._waiter = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._writing: concurrent.futures.Future[Any] | None = None

    def save(self, step: int, state: TrainState, progress: Mapping[str, Any], best_step: int | None) -> None:
        """Returns once the state has left the devices, so the next step may overwrite it."""
        self.check(wait=True)
        arrays = flatten(state)
        checksums, finite = jax.device_get(_survey(arrays))
        if not finite:
            raise Diverged(f"The weights are not finite after step {step}.")
        listed = {
            name: {"shape": list(array.shape), "dtype": str(array.dtype), "checksum": int(checksums[name])}
            for name, array in arrays.items()
        }
        about = {
            "format_version": FORMAT_VERSION,
            "step": step,
            **self._about,
            "progress": progress,
            "arrays": listed,
        }
        self._keep.best = best_step
        try:
            response = self._checkpointer.save_checkpointables_async(
                step, {"state": unflatten(arrays)}, force=True, custom_metadata=about
            )
        except (OSError, ValueError) as error:
            raise self._failure(error) from error
        self._writing = self._waiter.submit(response.result)

    def check(self, wait: bool = False) -> None:
        """Raises if the save under way has failed."""
        if self._writing and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            if error := writing.exception():
                raise self._failure(error) from error

    def _failure(self, error: BaseException) -> RunFailed:
        full = storage.is_disk_full(error)
        cause = "the disk is full. Free some space" if full else f"{str(error)[:500]}. Mend that"
        return RunFailed(
            f"Could not save a checkpoint in {self._folder}: {cause} and rerun the command."
            " The earlier checkpoints are intact."
        )

    def close(self) -> None:
        try:
            self.check(wait=True)
        finally:
            self._waiter.shutdown()
