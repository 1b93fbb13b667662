"""Finds the mistakes that would otherwise show only on machines that are being paid for."""

import dataclasses
import logging
import os
import posixpath
import re
import shlex
from collections.abc import Iterable
from typing import Any

import jax

from vit_jax import configs, experiment, storage
from vit_jax.data.sources.spec import is_path
from vit_jax.errors import UserError
from vit_jax.experiment import benchmark
from vit_jax.launch import bundle
from vit_jax.launch.request import Job, Request
from vit_jax.settings import schema
from vit_jax.studies import sweep
from vit_jax.weights.files import folders

log = logging.getLogger(__name__)
_WANDB = "wandb==0.32.0"  # Not in constraints.txt, all of which every worker installs.
_SOURCE_KEYS = ("data.source", "evaluators.fewshot_source")
_PATH_KEYS = (*_SOURCE_KEYS, "data.data_dir", "data.exclude")


def check_runs(request: Request) -> tuple[Request, list[Any]]:
    """The request, completed from its config, and the config of each run: one, or a sweep's trials."""
    request.check()
    job = request.job
    check_workdir(job)

    jax.config.update("jax_platforms", "cpu")  # This machine's own accelerator is not ours to take.
    config = configs.load_config(job.config, job.overrides)
    is_sweep = configs.is_sweep(config)
    if is_sweep and job.benchmark:
        raise UserError(
            f"--benchmark measures one run's step, but {job.config} is a sweep. Name a single run."
        )
    devices = request.machines.accelerator.num_devices * request.machines.slices
    if job.benchmark:
        config = configs.load_config(config, _as_benchmarked(job, config, devices))
    request = dataclasses.replace(request, job=dataclasses.replace(job, sweep=is_sweep))
    runs = [trial.config for trial in sweep.check(config)] if is_sweep else [config]
    if request.shards > len(runs):
        raise UserError(f"--slices={request.shards} is more than the sweep's {len(runs)} trials.")
    # `sweep.check` has built every model. What is left depends on the slice, through these keys alone.
    for run in {(run.batch_size, run.microbatch_size, str(run.mesh)): run for run in runs}.values():
        request.machines.accelerator.check_tensor(run.mesh.tensor)
        experiment.check(run, num_devices=request.machines.accelerator.num_devices * request.slices_per_shard)
    check_paths(job, runs)
    _warn_of_own_paths(job, runs)
    if not job.benchmark and any(run.wandb_project for run in runs):
        request = dataclasses.replace(request, job=_with_wandb(request.job))
    return request, runs


def _with_wandb(job: Job) -> Job:
    """Installs the client. This machine's API key is never sent, since the bundle is stored."""
    if "wandb" not in job.setup.lower() and not {"WANDB_API_KEY", "WANDB_MODE"} & job.env.keys():
        log.warning(
            "The workers get no Weights & Biases key from this machine, and without one they train but send"
            " nothing. Let them log in with --setup; see docs/cloud-tpu.md."
        )
    if any(re.match(r"wandb(?![\w.-])", requirement, re.IGNORECASE) for requirement in job.pip):
        return job
    return dataclasses.replace(job, pip=[*job.pip, _WANDB])


def _as_benchmarked(job: Job, config: Any, devices: int) -> dict[str, Any]:
    """Overrides that set aside what `vit-jax benchmark` chooses for itself, or can do without."""
    changes: dict[str, Any] = {"evaluators.fewshot": ()}
    if benchmark.picks_batch_size(job.config, job.overrides):
        changes["batch_size"] = devices
    if not benchmark.names_data(job.overrides):
        changes |= {"data.source": "synthetic", "data.data_dir": None, "data.exclude": None}
    if config.model.name:
        changes |= {"init_from": None, "keep_head": False}
    return changes


def check_workdir(job: Job) -> None:
    if job.workdir.rstrip("/") == "gs:":
        raise UserError("--workdir needs a bucket's name, as in gs://BUCKET/run.")
    if not storage.is_remote(job.workdir) and not _is_mounted(job.workdir, job):
        raise UserError(
            f"--workdir={job.workdir} would be lost with the slice. Use gs://BUCKET/PATH, or say with "
            "--mount=DIR that every worker has it on a shared disk."
        )


