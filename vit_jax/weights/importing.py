"""Finds out what a location holds, and hands it to that format's importer."""

import contextlib
import dataclasses
import logging

from vit_jax import storage
from vit_jax.errors import TemporaryFailure, UserError
from vit_jax.models.vit_config import FIXED_POSITIONS
from vit_jax.weights import notes
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files import containers, folders
from vit_jax.weights.files.folders import Folder, Settings
from vit_jax.weights.files.tensors import Tensors
from vit_jax.weights.formats import google_bit, google_vit, hf, moco, timm, torchvision_vit
from vit_jax.weights.position_tables import Size

log = logging.getLogger(__name__)
_EXPORTED = "model.safetensors"


def read(
    location: storage.PathLike, *, num_heads: int | None = None, image_size: tuple[int, int] | None = None
) -> Weights:
    """Reads `hf:OWNER/NAME`, a Hugging Face or timm folder, or a weights file.

    The location may end in `#KEY`, which chooses one of several models, and in `#HEIGHTxWIDTH`, the size
    that the model was trained at. `num_heads` is for a file that does not say how many attention heads it
    has. `image_size` is the size at which the model will be used. It gives the grid of a file that states
    no size, if it has as many patches as the file has positions.
    """
    place = folders.parse_location(location)
    pixels = place.size or image_size
    size = Size((pixels[0], pixels[1]), is_trained=bool(place.size)) if pixels else None
    weights = dataclasses.replace(_read(place.path, place.key, num_heads, size), origin=place.path)
    if weights.labels and len(weights.labels) != weights.num_classes:
        raise UserError(
            f"{location} names {len(weights.labels)} classes, but its head has {weights.num_classes}. "
            "They come from different models; fetch or save it again."
        )
    if weights.regression and weights.num_classes:
        log.info(f"{place.path} is a regression model, so its scores are values and not probabilities.")
    elif weights.num_classes == 1:  # A softmax of one logit is always 1.
        log.info(f"{place.path} has one logit, so its score is that logit's sigmoid.")
        weights = dataclasses.replace(weights, sigmoid=True)
    return _at_size(weights, place.size) if place.size else weights


def _at_size(weights: Weights, size: tuple[int, int]) -> Weights:
    spec, own = weights.spec, weights.preprocessing.size
    has_tables = spec.family == "axial_resnet"
    if spec.is_transformer:
        has_tables = spec.position not in ("none", "rotary", *FIXED_POSITIONS) and not spec.position_grid
    grid, own_grid = (spec.backbone.feature_grid((*x, weights.preprocessing.channels)) for x in (size, own))
    if not all(grid or ()) or (has_tables and grid != own_grid):
        raise UserError(
            f"{weights.origin} is for images of {own[0]}x{own[1]}; leave #{size[0]}x{size[1]} out."
        )
    return dataclasses.replace(weights, preprocessing=dataclasses.replace(weights.preprocessing, size=size))


def _read(location: str, key: str, num_heads: int | None, size: Size | None) -> Weights:
    if location.startswith("hf:"):
        return _read_folder(folders.on_hub(location), folders.TENSOR_FILES, key, num_heads, size)
    path = storage.as_path(location)
    if not path.exists():
        hint = f" For a Hugging Face model, write hf:{location}." if _looks_like_repo(location) else ""
        raise UserError(f"{location} does not exist.{hint}")
    if path.is_dir():
        return _read_folder(folders.stored(path), folders.TENSOR_FILES, key, num_heads, size)
    if path.name in folders.TENSOR_FILES and (path.parent / "config.json").exists():
        return _read_folder(folders.stored(path.parent), (path.name,), key, num_heads, size)
    if path.suffix.lower() == ".onnx":
        from vit_jax.weights.formats import onnx

        if key:
            raise UserError(f"{location} holds one model; leave #{key} out.")
        return onnx.read(path)
    return _read_file(containers.open_file(path, location, key), num_heads, size)


def _looks_like_repo(location: str) -> bool:
    owner, _, name = location.partition("/")
    return owner[:1].isalnum() and bool(name) and "/" not in name and not storage.as_path(owner).exists()


def _read_folder(
    folder: Folder, tensor_files: tuple[str, ...], key: str, num_heads: int | None, size: Size | None
) -> Weights:
    config = folder.settings("config.json")
    if config is None or not config.values.keys() & {"architecture", "model_type"}:
        raise UserError(
            f"{folder.origin} has no config.json from transformers or timm. Give a workdir with a "
            "checkpoint, a model's folder or a weights file."
        )
    weights = _read_model(folder, config, tensor_files, key, num_heads, size)
    path = None
    if notes.KEY in config.values and tensor_files[0] == _EXPORTED:
        with contextlib.suppress(TemporaryFailure):  # Then the tensors came from another, cached file.
            path = folder.find(_EXPORTED)
    return dataclasses.replace(weights, seen=notes.seen_in_header(path)) if path else weights


def _read_model(
    folder: Folder,
    config: Settings,
    tensor_files: tuple[str, ...],
    key: str,
    num_heads: int | None,
    size: Size | None,
) -> Weights:
    # An unsupported model is refused before its weights are downloaded.
    if "architecture" in config.values:
        timm.check_supported(config)
        return hf.with_problem_type(
            timm.read(folder.tensors(tensor_files, key), config, num_heads, size), config
        )
    hf.check_supported(config)
    processor = folder.settings("preprocessor_config.json")  # First, so that no cache has weights without it.
    if not processor and "vision_config" in config.values:  # It may be saved together with the tokenizer's.
        both = folder.settings("processor_config.json")
        processor = both.section("image_processor") if both and "image_processor" in both.values else None
    return hf.read(folder.tensors(tensor_files, key), config, processor, num_heads, size)


def _read_file(contents: containers.Contents, num_heads: int | None, size: Size | None) -> Weights:
    tensors, extras = contents.tensors, contents.extras
    if google_vit.recognises(tensors):
        return google_vit.read(tensors, num_heads, size)
    if google_bit.recognises(tensors):
        return google_bit.read(tensors)
    if family := hf.family_of(tensors):
        return hf.read(tensors, Settings(tensors.origin, {"model_type": family}), None, num_heads, size)
    if torchvision_vit.recognises(tensors):
        return torchvision_vit.read(tensors, extras, num_heads, size)
    if timm.family_of(tensors):
        reader = moco.read if moco.recognises(tensors, extras) else timm.read_bare
        return reader(tensors, extras, num_heads, size)
    raise _unknown(tensors)


def _unknown(tensors: Tensors) -> UserError:
    names = [tensors.prefix + name for name in tensors.arrays]
    if any("._parameters." in name for name in names):
        return UserError(
            f"{tensors.origin} holds a whole pickled module, which only its own code can run. Save "
            "`model.state_dict()` instead."
        )
    return UserError(
        f"{tensors.origin} is not a model that vit-jax knows: it holds "
        f"{', '.join(sorted(names)[:4]) or 'no tensors'}{', ...' * (len(names) > 4)}. Give a ViT, hybrid, "
        "BiT or ResNet from Google's code, big_vision, timm, torchvision, transformers or MoCo v3."
    )
