"""Finds out what a location holds, and hands it to that format's importer."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vit_jax import storage
from vit_jax.errors import UserError
from vit_jax.models.vit_config import FIXED_POSITIONS
from vit_jax.weights import heads, notes, statements
from vit_jax.weights.bundle import Pretraining, Weights
from vit_jax.weights.files import containers, folders, leftovers, unwrapping
from vit_jax.weights.files.folders import Folder, Location, Settings
from vit_jax.weights.files.tensors import Tensors
from vit_jax.weights.files.unwrapping import Contents
from vit_jax.weights.formats import hf, npz, open_clip, peft, timm
from vit_jax.weights.position_tables import Size

log = logging.getLogger(__name__)
# The file that describes each kind of folder, and the names of its weights.
_KINDS = {
    "config.json": folders.TENSOR_FILES,
    open_clip.CONFIG: open_clip.TENSOR_FILES,
    peft.CONFIG: peft.TENSOR_FILES,
}


def read(
    location: storage.PathLike, *, num_heads: int | None = None, image_size: tuple[int, int] | None = None
) -> Weights:
    """Reads `hf:OWNER/NAME`, a model's or an adapter's folder, or a weights file.

    The location may end in `#KEY`, which chooses one of several models, in `#HEIGHTxWIDTH`, the size that the
    model was trained at, and in `#NAME=VALUE` for anything else that the file does not state. `num_heads` is
    `#num_heads`. `image_size` is the size at which the model will be used. It gives the grid of a file that
    states no size, if it has as many patches as the file has positions.
    """
    place = folders.parse_location(location)
    if place.path.lower().endswith(".onnx") and storage.as_path(place.path).is_file():
        from vit_jax.weights.formats import onnx

        return _with_scores(as_stated(onnx.read(storage.as_path(place.path)), place))
    stated = statements.of_location(place.path, place.stated)
    found = _open(place, stated)
    stated = statements.of_entries(place.path, found.entries, stated) | stated
    pixels = place.size or stated.get("size") or image_size
    size = Size((pixels[0], pixels[1]), is_trained=bool(place.size)) if pixels else None
    num_heads = stated.get("num_heads") if num_heads is None else num_heads
    weights = _reader(found)(dataclasses.replace(found, num_heads=num_heads, size=size))
    weights = dataclasses.replace(weights, seen=found.seen or weights.seen, origin=place.path)
    if found.mask_token is not None and not weights.pretraining:
        weights = _with_mask_token(weights, found.mask_token.astype(np.float32).ravel())
    weights = heads.with_users_layers(weights, found.tensors.users_head, found.unplaced)
    return _with_scores(_stating(weights, place, stated))


def _reader(found: Contents) -> Callable[[Contents], Weights]:
    if found.config:
        return timm.read if "architecture" in found.config.values else hf.read
    return {"hf": hf.read, "google": npz.read}.get(found.architecture.library, timm.read_bare)


def _with_mask_token(weights: Weights, token: np.ndarray) -> Weights:
    if len(token) != weights.spec.width or not token.any() or not np.isfinite(token).all():  # Exports have 0.
        return weights
    kept = Pretraining({"name": "dinov2"}, {"mask_token": {"embedding": token}})
    return dataclasses.replace(weights, pretraining=kept)


def _with_scores(weights: Weights) -> Weights:
    if weights.regression and weights.num_classes:
        log.info(f"{weights.origin} is a regression model, so its scores are values and not probabilities.")
    elif weights.num_classes == 1:  # A softmax of one logit is always 1.
        log.info(f"{weights.origin} has one logit, so its score is that logit's sigmoid.")
        weights = dataclasses.replace(weights, sigmoid=True)
    return weights


def as_stated(weights: Weights, place: Location) -> Weights:
    """For weights that vit-jax stored itself."""
    if place.key:
        raise UserError(f"{place.path} holds one model; leave #{place.key} out.")
    weights = dataclasses.replace(weights, origin=weights.origin or place.path)
    if not place.stated and not place.size:
        return weights
    return _stating(weights, place, statements.of_location(place.path, place.stated))


def _stating(weights: Weights, place: Location, stated: Mapping[str, Any]) -> Weights:
    weights = statements.apply(weights, stated)
    weights.require("model")
    if weights.labels and len(weights.labels) != weights.num_classes:
        raise UserError(
            f"{place.path} names {len(weights.labels)} classes, but its head has {weights.num_classes}."
            " To name them yourself, add #classes=FILE to the location, with a name on each line."
        )
    size, own = place.size or stated.get("size"), weights.preprocessing.size
    if size and _takes(weights, size):
        return weights.prepared(size=size)
    if size and place.size:
        raise UserError(f"{place.path} is for images of {own[0]}x{own[1]}; leave #{size[0]}x{size[1]} out.")
    return weights


def _takes(weights: Weights, size: tuple[int, int]) -> bool:
    spec, own = weights.spec, weights.preprocessing
    has_tables = spec.family == "axial_resnet"
    if spec.is_transformer:
        has_tables = spec.position not in ("none", "rotary", *FIXED_POSITIONS) and not spec.position_grid
    grid, own_grid = (spec.backbone.feature_grid((*x, own.channels)) for x in (size, own.size))
    return all(grid or ()) and not (has_tables and grid != own_grid)


def _open(place: Location, stated: Mapping[str, Any], may_adapt: bool = True) -> Contents:
    if place.path.startswith("hf:"):
        return _open_folder(folders.on_hub(place.path), place, stated, may_adapt)
    path = storage.as_path(place.path)
    if not path.exists():
        hint = f" For a Hugging Face model, write hf:{place.path}." * folders.looks_like_repo(place.path)
        raise UserError(f"{place.path} does not exist.{hint}")
    if path.is_dir():
        return _open_folder(folders.stored(path), place, stated, may_adapt)
    if any(path.name in names and (path.parent / config).exists() for config, names in _KINDS.items()):
        return _open_folder(folders.stored(path.parent, path.name), place, stated, may_adapt)
    with containers.listed(path, place.path) as listing:
        contents = unwrapping.unwrap(listing, place.path, place.key, stated.get("ignore", ()))
    if contents.architecture.library == "open_clip":
        contents = dataclasses.replace(contents, entries=open_clip.with_run(contents.entries, path))
    return contents


def _open_folder(folder: Folder, place: Location, stated: Mapping[str, Any], may_adapt: bool) -> Contents:
    """An unsupported model is refused before its weights are downloaded."""
    ignore, files = stated.get("ignore", ()), folders.TENSOR_FILES
    config = folder.settings("config.json")
    if config and not config.values.keys() & {"architecture", "model_type"}:
        config = None
    if (not config or folder.chosen in open_clip.TENSOR_FILES) and (own := folder.settings(open_clip.CONFIG)):
        config, files = open_clip.as_timm(own, ignore), open_clip.TENSOR_FILES
    if config:
        (timm if "architecture" in config.values else hf).check_supported(config)
    # These come before the weights, so that no cache has weights without them.
    adapter = folder.settings(peft.CONFIG) if may_adapt and peft.CONFIG not in ignore else None
    processor = None if config and "architecture" in config.values else _processor(folder)
    is_export = bool(config and notes.KEY in config.values)
    if adapter:
        peft.check_supported(adapter, ignore)
    elif not config:
        raise UserError(
            f"{folder.origin} has no config.json from transformers or timm, and no {open_clip.CONFIG} or"
            f" {peft.CONFIG}. Give a workdir with a checkpoint, a model's folder or a weights file."
        )
    has_base = config and (not adapter or any(folder.find(x + y) for x in files for y in ("", ".index.json")))
    if adapter and ("base" in stated or not has_base):
        base = Location(stated.get("base") or peft.base_of(adapter), place.key)
        found = _open(base, stated, may_adapt=False)
    else:
        with folder.listed(files) as (listing, origin):
            seen = notes.seen_in(listing.header, origin) if is_export else None
            found = unwrapping.unwrap(listing, origin, place.key, ignore)
        found = dataclasses.replace(found, config=config, processor=processor, seen=seen)
    if adapter:  # Its own config and processor come before those of its base.
        with folder.listed(peft.TENSOR_FILES) as (listing, origin):
            seen = notes.seen_in(listing.header, origin) or found.seen
            arrays = Tensors(origin, {name: stored.read() for name, stored in listing.tensors.items()})
        config = peft.merge(found, arrays, adapter, config)
        found = dataclasses.replace(found, config=config, processor=processor or found.processor, seen=seen)
    used = (*ignore, place.stated.get("classes", "").rpartition("/")[2], *peft.TENSOR_FILES * bool(adapter))
    leftovers.check_files(folder.origin, folder.unread(), used, is_export)
    return found


def _processor(folder: Folder) -> Settings | None:
    """transformers prefers the one that was saved together with a tokenizer."""
    alone, both = map(folder.settings, ("preprocessor_config.json", "processor_config.json"))
    return both.section("image_processor") if both and "image_processor" in both.values else alone