def check_paths(job: Job, runs: Iterable[Any]) -> None:
    """A path on this machine means nothing on a worker."""
    shipped = list(bundle.included(job))
    if data_dir := job.env.get("TFDS_DATA_DIR"):
        _check_path("--env=TFDS_DATA_DIR", data_dir, job, shipped)
    unprepared = set()
    for run in runs:
        if not run["data.source"]:
            raise UserError("This config needs your data: pass --config.data.source=gs://BUCKET/FOLDER.")
        for key in _PATH_KEYS:
            value = run[key]
            if not value or (key == "evaluators.fewshot_source" and not run["evaluators.fewshot"]):
                continue
            if key in _SOURCE_KEYS and value.startswith("tfds:"):
                if not run["data.data_dir"] and not data_dir:
                    unprepared.add(value.removeprefix("tfds:"))
            elif key not in _SOURCE_KEYS or is_path(value):
                _check_path(key, value, job, shipped)
        for key in schema.weights_keys(run):
            if not run[key].startswith(("hf:", "gs://")):
                _check_path(key, folders.parse_location(run[key]).path, job, shipped)
    if unprepared:
        raise _not_prepared(sorted(unprepared), job)


def data_buckets(job: Job, runs: Iterable[Any]) -> list[str]:
    """Those that are read again and again. Weights and lists are read once, and checkpoints are few."""
    paths = []
    for run in runs:
        keys = {key: value for key, value in schema.flat(run).items() if key.startswith("data.")}
        keys.pop("data.exclude", None)
        data_dir = keys.pop("data.data_dir", None) or job.env.get("TFDS_DATA_DIR")
        values = [*keys.values(), run["evaluators.fewshot"] and run["evaluators.fewshot_source"]]
        paths += [data_dir if str(value).startswith("tfds:") else value for value in values]
    return sorted({match[0] for path in paths if (match := re.match(r"gs://[^/]+", str(path)))})


def _warn_of_own_paths(job: Job, runs: Iterable[Any]) -> None:
    """Nothing says which of a user's keys are paths, so those that look like one get a warning."""
    own = {(key, run[key]) for run in runs for key in schema.keys(run).keys() - schema.keys().keys()}
    for key, value in sorted(own, key=str):
        if isinstance(value, str) and (os.path.isabs(value) or ("/" in value and os.path.exists(value))):
            try:
                _check_path(key, value, job, list(bundle.included(job)))
            except UserError as error:
                log.warning(str(error))


def _check_path(key: str, value: str, job: Job, shipped: list[str]) -> None:
    relative = os.path.normpath(value)
    is_shipped = any(name == relative or name.startswith(f"{relative}/") for name in shipped)
    if not storage.is_remote(value) and not is_shipped and not _is_mounted(value, job):
        raise UserError(
            f"{key}={value} will not exist on the workers. Copy it to gs://, ship it with --include "
            "and a relative path if it is small, or say with --mount=DIR that every worker has it."
        )


def _not_prepared(names: list[str], job: Job) -> UserError:
    bucket = re.match(r"gs://[^/]+", job.workdir)
    folder = f"{bucket[0] if bucket else 'gs://my-bucket'}/tfds"
    commands = [
        ["prepare", "IMAGENET_FOLDER", f"--out={folder}", "--name=imagenet2012"]
        if re.split("[/:]", name)[0] == "imagenet2012"
        else ["download", name, f"--data_dir={folder}"]
        for name in names
    ]
    listing = "".join(f"\n  {shlex.join(['vit-jax', 'data', *command])}" for command in commands)
    if any("prepare" in command for command in commands):
        listing += "\nIMAGENET_FOLDER holds ImageNet as you obtained it; see docs/imagenet.md."
    return UserError(
        f"The workers would not find {', '.join(f'tfds:{name}' for name in names)}: a run downloads no data, "
        f"and data.data_dir is not set. Put the data in a bucket once:{listing}\n"
        f"Then launch with {shlex.quote(f'--config.data.data_dir={folder}')}."
    )


def _is_mounted(path: str, job: Job) -> bool:
    inside = posixpath.normpath(path) + "/"
    return any(inside.startswith(posixpath.normpath(mount).rstrip("/") + "/") for mount in job.mounts)
