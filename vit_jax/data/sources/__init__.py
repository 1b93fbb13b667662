"""Opens any source, and decides which examples train, validate and test."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from vit_jax import limits, storage
from vit_jax.data import roles
from vit_jax.data.photos import Copies
from vit_jax.data.sources import audit
from vit_jax.data.sources.base import FromPython, Request
from vit_jax.data.sources.files import FileStore
from vit_jax.data.sources.spec import SourceSpec
from vit_jax.data.splits import ROLE_NAMES, NoLabels, Source, Split, as_array
from vit_jax.errors import UserError, unknown

logger = logging.getLogger(__name__)

FROM_PYTHON = FromPython.word
HOLDOUT = "holdout"  # As data.test_split: the examples that a plain run would hold out to validate on.
_SLICE = re.compile(r"(?P<name>.+?)\[(?P<start>-?[\d.]+%|-?\d+)?:(?P<stop>-?[\d.]+%|-?\d+)?\]")


def open_source(
    spec: SourceSpec,
    *,
    image_size: tuple[int, int] = (224, 224),
    need_validation: bool = False,
    need_labels: bool = True,
    verify: bool = True,
    data: Mapping[str, Any] | None = None,
) -> Source:
    """Opens `spec.source`, without decoding anything but for the scan of image files.

    A validation split is held out of the training data if there is none and `need_validation` asks for
    one, or if a labelled source has nothing else to evaluate on; `spec.holdout = 0` turns the latter off.
    `verify=False` skips the scan. Only `synthetic` reads `image_size`. `data` holds splits to open in
    place of `spec.source`, as `vit_jax.train` takes them.
    """
    spec = spec if data is None else spec.replace(source=FROM_PYTHON)
    request = Request(spec.source, image_size, need_labels, verify, data)
    source = _without_holdout(spec).reader_for(request).open(request)
    return with_roles(source, spec, need_validation=need_validation)


def _without_holdout(spec: SourceSpec) -> SourceSpec:
    return spec.replace(test_split=None) if spec.test_split == HOLDOUT else spec


def with_roles(source: Source, spec: SourceSpec, *, need_validation: bool = False) -> Source:
    """Turns a source's own splits into the train, validation and test splits that `spec` asks for."""
    tests_on_holdout = spec.test_split == HOLDOUT
    splits = _assign_roles(source, _without_holdout(spec))
    source = _noting_unused(source, spec, splits.values())
    if spec.multi_label is False and source.multi_label:
        raise UserError(f"{source.name} has images with several labels, but data.multi_label is False.")
    multi_label = source.multi_label or bool(spec.multi_label)
    for split in splits.values():
        split.store.multi_label = multi_label
        split.store.scale = dataclasses.replace(split.store.scale, stated=spec.pixel_range)
    if spec.cache_photos:
        source = _with_copies(source, spec, splits.values())
    held_out = False
    if "train" in splits:
        if tests_on_holdout:
            splits["train"], splits["test"] = _hold_out(splits["train"], spec.holdout)
            if not splits["test"].count:
                raise UserError(
                    f"data.holdout={spec.holdout} of {source.name} leaves nothing to test on."
                    " Add a test folder or more images, or change data.holdout."
                )
        nothing_to_score = source.labelled and len(splits) == 1 and spec.holdout > 0
        if held_out := "validation" not in splits and (need_validation or nothing_to_score):
            splits["train"], splits["validation"] = _hold_out(
                splits["train"], spec.holdout, gone=tests_on_holdout * spec.holdout
            )
            if not splits["validation"].count:
                if need_validation:
                    raise UserError(
                        f"A validation split is needed, but data.holdout={spec.holdout} of {source.name} "
                        "leaves it empty. Raise data.holdout, or add a validation split."
                    )
                held_out = False
                del splits["validation"]
        splits["train"] = _thin(splits["train"], spec)
    channels = spec.channels or source.channels
    if channels != source.channels and (channels not in (1, 3) or source.channels > 4):
        raise UserError(f"{source.name} has {source.channels} channel(s), not data.channels={channels}.")
    source = dataclasses.replace(
        source,
        splits={role: splits[role] for role in ROLE_NAMES if role in splits},
        channels=channels,
        multi_label=multi_label,
        held_out=held_out,
    )
    source = source.noting(cautions=audit.cautions(source))
    for caution in source.cautions:
        logger.warning(caution)
    return source


def _with_copies(source: Source, spec: SourceSpec, used: Collection[Split]) -> Source:
    stores = [split.store for split in used if isinstance(split.store, FileStore)]
    copies = Copies.open(spec.cache_scale, spec.cache_gb)
    for store in stores:
        store.copies = copies
    if stores or all(split.store.shape for split in used):  # Arrays need no decoding.
        return source
    return source.noting(["data.cache_photos has no effect, since this is not a folder or table of files."])


def _noting_unused(source: Source, spec: SourceSpec, used: Collection[Split]) -> Source:
    stores, named = {split.store for split in used}, roles.named(spec)
    idle = [
        n for n, split in source.splits.items() if split.store not in stores and n.casefold() not in named
    ]
    cautions = [
        f"{source.name} has a split {name!r} that is not used. If it belongs to the {role} split, correct its"
        f" name or add it to data.{role}_split with a +."
        for name in idle
        if (role := roles.role_of(name)) and role not in roles.requested(spec)
    ]
    return source.noting([f"Splits that are not used: {', '.join(idle)}."] if idle else [], cautions)


