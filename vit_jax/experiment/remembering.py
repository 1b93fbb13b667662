"""What a run's weights remember of their training images, and what the run may therefore score."""

import contextlib
import dataclasses
import logging
import zlib

import numpy as np

from vit_jax import data, storage
from vit_jax.data.sources import HOLDOUT, reopen_source
from vit_jax.errors import UserError
from vit_jax.experiment import inputs
from vit_jax.experiment.recipe import Recipe
from vit_jax.objectives import objective_class
from vit_jax.runtime import hosts, stored_weights
from vit_jax.runtime.workdir import Workdir, read_checkpoint
from vit_jax.settings import schema
from vit_jax.weights import Weights, seen
from vit_jax.weights.seen import Seen

log = logging.getLogger(__name__)
_SPLITTING = ("train_split", "validation_split", "test_split", "holdout", "fraction", "exclude")


def seen_by(weights: Weights, spec: data.SourceSpec) -> Seen | None:
    """The weights' own list, or else one that is made from `spec`, if that has their run's data."""
    if weights.seen or not weights.num_classes or not (origin := stored_weights.checkpoint_of(weights)):
        return weights.seen
    return _by_splitting_again(origin, spec, weights.preprocessing.size)


def _by_splitting_again(
    origin: storage.Path, spec: data.SourceSpec, image_size: tuple[int, int]
) -> Seen | None:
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


def inherited(weights: Weights, recipe: Recipe, source: data.Source) -> Seen | None:
    """Of the initial weights. Only data with some of their classes is worth splitting again."""
    is_related = not set(weights.labels or ()).isdisjoint(source.class_names)
    return seen_by(weights, recipe.data) if is_related else weights.seen


def of_run(recipe: Recipe, source: data.Source, before: Seen | None) -> Seen:
    """`before` is from its initial weights or its checkpoint. Every host calls this."""
    values, known_before = inputs.flat(recipe.values), [before]
    for key in schema.objective_weights_keys(values):
        with contextlib.suppress(UserError):  # A user's objective may read its key in a way of its own.
            known_before.append(stored_weights.read_weights(values[key]).seen)
    # An image that was seen without its label still tests a classifier.
    reads_labels = objective_class(recipe.objective.name).reads_labels(recipe.objective) or source.fields
    known = Seen.of(source.splits["train"] if reads_labels else None, known_before)
    hosts.check_same({"training images": zlib.crc32(known.marks.data)})
    return known


def holds_out_in_vain(source: data.Source, known: Seen | None) -> bool:
    """Whether the only images to score are held out of the training split, and none of them is new."""
    if not known or not source.held_out or "test" in source.splits:
        return False
    return len(known.among(source.splits["validation"])) == source.splits["validation"].count


def to_score(source: data.Source, known: Seen) -> data.Source:
    """The source without those images of its "eval/" split that trained the weights before this run.

    A validation split beside a test split only chooses, so it stays whole.
    """
    role = list(source.splits)[-1]
    found = known.among(split := source.splits[role]) if role != "train" else np.empty(0, int)
    hosts.check_same({"training images among those to score": len(found)})
    if not len(found):
        return source
    # A stored run keeps its splits, also if they share copies.
    found = np.setdiff1d(found, Seen.of(source.splits["train"]).among(split))
    if len(found) == split.count:
        raise hosts.SharedUserError(
            f"All {split.count:,} {role} images of {source.name} have trained the weights that this run"
            " starts or learns from, so none can test it. Start from other weights, or give a test split"
            " of new images."
            + " To score nothing, set data.holdout=0."
            * (role == "validation" and source.held_out)
        )
    if len(found):
        log.info(f"{len(found):,} {role} images have trained these weights before, and are not scored.")
    return dataclasses.replace(source, splits=source.splits | {role: seen.without(split, found)})
