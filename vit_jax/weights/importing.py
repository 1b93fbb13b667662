"""Finds out what a location holds, and hands it to that format's importer."""

import dataclasses

from vit_jax import storage
from vit_jax.errors import UserError
from vit_jax.weights import containers, folders, google_bit, google_vit, hf, moco, timm
from vit_jax.weights.bundle import Weights
from vit_jax.weights.folders import Folder, Settings


def read(location: storage.PathLike, *, num_heads: int | None = None) -> Weights:
    """Reads `hf:OWNER/NAME`, a Hugging Face or timm folder, or a weights file.

    `num_heads` is for a file that does not say how many attention heads it has.
    """
    weights = _read(str(location), num_heads)
    if weights.labels and len(weights.labels) != weights.num_classes:
        raise UserError(
            f"{location} names {len(weights.labels)} classes, but its head has {weights.num_classes}. "
            "They come from different models; fetch or save it again."
        )
    return dataclasses.replace(weights, origin=str(location))


def _read(location: str, num_heads: int | None) -> Weights:
    if location.startswith("hf:"):
        return _read_folder(folders.on_hub(location), folders.TENSOR_FILES, num_heads)
    path = storage.as_path(location)
    if not path.exists():
        hint = f" For a Hugging Face model, write hf:{location}." if _looks_like_repo(location) else ""
        raise UserError(f"{location} does not exist.{hint}")
    if path.is_dir():
        return _read_folder(folders.stored(path), folders.TENSOR_FILES, num_heads)
    if path.name in folders.TENSOR_FILES and (path.parent / "config.json").exists():
        return _read_folder(folders.stored(path.parent), (path.name,), num_heads)
    if path.suffix.lower() == ".onnx":
        from vit_jax.weights import onnx

        return onnx.read(path)
    return _read_file(containers.open_file(path, location), num_heads)


def _looks_like_repo(location: str) -> bool:
    owner, _, name = location.partition("/")
    return owner[:1].isalnum() and bool(name) and "/" not in name and not storage.as_path(owner).exists()


def _read_folder(folder: Folder, tensor_files: tuple[str, ...], num_heads: int | None) -> Weights:
    config = folder.settings("config.json")
    if config is None or not config.values.keys() & {"architecture", "model_type"}:
        raise UserError(
            f"{folder.origin} has no config.json from transformers or timm. Give a workdir with a "
            "checkpoint, a model's folder or a weights file."
        )
    # An unsupported model is refused before its weights are downloaded.
    if "architecture" in config.values:
        timm.check_supported(config)
        return timm.read(folder.tensors(tensor_files), config, num_heads)
    hf.check_supported(config)
    processor = folder.settings("preprocessor_config.json")  # First, so that no cache has weights without it.
    return hf.read(folder.tensors(tensor_files), config, processor, num_heads)


def _read_file(contents: containers.Contents, num_heads: int | None) -> Weights:
    tensors = contents.tensors
    if google_vit.recognises(tensors):
        return google_vit.read(tensors, num_heads)
    if google_bit.recognises(tensors):
        return google_bit.read(tensors)
    tensors.rename(r"^(module\.|_orig_mod\.)+", "")  # Added by DistributedDataParallel and torch.compile.
    if moco.recognises(tensors, contents.extras):
        return moco.read(tensors, contents.extras, num_heads)
    if family := hf.family_of(tensors):
        return hf.read(tensors, Settings(tensors.origin, {"model_type": family}), None, num_heads)
    if timm.family_of(tensors):
        return timm.read_bare(tensors, contents.extras, num_heads)
    raise UserError(
        f"{tensors.origin} is not a model that vit-jax knows: it holds "
        f"{', '.join(sorted(tensors.arrays)[:4]) or 'no tensors'}{', ...' * (len(tensors.arrays) > 4)}. Give "
        "a ViT, hybrid, BiT or ResNet from Google's code, big_vision, timm, transformers or MoCo v3."
    )
