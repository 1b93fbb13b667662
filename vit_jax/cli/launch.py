"""`vit-jax launch`: start a run on Cloud TPU, or manage one by name."""

import argparse
import logging
import shlex
import sys
from typing import Any

from vit_jax.cli import flags, streams
from vit_jax.errors import UserError, check_choice
from vit_jax.launch import request as requests

log = logging.getLogger(__name__)

# Each action, and the flags that it takes. `start` takes those that are not for watching.
_WATCHING = {"status": {"json"}, "logs": {"follow", "worker", "shard"}}
_ACTIONS = {"start": set(), **_WATCHING, "stop": set(), "resume": {"detach", "max_hours"}, "delete": set()}
_GCLOUD_ONLY = (
    *("project", "api", "queued", "network", "subnetwork", "internal_ips", "create_flags"),
    *("keep", "allow_other_region"),
)
_SPELLINGS = dict(create_flags="create_flag", mounts="mount", overrides="config.KEY", dry_run="dry-run")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "vit-jax launch --config=C --workdir=gs://B/DIR --tpu=v5e-16 --zone=Z [--spot] [--dry-run] ...\n"
        "       vit-jax launch --benchmark --workdir=gs://B/DIR --tpu=v5e-16 --zone=Z ...\n"
        "       vit-jax launch status|logs|stop|resume|delete [NAME]"
    )
    parser.add_argument("action", nargs="?", default="start", help=f"{', '.join(_ACTIONS)} (default: start)")
    parser.add_argument(
        "launch", nargs="?", metavar="NAME", help="may be left out if there is only one launch"
    )
    flags.add_config(parser, required=False)
    add = parser.add_argument
    add("--workdir", help="where the run saves: gs://BUCKET/DIR")
    add("--name", help="the launch's name (default: the workdir's last part)")
    add("--dry-run", "--dry_run", action="store_true", help="check the config, print every command, run none")
    add("--benchmark", action="store_true", help="run `vit-jax benchmark` on the slice instead of training")
    add("--overwrite", action="store_true", help=f"{flags.OVERWRITE_HELP}: in the workdir, or else in --out")
    add("--detach", action="store_true", help="supervise in the background")

    add = parser.add_argument_group("machines").add_argument
    add("--tpu", help="the slice: v5e-16 and v6e-8 count chips; v4-32, v5p-128 and tpu7x-16 count cores")
    add("--zone", help="such as us-east5-a; or several to try in turn, with commas")
    add("--allow_other_region", action="store_true", help="pay to read data from a bucket in another region")
    add("--project", help="default: gcloud's")
    add("--spot", action="store_true", help="cheaper than on demand, and may be preempted")
    add("--queued", action="store_true", help="wait in the Cloud TPU API's queue for capacity")
    add("--slices", type=int, help="slices to train across, or to share a sweep's trials between")
    add("--api", help="tpu (the Cloud TPU API) or compute (an instance group; the default for tpu7x)")
    add("--runtime", help="the runtime version, or with --api=compute the image family")
    add("--network", help="the VPC network")
    add("--subnetwork", help="the subnetwork")
    add("--service_account", help="what the workers run as; it must be able to write to the workdir")
    add(
        "--internal_ips",
        action="store_true",
        help="no external addresses: launch from inside the network, and give the workers a NAT",
    )
    add(
        "--create_flag",
        dest="create_flags",
        action="append",
        metavar="FLAG",
        help="passed to gcloud's create command, as in --create_flag=--reserved (repeatable)",
    )

    add = parser.add_argument_group("workers").add_argument
    add("--python", help="3.11, 3.12 (the default) or 3.13")
    add("--include", action="append", metavar="PATH", help="send this file or folder too (repeatable)")
    add(
        "--pip",
        action="append",
        metavar="REQUIREMENT",
        help="install this too; an address is kept secret (repeatable)",
    )
    add("--env", action="append", metavar="NAME=VALUE", help="set this variable (repeatable)")
    add("--setup", metavar="COMMAND", help="a shell command to run on every worker before each attempt")
    add("--mount", dest="mounts", action="append", metavar="DIR", help="every worker has DIR (repeatable)")

    add = parser.add_argument_group("supervision").add_argument
    add(
        "--keep",
        action="store_true",
        help="keep the slices when the run ends, for the next launch of this name",
    )
    add("--max_hours", type=float, help="save and delete the slices this long after the launch starts")
    add("--max_failures", type=int, help="crashes without progress before giving up (default: 3)")
    add("--poll_seconds", type=float, help="between looks at the slice (default: 30)")

    add = parser.add_argument_group("other schedulers").add_argument
    add("--emit", help="jobset or skypilot: write the job to --out instead of running it")
    add("--out", help="a new folder, or that of an earlier --emit")
    add("--image", help="the JobSet's container image")

    add = parser.add_argument_group("status and logs").add_argument
    add("--follow", action="store_true", help="keep printing the log until the run ends")
    add("--worker", type=int, help="read this worker's own log; its number is not JAX's process index")
    add("--shard", type=int, help="which slice of a sweep (default: 0)")
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax.launch import lifecycle, record, watch
    from vit_jax.launch.gcloud import Gcloud

    check_choice("action", args.action, _ACTIONS)
    _refuse_idle_flags(args)
    if args.action == "start":
        return _start(args)
    name, gcloud = args.launch or args.name, Gcloud()
    if args.action == "status":
        launches = [watch.status(each, gcloud) for each in ([name] if name else record.names())]
        return flags.print_result(args, launches, "\n".join(map(watch.describe, launches)) or "No launches.")
    name = name or _only(record.names())
    if args.action == "logs":
        streams.exit_when_unread()
        watch.logs(
            name, gcloud, sys.stdout.buffer, shard=args.shard or 0, worker=args.worker, follow=args.follow
        )
    elif args.action == "resume":
        lifecycle.resume(name, gcloud, args.detach, args.max_hours)
    elif args.action == "stop":
        lifecycle.stop(name, gcloud)
    else:
        lifecycle.delete(name, gcloud)


