"""Work on many cores: in threads, which suit Pillow and file reads, or in processes."""

import collections
import functools
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from vit_jax.errors import RunFailed

Item = TypeVar("Item")
Result = TypeVar("Result")

REMOTE_READERS = 32  # Threads that mostly wait for a bucket.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_ahead(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    remote: bool = False,
    ahead: int = 0,
    chunk: int = 8,
) -> Iterator[Result]:
    """`map`, working at least `ahead` items in front of the reader but never on the whole input at once."""
    workers = REMOTE_READERS if remote else min(cores(), 32)
    remaining = iter(items)
    pending: collections.deque[Future[list[Result]]] = collections.deque()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="vit-jax-data")
    try:
        while part := list(itertools.islice(remaining, chunk)):
            pending.append(pool.submit(list, map(function, part)))
            if len(pending) > max(2 * workers, ahead // chunk):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


# Shares jobs among processes, for work with too much Python in it for threads to fill many cores.

WORTHWHILE_BYTES = 64 * 2**20  # Less data is done before the processes would have started.


def in_processes(
    function: Callable[[Item], Result], jobs: Iterable[Item], *, most: int, size: float
) -> Iterator[Result]:
    """The results as they finish, from up to `most` processes. `size` is the bytes of all the jobs."""
    # Unlike multiprocessing's, joblib's workers neither fork this process nor run the caller's script again.
    import joblib

    workers = min(joblib.cpu_count(), most)
    if workers < 2 or size < WORTHWHILE_BYTES:
        yield from map(function, jobs)
        return
    pool = joblib.Parallel(workers, "loky", return_as="generator_unordered", batch_size=1, max_nbytes=None)
    try:
        yield from pool(joblib.delayed(_work)(function, job, os.getpid()) for job in jobs)
    except BrokenProcessPool:
        raise RunFailed(
            "A worker process was killed, perhaps for lack of memory. Rerun the command to carry on. "
            "LOKY_MAX_CPU_COUNT=N in the environment limits the number of workers."
        ) from None


def _work(function: Callable[[Item], Result], job: Item, parent: int) -> Result:
    _end_with(parent)
    return function(job)


@functools.cache
def _end_with(parent: int) -> None:
    """A worker that outlived a killed command would write to the same files as the rerun."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, and stops the workers.
    threading.Thread(target=watch, daemon=True).start()
