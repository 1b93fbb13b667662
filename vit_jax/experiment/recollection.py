"""Finds the training images of a run whose checkpoints do not list them, by splitting its data again."""

import contextlib
import logging

from vit_jax import data, storage
from vit_jax.data.sources import HOLDOUT, reopen_source
from vit_jax.errors import UserError
from vit_jax.runtime.stored_weights import checkpoint_of
from vit_jax.runtime.workdir import Workdir, read_checkpoint
from vit_jax.weights import Weights
from vit_jax.weights.seen import Seen

log = logging.getLogger(__name__)
_SPLITTING = ("train_split", "validation_split", "test_split", "holdout", "fraction", "exclude")


def seen_by(weights: Weights, spec: data.SourceSpec) -> Seen | None:
    """The weights' own list, or else one that is made from `spec`, if that has their run's data."""
    if weights.seen or not weights.num_classes or not (origin := checkpoint_of(weights)):
        return weights.seen
    return _of_run(origin, spec, weights.preprocessing.size)


def _of_run(origin: storage.Path, spec: data.SourceSpec, image_size: tuple[int, int]) -> Seen | None:
    """None unless `spec` names the run's data, a part of it, or an unchanged copy."""
    checkpoint = read_checkpoint(origin) if origin.exists() else Workdir(origin.parent.parent).latest()
    if not checkpoint or not (record := checkpoint.run):  # A study's copy has only the weights.
        return None
    theirs = record.config["data"]
    is_theirs = storage.as_path(spec.source).is_relative_to(storage.as_path(theirs["source"]))
    spec = spec.replace(
        **{key: x for key, x in theirs.items() if key in _SPLITTING + ("source",) * is_theirs}
    )
    for need_validation in (False, True):
        with contextlib.suppress(UserError):
            source = reopen_source(
                spec, record.inputs.data, image_size=image_size, need_validation=need_validation
            )
            if source.fingerprint == record.inputs.data:
                return Seen.of(source.splits["train"])
    if is_theirs:
        with contextlib.suppress(UserError):
            test_split = None if spec.test_split == HOLDOUT else spec.test_split
            whole = spec.replace(holdout=0, fraction=1, exclude=None, test_split=test_split)
            source = data.open_source(whole, learns=False, checked=False)
            log.info(
                f"{origin} does not list its training images, and {source.name} has changed since. So every"
                " image outside the data's own validation and test splits is taken for one of them."
            )
            return Seen.of(source.splits.get("train"))
    return None
