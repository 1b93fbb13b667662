"""A sweep's results: trials grouped over seeds and ranked, as sweep.json, results.csv and text."""

import collections
import json
import logging
import math
import statistics
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vit_jax import outputs, storage
from vit_jax.analysis import spreadsheet
from vit_jax.runtime.record import has_test_scores, is_better

log = logging.getLogger(__name__)
_TABLE = "results.csv"
Entry = Mapping[str, Any]  # One of sweep.json's "trials".
_SCORES = ("mean", "std", "test_mean", "test_std")
_LAST_COLUMNS = ["metric", "runs", "diverged", "pending", *_SCORES, "workdirs"]
is_record = outputs.json_with("metric", "trials", "table")


def check(folder: storage.Path, overwrite: bool = False) -> None:
    """Refuses a folder in which `write` would fail, or would replace a file of the user's."""
    outputs.check_writable(folder, "--workdir")
    files = {"sweep.json": is_record, _TABLE: _is_unchanged}
    outputs.check_replaceable(folder, files, overwrite=overwrite, flag="--workdir")


def _table(folder: storage.Path) -> outputs.Output:
    """It takes no lock, since all the shards of a sweep write it. `write` has seen to a user's changes."""
    return outputs.Output("sweep", folder, [_TABLE], overwrite=True, flag="--workdir")


def _is_unchanged(path: storage.Path) -> bool:
    """A table that has lost its receipt can still be told from the record beside it."""
    record = path.with_name("sweep.json")
    return _table(path.parent).is_ours(path) or path.read_bytes() == _as_csv(storage.read_json(record))


def write(folder: storage.Path, metric: str, entries: Sequence[Entry]) -> dict[str, Any]:
    result = {"metric": metric, "trials": list(entries), "table": rank(metric, entries)}
    result, table = json.loads(json.dumps(result)), folder / _TABLE
    with storage.writing(folder, "--workdir"):
        # An edit in mid-sweep must neither be lost nor stop the trials that are being paid for.
        if table.exists() and not outputs.recognised(table, _is_unchanged):
            edited = table.read_bytes()
            storage.write_whole(kept := folder / f"results.edited-{zlib.crc32(edited):08x}.csv", edited)
            log.info(f"{table} had been changed. That version is now {kept.name}.")
        _table(folder).write({_TABLE: _as_csv(result)})
        storage.write_json(folder / "sweep.json", result)
    return result


def rank(metric: str, entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """A row for each group of settings, best first. Ties keep the sweep's order.

    Settings that diverged with any seed come after those that never did, since the mean of the survivors
    flatters them. Settings with no result yet come last, with no rank.
    """
    groups: dict[str, list[Entry]] = collections.defaultdict(list)
    for entry in entries:
        groups[json.dumps(entry["settings"], sort_keys=True)].append(entry)
    better = next((entry["summary"].get("better") for entry in entries if entry["summary"]), None)
    sign = -1 if is_better(metric, 1, 0, better) else 1

    def order(pair: tuple[dict[str, Any], list[Entry]]) -> tuple[bool, bool, float]:
        row, group = pair
        return not row["runs"], any(e["status"] == "diverged" for e in group), sign * (row["mean"] or 0)

    ordered = sorted(((_row(metric, group), group) for group in groups.values()), key=order)
    return [{"rank": place if row["runs"] else None, **row} for place, (row, _) in enumerate(ordered, 1)]


def _row(metric: str, group: Sequence[Entry]) -> dict[str, Any]:
    results = [entry["summary"] for entry in group if entry["summary"]]
    results = [result for result in results if math.isfinite(result.get(metric, math.nan))]
    test_metric = metric.replace("validation/", "eval/", 1)
    tests = [result[test_metric] for result in results if test_metric in result and has_test_scores(result)]
    scores = (*_mean_and_spread([result[metric] for result in results]), *_mean_and_spread(tests))
    return {
        "settings": group[0]["settings"],
        "runs": len(results),
        **dict(zip(_SCORES, scores, strict=True)),
        "trials": [entry["id"] for entry in group],
    }


def _mean_and_spread(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The spread is the sample standard deviation, which one run does not have."""
    if not values or not all(map(math.isfinite, values)):
        return None, None
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def _setting_names(result: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(name for entry in result["trials"] for name in entry["settings"]))


def _groups(result: Mapping[str, Any]) -> Iterator[tuple[Mapping[str, Any], dict[str, int], list[str]]]:
    """Each row of the table, with the numbers of its trials that have no result, and the trials' workdirs."""
    by_id = {entry["id"]: entry for entry in result["trials"]}
    for row in result["table"]:
        statuses = [by_id[name]["status"] for name in row["trials"]]
        unscored = {status: statuses.count(status) for status in ("diverged", "pending")}
        yield row, unscored, [by_id[name]["workdir"] for name in row["trials"]]


def _setting(row: Mapping[str, Any], name: str) -> Any:
    """Empty if the trial leaves the key alone, which is not the same as setting it to None."""
    value = row["settings"].get(name, "")
    if isinstance(value, tuple | list):
        return f"({', '.join(map(str, value))})"
    return "None" if value is None else value


def _as_csv(result: Mapping[str, Any]) -> bytes:
    names, rows = _setting_names(result), []
    for row, unscored, workdirs in _groups(result):
        settings, scores = (_setting(row, name) for name in names), (row[name] for name in _SCORES)
        counts = (row["runs"], *unscored.values())
        rows.append([row["rank"], *settings, result["metric"], *counts, *scores, " ".join(workdirs)])
    text = spreadsheet.csv_text(["rank", *names, *_LAST_COLUMNS], rows)
    encoding = "ascii" if text.isascii() else "utf-8-sig"  # Excel needs the mark.
    return text.encode(encoding, "backslashreplace")


def as_text(result: Mapping[str, Any]) -> str:
    names = _setting_names(result)
    rows = [["rank", *names, "runs", result["metric"], "test", "workdir"]]
    for row, unscored, (workdir, *others) in _groups(result):
        notes = ", ".join(f"{count} {status}" for status, count in unscored.items() if count)
        runs = f"{row['runs']} ({notes})" if notes else str(row["runs"])
        settings = (str(_setting(row, name)) for name in names)
        scores = _with_spread(row["mean"], row["std"]), _with_spread(row["test_mean"], row["test_std"])
        rows.append([str(row["rank"] or "-"), *settings, runs, *scores, workdir + ", ..." * bool(others)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _with_spread(mean: float | None, spread: float | None) -> str:
    return "-" if mean is None else f"{mean:.4f}" + ("" if spread is None else f" +- {spread:.4f}")
