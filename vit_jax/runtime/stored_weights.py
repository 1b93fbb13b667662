"""Reads a workdir or one of its checkpoints as weights, and hands anything else to the importers."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from vit_jax import faults, storage, weights
from vit_jax.components import Unavailable
from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError
from vit_jax.frequencies import Frequencies
from vit_jax.measures import Prediction, Units
from vit_jax.models import ModelSpec, lora
from vit_jax.runtime.record import Architecture, Checkpoint, Description
from vit_jax.runtime.workdir import Damaged, Workdir, is_checkpoint, not_ours, read_checkpoint, unreadable
from vit_jax.weights import importing
from vit_jax.weights.bundle import Adapters, Pretraining, Weights
from vit_jax.weights.files import folders

log = logging.getLogger(__name__)
_ATTEMPTS = 10


def run_of(location: storage.PathLike) -> Workdir | None:
    """The workdir, if `location` names one or one of its checkpoints, which may be gone by now."""
    if str(location).startswith("hf:"):
        return None
    workdir = Workdir(folders.split_step(location)[0])
    return Workdir.around(workdir.path) or (workdir if workdir.has_begun else None)


def checkpoint_of(weights: Weights) -> storage.Path | None:
    """The checkpoint that the weights came from, if they are a run's. The run may have deleted it."""
    if weights.origin.startswith("hf:"):
        return None
    origin = storage.as_path(weights.origin)
    return origin if run_of(str(origin)) or (origin.is_dir() and is_checkpoint(origin)) else None


def read_weights(
    location: storage.PathLike, num_heads: int | None = None, image_size: tuple[int, int] | None = None
) -> Weights:
    place = folders.parse_location(location)
    name, which = folders.split_step(place.path)
    if not name.startswith("hf:"):
        path = storage.as_path(name)
        if is_checkpoint(path) or ((around := Workdir.around(path)) and around.metrics.exists()):
            try:
                return importing.as_stated(_read(path), place)
            except Damaged as error:
                raise Damaged(f"{error}{_name_others(Workdir.around(path), path.name)}") from None
        if Workdir(path).has_begun:
            return importing.as_stated(_read_run(Workdir(path), which), place)
    return weights.read(str(location), num_heads=num_heads, image_size=image_size)


def describe(
    model: ModelSpec,
    preprocessing: Preprocessing,
    labels: Sequence[Any] | None,
    sigmoid: bool,
    *,
    frequencies: Frequencies | None = None,
    objective: dict[str, Any] | None = None,
    kept_parts: Sequence[str] = (),
    averaged: bool = False,
    predicts: Prediction = "classes",
    units: Units | None = None,
) -> Description:
    return Description(
        **vars(architecture(model, preprocessing)),
        labels=list(labels) if labels else None,
        sigmoid=sigmoid,
        frequencies=frequencies,
        objective=objective if objective and kept_parts else {},
        kept_parts=list(kept_parts),
        params="average" if averaged else "params",
        batch_stats="average_stats" if averaged else "objective/batch_stats",
        predicts=predicts,
        units=units,
    )


def architecture(model: ModelSpec, preprocessing: Preprocessing) -> Architecture:
    return Architecture(model.to_dict(), dataclasses.asdict(preprocessing))


def rebuild(stored: Architecture, path: storage.Path) -> tuple[ModelSpec, Preprocessing]:
    try:
        return ModelSpec.from_dict(stored.model), Preprocessing.from_dict(stored.preprocessing)
    except Unavailable:
        raise
    except (ValueError, TypeError) as error:
        raise not_ours(path, error) from None


def _read_run(workdir: Workdir, which: str) -> Weights:
    """Never another checkpoint than the one that the run reports: only `train` can make up for damage."""
    for _ in range(_ATTEMPTS):
        # First, so that a run which ends meanwhile is not suspected.
        reported = _reported_step(workdir, which)
        if not (steps := workdir.steps()):
            raise UserError(f"{workdir} has no checkpoint yet; let the run reach its first save.")
        step = steps[-1]
        try:
            step = _chosen_step(workdir, step, which) if reported is None else reported
            return _read(workdir.checkpoint(step))
        except Damaged as error:
            if max(workdir.steps(), default=0) <= steps[-1]:  # Otherwise the run has moved on.
                cure = " Repeating the run's command recovers it." * (step >= steps[-1])
                raise Damaged(f"{error}{cure}{_name_others(workdir, str(step))}") from None
    raise UserError(
        f"{workdir} is being trained, and {_ATTEMPTS} times its run deleted a checkpoint while it was being"
        " read. Wait for the run, or give it a higher keep_checkpoints or checkpoint_every."
    )


