"""VTAB-1k: a run of the `vtab` config for each task, and the means."""

import gc
import logging
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from vit_jax import configs, outputs, storage
from vit_jax.components import only_imported
from vit_jax.data.sources.tfds.vtab import GROUPS, TASKS
from vit_jax.errors import UserError, check_choice
from vit_jax.experiment.recipe import read_recipe
from vit_jax.runtime import hosts
from vit_jax.runtime.workdir import Workdir, is_config
from vit_jax.settings import provenance
from vit_jax.studies import claims, development
from vit_jax.studies.initial_weights import InitialWeights
from vit_jax.studies.request import Request

log = logging.getLogger(__name__)


def run(
    request: Request,
    workdir: storage.PathLike | None = None,
    tasks: Sequence[str] = GROUPS,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Finishes `tasks`, each in WORKDIR/TASK, and returns what vtab.json holds.

    That covers every task that the workdir has finished with this recipe, so machines can share them out.
    """
    for name in tasks:
        check_choice("VTAB task or group", name, (*TASKS, *GROUPS))
    asked = [name for name, task in TASKS.items() if name in tasks or task.group in tasks]
    data_dir = request.source.removeprefix("tfds:")
    if data_dir and not storage.as_path(data_dir).is_dir():
        raise UserError(
            f"For VTAB, --data is the folder in which TFDS keeps its data sets, but {data_dir} is no folder."
            " Leave it out to use TFDS's own, and choose tasks with --tasks."
        )
    settings = {"data.data_dir": data_dir} if data_dir else {}
    runs = {name: request.config(f"vtab:task={name}", settings) for name in TASKS}
    _check_prepared({name: runs[name] for name in asked})
    recipes = [provenance.recipe(config) for config in runs.values()]
    folder = request.claim(workdir, "vtab", recipes, overwrite, asked)
    result: dict[str, Any] = {}
    for number, name in enumerate(asked, 1):
        log.info(f"\nTask {number} of {len(asked)}: {name}")
        summary = InitialWeights(folder).train(runs[name], folder / name, overwrite)
        development.scores(summary, folder / name)
        gc.collect()  # The next task needs this one's device memory.
        result = hosts.on_lead(lambda: _publish(folder, runs))
    hosts.on_lead(lambda: claims.finish(folder))
    return result | {"workdir": str(folder)}


def _check_prepared(runs: Mapping[str, ConfigDict]) -> None:
    """All of them at once, and before hours go into the first."""
    problems = {}
    for name, config in runs.items():
        read_recipe(config)
        try:
            development.open_data(config)
        except UserError as error:
            problems[name] = error
    if problems:
        listing = "".join(f"\n  {name}: {error}" for name, error in problems.items())
        ready = [name for name in runs if name not in problems]
        cure = f"\nTo run the others now, pass --tasks={','.join(ready)}." if ready else ""
        raise UserError(f"The data of {len(problems)} VTAB task(s) cannot be read:{listing}{cure}")


def _publish(folder: storage.Path, runs: Mapping[str, ConfigDict]) -> dict[str, Any]:
    tasks = []
    for name, config in runs.items():
        workdir = Workdir(folder / name)
        if not outputs.recognised(workdir.config, is_config) or not (summary := workdir.read_summary()):
            continue
        # The workdir has one set of weights, whether a task names the original or the copy.
        with only_imported():
            theirs = configs.load_config(workdir.config, {"init_from": config.init_from})
        if provenance.recipe(theirs) == provenance.recipe(config):
            scores = development.scores(summary, workdir.path)
            task = {"name": name, "group": TASKS[name].group}
            tasks.append(task | {key: scores[key] for key in ("accuracy", "count")})
    result = summarise(tasks)
    storage.write_json(folder / "vtab.json", result)
    return result


def summarise(tasks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """VTAB's score is the mean over the tasks, not over the groups. It is that score only if "complete"."""
    by_group = {group: [task["accuracy"] for task in tasks if task["group"] == group] for group in GROUPS}
    mean = statistics.fmean(task["accuracy"] for task in tasks)
    return {
        "tasks": list(tasks),
        "groups": {group: statistics.fmean(each) for group, each in by_group.items() if each},
        "mean": mean,
        "complete": len(tasks) == len(TASKS),
        "accuracy": mean,
        "count": sum(task["count"] for task in tasks),
    }
