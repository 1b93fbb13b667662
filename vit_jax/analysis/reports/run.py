"""The page about one run."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vit_jax import measures, storage
from vit_jax.analysis import caveats
from vit_jax.analysis.reports import charts, predictions
from vit_jax.analysis.reports.page import (
    Chart,
    Matrix,
    Page,
    Section,
    Table,
    as_text,
    cell,
    share,
)
from vit_jax.analysis.style import COLOURS
from vit_jax.errors import UserError
from vit_jax.runtime.journal import read_rows
from vit_jax.runtime.record import has_test_scores
from vit_jax.runtime.workdir import Workdir

Rows = Sequence[Mapping[str, Any]]

_MOST_NAMED_CLASSES = 24
_SPLITS = {"train": "Training", "validation": "Validation", "eval": "Test"}
_CLASS_SCORES = {"average_precision": "AP", "recall": "Recall", "precision": "Precision", "f1": "F1"}
_COLLAPSE = {
    "monitor/effective_rank": ("Effective rank", "Directions that the features use. Near 1 is collapse."),
    "monitor/feature_spread": ("Feature spread", "How much the backbone's features differ between images."),
    "train/embedding_spread": ("Embedding spread", "Near 0, all images get the same embedding."),
    "train/loss_over_chance": ("Loss over chance", "At 1, the model does no better than guessing."),
    "train/target_entropy": ("Entropy of the targets", "At 1, the teacher's outputs are uniform."),
    "train/prototype_use": ("Prototype use", "Near 0, a few prototypes take every image."),
}


class Run(NamedTuple):
    """What a workdir says about its run."""

    rows: Rows
    config: Mapping[str, Any]
    summary: Mapping[str, Any]
    details: Mapping[str, Any]  # evaluation.json

    @classmethod
    def read(cls, folder: storage.Path) -> "Run":
        workdir = Workdir(folder)
        rows = workdir.rows()
        run = cls(rows, settings_of(folder), workdir.read_summary() or {}, workdir.read_evaluation())
        if run.is_fit and rows and rows[-1]["step"] != run.summary["step"]:
            raise UserError(
                f"A refit in {folder} was stopped while it wrote its results. Repeat that command."
            )
        return run

    @property
    def latest(self) -> dict[str, Any]:
        """The last value of everything that was logged or summed up."""
        found = {key: value for row in (*self.rows, self.summary) for key, value in row.items()}
        return {key: value for key, value in found.items() if key != "step" or not self.is_fit}

    @property
    def is_fit(self) -> bool:
        """Whether `vit-jax fit` made it. Then it has no curves, and its step only counts the fits."""
        return bool(self.summary.get("fit_only"))

    @property
    def is_tuned(self) -> bool:
        """Whether it hands over the backbone that `fit --tune` trained."""
        return bool(self.summary.get("tuning", {}).get("chosen"))

    @property
    def curves(self) -> Rows:
        return [] if self.is_fit else self.rows

    @property
    def result(self) -> dict[str, Any]:
        """The last scores, of the test split if there is one, as `caveats` takes them."""
        return caveats.of_run(self.latest, self.details)

    @property
    def has_test(self) -> bool:
        return any(map(has_test_scores, (*self.rows, self.summary)))

    @property
    def state(self) -> str:
        return "finished" if self.summary else "not finished" if self.rows else "nothing logged yet"

    @property
    def model(self) -> str | None:
        return (
            self.summary.get("model")
            or self.config.get("model", {}).get("name")
            or self.config.get("init_from")
        )


def describe(folder: storage.Path) -> Page:
    run = Run.read(folder)
    rows, config, result, warnings = run.curves, run.config, run.result, run.summary.get("warnings", [])
    splits = {prefix: name for prefix, name in _SPLITS.items() if run.has_test or prefix != "eval"}
    alerts = [f"Step {w['step']:,}: {w['message']}" for w in warnings]
    if run.is_fit and "tuning" in run.summary:
        rows = Workdir(folder).tuning(run.summary["tuning"]["run"]).rows()
    sections = [
        Section("Warnings", warnings=[*caveats.about_classes(result), *alerts]),
        Section("Training", charts=_training_charts(rows, splits)),
        Section("Stability", charts=_stability_charts(rows, read_rows(Workdir(folder).gradients), warnings)),
        Section("Speed", charts=_speed_charts(rows)),
        _classes(result),
        _reliability(result.get("reliability", []), run.summary.get("frequencies", "")),
        _cross_validation(run.summary.get("fit"), run.is_tuned),
        *predictions.sections(result),
        predictions.suspects(run.details.get("train/suspects", [])),
        config_section(config),
    ]
    method = "tuned backbone and fitted head" if run.is_tuned else "fitted head"
    facts = (
        run.model,
        method if run.is_fit else config.get("objective", {}).get("name"),
        config.get("data", {}).get("source"),
        run.state,
    )
    return Page("Run", folder.name, " · ".join(filter(None, facts)), _headlines(run), sections)


def settings_of(folder: storage.Path) -> dict[str, Any]:
    """A run's config, without the keys that did not apply to it."""
    workdir = Workdir(folder)
    config = storage.read_object(workdir.config) if workdir.config.exists() else {}
    if summary := workdir.read_summary():
        unused = summary.get("unused_keys", ())
    else:
        unused = latest.run.unused_keys if (latest := workdir.latest()) and latest.run else ()
    for name in (*unused, "set_keys"):
        section, _, key = name.rpartition(".")
        (config.get(section, {}) if section else config).pop(key, None)
    return config


