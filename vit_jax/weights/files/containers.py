"""Opens a weights file by its contents, whatever its name: safetensors, .npz or PyTorch's."""

import contextlib
import mmap
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors

from vit_jax import faults, limits, storage
from vit_jax.data import zips
from vit_jax.errors import UserError
from vit_jax.weights.files import tensors, torch_pickle
from vit_jax.weights.files.tensors import Listing

_ZIP_MEMBER = b"PK\x03\x04"


@contextlib.contextmanager
def listed(path: storage.PathLike, origin: str) -> Iterator[Listing]:
    """All that the file holds. Its tensors can be read until the block ends."""
    with local_copy(path, origin) as local:
        size = limits.check_file(local)
        with open(local, "rb") as file:
            start = file.read(64)
        if start.startswith(_ZIP_MEMBER):
            with _open_zip(local, origin) as archive:
                yield _list_zip(archive, origin)
        elif start.startswith(torch_pickle.LEGACY_START):
            yield torch_pickle.list_legacy(local, origin)
        elif start[4:9] == b"\0\0\0\0{":  # The header's length, then the header.
            limits.check_memory(f"Reading {origin}", size, tensors.LARGER_MACHINE)
            yield _list_safetensors(local, origin)
        elif start.startswith(b"version https://git-lfs"):
            raise UserError(f"{origin} is a Git LFS pointer, not the weights; run `git lfs pull`.")
        elif not start:
            raise UserError(f"{origin} is empty; fetch or save it again.")
        else:
            raise UserError(
                f"{origin} is not a weights file: expected safetensors, .npz, .onnx or a PyTorch file."
            )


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


def _open_zip(path: Path, origin: str) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except zips.DAMAGE as error:
        faults.check(error, origin)
        raise tensors.damaged(origin, _last_array_begun(path), "the archive has no index") from None


def _list_zip(archive: zipfile.ZipFile, origin: str) -> Listing:
    names = archive.namelist()
    if any(name.endswith("/data.pkl") for name in names):
        return torch_pickle.list_zip(archive, origin)
    if not (members := [name for name in names if name.endswith(".npy")]):
        raise UserError(
            f"{origin} is a zip archive of other files, such as {', '.join(names[:3])}. If the weights are "
            "among them, unpack it and give their file or folder."
        )
    zips.check_memory(origin, [*map(archive.getinfo, members)], tensors.LARGER_MACHINE)
    return tensors.of_arrays({name[:-4]: _read_array(archive, name, origin) for name in members})


def _read_array(archive: zipfile.ZipFile, member: str, origin: str) -> np.ndarray:
    with tensors.damage_named(origin, member[:-4]):
        try:
            array = zips.read_array(archive, archive.getinfo(member))
        except zips.HoldsObjects:
            raise UserError(
                f"{origin} holds pickled Python objects at tensor {member[:-4]!r}, which are not read. Save "
                "each array under a name of its own."
            ) from None
    # NumPy saves bfloat16 as two anonymous bytes.
    return array.view(jnp.bfloat16) if array.dtype == np.dtype("V2") else array


def _last_array_begun(path: Path) -> str | None:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        at = len(data)
        for _ in range(2):  # The cut may lie in the last name itself.
            at = max(data.rfind(_ZIP_MEMBER, 0, at), 0)
            length = int.from_bytes(data[at + 26 : at + 28], "little")
            if (name := data[at + 30 : at + 30 + length].decode(errors="replace")).endswith(".npy"):
                return name[:-4]
    return None


def _list_safetensors(path: Path, origin: str) -> Listing:
    try:
        with safetensors.safe_open(path, "np") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (It is no dict.)
            return Listing(tensors.of_arrays(arrays).tensors, header=file.metadata() or {})
    except safetensors.SafetensorError as error:
        raise tensors.damaged(origin, _first_tensor_cut(path), error) from None
    except (TypeError, AttributeError) as error:
        raise UserError(
            f"{origin} holds numbers of a kind that vit-jax does not read ({error}). Save the model in "
            "float32, float16 or bfloat16."
        ) from None


def _first_tensor_cut(path: Path) -> str | None:
    size = path.stat().st_size
    with open(path, "rb") as file, contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        length = int.from_bytes(file.read(8), "little")
        header = limits.parse_json(path, file.read(min(length, 10**8)))  # safetensors' own limit.
        ends = [(entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__"]
        return min(end for end in ends if 8 + length + end[0] > size)[1]
    return None
