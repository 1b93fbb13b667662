"""Images in .npy files, for `predict` and `embed`. `FILE.npy[3]` is one image of a stack."""

import contextlib
import math
import os
import re
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from vit_jax import faults, limits, storage
from vit_jax.data import zips

_NAME = re.compile(r"(.*\.npy)(?:\[(\d+)\])?", re.IGNORECASE | re.DOTALL)
_SHAPES = "Save an image as [height, width, channels], and several as [count, height, width, channels]"


def is_npy(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and bool(_NAME.fullmatch(str(path)))


def file_of(path: storage.PathLike) -> str:
    return match[1] if (match := _NAME.fullmatch(str(path))) else str(path)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
    """The file at its first number, and its header. Raises ValueError with the reason."""
    try:
        limits.check_file(path)
        with storage.as_path(path).open("rb") as file:
            member = zipfile.ZipInfo("it")
            member.file_size = file.seek(0, os.SEEK_END)
            file.seek(0)
            yield file, *zips.array_header(file, member)
    except FileNotFoundError:
        raise ValueError("it does not exist") from None
    except OSError as error:
        faults.check(error, path)
        raise ValueError(error.strerror or str(error)) from None


def images_in(path: str) -> list[str]:
    """A name for each image. Whoever reads a damaged file says what is wrong with it."""
    with contextlib.suppress(ValueError), _opened(path) as (_, shape, _, _):
        if len(shape) == 4 and all(shape):
            return [f"{path}[{index}]" for index in range(shape[0])]
    return [path]


def read(path: storage.PathLike, channels: int) -> np.ndarray:
    """[height, width, channels], of any type. Raises ValueError with the reason."""
    match = _NAME.fullmatch(str(path))
    assert match
    with _opened(match[1]) as (file, whole, fortran, dtype):
        index = int(match[2]) if match[2] else None
        shape = whole if index is None else whole[1:]
        if dtype.kind not in "buif" or len(shape) not in (2, 3) or not all(whole) or (index or 0) >= whole[0]:
            raise ValueError(f"it holds {dtype} {list(whole)}. {_SHAPES}")
        size = math.prod(whole if fortran else shape) * dtype.itemsize  # Fortran's order mixes the images.
        limits.check_memory(f"Reading {path}", 4 * size, "Save smaller images.")
        file.seek(0 if fortran else (index or 0) * size, os.SEEK_CUR)
        numbers = np.frombuffer(file.read(size), dtype)
    array = numbers.reshape(whole, order="F") if fortran else numbers.reshape(shape)
    array = np.atleast_3d(array[index] if fortran and index is not None else array)
    fitting = (1, 3) if channels in (1, 3) else (channels,)  # Grey and colour are converted, as photos are.
    if array.shape[2] in fitting:
        return array
    if len(array) in fitting and array.shape[2] > 4:  # PyTorch's layout.
        return array.transpose(1, 2, 0)
    raise ValueError(f"it holds {list(whole)}, but the model takes {channels} channel(s). {_SHAPES}")
