"""Keeps a second command away from a workdir or an output. A killed one leaves nothing to clear."""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock

from vit_jax import storage
from vit_jax.errors import TemporaryFailure, UserError

log = logging.getLogger(__name__)
HEARTBEAT_SECONDS = 15.0
_MISSED_BEATS = 4
_Refusal = Callable[[str], UserError]


@contextlib.contextmanager
def hold(place: storage.Path, flag: str = "--workdir", stem: storage.Path | None = None) -> Iterator[None]:
    """The lock is a file in the folder `place`, unless `stem` says where else. `flag` named the place."""

    def in_use(holder: str) -> UserError:
        return UserError(
            f"{place} is in use by {holder or 'another run'}. Stop it, or choose another {flag}."
        )

    locked = stem.with_suffix(".lock") if stem else place / ".lock"
    beating = stem.with_suffix(".json") if stem else place / "lock.json"
    with contextlib.ExitStack() as stack:
        with storage.writing(place, flag):
            if storage.is_remote(place) or not _lock_file(locked, in_use, stack):
                stack.enter_context(_heartbeat(beating, in_use))
        yield


def _this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _lock_file(path: storage.Path, in_use: _Refusal, stack: contextlib.ExitStack) -> bool:
    """The kernel's lock, which ends with the process. False where the file system has none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = stack.enter_context(open(path, "a+", errors="replace"))  # noqa: SIM115
    try:
        # Not FileLock: without flock, it falls back to a marker file that a kill would leave behind.
        is_ours = filelock.lock_descriptor(file.fileno(), blocking=False)
    except OSError:
        return False
    if not is_ours:
        holder = ""
        with contextlib.suppress(OSError):  # Windows does not let others read a locked file.
            file.seek(0)
            holder = file.read()
        raise in_use(holder)
    with contextlib.suppress(OSError):  # The name is a courtesy, and the disk may be full.
        file.truncate(0)
        os.write(file.fileno(), _this_process().encode())
    return True


@contextlib.contextmanager
def _heartbeat(path: storage.Path, in_use: _Refusal) -> Iterator[None]:
    """A file that its holder keeps rewriting. Liveness is judged by change, since clocks differ."""
    token, stopped = uuid.uuid4().hex, threading.Event()

    def read() -> dict[str, str] | None:
        try:
            held = json.loads(path.read_bytes())
        except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError):
            return None
        if not (isinstance(held, dict) and {"holder", "token"} <= held.keys()):
            raise UserError(f"{path} is not a lock of vit-jax's. Move it, or remove it.")
        return held

    def beat() -> None:
        storage.write_json(path, {"holder": _this_process(), "token": token, "time": time.time()})

    def keep_beating() -> None:
        while not stopped.wait(HEARTBEAT_SECONDS):
            try:
                beat()
            except Exception as error:  # Each storage library has its own; the next beat may pass.
                log.warning(f"Could not refresh {path}: {error}")

    if first := read():
        log.info(f"Checking whether {first['holder']} still holds {path}; this takes up to a minute.")
        for _ in range(_MISSED_BEATS * 3):
            time.sleep(HEARTBEAT_SECONDS / 3)
            if (latest := read()) is None:
                break
            if latest != first:
                raise in_use(latest["holder"])
    beat()
    time.sleep(HEARTBEAT_SECONDS / 7)  # Of two runs that start together, the later writer wins.
    if (latest := read()) and latest["token"] != token:
        raise in_use(latest["holder"])
    thread = threading.Thread(target=keep_beating, name="workdir heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        with contextlib.suppress(TemporaryFailure):  # The work is done, and the next holder only waits.
            path.unlink(missing_ok=True)
