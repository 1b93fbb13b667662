"""Saving and restoring with Orbax. docs/checkpoints.md describes the format."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import inspect
import itertools
import json
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

from vit_jax import faults, storage
from vit_jax.errors import Diverged, RunFailed
from vit_jax.runtime import hosts
from vit_jax.runtime.record import FORMAT_VERSION, Array, Checkpoint, Description, RunRecord
from vit_jax.runtime.workdir import Damaged, Workdir, mend_record, not_ours, read_checkpoint, unreadable
from vit_jax.trees import Tree, flatten, unflatten
from vit_jax.weights.seen import Seen

log = logging.getLogger(__name__)
State = Any  # A `TrainState`.
_ON_DEVICE = "RESOURCE_EXHAUSTED"  # A transfer to a full device says this in a ValueError.
_SEEN = "seen"  # An array beside the state. The record, which is JSON, is read far more often.


def read_arrays(path: storage.Path, groups: Sequence[str]) -> Tree:
    """Parts of a state, such as "params", as NumPy trees, whatever devices wrote them."""
    listed, prefixes = read_checkpoint(path).arrays, tuple(f"{group}/" for group in groups)
    return unflatten(_read(path, {name: listed[name] for name in listed if name.startswith(prefixes)}))


def read_seen(path: storage.Path) -> Seen | None:
    listed = read_checkpoint(path).arrays
    return Seen(_read(path, {_SEEN: listed[_SEEN]})[_SEEN].tobytes()) if _SEEN in listed else None


def latest_seen(workdir: Workdir) -> Seen | None:
    for step in reversed(hosts.on_lead(workdir.steps)):
        with contextlib.suppress(Damaged):
            return read_seen(workdir.checkpoint(step))
    return None


def _read(path: storage.Path, listed: Mapping[str, Array]) -> Tree:
    try:
        wanted = {x.copy_of or name: np.empty(x.shape, jnp.dtype(x.dtype)) for name, x in listed.items()}
    except (TypeError, ValueError) as error:
        raise not_ours(path, error) from None
    stored = _load(path, wanted) if wanted else {}
    arrays = {name: np.asarray(stored[entry.copy_of or name]) for name, entry in listed.items()}
    _verify(path, listed, {name: _checksum(array) for name, array in arrays.items()})
    return arrays


def is_sound(path: storage.Path) -> bool:
    """Whether every array matches its checksum. It needs no device, and holds one subtree at a time."""
    try:
        listed = read_checkpoint(path).arrays
        for _, names in itertools.groupby(listed, key=lambda name: name.partition("/")[0]):
            _read(path, {name: listed[name] for name in names})
    except Damaged:
        return False
    return True


def restore(workdir: Workdir, abstract: State) -> tuple[State, Checkpoint] | None:
    """The newest sound checkpoint, sharded as `abstract` is. Damaged ones after it are set aside."""
    problems: dict[int, str] = {}

    def set_aside() -> None:
        for step, problem in problems.items():
            target = workdir.set_aside(step)
            log.warning(f"{problem} It is now at {target}, and the run goes on from the checkpoint before.")

    for step in reversed(hosts.on_lead(workdir.steps)):
        try:
            restored = restore_one(workdir.checkpoint(step), abstract)
        except Damaged as error:
            problems[step] = str(error)
            continue
        hosts.on_lead(set_aside)  # Only now: if none had loaded, the fault would more likely be ours.
        return restored
    if problems:
        reasons = "\n".join(f"  {reason}" for reason in problems.values())
        raise hosts.SharedUserError(
            f"No checkpoint could be read, and none was changed. To start again, use another --workdir."
            f"\n{reasons}"
        )
    return None


def restore_one(path: storage.Path, abstract: State) -> tuple[State, Checkpoint]:
    abstract, problem = abstract.stored, None
    try:
        checkpoint = read_checkpoint(path)
        listed = {name: entry for name, entry in checkpoint.arrays.items() if name != _SEEN}
        _check_fit(path, listed, flatten(abstract))
        wanted = {name: leaf for name, leaf in flatten(abstract).items() if not listed[name].copy_of}
        try:
            arrays = _load(path, wanted)
        except Damaged:  # Damage shows every time. A fault that `faults` does not know may not.
            arrays = _load(path, wanted)
        read_seen(path)
    except Damaged as error:
        problem = str(error)
    if problem := next(filter(None, hosts.gather(problem)), None):  # Each host reads its own shards.
        raise Damaged(problem)
    _verify(path, listed, jax.device_get(_survey(arrays)[0]))
    arrays |= {name: jnp.copy(arrays[entry.copy_of]) for name, entry in listed.items() if entry.copy_of}
    leaves = [arrays[name] for name in flatten(abstract)]
    return jax.tree.unflatten(jax.tree.structure(abstract), leaves), checkpoint


def _check_fit(path: storage.Path, listed: Mapping[str, Array], wanted: Tree) -> None:
    stored = {name: entry.shape for name, entry in listed.items()}
    needed = {name: leaf.shape for name, leaf in wanted.items()}
    if name := min((n for n in {*stored, *needed} if stored.get(n) != needed.get(n)), default=None):
        raise hosts.SharedUserError(
            f"{path} does not fit this config: {name} is {stored.get(name, 'absent')} there and"
            f" {needed.get(name, 'absent')} here. To reuse its weights, start a new --workdir with"
            f" --config.init_from={path}."
        )


def _load(path: storage.Path, wanted: Tree) -> Tree:
    _silence_orbax()
    context = ocp.Context()
    context.pytree.loading.partial_load = True
    # With no barrier between hosts, one that fails cannot strand the others. Orbax numbers the hosts by
    # their distributed ids when it loads, and by `jax.process_index()` when it saves.
    context.multiprocessing.active_processes = {ocp.multihost.process_index()}
    context.multiprocessing.primary_host = ocp.multihost.process_index()
    try:
        with context:
            return flatten(ocp.load_checkpointables(path, {"state": unflatten(wanted)})["state"])
    except Exception as error:  # Orbax wraps every failure, and bad files give many types.
        for cause in faults.causes(error):
            if isinstance(cause, KeyboardInterrupt | jax.errors.JaxRuntimeError) or _ON_DEVICE in str(cause):
                faults.check(cause, path)
                raise cause from None
        faults.check(error, path)
        raise unreadable(path, faults.gist(error.__cause__ or error)) from error


def _checksum(array: Any) -> Any:
    """The sum of the elements' bit patterns, modulo 2**32. Unlike a hash, any sharding gives the same."""
    return array.view(f"uint{8 * array.dtype.itemsize}").sum(dtype=np.uint32)


