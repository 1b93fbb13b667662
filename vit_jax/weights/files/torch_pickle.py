"""Reads what `torch.save` wrote, without PyTorch and without running anything that the file names.

A pickle may call any function. This unpickler imports nothing: it knows how to describe a tensor, and every
other name becomes a placeholder that only holds data. A call to one is refused, unless it is known to build
a plain value.
"""

import collections
import dataclasses
import functools
import io
import math
import mmap
import pickle
import pickletools
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, cast

import jax.numpy as jnp
import numpy as np

from vit_jax import limits
from vit_jax.data import zips
from vit_jax.errors import UserError
from vit_jax.weights.files.tensors import LARGER_MACHINE, Listing, Stored, damage_named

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
        if math.prod(self.shape) > max(len(data) // size, limits.WIDTH.most):  # A stride of 0 repeats one.
            raise ValueError("it has more numbers than are stored")
        return np.ndarray(self.shape, self.dtype, data, self.offset * size, strides)

    def check(self) -> None:
        """A pickle can put anything in any field."""
        is_regular = (
            type(self.shape) is type(self.strides) is tuple and len(self.shape) == len(self.strides) <= 32
        )
        numbers = (self.offset, *self.shape, *self.strides) if is_regular else (None,)
        if not (isinstance(self.dtype, np.dtype) and all(type(n) is int and 0 <= n < 2**40 for n in numbers)):
            raise ValueError("it has no valid shape")


class _Placeholder(dict):
    """Stands for an object of any class. It keeps the object's items and attributes, which may be tensors."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __repr__ = object.__repr__  # Shared items could make a message endless.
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


def _vet(file: Any, size: int, origin: str) -> None:
    """Follows one pickle without building it, because the unpickler takes its sizes on trust.

    It allocates whatever a length or a memo's index says. It also hashes a key by recursion, which a deep
    tuple crashes and a tuple of shared tuples never ends. So each value here is a tuple's (depth, items).
    """
    stack: list[tuple[int, int]] = []
    marks: list[int] = []
    memo: dict[int, tuple[int, int]] = {}
    for step, (opcode, argument, _) in enumerate(pickletools.genops(file), 1):
        limits.PICKLE_STEPS.check(origin, step, "Save its state_dict alone.")
        name, takes, argument = opcode.name, opcode.stack_before, cast(Any, argument)
        if name == "MARK":
            marks.append(len(stack))
        elif name == "FRAME" and argument > size:
            raise ValueError("it has a frame that is longer than the file")
        elif name.endswith("PUT") or name == "MEMOIZE":
            if (argument or 0) > step:
                raise ValueError("it remembers more values than it has")
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET") or name == "DUP":
            stack.append(stack[-1] if argument is None else memo[argument])
        elif name == "POP" and marks and marks[-1] == len(stack):
            marks.pop()
        else:
            is_marked = pickletools.markobject in takes
            start = (
                marks.pop() - takes.index(pickletools.markobject) if is_marked else len(stack) - len(takes)
            )
            taken, value = stack[start:], (0, 1)
            if name == "BUILD":  # It leaves its first value as it is.
                value = taken[0]
            elif taken and name.startswith(("TUPLE", "FROZENSET")):
                value = 1 + max(depth for depth, _ in taken), sum(items for _, items in taken)
                if value[0] > limits.NESTING.most or value[1] > 100 * step:
                    raise limits.too_deep(origin)
            stack[start:] = [value] * len(opcode.stack_after)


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


def list_zip(archive: zipfile.ZipFile, origin: str) -> Listing:
    index = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
    folder = index.removesuffix("data.pkl")
    if f"{folder}constants.pkl" in archive.namelist():
        raise UserError(f"{origin} is a TorchScript program; save `torch.jit.load(path).state_dict()`.")
    held = 0

    def read(name: str) -> bytes:
        nonlocal held
        member = archive.getinfo(name)
        held += member.file_size
        limits.check_memory(f"Reading {origin}", held, LARGER_MACHINE)
        return zips.read(archive, member)

    with damage_named(origin):
        _vet(io.BytesIO(pickled := read(index)), len(pickled), origin)
        checkpoint = _Unpickler(io.BytesIO(pickled), origin).load()
    return _list(checkpoint, len(pickled), lambda key: read(f"{folder}data/" + key), origin)


def list_legacy(path: Path, origin: str) -> Listing:
    """Five pickles (magic number, version, system, checkpoint, storage keys), then the storages."""
    spans: dict[str, tuple[int, int]] = {}
    with damage_named(origin), open(path, "rb") as file:
        readers = [_Unpickler(file, origin) for _ in range(5)]
        # Unlike a file, a map allocates only what there is to read.
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            for _ in readers:
                _vet(mapped, len(mapped), origin)
        *_, checkpoint, keys = (reader.load() for reader in readers)
        size = file.tell()
        for key in keys:
            if (dtype := readers[3].dtypes[key]).kind == "V" and dtype.itemsize == 1:
                raise UserError(f"{origin} holds numbers of an unknown kind; save its state_dict alone.")
            length = int.from_bytes(file.read(8), "little") * dtype.itemsize
            spans[key] = file.tell(), min(length, path.stat().st_size)
            file.seek(spans[key][1], io.SEEK_CUR)

    def read_storage(key: str) -> bytes:
        limits.check_memory(f"Reading {origin}", spans[key][1], LARGER_MACHINE)
        with open(path, "rb") as file:
            file.seek(spans[key][0])
            return file.read(spans[key][1])

    return _list(checkpoint, size, read_storage, origin)


def _list(checkpoint: Any, size: int, read_storage: Callable[[str], bytes], origin: str) -> Listing:
    """Every tensor and dict, in dicts and lists within each other. `size` is the pickle's, in bytes."""
    if not isinstance(checkpoint, Mapping | list | tuple):
        raise UserError(f"{origin} holds no state dict; save `model.state_dict()`.")

    read_storage = functools.cache(read_storage)  # All the tensors may be views of one.

    def read(name: str, tensor: _Tensor) -> np.ndarray:
        with damage_named(origin, name):
            return tensor.view(read_storage(tensor.key))

    listing, seen, waiting = Listing({}), set(), collections.deque([("", checkpoint, 0)])
    room = 100 * size + 10**6  # For the names. Holders that are shared would multiply them.
    while waiting:
        wrapper, holder, depth = waiting.popleft()
        is_new = id(holder) not in seen  # Objects may refer to each other in a circle.
        seen.add(id(holder))
        if isinstance(holder, dict):
            listing.dicts[wrapper] = holder
        for key, value in dict.items(holder) if isinstance(holder, dict) else enumerate(holder):
            is_plain = isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**64)
            name = f"{wrapper}{key if is_plain else f'<{type(key).__name__} {room}>'}"
            if (room := room - len(name) - 20) < 0 or depth > limits.NESTING.most:
                raise limits.too_deep(origin)
            if isinstance(value, _Tensor):
                with damage_named(origin, name):
                    value.check()
                listing.tensors[name] = Stored(value.shape, functools.partial(read, name, value), wrapper)
            elif is_new and isinstance(value, Mapping | list | tuple):
                waiting.append((f"{name}.", value, depth + 1))
    return listing
