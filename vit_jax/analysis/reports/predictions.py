"""The parts of a run's page that show single images and what was predicted for them."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from vit_jax.analysis.reports import charts
from vit_jax.analysis.reports.page import Picture, Section, Table, as_text, cell, data_address, share

Rows = Sequence[Mapping[str, Any]]


def sections(result: Mapping[str, Any]) -> list[Section]:
    if "per_target" in result:
        return _of_numbers(result["per_target"], result["mistakes"])
    if "per_mask_class" in result:
        return _of_masks(result["per_mask_class"], result["samples"], result["mistakes"])
    note = "The most confident errors, which is where wrong labels show."
    return [Section("Worst mistakes", note, pictures=_pictures(result.get("mistakes", [])))]


def _picture(entry: Mapping[str, Any], *caption: str) -> Picture:
    thumbnail = entry.get("thumbnail")
    return Picture(
        thumbnail and data_address("image/jpeg", base64.b64decode(thumbnail)), entry["name"], *caption
    )


def _pictures(entries: Rows) -> list[Picture]:
    return [
        _picture(each, each["label"], each["predicted"], f"{each['probability']:.0%}") for each in entries
    ]


def _of_numbers(targets: Rows, mistakes: Rows) -> list[Section]:
    drawn = [charts.against_truth(x["label"], x["true"], x["predicted"]) for x in targets if "true" in x]
    rows = [[cell(each[key]) for key in ("label", "mae", "rmse", "r2")] for each in targets]
    table = Table("targets.csv", ("Target", "MAE", "RMSE", "R²"), rows, "Targets")
    worst = [
        _picture(each, as_text(each["true"]), as_text(each["predicted"]), each["target"] * (len(targets) > 1))
        for each in mistakes
    ]
    return [
        Section("Predictions", charts=drawn, tables=[table]),
        Section("Worst mistakes", "The largest errors, which is where wrong targets show.", pictures=worst),
    ]


def _of_masks(classes: Rows, samples: Rows, mistakes: Rows) -> list[Section]:
    def pairs(entries: Rows) -> list[Picture]:
        return [
            _picture(each, "on the left", "on the right", f"mean IoU {each['miou']:.0%}") for each in entries
        ]

    rows = [
        [cell(each["label"], each["colour"]), cell(each["pixels"]), share(each["iou"])] for each in classes
    ]
    table = Table("classes.csv", ("Class", "Pixels", "IoU"), rows, "Classes")
    note = "Each photo lies under its true mask and under the predicted one. White pixels are ignored."
    return [
        Section("Masks", note, tables=[table], pictures=pairs(samples), are_pairs=True),
        Section("Worst masks", "This is where wrong masks show.", pictures=pairs(mistakes), are_pairs=True),
    ]


def suspects(entries: Rows) -> Section:
    rows = [
        [cell(each["name"]), cell(each["label"]), cell(each["predicted"]), share(each["probability"])]
        for each in entries
    ]
    table = Table("doubtful_labels.csv", ("Image", "Label", "Likeliest other", "Its probability"), rows)
    return Section(
        "Doubtful labels",
        "The training images whose labels are most likely wrong, the worst first. Each was judged by a head"
        " that had not seen it. Correct those that are wrong, and run the same command again.",
        tables=[table] if rows else [],
        pictures=_pictures([each for each in entries if "thumbnail" in each]),
    )
