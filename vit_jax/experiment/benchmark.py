"""`benchmark`: measures a config's train step, input pipeline and checkpoints on the devices at hand."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

import jax

from vit_jax import configs, data, logs, outputs, storage
from vit_jax.data import parallel
from vit_jax.errors import RunFailed, UserError, check_range
from vit_jax.experiment import description, inputs
from vit_jax.experiment.build import Run, abstract_run, build, with_a_length, with_attention
from vit_jax.experiment.phase_input import PhaseInput
from vit_jax.experiment.recipe import read_recipe
from vit_jax.objectives import objective_class
from vit_jax.planning import memory
from vit_jax.runtime import compilation, hardware, hosts
from vit_jax.training import kernel_choice, timing
from vit_jax.training.phases import Phase

log = logging.getLogger(__name__)

_IMAGES_PER_ACCELERATOR = 64
_IMAGES_ON_A_CPU = 8


def usual_batch_size() -> int:
    """Enough to keep each device busy, and little enough for ViT-B/16 to fit any of them."""
    devices = jax.device_count()
    if jax.default_backend() == "cpu":
        return -(-_IMAGES_ON_A_CPU // devices) * devices
    return _IMAGES_PER_ACCELERATOR * devices


def picks_batch_size(config_name: str, overrides: Mapping[str, Any]) -> bool:
    """The `benchmark` config's own batch suits four TPU chips, and not every machine."""
    is_unset = not overrides.keys() & {"batch_size", "microbatch_size"}
    return config_name.partition(":")[0] == "benchmark" and is_unset


def names_data(overrides: Mapping[str, Any]) -> bool:
    return bool(overrides.keys() & {"data.source", "data.data_dir"})


