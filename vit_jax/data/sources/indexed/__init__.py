"""Opens splits that are Python objects: anything with `__len__` and `__getitem__`."""

from collections.abc import Mapping
from typing import Any

from vit_jax.components import Section
from vit_jax.data import roles
from vit_jax.data.sources.indexed import labels
from vit_jax.data.sources.indexed.items import Items
from vit_jax.data.sources.indexed.store import IndexedStore, Sample
from vit_jax.data.splits import ROLE_NAMES, Source, Split
from vit_jax.errors import UserError, unknown


def open_splits(spec: Section, given: Mapping[str, Any], need_labels: bool) -> Source:
    given = _checked(spec, given)
    # An object that is given twice has one store, so that the overlap is seen.
    first = {name: next(other for other in given if given[other] is given[name]) for name in given}
    parts = [Items(name, given[name], spec.pixel_range) for name in dict.fromkeys(first.values())]
    samples = {items: Sample.of(items) for items in parts}
    try:
        found = labels.find(spec, {items: sample.labels for items, sample in samples.items()}, need_labels)
    except UserError as error:
        if need_labels:
            raise
        has_any = any(label is not None for sample in samples.values() for label in sample.labels.values())
        found = labels.Labelling((), {}, [f"The labels are not used. {error}"] if has_any else [])
    stores = {
        items.split: IndexedStore(items, sample, *found.splits.get(items.split, (None, None)))
        for items, sample in samples.items()
        if items.split in found.splits or not found.class_names
    }
    return Source(
        spec.source,
        {name: Split.whole(stores[first[name]]) for name in given if first[name] in stores},
        found.class_names,
        _channels(spec, {shape[2] if shape else 3 for each in samples.values() for shape in each.shapes}),
        multi_label=any(numbering.width for numbering, _ in found.splits.values()),
        notes=tuple(found.notes),
        cautions=tuple(
            f"The {items.split} split gives a different image each time that an item is read. So this run"
            " cannot be repeated or resumed exactly, and other images would not be noticed on resuming."
            " Leave out its random transforms, and use the augment.* keys."
            for items, sample in samples.items()
            if sample.checksum is None
        ),
    )


def _checked(spec: Section, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise UserError(
            f'The data of {spec.source} must be a dict of splits, such as {{"train": ..., "test": ...}},'
            f" but its type is {type(given).__name__}."
        )
    named, splits = roles.named(spec), {str(name): x for name, x in given.items() if x is not None}
    if stray := [name for name in splits if not roles.role_of(name) and name.casefold() not in named]:
        raise UserError(f"{unknown('split', stray[0], ROLE_NAMES)} Rename it, or leave it out.")
    if not splits:
        raise UserError(f'The data of {spec.source} has no splits. Give at least "train".')
    names = {old: new for old, new in roles.split_names(spec, splits).items() if "+" not in new}
    return {names.get(name, name): x for name, x in splits.items()}


def _channels(spec: Section, seen: set[int]) -> int:
    if len(seen) > 1 and max(seen) > 4:
        raise UserError(f"The images of {spec.source} have different numbers of channels: {sorted(seen)}.")
    return seen.pop() if len(seen) == 1 else 3
