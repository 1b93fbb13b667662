"""`fit`: a workdir with a linear head on a backbone, which is frozen or has been tuned first."""

import contextlib
import dataclasses
import json
import logging
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from vit_jax import configs, frequencies, inference, lock, logs, outputs, precision, storage
from vit_jax.components import is_external
from vit_jax.data import Preprocessing, Source, fields, sources
from vit_jax.data.sources import audit, row_fields
from vit_jax.data.sources.spec import is_path
from vit_jax.data.splits import count_labels
from vit_jax.errors import UserError
from vit_jax.evaluation import scorecards
from vit_jax.experiment import description, heads, inputs, remembering, tuning
from vit_jax.experiment.recipe import Recipe, read_recipe
from vit_jax.fitting import head
from vit_jax.models import ModelSpec, counting
from vit_jax.runtime import checkpoints, compilation, stored_weights
from vit_jax.runtime.record import Checkpoint, Decisions, Description, Progress, RunRecord
from vit_jax.runtime.workdir import Workdir
from vit_jax.settings import schema
from vit_jax.weights import exporting
from vit_jax.weights.seen import Seen

log = logging.getLogger(__name__)
_KEYS = ("data.", "preprocess.", "image_size", "batch_size", "execution.dtype", "model.merge_tokens", "seed")
_ONLY_FOR_TRAINING = ("data.shuffle", "data.sampling", "data.cache_")


