"""Every command that a launch would run, from the same builders that the supervisor uses."""

import shlex
from collections.abc import Sequence

from vit_jax import storage
from vit_jax.launch import guard, regions
from vit_jax.launch import record as records
from vit_jax.launch.bundle import Bundle
from vit_jax.launch.gcloud import Command, Gcloud
from vit_jax.launch.record import Record
from vit_jax.launch.request import Request
from vit_jax.launch.supervisor import shard_arguments
from vit_jax.launch.workers import Workers

TOKEN = "xxxxxxxx"


def steps(record: Record, shard: int) -> list[tuple[str, Sequence[Command]]]:
    plane = record.plane(Gcloud(), shard, zone="")
    workers = Workers(plane, plane.example_workers(), record.remote_folder, guard.terms(record, plane))
    shards = record.request.shards
    ranking = [("If it is the last shard to finish, rank the trials", workers.start_commands("run-2"))]
    return [
        ("Create the slice, and again after each preemption", plane.create_commands()),
        ("Look at it, in every round", plane.look_commands()),
        ("Register the SSH key", [workers.greet_command()]),
        ("Ship the bundle, to each worker", workers.ship_commands(0, str(record.archive))),
        ("Run setup.sh, detached", workers.start_commands("setup-1")),
        ("Run job.sh, detached", workers.start_commands("run-1", shard_arguments(shard, shards))),
        ("Follow the run, in every round", [*workers.report_commands(), workers.log_command(0, 0)]),
        *(ranking if shards > 1 else []),
        *([("Fetch the report", workers.output_commands())] if record.request.job.benchmark else []),
        (
            "To stop: ask for a save, then insist",
            workers.signal_commands("TERM") + workers.signal_commands("KILL"),
        ),
        ("Delete the slice, after a preemption and at the end", plane.delete_commands()),
    ]


def describe(request: Request, bundle: Bundle, forecast: str = "", buckets: Sequence[str] = ()) -> str:
    record, machines = Record(request, TOKEN, bundle.digest, records.now(), guarded=True), request.machines
    size = sum(map(len, bundle.files.values()))
    summary = [  # It is repeated at the end, since the commands fill several screens.
        f"# {request.name}: {machines.slices} x {machines.tpu}"
        f" ({machines.accelerator.num_devices} devices each),"
        f" {'spot' if machines.spot else 'on demand'}, in {' or else '.join(machines.zones)}.",
        *(f"# {line}" for line in forecast.splitlines()),
    ]
    lines = [*summary, f"# Nothing has been run. {TOKEN} stands for a random part of the name."]
    if len(machines.zones) > 1:
        lines.append("# The commands are shown for the first zone.")
    if not machines.project:
        lines += ["", "# Find the project, which every later command is given", "gcloud config get project"]
    if buckets:
        lines += ["", "# Check that the data is in the slice's region"]
        lines += [shlex.join(["gcloud", *regions.describe_bucket_command(bucket)]) for bucket in buckets]
    for shard in range(request.shards):
        for title, commands in steps(record, shard):
            lines += ["", f"# {f'Shard {shard}: ' if request.shards > 1 else ''}{title}"]
            lines += [shlex.join(["gcloud", *command]) for command in commands]
    lines += _self_deletion(record, size)
    lines += ["", f"# The bundle holds {len(bundle.files)} files ({size / 2**20:.1f} MB), among them these."]
    if request.job.variables:
        lines.append(f"# env.sh, which may hold secrets, sets {', '.join(request.job.variables)}.")
    for name in ("setup.sh", "job.sh"):
        lines += ["#", f"# {name}:", *_quoted(bundle.files[name].decode(errors="replace"))]
    if listing := bundle.listing():
        lines += ["", *(f"# {line}" for line in listing)]
    return "\n".join([*lines, "", *summary, "# Nothing has been run. Remove --dry-run to start."])


def _self_deletion(record: Record, bundle_bytes: int) -> list[str]:
    plane, lines = record.plane(Gcloud(), 0, zone=""), []
    if storage.is_remote(record.request.job.workdir):
        read = shlex.join(["gcloud", *guard.Notes(record, plane).read_command("worker-*.report")])
        lines += ["", "# If a slice has deleted itself, a supervisor that comes back reads its notes:"]
        lines += _quoted(read)
    if plane.boot_script:
        lines += ["", "# The startup script:", *_quoted(guard.boot_script(record, plane, bundle_bytes))]
    return lines


def _quoted(text: str) -> list[str]:
    return [f"#   {line}".rstrip() for line in text.splitlines()]
