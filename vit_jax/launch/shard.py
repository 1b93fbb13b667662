"""One shard of a launch, as its supervisor holds it: the saved progress, the log and the wait."""

import collections
import contextlib
import itertools
import logging
import time
from collections.abc import Sequence

from vit_jax import storage
from vit_jax.launch import guard
from vit_jax.launch import record as records
from vit_jax.launch.gcloud import Cancelled, CloudError, Gcloud
from vit_jax.launch.guard import has_finished
from vit_jax.launch.planes import Phase, Plane, Sighting
from vit_jax.launch.record import Outcome, Record
from vit_jax.launch.workers import Report, Witness

log = logging.getLogger(__name__)

_TAIL_BYTES = 8000
_TAIL_LINES = 15
_MOST_TAILS = 16


class Shard:
    def __init__(self, record: Record, shard: int, gcloud: Gcloud) -> None:
        self.record, self.shard, self.gcloud = record, shard, gcloud
        self.policy = record.request.policy
        self.progress = record.progress(shard)
        self.label = f"[shard {shard}] " if record.request.shards > 1 else ""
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
            self.note(message)
        self._last_said = message

    def follow_log(self, workers: Witness, reports: Sequence[Report]) -> None:
        sizes = {report.index: report.log_bytes for report in reports}
        if not sizes:
            return
        progress = self.progress
        # JAX's first process, which does the logging, need not be on the first worker.
        longest = max(sizes, key=sizes.__getitem__)
        # Each change shows a log from its start, so it takes a clear lead until the run has finished.
        lead = 1 if has_finished(reports) else 1.25
        if sizes[longest] > lead * sizes.get(progress.log_worker, 0):
            progress.log_worker, progress.log_offset = longest, 0
        size = sizes.get(progress.log_worker, 0)
        if size < progress.log_offset:
            progress.log_offset = 0
        while progress.log_offset < size:
            chunk = workers.read_log(progress.log_worker, progress.log_offset)
            if not chunk:
                return
            self._append_to_log(chunk)
            progress.log_offset += len(chunk)
            for line in chunk.decode(errors="replace").splitlines():
                log.info("%s| %s", self.label, line)

    def last_words(self, workers: Witness, crashed: Sequence[Report], culprit: Report) -> str:
        """Keeps the end of each crashed worker's log, and returns the culprit's."""
        tails = {}
        for report in [culprit, *(other for other in crashed if other != culprit)][:_MOST_TAILS]:
            tail = workers.read_log(report.index, max(0, report.log_bytes - _TAIL_BYTES))
            tails[report.index] = tail.decode(errors="replace")
            if report.index != self.progress.log_worker:
                self.note(f"The end of worker {report.index}'s log:\n{tails[report.index]}")
        return "\n".join(f"    {line}" for line in tails[culprit.index].splitlines()[-_TAIL_LINES:])

    def note(self, message: str) -> None:
        self._append_to_log(f"== {time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n".encode(errors="replace"))

    def _append_to_log(self, content: bytes) -> None:
        with open(self.record.log(self.shard), "ab") as file:
            file.write(content)

    def _news(self) -> tuple[str, bool]:
        return self.record.order, self.record.expired


# Gets a shard its slice, from one zone after another, and gives it back.
#
# Resources only ever exist in the saved `Progress.zone`, which changes after they have been deleted. So a
# supervisor may be killed at any point, and the next knows where to look.


CREATE_TRIES = 5
DELETE_TRIES = 8
IN_LINE_SECONDS = 1800.0  # In one zone's queue, when there are others to try.
_LONGEST_WAIT = 10  # Polls.
_NEVER_READY = "Insufficient capacity: the slice was taken away before it was ready."


