"""One shard of a launch, as its supervisor holds it: the saved progress, the log and the wait."""

import logging
import time

from vit_jax.launch.cloud.gcloud import Cancelled, Gcloud
from vit_jax.launch.cloud.plane import Plane
from vit_jax.launch.supervision.mirror import LogMirror
from vit_jax.launch.supervision.record import Outcome, Record

log = logging.getLogger(__name__)


class Shard:
    def __init__(self, record: Record, shard: int, gcloud: Gcloud) -> None:
        self.record, self.shard, self.gcloud = record, shard, gcloud
        self.policy = record.request.policy
        self.progress = record.progress(shard)
        self.label = f"[shard {shard}] " if record.request.shards > 1 else ""
        self.mirror = LogMirror(record.log(shard), self.progress, self.label)
        self._last_said = ""

    @property
    def plane(self) -> Plane:
        return self.record.plane(self.gcloud, self.shard, self.progress.zone)

    def end(self, outcome: Outcome, message: str) -> int:
        self.progress.outcome, self.progress.message = outcome, message
        self.save()
        return 0

    def save(self) -> None:
        self.record.save_progress(self.shard, self.progress)

    def wait(self, rounds: int) -> None:
        """Wakes early for a new order, or for the time limit."""
        news, until = self._news(), time.monotonic() + rounds * self.policy.poll_seconds
        while not self.gcloud.cancelled.wait(min(0.5, max(0.0, until - time.monotonic()))):
            if time.monotonic() >= until or self._news() != news:
                return
        raise Cancelled

    def say(self, message: str, level: int = logging.INFO) -> None:
        if message != self._last_said:
            log.log(level, "%s%s", self.label, message)
            self.mirror.note(message)
        self._last_said = message

    def _news(self) -> tuple[str, bool]:
        return self.record.order, self.record.expired
