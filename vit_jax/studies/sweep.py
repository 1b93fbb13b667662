"""Runs a sweep's trials one after another, each in a workdir of its own, and ranks them."""

import contextlib
import gc
import logging
from collections.abc import Container, Iterator, Sequence
from typing import Any

import jax

from vit_jax import configs, experiment, logs, measures, outputs, storage
from vit_jax.components import is_external
from vit_jax.data.sources.spec import is_path
from vit_jax.errors import Diverged, RunFailed, UserError
from vit_jax.experiment import inputs
from vit_jax.experiment.recipe import Recipe, read_recipe
from vit_jax.runtime import compilation, hosts
from vit_jax.runtime.workdir import Workdir, is_config
from vit_jax.settings import provenance, schema, sweep_format
from vit_jax.settings.sweep_format import Trial, naming
from vit_jax.studies import sweep_table
from vit_jax.studies.initial_weights import InitialWeights
from vit_jax.studies.sweep_ledger import DIVERGED, Ledger, begun_trials

log = logging.getLogger(__name__)

# Reading the recipe checks these in full, so trials that differ only here need the model built just once.
_PLAIN_NUMBERS = ("seed", "optimizer.learning_rate", "optimizer.weight_decay", "epochs", "total_steps")


def check(config: Any, begun: Container[str] = ()) -> list[Trial]:
    """The sweep's trials. Raises `UserError` for any mistake that shows without the data or the devices."""
    config = configs.load_config(config)
    if not configs.is_sweep(config):
        raise UserError(
            "This config is one run, not a sweep; use `vit-jax train`. `vit-jax list configs` marks the"
            " sweeps, and docs/configs.md says how to write one."
        )
    trials = sweep_format.expand(config, begun)
    distinct: dict[str, Trial] = {}
    with naming(trials[0]):
        metric = _metric(config, trials)
    for trial in trials:
        with naming(trial):
            recipe = read_recipe(trial.config)
            if not recipe.data.source:
                raise UserError(
                    "There is no data. Pass --config.data.source=FOLDER, or, if the sweep uses several data"
                    " sets, the arguments that `vit-jax list configs` shows for it."
                )
            _check_metric(metric, recipe)
        values = schema.flat(trial.config)
        shape = {k: v for k, v in values.items() if k not in _PLAIN_NUMBERS and not k.startswith("about.")}
        distinct.setdefault(provenance.checksum(shape), trial)
    for trial in distinct.values():
        with naming(trial):
            experiment.check(trial.config)
    return trials


def run(
    config: Any,
    workdir: storage.PathLike,
    shard: tuple[int, int] = (0, 1),
    *,
    overwrite: bool = False,
    initial: InitialWeights | None = None,
) -> dict[str, Any]:
    """Finishes every trial, and returns what sweep.json holds.

    Finished and diverged trials are skipped, and a started one is resumed. With `shard=(i, n)`, only every
    nth trial from the ith is run, so that n machines can share the workdir.
    `overwrite` replaces files in the way that are not a sweep's. `initial` is for a sweep inside a study,
    which has its copy of the weights already.
    """
    logs.show()
    index, count = shard
    if not 0 <= index < count:
        raise UserError(f"A shard I/N needs I from 0 to N - 1, not {index}/{count}.")
    config, folder = configs.load_config(config), storage.as_path(workdir)
    if configs.is_sweep(config):
        hosts.on_lead(lambda: _check_workdir(folder, overwrite))
    log.info("Checking the trials...")
    trials = check(config, set(hosts.on_lead(lambda: begun_trials(folder))))
    metric = _metric(config, trials)
    hosts.check_same({"trials": [trial.id for trial in trials], "shard": shard, "workdir": str(folder)})
    ledger = Ledger(folder, metric, trials, overwrite)
    entries = hosts.on_lead(ledger.read)
    own = [i for i in range(index, len(trials), count) if entries[i]["status"] == "pending"]
    _check_runnable([trials[i] for i in own])
    saved = set(hosts.on_lead(lambda: ledger.check_workdirs(own)))
    _check_inputs(folder, trials, entries, initial or InitialWeights(folder), goes_on=bool(own))
    log.info(f"{len(trials)} trials, of which {len(own)} are left to run here.")

    if initial is None:
        initial = InitialWeights(folder)
        new = [trials[i] for i in own if trials[i].id not in saved]  # The others read no weights.
        starts = {trial.config[key]: trial for trial in new for key in schema.weights_keys(trial.config)}
        for location, trial in starts.items():
            with naming(trial):
                initial.keep(location)
    hosts.on_lead(ledger.publish)
    try:
        with _sparing_the_collector(), compilation.keeping_every_program():
            for i in own:
                log.info(f"\nTrial {i + 1} of {len(trials)}: {trials[i]}")
                summary = _run_trial(trials[i], folder / entries[i]["workdir"], initial, overwrite)
                gc.collect()  # The next trial needs this one's device memory.
                hosts.on_lead(ledger.count_trial)
                if summary:
                    _check_reported(metric, trials[i], summary)
    except BaseException:
        if hosts.is_lead():  # With no word to the other hosts, which may be anywhere by now.
            with contextlib.suppress(Exception):
                ledger.publish()
        raise
    result = hosts.on_lead(ledger.publish)
    for trial, entry in zip(trials, result["trials"], strict=True):
        if entry["summary"]:
            _check_reported(metric, trial, entry["summary"])
    if all(entry["status"] == "diverged" for entry in result["trials"]):
        raise RunFailed(
            f"Every trial diverged; see {folder / 'sweep.json'}. Try a lower optimizer.learning_rate,"
            " a longer warm-up or optimizer.clip_norm."
        )
    return result


