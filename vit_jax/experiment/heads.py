"""The heads that a run fits: before its first step (`fit_head`), and after its last (`refit_head`)."""

import json
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from vit_jax.data import Preprocessing, Source, fields
from vit_jax.errors import UserError
from vit_jax.experiment.build import Run
from vit_jax.experiment.recipe import Recipe
from vit_jax.features import Extractor
from vit_jax.fitting import head, patches, ridge
from vit_jax.fitting.cross_validation import Choice
from vit_jax.models import Classifier, Execution, ModelSpec, lora
from vit_jax.runtime import hosts
from vit_jax.training import sharding
from vit_jax.training.state import TrainState
from vit_jax.trees import Tree

log = logging.getLogger(__name__)
_IMAGES_A_CPU, _IMAGES_AN_ACCELERATOR = 8, 64


def extractor(
    recipe: Recipe,
    spec: ModelSpec,
    variables: Tree,
    preprocessing: Preprocessing,
    dtype: str,
    batch_size: int | None = None,
) -> Extractor:
    """On this host's devices alone. Adapters are merged, as they are when the weights are loaded."""
    if spec.lora_rank:
        variables = variables | {"params": lora.merged(*lora.split(variables["params"]))}
    mesh = sharding.create_mesh(devices=jax.local_devices())
    execution = Execution(dtype=dtype, mesh=mesh)
    model = Classifier(spec.for_new_run().without_adapters(), 0, execution, recipe.predicts == "masks")
    usual = _IMAGES_A_CPU if model.execution.platform == "cpu" else _IMAGES_AN_ACCELERATOR
    variables = jax.device_put(variables, sharding.replicated(mesh))
    return Extractor(model, variables, preprocessing, mesh, batch_size or usual * mesh.size)


def check(recipe: Recipe, source: Source) -> None:
    if recipe.predicts == "classes":
        head.check(source, recipe.loss == "sigmoid")


def fit(
    recipe: Recipe, features: Extractor, source: Source, chosen: Choice | None = None, is_tuned: bool = False
) -> head.Fitted:
    """The kind of head that the recipe predicts with. See `head.fit`."""
    if recipe.predicts == "masks":
        return patches.fit(features, source)
    if recipe.predicts == "numbers":
        return ridge.fit(features, source, fields.target_keys(recipe.data), recipe.seed, chosen)
    return head.fit(features, source, recipe.loss == "sigmoid", recipe.seed, chosen=chosen, is_tuned=is_tuned)


def first(run: Run, source: Source, variables: Tree, new_parts: Sequence[str]) -> tuple[Tree, dict[str, Any]]:
    """The head for a run's pretrained `variables`, and its record. Every host calls this."""
    if list(new_parts) != ["head"]:
        raise hosts.SharedUserError(
            "fit_head fits one linear head to pretrained features, but the new parts of this model are"
            f" {', '.join(new_parts) or 'none'}. Set fit_head=False."
        )
    hosts.on_lead(lambda: check(run.recipe, source))
    log.info("Fitting the first head to the frozen features...")
    scored = source if run.recipe.evaluators.classify else head.only(source, "train", "validation")
    fitted, record = _fit(run, scored, variables, is_tuned=False)
    log.info(head.describe(record))
    return fitted, record


def refitting(run: Run, source: Source) -> Callable[[TrainState], TrainState]:
    """What gives a state a head that is fitted to its features. Every host calls both."""
    learner = run.learner
    if run.task.model.pre_logits or "head" not in learner.abstract_variables["params"]:
        raise UserError("refit_head fits one linear head to the backbone's output; set refit_head=False.")
    hosts.on_lead(lambda: check(run.recipe, source))

    def refit(state: TrainState) -> TrainState:
        log.info("Fitting the head again, to the tuned features...")
        own = {name: {"backbone": tree["backbone"]} for name, tree in state.variables.items() if tree}
        whole = jax.jit(lambda arrays: arrays, out_shardings=sharding.replicated(learner.mesh))(own)
        fitted, _ = _fit(run, head.only(source, "train", "validation"), jax.device_get(whole), is_tuned=True)
        part = "average" if state.average else "params"
        placed = jax.tree.map(sharding.place, fitted, getattr(learner.shardings, part)["head"])
        return state._replace(**{part: getattr(state, part) | {"head": placed}})

    return refit


def _fit(run: Run, source: Source, variables: Tree, is_tuned: bool) -> tuple[Tree, dict[str, Any]]:
    recipe, task = run.recipe, run.task

    def fit_here() -> Any:
        features = extractor(recipe, task.model, variables, task.preprocessing, task.execution.precision)
        fitted = fit(recipe, features, source, is_tuned=is_tuned)
        return [part.tolist() for part in fitted.head], json.loads(json.dumps(fitted.record))

    (kernel, bias), record = hosts.on_lead(fit_here)
    fitted = {"kernel": np.array(kernel, np.float32), "bias": np.array(bias, np.float32)}
    return task.units.standardise(fitted) if task.units else fitted, record
