"""Several processes acting as one: joining up, comparing notes, and agreeing when to save or stop."""

import collections
import contextlib
import faulthandler
import functools
import json
import logging
import os
import sys
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vit_jax import environment, errors, faults, storage
from vit_jax.errors import Interrupted, TemporaryFailure, UserError
from vit_jax.runtime import slurm

_PEER_TIMEOUT_SECONDS = 60
_SHARING_SECONDS = 20


def in_cluster(environ: Mapping[str, str]) -> bool:
    """Whether a scheduler has started this process as one of several."""
    return (
        int(environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1  # Set by srun, and not by sbatch alone.
        or "," in environ.get("TPU_WORKER_HOSTNAMES", "")  # GKE
        or "," in environ.get("TPU_PROCESS_ADDRESSES", "")
        or bool(environ.get("TPU_PROCESS_ADDRESSES_PATH"))
        or int(environ.get("MEGASCALE_NUM_SLICES", "1")) > 1
    )


def start(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    platform: str | None = None,
) -> None:
    """Joins the other hosts, if there are any. Call it before anything else touches JAX's devices."""
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if any(given) and not all(given):
        raise UserError("--coordinator, --num_processes and --process_id go together; give all three.")
    if num_processes is not None and process_id is not None and not 0 <= process_id < num_processes:
        raise UserError(f"--process_id must be between 0 and {num_processes - 1}, but is {process_id}.")
    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
    # Its SIGTERM handler would compete with ours, which also works in a single process.
    jax.config.update("jax_enable_preemption_service", False)
    join = functools.partial(jax.distributed.initialize, heartbeat_timeout_seconds=_PEER_TIMEOUT_SECONDS)
    if all(given):
        join(coordinator, num_processes, process_id, cluster_detection_method="deactivate")
    elif in_cluster(os.environ) or (platform != "cpu" and _on_cloud_tpu()):
        join(local_device_ids=slurm.own_gpus(os.environ))
    if platform:
        _require(platform)
    if jax.process_count() > 1:
        faulthandler.enable(sys.__stderr__ or 2)  # JAX aborts the process when a peer falls silent.
        gather(None)  # On CPUs the first exchange waits only 30 s, so it must not follow the lead's own work.
        if not is_lead():
            logging.getLogger("vit_jax").setLevel(logging.WARNING)


def _on_cloud_tpu() -> bool:
    """Colab and Kaggle lend one host's chips, with no cluster to ask about them."""
    borrowed = "COLAB_RELEASE_TAG" in os.environ or "KAGGLE_KERNEL_RUN_TYPE" in os.environ
    return environment.has_tpu_chips() and not borrowed and "TPU_SKIP_MDS_QUERY" not in os.environ


def _require(platform: str) -> None:
    try:
        found = jax.default_backend()
    except RuntimeError as error:
        found = f"no working device ({error})"
    if found != platform:
        extra = "cuda" if platform == "gpu" else platform
        raise UserError(
            f"--platform={platform} was asked for, but JAX found {found}. Install vit-jax's [{extra}] extra,"
            " unset JAX_PLATFORMS, and check that no other process holds the device; see `vit-jax doctor`."
        )


@contextlib.contextmanager
def exiting_at_once_on_failure() -> Iterator[None]:
    """With a peer dead or elsewhere, an ordinary exit would wait for it at JAX's shutdown barrier."""
    try:
        with faults.explained():
            yield
    except Interrupted:
        raise  # Every host has agreed to it.
    except (Exception, KeyboardInterrupt) as error:
        if not jax.distributed.is_initialized() or isinstance(error, SharedUserError):
            raise
        if isinstance(error, errors.EXPLAINED):
            os._exit(errors.report(error))
        traceback.print_exc()
        faulthandler.dump_traceback(sys.__stderr__ or 2)
        os._exit(1)


class SharedUserError(UserError):
    """Raised by every host at the same point."""


def number() -> int:
    """This host's --process_id. Host 0 coordinates the others, and writes the compilation cache.

    On a TPU, `jax.process_index()` is another number, which is only good for finding this host's devices.
    """
    return distributed.global_state.process_id if jax.distributed.is_initialized() else jax.process_index()


def is_lead() -> bool:
    return number() == 0


def gather(value: Any) -> list[Any]:
    """Every host's JSON-able value, in the order of their numbers."""
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(json.dumps([number(), value]).encode(), np.uint8)
    lengths = multihost_utils.process_allgather(np.int32(len(data)))
    padded = np.zeros(1 << int(lengths.max()).bit_length(), np.uint8)  # Few shapes, so few compilations.
    padded[: len(data)] = data
    rows = multihost_utils.process_allgather(padded)
    by_number = dict(json.loads(row[:length].tobytes()) for row, length in zip(rows, lengths, strict=True))
    return [by_number[host] for host in range(len(rows))]


def on_lead(action: Callable[[], Any]) -> Any:
    """Runs `action` on one host. Every host gets its JSON-able result, `UserError` or `TemporaryFailure`."""
    if jax.process_count() == 1:
        return action()
    try:
        with faults.explained():
            outcome = {"result": action() if is_lead() else None}
    except (UserError, TemporaryFailure) as error:
        outcome = {"error": str(error), "may_pass": isinstance(error, TemporaryFailure)}
    outcome = gather(outcome)[0]
    if "error" in outcome:
        raise (TemporaryFailure if outcome["may_pass"] else SharedUserError)(outcome["error"])
    return outcome["result"]


def check_same(facts: Mapping[str, Any]) -> None:
    """Hosts that differ would hang in a collective or, worse, train on."""
    first, *others = gather(dict(facts))
    differences = [
        f"  {key}: host 0 has {first.get(key)!r}, host {host} has {other.get(key)!r}"
        for host, other in enumerate(others, start=1)
        for key in sorted({*first, *other})
        if first.get(key) != other.get(key)
    ]
    if differences:
        listing = "\n".join(differences[:20])
        raise SharedUserError(f"The hosts differ. Give them the same command, data and versions:\n{listing}")


def blind_to(folder: storage.Path, patience_seconds: float) -> list[int]:
    """The hosts that do not see, in their `folder`, what host 0 writes in its own."""
    # A new name, since a network file system remembers that a file was absent.
    token = folder / on_lead(lambda: f".shared-{uuid.uuid4().hex}")
    on_lead(lambda: storage.write_whole(token, ""))
    deadline = time.monotonic() + patience_seconds
    while not token.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = [host for host, sees in enumerate(gather(token.exists())) if not sees]
    on_lead(token.unlink)
    return blind


def check_shared(folder: storage.Path) -> None:
    """On disks of their own, hosts would each save a part of every checkpoint, and none could be read."""
    if jax.process_count() == 1 or storage.is_remote(folder):
        return
    if blind := blind_to(folder, _SHARING_SECONDS):
        raise SharedUserError(
            f"Host {blind[0]} cannot see what host 0 writes in {folder}. Every host saves a part of each"
            " checkpoint, so give them a --workdir in a gs:// bucket or on a shared file system."
        )


class Vote:
    """The largest number that any host has cast, delivered to all of them at the same call.

    The answer is read two calls late, when it has long been computed, so asking never idles a device.
    While any host finds its steps slow, it is read at once: two steps would be a long wait.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._ballots = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._count = jax.jit(
            lambda ballots: ballots.max(0), out_shardings=NamedSharding(mesh, PartitionSpec())
        )
        self._pending: collections.deque[jax.Array] = collections.deque()
        self._delay = 2

    def cast(self, value: int, slow: bool = False) -> int:
        if jax.process_count() == 1:
            return value
        own = np.full((len(self._ballots.addressable_devices), 2), (value, slow), np.int32)
        self._pending.append(self._count(jax.make_array_from_process_local_data(self._ballots, own)))
        verdict = 0
        while len(self._pending) > self._delay:
            largest, any_slow = np.asarray(self._pending.popleft()).tolist()
            # The delay comes out of the vote too, so all hosts change it at the same call.
            verdict, self._delay = max(verdict, largest), 0 if any_slow else 2
        return verdict

    def forget(self) -> None:
        """Drops the votes that are under way, once they have been acted on."""
        self._pending.clear()
