"""Opens a weights file by its contents, whatever its name: safetensors, .npz or PyTorch's."""

import contextlib
import dataclasses
import json
import mmap
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from vit_jax import storage
from vit_jax.errors import UserError
from vit_jax.weights import torch_pickle
from vit_jax.weights.tensors import Tensors

_ZIP_MEMBER = b"PK\x03\x04"


@dataclasses.dataclass(frozen=True)
class Contents:
    tensors: Tensors
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)  # A checkpoint's other entries.


def open_file(path: storage.PathLike, origin: str) -> Contents:
    with local_copy(path, origin) as local:
        with open(local, "rb") as file:
            start = file.read(64)
        if start.startswith(_ZIP_MEMBER):
            return _open_zip(local, origin)
        if start.startswith(torch_pickle.LEGACY_START):
            arrays, extras = torch_pickle.load_legacy(local, origin)
            return Contents(Tensors(origin, arrays), extras)
        if start[8:9] == b"{":
            return Contents(Tensors(origin, _open_safetensors(local, origin)))
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{origin} is a Git LFS pointer, not the weights; run `git lfs pull`.")
    if not start:
        raise UserError(f"{origin} is empty; fetch or save it again.")
    raise UserError(f"{origin} is not a weights file: expected safetensors, .npz, .onnx or a PyTorch file.")


@contextlib.contextmanager
def local_copy(path: storage.PathLike, origin: str) -> Iterator[Path]:
    """The readers seek and map, which a bucket makes slow or impossible."""
    try:
        if not storage.is_remote(path):
            yield Path(path)
            return
        with tempfile.TemporaryDirectory() as folder:
            local = Path(folder) / "weights"
            with storage.as_path(path).open("rb") as source, open(local, "wb") as target:
                shutil.copyfileobj(source, target, 1 << 24)
            yield local
    except PermissionError:
        raise UserError(f"{origin} cannot be read: permission denied.") from None


def _cut_short(origin: str, tensor: str | None, detail: object) -> UserError:
    where = f" at tensor {tensor!r}" if tensor else ""
    return UserError(f"{origin} is truncated or damaged{where} ({detail}); fetch or save it again.")


def _open_zip(path: Path, origin: str) -> Contents:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise _cut_short(origin, _last_array_begun(path), "the archive has no index") from None
    with archive:
        if any(name.endswith("/data.pkl") for name in archive.namelist()):
            arrays, extras = torch_pickle.load_zip(archive, origin)
            return Contents(Tensors(origin, arrays), extras)
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        return Contents(Tensors(origin, {name[:-4]: _read_array(archive, name, origin) for name in members}))


def _read_array(archive: zipfile.ZipFile, member: str, origin: str) -> np.ndarray:
    try:
        with archive.open(member) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise _cut_short(origin, member[:-4], error) from None
    # NumPy saves bfloat16 as two anonymous bytes.
    return array.view(jnp.bfloat16) if array.dtype == np.dtype("V2") else array


def _last_array_begun(path: Path) -> str | None:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        at = data.rfind(_ZIP_MEMBER)
        length = int.from_bytes(data[at + 26 : at + 28], "little")
        name = data[at + 30 : at + 30 + length].decode(errors="replace")
    return name[:-4] if name.endswith(".npy") else None


def _open_safetensors(path: Path, origin: str) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # The last two: odd dtypes.
        raise _cut_short(origin, _first_tensor_cut(path), error) from None


def _first_tensor_cut(path: Path) -> str | None:
    size = path.stat().st_size
    with open(path, "rb") as file, contextlib.suppress(ValueError, LookupError, TypeError):
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(min(length, size)))
        ends = [(entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__"]
        return min(end for end in ends if 8 + length + end[0] > size)[1]
    return None
