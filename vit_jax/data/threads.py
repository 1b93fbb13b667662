"""An ordered, bounded map over threads. Pillow and file reads release the interpreter's lock."""

import collections
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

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
