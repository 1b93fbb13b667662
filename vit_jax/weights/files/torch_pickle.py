"""Reads what `torch.save` wrote, without PyTorch and without running anything that the file names.

A pickle may call any function. This unpickler imports nothing: it knows how to describe a tensor, and every
other name becomes a placeholder that only holds data. A call to one is refused, unless it is known to build
a plain value.
"""

import collections
import dataclasses
import functools
import io
import pickle
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np

from vit_jax.errors import UserError
from vit_jax.weights.files import unwrapping
from vit_jax.weights.files.listings import Listing, Stored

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
# What training scripts save beside the weights: their arguments, schedules, scores and random states.
_PLAIN_VALUES = re.compile(
    r"(collections|datetime|pathlib|fractions|decimal|omegaconf|(pytorch_)?lightning(_fabric)?)\..*"
    r"|(__builtin__|builtins)\.(set|frozenset|bytes|bytearray|complex|x?range|slice|getattr)"
    r"|numpy\.(dtype|ndarray|_?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer)|random\..*)"
    r"|argparse\.Namespace|types\.SimpleNamespace|functools\.partial|copy_?reg\._reconstructor|_codecs\.encode"
    r"|torch\.(device|Size)|torchvision\.transforms\..*|transformers\.train(er_utils|ing_args)\..*"
    r"|accelerate\.utils\.dataclasses\..*|easydict\.EasyDict|yacs\.config\.CfgNode"
)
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
        if not data and all(self.shape):  # NumPy checks the bounds of every buffer but an empty one.
            raise ValueError("its numbers are missing")
        return np.ndarray(self.shape, self.dtype, data, self.offset * size, strides)


class _Placeholder(dict):
    """Stands for an object of any class. It keeps the object's items and attributes, which may be tensors."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    refusal = ""

    def __new__(cls, *_: Any, **__: Any) -> "_Placeholder":
        return super().__new__(cls)

    def __init__(self, *_: Any) -> None:
        """Unpickling comes here only for a call. It makes an ordinary object with `__new__` alone."""
        if self.refusal:
            raise UserError(self.refusal)

    def __setstate__(self, state: Any) -> None:
        self["__dict__"] = state

    def extend(self, items: Any) -> None:
        self.update(enumerate(items, len(self)))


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
        if full in ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"):
            return lambda tensor, *_: tensor
        if full == "torch._tensor._rebuild_from_type_v2":  # A tensor with attributes.
            return lambda rebuild, kind, arguments, state: rebuild(*arguments)
        refusal = (
            f"{self.origin} asks to run {full} while loading, which is refused. If you trust the file, load "
            "it in PyTorch and save its state_dict alone."
        )
        if full.startswith("torch._utils._rebuild_"):
            refusal = (
                f"{self.origin} holds quantised, sparse or other special tensors ({name}), which vit-jax does"
                " not read. Save the model with ordinary float32, float16 or bfloat16 tensors."
            )
        return type(name, (_Placeholder,), {"refusal": "" if _PLAIN_VALUES.fullmatch(full) else refusal})

    def persistent_load(self, pid: Any) -> Any:
        what, kind, key, *_ = pid
        if what == "module":  # The old format keeps a class's source beside it.
            return kind
        # Void, as the numbers of a kind that we do not know must not pass for others.
        self.dtypes[key] = np.dtype(_DTYPES.get(kind, "V1"))
        return key


def load_zip(archive: zipfile.ZipFile, origin: str) -> Loaded:
    """The model's state dict, and the strings around it."""
    tensors, extras = unwrapping.unwrap(list_zip(archive, origin), origin)
    return tensors.arrays, extras


def load_legacy(path: Path, origin: str) -> Loaded:
    tensors, extras = unwrapping.unwrap(list_legacy(path, origin), origin)
    return tensors.arrays, extras


def list_zip(archive: zipfile.ZipFile, origin: str) -> Listing:
    index = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
    folder = index.removesuffix("data.pkl")
    if f"{folder}constants.pkl" in archive.namelist():
        raise UserError(f"{origin} is a TorchScript program; save `torch.jit.load(path).state_dict()`.")
    checkpoint = _guarded(origin, "", lambda: _Unpickler(io.BytesIO(archive.read(index)), origin).load())
    return _list(checkpoint, lambda key: archive.read(f"{folder}data/{key}"), origin)


def list_legacy(path: Path, origin: str) -> Listing:
    """Five pickles (magic number, version, system, checkpoint, storage keys), then the storages."""
    spans: dict[str, tuple[int, int]] = {}

    def read_index() -> Any:
        with open(path, "rb") as file:
            readers = [_Unpickler(file, origin) for _ in range(5)]
            *_, checkpoint, keys = (reader.load() for reader in readers)
            for key in keys:
                if (dtype := readers[3].dtypes[key]).kind == "V" and dtype.itemsize == 1:
                    raise UserError(f"{origin} holds numbers of an unknown kind; save its state_dict alone.")
                length = int.from_bytes(file.read(8), "little") * dtype.itemsize
                spans[key] = file.tell(), min(length, path.stat().st_size)
                file.seek(spans[key][1], io.SEEK_CUR)
        return checkpoint

    def read_storage(key: str) -> bytes:
        with open(path, "rb") as file:
            file.seek(spans[key][0])
            return file.read(spans[key][1])

    return _list(_guarded(origin, "", read_index), read_storage, origin)


def _list(checkpoint: Any, read_storage: Callable[[str], bytes], origin: str) -> Listing:
    """Every tensor and string, in dicts and lists at any depth."""
    if not isinstance(checkpoint, Mapping | list | tuple):
        raise UserError(f"{origin} holds no state dict; save `model.state_dict()`.")

    def read(name: str, tensor: _Tensor) -> np.ndarray:
        return _guarded(origin, f" at tensor {name!r}", lambda: tensor.view(read_storage(tensor.key)))

    listing, seen, waiting = Listing({}), set(), collections.deque([("", checkpoint)])
    while waiting:
        wrapper, holder = waiting.popleft()
        is_new = id(holder) not in seen  # Objects may refer to each other in a circle.
        seen.add(id(holder))
        for key, value in holder.items() if isinstance(holder, Mapping) else enumerate(holder):
            name = f"{wrapper}{key}"
            if isinstance(value, _Tensor):
                shape = _guarded(origin, f" at tensor {name!r}", functools.partial(tuple, value.shape))
                listing.tensors[name] = Stored(shape, functools.partial(read, name, value), wrapper)
            elif isinstance(value, str):
                listing.strings[name] = value
            elif is_new and isinstance(value, Mapping | list | tuple):
                waiting.append((f"{name}.", value))
    return listing


def _guarded(origin: str, where: str, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except UserError:
        raise
    except _DAMAGE as error:
        raise UserError(
            f"{origin} is truncated or damaged{where} ({error}); fetch or save it again."
        ) from None
