"""Brings what earlier releases stored into today's shape, once, at load.

No other module knows an old shape, or supplies a default for a stored field. Each function takes and returns
plain JSON.
"""

import statistics
from collections.abc import Mapping
from typing import Any

# Configs and models

_RESNET_KEYS = ("family", "pre_logits", "head_bias", "units", "width_factor")
_RESNETS = {
    "resnet": _RESNET_KEYS,
    "axial_resnet": (*_RESNET_KEYS, "num_heads"),
    "bit": (*_RESNET_KEYS, "groups", "group_norm_eps", "conv_standardisation", "conv_eps", "zero_pad_pool"),
}


def model(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A built-in model was stored with the keys of every family."""
    family = stored.get("family")
    if family not in ("vit", "axial_vit", *_RESNETS) or not stored.keys() >= {"patch_size", "zero_pad_pool"}:
        return dict(stored)
    own = _RESNETS.get(family) or stored.keys() - {"zero_pad_pool"}
    return {key: value for key, value in stored.items() if key in own}


def preprocessing(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Weights that were stored without a pixel range were trained on each file's usual range."""
    return {"pixel_range": [], **stored}


def config(stored: Mapping[str, Any], changed: list[str]) -> dict[str, Any]:
    """A whole config did not say which keys were set. `changed` are those that differ from their defaults."""
    return {"set_keys": changed, **stored}


_ADAPT = "Adapt a pretrained backbone to unlabelled images; objective="


def earlier_values(now: Mapping[str, Any]) -> dict[str, Any]:
    """What an installed config gave in the first release, where it has chosen otherwise `now`."""
    is_open = now["about"]["summary"].startswith(f"{_ADAPT}dinov2|")
    return {"objective.name": "dino", "objective.koleo_weight": 0.1} if is_open else {}


def kept_values(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `earlier_values` that a run has begun with."""
    began = stored["objective"]["name"] == "dino" and stored["about"]["summary"].startswith(_ADAPT)
    return {"objective.name": "dino"} if began and earlier_values(now) else {}


# Checkpoints and workdirs


def checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept everything at one level, and left out the fields that were newer than its run."""
    if stored["format_version"] > 1:
        return _with_later_fields(stored)
    arrays, config = (
        {name: x | {"copy_of": None} for name, x in stored["arrays"].items()},
        stored.get("config", {}),
    )
    groups = {name.partition("/")[0] for name in arrays}
    live = {name: entry for name, entry in arrays.items() if name.startswith("objective/batch_stats/")}
    # An average that has no BatchNorm statistics does not fit the live ones, unless its backbone never moved.
    lacks = "average" in groups and "average_stats" not in groups and bool(live)
    is_averaged = "average" in groups and (not lacks or config["objective"]["name"] == "linear_probe")
    for name, entry in live.items() if lacks else ():
        arrays[name.replace("objective/batch_stats", "average_stats", 1)] = entry | {"copy_of": name}
    weights: Any = "model" in stored and {
        **_architecture(stored),
        "labels": stored["labels"],
        "sigmoid": stored["sigmoid"],
        "kept_parts": stored.get("kept_parts", []),
        "objective": config["objective"] if "kept_parts" in stored else {},
        "params": "average" if is_averaged else "params",
        "batch_stats": "average_stats" if is_averaged else "objective/batch_stats",
    }
    return _with_later_fields(
        {
            "format_version": 2,
            "step": stored["step"],
            "arrays": arrays,
            "is_best": stored.get("is_best", False),
            "weights": weights or None,
            "run": _run_record(stored) if "data" in stored else None,
        }
    )


def _with_later_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """Heads gave classes, and were not fitted again. `fit` weighted them equally, but did not count them."""
    run, weights = stored.get("run"), stored.get("weights")
    if isinstance(run, dict) and isinstance(run.get("inputs"), dict):
        later = {"inputs": {"pixels": None}, "decisions": {"refits_head": False}}
        stored = stored | {"run": run | {part: fields | run[part] for part, fields in later.items()}}
    if not isinstance(weights, dict):
        return stored
    count = len(weights["labels"]) if run and run["command"] == "fit" else 0
    equal = count and {"assumed": [0.5 if weights["sigmoid"] else 1 / count] * count, "data": None}
    return stored | {
        "weights": {"frequencies": equal or None, "predicts": "classes", "units": None} | weights
    }


def _architecture(stored: dict[str, Any]) -> dict[str, Any]:
    return {"model": stored["model"], "preprocessing": preprocessing(stored["preprocessing"])}


def _run_record(stored: dict[str, Any]) -> dict[str, Any]:
    config, machine, is_fit = stored["config"], dict(stored["machine"]), stored.get("fit_only", False)
    attention = {"": machine["attention"]} | machine.pop("phase_attention", {})
    fell_back = config["execution"]["dtype"] == "fastest" and machine["dtype"] == "float32"
    return {
        "command": "fit" if is_fit else "train",
        "config": config,
        "unused_keys": stored.get("unused_keys", []),
        "decisions": {
            "inherited": stored["inherited"] and _architecture(stored["inherited"]),
            "pixel_range": _architecture(stored)["preprocessing"]["pixel_range"],
            "loss": config["objective"]["loss"] or "auto",
            "head_competes": False,
            "shuffle": stored["data"].get("shuffle", "full"),
            "dtype": "float32" if fell_back else "auto",
            "plain_attention": [changes for changes, path in attention.items() if path == "plain"],
        },
        "inputs": {
            "data": stored["data"]["fingerprint"],
            "code": {},
            "weights": {},
            "frozen": (stored.get("frozen") or {}).get("checksum"),
        },
        "machine": machine,
        "better": stored.get("better", {}),
        "select_by": config["select_by"] if config["keep_best"] or config["early_stopping"] else None,
        "progress": {"flops": None} | stored["progress"],
        "fit": stored.get("fit"),
        "fitted_from": [config["init_from"], config["data"]["source"]] if is_fit else None,
        "wandb_id": stored.get("wandb_id"),
    }


def recipe_values(stored: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """By dotted name. A key that is newer than a run had, in effect, its default."""
    return defaults | stored


def readings(keys: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Changes to the `data.*` keys, of which one gives the examples that a stored run began with.

    The first release went on despite doubts, kept copies, and passed over images with no extension and many
    tables. Before that, it read no table in a folder.
    """
    trusting = {"layout": "accept"} if keys.get("layout") == "auto" else {}
    unseen = ["*.,*.json,*.xml,*.xlsx", "*.jsonl,*.ndjson,*.csv,*.tsv", "*.txt,*.lst"]
    first = [trusting | {"copies": "keep", "ignore": ",".join(unseen[:count])} for count in (1, 2, 3)]
    no_tables: dict[str, Any] = {"label_key": None, "split_key": None}  # Idle in a folder with no table.
    plain = first[0] | {"layout": "plain", "unlabelled": "keep"}
    every: list[dict[str, Any]] = [{}, trusting, *first, plain, first[2] | no_tables, plain | no_tables]
    usable = [{key: x for key, x in changes.items() if keys.get(key, x) != x} for changes in every]
    return [changes for at, changes in enumerate(usable) if changes not in usable[:at]]


def summary(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had the last step's scores on top, even if the run had selected another step."""
    stored = {"best": None, "better": {}, "inputs": None} | stored
    if "last" in stored or not stored["best"]:
        return stored
    scores = ("validation/", "eval/")
    last = {name: value for name, value in stored.items() if name.startswith(scores)}
    return (
        stored | {name: x for name, x in stored["best"].items() if name.startswith(scores)} | {"last": last}
    )


def evaluation(stored: dict[str, Any], summary: dict[str, Any]) -> dict[str, Any]:
    """Version 1 described the last step. That says nothing of another step which the run has selected."""
    best = summary.get("best")
    return {} if best and "last" not in summary and best.get("step") != summary.get("step") else stored


def weights_note(stored: dict[str, Any]) -> dict[str, Any]:
    """A study's note of its initial weights did not identify their run."""
    return {"run": None} | stored


# Launch records, exports and prepared data


def launch_record(stored: dict[str, Any]) -> dict[str, Any]:
    """launch.json. Formats 1 and 2 lack the time limit, the guard and some of a job's options."""
    request = stored.get("request")
    if isinstance(request, dict):
        added = {
            "job": {"benchmark": False, "overwrite": False, "imports": []},
            "policy": {"max_hours": None},
        }
        request = request | {
            part: fields | request[part]
            for part, fields in added.items()
            if isinstance(request.get(part), dict)
        }
    return {"started": 0.0, "guarded": False} | stored | {"request": request}


def launch_progress(stored: dict[str, Any]) -> dict[str, Any]:
    """A shard's file, which in formats 1 and 2 has one zone and keeps no times."""
    return {"zone": "", "requested_at": 0.0, "tended_at": 0.0, "interruptions": 0, "halted": []} | stored


def prepare_plan(stored: dict[str, Any]) -> dict[str, Any]:
    """prepared_from.json did not say which pixels its shards hold, and one of `readings` chose them."""
    return {"content": None, "read_otherwise": "content" not in stored} | stored


def export_note(stored: dict[str, Any]) -> dict[str, Any]:
    """The first exports could hold only classifiers, and said nothing of their training images."""
    return {
        "regression": False,
        "segmentation": False,
        "mask_keys": {},
        "seen": None,
        "frequencies": None,
    } | stored


def scores(stored: dict[str, Any]) -> dict[str, Any]:
    """The "eval/" entries of summary.json and evaluation.json, without that prefix.

    The first release gave each class's recall as its accuracy, and no mean. Where images have several labels,
    the classes' counts add up to more than the images, and the mean has no meaning.
    """
    if "macro_f1" in stored or not stored.get("per_class"):
        return stored
    per_class = [{"recall": e["accuracy"]} | e if "accuracy" in e else e for e in stored["per_class"]]
    stored = stored | {"per_class": per_class}
    if sum(entry["count"] for entry in per_class) != stored.get("count"):
        return stored
    return stored | {"balanced_accuracy": statistics.fmean(e["accuracy"] for e in per_class if e["count"])}
