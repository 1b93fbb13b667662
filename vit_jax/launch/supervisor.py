"""Keeps one shard running to its end.

Each round looks at the cloud and the workers afresh and takes the one next step, so a supervisor
that is started again needs only the saved `Progress` to carry on.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence

from vit_jax.launch.gcloud import Cancelled, CloudError, Gcloud
from vit_jax.launch.mirror import LogMirror
from vit_jax.launch.plane import Phase, Sighting
from vit_jax.launch.record import Outcome, Record
from vit_jax.launch.workers import Report, Workers

log = logging.getLogger(__name__)

SAVE_SECONDS = 300.0  # From SIGTERM to SIGKILL.
SILENCE_SECONDS = 900.0  # Before a slice that Google calls healthy is given up.
# The API can report a preemption later than the survivors crash of it, so a crash is judged late.
SETTLE_ROUNDS = 3
CREATE_TRIES = 5
DELETE_TRIES = 8
_finishing = threading.Lock()


def shard_arguments(shard: int, shards: int) -> list[str]:
    return [f"--shard={shard}/{shards}"] if shards > 1 else []


class Supervisor:
    def __init__(self, record: Record, shard: int, gcloud: Gcloud) -> None:
        self.record, self.shard, self.gcloud = record, shard, gcloud
        self.policy = record.request.policy
        self.plane = record.plane(gcloud, shard)
        self.progress = record.progress(shard)
        self.label = f"[shard {shard}] " if record.request.shards > 1 else ""
        self.mirror = LogMirror(record.log(shard), self.progress, self.label)
        self._last_said = ""
        self._refusals = self._stockouts = self._troubled_rounds = 0
        self._greeted = False
        self._signalled_at: float | None = None
        self._silent_since: float | None = None

    def run(self) -> None:
        while not self.progress.outcome:
            try:
                rounds_to_wait = self._round()
            except CloudError as error:
                rounds_to_wait = 1
                if self.progress.requested or error.passing:
                    # Our own network or login may be at fault, which is no reason to harm the run.
                    self._say(f"gcloud failed, and will be tried again: {error}", logging.WARNING)
                    self._silent_since = None
                else:
                    self._end(Outcome.REFUSED, str(error))
            if not self.progress.outcome:
                self._wait(rounds_to_wait)
        self._release()

    def _round(self) -> int:
        """Returns how many polling intervals to wait before the next."""
        order = self.record.order
        if order == "delete" or (order and not self.progress.held):
            return self._end(Outcome.STOPPED, "Stopped on request.")
        seen = self.plane.look()
        if seen.phase == Phase.READY:
            return self._tend(Workers(self.plane, seen.workers, self.record.remote_folder))
        if order:
            return self._end(Outcome.STOPPED, "Stopped on request, with no slice up.")
        if seen.phase == Phase.PENDING:
            self._say(f"Waiting for {self.plane.name}: {seen.detail}")
            return self._endure_silence(seen.detail) if self.progress.held else 1
        if seen.phase == Phase.ABSENT and not self.progress.held:
            return self._create()
        return self._replace(seen)

    def _create(self) -> int:
        self.progress.requested = True
        self._save()
        self._say(f"Creating {self.plane.name} ({self.record.request.machines.tpu}).")
        try:
            self.plane.create()
        except CloudError as error:
            return self._creation_failed(error)
        return 0

    def _creation_failed(self, error: CloudError) -> int:
        if error.no_capacity:
            self._stockouts += 1
            self._say(f"No capacity; trying again. {error}")
            return min(self._stockouts, 10)
        self._refusals += 1
        # A request that has worked before may only be waiting for the old slice's quota to return.
        if self._refusals < CREATE_TRIES and (error.passing or self.progress.reached):
            self._say(f"Could not create the slice; trying again. {error}", logging.WARNING)
            return 2 * self._refusals
        outcome = Outcome.FAILED if error.passing else Outcome.REFUSED
        return self._end(outcome, f"Google did not create {self.plane.name}:\n{error}")

    def _replace(self, seen: Sighting) -> int:
        held = self.progress.held
        refused = seen.phase == Phase.REFUSED and not held
        if not refused:
            self._say(f"{self.plane.name} was taken away ({seen.detail or seen.phase}). Replacing it.")
        self.plane.delete()
        self.progress.preemptions += held
        self._start_afresh()
        return self._creation_failed(CloudError(seen.detail)) if refused else int(not held)

    def _start_afresh(self) -> None:
        self.progress.held = False
        self.progress.log_worker = self.progress.log_offset = 0
        self._greeted, self._silent_since = False, None
        self._next_attempt()

    def _tend(self, workers: Workers) -> int:
        self._refusals = self._stockouts = 0
        if not self.progress.held:
            self.progress.held = True
            self._save()
        try:
            if not self._greeted:
                workers.greet()
                self._greeted = True
            reports = workers.reports()
            self.progress.reached = True
            if (step := max((report.step for report in reports), default=0)) > self.progress.furthest_step:
                self.progress.furthest_step, self.progress.failures = step, 0
            self.mirror.follow(workers, reports)
            self._save()
            rounds_to_wait = self._advance(workers, reports)
        except CloudError as error:
            self._say(f"Cannot reach the workers yet: {error}")
            return self._endure_silence(str(error))
        self._silent_since = None
        return rounds_to_wait

    def _advance(self, workers: Workers, reports: Sequence[Report]) -> int:
        setup, run = f"setup-{self.progress.attempt}", f"run-{self.progress.attempt}"
        busy = any(report.running for report in reports)
        failed = [report for report in reports if report.task in (setup, run) and report.failed]
        finished = sum(report.task == run and report.status == "0" for report in reports)
        if finished == len(workers.workers):
            return self._finish()
        if self.record.order:
            return self._halt(workers) if busy else self._end(Outcome.STOPPED, _stop_message(reports))
        if failed:
            self._troubled_rounds += 1
            if self._troubled_rounds <= SETTLE_ROUNDS:
                return 1
            return self._halt(workers) if busy else self._judge(workers, failed)
        if bare := sorted(set(range(len(workers.workers))) - {report.index for report in reports}):
            self._say(f"Sending the code to {len(bare)} worker(s).")
            workers.ship(bare, str(self.record.archive))
        if bare or any(report.task not in (setup, run) for report in reports):
            self._say("Installing Python and the tested versions.")
            workers.start(setup)
        elif (waiting := [r for r in reports if r.task == setup]) and not any(r.running for r in waiting):
            self._say(f"Starting attempt {self.progress.attempt} on {len(reports)} worker(s).")
            shards = 1 if self.progress.summarising else self.record.request.shards
            workers.start(run, shard_arguments(self.shard, shards))
        return 1

    def _halt(self, workers: Workers) -> int:
        if self._signalled_at is None:
            self._say("Asking the workers to save and stop.")
            workers.signal("TERM")
            self._signalled_at = time.monotonic()
        elif time.monotonic() - self._signalled_at > SAVE_SECONDS:
            self._say("The workers did not stop in time. Killing them.", logging.WARNING)
            workers.signal("KILL")
        return 1

    def _judge(self, workers: Workers, failed: Sequence[Report]) -> int:
        """Every worker has ended, some badly, and the slice is still there."""
        crashed = [report for report in failed if report.status != "75"]
        if not crashed:
            self._say("A signal stopped the run. Resuming it.")
            return self._next_attempt()
        # Survivors of a crash exit with 1, or abort (134), or are ended by us (137, 143).
        culprit = min(
            crashed, key=lambda report: (report.status != "2", report.status in ("134", "137", "143"))
        )
        in_setup = culprit.task.startswith("setup")
        what = "Set-up" if in_setup else "The run"
        how = "vanished" if culprit.status == "vanished" else f"exited with status {culprit.status}"
        message = (
            f"{what} {how} on worker {culprit.index}:\n{self.mirror.last_words(workers, crashed, culprit)}"
        )
        if culprit.status == "2" and not in_setup:
            return self._end(Outcome.REFUSED, message)
        return self._count_failure(message)

    def _count_failure(self, message: str) -> int:
        self.progress.failures += 1
        if self.progress.failures >= self.policy.max_failures:
            return self._end(
                Outcome.FAILED, f"{self.progress.failures} failure(s) without progress. {message}"
            )
        self._say(
            f"Failure {self.progress.failures} of {self.policy.max_failures}. {message}", logging.WARNING
        )
        return self._next_attempt()

    def _endure_silence(self, why: str) -> int:
        now = time.monotonic()
        if self._silent_since is None:
            self._silent_since = now
        if now - self._silent_since < (SAVE_SECONDS if self.record.order else SILENCE_SECONDS):
            return 1
        if self.record.order:
            return self._end(Outcome.STOPPED, "Stopped without a last save: the workers did not answer.")
        if not self.progress.reached:
            cure = "Allow SSH from this machine in the firewall, or launch from inside with --internal_ips."
            return self._end(Outcome.REFUSED, f"No worker ever answered. {cure}\n{why}")
        self._count_failure(f"The slice stopped answering: {why}")
        if not self.progress.outcome:
            self.plane.delete()
            self._start_afresh()
        return 0

    def _finish(self) -> int:
        with _finishing:
            others = [p for shard, p in enumerate(self.record.all_progress()) if shard != self.shard]
            last = bool(others) and all(other.shard_done for other in others) and not self.progress.shard_done
            self.progress.shard_done = True
            if last:
                self._say("Every shard is done. Ranking the trials.")
                self.progress.summarising = True
                return self._next_attempt()
            return self._end(
                Outcome.FINISHED, f"Finished. The results are in {self.record.request.job.workdir}."
            )

    def _release(self) -> None:
        if not self.progress.requested or (self.policy.keep and self.record.order != "delete"):
            return
        self._say(f"Deleting {self.plane.name}.")
        for tries in range(DELETE_TRIES):  # A slice cannot be deleted while it is being created.
            self._wait(tries)
            if self._try_deleting():
                self.progress.requested = self.progress.held = False
                self.progress.log_worker = self.progress.log_offset = 0
                return self._save()

    def _try_deleting(self) -> bool:
        try:
            self.plane.delete()
        except CloudError as error:
            # Someone who may not create a slice may not delete one either, but then there is none.
            with contextlib.suppress(CloudError):
                if error.forbidden and self.plane.look().phase == Phase.ABSENT:
                    return True
            self._say(f"Could not delete {self.plane.name}: {error}", logging.WARNING)
            return False
        return True

    def _next_attempt(self) -> int:
        self.progress.attempt += 1
        self._troubled_rounds, self._signalled_at = 0, None
        self._save()
        return 0

    def _end(self, outcome: Outcome, message: str) -> int:
        self.progress.outcome, self.progress.message = outcome, message
        self._save()
        return 0

    def _save(self) -> None:
        self.record.save_progress(self.shard, self.progress)

    def _wait(self, rounds: int) -> None:
        """Wakes early for a new order."""
        order, deadline = self.record.order, time.monotonic() + rounds * self.policy.poll_seconds
        while not self.gcloud.cancelled.wait(min(0.5, max(0.0, deadline - time.monotonic()))):
            if time.monotonic() >= deadline or self.record.order != order:
                return
        raise Cancelled

    def _say(self, message: str, level: int = logging.INFO) -> None:
        if message != self._last_said:
            log.log(level, "%s%s", self.label, message)
            self.mirror.note(message)
        self._last_said = message


def _stop_message(reports: Sequence[Report]) -> str:
    unsaved = any(report.task.startswith("run") and report.status not in ("0", "75") for report in reports)
    return "Stopped on request" + (", without a last save." if unsaved else ".")
