"""The note that our exports carry, with whatever their format has no field for. Other readers ignore it."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

import safetensors.numpy

from vit_jax import limits, migrations, storage
from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError
from vit_jax.frequencies import Frequencies
from vit_jax.models import ModelSpec, Role
from vit_jax.weights import heads, position_tables
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files.folders import Settings
from vit_jax.weights.seen import Seen

KEY = "vit_jax_export"
VERSION = 1
_SEEN_KEY = "vit_jax_seen"


@dataclasses.dataclass(frozen=True)
class _Note:
    version: int
    spec: dict[str, Any]
    preprocessing: dict[str, Any]
    sigmoid: bool
    regression: bool
    labels: tuple[str, ...] | None
    seen: str | None
    frequencies: Frequencies | None
    segmentation: bool
    mask_keys: dict[str, Any]


def write(weights: Weights, lists: bool = True) -> dict[str, Any]:
    """A folder has other places for labels and training images, and its head may be trained on elsewhere."""
    described = weights.spec.to_dict(), dataclasses.asdict(weights.preprocessing)
    weights = weights if lists else dataclasses.replace(weights, labels=None, seen=None, frequencies=None)
    seen = weights.seen.as_text() if weights.seen else None
    kind = weights.sigmoid, weights.regression
    masks = weights.segmentation, weights.mask_keys
    note = _Note(VERSION, *described, *kind, weights.labels, seen, weights.frequencies, *masks)
    return dataclasses.asdict(note)


def as_safetensors(arrays: dict[str, Any], seen: Seen | None) -> bytes:
    """The header lists the training images. In config.json, they would be printed with the config."""
    content = safetensors.numpy.save(arrays, {"format": "pt"})
    if not seen:
        return content
    # The library writes several entries in a random order, so the same weights would give other bytes.
    end = 8 + int.from_bytes(content[:8], "little")
    stored = json.loads(content[8:end])
    stored["__metadata__"][_SEEN_KEY] = seen.as_text()
    header = json.dumps(stored).encode()
    header += b" " * (-len(header) % 8)
    return b"".join([len(header).to_bytes(8, "little"), header, memoryview(content)[end:]])


def seen_in(header: Mapping[str, str], origin: str) -> Seen | None:
    return Seen.from_text(header[_SEEN_KEY], origin) if _SEEN_KEY in header else None


def parse(text: str | bytes, origin: str) -> Weights:
    """For a format that keeps the note as text."""
    try:
        values = dict(limits.parse_json(KEY, text))
    except (ValueError, TypeError):
        raise UserError(f"{origin} has a damaged {KEY} entry; export it again.") from None
    return read(Settings(origin, values))


def read(stored: Settings) -> Weights:
    """Everything but the parameters."""
    if stored.get("version", VERSION) > VERSION:
        raise UserError(f"{stored.origin} was exported by a newer vit-jax; upgrade to read it.")
    try:
        note = storage.typed(_Note, migrations.export_note(dict(stored.values)))
        spec, preprocessing = ModelSpec.from_dict(note.spec), Preprocessing.from_dict(note.preprocessing)
    except UserError:
        raise
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{stored.origin} has a {KEY} entry that this vit-jax does not understand ({error}). Upgrade to"
            " the version that wrote it, or export it again."
        ) from None
    return Weights(
        spec,
        {},
        preprocessing,
        labels=note.labels or None,
        sigmoid=note.sigmoid,
        regression=note.regression,
        segmentation=note.segmentation,
        mask_keys=note.mask_keys,
        frequencies=note.frequencies,
        seen=None if note.seen is None else Seen.from_text(note.seen, stored.origin),
    )


def refine(weights: Weights, noted: Weights, render: Callable[[Preprocessing], object]) -> Weights:
    """Adds a note's detail to a folder's own settings, which win: their library may have changed them.

    `render` gives the format's own description of a preprocessing.
    """
    training = set(weights.spec.keys_of(Role.RUN, Role.INIT)) - {"pre_logits"}  # The tensors show that one.
    spec = weights.spec.replace(**{key: x for key, x in noted.spec.to_dict().items() if key in training})
    unchanged = render(noted.preprocessing) == render(weights.preprocessing)
    weights = dataclasses.replace(
        weights, spec=spec, preprocessing=(noted if unchanged else weights).preprocessing
    )
    if not (spec.is_transformer and noted.spec.is_transformer):
        return weights
    if spec.swiglu:  # It has no GELU, so no format states one.
        weights = dataclasses.replace(weights, spec=spec.replace(gelu=noted.spec.gelu))
    return heads.narrowed(position_tables.as_noted(weights, noted.spec), noted.spec.pool)
