"""The page about a sweep."""

import collections
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from vit_jax import storage
from vit_jax.analysis.reports import charts, run
from vit_jax.analysis.reports.page import Cell, Chart, Page, Section, Table, as_text, cell, is_number
from vit_jax.analysis.style import COLOURS, MUTED
from vit_jax.runtime.workdir import Workdir

_FAMILIES = {
    "Axial": r"axial(-?resnet-?|-\w+/)\d+",
    "Hybrid": r"r\d*\+\w+/\d+",
    "ResNet": r"(bit-)?r\d+x[\d.]+|resnet-?\d+",
    "Transformer": r"([\w-]+-)?(ti|s|b|l|h)/\d+",
}


class Entry(NamedTuple):
    """A row of the ranked table: one group of settings, with a trial for each seed."""

    row: Mapping[str, Any]
    trials: Sequence[Mapping[str, Any]]
    colour: str | None  # Only the best few have one, and curves.

    @property
    def name(self) -> str:
        return ", ".join(
            f"{key.removesuffix('.name').rpartition('.')[2]}={as_text(value)}"
            for key, value in self.row["settings"].items()
        )

    @property
    def summaries(self) -> list[Mapping[str, Any]]:
        return [trial["summary"] for trial in self.trials if trial["summary"]]

    @property
    def model(self) -> str:
        return str(self.summaries[0].get("model") or self.row["settings"].get("init_from") or "")

    def mean_of(self, key: str) -> float | None:
        values = [summary[key] for summary in self.summaries if key in summary]
        return statistics.fmean(values) if values else None


def describe(folder: storage.Path) -> Page:
    result = storage.read_object(folder / "sweep.json", metric=str, trials=list, table=list)
    metric, trials = result["metric"], {trial["id"]: trial for trial in result["trials"]}
    entries = [
        Entry(row, [trials[id_] for id_ in row["trials"]], COLOURS[index] if index < len(COLOURS) else None)
        for index, row in enumerate(result["table"])
    ]
    scored = [entry for entry in entries if is_number(entry.row["mean"])]
    statuses = collections.Counter(trial["status"] for trial in trials.values())
    headlines = [(f"Trials {status}", str(count)) for status, count in statuses.items()]
    best = Section("")
    if scored:
        scores = {f"Best {metric}": scored[0].row["mean"], "Its test score": scored[0].row["test_mean"]}
        headlines[:0] = [(name, _score(metric, x).text) for name, x in scores.items() if x is not None]
        config = run.settings_of(folder / scored[0].trials[0]["workdir"])
        best = run.config_section(config, "Config of the best trial")
    shown = f"The best {len(COLOURS)} of {len(entries)} settings. " if len(entries) > len(COLOURS) else ""
    sections = [
        Section("Ranking", f"By {metric}, never by test data.", tables=[_ranking(metric, entries)]),
        Section("Trends", charts=_trends(metric, scored)),
        Section("Curves", f"{shown}A line for each seed.", charts=_curves(folder, metric, entries)),
        best,
    ]
    return Page(
        "Sweep", folder.name, f"Best: {scored[0].name}" if scored else "No result yet", headlines, sections
    )


def _score(metric: str, value: float | None, bar: bool = False) -> Cell:
    if value is None or not charts.is_share(metric):
        return cell(value)
    return Cell(f"{value:.2%}", value, value if bar else None)


def _ranking(metric: str, entries: Sequence[Entry]) -> Table:
    keys = list(dict.fromkeys(key for entry in entries for key in entry.row["settings"]))
    titles = {"mean": metric, "std": "± sd", "test_mean": "Test", "test_std": "± sd"}
    columns = [key for key in titles if any(entry.row[key] is not None for entry in entries)]
    rows = []
    for entry in entries:
        settings, statuses = entry.row["settings"], collections.Counter(t["status"] for t in entry.trials)
        rows.append(
            [
                cell(entry.row["rank"], entry.colour or MUTED),
                *(cell("None" if settings.get(key, "") is None else settings.get(key)) for key in keys),
                *(_score(metric, entry.row[key], bar=key == "mean") for key in columns),
                cell(", ".join(f"{status}: {count}" for status, count in statuses.items())),
                cell(" ".join(trial["id"] for trial in entry.trials)),
            ]
        )
    return Table("ranking.csv", ("Rank", *keys, *(titles[key] for key in columns), "Runs", "Trials"), rows)


