"""The same job as a GKE JobSet or a SkyPilot task, for those whose own scheduler does the supervising."""

import logging
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from vit_jax import outputs, storage
from vit_jax.errors import UserError
from vit_jax.launch.bundle import Bundle
from vit_jax.launch.guard import SAVE_SECONDS
from vit_jax.launch.request import Request
from vit_jax.launch.supervisor import shard_arguments

log = logging.getLogger(__name__)
Submission = tuple[dict[str, str], list[list[str]]]  # The files beside the bundle, and the commands to run.
_DOCKERFILE = """\
FROM python:{python}{variant}
WORKDIR /job
COPY setup.sh python-version requirements.txt constraints.txt ./
RUN {secret}UV_NO_CACHE=1 bash setup.sh --install-only
COPY . .
"""
_SECRET = "--mount=type=secret,id=env,target=/job/env.sh "  # There for one step, and in no layer.
_PRIVATE = ("env.sh", "jobset.yaml")  # Both hold the job's variables.
_HOST_NETWORK = {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}


def jobset(request: Request, shard: int, image: str) -> dict[str, Any]:
    machines, accelerator = request.machines, request.machines.accelerator
    nodes = {
        "cloud.google.com/gke-tpu-accelerator": accelerator.generation.gke_label,
        "cloud.google.com/gke-tpu-topology": accelerator.topology,
    }
    variables = {name: value for name, value in request.job.variables.items() if name != "VIT_JAX_PIP"}
    container = {
        "name": "vit-jax",
        "image": image,
        # exec, so that SIGTERM reaches the trainer. setup.sh has only the user's command left to run.
        "command": ["bash", "-c", f"bash setup.sh && exec {_job_line(request, shard)}"],
        # Kubernetes expands $(NAME) in a value, and reads $$ as $.
        "env": [{"name": name, "value": value.replace("$", "$$")} for name, value in variables.items()],
        "ports": [{"containerPort": port} for port in (8471, 8080, 8482)],  # TPU, multislice, JAX.
        "resources": {"limits": {"google.com/tpu": accelerator.chips_per_host}},
    }
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": int(SAVE_SECONDS),
        "nodeSelector": nodes | ({"cloud.google.com/gke-spot": "true"} if machines.spot else {}),
        # The host's network is faster between slices, but its pods bypass Workload Identity.
        **({"serviceAccountName": machines.service_account} if machines.service_account else _HOST_NETWORK),
        "containers": [container],
    }
    job = {
        "parallelism": accelerator.hosts,
        "completions": accelerator.hosts,
        "completionMode": "Indexed",
        "backoffLimit": 0,
        # These two fail the Job with the reason PodFailurePolicy, which restarts the set for free.
        "podFailurePolicy": {
            "rules": [
                {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [75]}},
            ]
        },
        "template": {"spec": pod},
    }
    free_restart = {
        "action": "RestartJobSetAndIgnoreMaxRestarts",
        "onJobFailureReasons": ["PodFailurePolicy"],
    }
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {
            "name": _name(request, shard),
            "annotations": {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"},
        },
        "spec": {
            "failurePolicy": {
                "maxRestarts": request.policy.max_failures - 1,
                "rules": [{"name": "preempted", **free_restart}],
            },
            "replicatedJobs": [
                {"name": "slice", "replicas": request.slices_per_shard, "template": {"spec": job}}
            ],
        },
    }


def skypilot_task(request: Request, shard: int, folder: Path) -> dict[str, Any]:
    machines, accelerator = request.machines, request.machines.accelerator
    places = [
        {"infra": f"gcp/{machines.in_zone(zone).region}/{zone}" if zone else "gcp"} for zone in machines.zones
    ]
    return {
        "name": _name(request, shard),
        "resources": {
            **({"ordered": places} if len(places) > 1 else places[0]),
            "accelerators": f"tpu-{accelerator.api_name}",
            "accelerator_args": {
                "runtime_version": machines.runtime or accelerator.generation.runtime_version
            },
            "use_spot": machines.spot,
            "job_recovery": {
                "max_restarts_on_errors": request.policy.max_failures - 1,
                "recover_on_exit_codes": [75],
            },
        },
        "workdir": str(folder),
        "setup": "bash setup.sh",
        "run": _job_line(request, shard),
    }


