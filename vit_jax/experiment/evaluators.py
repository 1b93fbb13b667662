"""The hooks that a recipe asks for."""

from collections.abc import Callable
from typing import Any

from vit_jax import data
from vit_jax.evaluation import classification
from vit_jax.evaluation.forward import Forward
from vit_jax.evaluation.monitor import Monitor
from vit_jax.experiment.assembly import Assembly
from vit_jax.models import Classifier, create_backbone
from vit_jax.training.progress import Hook
from vit_jax.training.state import TrainState


def create_hooks(assembly: Assembly, source: data.Source) -> list[Hook]:
    hooks = []
    if "head" in assembly.learner.abstract_variables["params"] and assembly.recipe.evaluators.classify:
        hooks.append(Hook(_classifier(assembly, source), assembly.recipe.loop.eval_every))
    if assembly.recipe.monitor.queue_size:
        hooks.append(Hook(_monitor(assembly, source), assembly.recipe.monitor.every))
    return hooks


def _monitor(assembly: Assembly, source: data.Source) -> Monitor:
    spec, subject = assembly.recipe.monitor, assembly.subject
    return Monitor(
        create_backbone(subject.model, assembly.execution),
        source,
        subject.preprocessing,
        assembly.learner.mesh,
        queries=spec.queries,
        neighbours=spec.neighbours,
        temperature=spec.temperature,
    )


def on_held_out(source: data.Source, measure: Callable[[data.Split], dict[str, Any]]) -> dict[str, Any]:
    """Names the validation split's results "validation/", and the test split's (or else those) "eval/"."""
    results = {role: measure(source.splits[role]) for role in ("validation", "test") if role in source.splits}
    named = {
        "validation": results.get("validation", {}),
        "eval": results.get("test", results.get("validation", {})),
    }
    return {f"{prefix}/{key}": value for prefix, scores in named.items() for key, value in scores.items()}


def _forward(assembly: Assembly, function: Callable[..., dict[str, Any]]) -> Forward:
    recipe = assembly.recipe
    batch_size = recipe.evaluators.batch_size or min(
        recipe.microbatch_size or recipe.batch_size, recipe.batch_size
    )
    return Forward(function, assembly.subject.preprocessing, assembly.learner.mesh, batch_size)


def _classifier(assembly: Assembly, source: data.Source) -> Callable[..., dict[str, Any]]:
    model = Classifier(assembly.subject.model, source.num_classes, assembly.execution)
    forward = _forward(assembly, classification.prediction_function(model, assembly.recipe.objective.loss))

    def evaluate(state: TrainState, tick: Callable[[], None]) -> dict[str, Any]:
        return on_held_out(source, lambda split: classification.score(forward(state.variables, split, tick)))

    return evaluate