def config_section(config: Mapping[str, Any], title: str = "Config") -> Section:
    def shown(values: Mapping[str, Any]) -> dict[str, str]:
        return {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key, value in values.items()
            if value not in (None, "", []) and not isinstance(value, Mapping)
        }

    groups = {"": config, **{key: value for key, value in config.items() if isinstance(value, Mapping)}}
    settings = {name: shown(values) for name, values in groups.items() if shown(values)}
    return Section(title, "Keys that are not set, or do not apply, are left out.", settings=settings)


def _headlines(run: Run) -> list[tuple[str, str]]:
    latest, summary, result = run.latest, run.summary, run.result
    split = "Test" if run.has_test else "Validation"
    found = [
        (f"{split} {title}", measures.of(key).shown(result[key]))
        for key, title in charts.SCORE_TITLES.items()
        if key in result
    ]
    scores = {"eval/knn": "kNN accuracy", "monitor/knn": "kNN monitor"}
    if run.has_test or "accuracy" not in result:
        scores = {"validation/accuracy": "Validation accuracy", **scores}
    found += [(name, f"{latest[key]:.2%}") for key, name in scores.items() if key in latest]
    plain = {
        "train/loss": "Training loss",
        "step": "Steps",
        "params": "Parameters",
        "images_seen": "Images seen",
    }
    found += [(name, as_text(latest[key])) for key, name in plain.items() if key in latest]
    if "seconds" in summary:
        found.append(("Time", str(datetime.timedelta(seconds=round(summary["seconds"])))))
    return found


def _one(rows: Rows, key: str, title: str, **options: Any) -> list[Chart]:
    series = charts.series_of(rows, key, "", COLOURS[0])
    return charts.curves(title, [series], percent=charts.is_share(key), **options)


def _training_charts(rows: Rows, splits: Mapping[str, str]) -> list[Chart]:
    def by_split(measure: str, title: str) -> list[Chart]:
        series = [
            charts.series_of(rows, f"{prefix}/{measure}", name, COLOURS[list(_SPLITS).index(prefix)])
            for prefix, name in splits.items()
        ]
        return charts.curves(title, series, percent=charts.is_share(measure))

    shots = sorted({key for row in rows for key in row if "fewshot" in key}, key=lambda key: (len(key), key))
    fewshot = [charts.series_of(rows, key, key, colour) for key, colour in zip(shots, COLOURS, strict=False)]
    return [
        *by_split("loss", "Loss"),
        *(chart for key in charts.SCORE_TITLES for chart in by_split(key, charts.title_of(key))),
        *by_split("knn", "kNN accuracy"),
        *charts.curves("Few-shot accuracy", fewshot, percent=True),
        *_one(rows, "train/learning_rate", "Learning rate", scale="from_zero"),
        *_one(rows, "train/gradient_norm", "Gradient norm", scale="log"),
    ]