def _reported_step(workdir: Workdir, which: str) -> int | None:
    """Of a finished run. A later checkpoint is from a refit that was killed before it wrote its summary."""
    try:
        summary = storage.read_object(workdir.summary, step=int)
        if which != "last" and summary.get("best"):
            return storage.check_object(summary["best"], workdir.summary, step=int)["step"]
    except UserError as error:
        faults.check(error)
        return None
    return None if which == "best" else summary["step"]


def _chosen_step(workdir: Workdir, last_step: int, which: str) -> int:
    last = read_checkpoint(workdir.checkpoint(last_step))
    # A new best's row may not be in the log yet, while the earlier best is already deleted.
    if which == "last" or last.is_best:
        return last_step
    if (run := last.run) and run.select_by:
        for row in workdir.rows():  # A checkpoint is saved before its own step's score counts.
            if row["step"] == last_step and run.select_by in row:
                run.progress.select(row, run.select_by, run.better)
        if run.progress.best:
            return int(run.progress.best["step"])
    if which == "best":
        raise UserError(f"{workdir} has no best checkpoint; train with --config.keep_best=True.")
    return last_step


def _name_others(workdir: Workdir | None, but: str) -> str:
    if not workdir or not (steps := [str(step) for step in workdir.steps() if str(step) != but]):
        return ""
    return f" For other weights, give {workdir.checkpoints}/STEP with one of the steps {', '.join(steps)}."


def _read(path: storage.Path) -> Weights:
    from vit_jax.runtime import checkpoints  # Orbax is slow to import.

    checkpoint = read_checkpoint(path)
    if not (about := checkpoint.weights) or not any(
        f"{about.params}/backbone/" in x for x in checkpoint.arrays
    ):
        raise unreadable(path, "it lists no backbone")
    spec, preprocessing = rebuild(about, path)
    names = {"backbone": "backbone", "pre_logits": "pre_logits", _head_name(path, checkpoint): "head"}
    groups = [f"{about.params}/{name}" for name in (*names, *about.kept_parts)]
    arrays = checkpoints.read_arrays(path, [*groups, about.batch_stats])
    params = {names[name]: tree for name, tree in arrays[about.params].items() if name in names}
    kept = {name: tree for name, tree in arrays[about.params].items() if name in about.kept_parts}
    for name in about.batch_stats.split("/"):
        arrays = arrays.get(name, {})
    if about.units and "head" in params:
        params["head"] = about.units.absorb(params["head"])
    data = checkpoint.run.config["data"] if checkpoint.run and about.predicts == "masks" else {}
    adapters = None
    if spec.lora_rank:
        (params, factors), run = lora.split(params), checkpoint.run
        base = run and (run.fitted_from[0] if run.fitted_from else run.config["init_from"])
        adapters, params = Adapters(base or "", factors), lora.merged(params, factors)
        spec = spec.without_adapters()
    return Weights(
        spec=spec if "pre_logits" in params else spec.replace(pre_logits=0),
        params=params,
        preprocessing=preprocessing,
        batch_stats=arrays,
        labels=tuple(about.labels) if about.labels and "head" in params else None,
        sigmoid=about.sigmoid,
        regression=about.predicts == "numbers",
        segmentation=about.predicts == "masks",
        mask_keys={key: data[key] for key in ("mask_key", "mask_ignore") if key in data},
        frequencies=about.frequencies if "head" in params else None,
        origin=str(path),
        pretraining=Pretraining(about.objective, kept) if kept else None,
        seen=checkpoints.read_seen(path),
        adapters=adapters,
    )


def _head_name(path: storage.Path, checkpoint: Checkpoint) -> str:
    """A linear probe with several rates has a head for each, and validation data has chosen one."""
    if not any(name.startswith("params/probe_") for name in checkpoint.arrays):
        return "head"
    workdir = Workdir(path.parent.parent)
    rows = [row for row in workdir.rows() if row["step"] <= checkpoint.step]
    if chosen := [row["validation/probe"] for row in rows if "validation/probe" in row]:
        return f"probe_{chosen[-1]}"
    log.warning(
        f"{path} has a head for each of several rates, and no {workdir.metrics} says which was chosen, so"
        " only its backbone is loaded. Keep the whole workdir, or export from it."
    )
    return "head"
