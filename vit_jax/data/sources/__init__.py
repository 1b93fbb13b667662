"""Opens any source, and decides which examples train, validate and test."""

import contextlib
import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from vit_jax import limits, migrations, storage
from vit_jax.data import fields, roles
from vit_jax.data.photos import Copies
from vit_jax.data.sources import audit, doubts, field_checks, holdout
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
    learns: bool = True,
    checked: bool = True,
    data: Mapping[str, Any] | None = None,
    may_keep_channels: bool = False,
) -> Source:
    """Opens `spec.source`, without decoding anything but for the scan of image files.

    A validation split is held out of the training data if there is none and `need_validation` asks for
    one, or if a labelled source has nothing else to evaluate on; `spec.holdout = 0` turns the latter off.
    `verify=False` skips the scan. Only `synthetic` reads `image_size`. `learns=False` is for data that is
    only scored or stored, and `checked=False` for a run that has begun. `data` holds splits to open in
    place of `spec.source`, as `vit_jax.train` takes them. With `may_keep_channels`, `spec.channels` only
    converts between grey and colour, and any other images keep their own.
    """
    spec = spec if data is None else spec.replace(source=FROM_PYTHON)
    request = Request(spec.source, image_size, need_labels, verify, data, spec.ignore)
    source = _without_holdout(spec).reader_for(request).open(request)
    if may_keep_channels and not {spec.channels, source.channels} <= {1, 3}:
        spec = spec.replace(channels=None)
    return with_roles(
        source, spec, need_validation=need_validation, need_labels=need_labels, learns=learns, checked=checked
    )


def _without_holdout(spec: SourceSpec) -> SourceSpec:
    return spec.replace(test_split=None) if spec.test_split == HOLDOUT else spec


def with_roles(
    source: Source,
    spec: SourceSpec,
    *,
    need_validation: bool = False,
    need_labels: bool = True,
    learns: bool = True,
    checked: bool = True,
) -> Source:
    """Turns a source's own splits into the train, validation and test splits that `spec` asks for."""
    doubts.settle(spec, source.doubts)
    splits = _assign_roles(source, _without_holdout(spec))
    if spec.multi_label is False and source.multi_label:
        raise UserError(f"{source.name} has images with several labels, but data.multi_label is False.")
    channels = spec.channels or source.channels
    if channels != source.channels and (channels not in (1, 3) or source.channels > 4):
        raise UserError(f"{source.name} has {source.channels} channel(s), not data.channels={channels}.")
    multi_label = source.multi_label or bool(spec.multi_label)
    for split in splits.values():
        split.store.multi_label = multi_label
        split.store.scale = dataclasses.replace(split.store.scale, stated=spec.pixel_range)
    field_checks.settle(spec, splits.values(), learns)
    if spec.cache_photos:
        source = _with_copies(source, spec, splits.values())
    stores, named = {split.store for split in splits.values()}, roles.named(spec)
    idle = [
        n for n, split in source.splits.items() if split.store not in stores and n.casefold() not in named
    ]
    source = dataclasses.replace(source, splits=splits, channels=channels, multi_label=multi_label)
    source = source.noting([f"Splits that are not used: {', '.join(idle)}."] * bool(idle))
    if checked:
        audit.check_splits(source, spec, idle)
    if "train" in splits:
        source = _apart(source, spec, learns)
        if checked and learns and need_labels:
            source = audit.check_labels(source, spec)
        source = _with_held_out(source, spec, need_validation)
        if checked:
            audit.check_groups(source, spec)
        source.splits["train"] = _thin(source.splits["train"], spec)
    return dataclasses.replace(source, splits={x: source.splits[x] for x in ROLE_NAMES if x in source.splits})


def _apart(source: Source, spec: SourceSpec, learns: bool = True) -> Source:
    splits, lost = holdout.apart(source.splits, spec)
    if not splits["train"].count:
        if not learns:
            return source
        raise UserError(
            f"Every training image of {source.name}, such as {source.splits['train'].name_of(0)}, is a copy"
            " of a held-out image or in its group. Remove the held-out split, or give it other images. "
            "To score the training images anyway, set data.copies=keep."
        )
    splits = {role: split for role, split in splits.items() if split.count}
    return dataclasses.replace(source, splits=splits, left_out=(*source.left_out, *lost))


def _with_held_out(source: Source, spec: SourceSpec, need_validation: bool) -> Source:
    splits, tests_on_holdout = dict(source.splits), spec.test_split == HOLDOUT
    if tests_on_holdout:
        splits["train"], splits["test"] = holdout.hold_out(splits["train"], spec)
        if not splits["test"].count:
            raise UserError(
                f"data.holdout={spec.holdout} of {source.name} leaves nothing to test on."
                " Add a test folder or more images, or change data.holdout."
            )
    nothing_to_score = (source.labelled or bool(source.fields)) and len(splits) == 1 and spec.holdout > 0
    if held_out := "validation" not in splits and (need_validation or nothing_to_score):
        splits["train"], held = holdout.hold_out(splits["train"], spec, tests_on_holdout * spec.holdout)
        if need_validation and not held.count:
            raise UserError(
                f"A validation split is needed, but data.holdout={spec.holdout} of {source.name} "
                "leaves it empty. Raise data.holdout, or add a validation split."
            )
        splits |= {"validation": held} if (held_out := bool(held.count)) else {}
    source = dataclasses.replace(source, splits=splits, held_out=held_out)
    # A holdout that is drawn without reading every example may have parted some from their copies.
    return _apart(source, spec) if held_out or tests_on_holdout else source


def _with_copies(source: Source, spec: SourceSpec, used: Collection[Split]) -> Source:
    stores = [split.store for split in used if isinstance(split.store, FileStore)]
    copies = Copies.open(spec.cache_scale, spec.cache_gb)
    for store in stores:
        store.copies = copies
    if stores or all(split.store.shape for split in used):  # Arrays need no decoding.
        return source
    return source.noting(["data.cache_photos has no effect, since this is not a folder or table of files."])


def as_begun(spec: SourceSpec, fingerprint: str, open_: Callable[..., Source]) -> Source:
    """With the examples that a run began with, if any reading gives them. `open_` is like `open_source`."""
    for changes in migrations.readings({key: getattr(spec, key) for key in spec.used_keys()}):
        with contextlib.suppress(UserError):
            if (source := open_(spec.replace(**changes), checked=False)).fingerprint != fingerprint:
                continue
            if changes or audit.overlaps(source):
                logger.warning(
                    f"This goes on with the examples of {spec.source} that it began with, but a new run "
                    "would not. See what `vit-jax data check` says."
                )
            return source
    return open_(spec, checked=True)


def reopen_source(spec: SourceSpec, fingerprint: str, **options: Any) -> Source:
    return as_begun(spec, fingerprint, functools.partial(open_source, **options))


def open_with_any_labels(spec: SourceSpec, **options: Any) -> Source:
    """Opens a source as supervised training would, or without labels if it has none."""
    try:
        return open_source(
            spec, need_labels=not (spec.target_key or fields.MASK in fields.wanted(spec)), **options
        )
    except NoLabels:
        return open_source(spec, need_labels=False, **options)


def _assign_roles(source: Source, spec: SourceSpec) -> dict[str, Split]:
    asked = roles.requested(spec)
    chosen = {role: _named_split(source, text) for role, text in asked.items()}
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
