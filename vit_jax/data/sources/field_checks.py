"""Sees that an opened source has the fields that are asked for, and settles the classes of its masks."""

import dataclasses
import functools
from collections.abc import Iterable

from tqdm import tqdm

from vit_jax import cache
from vit_jax.components import Section
from vit_jax.data import fields, images, masks, parallel
from vit_jax.data.fields import MASK
from vit_jax.data.splits import Example, Split, Store
from vit_jax.errors import UserError

_VERSION = 2  # Of what is remembered about masks.


def settle(spec: Section, splits: Iterable[Split], learns: bool) -> None:
    stores = list(dict.fromkeys(split.store for split in splits))
    for store in stores:
        for name in fields.wanted(spec).keys() - store.fields.keys():
            raise fields.missing(spec, name)
    if MASK not in fields.wanted(spec):
        return
    if known := stores[0].masks:  # They hold class numbers already.
        classes = masks.Classes.named(dict(enumerate(known.names)), masks.stated(spec.mask_ignore))
    else:
        findings = [masks.Finding(*each) for store in stores for each in _remembered(store)]
        classes = masks.classes_of(findings, spec.mask_ignore, spec.source)
    if len(classes.names) < 1 + learns:
        raise UserError(
            f"The masks of {spec.source} have {len(classes.names)} class(es), so there is nothing to tell"
            " apart. Check data.mask_key and data.mask_ignore."
        )
    for store in stores:
        store.masks = classes
        store.fields = {**store.fields, MASK: dataclasses.replace(store.fields[MASK], classes=classes.names)}


def _remembered(store: Store) -> list[masks.Finding]:
    survey = functools.partial(_survey, store)
    return cache.remember("masks", (stamp, _VERSION), survey) if (stamp := store.stamp()) else survey()


def _survey(store: Store) -> list[masks.Finding]:
    def examine(example: Example) -> masks.Finding:
        name, mask = store.name(example.position), example.fields[MASK]
        try:
            size = store.size_of(example.content)
        except images.UnreadableImage as error:
            raise images.UnreadableImage(name, error.reason) from None
        try:
            return masks.Finding.of(mask, size)
        except images.UnreadableImage as error:
            where = f", {mask}," if isinstance(mask, str) else ""
            raise UserError(f"The mask of {name}{where} {error.reason}. Correct or remove it.") from None

    found = parallel.map_ahead(examine, store.examples(range(store.count)), remote=store.remote)
    return list(tqdm(found, total=store.count, unit=" masks", disable=None, leave=False, delay=1))
