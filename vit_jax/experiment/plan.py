"""`plan`: what a config would cost on a TPU slice, from the step that `train` would run there.

The TPU compiler estimates it where libtpu is installed. Elsewhere its work is counted, for a rough figure.
"""

import dataclasses
import logging
import types
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from vit_jax import configs
from vit_jax.data.augment import on_device
from vit_jax.errors import UserError, check_choice
from vit_jax.experiment import description
from vit_jax.experiment.build import Run, abstract_run, with_a_length
from vit_jax.experiment.recipe import read_recipe
from vit_jax.models import Classifier
from vit_jax.planning import memory, rough
from vit_jax.planning.estimate import Estimate, Layout, cheapest_layout, estimate, largest_batch
from vit_jax.planning.slices import Slice, find_slice, has_compiler
from vit_jax.runtime import hardware
from vit_jax.training import sharding
from vit_jax.training.phases import Phase, with_own_steps
from vit_jax.training.step import Step
from vit_jax.trees import path_name

log = logging.getLogger(__name__)

_UNREAD_WEIGHTS = (
    "init_from was not read. Weights from PyTorch bring the exact GELU, which takes more memory; to plan with"
    " it, pass --config.model.gelu=erf, or --config.model.name=None to read them."
)


class _Planned(NamedTuple):
    run: Run
    estimates: dict[Step, Estimate]  # They end at the first that does not fit.
    deciding: Phase  # The one that does not fit, or else the one that needs the most memory.

    def estimate(self, phase: Phase | None = None) -> Estimate:
        return self.estimates[(phase or self.deciding).step]


def plan_training(config: Any, tpu: str, *, find_fit: bool = True, basis: str = "auto") -> dict[str, Any]:
    """What `vit-jax plan --json` prints. If the step does not fit, `suggestion` plans one that does."""
    target, basis = find_slice(tpu), _resolve(basis)
    config, knows_length = with_a_length(config)
    planned = _estimate_run(config, target, basis)
    report, result = _training_report(planned, knows_length, basis), planned.estimate()
    if result.fits or not find_fit:
        return report
    start, runs = _layout(planned.run), {}

    def trial(layout: Layout) -> Estimate | None:
        try:
            runs[layout] = _estimate_run(configs.load_config(config, layout.overrides()), target, basis)
        except UserError as error:
            log.info(f"Skipping {_flags(start, layout)}: {error}")
            return None
        return runs[layout].estimate()

    log.info(f"It needs {result.memory}, which does not fit. Searching for settings that do.")
    if not (found := cheapest_layout(start, result, trial)):
        return report | {"suggestion": None}
    layout, _ = found
    suggestion = _training_report(runs[layout], knows_length, basis)
    return report | {"suggestion": {"flags": _flags(start, layout), **suggestion}}


def plan_inference(
    config: Any, tpu: str, *, find_largest: bool = True, basis: str = "auto"
) -> dict[str, Any]:
    """The forward pass from uint8 pixels to logits, at the config's batch and at the largest that fits."""
    target, basis = find_slice(tpu), _resolve(basis)
    config, _ = with_a_length(configs.load_config(config, {"microbatch_size": None}))
    run = _build(config, target, basis)
    result = _estimate_forward(run, target, run.recipe.batch_size, basis)
    report = _report(run, result, 2.0 * run.macs, basis)
    if not find_largest:
        return report
    best = largest_batch(result, lambda n: _estimate_forward(run, target, n * target.num_devices, basis))
    return report | {"largest_batch": best and _report(run, best, 2.0 * run.macs, basis)}


def _resolve(basis: str) -> str:
    check_choice("basis", basis, ("auto", "compiler", "rough"))
    return basis if basis != "auto" else "compiler" if has_compiler() else "rough"


def _layout(run: Run) -> Layout:
    recipe = run.recipe
    microbatch_size = recipe.batch_size // run.task.microbatches
    return Layout(recipe.mesh.fsdp, recipe.mesh.tensor, recipe.execution.remat, microbatch_size)


def _flags(start: Layout, layout: Layout) -> str:
    changed = (item for item in layout.overrides().items() if item not in start.overrides().items())
    return " ".join(f"--config.{key}={value}" for key, value in changed)


def _build(config: Any, target: Slice, basis: str) -> Run:
    recipe = read_recipe(config)
    target.check_tensor(recipe.mesh.tensor)
    if basis == "compiler":
        return abstract_run(config, target.devices)
    recipe.microbatches(sharding.batch_shards(rough.mesh_of(recipe.mesh, target)))
    stand_in = types.SimpleNamespace(platform="tpu", device_kind=target.tpu.device_kinds[0])
    return abstract_run(config, traced_for=stand_in)


def _estimate_run(config: Any, target: Slice, basis: str) -> _Planned:
    run, estimates = _build(config, target, basis), {}
    distinct = sorted(with_own_steps(run.phases), key=lambda phase: -phase.flops_per_image)
    for phase in distinct:
        estimates[phase.step] = result = _estimate_step(run, phase.step, target, basis)
        if not result.fits:
            return _Planned(run, estimates, phase)
    return _Planned(run, estimates, max(distinct, key=lambda phase: estimates[phase.step].memory.total))


def _estimate_step(run: Run, step: Step, target: Slice, basis: str) -> Estimate:
    if basis == "rough":
        return rough.estimate_step(step, run.recipe.mesh, target)
    settings = ", ".join(f"{key}={value}" for key, value in _layout(run).overrides().items())
    log.info(f"Compiling for {target.name} with {settings}. The first time takes minutes.")
    inputs = memory.held_by(run.learner.abstract_state, step.abstract_batch)
    options = hardware.compiler_options(run.learner.mesh)
    return estimate(step.lower(), target, run.recipe.batch_size, inputs, options)


