"""Reads a ConfigDict into typed, checked settings. Nothing below this layer sees a config."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from vit_jax import measures
from vit_jax.components import as_tuples, is_external, keys_of
from vit_jax.data.fields import MASK, Field, target_keys, target_names, wanted
from vit_jax.data.preprocessing import WHOLE, check_scale, check_whole
from vit_jax.data.specs import Augmentation, Preprocessing, SourceSpec
from vit_jax.errors import UserError
from vit_jax.evaluation.built_in import EvaluatorsSpec
from vit_jax.models import ModelSpec, Role, model_spec
from vit_jax.objectives import ObjectiveSpec, objective_class
from vit_jax.settings import loading, phases, schema, unused
from vit_jax.settings.phases import Request
from vit_jax.settings.schema import ExecutionSpec, MonitorSpec
from vit_jax.training import sharding
from vit_jax.training.loop_spec import LoopSpec
from vit_jax.training.optimizers import OptimizerSpec
from vit_jax.training.schedules import ScheduleSpec

_OBJECTIVE_OF_KEY = {"data.target_key": "regression", "data.mask_key": "segmentation"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(schema.TopLevel):
    values: dict[str, Any]  # The whole config, as JSON holds it.
    set_keys: frozenset[str]  # The dotted keys that were set, and so do not follow a default.
    given_keys: frozenset[str]  # Those of them that the user set, and that must be obeyed.
    image_size: tuple[int, int]
    model_name: str | None
    model_changes: dict[str, Any]
    preprocess_changes: dict[str, Any]
    data: SourceSpec
    augment: Augmentation
    objective: ObjectiveSpec
    optimizer: OptimizerSpec
    schedule: ScheduleSpec
    mesh: sharding.MeshSpec
    execution: ExecutionSpec
    monitor: MonitorSpec
    evaluators: EvaluatorsSpec
    loop: LoopSpec
    phases: tuple[Request, ...]
    is_loss_settled: bool = False

    @property
    def loss(self) -> str | None:
        """None if the objective has no such key."""
        return self.objective.loss

    @property
    def predicts(self) -> measures.Prediction:
        return objective_class(self.objective.name).predicts

    @property
    def has_head(self) -> bool:
        return self.predicts != "classes" or self._classifies

    @property
    def is_balanced(self) -> bool:
        """Whether every class weighs the same in training, as it does in a fitted head."""
        return "balanced" in (self.objective.class_weights, self.data.sampling)

    @functools.cached_property
    def _flat(self) -> dict[str, Any]:
        return {name: as_tuples(value) for name, value in schema.fields_of(self.values)}

    def as_stored(self) -> dict[str, Any]:
        """A run's config.json. A loss that the data chose is listed too, so that an edit of it counts."""
        by_data = ["objective.loss"] * (self.is_loss_settled and self.loss == "sigmoid")
        return self.values | {"set_keys": sorted({*self.set_keys, *by_data})}

    def external_components(self) -> list[str]:
        """Every `module:Name` that the run uses."""
        return loading.external_components(self._flat)

    def output_names(self, fields: Mapping[str, Field], classes: tuple[str, ...]) -> tuple[str, ...]:
        """The head's, for data with these fields and these classes of images."""
        if self.predicts == "numbers":
            return target_names(fields, target_keys(self.data))
        return fields[MASK].classes if self.predicts == "masks" else classes

    def model(self, pretrained: ModelSpec | None = None) -> ModelSpec:
        """Pretrained weights bring their own architecture, down to the GELU and the epsilons."""
        if pretrained is None:
            return model_spec(self.model_name or "", **self.model_changes)
        inherited = pretrained if self.keep_head else pretrained.for_new_run()
        spec = inherited.replace(**self.model_changes)
        named = model_spec(self.model_name, **self.model_changes) if self.model_name else spec
        for field in (*(() if spec.extends(pretrained) else ["family"]), *pretrained.keys_of(Role.SIZE)):
            if getattr(named, field) != getattr(pretrained, field):
                raise UserError(
                    f"The config's model ({self.model_name or 'as changed'}) has {field}"
                    f" {getattr(named, field)}, but {self.init_from} has {getattr(pretrained, field)}."
                    f" With --config.model.name=None and no model.{field}, the weights decide."
                )
        return spec

    def check_name(self, model: ModelSpec) -> None:
        """SigLIP-B/16 has the shape of ViT-B/16, so the one's name would label the other's results."""
        if not (self.model_name and model.family == "vit"):
            return
        named = self.model()
        if lacking := [
            f"{key}={value}"
            for key in named.keys_of(Role.MEANING)
            if (value := getattr(named, key)) != getattr(model, key) and not named.is_default(key)
        ]:
            raise UserError(
                f"model.name={self.model_name} has {', '.join(lacking)}, but {self.init_from} does not. Set"
                " init_from to that backbone's weights. Or pass --config.model.name=None to follow these."
            )

    def unused_keys(self, model: ModelSpec | None = None) -> dict[str, str]:
        """The keys that nothing reads, each with the reason. `model` is the one that is trained, if known."""
        values = self._flat
        return unused.among([name for name in values if name != "schedule.phases"], values, model)

    def check_unused_keys(self, model: ModelSpec | None = None) -> None:
        """`read_recipe` does this too, but pretrained weights may decide which keys the model has."""
        if self.given_keys:
            unused.refuse(unused.among(self.given_keys, self._flat, model), self._flat)

    def with_default_loss(self, multi_label: bool, earlier: str | None = None) -> "Recipe":
        """Settles `objective.loss` if the config does not. `earlier` is the loss that the run began with."""
        # A user's objective may give the key a default of its own.
        if self.is_loss_settled or "objective.loss" in self.set_keys or self.loss != "softmax":
            return self
        loss = earlier or ("sigmoid" if multi_label and self._classifies else "softmax")
        return dataclasses.replace(
            self,
            objective=self.objective.replace(loss=loss),
            values={**self.values, "objective": {**self.values["objective"], "loss": loss}},
            is_loss_settled=True,
        )

    @property
    def _classifies(self) -> bool:
        return self.objective.chosen()[0].component.classifies(self.objective)

    def preprocessing(self, channels: int, pretrained: Preprocessing | None = None) -> Preprocessing:
        base = pretrained or Preprocessing()
        own = dataclasses.replace(base, size=self.image_size, channels=channels, **self.preprocess_changes)
        if self.predicts == "masks":
            check_whole(own)
        return own

    def steps(self, num_examples: int | None) -> tuple[int, float]:
        """The run's length, and the steps in one of the recipe's epochs.

        If total_steps overrides epochs, an epoch shrinks with the run, and so does a warm-up in epochs.
        """
        if self.total_steps and self.epochs:
            return self.total_steps, self.total_steps / self.epochs
        if num_examples is None:
            if not self.total_steps or self.schedule.warmup_epochs:
                raise UserError("Epochs need the data's size, which is not at hand; set data.num_examples.")
            return self.total_steps, 0.0
        per_epoch = num_examples / self.batch_size
        return self.total_steps or max(1, round((self.epochs or 0) * per_epoch)), per_epoch

    def microbatches(self, shards: int) -> int:
        """How many there are, given that each must divide among `shards` groups of devices."""
        batch, microbatch = self.batch_size, min(self.microbatch_size or self.batch_size, self.batch_size)
        if batch % shards:
            nearest = max(1, round(batch / shards)) * shards
            raise UserError(
                f"batch_size={batch} does not divide among the mesh's {shards} batch shards (data x fsdp)."
                f" The nearest that does is {nearest}."
            )
        if batch % microbatch or microbatch % shards:
            raise UserError(
                f"microbatch_size={microbatch} must divide batch_size={batch} and be a multiple of the mesh's"
                f" {shards} batch shard(s). The nearest that does is"
                f" {sharding.nearest_divisor(batch, microbatch, shards)}."
            )
        return batch // microbatch


