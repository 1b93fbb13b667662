"""What a file's tensors do not show, as its other entries or its location's `#KEY=VALUE` state it."""

import csv
import dataclasses
import logging
import math
import typing
from collections.abc import Callable, Mapping
from typing import Any

from vit_jax import limits, storage
from vit_jax.data.preprocessing import INTERPOLATIONS
from vit_jax.errors import UserError
from vit_jax.models.vit_config import Resize
from vit_jax.weights import classes, heads
from vit_jax.weights.bundle import Doubt, Weights
from vit_jax.weights.files import leftovers
from vit_jax.weights.files.tensors import has_word
from vit_jax.weights.formats import pixels

log = logging.getLogger(__name__)

NORMALISATIONS = {
    "imagenet": (pixels.IMAGENET.mean, pixels.IMAGENET.std),
    "half": ((0.5,), (0.5,)),
    "clip": (pixels.CLIP.mean, pixels.CLIP.std),
    "none": ((0.0,), (1.0,)),
}
NORMALISATION = Doubt(
    "images",
    ("mean", "std"),
    "does not say how its images were normalised",
    "#normalisation=imagenet (ImageNet's mean and std), #normalisation=half (0.5 and 0.5),"
    " #normalisation=clip, #normalisation=none (pixels from 0 to 1) or #mean=R,G,B#std=R,G,B",
)
GELU = Doubt(
    "model",
    ("gelu",),
    "does not say which GELU it uses",
    "#gelu=erf (the usual one), #gelu=quick (OpenAI's CLIP) or #gelu=tanh (SigLIP)",
)


def _numbers(value: Any) -> tuple[float, ...]:
    items = value.split(",") if isinstance(value, str) else value
    numbers = tuple(map(float, items if isinstance(items, list | tuple) else [items]))
    if not all(map(math.isfinite, numbers)):
        raise ValueError
    return numbers


def _pixels(value: Any) -> tuple[float, ...]:
    if max(map(abs, numbers := _numbers(value))) > 2:  # Those are for pixels from 0 to 255.
        raise ValueError
    return numbers


def _size(value: Any) -> tuple[int, ...]:
    """timm's has the channels in front."""
    return tuple(map(int, (_numbers(value) * 2)[-2:]))


def _names(value: Any, entry: str = "") -> tuple[str, ...]:
    """From a list, or a dict from names to numbers or the other way round. Names may be numbers too."""
    if isinstance(value, Mapping):
        is_by_name = not entry.startswith("id") and all(isinstance(x, int) for x in value.values())
        by_number = dict((x, key) if is_by_name else (int(key), x) for key, x in value.items())
        value = [by_number[number] for number in range(len(value))]
    if not isinstance(value, list | tuple) or not all(isinstance(name, str | int) for name in value):
        raise ValueError
    return tuple(map(str, value))


def _listed_names(text: str) -> str | tuple[str, ...]:
    """An order, a file with JSON or with a name on each line, or the names themselves."""
    if text in classes.ORDERS:
        return text
    if "," in text and not text.endswith((".txt", ".json")):
        return tuple(next(csv.reader([text])))
    if not (path := storage.as_path(text)).exists():
        raise UserError(f"#classes={text} names no file. Give {classes.class_choices()}.")
    if text.endswith(".json"):
        return _names(storage.read_json(path))
    limits.check_file(path)
    return tuple(filter(None, map(str.strip, path.read_bytes().decode("utf-8-sig").splitlines())))


def _one_of(*choices: str, **synonyms: str) -> tuple[Callable[[Any], str], str]:
    return ({choice: choice for choice in choices} | synonyms).__getitem__, " or ".join(choices)