def _estimate_forward(run: Run, target: Slice, batch_size: int, basis: str) -> Estimate:
    task = run.task
    mesh = rough.mesh_of(run.recipe.mesh, target) if basis == "rough" else run.learner.mesh
    state, preprocessing = run.learner.abstract_state, task.preprocessing
    outputs = task.num_classes if "head" in state.params else 0
    model = Classifier(task.model, outputs, task.execution, run.recipe.predicts == "masks")
    shape = (batch_size, *preprocessing.size, preprocessing.channels)
    images = jax.ShapeDtypeStruct(shape, jnp.uint8, sharding=sharding.batch_sharding(mesh))

    def placed(path: Any, x: Any) -> jax.ShapeDtypeStruct:
        where = sharding.parameter_sharding(mesh, path_name(path), x.shape, rules=run.learner.tensor_axes)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where)

    shapes = jax.eval_shape(model.init, jax.random.key(0), jax.ShapeDtypeStruct(shape, jnp.float32))
    variables = jax.tree_util.tree_map_with_path(placed, shapes)
    forward = jax.jit(lambda variables, x: model.apply(variables, on_device.normalise(x, preprocessing)))
    if basis == "rough":
        dtype = run.task.execution.dtype
        return rough.estimate_forward(forward, variables, images, task.model, dtype, mesh, target)
    log.info(f"Compiling the forward pass for {target.name} at a batch of {batch_size:,}.")
    inputs = memory.Memory(memory.shard_bytes(variables), batch=memory.shard_bytes(images))
    return estimate(forward.lower(variables, images), target, batch_size, inputs)


def _training_report(planned: _Planned, knows_length: bool, basis: str) -> dict[str, Any]:
    """The step's figures are the deciding phase's. The hours are the whole run's."""
    run, deciding, result = planned.run, planned.deciding, planned.estimate()
    report = _report(run, result, deciding.flops_per_image, basis) | {"attention": deciding.attention}
    seconds = sum(p.steps * planned.estimate(p).step_seconds for p in run.phases) if result.fits else None
    hours = seconds / 3600 if seconds and knows_length else None
    if run.is_phased:
        report["phase"] = deciding.title
    if seconds and run.is_phased:
        rows = [_phase_row(phase, planned.estimate(phase), knows_length) for phase in run.phases]
        report |= {
            "phases": rows,
            "mean_images_per_second": run.task.total_steps * result.images / seconds,
            # The cheapest steps ask for images the fastest.
            "images_per_second_per_host": max(row["images_per_second"] for row in rows) / result.target.hosts,
        }
    return report | {
        "microbatch_size": _layout(run).microbatch_size,
        "remat": run.task.execution.remat,
        "views": len(deciding.objective.views),
        "total_steps": run.task.total_steps if knows_length else None,
        "hours": hours,
        "chip_hours": hours and hours * result.target.chips,
    }


def _phase_row(phase: Phase, result: Estimate, knows_length: bool) -> dict[str, Any]:
    total = phase.objective.task.total_steps
    return {
        "changes": phase.changes,
        "share": phase.steps / total,
        "attention": phase.attention,
        "hbm_bytes": result.memory.total,
        "images_per_second": result.images / result.step_seconds,
        "hours": phase.steps * result.step_seconds / 3600 if knows_length else None,
    }


def _report(run: Run, result: Estimate, flops_per_image: float, basis: str) -> dict[str, Any]:
    target, execution, recipe = result.target, run.task.execution, run.recipe
    report = {
        "basis": basis,
        "tpu": target.name,
        "chips": target.chips,
        "hosts": target.hosts,
        "model": description.model_name(run) or recipe.init_from,
        "batch_size": result.images,
        "mesh": dict(rough.mesh_of(recipe.mesh, target).shape),
        "dtype": execution.precision,
        **{name: getattr(execution, name) for name in ("attention", "scan")},
        "fits": result.fits,
        "hbm_bytes": result.memory.total,
        "hbm_capacity_bytes": target.tpu.hbm_bytes,
        "hbm_breakdown": dataclasses.asdict(result.memory),
    }
    if (cost := result.cost) is None:
        return report | dict.fromkeys(("cycles_per_image", "images_per_second", "mfu"))
    rate, peak = result.images / result.step_seconds, target.tpu.peak_flops * target.num_devices
    overlapped_cycles = max(cost.compute_cycles, cost.cycles("collective"))
    return report | {
        "cycles_per_image": result.cycles_per_image,
        "cycles_breakdown": {kind: result.per_image(cost.cycles(kind)) for kind in ("xla", "kernel", "copy")},
        "collective_cycles_per_image": result.per_image(cost.cycles("collective")),
        "collective_bytes": cost.traffic(),
        "step_seconds": result.step_seconds,
        "images_per_second": rate,
        "images_per_second_if_overlapped": result.images * target.tpu.clock_hz / overlapped_cycles,
        "images_per_second_per_host": rate / target.hosts,
        "mfu": rate * flops_per_image / peak,
        "costliest": [
            {"name": name, "cycles_per_image": result.per_image(n)} for name, n in cost.costliest(12)
        ],
        "caveats": [*cost.caveats, *([_UNREAD_WEIGHTS] if recipe.init_from and recipe.model_name else [])],
    }
