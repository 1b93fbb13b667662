"""What an accuracy hides: uneven classes, a small test set, and classes that the model never gets.

It reads what evaluation.json and `eval --json` hold.
"""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from vit_jax import migrations
from vit_jax.frequencies import UNEVEN

Entries = Sequence[Mapping[str, Any]]  # "per_class"

_SMALL = 2000  # With this many images, an interval reaches at most 2.2 points each way.
_MOST_NAMES = 10
_Z = statistics.NormalDist().inv_cdf(0.975)


def of_run(summary: Mapping[str, Any], details: Mapping[str, Any]) -> dict[str, Any]:
    """A run's summary.json and evaluation.json, under the names that `eval --json` uses."""
    found = {
        key.removeprefix("eval/"): x for key, x in {**summary, **details}.items() if key.startswith("eval/")
    }
    return migrations.scores(found)


def is_uneven(result: Mapping[str, Any]) -> bool:
    """In the images that were scored, or in those that were trained on."""
    scored = [entry["count"] for entry in result.get("per_class", ())]
    sizes = ([count for count in counts if count] for counts in (scored, result.get("train_counts", ())))
    return any(counts and max(counts) >= UNEVEN * min(counts) for counts in sizes)


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """The 95% interval of a share of `count` images. Unlike share +- 2 errors, it holds near 0 and 1."""
    weight = _Z**2 / count
    centre, reach = share + weight / 2, math.sqrt(weight * (share * (1 - share) + weight / 4))
    return max(0.0, (centre - reach) / (1 + weight)), min(1.0, (centre + reach) / (1 + weight))


def mean_interval(shares: Sequence[float], counts: Sequence[int]) -> tuple[float, float]:
    """The 95% interval of the mean of independent shares: the wider of two estimates, at each end.

    Adding the shares' own intervals in quadrature is too narrow for many tiny classes. Taking the mean as one
    share is too narrow for a rare, hard class among common, easy ones.
    """
    lows, highs = zip(*map(wilson_interval, shares, counts), strict=True)
    mean = statistics.fmean(shares)
    low, high = wilson_interval(mean, _effective_count(counts))
    below, above = (math.dist(shares, ends) / len(shares) for ends in (lows, highs))
    return min(low, mean - below), max(high, mean + above)


def _effective_count(counts: Sequence[int]) -> float:
    """A rare class weighs as much as a common one, so a large test set can be worth few images."""
    return len(counts) * statistics.harmonic_mean(counts)


def intervals(result: Mapping[str, Any]) -> dict[str, tuple[float, float]]:
    """Of "accuracy" and "balanced_accuracy", for each that rests on few images."""
    found = {}
    if 0 < result.get("count", 0) < _SMALL and "accuracy" in result:
        found["accuracy"] = wilson_interval(result["accuracy"], result["count"])
    scored = [entry for entry in result.get("per_class", ()) if entry["count"]]
    counts = [entry["count"] for entry in scored]
    if "balanced_accuracy" in result and scored and round(_effective_count(counts)) < _SMALL:
        found["balanced_accuracy"] = mean_interval([entry["accuracy"] for entry in scored], counts)
    return found


def about_classes(result: Mapping[str, Any]) -> list[str]:
    """A sentence each for the classes that are never predicted, never right, or not tested."""
    per_class, trained = result.get("per_class", ()), result.get("train_counts")
    guesses: collections.Counter[int] = collections.Counter()
    for _, predicted, count in result.get("confusion", ()):
        guesses[predicted] += count
    groups: dict[str, list[str]] = {"Never predicted": [], "Never right": [], "No images to score": []}
    for index, entry in enumerate(per_class):
        if not entry["count"]:
            if trained and trained[index]:  # A model may have a thousand classes that this data lacks.
                groups["No images to score"].append(entry["label"])
        elif not entry.get("predicted", guesses[index]):
            groups["Never predicted"].append(entry["label"])
        elif not entry.get("recall", entry["accuracy"]):
            groups["Never right"].append(entry["label"])
    return [f"{heading}: {_listed(names)}." for heading, names in groups.items() if names]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(map(repr, names[:_MOST_NAMES])) + more
