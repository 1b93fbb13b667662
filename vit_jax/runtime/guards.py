"""What watches over a running loop: stop signals, and a watchdog for hangs."""

import contextlib
import faulthandler
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator

log = logging.getLogger(__name__)
_STOPS = (signal.SIGTERM, signal.SIGINT)


class StopSignals:
    """Turns SIGTERM and Ctrl-C into a request that the loop honours between steps, and says so at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._holding = self._insisted = False
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
            self._stack.enter_context(_acknowledging())
            for number in _STOPS:
                previous = signal.signal(number, self._receive)
                self._stack.callback(signal.signal, number, previous or signal.SIG_DFL)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Puts off a second Ctrl-C until the end of work that must not be cut short."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
        if self._insisted:
            self._insisted = False
            raise KeyboardInterrupt

    def _receive(self, number: int, _: object) -> None:
        # A second Ctrl-C means now. Schedulers repeat SIGTERM, and that must not cut the save short.
        if self.received == number == signal.SIGINT:
            if not self._holding or self._insisted:
                raise KeyboardInterrupt
            self._insisted = True
        self.received = number


@contextlib.contextmanager
def _acknowledging() -> Iterator[None]:
    """A handler has to wait for the main thread, which may be compiling. The wake-up socket does not."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)

    def listen() -> None:
        heard: list[int] = []
        while byte := reader.recv(1):
            if previous != -1:  # An event loop, as in a notebook, is waiting for it too.
                with contextlib.suppress(OSError):
                    os.write(previous, byte)
            if byte[0] not in _STOPS:
                continue
            if not heard:
                log.warning(
                    "Stopping: the run saves as soon as the work under way is done."
                    + (" Ctrl-C again quits without saving." if byte[0] == signal.SIGINT else "")
                )
            elif heard[-1] == byte[0] == signal.SIGINT:
                log.warning("Quitting. A save that has begun is finished first.")
            heard.append(byte[0])

    thread = threading.Thread(target=listen, name="signal listener", daemon=True)
    thread.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        writer.shutdown(socket.SHUT_WR)
        thread.join()
        writer.close()
        reader.close()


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

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For work that grows with the data, and shows its own progress."""
        self.__exit__()
        self._armed_at = float("-inf")
        yield
        self.beat()

    def allow_longer(self) -> None:
        """Four times the usual wait, for the next beat alone."""
        if self._seconds:
            faulthandler.dump_traceback_later(4 * self._seconds, exit=True, file=sys.__stderr__ or 2)
            self._armed_at = float("-inf")
