"""Keeps the host only a short time ahead of the devices.

JAX queues steps without waiting for them. That keeps fast devices busy, but a stop has to wait for the
whole queue. Waiting launches nothing, so each host may do it by its own clock.
"""

import collections
import time
from typing import Any

import jax

QUEUED_SECONDS = 2.0


class Pacer:
    def __init__(self) -> None:
        self.step_seconds: float | None = None  # The mean since `restart`, which is never too low.
        self._queued: collections.deque[Any] = collections.deque()
        self.restart()

    @property
    def is_slow(self) -> bool:
        """Whether one step is already too long to leave queued."""
        return self.step_seconds is not None and self.step_seconds > QUEUED_SECONDS

    def restart(self) -> None:
        """Call this when the devices are idle, so that a pause is not taken for a slow step."""
        self._queued.clear()
        self._since, self._finished = time.perf_counter(), 0

    def add(self, result: jax.Array) -> None:
        """Takes a result of the step just launched, and waits until little enough work is left."""
        self._queued.append(result)
        is_first = self.step_seconds is None
        room = int(QUEUED_SECONDS / self.step_seconds) if self.step_seconds else 0
        before = self._finished
        while self._queued and (len(self._queued) > room or self._queued[0].is_ready()):
            self._queued.popleft().block_until_ready()
            self._finished += 1
        if self._finished > before:
            self.step_seconds = (time.perf_counter() - self._since) / self._finished
        if is_first:  # It also loaded the program.
            self.restart()