def reopen_source(spec: SourceSpec, fingerprint: str, **options: Any) -> Source:
    """`open_source` for a run that has begun: with the examples that it had, if any reading gives them."""
    refusal = source = None
    try:
        if (source := open_source(spec, **options)).fingerprint == fingerprint:
            return source
    except UserError as error:
        refusal = error
    literal = {
        key: x for key, x in {"layout": "plain", "unlabelled": "keep"}.items() if key in spec.used_keys()
    }
    with contextlib.suppress(UserError):
        if literal and (plain := open_source(spec.replace(**literal), **options)).fingerprint == fingerprint:
            logger.warning(
                f"This run goes on reading {spec.source} as it began to, but a new run would read it "
                "differently. See what `vit-jax data check` says."
            )
            return plain
    if source is None:
        raise refusal or AssertionError
    return source


def open_with_any_labels(spec: SourceSpec) -> Source:
    """Opens a source as supervised training would, or without labels if it has none."""
    try:
        return open_source(spec)
    except NoLabels:
        return open_source(spec, need_labels=False)


def _assign_roles(source: Source, spec: SourceSpec) -> dict[str, Split]:
    asked = roles.requested(spec)
    chosen = {role: _named_split(source, text) for role, text in asked.items()}
    for role, text in asked.items():
        part = _SLICE.fullmatch(text)
        if role != "train" and part and part["name"] in (spec.train_split or "").split("+"):
            raise UserError(
                f"data.{role}_split={text} lies inside data.train_split={spec.train_split}. Train on the"
                f" rest alone, as with {part['name']}[:90%] and {part['name']}[90%:]."
            )
    for role, aliases in ROLE_NAMES.items():
        if role in chosen:
            continue
        names = [name for name in source.splits if name.casefold() in aliases]
        if len(names) > 1:
            raise UserError(
                f"{source.name} has both {names[0]!r} and {names[1]!r}. Merge them, or choose one with "
                f"data.{role}_split."
            )
        # A split that was given another role, as in test_split="train[80%:]", does not play two.
        if names and not roles.named(spec) & set(aliases):
            chosen[role] = source.splits[names[0]]
    if not chosen:
        raise UserError(
            f"{source.name} has no usable train, validation or test split. Set data.train_split to one of: "
            f"{', '.join(source.splits) or '(there are none)'}."
        )
    for role, split in chosen.items():
        if not split.count:
            raise UserError(f"The {role} split of {source.name} is empty.")
    return chosen


def _named_split(source: Source, text: str) -> Split:
    """`name` or `name[start:stop]`. TFDS has resolved its own, richer, expressions already."""
    if text in source.splits:
        return source.splits[text]
    match = _SLICE.fullmatch(text)
    name = match["name"] if match else text
    by_folded = {key.casefold(): split for key, split in source.splits.items()}
    aliases = next((names for names in ROLE_NAMES.values() if name.casefold() in names), ())
    split = next((by_folded[key] for key in (name.casefold(), *aliases) if key in by_folded), None)
    if split is None:
        raise unknown(f"split of {source.name}", name, source.splits)
    if not match:
        return split
    bounds = [
        bound and (round(float(bound[:-1]) * split.count / 100) if bound.endswith("%") else int(bound))
        for bound in (match["start"], match["stop"])
    ]
    return split.sample(*slice(*bounds).indices(split.count)[:2])


def _hold_out(split: Split, share: float, gone: float = 0.0) -> tuple[Split, Split]:
    """What is kept, and what is held out. `gone` is the share that an earlier call has taken."""
    if share == 0:
        return split, split.select(range(0))
    if split.store.shuffled:
        kept = max(split.count - max(round(share * split.count), 1), 1)
        return split.select(range(kept)), split.select(range(kept, split.count))
    if not (split.random_access and split.store.can_stratify):  # Every label would mean every byte.
        kept = max(split.count - max(round(share * split.count), 1), 1)
        return split.sample(0, kept), split.sample(kept, split.count)
    labels = split.labels()
    classes = labels if labels.ndim == 1 else labels[:, 0]
    hashes = split.store.holdout_hashes(split.ids)
    draws = np.random.RandomState(0).rand(split.count) if hashes is None else hashes / 2.0**64
    draws = (draws - gone) / (1 - gone)
    by_class = np.lexsort((draws, classes))
    held = np.zeros(split.count, bool)
    for members in np.split(by_class, np.flatnonzero(np.diff(classes[by_class])) + 1):
        # A quota would push a file out whenever one is added; a threshold on its own hash never does.
        wanted = round(share * len(members)) if hashes is None else int((draws[members] < share).sum())
        held[members[: min(max(wanted, 1), len(members) - 1)]] = True
    return split.select(~held), split.select(held)


def _thin(split: Split, spec: SourceSpec) -> Split:
    """Applies `data.fraction`, then `data.exclude`."""
    if spec.fraction < 1:
        split = split.sample(0, max(round(spec.fraction * split.count), 1))
    if not spec.exclude:
        return split
    limits.check_file(spec.exclude, copies=2)
    try:
        lines = storage.as_path(spec.exclude).read_bytes().decode("utf-8-sig", "surrogateescape").splitlines()
    except OSError as error:
        raise UserError(f"data.exclude={spec.exclude} cannot be read: {error.strerror or error}.") from None
    keys = {line.split("\t")[0] for line in lines if line.strip()}
    ids = split.store.find(keys)
    if not len(ids) and not all(key.startswith("#") for key in keys):
        raise UserError(
            f"None of the {len(keys):,} examples in data.exclude={spec.exclude}, such as {max(keys)!r}, is "
            f"in the training data of {spec.source}. Make the list with `vit-jax data dedup` on this source."
        )
    kept = split.select(~np.isin(as_array(split.ids), ids)) if len(ids) else split
    if not kept.count:
        raise UserError(f"data.exclude={spec.exclude} leaves nothing to train on.")
    logger.info(
        "Leaving out %s training examples listed in %s.", f"{split.count - kept.count:,}", spec.exclude
    )
    return kept