def fit(
    weights: storage.PathLike,
    data: storage.PathLike | Mapping[str, Any],
    workdir: storage.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    num_heads: int | None = None,
    overwrite: bool = False,
    tune: bool = False,
) -> dict[str, Any]:
    """Fits a linear head to the features of `weights`, and returns what summary.json holds.

    It predicts classes, the numbers of `data.target_key`, or the masks of `data.mask_key` or a masks folder.
    `data` is a source such as a folder, or splits as `train` takes them. `overrides` are config keys.
    A workdir that `fit` made from the same weights, and the same folder or data, is brought up to date.
    With `tune`, the backbone is trained too, and is kept unless it scores less on the validation images.
    """
    logs.show()
    started, folder, overrides = time.monotonic(), Workdir(workdir), overrides or {}
    given = data if isinstance(data, Mapping) else None
    recipe = _recipe(str(weights), str(data) if given is None else sources.FROM_PYTHON, overrides)
    if jax.process_count() > 1:
        raise UserError("`fit` uses one host. On several, train with --config.fit_head=True.")
    compilation.enable_cache()
    with contextlib.ExitStack() as stack:
        with storage.writing(folder.path, "--workdir"):
            in_the_way = folder.check(exporting.input_files(str(weights)), overwrite)
            stack.enter_context(lock.hold(folder.path))
        earlier, origin = _earlier_fit(folder), _origin(recipe)
        stated_size = recipe.image_size if "image_size" in overrides else None
        loaded = stored_weights.read_weights(weights, num_heads, stated_size)
        loaded.settled(recipe.preprocess_changes).require("images")
        loaded = inference.merging(loaded, recipe.model_changes.get("merge_tokens"))
        size = stated_size or loaded.preprocessing.size
        recipe = dataclasses.replace(
            recipe, image_size=size, values=recipe.values | {"image_size": list(size)}
        )
        source = inputs.open_source(recipe, loaded.preprocessing, given=given)
        known = remembering.inherited(loaded, recipe, source)
        if "data.holdout" not in overrides and remembering.holds_out_in_vain(source, known):
            log.info("The weights were trained on the images that would be held out, so nothing is scored.")
            values = recipe.values | {"data": recipe.values["data"] | {"holdout": 0.0}}
            recipe = dataclasses.replace(recipe, data=recipe.data.replace(holdout=0.0), values=values)
            source = inputs.open_source(recipe, loaded.preprocessing, given=given)
        recipe = recipe.with_default_loss(source.multi_label)
        heads.check(recipe, source)
        names = recipe.output_names(source.fields, source.class_names)
        if earlier and not overwrite:
            _check_same_project(folder, earlier, origin, source, names)
        if not (tune or overwrite) and (tunings := folder.tunings()):
            raise UserError(
                f"{folder} holds a tuned backbone, in {tunings[0]}. Pass --tune to go on with it, or"
                " --overwrite to replace it with a plain fit."
            )

        preprocessing = inputs.preprocessing_of(recipe, source, loaded.preprocessing, Decisions())
        with_channels = loaded.preprocessing.with_channels(preprocessing.channels)
        read_out = _read_out(recipe, loaded.spec)
        module, variables = inference.Model(
            dataclasses.replace(loaded, preprocessing=with_channels)
        ).trainable(0, size, **read_out)
        dtype = precision.choose_dtype(recipe.execution.dtype)
        _introduce(recipe, module.spec, preprocessing, source, dtype, tune)
        batch_size = recipe.batch_size if "batch_size" in overrides else None
        spec, sigmoid, train = module.spec, recipe.loss == "sigmoid", source.splits["train"]
        extractor = heads.extractor(recipe, spec, variables, preprocessing, dtype, batch_size)
        scored = remembering.to_score(source, seen := Seen.of(train, [known]))
        checksums = inputs.checksums(recipe, source, None, inputs.checksum_of(loaded))
        if tune:
            log.info("Stage 1 of 3: fitting a head to the frozen backbone.")
        fitted = heads.fit(recipe, extractor, head.only(source, "train") if tune else scored)
        suspects, about_tuning = head.suspects(fitted.doubts, source), {}
        if tune:
            shared = {**overrides, "init_from": origin[0], "data.source": recipe.data.source}
            shared |= {"image_size": size, "data.holdout": recipe.data.holdout, "model.num_heads": num_heads}
            shared |= {f"model.{key}": value for key, value in read_out.items()}
            shared |= {"objective.name": recipe.objective.name} if recipe.predicts != "classes" else {}
            tuned, about_tuning["tuning"] = tuning.tune(
                recipe, shared, spec, train.count, checksums, folder, given
            )
            spec, variables, choice = tuned or (spec, variables, None)
            extractor = heads.extractor(recipe, spec, variables, preprocessing, dtype, batch_size)
            # Images that were held out only to judge the tuning now help to fit the head.
            fitted = heads.fit(recipe, extractor, scored, choice)

        directions = scorecards.metric_directions(source.multi_label, recipe.predicts)
        record = RunRecord(
            "fit",
            recipe.values,
            _unused_keys(recipe),
            Decisions(stored_weights.architecture(loaded.spec, loaded.preprocessing)),
            checksums,
            machine={"hosts": 1, "attention": "plain", "dtype": dtype, **description.versions()},
            better={f"validation/{name}": better for name, better in directions.items()},
            select_by=None,
            progress=Progress(seconds=time.monotonic() - started),
            fit=fitted.record,
            fitted_from=origin,
        )
        assumed = _frequencies(source, sigmoid) if recipe.predicts == "classes" else None
        model = stored_weights.describe(
            spec, preprocessing, names, sigmoid, frequencies=assumed, predicts=recipe.predicts
        )
        params = {**variables["params"], "head": fitted.head._asdict()}
        summary = {
            **{key: getattr(record, key) for key in ("unused_keys", "better", "fit")},
            "inputs": dataclasses.asdict(record.inputs),
            "fit_only": True,
            "best": None,
            "warnings": [],
            "data": audit.record(source, preprocessing.pixel_range),
            "model": spec.family if is_external(spec.family) else None,
            "params": counting.count_params(params),
            "train_examples": train.count,
            "seconds": record.progress.seconds,
            "frequencies": description.assumption(assumed, sigmoid),
            **about_tuning,
        }
        state = {"params": params, "objective": {"batch_stats": variables.get("batch_stats", {})}}
        details = fitted.details | {head.SUSPECTS: suspects}
        with storage.writing(folder.path, "--workdir"):
            outputs.remove(in_the_way)
            return _write(folder, recipe, state, model, seen, record, summary, details)


def _frequencies(source: Source, sigmoid: bool) -> frequencies.Frequencies:
    train = source.splits["train"]
    shares = count_labels(train.labels(), source.num_classes) / train.count
    return frequencies.Frequencies.of(frequencies.equal(source.num_classes, sigmoid), shares)


def _read_out(recipe: Recipe, model: ModelSpec) -> dict[str, Any]:
    """A class token says what an image shows. How much of it there is shows better in the patches' mean."""
    is_token = model.is_transformer and model.pool == "token" and not model.projection
    return {"pool": "token_and_mean"} if recipe.predicts == "numbers" and is_token else {}


def _is_read(key: str) -> bool:
    return key.startswith(_KEYS) and not key.startswith(_ONLY_FOR_TRAINING)


