"""Builds a run from a recipe. Training, checking, planning and measuring all take this one path."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from vit_jax import configs, data, precision
from vit_jax.components import is_external
from vit_jax.data import fields
from vit_jax.data.specs import Preprocessing
from vit_jax.data.splits import numbered_classes
from vit_jax.errors import UserError
from vit_jax.experiment import phasing
from vit_jax.experiment.recipe import Recipe, read_recipe
from vit_jax.measures import Units
from vit_jax.models import Execution, ModelSpec, counting
from vit_jax.objectives import Objective, Task, objective_class
from vit_jax.runtime import hosts, stored_weights
from vit_jax.runtime.record import Decisions, settle
from vit_jax.settings import schema
from vit_jax.settings.phases import blamed
from vit_jax.training import kernel_choice, phases, schedules, sharding
from vit_jax.training.phases import Phase
from vit_jax.training.step import Learner, Step
from vit_jax.weights import Weights

_IMAGES_FOR_UNITS = 10_000


@dataclasses.dataclass(frozen=True)
class Run:
    recipe: Recipe
    learner: Learner  # With the config's own values, which evaluation always has.
    phases: Sequence[Phase]  # One or more.
    warmup_steps: int
    decisions: Decisions

    @property
    def task(self) -> Task:
        return self.learner.objective.task

    @property
    def is_phased(self) -> bool:
        return any(phase.changes for phase in self.phases)

    @property
    def unchanged(self) -> Phase:
        """The whole run as it would be with the config's own values."""
        return Phase(0, self.task.total_steps, self.learner.objective, self.learner.step)

    @property
    def macs(self) -> int:
        """Of one forward pass of one image."""
        preprocessing = self.task.preprocessing
        return counting.measure(self.task.model, preprocessing.size, preprocessing.channels, 0).macs


def build(
    recipe: Recipe,
    facts: Task,
    mesh: Mesh,
    decisions: Decisions = Decisions(),  # noqa: B008
    *,
    verify: bool = False,
    device: Any = None,
) -> Run:
    """`facts` are those of the model and the data. How they are run is settled here.

    With `verify`, every host must call this, and an automatic kernel is checked at each shape that it meets.
    With `device`, the step is traced as it would be for that device, and is never run.
    """
    recipe, spec = recipe.with_default_loss(facts.multi_label), recipe.execution
    chosen_for = device or mesh.devices.flat[0]
    asked = "auto" if spec.dtype == "fastest" else precision.choose_dtype(spec.dtype, chosen_for)
    dtype = settle(asked, decisions.dtype, lambda: _fastest_dtype(chosen_for, verify))
    plain = Execution(
        dtype, remat=spec.remat, scan=spec.scan, mesh=mesh, traced_for=device and device.platform
    )
    task = dataclasses.replace(
        facts, execution=plain, microbatches=recipe.microbatches(sharding.batch_shards(mesh))
    )

    def objective(task: Task, attention: str) -> Objective:
        execution = dataclasses.replace(plain, attention=attention)
        return objective_class(recipe.objective.name)(
            recipe.objective, dataclasses.replace(task, execution=execution)
        )

    def attention(task: Task, size: tuple[int, int], changes: str, checked: Task | None = None) -> str:
        decided = "plain" if changes in decisions.plain_attention else "auto"
        requested = settle(spec.attention, decided, lambda: "auto")
        if checked and requested != "plain" and _covers(checked, task):
            return checked.execution.attention
        return kernel_choice.choose_attention(
            requested, task.model, size, plain, verify=verify, device=device
        )

    own = objective(task, attention(task, task.preprocessing.size, ""))
    if verify and spec.attention == "auto" and own.task.execution.attention != "plain":
        others = {(each.model, each.size): None for each in own.passes}
        others.pop((task.model, task.preprocessing.size), None)
        own = own if kernel_choice.holds_for(own.task.execution, others) else objective(task, "plain")

    warmup_steps = schedules.warmup_length(recipe.schedule, *recipe.steps(task.num_examples))
    queue_size = recipe.monitor.queue_size
    learner = Learner(
        own,
        recipe.optimizer,
        recipe.schedule,
        mesh,
        recipe.batch_size,
        warmup_steps=warmup_steps,
        shard_optimizer=recipe.mesh.shard_optimizer,
        queue_size=min(queue_size, task.num_examples or queue_size),
        watch_gradients=recipe.monitor.gradients,
    )

    steps, found = [learner.step], []
    for start, stop, changed, changes in phasing.spans(recipe, task):
        used, step = own, learner.step
        if changed != task:
            with blamed(changes):
                used = objective(changed, "plain")
                if shared := [each for each in steps if phasing.same_on_devices(used, each.objective)]:
                    step, used = shared[0], objective(changed, shared[0].objective.task.execution.attention)
                else:
                    used = objective(changed, attention(changed, changed.view_size, changes, own.task))
                    steps.append(step := Step(learner, used))
                for view in used.views:
                    view.check_size(changed.preprocessing)
        found.append(Phase(start, stop, used, step, changes))

    paths = {"": own.task.execution.attention} | {phase.changes: phase.attention for phase in found}
    decisions = dataclasses.replace(
        decisions,
        dtype="float32" if asked == "auto" and dtype == "float32" else "auto",
        plain_attention=tuple(changes for changes, path in paths.items() if path == "plain"),
    )
    return Run(recipe, learner, found, warmup_steps, decisions)


def _fastest_dtype(device: Any, on_every_host: bool) -> str:
    dtype = precision.choose_dtype("fastest", device)
    hosts_differ = on_every_host and len(set(hosts.gather(dtype))) > 1
    return "float32" if hosts_differ else dtype