@contextlib.contextmanager
def _sparing_the_collector() -> Iterator[None]:
    """Otherwise the collection after each trial would walk through every trial's config."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _metric(config: Any, trials: Sequence[Trial]) -> str:
    """A head of numbers or of masks has no accuracy, so its own main score takes that place."""
    predicts, metric = read_recipe(trials[0].config).predicts, config.sweep.metric
    is_replaced = predicts != "classes" and metric == "validation/accuracy"
    return f"validation/{measures.main(predicts)}" if is_replaced else metric


def _check_metric(metric: str, recipe: Recipe) -> None:
    name, evaluators = metric.removeprefix("validation/"), recipe.evaluators
    shots = name.removeprefix("fewshot_")
    if any(map(is_external, evaluators.use)):
        return  # It may give any name. The first trial's summary will tell.
    if name in ("top5", "loss", *measures.MEASURES):
        own = [*measures.BY_PREDICTION[recipe.predicts], *("top5", "loss") * (recipe.predicts == "classes")]
        cure = (
            "It needs a supervised objective and evaluators.classify. Without a classifier, use"
            " --config.sweep.metric=validation/knn --config.evaluators.knn=True."
        )
        if recipe.has_head and evaluators.classify:
            if name in own:
                return
            cure = f"A head of {recipe.predicts} has {', '.join(own)}."
    elif name == "knn":
        if evaluators.knn:
            return
        cure = "Set evaluators.knn=True."
    elif name.startswith("fewshot_") and shots.isdigit():
        if int(shots) in evaluators.fewshot:
            return
        cure = f"Add {shots} to evaluators.fewshot."
    else:
        return
    raise UserError(f"Nothing measures {metric}, which ranks the trials. {cure}")


def _check_reported(metric: str, trial: Trial, summary: dict[str, Any]) -> None:
    if metric not in summary:
        reported = ", ".join(name for name in summary if name.startswith("validation/")) or "nothing"
        raise hosts.SharedUserError(
            f"Trial {trial} finished without {metric}; on validation data it measured {reported}. Rank by one"
            f" of those with --config.sweep.metric, or delete trials/{trial.id} to run it again."
        )


def _check_workdir(folder: storage.Path, overwrite: bool) -> None:
    config = Workdir(folder).config
    signs = {config: outputs.json_with("sweep"), folder / "sweep.json": sweep_table.is_record}
    if config.exists() and not any(outputs.recognised(*sign) for sign in signs.items()):
        if outputs.recognised(config, is_config):
            raise UserError(f"{folder} holds a single run. Give the sweep another --workdir.")
        if not overwrite:
            raise UserError(
                f"{folder} has a config.json, so it may hold a single run. Give the sweep another --workdir,"
                " or pass --overwrite."
            )
    sweep_table.check(folder, overwrite)


def _check_runnable(trials: Sequence[Trial]) -> None:
    """What depends on this machine, so that the last trial does not fail days after the first began."""
    for trial in trials:
        with naming(trial):
            recipe = read_recipe(trial.config)
            data, fsdp, _ = recipe.mesh.shape(jax.device_count())
            recipe.microbatches(data * fsdp)
            source = recipe.data.source
            if is_path(source) and not storage.as_path(source).exists():
                raise UserError(f"The data source {source} does not exist.")


def _check_inputs(
    folder: storage.Path, trials: list[Trial], entries: list[Any], initial: InitialWeights, goes_on: bool
) -> None:
    """The table must not rank trials of other data, code or weights than the sweep now names."""
    seen, current, changed = set(), set(), []
    for trial, entry in zip(trials, entries, strict=True):
        if not entry["summary"]:
            continue
        named, workdir = _named_inputs(trial), folder / entry["workdir"]
        if (both := (provenance.checksum(entry["summary"]["inputs"]), named)) in seen:
            continue
        seen.add(both)
        as_trained = read_recipe(initial.from_copy(trial.config, workdir))
        changes = inputs.changes_since(as_trained, Workdir(workdir), has_to_open=goes_on)
        # Scores on other images cannot be ranked together, and trials to come start from the old copy too.
        if fatal := [line for line in changes if line.startswith("data:")] + initial.changes(trial.config):
            raise _stale(trial, fatal)
        if changes:
            changed.append((trial, named, changes))
        else:
            current.add(named)
    if changed:
        current |= {
            _named_inputs(t) for t, e in zip(trials, entries, strict=True) if e["status"] == "pending"
        }
    for trial, named, changes in changed:
        if named not in current:  # No trial would be trained with the changes.
            raise _stale(trial, changes)
    for trial, _, changes in changed:
        inputs.allow(changes, read_recipe(trial.config), f"Trial {trial} has finished")


def _named_inputs(trial: Trial) -> tuple[Any, ...]:
    recipe = read_recipe(trial.config)
    locations = [trial.config[key] for key in schema.weights_keys(trial.config)]
    return recipe.data, *recipe.external_components(), *locations


def _stale(trial: Trial, changes: list[str]) -> UserError:
    listing = "".join(f"\n  {line}" for line in changes)
    return hosts.SharedUserError(
        f"Trial {trial} has finished with other inputs:{listing}\nIts scores would pass for those of the"
        " present ones. Use a new --workdir."
    )


def _run_trial(
    trial: Trial, workdir: storage.Path, initial: InitialWeights, overwrite: bool
) -> dict[str, Any] | None:
    try:
        with naming(trial):
            return initial.train(trial.config, workdir, overwrite)
    except Diverged as error:
        log.warning(f"Trial {trial} diverged, and the sweep goes on. {error}")
        record = {"error": str(error)}
        hosts.on_lead(lambda: storage.write_json(workdir / DIVERGED, record))
        return None
