"""What a run says about itself: at start-up, in its checkpoints and in summary.json."""

import dataclasses
import importlib.metadata
from typing import Any

import jax
import numpy as np

import vit_jax
from vit_jax import data, frequencies
from vit_jax.components import is_external
from vit_jax.data.sources import audit
from vit_jax.data.specs import Preprocessing
from vit_jax.experiment.build import Run
from vit_jax.frequencies import Frequencies
from vit_jax.models import counting
from vit_jax.runtime import stored_weights
from vit_jax.runtime.record import Decisions, Description, Inputs, Progress, RunRecord
from vit_jax.training.phases import flops_until
from vit_jax.trees import flatten


def versions() -> dict[str, str]:
    found = {"vit-jax": vit_jax.__version__}
    for name in ("jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", "numpy", "pillow"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def machine(run: Run) -> dict[str, Any]:
    """What decides a run's rounding. Hosts must agree on it."""
    mesh, execution = run.learner.mesh, run.task.execution
    return {
        "device": mesh.devices.flat[0].device_kind,
        "hosts": jax.process_count(),
        "mesh": "x".join(map(str, mesh.devices.shape)),
        "microbatches": run.task.microbatches,
        "dtype": execution.precision,
        **{name: getattr(execution, name) for name in ("attention", "remat", "scan")},
        **versions(),
    }


def frequencies_of(run: Run, source: data.Source) -> Frequencies | None:
    """None unless all of the run's checkpoints assume the same."""
    recipe, objective = run.recipe, run.learner.objective
    if recipe.predicts != "classes":
        return None
    counts, total = run.task.class_counts or audit.class_counts(source, "train"), source.splits["train"].count
    if counts is None or (
        source.multi_label and (recipe.loss != "sigmoid" or recipe.data.sampling != "uniform")
    ):
        return None
    counts = np.array(counts)
    drawn = counts / total if recipe.data.sampling == "uniform" else (counts > 0) / np.count_nonzero(counts)
    if (assumed := objective.assumed_frequencies(drawn)) is None:
        return None
    as_fitted = frequencies.equal(len(counts), recipe.loss == "sigmoid")
    if (recipe.fit_head or recipe.refit_head) and not np.allclose(assumed, as_fitted):
        return None
    return Frequencies.of(assumed, counts / total)


def weights_of(run: Run, source: data.Source) -> Description:
    objective, task = run.learner.objective, run.task
    # A user's classifier may have no `loss` key. Then the data decides, as it does in evaluation.
    by_data = task.multi_label and objective.classifies(objective.spec)
    return stored_weights.describe(
        task.model,
        task.preprocessing,
        objective.class_names,
        run.recipe.loss == "sigmoid" if run.recipe.loss else by_data,
        frequencies=frequencies_of(run, source),
        objective=run.recipe.values["objective"],
        kept_parts=objective.kept_parts,
        averaged=bool(run.learner.abstract_state.average),
        predicts=objective.predicts,
        units=task.units,
    )


def record_of(
    run: Run, decisions: Decisions, inputs: Inputs, better: dict[str, str], select_by: str | None
) -> RunRecord:
    """Of a run that has not taken a step yet."""
    recipe, task = run.recipe, run.task
    decisions = dataclasses.replace(
        decisions, loss=recipe.loss or "auto", pixel_range=task.preprocessing.pixel_range
    )
    if decisions.inherited:  # With the channels that the run has taken, so that it resumes with them.
        own = Preprocessing.from_dict(decisions.inherited.preprocessing)
        own = own.with_channels(task.preprocessing.channels)
        inherited = dataclasses.replace(decisions.inherited, preprocessing=dataclasses.asdict(own))
        decisions = dataclasses.replace(decisions, inherited=inherited)
    unused = list(recipe.unused_keys(task.model))
    return RunRecord(
        "train", recipe.values, unused, decisions, inputs, machine(run), better, select_by, Progress()
    )


def model_name(run: Run) -> str | None:
    family = run.task.model.family
    return family if is_external(family) else run.recipe.model_name


def _of_phases(run: Run) -> dict[str, str]:
    lines = [
        f"steps {phase.start + 1:,} to {phase.stop:,}: {phase.title};"
        f" {phase.flops_per_image / 1e9:.3g} GFLOPs per image"
        + (f", {phase.attention} attention" if phase.attention != run.task.execution.attention else "")
        for phase in run.phases
    ]
    total = flops_until(run.phases, run.task.total_steps)
    return {"phases": f"\n{'':<8}".join(lines), "compute": f"{total / 1e18:.3g} exaFLOPs in all"}


def opening(run: Run, source: data.Source) -> str:
    recipe, task, learner, execution = run.recipe, run.task, run.learner, run.task.execution
    model, (height, width) = task.model, recipe.image_size
    params = flatten(learner.abstract_variables["params"])
    frozen = counting.count_params([params[name] for name in learner.frozen])
    microbatches = learner.objective.task.microbatches
    lines = {
        "model": f"{model_name(run) or recipe.init_from} ({model.backbone.outline()})"
        f" at {height}x{width}, {counting.count_params(params):,} parameters"
        + (f", {frozen:,} frozen" if frozen else ""),
        "data": of_data(source, task.preprocessing),
        "devices": f"{learner.mesh.size} x {machine(run)['device']}"
        + f" on {jax.process_count()} hosts" * (jax.process_count() > 1)
        + f"; mesh {', '.join(f'{axis}={size}' for axis, size in learner.mesh.shape.items())};"
        f" {execution.precision}, {execution.attention} attention",
        "steps": f"{run.task.total_steps:,} of {recipe.batch_size:,} images"
        + (f" in {microbatches} microbatches" if microbatches > 1 else "")
        + f" ({run.task.total_steps * recipe.batch_size / source.splits['train'].count:.3g} epochs),"
        f" {recipe.objective.name}"
        + (
            f" with a {recipe.loss} loss"
            if recipe.loss and learner.objective.classifies(recipe.objective)
            else ""
        ),
        "rate": f"{recipe.optimizer.name} at {_peak_rates(run)},"
        f" {run.warmup_steps:,} warm-up step{'s' * (run.warmup_steps != 1)},"
        f" then {recipe.schedule.decay}",
    }
    if run.is_phased:
        lines |= _of_phases(run)
    lines |= learner.objective.describe()
    if (interval := recipe.loop.log_interval(run.task.total_steps)) != recipe.loop.log_every:
        lines["log"] = f"a row every {f'{interval:,} steps' if interval > 1 else 'step'}, as the run is short"
    return as_table(lines)


def as_table(lines: dict[str, str]) -> str:
    return "\n".join(f"{name:<8}{text}" for name, text in lines.items())


def of_data(source: data.Source, preprocessing: Preprocessing) -> str:
    splits = ", ".join(f"{split.count:,} {role}" for role, split in source.splits.items())
    classes = f"{source.num_classes:,} classes" if source.labelled else "no labels"
    if source.fields:
        classes = f"{classes}; " * source.labelled + f"fields: {', '.join(source.fields)}"
    notes = audit.understood(source, preprocessing.pixel_range)
    return f"\n{'data':<8}".join([f"{source.name}: {splits}; {classes}", *notes])


def cautions(run: Run) -> list[str]:
    """Settings that run, but are seldom meant."""
    task, objective = run.task, run.learner.objective
    found = task.preprocessing.cautions(task.model.unseen_edge(task.preprocessing.size))
    if task.multi_label and objective.classifies(objective.spec) and objective.spec.loss == "softmax":
        found.append(
            "The data has several labels per image, but objective.loss is softmax, so an image's labels share"
            " one probability. The sigmoid loss scores each by itself."
        )
    asked = (phase.changes.get("image_size") for phase in run.recipe.phases)
    sizes = {size for size in asked if isinstance(size, int | tuple)}  # A percentage gives whole patches.
    for size in sorted({x if isinstance(x, tuple) else (x, x) for x in sizes} - {task.preprocessing.size}):
        found += Preprocessing(size).cautions(task.model.unseen_edge(size))
    return found


def _peak_rates(run: Run) -> str:
    peak = run.recipe.optimizer.peak_rate(run.recipe.batch_size)
    only, *probes = (f"{peak * factor:.3g}" for factor in run.learner.rate_factors.values())
    return f"{', '.join(probes)} (a probe each)" if probes else only


def assumption(known: Frequencies | None, sigmoid: bool) -> str:
    return known.describe(sigmoid) if known else ""


def summary(run: Run, source: data.Source, record: RunRecord, row: dict[str, Any]) -> dict[str, Any]:
    """Its scores are those of the weights that the workdir opens as."""
    progress, selected = record.progress, {}
    if record.select_by and progress.best:
        scores = [name for name in row if name.startswith(("validation/", "eval/")) and name in progress.best]
        selected = {name: progress.best[name] for name in scores} | {
            "last": {name: row[name] for name in scores}
        }
    phases = [
        {
            "first_step": phase.start + 1,
            "last_step": phase.stop,
            "changes": phase.changes,
            "attention": phase.attention,
            "flops_per_image": phase.flops_per_image,
        }
        for phase in run.phases
    ]
    return {
        **row,
        **selected,
        "best": progress.best if record.select_by else None,
        "warnings": progress.warnings,
        "unused_keys": record.unused_keys,
        "data": audit.record(source, run.task.preprocessing.pixel_range, cautions(run)),
        "model": model_name(run),
        "params": counting.count_params(run.learner.abstract_variables["params"]),
        "train_examples": run.task.num_examples,
        "images_seen": row["step"] * run.recipe.batch_size,
        "exaflops": (progress.flops or 0) / 1e18,
        **({"phases": phases} if run.is_phased else {}),
        "seconds": progress.seconds,
        "better": record.better,
        "inputs": dataclasses.asdict(record.inputs),
        **({"fit": record.fit} if record.fit else {}),
        "frequencies": assumption(frequencies_of(run, source), run.recipe.loss == "sigmoid"),
    }