def _covers(checked: Task, task: Task) -> bool:
    """Whether the attention path that was chosen and checked for one task serves another too."""
    known = kernel_choice.cases_of(checked.model, checked.preprocessing.size)
    cases = kernel_choice.cases_of(task.model, task.view_size)
    return all(case in known for case in cases) and (
        not cases or task.model.attention_dropout == checked.model.attention_dropout
    )


def facts_of(
    recipe: Recipe, model: ModelSpec, preprocessing: Preprocessing, source: data.Source | None = None
) -> Task:
    """Without a `source`, the data is taken to be as in `abstract_run`."""
    spec = recipe.data
    examples: int | None
    if source:
        classes, multi_label, examples = source.num_classes, source.multi_label, source.splits["train"].count
        is_counted = objective_class(recipe.objective.name).needs_class_counts(recipe.objective)
        counts = data.class_counts(source.splits["train"], classes) if is_counted else None
    else:
        listed = recipe.values["objective"]["class_weights"]
        classes = spec.num_classes or (len(listed) if isinstance(listed, list) else 0) or 1000
        multi_label = bool(spec.multi_label)
        examples = spec.num_examples and max(1, round(spec.num_examples * spec.fraction))
        counts = (max(1, (examples or 0) // classes),) * classes
    keys, units = fields.target_keys(spec), None
    known = source.fields if source else fields.assumed(spec, numbered_classes(spec.num_classes or 2))
    names = recipe.output_names(known, source.class_names if source else ())
    if recipe.predicts != "classes":
        classes = len(names)
    if source and recipe.predicts == "numbers":
        train = source.splits["train"]
        units = Units.of(train.sample(0, min(train.count, _IMAGES_FOR_UNITS)).targets(keys))
    return Task(
        model,
        Execution(),
        preprocessing,
        recipe.augment,
        classes,
        multi_label,
        total_steps=recipe.steps(examples)[0],
        batch_size=recipe.batch_size,
        num_examples=examples,
        class_counts=counts,
        class_names=names if source else None,
        fields=known,
        target_keys=keys,
        units=units,
    )


def abstract_run(config: Any, devices: Sequence[Any] | None = None, *, traced_for: Any = None) -> Run:
    """What `train` would run on `devices`, made without the data; `.learner.step.lower()` traces the step.

    The data is taken to be as `data.num_classes`, `data.channels` and `data.num_examples` say; if they
    are unset, to be 1,000 classes of RGB. Its classes are taken to be equally common. Weights are read only
    if no model is named. With a device in `traced_for`, the run is on one CPU, and is never run.
    """
    recipe = read_recipe(config)
    mesh = _one_cpu() if traced_for else sharding.create_mesh(recipe.mesh, devices)
    return build(recipe, _assumed_facts(recipe), mesh, device=traced_for)


def training_flops(config: Any) -> float:
    """Of the whole run, over all its phases. The data is taken to be as in `abstract_run`."""
    run = _on_one_cpu(read_recipe(config))
    return phases.flops_until(run.phases, run.task.total_steps)


def _assumed_facts(recipe: Recipe) -> Task:
    pretrained = None if recipe.model_name else read_initial_weights(recipe).spec
    return facts_of(recipe, recipe.model(pretrained), recipe.preprocessing(recipe.data.channels or 3))


def read_initial_weights(recipe: Recipe) -> Weights:
    heads = recipe.model_changes.get("num_heads")  # Some files do not say.
    return stored_weights.read_weights(recipe.init_from or "", heads, recipe.image_size)


def with_attention(recipe: Recipe, path: str) -> Recipe:
    return dataclasses.replace(recipe, execution=dataclasses.replace(recipe.execution, attention=path))


def _on_one_cpu(recipe: Recipe) -> Run:
    """The kernel's choice waits for the real devices."""
    return build(with_attention(recipe, "plain"), _assumed_facts(recipe), _one_cpu())


def _one_cpu() -> Mesh:
    return sharding.create_mesh(devices=jax.local_devices(backend="cpu")[:1])


def with_a_length(config: Any) -> tuple[Any, bool]:
    """A run in epochs of data of unknown size has no length, but its step costs the same at any."""
    recipe = read_recipe(config)
    try:
        recipe.steps(recipe.data.num_examples)
    except UserError:
        return configs.load_config(config, {"data.num_examples": 1000 * recipe.batch_size}), bool(
            recipe.total_steps
        )
    return config, True


def check(config: Any, num_devices: int | None = None) -> None:
    """Raises `UserError` for any mistake that shows without the data, the weights or the devices."""
    recipe = read_recipe(config)
    shape = recipe.mesh.shape(num_devices) if num_devices else (1, recipe.mesh.fsdp, recipe.mesh.tensor)
    recipe.microbatches(shape[0] * shape[1])
    if recipe.model_name and not schema.objective_weights_keys(configs.load_config(config)):
        # The length waits for the real data.
        examples = recipe.data.num_examples or recipe.batch_size
        recipe = dataclasses.replace(recipe, data=recipe.data.replace(num_examples=examples))
        if recipe.phases:  # Long enough for each to have steps.
            recipe = dataclasses.replace(recipe, total_steps=10**6, epochs=recipe.epochs or 1)
        run = _on_one_cpu(recipe)
        if recipe.phases and (is_external(recipe.objective.name) or is_external(run.task.model.family)):
            # Only a trace shows what users' code makes of a phase.
            for phase in phases.with_own_steps(run.phases):
                phases.trace(phase, run.learner.abstract_state, phase.step.abstract_batch)