def read_recipe(config: ConfigDict | Mapping[str, Any] | str) -> Recipe:
    config = loading.load_config(config)
    if loading.is_sweep(config):
        raise UserError("This config is a sweep of several runs; use `vit-jax sweep`.")
    if implied := _implied(schema.flat(config), loading.given_keys(config)):
        config = loading.load_config(config, implied)
    values, settings = schema.flat(config), loading.settings_of(config)
    name, changes = schema.read_model(values)
    loop = LoopSpec(**{key: values[key] for key in keys_of(LoopSpec)})
    top = {key: values[key] for key in keys_of(schema.TopLevel)}
    size = top["image_size"]
    top["image_size"] = size if isinstance(size, tuple) else (size, size)
    top["need_validation"] |= loop.selects
    recipe = Recipe(
        values=loading.as_json(config),
        set_keys=frozenset(settings),
        given_keys=frozenset(loading.given_keys(config)),
        **top,
        model_name=name,
        model_changes=changes,
        preprocess_changes={k: x for k, x in schema.within("preprocess", values).items() if x is not None},
        **{section: schema.read_section(section, values) for section in schema.SECTIONS},
        loop=loop,
        phases=phases.read(values),
    )
    readers = (
        choice.component for section in (recipe.objective, recipe.evaluators) for choice in section.chosen()
    )
    declared = [name for reader in readers for name in reader.fields]
    if declared:
        extra = tuple(dict.fromkeys([*recipe.data.extra_fields, *declared]))
        recipe = dataclasses.replace(recipe, data=recipe.data.replace(extra_fields=extra))
    if recipe.data.mask_ignore != "auto" and MASK not in wanted(recipe.data):
        raise UserError("data.mask_ignore has no effect without masks. Leave it out, or set data.mask_key.")
    _check_length(recipe, loading.depends_on(settings, "total_steps", "epochs"))
    _check_start(recipe)
    check_scale(recipe.preprocess_changes)
    is_weighted = recipe.objective.class_weights == "balanced"
    if is_weighted and recipe.data.sampling == "balanced" and "class_weights" in recipe.objective.used_keys():
        raise UserError(
            "data.sampling=balanced and objective.class_weights=balanced each make up for rare classes, so"
            " together they favour those classes. Either set objective.class_weights=None, or set"
            " data.sampling=uniform."
        )
    named = recipe.model() if name else ModelSpec(changes.get("family"))
    for phase in recipe.phases:
        with phases.blamed(phase.text):
            recipe.augment.replace(**phase.of("augment"))
            named.replace(**phase.of("model"))
    recipe.check_unused_keys()
    return recipe


