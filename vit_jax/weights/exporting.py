"""Writes weights in another library's format."""

import importlib

from vit_jax import outputs, storage
from vit_jax.errors import UserError, check_choice
from vit_jax.weights import layout
from vit_jax.weights.bundle import Weights
from vit_jax.weights.files import folders
from vit_jax.weights.formats import hf, npz, peft, peft_export, timm

FORMATS = ("hf", "timm", "npz", "onnx", "peft")
DTYPES = ("float32", "int8")
_FOLDER_FORMATS = {"hf": hf.write, "timm": timm.write, "peft": peft_export.write}
_CHECKS = {"hf": hf.check, "timm": timm.check, "peft": peft_export.check, "npz": npz.check}
_CONFIG, _PROCESSOR, _TENSORS = "config.json", "preprocessor_config.json", "model.safetensors"
_READ_FIRST = (peft.CONFIG, "processor_config.json", _TENSORS)  # By transformers, if they are there.
_TENSOR_FILES = (*folders.TENSOR_FILES, *peft.TENSOR_FILES)
# In the order of writing. Nothing loads without the last.
_FOLDER_FILES = {
    "hf": (_CONFIG, _PROCESSOR, _TENSORS),
    "timm": (_CONFIG, _TENSORS),
    "peft": (_CONFIG, _PROCESSOR, peft.CONFIG, peft.TENSOR_FILES[0]),
}


def export(
    weights: Weights, format: str, out: storage.PathLike, *, overwrite: bool = False, dtype: str = "float32"
) -> storage.Path:
    """Writes a folder (hf, timm, peft) or a file (npz, onnx), unless it cannot express the model.

    An earlier export is replaced as a whole. Any other file in the way needs `overwrite`. With
    `dtype="int8"`, the dense layers of an ONNX model are stored and multiplied in eight bits.
    """
    output = check_target(format, out, weights.origin, overwrite=overwrite, dtype=dtype)
    weights.require("images", "features", "head")
    check_expressible(weights, format)
    name = output.path.name
    if format in _FOLDER_FORMATS:
        made = _FOLDER_FORMATS[format](weights)
        files = {name: made[name] for name in output.names}
        stale = [_TENSORS, *_FOLDER_FILES["peft"]]  # An adapter beside merged weights would count twice.
    elif format == "npz":
        files, stale = {name: npz.write(weights)}, []
    else:
        made = importlib.import_module("vit_jax.weights.formats.onnx").write(weights, name, dtype)
        files, stale = dict(sorted(made.items())), [f"{name}.data"]
    with output.locked():
        output.write(files, stale=stale)
    return storage.as_path(out)


def check_expressible(weights: Weights, format: str) -> None:
    """Refuses a model that `format` has no place for, and names the formats that have one."""
    if not (problem := _problem(weights, format)):
        return
    others = [f"--format={other}" for other in FORMATS if not _problem(weights, other)]
    raise UserError(f"{problem} Use {' or '.join(others)}.")


def _problem(weights: Weights, format: str) -> str:
    if weights.segmentation and format != "onnx":
        return f"The {format} format has no place for a head that predicts masks."
    try:
        if format in _CHECKS:  # ONNX is translated from the traced model.
            _CHECKS[format](weights)
    except layout.Inexpressible as error:
        return error.problem
    return ""


def check_target(
    format: str,
    out: storage.PathLike,
    source: storage.PathLike = "",
    *,
    overwrite: bool = False,
    dtype: str = "float32",
) -> outputs.Output:
    """Refuses an `out` or a `dtype` that `export` would, before the weights are read from `source`."""
    check_choice("format", format, FORMATS)
    check_choice("dtype", dtype, DTYPES)
    if dtype != "float32" and format != "onnx":
        raise UserError(f"The {format} format holds only float32; use --format=onnx, or leave out --dtype.")
    target, inputs = storage.as_path(out), input_files(source)
    if format in _FOLDER_FORMATS:
        output = outputs.Output("export", target, _FOLDER_FILES[format], inputs, overwrite).check()
        for rival in (target / name for name in _READ_FIRST if name not in output.names):
            if rival.is_file() and not output.is_ours(rival):
                raise UserError(f"{rival} would change how the export is read. Choose another --out.")
        return output
    if target.is_dir():
        raise UserError(f"{out} is a folder, but {format} is one file; try {target / f'model.{format}'}.")
    return outputs.file("export", target, inputs, overwrite)


def input_files(location: storage.PathLike) -> list[storage.Path]:
    """The files that reading weights from `location` may open, apart from a checkpoint's."""
    if not location or str(location).startswith("hf:"):
        return []
    path = storage.as_path(folders.parse_location(folders.split_step(location)[0]).path)
    folder = path.parent if path.name in _TENSOR_FILES else path
    return [path, *(folder / name for name in (_CONFIG, _PROCESSOR, *_READ_FIRST, *_TENSOR_FILES))]
