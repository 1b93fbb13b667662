"""Keeps one shard running to its end.

Each round looks at the cloud and the workers afresh and takes the one next step, so a supervisor
that is started again needs only the saved `Progress` to carry on.
"""

import logging
import threading
import time
from collections.abc import Sequence

from vit_jax import storage
from vit_jax.launch import guard
from vit_jax.launch import record as records
from vit_jax.launch.gcloud import CloudError, Gcloud
from vit_jax.launch.guard import SAVE_SECONDS
from vit_jax.launch.planes import Phase, Sighting
from vit_jax.launch.record import Outcome, Record
from vit_jax.launch.shard import Provisioner, Shard
from vit_jax.launch.workers import Report, Witness, Workers

SILENCE_SECONDS = 900.0  # Before a slice that Google calls healthy is given up.
# The API can report a preemption later than the survivors crash of it, so a crash is judged late.
SETTLE_ROUNDS = 3
# Exits with 75 without progress. A bucket's fault takes ten minutes to cause one, so this outlasts hours.
MOST_INTERRUPTIONS = 20
_finishing = threading.Lock()


def shard_arguments(shard: int, shards: int) -> list[str]:
    return [f"--shard={shard}/{shards}"] if shards > 1 else []


class Supervisor(Shard):
    def __init__(self, record: Record, shard: int, gcloud: Gcloud) -> None:
        super().__init__(record, shard, gcloud)
        self._provisioner = Provisioner(self)
        self._troubled_rounds = 0
        self._answered = self._greeted = self._warned_of_guard = False
        self._signalled_at: float | None = None
        self._silent_since: float | None = None

    def run(self) -> None:
        while not self.progress.outcome:
            try:
                rounds_to_wait = self._round()
            except CloudError as error:
                if self.progress.requested or (self._answered and not error.forbidden and not error.passing):
                    # Our own network or login may be at fault, which is no reason to harm the run.
                    self.say(f"gcloud failed, and will be tried again: {error}", logging.WARNING)
                    rounds_to_wait, self._silent_since = 1, None
                else:
                    rounds_to_wait = self._provisioner.failed(error)
            if not self.progress.outcome:
                self.wait(rounds_to_wait)
        self._provisioner.release()

    @property
    def _stopping(self) -> bool:
        return bool(self.record.order) or self.record.expired

    def _round(self) -> int:
        """Returns how many polling intervals to wait before the next."""
        if self.record.order == "delete" or (self._stopping and not self.progress.held):
            return self._stop()
        plane = self.plane
        seen = plane.look()
        self._answered = True
        self.progress.requested |= seen.phase != Phase.ABSENT  # A request may arrive after we gave it up.
        if seen.phase == Phase.READY:
            terms = guard.terms(self.record, plane)
            return self._tend(Workers(plane, seen.workers, self.record.remote_folder, terms))
        if seen.phase != Phase.PENDING and guard.may_have_acted(self.record, self.progress):
            return self._catch_up(seen)
        if self._stopping:
            return self._stop(", with no slice up")
        if seen.phase == Phase.PENDING:
            self.say(f"Waiting for {plane.name}: {seen.detail}")
            return (
                self._endure_silence(seen.detail) if self.progress.held else self._provisioner.wait_for(seen)
            )
        if seen.phase == Phase.ABSENT and not self.progress.held:
            return self._provisioner.create()
        return self._replace(seen)

    def _replace(self, seen: Sighting) -> int:
        held = self.progress.held
        if held or seen.phase != Phase.REFUSED:
            self.say(f"{self.plane.name} was taken away ({seen.detail or seen.phase}). Replacing it.")
        self._start_afresh(preempted=held)
        return 0 if held else self._provisioner.lost(seen)

    def _catch_up(self, seen: Sighting) -> int:
        """The slice went while nobody watched it. If it deleted itself, its notes say how the run ended."""
        notes = guard.Notes(self.record, self.plane)
        try:
            reports = notes.reports(self.progress.attempt)
        except CloudError as error:
            if error.passing:
                raise
            # A preempted slice is usually still listed.
            if seen.phase == Phase.ABSENT and not self._stopping:
                return self.end(
                    Outcome.STOPPED,
                    f"{self.plane.name} was deleted while no supervisor was running, so its run may have "
                    f"ended. Its notes in {notes.folder} would tell, but cannot be read: {error}",
                )
            reports = []
        # Workers also leave notes when they crash of a preemption.
        if not guard.has_finished(reports) and not (reports and seen.phase == Phase.ABSENT):
            return self._stop(", with no slice up") if self._stopping else self._replace(seen)
        self.follow_log(notes, reports)
        self.say(f"The run ended while no supervisor was watching, and {self.plane.name} has gone.")
        if guard.has_finished(reports):
            return self._finish(notes, may_rank=False)
        if self.record.expired and not any(report.status in ("1", "2") for report in reports):
            return self._stop(_unsaved(reports))
        if failed := [report for report in reports if report.failed]:
            self._judge(notes, failed)
        if not self.progress.outcome:
            self._start_afresh()
        return 0

    def _start_afresh(self, preempted: bool = False) -> None:
        self._provisioner.discard()
        self.progress.preemptions += preempted
        self._greeted, self._silent_since = False, None
        self._next_attempt()

    def _tend(self, workers: Workers) -> int:
        self._provisioner.succeeded()
        asked_at = records.now()
        if not self.progress.held:
            self.progress.held, self.progress.tended_at = True, asked_at
            self.save()
        try:
            if not self._greeted:
                workers.greet()
                self._greeted = True
            reports = workers.reports()
            self.progress.reached, self.progress.tended_at = True, asked_at
            if (step := max((report.step for report in reports), default=0)) > self.progress.furthest_step:
                self.progress.furthest_step = step
                self.progress.failures = self.progress.interruptions = 0
            self._warn_of_guard(workers.guard_trouble)
            self.follow_log(workers, reports)
            self.save()
            rounds_to_wait = self._advance(workers, reports)
        except CloudError as error:
            self.say(f"Cannot reach the workers yet: {error}")
            return self._endure_silence(str(error))
        self._silent_since = None
        return rounds_to_wait

    def _warn_of_guard(self, trouble: str) -> None:
        if trouble and not self._warned_of_guard:
            self._warned_of_guard = True
            role = "compute.instanceAdmin.v1" if self.plane.machines.plane == "compute" else "tpu.admin"
            self.say(
                "The slice will probably be unable to delete itself. Keep this supervisor running, or give "
                f"the workers' service account roles/{role}. Their gcloud says: {trouble}",
                logging.WARNING,
            )

    def _advance(self, workers: Workers, reports: Sequence[Report]) -> int:
        setup, run = f"setup-{self.progress.attempt}", f"run-{self.progress.attempt}"
        busy = any(report.running for report in reports)
        failed = [report for report in reports if report.task in (setup, run) and report.failed]
        finished = sum(report.task == run and report.status == "0" for report in reports)
        if finished == len(workers.workers):
            return self._finish(workers, may_rank=not self.record.expired)
        if self._stopping:
            return self._halt(workers, reports) if busy else self._stop(_unsaved(reports))
        if failed:
            self._troubled_rounds += 1
            if self._troubled_rounds <= SETTLE_ROUNDS:
                return 1
            return self._halt(workers, reports) if busy else self._judge(workers, failed)
        if bare := sorted(set(range(len(workers.workers))) - {report.index for report in reports}):
            self.say(f"Sending the code to {len(bare)} worker(s).")
            workers.ship(bare, str(self.record.archive))
        if bare or any(report.task not in (setup, run) for report in reports):
            self.say("Installing Python and the tested versions.")
            workers.start(setup)
        elif (waiting := [r for r in reports if r.task == setup]) and not any(r.running for r in waiting):
            self.say(f"Starting attempt {self.progress.attempt} on {len(reports)} worker(s).")
            shards = 1 if self.progress.summarising else self.record.request.shards
            workers.start(run, shard_arguments(self.shard, shards))
        return 1

    def _halt(self, workers: Workers, reports: Sequence[Report]) -> int:
        if self._signalled_at is None:
            if not {report.name for report in reports} & set(self.progress.halted):
                self.progress.halted = [report.name for report in reports if report.running]
                self.save()
            self.say("Asking the workers to save and stop.")
            workers.signal("TERM")
            self._signalled_at = time.monotonic()
        elif time.monotonic() - self._signalled_at > SAVE_SECONDS:
            self.say("The workers did not stop in time. Killing them.", logging.WARNING)
            workers.signal("KILL")
        return 1

    def _judge(self, workers: Witness, failed: Sequence[Report]) -> int:
        """The workers have ended, some badly, and no preemption explains it."""
        crashed = [report for report in failed if report.status != "75"]
        # A 75 that we did not ask for explains the others' crashes, since they cannot go on without it.
        unasked = [r for r in failed if r.status == "75" and r.name not in self.progress.halted]
        if not crashed or (unasked and all(report.status != "2" for report in crashed)):
            return self._count_interruption(workers, (unasked or failed)[0])
        # Survivors of a crash exit with 1, or abort (134), or are ended by us (137, 143).
        culprit = min(
            crashed, key=lambda report: (report.status != "2", report.status in ("134", "137", "143"))
        )
        in_setup = culprit.task.startswith("setup")
        what = "Set-up" if in_setup else "The run"
        how = "vanished" if culprit.status == "vanished" else f"exited with status {culprit.status}"
        message = f"{what} {how} on worker {culprit.index}:\n{self.last_words(workers, crashed, culprit)}"
        if culprit.status == "2" and not in_setup:
            return self.end(Outcome.REFUSED, message)
        return self._count_failure(message)

    def _count_interruption(self, workers: Witness, report: Report) -> int:
        self.progress.interruptions += 1
        what = f"Worker {report.index} exited with status 75, after a signal or a passing fault of storage"
        words = self.last_words(workers, [report], report)
        if self.progress.interruptions >= MOST_INTERRUPTIONS:
            return self.end(
                Outcome.FAILED, f"{MOST_INTERRUPTIONS} interruptions without progress. {what}:\n{words}"
            )
        self.say(f"{what}. Resuming the run.")
        return self._next_attempt()

    def _count_failure(self, message: str) -> int:
        self.progress.failures += 1
        if self.progress.failures >= self.policy.max_failures:
            return self.end(
                Outcome.FAILED, f"{self.progress.failures} failure(s) without progress. {message}"
            )
        self.say(
            f"Failure {self.progress.failures} of {self.policy.max_failures}. {message}", logging.WARNING
        )
        return self._next_attempt()

    def _endure_silence(self, why: str) -> int:
        now = time.monotonic()
        if self._silent_since is None:
            self._silent_since = now
        if now - self._silent_since < (SAVE_SECONDS if self._stopping else SILENCE_SECONDS):
            return 1
        if self._stopping:
            return self._stop(", without a last save: the workers did not answer")
        if not self.progress.reached:
            cure = "Allow SSH from this machine in the firewall, or launch from inside with --internal_ips."
            return self.end(Outcome.REFUSED, f"No worker ever answered. {cure}\n{why}")
        self._count_failure(f"The slice stopped answering: {why}")
        if not self.progress.outcome:
            self._start_afresh()
        return 0

    def _finish(self, witness: Witness, may_rank: bool) -> int:
        job = self.record.request.job
        if job.benchmark:
            output = witness.read_output()
            storage.write_whole(self.record.output(self.shard), output)
            self.note(f"The report:\n{output.decode(errors='replace')}")
        with _finishing:
            others = [p for shard, p in enumerate(self.record.all_progress()) if shard != self.shard]
            last = bool(others) and all(other.shard_done for other in others) and not self.progress.shard_done
            self.progress.shard_done = True
            if last and may_rank:
                self.say("Every shard is done. Ranking the trials.")
                self.progress.summarising = True
                return self._next_attempt()
            if last:  # Not worth a new slice.
                self.say("Every shard is done. For the whole table, run `vit-jax sweep` on the workdir.")
            return self.end(Outcome.FINISHED, f"Finished. The results are in {job.workdir}.")

    def _stop(self, detail: str = "") -> int:
        if self.record.expired:
            return self.end(Outcome.EXPIRED, f"Stopped at --max_hours={self.policy.max_hours:g}{detail}.")
        return self.end(Outcome.STOPPED, f"Stopped on request{detail}.")

    def _next_attempt(self) -> int:
        self.progress.attempt += 1
        self._troubled_rounds, self._signalled_at = 0, None
        self.save()
        return 0


def _unsaved(reports: Sequence[Report]) -> str:
    unsaved = any(report.task.startswith("run") and report.status not in ("0", "75") for report in reports)
    return ", without a last save" if unsaved else ""
