"""The hooks that a recipe asks for."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vit_jax import data
from vit_jax.errors import UserError
from vit_jax.evaluation import classification, fewshot, knn, probes
from vit_jax.evaluation.forward import Forward, Rows, feature_function
from vit_jax.evaluation.monitor import Monitor
from vit_jax.experiment.assembly import Assembly
from vit_jax.models import Classifier, create_backbone
from vit_jax.objectives.linear_probe import LinearProbe
from vit_jax.runtime import hosts
from vit_jax.training.loop_spec import Evaluator, Hook
from vit_jax.training.state import TrainState

log = logging.getLogger(__name__)
Tick = Callable[[], None]


def create_hooks(assembly: Assembly, source: data.Source) -> list[Hook]:
    spec, objective = assembly.recipe.evaluators, assembly.learner.objective
    scores = ("accuracy", "top5", "loss", "count")
    evaluators: list[tuple[Evaluator, Sequence[str]]] = []  # Each with the numbers that it gives.
    if isinstance(objective, LinearProbe) and len(objective.heads) > 1:
        evaluators.append((_probes(assembly, source, objective), (*scores, "probe", "probe_rate")))
    elif "head" in assembly.learner.abstract_variables["params"] and spec.classify:
        evaluators.append((_classifier(assembly, source), scores))
    if set(objective.gradient_factors.values()) - {1} and assembly.recipe.optimizer.name != "sgd":
        log.warning(
            f"objective.rate_factors scales the gradient, which {assembly.recipe.optimizer.name} undoes."
            " Set optimizer.learning_rate to the rate that you want, or use optimizer.name=sgd."
        )
    if spec.knn:
        evaluators.append((_knn(assembly, source), ["knn"]))
    if spec.fewshot:
        evaluators.append((_fewshot(assembly, source), [f"fewshot_{shots}" for shots in spec.fewshot]))
    hooks = [
        Hook(evaluator, assembly.recipe.loop.eval_every, tuple(f"validation/{name}" for name in names))
        for evaluator, names in evaluators
    ]
    if assembly.recipe.monitor.queue_size:
        hooks.append(Hook(_monitor(assembly, source), assembly.recipe.monitor.every, ()))
    assembly.recipe.loop.check_select_by(hooks)
    return hooks


def _held_out(source: data.Source) -> dict[str, data.Split]:
    return {role: split for role, split in source.splits.items() if role != "train"}


def _named(results: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Names the validation split's results "validation/", and the test split's (or else those) "eval/"."""
    validation = results.get("validation", {})
    named = {"validation": validation, "eval": results.get("test", validation)}
    return {f"{prefix}/{key}": value for prefix, scores in named.items() for key, value in scores.items()}


def _forward(assembly: Assembly, function: Callable[..., dict[str, Any]]) -> Forward:
    recipe = assembly.recipe
    batch_size = recipe.evaluators.batch_size or min(
        recipe.microbatch_size or recipe.batch_size, recipe.batch_size
    )
    return Forward(function, assembly.subject.preprocessing, assembly.learner.mesh, batch_size)


def _features(assembly: Assembly, layer: str) -> Forward:
    model = assembly.subject.model
    if "pre_logits" not in assembly.learner.abstract_variables["params"]:
        model = model.replace(pre_logits=0)
    return _forward(assembly, feature_function(Classifier(model, 0, assembly.execution), layer))


def _report(
    assembly: Assembly, source: data.Source, state: TrainState, rows: Mapping[str, Rows]
) -> dict[str, Any]:
    """Each held-out split's scores and, if this may be the last evaluation, what evaluation.json holds."""
    results = _named({role: classification.score(each) for role, each in rows.items()})
    if not rows or not (int(state.step) >= assembly.total_steps or assembly.recipe.loop.early_stopping):
        return results
    role, names = "test" if "test" in rows else "validation", source.class_names
    details = classification.breakdown(rows[role], names)
    details["mistakes"] = classification.mistakes(rows[role], names, source.splits[role], hosts.is_lead())
    return results | {f"eval/{key}": value for key, value in details.items()}