def _start(args: argparse.Namespace) -> None:
    from vit_jax.launch import bundle, dry_run, forecast, lifecycle, manifests, own_code, preflight
    from vit_jax.launch.gcloud import Gcloud

    if args.benchmark:
        args.config = args.config or "benchmark"
    if missing := [f"--{flag}" for flag in ("config", "workdir", "tpu") if not getattr(args, flag)]:
        raise UserError(f"Starting a launch needs {' and '.join(missing)}. See `vit-jax launch --help`.")
    if args.emit is not None:
        check_choice("--emit", args.emit, ("jobset", "skypilot"))
        if args.max_hours is not None:
            raise UserError(
                f"--max_hours cannot be enforced with --emit={args.emit}, since the scheduler starts the job "
                "again after each preemption. Leave out one of the two."
            )
        folder = manifests.check_folder(args.out, overwrite=args.overwrite)
    request, runs = preflight.check_runs(_request(args))
    if not args.emit:
        request.check_for_gcloud()
    outlook = forecast.make(request, runs)  # First, since tracing may import more of the user's code.
    files = bundle.build(request.job, own_code.named_by(runs))
    buckets = [] if args.allow_other_region else preflight.data_buckets(request.job, runs)
    if args.dry_run:
        return print(dry_run.describe(request, files, str(outlook), buckets))
    for line in filter(None, [*files.listing(), outlook.summary]):
        log.info("%s", line)
    for warning in outlook.warnings:
        log.warning("%s", warning)
    if not args.emit:
        return lifecycle.start(request, files, Gcloud(), args.detach, buckets)
    if args.emit == "jobset":
        texts, commands = manifests.for_jobset(request, files, folder, args.image)
    else:
        texts, commands = manifests.for_skypilot(request, folder)
    manifests.write_folder(folder, files, texts, args.overwrite)
    print("\n".join(map(shlex.join, commands)))


def _request(args: argparse.Namespace) -> requests.Request:
    given = _given(args)
    if any("=" not in setting for setting in args.env or []):
        raise UserError("--env needs NAME=VALUE.")
    if args.emit:  # --overwrite is then for --out. A job must not take it for leave to clear its workdir.
        given.pop("overwrite", None)
    given["env"] = dict(setting.split("=", 1) for setting in args.env or [])

    def build(kind: Any) -> Any:
        return kind(**{key: value for key, value in given.items() if key in kind.__dataclass_fields__})

    name = args.launch or args.name or requests.default_name(args.workdir)
    return requests.Request(name, build(requests.Machines), build(requests.Job), build(requests.Policy))


def _given(args: argparse.Namespace) -> dict[str, Any]:
    return {key: value for key, value in vars(args).items() if value is not False and value not in (None, {})}


def _refuse_idle_flags(args: argparse.Namespace) -> None:
    """A flag that did nothing could cost money: `delete --dry-run` must not delete."""
    given = _given(args).keys() - {"action", "launch", "name"}
    where = f"`vit-jax launch {args.action}`"
    if args.action != "start":
        idle = given - _ACTIONS[args.action]
    else:
        unused = set().union(*_WATCHING.values())
        if args.emit:
            where = f"--emit={args.emit}"
            unused |= {*_GCLOUD_ONLY, "poll_seconds", "detach", "dry_run"}
            unused |= {"zone", "runtime"} if args.emit == "jobset" else {"image", "service_account"}
        else:
            where = "a launch without --emit"
            unused |= {"out", "image"}
        idle = given & unused
    if idle:
        names = ", ".join(f"--{_SPELLINGS.get(flag, flag)}" for flag in sorted(idle))
        raise UserError(
            f"{names} would have no effect on {where}. Leave {'them' if len(idle) > 1 else 'it'} out."
        )


def _only(names: list[str]) -> str:
    if len(names) != 1:
        raise UserError(f"Say which launch: {', '.join(names)}." if names else "There are no launches.")
    return names[0]