def benchmark(
    config: Any,
    workdir: storage.PathLike | None = None,
    *,
    seconds: float = 10.0,
    needs_data: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """What `vit-jax benchmark --json` prints. Each measurement lasts about `seconds`.

    If the config's source cannot be opened, the report says why, unless `needs_data` makes that an error.
    """
    logs.show()
    check_range("--seconds", seconds, 0.001, 3600)
    folder = storage.as_path(workdir) if workdir else None
    output = folder and outputs.Output("benchmark", folder, ["benchmark.json"], (), overwrite, "--workdir")
    if output:
        hosts.on_lead(lambda: bool(output.check()))
    config, _ = with_a_length(configs.load_config(config))
    hosts.check_same(inputs.flat(read_recipe(config).values) | description.versions())
    source, no_input = _open_source(config, needs_data)
    if source:
        facts = {f"data.{key}": getattr(source, key) for key in ("num_classes", "channels", "multi_label")}
        config = configs.load_config(config, facts)
    chosen = abstract_run(config)
    chosen.recipe.check_unused_keys(chosen.task.model)

    with contextlib.ExitStack() as stack:
        stack.enter_context(compilation.without_cache())  # So that the compile time is a first run's.
        if output:
            hosts.on_lead(lambda: bool(stack.enter_context(output.locked())))
        scratch = stack.enter_context(timing.scratch_folder(folder)) if folder else None
        report = _steps(chosen, seconds)
        report["input"] = _input(chosen, chosen.unchanged, source, report, seconds) if source else no_input
        if chosen.is_phased:
            report |= _phases(chosen, source, report, seconds)
        report["checkpoint"] = None
        if scratch:
            log.info("Saving and restoring a checkpoint...")
            report["checkpoint"] = timing.time_checkpoint(chosen.learner, scratch)
        if output:
            hosts.on_lead(lambda: output.write({output.path.name: storage.json_bytes(report)}))
    return report


def _open_source(config: Any, needs_data: bool) -> tuple[data.Source | None, dict[str, str] | None]:
    """The source, or else what to report in place of its speed."""
    recipe, source, problem = read_recipe(config), None, None
    if recipe.data.source in ("", "synthetic"):
        return None, None
    try:
        need_labels = objective_class(recipe.objective.name).reads_labels(recipe.objective)
        source = data.open_source(recipe.data, image_size=recipe.image_size, need_labels=need_labels)
        if "train" not in source.splits:
            raise UserError(f"{recipe.data.source} has no training split.")
    except (UserError, ImportError) as error:
        problem = str(error)
    if not (problem := next(filter(None, hosts.gather(problem)), None)):
        return source, None
    if needs_data:
        raise hosts.SharedUserError(problem)
    return None, {"source": recipe.data.source, "error": problem}


def _steps(chosen: Run, seconds: float) -> dict[str, Any]:
    recipe, execution = chosen.recipe, chosen.task.execution
    obstacles = kernel_choice.paths_here(chosen.task.model, recipe.image_size, execution)
    paths = [
        {"attention": path, "error": f"cannot run: {obstacle}"} if obstacle else _step(chosen, path, seconds)
        for path, obstacle in obstacles.items()
    ]
    if not (sound := [path for path in paths if "error" not in path]):
        raise RunFailed("\n".join(f"With {path['attention']} attention: {path['error']}" for path in paths))
    best = max(sound, key=lambda path: path["images_per_second"])
    settings = {"execution.attention": best["attention"], "execution.dtype": execution.precision}
    return {
        "basis": "measured",
        "model": description.model_name(chosen) or recipe.init_from,
        "objective": recipe.objective.name,
        "image_size": list(recipe.image_size),
        "batch_size": recipe.batch_size,
        "devices": chosen.learner.mesh.size,
        "machine": description.machine(chosen) | {"attention": best["attention"], "cores": parallel.cores()},
        **best,
        "flags": " ".join(f"--config.{key}={value}" for key, value in settings.items()),
        "paths": paths,
    }


def _step(chosen: Run, path: str, seconds: float) -> dict[str, Any]:
    """One attention path's figures. With an "error", it is not one to train with."""
    run = build(with_attention(chosen.recipe, path), chosen.task, chosen.learner.mesh)
    learner, execution, row = run.learner, run.task.execution, dict[str, Any](attention=path, distance=None)
    if path != "plain":
        log.info(f"Comparing the {path} kernel with the plain path...")
        row["distance"], fault = kernel_choice.check(execution, chosen.task.model, chosen.recipe.image_size)
        if fault:
            row["error"] = fault
        if row["distance"] is None:
            return row
    log.info(f"Compiling and timing the step with {path} attention...")
    try:
        row |= timing.time_step(learner.step, seconds)
    except (jax.errors.JaxRuntimeError, ValueError, RunFailed) as error:
        if memory.is_out_of_memory(error):
            return row | {"error": memory.explain(str(error), learner.step)}
        if path == "plain":
            raise
        return row | {"error": kernel_choice.failure(error)}
    peak = hardware.peak_flops(learner.mesh.devices.flat[0])
    return row | {
        "mfu": peak and row["images_per_second"] * run.unchanged.flops_per_image / (peak * learner.mesh.size)
    }


def _phases(chosen: Run, source: data.Source | None, own: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Each phase's step and input. `own` has those of the config's own values, on the fastest path."""
    recipe = with_attention(chosen.recipe, "plain") if own["attention"] == "plain" else chosen.recipe
    run = build(recipe, chosen.task, chosen.learner.mesh, verify=True)
    timed, rows = {run.learner.step: own}, list[dict[str, Any]]()
    for phase in run.phases:
        if phase.step not in timed:
            log.info(f"Compiling and timing the step with {phase.title}...")
            with memory.out_of_memory_explained(phase.step):
                timed[phase.step] = timing.time_step(phase.step, seconds)
        step = timed[phase.step]
        row = {"changes": phase.changes, "share": phase.steps / run.task.total_steps}
        row["attention"] = phase.attention
        row |= {name: step[name] for name in ("images_per_second", "memory_bytes", "compile_seconds")}
        row["input"] = _input(run, phase, source, step, seconds) if source and phase.changes else own["input"]
        rows.append(row)
    mean = 1 / sum(row["share"] / row["images_per_second"] for row in rows)
    return {"phases": rows, "mean_images_per_second": mean}


def _input(
    run: Run, phase: Phase, source: data.Source, step: dict[str, Any], seconds: float
) -> dict[str, Any]:
    log.info(f"Timing the input pipeline on {source.name}...")
    pipeline = PhaseInput.of(run, source.splits["train"], run.recipe.data.shuffle)
    try:
        found = timing.time_input(lambda: pipeline.batches(phase, 0), run.recipe.batch_size, seconds)
    except ImportError as error:  # Decoding needs TensorFlow, and the step's figures are still worth having.
        return {"source": source.name, "error": str(error)}
    is_slower = found["images_per_second"] < step["images_per_second"]
    return {"source": source.name, **found, "bottleneck": "input" if is_slower else "step"}
