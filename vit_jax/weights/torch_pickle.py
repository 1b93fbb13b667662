"""Reads what `torch.save` wrote, without PyTorch and without running anything that the file names.

A pickle may call any function. This unpickler imports nothing: it knows how to describe a tensor, lets a
few harmless types become placeholders, and refuses every other name.
"""

import collections
import dataclasses
import io
import pickle
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from vit_jax.errors import UserError

LEGACY_START = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # Before PyTorch 1.6.

_DTYPES: dict[str, Any] = {
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "HalfStorage": "<f2",
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}
# What training scripts save beside the weights: their arguments, scores and random states.
_IGNORED = {
    *("argparse.Namespace", "pathlib.PosixPath", "pathlib.WindowsPath", "torch.device", "torch.Size"),
    *("numpy.dtype", "numpy.ndarray", "_codecs.encode", "__builtin__.set", "builtins.set"),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
}
_DAMAGE = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, zlib.error, EOFError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError),
)

Loaded = tuple[dict[str, np.ndarray], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """Where a tensor lies. Only the model's are read, not the optimizer's."""

    key: str
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self, data: bytes) -> np.ndarray:
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, data, self.offset * size, strides)  # Checks its bounds.


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], origin: str) -> None:
        super().__init__(file)
        self.origin = origin
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if module == "torch" and name in _DTYPES:
            return name
        if full == "collections.OrderedDict":
            return collections.OrderedDict
        if full == "torch._utils._rebuild_tensor_v2":
            return lambda key, offset, shape, strides, *_: _Tensor(
                key, self.dtypes[key], offset, shape, strides
            )
        if full == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        if full in _IGNORED:
            return type("Ignored", (), dict.fromkeys(("__init__", "__setstate__"), lambda *_: None))
        raise UserError(
            f"{self.origin} asks to run {full} while loading, which is refused. If you trust the file, load "
            "it in PyTorch and save its state_dict alone."
        )

    def persistent_load(self, pid: Any) -> str:
        _, kind, key, *_ = pid
        self.dtypes[key] = np.dtype(_DTYPES[kind])
        return key


def load_zip(archive: zipfile.ZipFile, origin: str) -> Loaded:
    index = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
    folder = index.removesuffix("data.pkl")
    checkpoint = _guarded(origin, "", lambda: _Unpickler(io.BytesIO(archive.read(index)), origin).load())
    return _read_model(checkpoint, lambda key: archive.read(f"{folder}data/{key}"), origin)


def load_legacy(path: Path, origin: str) -> Loaded:
    """Five pickles (magic number, version, system, checkpoint, storage keys), then the storages."""
    with open(path, "rb") as file:
        spans: dict[str, tuple[int, int]] = {}

        def read_index() -> Any:
            readers = [_Unpickler(file, origin) for _ in range(5)]
            *_, checkpoint, keys = (reader.load() for reader in readers)
            for key in keys:
                length = int.from_bytes(file.read(8), "little") * readers[3].dtypes[key].itemsize
                spans[key] = file.tell(), min(length, path.stat().st_size)
                file.seek(spans[key][1], io.SEEK_CUR)
            return checkpoint

        def read_storage(key: str) -> bytes:
            file.seek(spans[key][0])
            return file.read(spans[key][1])

        return _read_model(_guarded(origin, "", read_index), read_storage, origin)


def _read_model(checkpoint: Any, read_storage: Callable[[str], bytes], origin: str) -> Loaded:
    """The state dict, and the strings beside it. `wrapper` is the key that it was found under."""
    if not isinstance(checkpoint, Mapping):
        raise UserError(f"{origin} holds no state dict; save `model.state_dict()`.")
    wrapper = next((key for key in ("state_dict", "model") if isinstance(checkpoint.get(key), Mapping)), "")
    state = checkpoint[wrapper] if wrapper else checkpoint

    def read(name: str, tensor: _Tensor) -> np.ndarray:
        return _guarded(origin, f" at tensor {name!r}", lambda: tensor.view(read_storage(tensor.key)))

    arrays = {str(name): read(name, tensor) for name, tensor in state.items() if isinstance(tensor, _Tensor)}
    extras = {key: value for key, value in checkpoint.items() if isinstance(value, str)}
    return arrays, {**extras, "wrapper": wrapper}


def _guarded(origin: str, where: str, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except UserError:
        raise
    except _DAMAGE as error:
        raise UserError(
            f"{origin} is truncated or damaged{where} ({error}); fetch or save it again."
        ) from None
