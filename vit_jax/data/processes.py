"""Shares jobs among processes, for work with too much Python in it for threads to fill many cores."""

import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from vit_jax.errors import RunFailed

Job = TypeVar("Job")
Result = TypeVar("Result")

WORTHWHILE_BYTES = 64 * 2**20  # Less data is done before the processes would have started.


def run(
    function: Callable[[Job], Result], jobs: Iterable[Job], *, most: int, size: float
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


def _work(function: Callable[[Job], Result], job: Job, parent: int) -> Result:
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
