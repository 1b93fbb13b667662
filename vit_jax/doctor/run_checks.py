"""Checks what a run is given: its config, its data and the folders that it writes to."""

import collections
import secrets
import shutil
from collections.abc import Iterator, Sequence
from typing import Any

from vit_jax import faults
from vit_jax.doctor.findings import Finding
from vit_jax.errors import UserError

_LITTLE_SPACE = 2 * 2**30
_SIZE_TOLERANCE = 0.12  # Recipes hold up to a tenth of their training data out.


def check_config_and_data(
    config: str | None, overrides: dict[str, str], data: str | None
) -> Iterator[Finding]:
    from vit_jax.data.specs import SourceSpec

    try:
        named = SourceSpec(data or "")
    except UserError as error:
        yield _trouble("data", error, "")
        return
    recipes = []
    if config:
        try:
            import jax

            from vit_jax import configs, experiment
            from vit_jax.experiment.build import with_a_length
            from vit_jax.experiment.recipe import read_recipe
            from vit_jax.settings import schema
            from vit_jax.studies import sweep

            jax.config.update("jax_platforms", "cpu")  # A broken accelerator has been reported already.
            # The source decides which keys the overrides may set.
            loaded = configs.load_config(config, overrides | ({"data.source": data} if data else {}))
            runs = [trial.config for trial in sweep.check(loaded)] if configs.is_sweep(loaded) else [loaded]
            experiment.check(runs[0])
            if schema.objective_weights_keys(runs[0]):  # `check` does not open a teacher.
                experiment.abstract_run(with_a_length(runs[0])[0])
            recipes = [read_recipe(run) for run in runs]
        except Exception as error:
            yield _trouble("config", error, "Mend the config, or the problems above.")
        else:
            yield Finding("ok", "config", config)
    if data and not recipes:
        yield check_data(named)
    # A sweep may have hundreds of trials, but few sources.
    users: dict[SourceSpec, list[Any]] = collections.defaultdict(list)
    for recipe in recipes:
        users[recipe.data.replace(source=data or recipe.data.source)].append(recipe)
    findings = [finding for spec, group in users.items() for finding in _check_recipes_data(spec, group)]
    probed = {
        recipe.data.beside(recipe.evaluators.fewshot_source): None
        for recipe in recipes
        if recipe.evaluators.fewshot and recipe.evaluators.fewshot_source
    }
    yield from dict.fromkeys([*findings, *map(check_data, probed)])


def check_data(spec: Any) -> Finding:
    return _open_data(spec)[0]


def _open_data(spec: Any) -> tuple[Finding, Any]:
    """The finding, and the source if it could be read."""
    try:
        from vit_jax import data

        source = data.sources.open_with_any_labels(spec, verify=False)
        batches = data.eval_batches(
            next(iter(source.splits.values())), data.Preprocessing((32, 32), source.channels), batch_size=1
        )
        next(iter(batches))
    except Exception as error:
        return _trouble("data", error, _access_cure(f"{spec.source} {spec.data_dir}", "read")), None
    splits = ", ".join(f"{split.count:,} {name}" for name, split in source.splits.items())
    has = f"the fields {', '.join(source.fields)}" if source.fields else f"{source.num_classes} classes"
    message = f"{spec.source}: {splits}; {has}; one image read"
    return Finding("ok", "data", message), source


def _check_recipes_data(spec: Any, recipes: Sequence[Any]) -> Iterator[Finding]:
    from vit_jax.objectives import objective_class

    finding, source = _open_data(spec)
    yield finding
    if source is None:
        return
    if "train" not in source.splits:
        cure = "Add one, or set data.train_split to a part of another, such as test[:90%]."
        yield Finding("problem", "data", f"{spec.source} has no training split.", cure)
        return
    yield from _contradictions(spec, source)
    for recipe in recipes:
        if objective_class(recipe.objective.name).reads_labels(recipe.objective) and not source.labelled:
            message = f"{spec.source} has no labels, which the {recipe.objective.name} objective needs."
            yield Finding("problem", "data", message, "Put each class in a folder, or set data.label_key.")
        try:
            recipe.preprocessing(source.channels)
        except UserError as error:
            if not recipe.init_from:  # Weights bring their own number of channels.
                yield _trouble("data", error, "")


def _contradictions(spec: Any, source: Any) -> Iterator[Finding]:
    """Training follows the data and says nothing, but the schedule and `plan` were made for other data."""
    from vit_jax.configs._datasets import DATASETS

    own = DATASETS["own"]  # Its figures stand for any data.
    is_own = spec.multi_label is own.multi_label and spec.num_examples is not None

    def finding(key: str, noun: str, found: int, on_purpose: bool = False) -> Finding:
        guessed = is_own and getattr(spec, key) == getattr(own, key)
        message = f"The config is for {getattr(spec, key):,} {noun}, but {spec.source} has {found:,}."
        cure = f"If this is the data that you mean, pass --config.data.{key}={found}."
        return Finding("note" if guessed or on_purpose else "problem", "data", message, cure)

    if spec.num_classes and source.labelled and source.num_classes != spec.num_classes:
        yield finding("num_classes", "classes", source.num_classes)
    examples = round(source.splits["train"].count / spec.fraction)
    examples += source.splits["validation"].count if source.held_out else 0
    if spec.num_examples and abs(examples - spec.num_examples) > _SIZE_TOLERANCE * spec.num_examples:
        is_part = bool(spec.exclude) or "[" in (spec.train_split or "")
        yield finding("num_examples", "training examples", examples, on_purpose=is_part)
    if spec.multi_label and source.labelled:
        single = _open_data(spec.replace(multi_label=None))[1]
        if single and not single.multi_label:
            message = f"The config is for several labels per image, but {spec.source} has one."
            yield Finding("note", "data", message, "Pass --config.data.multi_label=False if that is right.")


def check_writable(topic: str, location: str, cure: str = "") -> Finding:
    """Leaves nothing behind, and makes no folders."""
    try:
        from vit_jax import storage

        folder = storage.as_path(location)
        remote = storage.is_remote(folder)
        while not remote and not folder.exists():
            folder = folder.parent
        trial = folder / f".vit-jax-doctor-{secrets.token_hex(4)}"
        if not remote and not folder.is_dir():
            raise UserError(f"{folder} is a file, not a folder.")
        try:
            trial.write_bytes(b"vit-jax")
            trial.read_bytes()
        finally:
            trial.unlink(missing_ok=True)
    except Exception as error:
        failure = f"Cannot write to {location}: {str(error) or type(error).__name__}"
        return Finding("problem", topic, failure, cure or _access_cure(location, "write"))
    if remote:
        return Finding("ok", topic, f"{location} is writable")
    free = shutil.disk_usage(folder).free
    message = f"{location} is writable, with {free / 2**30:,.1f} GB free"
    if free < _LITTLE_SPACE:
        return Finding("note", topic, message, "A ViT-B checkpoint takes about 1 GB. Free some space.")
    return Finding("ok", topic, message)


def _trouble(topic: str, error: Exception, cure: str) -> Finding:
    if isinstance(error, UserError):  # Its message has the cure in it.
        return Finding("problem", topic, str(error))
    return Finding("problem", topic, f"{type(error).__name__}: {error}", cure)


def _access_cure(location: str, verb: str) -> str:
    if "gs://" not in location:
        return f"Choose a folder that you may {verb}, or change its permissions."
    return f"Check the bucket's name. {faults.LOGIN}"
