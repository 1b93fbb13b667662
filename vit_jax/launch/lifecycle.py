"""Starting, resuming, stopping and deleting a launch."""

import dataclasses
import logging
import re
import secrets
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from vit_jax import storage
from vit_jax.errors import Interrupted, RunFailed, UserError
from vit_jax.launch import record as records
from vit_jax.launch import regions
from vit_jax.launch.bundle import Bundle
from vit_jax.launch.gcloud import Gcloud
from vit_jax.launch.record import Outcome, Progress, Record
from vit_jax.launch.request import Request
from vit_jax.launch.supervisor import Supervisor

log = logging.getLogger(__name__)

_PAUSED = (Outcome.STOPPED, Outcome.EXPIRED)


def start(
    request: Request, bundle: Bundle, gcloud: Gcloud, detach: bool = False, buckets: Sequence[str] = ()
) -> None:
    """Begins a launch if `buckets` are in its region, or picks it up if the same one is under way."""
    with records.supervising(request.name):
        record = _enrol(request, bundle, gcloud, buckets)
        if request.machines.has_startup_script:
            log.warning(
                "Your --create_flag takes the place of our startup script. A slice that never gets the code, "
                "or that reboots, will not delete itself."
            )
        if not detach:
            return _see_through(record, gcloud)
    _supervise_in_background(record)


def resume(name: str, gcloud: Gcloud, detach: bool = False, max_hours: float | None = None) -> None:
    """Carries on with the code that was first shipped, after a stop or a failure too.

    The launch's time limit stands, unless `max_hours` sets a new one from now.
    """
    Record.load(name)
    with records.supervising(name):
        record = Record.load(name)
        if max_hours is not None:
            policy = dataclasses.replace(record.request.policy, max_hours=max_hours)
            policy.check()
            request = dataclasses.replace(record.request, policy=policy)
            record = dataclasses.replace(record, request=request, started=records.now())
            record.save()
        for shard, progress in enumerate(record.all_progress()):
            if progress.outcome not in (Outcome.NONE, Outcome.FINISHED):
                progress.outcome, progress.message = Outcome.NONE, ""
                progress.failures = progress.interruptions = 0
                progress.attempt += 1
                record.save_progress(shard, progress)
        record.give_order("")
        if not detach:
            return _see_through(record, gcloud)
    _supervise_in_background(record)


def stop(name: str, gcloud: Gcloud) -> None:
    """Has the run save and exit, and gives its slices back."""
    record = _carry_out("stop", name, gcloud)
    for message in dict.fromkeys(progress.message for progress in record.all_progress()):
        log.info("%s", message)
    _check_released(record)
    if any(progress.outcome in _PAUSED for progress in record.all_progress()):
        log.info("%s", _how_to_continue(record))


def delete(name: str, gcloud: Gcloud) -> None:
    """Deletes the slices at once, and then the record. The workdir is not touched."""
    record = _carry_out("delete", name, gcloud)
    _check_released(record)
    with records.supervising(name, wait=True):
        shutil.rmtree(record.folder)
    log.info("Deleted %s. Its workdir, %s, is untouched.", name, record.request.job.workdir)


def _carry_out(order: str, name: str, gcloud: Gcloud) -> Record:
    """A live supervisor obeys the order and exits. We then do whatever is left."""
    Record.load(name).give_order(order)
    if records.is_supervised(name):
        log.info("Waiting for the supervisor to %s %s.", order, name)
    with records.supervising(name, wait=True):
        record = Record.load(name)
        _supervise(record, gcloud)
    return record


def _enrol(request: Request, bundle: Bundle, gcloud: Gcloud, buckets: Sequence[str]) -> Record:
    name = request.name
    earlier = Record.load(name) if name in records.names() else None
    if not earlier:
        _check_unused(records.home() / name)
    states = earlier.all_progress() if earlier else []
    under_way = any(state.requested and not state.outcome for state in states)
    has_slices = any(state.requested for state in states)
    if not request.machines.project:
        project = earlier.request.machines.project if earlier and has_slices else gcloud.default_project()
        request = dataclasses.replace(
            request, machines=dataclasses.replace(request.machines, project=project)
        )
    # A script that repeats the command until it succeeds must not get a new allowance each time.
    if earlier and not under_way and any(state.outcome == Outcome.EXPIRED for state in states):
        spent = earlier.request
        if (spent.job, spent.policy.max_hours) == (request.job, request.policy.max_hours):
            raise UserError(
                f"{name} has used up its --max_hours. {_how_to_continue(earlier)} To ship your present code, "
                f"run `vit-jax launch delete {name}` and repeat this command."
            )
    if earlier and has_slices:
        _check_same(earlier.request, request, under_way)
    if earlier and under_way:
        if bundle.digest != earlier.digest:
            log.warning(
                "Your code has changed. %s goes on with the old: stop it first to ship the new.", name
            )
        log.info("Picking up %s.", name)
        record = dataclasses.replace(earlier, request=request, started=earlier.started or records.now())
    else:
        regions.check_regions(request.machines, buckets, gcloud)
        token = earlier.token if earlier and has_slices else secrets.token_hex(4)
        record = Record(request, token, bundle.digest, records.now(), guarded="guard.sh" in bundle.files)
        if not has_slices:
            shutil.rmtree(record.folder, ignore_errors=True)
        record.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        storage.write_whole(record.archive, bundle.archive())
        record.archive.chmod(0o600)  # scp keeps the mode.
        for shard, old in enumerate(states if has_slices else []):  # Slices left by --keep are used again.
            kept = Progress(old.attempt + 1, old.requested, old.held, old.reached)
            kept.zone, kept.tended_at = old.zone, record.started
            record.save_progress(shard, kept)
    record.save()
    record.give_order("")
    return record


