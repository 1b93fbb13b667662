"""Writes weights in another library's format."""

import importlib

from vit_jax import storage
from vit_jax.errors import UserError, check_choice
from vit_jax.weights import google_bit, google_vit, hf, notes, timm
from vit_jax.weights.bundle import Weights

FORMATS = ("hf", "timm", "npz", "onnx")
_FOLDER_FORMATS = {"hf": hf.write, "timm": timm.write}


def export(weights: Weights, format: str, out: storage.PathLike) -> storage.Path:
    """Writes a folder (hf, timm) or a file (npz, onnx). A model that the format cannot express is refused."""
    check_choice("format", format, FORMATS)
    target = storage.as_path(out)
    if weights.origin and target == storage.as_path(weights.origin):
        raise UserError(f"{out} is where the weights were read from; export to another path.")
    if format in _FOLDER_FORMATS:
        _check_folder_is_free(target)
        files = {target / name: content for name, content in _FOLDER_FORMATS[format](weights).items()}
    elif target.is_dir():
        raise UserError(f"{out} is a folder, but {format} is one file; try {target / f'model.{format}'}.")
    elif format == "npz":
        files = {target: (google_bit if weights.spec.family == "bit" else google_vit).write(weights)}
    else:
        written = importlib.import_module("vit_jax.weights.onnx").write(weights, target.name)
        files = {target.parent / name: content for name, content in written.items()}
    for path, content in files.items():
        with storage.writing(path):
            storage.write_whole(path, content)
    return target


def _check_folder_is_free(folder: storage.Path) -> None:
    """A workdir and a downloaded model have a config.json too, and must not lose it."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UserError(f"{folder} is a file, but this format is a folder; choose another --out.")
    config = folder / "config.json"
    if config.exists() and f'"{notes.KEY}"'.encode() not in config.read_bytes():
        raise UserError(
            f"{config} is not from an earlier export and would be overwritten; choose another --out."
        )
