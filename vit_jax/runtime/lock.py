"""Keeps a second run out of a live workdir. A killed run leaves nothing that has to be cleared."""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import filelock

from vit_jax import storage
from vit_jax.errors import UserError

log = logging.getLogger(__name__)
HEARTBEAT_SECONDS = 15.0
_MISSED_BEATS = 4


@contextlib.contextmanager
def hold(workdir: storage.Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if storage.is_remote(workdir) or not _lock_file(workdir, stack):
            stack.enter_context(_heartbeat(workdir))
        yield


def _in_use(workdir: storage.Path, holder: str) -> UserError:
    return UserError(
        f"{workdir} is in use by {holder or 'another run'}. Stop it, or choose another --workdir."
    )


def _this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _lock_file(workdir: storage.Path, stack: contextlib.ExitStack) -> bool:
    """The kernel's lock, which ends with the process. False where the file system has none."""
    with storage.writing(workdir, "--workdir"):
        workdir.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context(open(workdir / ".lock", "a+", errors="replace"))  # noqa: SIM115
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
        raise _in_use(workdir, holder)
    with contextlib.suppress(OSError):  # The name is a courtesy, and the disk may be full.
        file.truncate(0)
        os.write(file.fileno(), _this_process().encode())
    return True


@contextlib.contextmanager
def _heartbeat(workdir: storage.Path) -> Iterator[None]:
    """A file that its holder keeps rewriting. Liveness is judged by change, since clocks differ."""
    path, token, stopped = workdir / "lock.json", uuid.uuid4().hex, threading.Event()

    def read() -> dict[str, str] | None:
        try:
            held = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        if not (isinstance(held, dict) and {"holder", "token"} <= held.keys()):
            raise UserError(f"{path} is not a lock of vit-jax's. Remove it, or choose another --workdir.")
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
        log.info(f"Checking whether {first['holder']} still has {workdir}; this takes up to a minute.")
        for _ in range(_MISSED_BEATS * 3):
            time.sleep(HEARTBEAT_SECONDS / 3)
            if (latest := read()) is None:
                break
            if latest != first:
                raise _in_use(workdir, latest["holder"])
    beat()
    time.sleep(HEARTBEAT_SECONDS / 7)  # Of two runs that start together, the later writer wins.
    if (latest := read()) and latest["token"] != token:
        raise _in_use(workdir, latest["holder"])
    thread = threading.Thread(target=keep_beating, name="workdir heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        path.unlink(missing_ok=True)