@jax.jit
def _survey(arrays: Tree) -> tuple[Tree, jax.Array]:
    finite = jnp.stack([jnp.isfinite(array).all() for array in arrays.values()]).all()
    return {name: _checksum(array) for name, array in arrays.items()}, finite


def _verify(path: storage.Path, listed: Mapping[str, Array], checksums: Tree) -> None:
    for name, checksum in checksums.items():
        if int(checksum) != listed[name].checksum:
            raise unreadable(path, f"{name} does not match its checksum")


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

    def __init__(
        self, workdir: Workdir, keep: int, weights: Description | None = None, seen: Seen | None = None
    ) -> None:
        _silence_orbax()
        self._seen = seen
        self._folder, self._weights, self._keep = workdir.checkpoints, weights, _Keep(keep)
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

    def save(
        self, step: int, state: State, run: RunRecord | None = None, best_step: int | None = None
    ) -> None:
        """Returns once the state has left the devices, so the next step may overwrite it."""
        self.check(wait=True)
        arrays = flatten(state)
        checksums, finite = jax.device_get(_survey(arrays))
        if not finite:
            raise Diverged(f"The weights are not finite after step {step}.")
        if self._seen:
            arrays[_SEEN] = np.frombuffer(self._seen.packed, np.uint8)
            checksums[_SEEN] = _checksum(arrays[_SEEN])
        listed = {
            name: Array(x.shape, str(x.dtype), int(checksums[name]), None) for name, x in arrays.items()
        }
        checkpoint = Checkpoint(FORMAT_VERSION, step, listed, step == best_step, self._weights, run)
        # Only the lead knows all of the record, and Orbax may have another host write it.
        about = hosts.on_lead(lambda: json.loads(json.dumps(dataclasses.asdict(checkpoint))))
        self._keep.best = best_step
        try:
            response = self._checkpointer.save_checkpointables_async(
                step, {"state": unflatten(arrays)}, force=True, custom_metadata=about
            )
        except (OSError, ValueError) as error:
            self._fail(error)

        def finish() -> None:
            response.result()
            if hosts.is_lead():
                mend_record(self._folder / str(step), about)

        self._writing = self._waiter.submit(finish)

    def check(self, wait: bool = False) -> None:
        """Raises if the save under way has failed."""
        if self._writing and (wait or self._writing.done()):
            error, self._writing = self._writing.exception(), None  # After a Ctrl-C here, `close` waits.
            if error:
                self._fail(error)

    def _fail(self, error: BaseException) -> NoReturn:
        faults.check(error, self._folder)
        if isinstance(error, TimeoutError):  # TensorStore goes on retrying for longer than Orbax waits.
            raise faults.passing(self._folder, faults.gist(error)) from error
        raise RunFailed(
            f"Could not save a checkpoint in {self._folder}: {str(error)[:500]}. Mend that and rerun the"
            " command. The earlier checkpoints are intact."
        ) from error

    def close(self) -> None:
        try:
            self.check(wait=True)
        finally:
            self._waiter.shutdown()


@functools.cache
def _silence_orbax() -> None:
    """Drops the tracebacks that its threads print for failures which we explain in a line."""
    logging.getLogger("absl").addFilter(_is_not_explained)
    # When one array cannot be read, Orbax closes its event loop on the reads of all the others.
    logging.getLogger("asyncio").addFilter(_is_not_an_abandoned_read)
    report = sys.unraisablehook

    def report_others(event: Any) -> None:
        is_read = inspect.iscoroutine(event.object) and "orbax" in event.object.cr_code.co_filename
        if not is_read and (event.object is not None or str(event.exc_value) != "Event loop is closed"):
            report(event)

    sys.unraisablehook = report_others


def _is_not_explained(record: logging.LogRecord) -> bool:
    return not record.exc_info or faults.classify(record.exc_info[1]) in (None, faults.Fault.ABSENT)


def _is_not_an_abandoned_read(record: logging.LogRecord) -> bool:
    from_tensorstore = record.exc_info and "tensorstore" in str(record.exc_info[1])
    return not (from_tensorstore and "never retrieved" in record.getMessage())