def _stability_charts(rows: Rows, gradients: Rows, warnings: Rows) -> list[Chart]:
    def marks(kind: str) -> list[int]:
        return [warning["step"] for warning in warnings if warning["kind"] == kind]

    layers = [
        charts.series_of(gradients, f"gradient_max/{layer}_layer", f"{layer.title()} layer", colour)
        for layer, colour in zip(("first", "last"), COLOURS, strict=False)
    ]
    note = "At every step. In MoCo v3's study, a spike starts in the first layer and comes with a kNN dip."
    found = _one(
        rows, "monitor/knn", "kNN monitor", marks=marks("dip"), note="Dips are a sign of instability."
    )
    found += charts.curves("Largest gradient", layers, scale="log", marks=marks("spike"), note=note)
    for key, (title, meaning) in _COLLAPSE.items():
        found += _one(rows, key, title, scale="from_zero", marks=marks("collapse"), note=meaning)
    return found


def _speed_charts(rows: Rows) -> list[Chart]:
    measures = {
        "images_per_second": ("Throughput", "Images a second over all devices, without evaluation."),
        "input_wait": ("Input wait", "The share of time that the loop waited for the next batch."),
        "utilisation": ("Utilisation", "The model's FLOPs as a share of the devices' peak."),
    }
    return [
        chart
        for key, (title, note) in measures.items()
        for chart in _one(rows, f"speed/{key}", title, scale="from_zero", note=note)
    ]


def _about_intervals(result: Mapping[str, Any]) -> str:
    sentences = [
        f"The 95% interval of the {charts.SCORE_TITLES[name]} is {low:.1%} to {high:.1%}."
        for name, (low, high) in caveats.intervals(result).items()
    ]
    return " ".join([f"{result['count']:,} images were scored.", *sentences]) if "count" in result else ""


def _class_table(per_class: Rows) -> Table:
    columns = {key: title for key, title in _CLASS_SCORES.items() if key in per_class[0]}
    ranked = sorted(
        (entry for entry in per_class if entry["count"]), key=lambda entry: [entry[key] for key in columns]
    )
    rows = [
        [
            cell(entry["label"]),
            cell(entry["count"]),
            *(share(entry[key], bar=place == 0) for place, key in enumerate(columns)),
        ]
        for entry in ranked
    ]
    return Table("classes.csv", ("Class", "Images", *columns.values()), rows, "Classes, worst first")


def _classes(result: Mapping[str, Any]) -> Section:
    per_class, confusion = result.get("per_class", []), result.get("confusion", [])
    section, names = Section("Classes", _about_intervals(result)), [entry["label"] for entry in per_class]
    if not confusion:
        return section
    present = sorted({index for true, predicted, _ in confusion for index in (true, predicted)})
    if len(present) <= _MOST_NAMED_CLASSES:
        counts = {(true, predicted): count for true, predicted, count in confusion}
        matrix = [[counts.get((true, predicted), 0) for predicted in present] for true in present]
        section.matrix = Matrix([names[index] for index in present], matrix)
    else:
        section.charts = [charts.large_confusion(confusion, len(names))]
    section.tables = [_class_table(per_class)]
    errors = sorted((entry for entry in confusion if entry[0] != entry[1]), key=lambda entry: -entry[2])
    if errors and not section.matrix:
        pairs = [[cell(names[true]), cell(names[predicted]), cell(n)] for true, predicted, n in errors[:200]]
        section.tables.append(
            Table("confusions.csv", ("Class", "Taken for", "Images"), pairs, "Commonest confusions")
        )
    return section


def _reliability(bins: Rows, assumption: str) -> Section:
    note = f"Of the images that get 80%, about 80% should be right. {assumption}"
    return Section("Reliability", note.strip(), charts=[charts.reliability(bins)] if bins else [])


def _cross_validation(fit: Mapping[str, Any] | None, is_tuned: bool) -> Section:
    if not fit or not fit["tried"]:
        return Section("Cross-validation")
    header = "Penalty (l2)", charts.title_of(fit["metric"]), "Loss", "Chosen"
    score = share if charts.is_share(fit["metric"]) else cell
    rows = [
        [cell(each["l2"]), score(each["score"]), cell(each["loss"]), cell("yes" * (each["l2"] == fit["l2"]))]
        for each in fit["tried"]
    ]
    note = f"The fitted head's scores on {fit['images']:,} training images, each left out in one fold."
    note += " The backbone was tuned on these images, so new ones score less." * is_tuned
    return Section("Cross-validation", note, tables=[Table("cross_validation.csv", header, rows)])
