"""What watches over a running loop: stop signals, and a watchdog for hangs."""

import faulthandler
import signal
import sys
import threading
import time
from typing import Any


class StopSignals:
    """Turns SIGTERM and Ctrl-C into a request that the loop honours between steps."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
            self._previous = {n: signal.signal(n, self._receive) for n in (signal.SIGTERM, signal.SIGINT)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _receive(self, number: int, _: object) -> None:
        # A second Ctrl-C means now. Schedulers repeat SIGTERM, and that must not cut the save short.
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number


class Watchdog:
    """Prints every thread's stack and exits with 1 if `beat` is not called in time.

    faulthandler's timer runs outside the interpreter, so it fires even if a hung call holds the GIL.
    """

    def __init__(self, minutes: float | None) -> None:
        self._seconds = 60 * (minutes or 0)
        self._armed_at = float("-inf")

    def __enter__(self) -> "Watchdog":
        self.beat()
        return self

    def __exit__(self, *_: object) -> None:
        if self._seconds:
            faulthandler.cancel_dump_traceback_later()

    def beat(self) -> None:
        now = time.monotonic()
        if self._seconds and now - self._armed_at > self._seconds / 100:  # Arming starts a thread.
            faulthandler.dump_traceback_later(self._seconds, exit=True, file=sys.__stderr__ or 2)
            self._armed_at = now

    def allow_longer(self) -> None:
        """Four times the usual wait, for the next beat alone."""
        if self._seconds:
            faulthandler.dump_traceback_later(4 * self._seconds, exit=True, file=sys.__stderr__ or 2)
            self._armed_at = float("-inf")
