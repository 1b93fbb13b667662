"""Shows how far a long job has come, on stderr: a bar in a terminal or a notebook, and else log lines."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

log = logging.getLogger(__name__)
Advance = Callable[[int], None]
_FIRST_LINE_SECONDS, _LONGEST_SILENCE_SECONDS = 2, 60
_BAR = "{percentage:3.0f}%|{bar}| {n:,}/{total:,} {desc} [{elapsed}<{remaining}]"


@contextlib.contextmanager
def counting(total: int, what: str) -> Iterator[Advance]:
    """Yields `advance(n)`, to call when `n` more of `total` are done. `what` is a plural, like "images"."""
    if not is_watched():
        yield log_lines(total, what)
        return
    with tqdm(
        total=total, desc=what, bar_format=_BAR, file=sys.stderr, leave=False, dynamic_ncols=True
    ) as bar:

        def advance(count: int) -> None:
            bar.update(min(count, total - bar.n))

        yield advance


def is_watched() -> bool:
    """Whether stderr is a place where a bar can be redrawn."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


def log_lines(total: int, what: str) -> Advance:
    """A quick job logs nothing. A longer one logs ever less often, down to once a minute, and at its end."""
    started = logged = time.monotonic()
    done, pause = 0, _FIRST_LINE_SECONDS
    first: tuple[float, int] | None = None  # The pace is taken from here, after any compiling.

    def advance(count: int) -> None:
        nonlocal done, logged, pause, first
        before, done, now = done, min(done + count, total), time.monotonic()
        if done == before:
            return
        first = first or (now, done)
        if now - logged < pause and (done < total or logged == started):
            return
        line = f"{done:,} of {total:,} {what}"
        if done == total:
            line += f", in {tqdm.format_interval(now - started)}"
        elif timed := done - first[1]:
            if (left := (now - first[0]) * (total - done) / timed) < 1:
                return
            line += f", about {tqdm.format_interval(left)} left"
        log.info(f"{line}.")
        logged, pause = now, min(2 * pause, _LONGEST_SILENCE_SECONDS)

    return advance