def _implied(values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
    """The keys that follow from asking for numbers or for masks, unless the user has set them."""
    name = values["objective.name"]
    asked = [(key, own) for key, own in _OBJECTIVE_OF_KEY.items() if values[key]]
    if asked and name == "supervised" and "objective.name" not in given:
        name = asked[0][1]
    for key, own in asked:
        if name != own and not is_external(name):
            raise UserError(f"{key} has no effect with objective.name={name}. Leave it out, or use {own}.")
    if (predicts := objective_class(name).predicts) == "classes":
        return {}
    implied = {"objective.name": name, "select_by": f"validation/{measures.main(predicts)}"}
    implied |= {"data.target_key": values["data.target_key"] or "target"} if predicts == "numbers" else {}
    # A measurement may depend on any part of the image, and a mask covers all of it.
    whole = {f"preprocess.{key}": value for key, value in WHOLE.items()}
    return {key: value for key, value in (implied | whole).items() if key not in given}


def _check_length(recipe: Recipe, steps_follow_epochs: bool) -> None:
    if not recipe.total_steps and not recipe.epochs:
        raise UserError("Set total_steps or epochs to something above 0.")
    is_outranked = recipe.epochs and recipe.total_steps and not steps_follow_epochs
    if is_outranked and recipe.given_keys & {"epochs", "total_steps"} == {"epochs"}:
        raise UserError(
            f"epochs={recipe.epochs:g} has no effect with the inherited total_steps={recipe.total_steps}."
            " Leave it out, or set total_steps=None."
        )


def _check_start(recipe: Recipe) -> None:
    if not recipe.model_name and not recipe.init_from:
        raise UserError(
            "Set model.name (see `vit-jax list models`), or init_from to take the model from weights."
        )
    if recipe.model_changes.get("lora_rank") and not recipe.init_from:
        raise UserError("model.lora_rank freezes the backbone, which would stay random; set init_from.")
    if recipe.keep_head and not recipe.init_from:
        raise UserError("keep_head needs weights to keep it from; set init_from.")
    if recipe.fit_head and not recipe.init_from:
        raise UserError("fit_head needs pretrained features to fit to; set init_from, or fit_head=False.")
    if recipe.fit_head and recipe.keep_head:
        raise UserError("fit_head and keep_head each choose the first head; set one of them to False.")
    for key in ("fit_head", "refit_head"):
        if getattr(recipe, key) and not recipe.has_head:
            name = recipe.objective.name
            raise UserError(f"{key} fits a classifier, which {name} does not have; set {key}=False.")
