"""Finds the mistakes that would otherwise show only on machines that are being paid for."""

import dataclasses
import logging
import os
import posixpath
from collections.abc import Iterable
from typing import Any

from vit_jax import storage
from vit_jax.errors import UserError
from vit_jax.launch import bundle
from vit_jax.launch.request import Job, Request

log = logging.getLogger(__name__)

_SOURCE_KEYS = ("data.source", "evaluators.fewshot_source")
_PATH_KEYS = (*_SOURCE_KEYS, "data.data_dir", "data.exclude", "init_from")
_BUILT_IN_SOURCES = ("synthetic", "digits")


def check(request: Request) -> Request:
    """Returns the request, now knowing whether its config is a sweep."""
    request.check()
    job = request.job
    check_workdir(job)

    import jax

    from vit_jax import configs, experiment
    from vit_jax.studies import sweep

    jax.config.update("jax_platforms", "cpu")  # This machine's own accelerator is not ours to take.
    config = configs.load_config(job.config, job.overrides)
    is_sweep = configs.is_sweep(config)
    request = dataclasses.replace(request, job=dataclasses.replace(job, sweep=is_sweep))
    runs = [trial.config for trial in sweep.check(config)] if is_sweep else [config]
    if request.shards > len(runs):
        raise UserError(f"--slices={request.shards} is more than the sweep's {len(runs)} trials.")
    # `sweep.check` has built every model. What is left depends on the slice, through these keys alone.
    for run in {(run.batch_size, run.microbatch_size, str(run.mesh)): run for run in runs}.values():
        request.machines.accelerator.check_tensor(run.mesh.tensor)
        experiment.check(run, num_devices=request.machines.accelerator.num_devices * request.slices_per_shard)
    check_paths(job, runs)
    return request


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
    unprepared = set()
    for run in runs:
        if not run["data.source"]:
            raise UserError("This config needs your data: pass --config.data.source=gs://BUCKET/FOLDER.")
        for key in _PATH_KEYS:
            value = run[key]
            if not value or value.startswith(("gs://", "hf:")):
                continue
            if key in _SOURCE_KEYS and (value in _BUILT_IN_SOURCES or value.startswith("tfds:")):
                if value.startswith("tfds:") and not run["data.data_dir"] and "TFDS_DATA_DIR" not in job.env:
                    unprepared.add(value)
                continue
            relative = os.path.normpath(value)
            is_shipped = any(name == relative or name.startswith(f"{relative}/") for name in shipped)
            if not is_shipped and not _is_mounted(value, job):
                raise UserError(
                    f"{key}={value} will not exist on the workers. Copy it to gs://, ship it with --include "
                    "and a relative path if it is small, or say with --mount=DIR that every worker has it."
                )
    for source in sorted(unprepared):
        log.warning(
            "Every worker will download %s, again after each preemption. Prepare it once in a bucket and "
            "set --config.data.data_dir=gs://BUCKET/PATH.",
            source,
        )


def _is_mounted(path: str, job: Job) -> bool:
    inside = posixpath.normpath(path) + "/"
    return any(inside.startswith(posixpath.normpath(mount).rstrip("/") + "/") for mount in job.mounts)
