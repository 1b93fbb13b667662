"""Status and logs. Neither changes anything, so both work beside a supervisor."""

import time
from typing import Any, BinaryIO

from vit_jax.errors import RunFailed, UserError, check_range
from vit_jax.launch import record as records
from vit_jax.launch.gcloud import CloudError, Gcloud
from vit_jax.launch.plane import Phase, Sighting
from vit_jax.launch.record import Record
from vit_jax.launch.workers import LOG_CHUNK_BYTES, Workers


def status(name: str, gcloud: Gcloud) -> dict[str, Any]:
    record = Record.load(name)
    request = record.request
    return {
        "name": name,
        "tpu": request.machines.tpu,
        "zone": request.machines.zone,
        "project": request.machines.project,
        "workdir": request.job.workdir,
        "supervised": records.is_supervised(name),
        "shards": [_shard_status(record, shard, gcloud) for shard in range(request.shards)],
    }


def _shard_status(record: Record, shard: int, gcloud: Gcloud) -> dict[str, Any]:
    progress, plane = record.progress(shard), record.plane(gcloud, shard)
    phase, run, detail = "unknown", progress.outcome or "waiting", progress.message
    try:
        seen = plane.look() if progress.requested else Sighting(Phase.ABSENT)
        phase = str(seen.phase)
        if not progress.outcome:
            detail = "" if seen.phase == Phase.READY else seen.detail
            if seen.phase == Phase.READY:
                run = _activity(Workers(plane, seen.workers, record.remote_folder))
    except CloudError as error:
        run, detail = progress.outcome or "unknown", str(error)
    return {
        "resource": plane.name,
        "slice": phase,
        "run": run,
        "attempt": progress.attempt,
        "preemptions": progress.preemptions,
        "failures": progress.failures,
        "detail": detail,
    }


def _activity(workers: Workers) -> str:
    reports = workers.reports()
    if len(reports) < len(workers.workers) or not all(report.task.startswith("run") for report in reports):
        return "setting up"
    if any(report.running for report in reports):
        return "running"
    return "exited" if any(report.failed for report in reports) else "finished"


def describe(launch: dict[str, Any]) -> str:
    lines = [f"{launch['name']}: {launch['tpu']} in {launch['zone']}, writing to {launch['workdir']}"]
    for shard in launch["shards"]:
        lines.append(
            f"  {shard['resource']}: slice {shard['slice']}, run {shard['run']} "
            f"(attempt {shard['attempt']}, {shard['preemptions']} preemption(s))"
        )
        lines += [f"    {line}" for line in shard["detail"].splitlines()]
    if not launch["supervised"] and any(shard["slice"] != Phase.ABSENT for shard in launch["shards"]):
        lines.append(
            "  No supervisor is running, so nothing will replace or delete these slices. "
            f"Run `vit-jax launch resume {launch['name']}` or `vit-jax launch delete {launch['name']}`."
        )
    return "\n".join(lines)


def logs(
    name: str,
    gcloud: Gcloud,
    out: BinaryIO,
    *,
    shard: int = 0,
    worker: int | None = None,
    follow: bool = False,
) -> None:
    """The supervisor's copy, which spans preemptions; or a worker's own, if asked for or fresher."""
    record = Record.load(name)
    check_range("--shard", shard, 0, record.request.shards - 1)
    progress = record.progress(shard)
    unattended = progress.held and not progress.outcome and not records.is_supervised(name)
    if worker is not None or unattended:
        try:
            if _worker_log(
                record, shard, progress.log_worker if worker is None else worker, gcloud, out, follow
            ):
                return
        except CloudError as error:
            raise RunFailed(f"Cannot read the worker's log: {error}") from None
        if worker is not None:
            raise UserError(f"{name} has no slice up. Drop --worker to see the supervisor's copy of the log.")
    _mirrored_log(record, shard, out, follow)


def _mirrored_log(record: Record, shard: int, out: BinaryIO, follow: bool) -> None:
    with open(record.log(shard), "a+b") as file:
        file.seek(0)
        while True:
            more_to_come = follow and records.is_supervised(record.name)
            out.write(file.read())
            out.flush()
            if not more_to_come:
                return
            time.sleep(0.5)


def _worker_log(record: Record, shard: int, index: int, gcloud: Gcloud, out: BinaryIO, follow: bool) -> bool:
    plane = record.plane(gcloud, shard)
    seen = plane.look()
    if seen.phase != Phase.READY:
        return False
    check_range("--worker", index, 0, len(seen.workers) - 1)
    workers, offset = Workers(plane, seen.workers, record.remote_folder), 0
    while True:
        more_to_come = follow and _activity(workers) in ("setting up", "running")
        while chunk := workers.read_log(index, offset):
            out.write(chunk)
            out.flush()
            offset += len(chunk)
            if len(chunk) < LOG_CHUNK_BYTES:
                break
        if not more_to_come:
            return True
        time.sleep(record.request.policy.poll_seconds)