# A location's keys: how to read each one, and what it takes.
_KEYS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "normalisation": _one_of(*NORMALISATIONS),
    **dict.fromkeys(("mean", "std"), (_pixels, "one number or one a channel, for pixels from 0 to 1")),
    "resize": _one_of("short_side", "squash", center="short_side", shortest="short_side"),
    "crop_fraction": (float, "a number"),
    "interpolation": _one_of(*INTERPOLATIONS),
    "classes": (_listed_names, classes.class_choices()),
    "pool": (str, ""),
    "gelu": _one_of("erf", "tanh", "quick"),
    "norm_eps": (lambda text: _numbers(text)[0], "a number"),
    "position_resize": _one_of(*typing.get_args(Resize)),
    "num_heads": (int, "a whole number"),
    "ignore": (lambda text: tuple(filter(None, text.split(","))), ""),
    "base": (str, ""),
}
_READERS = {key: read for key, (read, _) in _KEYS.items()} | {"size": _size}
# What trainers call them.
_ENTRIES = {
    **{f"{x}{key}": key for key in ("mean", "std") for x in ("", "image_", "img_", "norm_", "normalize_")},
    **dict.fromkeys(("crop_mode", "image_resize_mode"), "resize"),
    **dict.fromkeys(("interpolation", "image_interpolation"), "interpolation"),
    **dict.fromkeys(("classes", "class_names", "labels", "label_names", "categories"), "classes"),
    **dict.fromkeys(("class_to_idx", "idx_to_class", "label2id", "id2label"), "classes"),
    **dict.fromkeys(("input_size", "img_size", "image_size"), "size"),
    "crop_pct": "crop_fraction",
    **{key: key for key in ("num_heads", "gelu")},
}
_KNOWN = f"{leftovers.HARMLESS}|{leftovers.SETTINGS}|arch|architecture|model|backbone|gp|global_pool"


def of_location(location: str, texts: Mapping[str, str]) -> dict[str, Any]:
    stated = {}
    for key, text in texts.items():
        if (key := key.replace("normalization", "normalisation")) not in _KEYS:
            raise UserError(f"{location} has the unknown key {key}. Choose from: {', '.join(_KEYS)}.")
        read, takes = _KEYS[key]
        try:
            stated[key] = read(text)
        except UserError:
            raise
        except (ValueError, TypeError, LookupError):
            raise UserError(f"#{key} takes {takes}, not {text!r}.") from None
    named = NORMALISATIONS.get(stated.pop("normalisation", ""), ())
    return dict(zip(("mean", "std"), named, strict=False)) | stated


def of_entries(origin: str, entries: leftovers.Entries, given: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint states, unless it is `given`. Two entries that disagree are both refused."""
    found: dict[str, dict[str, Any]] = {}
    unread = []
    for name, value in (entries.outer | entries.settings).items():
        key = _ENTRIES.get(last := name.rpartition(".")[2])
        # A number of classes, or the path of their list, names none.
        if key in given or leftovers.is_empty(value) or (key == "classes" and isinstance(value, int | str)):
            continue
        if key:
            try:
                found.setdefault(key, {})[name] = (
                    _names(value, last) if key == "classes" else _READERS[key](value)
                )
            except (ValueError, TypeError, LookupError, OverflowError):
                unread.append(name)
        elif name in entries.outer and not has_word(last, _KNOWN):
            unread.append(name)
    sides = [x for key in ("val_crop_size", "val_resize_size") for x in entries.named(key)]  # torchvision's.
    if [*map(type, sides)] == [int, int] and 0 < sides[0] <= sides[1]:
        found.setdefault("crop_fraction", {})["val_crop_size"] = sides[0] / sides[1]
    for key, values in found.items():
        if len(set(values.values())) > 1 and key != "size":  # The position table settles that.
            raise UserError(
                f"{origin} has entries that disagree: {', '.join(values)}. Add the wrong one to the location,"
                f" as in #ignore={list(values)[-1]}."
            )
    leftovers.refuse(origin, unread)
    return {key: next(iter(values.values())) for key, values in found.items() if values}


def apply(weights: Weights, stated: Mapping[str, Any]) -> Weights:
    """The weights as stated, without the doubts that this settles."""
    changes = {key: stated[key] for key in vars(weights.preprocessing) if key in stated and key != "size"}
    weights = weights.prepared(**changes)
    if constants := {key: stated[key] for key in ("gelu", "norm_eps", "position_resize") if key in stated}:
        weights.spec.check_used(constants)
        weights = dataclasses.replace(weights, spec=weights.spec.replace(**constants))
    if "pool" in stated:
        weights = heads.with_pool(weights, stated["pool"])
    if "classes" in stated and weights.num_classes:
        weights = classes.with_classes(weights, stated["classes"])
    if NORMALISATION in weights.doubts and stated.keys() >= {"mean", "std"}:
        framing = (
            f"#{x}={getattr(weights.preprocessing, x)}" for x in ("resize", "crop_fraction", "interpolation")
        )
        log.info(f"Images for {weights.origin} are framed with {''.join(framing)}.")
    return weights.settled(stated)
