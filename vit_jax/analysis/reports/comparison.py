"""The page that compares runs."""

import collections
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from vit_jax import storage
from vit_jax.analysis import caveats
from vit_jax.analysis.reports import charts
from vit_jax.analysis.reports.page import Cell, Chart, Page, Section, Table, cell, is_number, share
from vit_jax.analysis.reports.run import Run
from vit_jax.analysis.style import COLOURS

Runs = Mapping[str, Run]  # By name, in the order given.

_NOT_SCORES = ("top5", "count", "probe", "probe_rate")
_FACTS = {"step": "Steps", "params": "Parameters", "images_seen": "Images seen", "seconds": "Seconds"}


def describe(folders: Sequence[storage.Path]) -> Page:
    runs = dict(zip(_names(folders), map(Run.read, folders), strict=True))
    sections = [
        Section("Warnings", warnings=_warnings(runs)),
        Section(
            "Scores",
            "Each run's last evaluation. Choose between runs by their validation scores.",
            tables=[_scores(runs)],
        ),
        Section("Curves", charts=_curves(runs)),
        _classes(runs),
        Section("Settings", "Only the keys that differ between the runs.", tables=_settings(runs)),
    ]
    title = " and ".join(runs) if len(runs) == 2 else f"{len(runs)} runs"
    return Page("Comparison", title, "", _headlines(runs), sections)


def _names(folders: Sequence[storage.Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    paths = [str(folder).split("/") for folder in folders]
    for length in range(1, max(map(len, paths))):
        if len(set(names := ["/".join(parts[-length:]) for parts in paths])) == len(paths):
            return names
    return list(map(str, folders))


def _colours(runs: Runs) -> dict[str, str]:
    return dict(zip(runs, itertools.cycle(COLOURS), strict=False))


def _by_split(run: Run, result: Mapping[str, Any]) -> dict[str, Any]:
    """By "validation/" or "eval/" name. Without a test split, "eval/" would only repeat the others."""
    return {f"{'eval' if run.has_test else 'validation'}/{key}": value for key, value in result.items()}


def _scores_of(run: Run) -> dict[str, Any]:
    found = {key: value for key, value in run.latest.items() if key.startswith("validation/")}
    return found | _by_split(run, {key: value for key, value in run.result.items() if is_number(value)})


def _measures(runs: Runs, prefix: str) -> list[str]:
    keys = (key for run in runs.values() for key in _scores_of(run) if key.startswith(f"{prefix}/"))
    found = dict.fromkeys(key.partition("/")[2] for key in keys)
    ordered = dict.fromkeys(name for name in (*charts.SCORE_TITLES, *found) if name in found)
    return [name for name in ordered if name not in _NOT_SCORES]


def _title(key: str) -> str:
    prefix, _, measure = key.partition("/")
    return f"{'Test' if prefix == 'eval' else 'Validation'} {charts.SCORE_TITLES.get(measure, measure)}"


def _headlines(runs: Runs) -> list[tuple[str, str]]:
    """The most telling score that every run has."""
    scores = {name: _scores_of(run) for name, run in runs.items()}
    even = ["balanced_accuracy"] * any(caveats.is_uneven(run.result) for run in runs.values())
    telling = "mae", "miou", "map", *even, "accuracy", "knn"
    for prefix, measure in itertools.product(("validation", "eval"), telling):
        key = f"{prefix}/{measure}"
        if all(key in each for each in scores.values()):
            shown = share if charts.is_share(key) else cell
            return [(f"{name} · {_title(key)}", shown(each[key]).text) for name, each in scores.items()]
    return []


def _warnings(runs: Runs) -> list[str]:
    found = [f"{name}: {text}" for name, run in runs.items() for text in caveats.about_classes(run.result)]
    scored = [run for run in runs.values() if "count" in run.result]
    sources = {run.config.get("data", {}).get("source") for run in scored}
    sizes = {(run.has_test, run.result["count"]) for run in scored}
    if len(sources) > 1 or len(sizes) > 1:
        found.insert(
            0,
            "The runs differ in their data source or in the images that were scored,"
            " so their scores may not be comparable.",
        )
    return found


def _scores(runs: Runs) -> Table:
    def row(title: str, cells: Sequence[Cell]) -> list[list[Cell]]:
        return [[cell(title), *cells]] if any(each.value is not None for each in cells) else []

    colours, scores = _colours(runs), [_scores_of(run) for run in runs.values()]
    intervals = [_by_split(run, caveats.intervals(run.result)) for run in runs.values()]
    rows = row("State", [cell(run.state, colours[name]) for name, run in runs.items()])
    rows += row("Model", [cell(run.model) for run in runs.values()])
    for prefix, split in (("validation", "Validation"), ("eval", "Test")):
        rows += row(f"{split} images", [cell(each.get(f"{prefix}/count")) for each in scores])
        for key in (f"{prefix}/{measure}" for measure in _measures(runs, prefix)):
            shown = share if charts.is_share(key) else cell
            rows += row(_title(key), [shown(each.get(key)) for each in scores])
            rows += row(
                f"{_title(key)}, 95% interval",
                [cell("{:.1%} to {:.1%}".format(*each[key]) if key in each else None) for each in intervals],
            )
    for key, title in _FACTS.items():
        rows += row(title, [cell(run.latest.get(key)) for run in runs.values()])
    return Table("scores.csv", ("", *runs), rows)


def _curves(runs: Runs) -> list[Chart]:
    """Test scores are drawn only if no run has validation data."""
    prefix = "validation" if _measures(runs, "validation") else "eval"
    keys = [f"{prefix}/{measure}" for measure in _measures(runs, prefix)]
    titles = {key: _title(key) for key in keys} | {
        "train/loss": "Training loss",
        "monitor/knn": "kNN monitor",
        "train/learning_rate": "Learning rate",
    }
    colours, found = _colours(runs), []
    for key, title in titles.items():
        series = [charts.series_of(run.curves, key, name, colours[name]) for name, run in runs.items()]
        found += charts.curves(title, series, percent=charts.is_share(key))
    return found


def _classes(runs: Runs) -> Section:
    by_run = {name: entries for name, run in runs.items() if (entries := run.result.get("per_class"))}
    ranks = all("average_precision" in entries[0] for entries in by_run.values())
    key, title = ("average_precision", "average precision") if ranks else ("accuracy", "recall")
    by_class: dict[tuple[str, int], dict[str, float]] = {}
    for name, entries in by_run.items():
        seen: collections.Counter[str] = collections.Counter()  # Two classes may share a name.
        for entry in entries:
            seen[entry["label"]] += 1
            if entry["count"]:
                by_class.setdefault((entry["label"], seen[entry["label"]]), {})[name] = entry[key]
    ordered = sorted(by_class.items(), key=lambda item: min(item[1].values()) - max(item[1].values()))
    rows = [[cell(label), *(share(scores.get(name)) for name in by_run)] for (label, _), scores in ordered]
    note = f"Each class's {title}, with the largest differences first."
    return Section("Classes", note, tables=[Table("classes.csv", ("Class", *by_run), rows)] if rows else [])


def _settings(runs: Runs) -> list[Table]:
    configs = [_flat(run.config) for run in runs.values()]
    rows = [
        [cell(key), *(_setting(config.get(key)) for config in configs)]
        for key in sorted({key for config in configs for key in config})
        if len({config.get(key) for config in configs}) > 1
    ]
    return [Table("settings.csv", ("Key", *runs), rows)] if rows else []


def _setting(value: Any) -> Cell:
    """With all its digits, since two values may differ only in the last."""
    return cell(None) if value is None else Cell(str(value), value)


def _flat(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
    return flat