def for_jobset(request: Request, bundle: Bundle, folder: Path, image: str) -> Submission:
    """A Docker context and the manifest."""
    if not image:
        raise UserError("--emit=jobset needs --image, the name under which you will push the container.")
    if "@" in request.machines.service_account:
        raise UserError(
            "With --emit=jobset, --service_account is a Kubernetes service account, not an address."
        )
    if not request.machines.service_account and storage.is_remote(request.job.workdir):
        log.warning(
            "The pods will act as their nodes, which by default may only read buckets. Create the node pool "
            "with --scopes=cloud-platform, or give --service_account to use Workload Identity."
        )
    sets = [jobset(request, shard, image) for shard in range(request.shards)]
    job = request.job
    variant = "" if any("git+" in address for address in job.addresses) else "-slim"  # Which has no git.
    # Only the bundle goes in, whatever else is in the folder.
    wanted = sorted({name.partition("/")[0] for name in bundle.files} - {*_PRIVATE})
    texts = {
        "Dockerfile": _DOCKERFILE.format(
            python=job.python, variant=variant, secret=_SECRET if job.variables else ""
        ),
        ".dockerignore": "\n".join(["*", *(f"!{name}" for name in wanted), *_PRIVATE, ""]),
        "jobset.yaml": yaml.safe_dump_all(sets, sort_keys=False),
    }
    flags = [f"--secret=id=env,src={folder / 'env.sh'}"] if job.variables else []
    flags += ["--no-cache"] if job.addresses else []  # Docker's cache does not notice that a secret changed.
    return texts, [
        ["docker", "build", "--platform=linux/amd64", *flags, f"--tag={image}", str(folder)],
        ["docker", "push", image],
        ["kubectl", "apply", f"--filename={folder / 'jobset.yaml'}"],
    ]


def for_skypilot(request: Request, folder: Path) -> Submission:
    """A task for each shard."""
    if not request.machines.accelerator.generation.runtime_version:
        raise UserError(
            f"The SkyPilot task cannot ask for {request.machines.tpu}. Use --emit=jobset, or no --emit."
        )
    if request.slices_per_shard > 1:
        raise UserError("The SkyPilot task trains on one slice. For several, use --queued or --emit=jobset.")
    tasks = [skypilot_task(request, shard, folder) for shard in range(request.shards)]
    texts = {f"{task['name']}.sky.yaml": yaml.safe_dump(task, sort_keys=False) for task in tasks}
    return texts, [["sky", "jobs", "launch", "--detach-run", str(folder / name)] for name in texts]


def _job_line(request: Request, shard: int) -> str:
    return shlex.join(["bash", "job.sh", *shard_arguments(shard, request.shards)])


def _name(request: Request, shard: int) -> str:
    return f"{request.name}-s{shard}" if request.shards > 1 else request.name


# The folder that `--emit` writes.


_COMMAND, _FIRST = "emit", "job.sh"


def check_folder(out: str, *, overwrite: bool = False) -> Path:
    """Everything in the folder is sent to the workers, so it must be one of its own."""
    if not out:
        raise UserError("--emit needs --out, a new folder for the manifest and the code.")
    if storage.is_remote(out):
        raise UserError(f"Docker and SkyPilot read a local folder, so --out cannot be {out}.")
    folder = Path(storage.as_path(out))
    is_others = folder.is_dir() and any(path.name != outputs.HIDDEN for path in folder.iterdir())
    if is_others and not overwrite and not any(folder.glob(f"{outputs.HIDDEN}/{_COMMAND}-*")):
        raise UserError(f"--out={out} is not an empty folder. Name a new one, or pass --overwrite.")
    outputs.check_writable(storage.as_path(folder))
    return folder


def write_folder(folder: Path, bundle: Bundle, manifests: Mapping[str, str], overwrite: bool = False) -> None:
    files = bundle.files | {name: text.encode() for name, text in manifests.items()}
    modes = {name: 0o600 if name == "jobset.yaml" else bundle.mode(name) for name in files}
    present = [path.relative_to(folder) for path in folder.rglob("*")]
    stale = [path.as_posix() for path in present if path.parts[0] != outputs.HIDDEN]
    output = outputs.Output(_COMMAND, storage.as_path(folder), [_FIRST, *files], bundle.sources, overwrite)
    with output.locked():
        output.write(files, stale=stale, modes=modes)