def _recipe(weights: str, source: str, overrides: Mapping[str, Any]) -> Recipe:
    for key, flag in (("init_from", "--weights"), ("data.source", "--data")):
        if key in overrides:
            raise UserError(f"Use {flag} instead of --config.{key}.")
    if not weights or not source:
        raise UserError("`fit` needs --weights, and --data such as a folder of photos.")
    own = {"init_from": weights, "data.source": source, "model.name": None, "execution.dtype": "fastest"}
    config = configs.load_config({}, {**own, "epochs": 1, **overrides})
    spec = schema.read_section("data", schema.flat(config))
    if is_path(source) and not fields.wanted(spec) and row_fields.has_only_masks(spec):
        config = configs.load_config(config, {"objective.name": "segmentation"})
    recipe = read_recipe(config)
    for key in overrides:
        if not _is_read(key):
            taken = ", ".join(key + "*" * key.endswith(".") for key in _KEYS)
            raise UserError(f"`fit` does not train the backbone, so it has no {key}. It takes: {taken}.")
    return recipe


def _unused_keys(recipe: Recipe) -> list[str]:
    shown = ("init_from", "objective.loss")
    keys = [key for key in inputs.flat(recipe.values) if not _is_read(key)]
    return sorted({*keys, *recipe.unused_keys(), "batch_size"} - set(shown))


def _earlier_fit(folder: Workdir) -> Checkpoint | None:
    stored = folder.latest()
    if folder.steps() and not (stored and stored.run and stored.run.command == "fit"):
        holds = "a training run" if stored else "checkpoints that cannot be read"
        raise UserError(f"{folder} holds {holds}, which `fit` never replaces. Choose another --workdir.")
    return stored


def _origin(recipe: Recipe) -> tuple[str, str]:
    """The weights and the data, by names that mean the same in any folder."""

    def absolute(path: str) -> str:
        return (
            str(storage.as_path(path)) if storage.is_remote(path) else os.path.realpath(storage.as_path(path))
        )

    weights, data = recipe.init_from or "", recipe.data.source
    return (
        weights if weights.startswith("hf:") else absolute(weights),
        absolute(data) if is_path(data) else data,
    )


def _check_same_project(
    folder: Workdir, earlier: Checkpoint, origin: tuple[str, str], source: Source, names: Sequence[str]
) -> None:
    """A folder's photos may have changed, but one with none of the earlier classes is another project."""
    assert earlier.run and earlier.run.fitted_from and earlier.weights
    (weights, data), classes = earlier.run.fitted_from, earlier.weights.labels or []
    is_updated = data == origin[1] != sources.FROM_PYTHON and not set(classes).isdisjoint(names)
    if weights != origin[0] or not (is_updated or source.fingerprint == earlier.run.inputs.data):
        named = ", ".join(map(str, classes[:3])) + ", ..." * (len(classes) > 3)
        raise UserError(
            f"{folder} holds a head that was fitted with {weights} on {data} ({named}). Choose another"
            " --workdir, or pass --overwrite."
        )


def _introduce(
    recipe: Recipe, model: ModelSpec, preprocessing: Preprocessing, source: Source, dtype: str, tune: bool
) -> None:
    height, width = preprocessing.size
    lines = {
        "model": f"{recipe.init_from} ({model.backbone.outline()}) at {height}x{width}"
        + ", frozen" * (not tune),
        "data": description.of_data(source, preprocessing),
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}; {dtype}",
    }
    log.info(description.as_table(lines))
    for caution in preprocessing.cautions(model.unseen_edge(preprocessing.size)):
        log.warning(caution)


def _write(
    folder: Workdir,
    recipe: Recipe,
    state: Any,
    model: Description,
    seen: Seen,
    record: RunRecord,
    summary: dict[str, Any],
    details: dict[str, Any],
) -> dict[str, Any]:
    """The step counts the fits. Readers take the step that the summary names, so that file is the switch."""
    earlier = folder.steps()
    row = {"step": max(earlier, default=0) + 1, **summary["fit"]["scores"]}
    if not earlier:
        folder.begin(recipe.as_stored())
    with contextlib.closing(checkpoints.Saver(folder, len(earlier) + 1, model, seen)) as saver:
        saver.save(row["step"], state, record)
    storage.write_whole(folder.metrics, json.dumps(row) + "\n")
    storage.write_json(folder.config, recipe.as_stored())
    summary = folder.finish(json.loads(json.dumps(row | summary)), details)
    outputs.remove(map(folder.checkpoint, earlier))
    current = summary.get("tuning", {}).get("run")
    outputs.remove(each.path for each in folder.tunings() if each.path.name != current)
    return summary
