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


@contextlib.contextmanager
def counting(total: int, what: str) -> Iterator[Advance]:
    """Yields `advance(n)`, to call when `n` more of `total` are done. `what` is a plural, like "images"."""
    if not is_watched():
        yield log_lines(total, what)
        return
    with tqdm(total=total, unit=f" {what}", file=sys.stderr, leave=False, dynamic_ncols=True) as bar:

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

    def advance(count: int) -> None:
        nonlocal done, logged, pause
        before, done, now = done, min(done + count, total), time.monotonic()
        if done == before or not (now - logged >= pause or (done == total and logged != started)):
            return
        left = tqdm.format_interval((now - started) * (total - done) / done)
        ending = f"about {left} left" if done < total else f"in {tqdm.format_interval(now - started)}"
        log.info(f"{done:,} of {total:,} {what}, {ending}.")
        logged, pause = now, min(2 * pause, _LONGEST_SILENCE_SECONDS)

    return advance
