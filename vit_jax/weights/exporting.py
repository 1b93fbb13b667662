"""Writes weights in another library's format."""

import importlib
import json
import types
import zlib

from vit_jax import outputs, storage
from vit_jax.errors import UserError, check_choice
from vit_jax.weights import layout, locations, notes
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files import folders
from vit_jax.weights.formats import google_bit, google_vit, hf, timm

FORMATS = ("hf", "timm", "npz", "onnx")
_FOLDER_FORMATS = {"hf": hf.write, "timm": timm.write}
_CHECKS = {"hf": hf.check, "timm": timm.check, "npz": lambda weights: _npz(weights).check(weights)}
_CONFIG, _PROCESSOR, _TENSORS = "config.json", "preprocessor_config.json", "model.safetensors"
# In the order of writing. The first file vouches for the others, and nothing loads without the last.
_FOLDER_FILES = {"hf": (_CONFIG, _PROCESSOR, _TENSORS), "timm": (_CONFIG, _TENSORS)}


def export(weights: Weights, format: str, out: storage.PathLike, *, overwrite: bool = False) -> storage.Path:
    """Writes a folder (hf, timm) or a file (npz, onnx). A model that the format cannot express is refused.

    An earlier export is replaced as a whole. Any other file in the way needs `overwrite`.
    """
    target = check_target(format, out, weights.origin, overwrite=overwrite)
    check_expressible(weights, format)
    if format in _FOLDER_FORMATS:
        made = _with_checksums(_FOLDER_FORMATS[format](weights))
        folder, files = target, {name: made[name] for name in _FOLDER_FILES[format]}
        extra, is_ours = _PROCESSOR, _is_listed_in_config
    elif format == "npz":
        outputs.write_together(target.parent, {target.name: _npz(weights).write(weights)})
        return target
    else:
        made = importlib.import_module("vit_jax.weights.formats.onnx").write(weights, target.name)
        folder, files = target.parent, dict(sorted(made.items()))
        extra, is_ours = f"{target.name}.data", _is_onnx_data
        if extra in files:  # Only the weights' size tells.
            outputs.check_replaceable(folder, {extra: is_ours}, overwrite=overwrite)
    is_stale = (
        extra not in files and (folder / extra).exists() and outputs.recognised(folder / extra, is_ours)
    )
    outputs.write_together(folder, files, stale=[extra] if is_stale else [])
    return target


def check_expressible(weights: Weights, format: str) -> None:
    """Refuses a model that `format` has no place for, and names the formats that have one."""
    if not (problem := _problem(weights, format)):
        return
    others = [f"--format={other}" for other in FORMATS if not _problem(weights, other)]
    raise UserError(f"{problem} Use {' or '.join(others)}.")


def _problem(weights: Weights, format: str) -> str:
    try:
        if format in _CHECKS:  # ONNX is translated from the traced model.
            _CHECKS[format](weights)
    except layout.Inexpressible as error:
        return error.problem
    return ""


def _npz(weights: Weights) -> types.ModuleType:
    return google_bit if weights.spec.family == "bit" else google_vit


def check_target(
    format: str, out: storage.PathLike, source: storage.PathLike = "", *, overwrite: bool = False
) -> storage.Path:
    """Refuses an `out` that `export` would, before the weights are read from `source`."""
    check_choice("format", format, FORMATS)
    target, inputs = storage.as_path(out), input_files(source)
    if format in _FOLDER_FORMATS:
        files = {
            name: _is_config if name == _CONFIG else _is_listed_in_config for name in _FOLDER_FILES[format]
        }
        return outputs.check_folder(target, files, inputs=inputs, overwrite=overwrite)
    if target.is_dir():
        raise UserError(f"{out} is a folder, but {format} is one file; try {target / f'model.{format}'}.")
    return outputs.check_file(
        target, _is_npz if format == "npz" else _is_onnx, inputs=inputs, overwrite=overwrite
    )


def input_files(location: storage.PathLike) -> list[storage.Path]:
    """The files that reading weights from `location` may open, apart from a checkpoint's."""
    if not location or str(location).startswith("hf:"):
        return []
    path = storage.as_path(locations.parse(str(location).removesuffix("@best")).path)
    folder = path.parent if path.name in folders.TENSOR_FILES else path
    return [path, *(folder / name for name in (_CONFIG, _PROCESSOR, *folders.TENSOR_FILES))]


def _with_checksums(files: dict[str, bytes]) -> dict[str, bytes]:
    """The other files have no note of their own, and a user may put tuned weights in their place."""
    config = json.loads(files[_CONFIG])
    config[notes.KEY]["crc32"] = {name: zlib.crc32(data) for name, data in files.items() if name != _CONFIG}
    return files | {_CONFIG: json.dumps(config, indent=2).encode()}


def _is_config(path: storage.Path) -> bool:
    """When `transformers` saves a model that began as our export, it keeps our note and adds its version."""
    config = json.loads(path.read_bytes())
    return "spec" in config[notes.KEY] and "transformers_version" not in config


def _is_listed_in_config(path: storage.Path) -> bool:
    if not _is_config(path.parent / _CONFIG):
        return False
    config = json.loads((path.parent / _CONFIG).read_bytes())
    if (listed := config[notes.KEY].get("crc32")) is None:  # Version 0.1.0 wrote no checksums.
        return path.name in _FOLDER_FILES["hf" if "model_type" in config else "timm"]
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum == listed[path.name]


def _is_npz(path: storage.Path) -> bool:
    with outputs.opened_zip(path) as archive:
        return f"{notes.KEY}.npy" in archive.namelist()


def _is_onnx(path: storage.Path) -> bool:
    """The file starts with two bytes of its version, and then its producer's name."""
    return outputs.beginning(path, 11)[2:] == b"\x12\x07vit-jax"


def _is_onnx_data(path: storage.Path) -> bool:
    model = path.with_suffix("")
    return _is_onnx(model) and path.name.encode() in model.read_bytes()