def _classifier(assembly: Assembly, source: data.Source) -> Evaluator:
    model = Classifier(assembly.subject.model, source.num_classes, assembly.execution)
    forward = _forward(assembly, classification.prediction_function(model, assembly.recipe.objective.loss))

    def evaluate(state: TrainState, tick: Tick) -> dict[str, Any]:
        rows = {role: forward(state.variables, split, tick) for role, split in _held_out(source).items()}
        return _report(assembly, source, state, rows)

    return evaluate


def _probes(assembly: Assembly, source: data.Source, objective: LinearProbe) -> Evaluator:
    optimizer = assembly.recipe.optimizer
    if optimizer.name != "sgd" or optimizer.weight_decay or optimizer.clip_norm:
        raise UserError(
            "Several objective.rate_factors are separate runs only under SGD with no weight decay and no"
            " clipping. Use that, or set objective.rate_factors=1 and sweep the rate."
        )
    if "validation" not in source.splits:
        raise UserError(
            "Choosing among objective.rate_factors needs validation data; set need_validation=True."
        )
    if "test" not in source.splits:
        log.warning(
            f"{source.name} has no test split, so eval/accuracy is that of the data that chose the rate, and"
            " flatters it. Set data.test_split, or use `vit-jax eval --protocol=linear`, which makes one."
        )
    forward = _forward(assembly, probes.prediction_function(objective))
    peak = optimizer.peak_rate(assembly.recipe.batch_size)
    # "learning_rate" is as a config gives it, for optimizer.reference_batch; "peak_rate" is what was used.
    rates = [
        {
            "learning_rate": float(f"{optimizer.learning_rate * factor:.6g}"),
            "peak_rate": float(f"{peak * factor:.6g}"),
        }
        for factor in objective.spec.rate_factors
    ]

    def evaluate(state: TrainState, tick: Tick) -> dict[str, Any]:
        rows = {role: forward(state.variables, split, tick) for role, split in _held_out(source).items()}
        best, accuracies = probes.choose(rows["validation"])
        chosen = {role: probes.of_probe(each, best) for role, each in rows.items()}
        return _report(assembly, source, state, chosen) | {
            "validation/probe": best,
            "validation/probe_rate": rates[best]["peak_rate"],
            "validation/rates": [
                rate | {"accuracy": accuracy} for rate, accuracy in zip(rates, accuracies, strict=True)
            ],
        }

    return evaluate


def _knn(assembly: Assembly, source: data.Source) -> Evaluator:
    knn.require_single_labels(source, "evaluators.knn", "Or set evaluators.knn=False.")
    spec, forward = assembly.recipe.evaluators, _features(assembly, "pooled")
    bank, held_out = source.splits["train"], _held_out(source)

    def evaluate(state: TrainState, tick: Tick) -> dict[str, Any]:
        scores = knn.evaluate(
            forward,
            state.variables,
            bank,
            held_out,
            source.num_classes,
            spec.neighbours,
            spec.temperature,
            tick,
        )
        return _named({role: {"knn": score} for role, score in scores.items()})

    return evaluate


def _fewshot(assembly: Assembly, source: data.Source) -> Evaluator:
    recipe, spec = assembly.recipe, assembly.recipe.evaluators
    if spec.fewshot_source:
        other = data.SourceSpec(
            spec.fewshot_source, recipe.data.data_dir, skip_unreadable=recipe.data.skip_unreadable
        )
        if "imagenet2012" in other.source:  # Its validation split is the test data, which must not select.
            other = dataclasses.replace(other, test_split="validation", holdout=0.01)
        source = data.open_source(other, image_size=recipe.image_size, need_validation=recipe.need_validation)
        hosts.check_same({"evaluators.fewshot_source": source.fingerprint})
    knn.require_single_labels(source, "evaluators.fewshot", "Or set evaluators.fewshot_source to other data.")
    probe = fewshot.Probe(source, spec.fewshot, spec.fewshot_seeds, spec.fewshot_l2)
    forward, held_out = _features(assembly, "pre_logits"), _held_out(source)

    def evaluate(state: TrainState, tick: Tick) -> dict[str, Any]:
        scores = probe.evaluate(forward, state.variables, held_out, tick)
        return _named(
            {
                role: {f"fewshot_{shots}": sum(each) / len(each) for shots, each in by_shots.items()}
                for role, by_shots in scores.items()
            }
        )

    return evaluate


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