def _curves(folder: storage.Path, metric: str, entries: Sequence[Entry]) -> list[Chart]:
    logs = [
        (Workdir(folder / trial["workdir"]).rows(), entry.name, entry.colour)
        for entry in entries
        for trial in entry.trials
        if entry.colour
    ]
    found = []
    for key in (metric, "train/loss", "monitor/knn"):
        series = [charts.series_of(rows, key, name, colour) for rows, name, colour in logs]
        # One trial on its way to diverging would flatten all the others.
        firsts, every = [line.y[0] for line in series if line.y], [y for line in series for y in line.y]
        explodes = key.endswith("loss") and firsts and max(every) > 5 * min(firsts)
        found += charts.curves(key, series, percent=charts.is_share(key), scale="log" if explodes else "free")
    return found


def family(model: str) -> str:
    """The groups of the paper's Figure 5, from a model's name. The location of weights does not tell."""
    name = model.casefold().replace("_", "/").removeprefix("vit-")
    return next((group for group, form in _FAMILIES.items() if re.fullmatch(form, name)), "Other")


def _trends(metric: str, entries: Sequence[Entry]) -> list[Chart]:
    """Figure 5 against compute, Figures 3 and 4 against data size, and likewise for each numeric setting."""
    name = metric.rpartition("/")[2]
    # People choose settings from these charts, so test data stays out of them.
    measure = f"Validation {charts.SCORE_TITLES.get(name, name)}"
    several_models = len({entry.model for entry in entries}) > 1

    def chart(against: str, x_label: str, x_of: Callable[[Entry], Any], joined: bool) -> list[Chart]:
        groups: dict[str, dict[Any, Entry]] = collections.defaultdict(dict)
        for entry in entries:  # Best first, so each point keeps the settings that validation chose.
            if is_number(x := x_of(entry)):
                name = entry.model if joined else family(entry.model)
                groups[name if several_models else ""].setdefault((x, entry.model), entry)
        xs = [x for group in groups.values() for x, _ in group]
        if len(set(xs)) < 2 or (not joined and max(xs) < 1.05 * min(xs)):
            return []
        series = []
        for index, (name, group) in enumerate(groups.items()):
            chosen = [group[key] for key in sorted(group)]
            series.append(
                charts.Series(
                    name,
                    [x for x, _ in sorted(group)],
                    [entry.row["mean"] for entry in chosen],
                    COLOURS[index % len(COLOURS)],
                    [entry.row["std"] or 0 for entry in chosen],
                    [entry.model for entry in chosen] if several_models and not joined else (),
                )
            )
        note = "Each point has the other settings that rank best. " if len(xs) < len(entries) else ""
        note += "Bars are one standard deviation over seeds." if any(any(s.error) for s in series) else ""
        title, percent = f"{measure} against {against}", charts.is_share(metric)
        return [charts.points(title, series, x_label, percent=percent, joined=joined, note=note)]

    found = chart("compute", "Training compute (exaFLOPs)", lambda e: e.mean_of("exaflops"), joined=False)
    found += chart("data size", "Training images", lambda e: e.mean_of("train_examples"), joined=True)
    for key in dict.fromkeys(key for entry in entries for key in entry.row["settings"]):
        if key != "data.fraction":  # The data size says the same.
            found += chart(key, key, lambda e, key=key: e.row["settings"].get(key), joined=True)  # type: ignore[misc]
    return found