def _check_unused(folder: Path) -> None:
    """A launch's folder is cleared. One that was killed before its record was saved has only its bundle."""
    if folder.is_file() or any(
        not re.match(r"\.?(bundle-\w+\.tgz|launch\.json\.)", path.name) for path in folder.glob("*")
    ):
        raise UserError(
            f"{folder} is not a launch's record, and would be overwritten. Give this launch another --name,"
            " or set VIT_JAX_LAUNCHES to a folder of its own."
        )


def _check_same(earlier: Request, request: Request, under_way: bool) -> None:
    def settings(of: Request) -> dict[str, object]:
        job = dataclasses.asdict(of.job) if under_way else {"sweep": of.job.sweep}
        return dataclasses.asdict(of.machines) | job

    old, new = settings(earlier), settings(request)
    if changed := [key for key in old if old[key] != new[key]]:
        name = request.name
        raise UserError(
            f"A launch called {name} still has slices, and differs in: {', '.join(changed)}. Give this one "
            f"another --name, or end that one with `vit-jax launch delete {name}`."
        )


def _see_through(record: Record, gcloud: Gcloud) -> None:
    _supervise(record, gcloud)
    states = record.all_progress()
    worst_first = [Outcome.FAILED, Outcome.REFUSED, *_PAUSED, Outcome.FINISHED]
    worst = min(states, key=lambda state: worst_first.index(Outcome(state.outcome)))
    if worst.outcome == Outcome.FINISHED:
        if record.request.job.benchmark:
            print(record.output(0).read_text(errors="replace"), end="", flush=True)
        log.info("%s", worst.message)
    _check_released(record, worst.message)
    if worst.outcome in _PAUSED:
        raise Interrupted(f"{worst.message} {_how_to_continue(record)}")
    if worst.outcome == Outcome.REFUSED:
        raise UserError(worst.message)
    if worst.outcome == Outcome.FAILED:
        raise RunFailed(f"{worst.message}\nSee `vit-jax launch logs {record.name}`.")


def _how_to_continue(record: Record) -> str:
    more = f" --max_hours={record.request.policy.max_hours:g}" if record.expired else ""
    return f"Continue with `vit-jax launch resume {record.name}{more}`."


def _supervise(record: Record, gcloud: Gcloud) -> None:
    supervisors = [Supervisor(record, shard, gcloud) for shard in range(record.request.shards)]
    advice = (
        f"Any slices of {record.name} are still running and billed. Supervise them again with "
        f"`vit-jax launch resume {record.name}`, or end them with `vit-jax launch stop {record.name}`."
    )
    with ThreadPoolExecutor(len(supervisors)) as pool:
        try:
            futures = [pool.submit(supervisor.run) for supervisor in supervisors]
            for future in as_completed(futures):
                future.result()
        except KeyboardInterrupt:
            gcloud.cancelled.set()
            raise Interrupted(f"The supervisor has stopped. {advice}") from None
        except BaseException:
            gcloud.cancelled.set()
            if any(progress.requested for progress in record.all_progress()):
                log.warning("%s", advice)
            raise


def _check_released(record: Record, context: str = "") -> None:
    if not (left := [progress for progress in record.all_progress() if progress.requested]):
        return
    cure = f"`vit-jax launch delete {record.name}`"
    if all(map(record.keeps, left)):
        limit = " or --max_hours" if record.deadline and record.guarded else ""
        log.warning("The slices are kept, and billed, until %s%s.", cure, limit)
    else:
        raise RunFailed(
            f"{context}\nA slice could not be deleted and may still be billed. Run {cure}.".strip()
        )


def _supervise_in_background(record: Record) -> None:
    with open(record.folder / "supervisor.log", "ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "vit_jax", "launch", "resume", record.name],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    while not records.is_supervised(record.name):
        try:
            status = process.wait(0.1)
        except subprocess.TimeoutExpired:
            continue
        if status:
            raise RunFailed(f"The supervisor exited at once. See {output.name}.")
        return
    log.info(
        "Supervising in the background (process %d). Watch with `vit-jax launch logs %s --follow`.",
        process.pid,
        record.name,
    )