class Provisioner:
    """As in the supervisor, a method that returns a number says how many polls to wait."""

    def __init__(self, shard: Shard) -> None:
        self.shard, self.progress = shard, shard.progress
        self.zones = shard.record.request.machines.zones
        self._setbacks = 0  # Since the last slice was ready.
        self._refusals: dict[str, list[CloudError]] = collections.defaultdict(list)  # In a row, by zone.
        self._error: CloudError | None = None  # Of the last `create`, until a look shows what came of it.

    @property
    def zone(self) -> str:
        return self.progress.zone or self.zones[0]

    def create(self) -> int:
        """Called while there is no slice. An error is judged only once a look has found none."""
        if self._error:
            return self.failed(self._error)
        shard, record, plane = self.shard, self.shard.record, self.shard.plane
        if plane.boot_script:
            script = guard.boot_script(record, plane, record.archive.stat().st_size)
            storage.write_whole(plane.boot_script, script)
        self.progress.requested, self.progress.requested_at = True, records.now()
        shard.save()
        shard.say(f"Creating {plane.name} ({plane.machines.tpu}) in {self.zone}.")
        try:
            plane.create()
        except CloudError as error:
            self._error = error
        return 0

    def lost(self, seen: Sighting) -> int:
        """The slice, now discarded, was refused or taken away before it was ready."""
        if seen.phase == Phase.REFUSED:
            return self.failed(CloudError(seen.detail))
        return self.failed(self._error or CloudError(_NEVER_READY))

    def succeeded(self) -> None:
        self._setbacks, self._error = 0, None
        self._refusals.clear()

    def failed(self, error: CloudError) -> int:
        """Only what is wrong with the request itself can end a launch, and only if every zone says so."""
        self._error = None
        if error.no_capacity or error.passing or error.busy:
            self._refusals[self.zone].clear()
        else:
            self._refusals[self.zone].append(error)
        # A request that has worked before may only be waiting for the old slice's quota to return.
        tries = CREATE_TRIES if self.progress.reached else 1
        if all(len(self._refusals[zone]) >= tries for zone in self.zones):
            reasons = "".join(f"\n{zone}: {self._refusals[zone][-1]}" for zone in self.zones)
            return self.shard.end(Outcome.REFUSED, f"Google did not create {self.shard.plane.name}:{reasons}")
        if error.no_capacity:
            self.shard.say(f"No capacity in {self.zone}; trying again. {error}")
        else:
            self.shard.say(
                f"Could not create the slice in {self.zone}; trying again. {error}", logging.WARNING
            )
        if len(self.zones) > 1:
            self._move_on()
        self._setbacks += 1
        circuits, part = divmod(self._setbacks, len(self.zones))
        return 0 if part else min(circuits, _LONGEST_WAIT)

    def wait_for(self, seen: Sighting) -> int:
        # Google is working on the request, so words that we do not know were no refusal of it.
        if self._error and not (self._error.no_quota or self._error.forbidden):
            self._error = CloudError(_NEVER_READY)
        waited = records.now() - self.progress.requested_at
        if len(self.zones) > 1 and seen.in_line and waited >= IN_LINE_SECONDS:
            self.shard.say(
                f"{self.zone} has had no capacity for {waited / 60:.0f} minutes. Leaving its queue."
            )
            self._refusals[self.zone].clear()
            self._error = None
            self._move_on()
            return 0
        return 1

    def discard(self) -> None:
        """Deletes what is left of a slice. If it was ever ready, the first zone is next."""
        if self.progress.held:
            return self._vacate("")
        self.shard.plane.delete()

    def release(self) -> None:
        """A slice cannot be deleted while it is being made, which can take hours. Then it is billed."""
        shard = self.shard
        if not self.progress.requested or shard.record.keeps(self.progress):
            return
        shard.say(f"Deleting {shard.plane.name} in {self.zone}.")
        refusals, unfinished = 0, False
        for tries in itertools.count(1):
            try:
                self._vacate("")
                return shard.save()
            except CloudError as error:
                if error.busy or (not error.forbidden and self._phase() == Phase.PENDING):
                    unfinished = True
                    shard.say(
                        f"Google will not delete {shard.plane.name} until it has made it, which can take "
                        f"hours. Keep this command running, and it will delete the slice then. {error}"
                    )
                else:
                    shard.say(f"Could not delete {shard.plane.name}: {error}", logging.WARNING)
                    patient = error.service_fault or (unfinished and error.passing)
                    refusals = 0 if patient else refusals + 1
            if refusals >= DELETE_TRIES:
                return
            shard.wait(max(refusals, min(tries, 2)))

    def _move_on(self) -> None:
        self._vacate(self.zones[(self.zones.index(self.zone) + 1) % len(self.zones)])
        self.shard.save()

    def _vacate(self, next_zone: str) -> None:
        """Deletes the shard's resources. The caller saves the progress."""
        progress = self.progress
        try:
            if progress.requested:
                self.shard.plane.delete()
        except CloudError as error:
            # Someone who may not create a slice may not delete one either, but then there is none.
            if not (error.forbidden and self._phase() == Phase.ABSENT):
                raise
        progress.requested = progress.held = False
        progress.log_worker = progress.log_offset = 0
        progress.zone = next_zone

    def _phase(self) -> Phase | None:
        with contextlib.suppress(CloudError):
            return self.shard.plane.look().phase
        return None
