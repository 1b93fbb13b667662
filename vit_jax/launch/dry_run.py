"""Every command that a launch would run, from the same builders that the supervisor uses."""

import shlex
from collections.abc import Sequence

from vit_jax.launch.bundle import Bundle
from vit_jax.launch.gcloud import Command, Gcloud
from vit_jax.launch.record import Record
from vit_jax.launch.request import Request
from vit_jax.launch.supervisor import shard_arguments
from vit_jax.launch.workers import Workers

TOKEN = "xxxxxxxx"


def steps(record: Record, shard: int) -> list[tuple[str, Sequence[Command]]]:
    plane = record.plane(Gcloud(), shard)
    workers = Workers(plane, plane.example_workers(), record.remote_folder)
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
        (
            "To stop: ask for a save, then insist",
            workers.signal_commands("TERM") + workers.signal_commands("KILL"),
        ),
        ("Delete the slice, after a preemption and at the end", plane.delete_commands()),
    ]


def describe(request: Request, bundle: Bundle) -> str:
    record, machines = Record(request, TOKEN, bundle.digest), request.machines
    size = sum(map(len, bundle.files.values()))
    lines = [
        f"# {request.name}: {machines.slices} x {machines.tpu}"
        f" ({machines.accelerator.num_devices} devices each),"
        f" {'spot' if machines.spot else 'on demand'}, in {machines.zone}.",
        f"# Nothing has been run. {TOKEN} stands for a random part of the name.",
    ]
    if not machines.project:
        lines += ["", "# Find the project, which every later command is given", "gcloud config get project"]
    for shard in range(request.shards):
        for title, commands in steps(record, shard):
            lines += ["", f"# {f'Shard {shard}: ' if request.shards > 1 else ''}{title}"]
            lines += [shlex.join(["gcloud", *command]) for command in commands]
    lines += ["", f"# The bundle holds {len(bundle.files)} files ({size / 2**20:.1f} MB), among them these."]
    if request.job.env:
        lines.append(f"# env.sh, not shown, sets {', '.join(request.job.env)}.")
    for name in ("setup.sh", "user-setup.sh", "job.sh"):
        if name in bundle.files:
            text = bundle.files[name].decode(errors="replace")
            lines += ["#", f"# {name}:", *(f"#   {line}".rstrip() for line in text.splitlines())]
    return "\n".join(lines)
