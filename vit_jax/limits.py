"""How large an input may be, and the checks that refuse a larger one before it takes time or memory.

docs/limits.md has the same numbers.
"""

import contextlib
import dataclasses
import functools
import json
import math
import os
import pathlib
import re
import resource
import stat
from typing import Any

from vit_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Limit:
    """In `Annotated`, it is also the upper end of a config key."""

    most: int
    what: str

    def check(self, name: object, value: float, cure: str = "Make it smaller.") -> None:
        if value > self.most:
            raise UserError(f"{name}: {value:,} is over the limit of {self.most:,} {self.what}. {cure}")


BATCH = Limit(2**22, "images in a batch")
IMAGE_SIDE = Limit(2**14, "pixels along a side of a model's input")
TOKENS = Limit(2**18, "tokens of one image")
LAYERS = Limit(1000, "layers")
WIDTH = Limit(2**20, "units in a layer")
CLASSES = Limit(2**20, "classes")
FITTED_CLASSES = Limit(5000, "classes in a fitted head")  # Cross-validation holds 20,000 logits of each.
EXAMPLES = Limit(10**12, "examples")
REPEATS = Limit(1000, "repeats")
SETTINGS = Limit(100_000, "settings in a grid or a draw")
RUNS = Limit(10_000, "runs in a sweep")
PIXELS = Limit(89_000_000, "pixels in an image file")  # Just under where Pillow suspects a bomb.
IMAGE_BYTES = Limit(10**9, "bytes in an image file")
NOTE_BYTES = Limit(10**7, "bytes in a label file or header of an archive")
RAGGEDNESS = Limit(1000, "times as many cells in a table's widest row as in its average row")
NESTING = Limit(100, "levels of nesting")
PICKLE_STEPS = Limit(5_000_000, "pickle instructions in a PyTorch file")

SMALLER_BATCH = "Use a smaller batch_size or image_size."


@functools.cache
def memory() -> int:
    """The most bytes that this process could ever hold, whatever other programs now take."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    swap = sum(1024 * int(size) for size in re.findall(r"SwapTotal: *(\d+)", _text("/proc/meminfo")))
    caps = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min([min([installed, *_cgroup_limits()]) + swap, *(cap for cap in caps if cap > 0)])


def _cgroup_limits(listing: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> list[int]:
    """Of this process's group and those above it, as containers and Slurm set them, in either version."""
    found = []
    for version_1, path in re.findall(r"^\d+:(memory)?:/(.*)$", _text(listing), re.MULTILINE):
        for group in (pathlib.Path(path), *pathlib.Path(path).parents):
            name = f"memory/{group}/memory.limit_in_bytes" if version_1 else f"{group}/memory.max"
            found += re.findall(r"^\d+", _text(f"{root}/{name}"))
    return [int(limit) for limit in found]


def _text(path: str) -> str:
    with contextlib.suppress(OSError):
        return pathlib.Path(path).read_text()
    return ""


def check_memory(what: object, needed: float, cure: str) -> None:
    """`needed` is a lower bound in bytes, so that nothing that fits is refused."""
    if needed > memory():
        raise UserError(
            f"{what} needs at least {needed / 2**30:,.1f} GiB of memory, and the limit on this machine is"
            f" {memory() / 2**30:,.1f} GiB. {cure}"
        )


def check_file(path: str | os.PathLike[str], copies: int = 0) -> int:
    """The size of a local file that is about to be opened, and held in memory `copies` times over.

    Opening a pipe waits for a writer, and a device may never end. Any other problem is left for the
    opening to report.
    """
    try:
        status = os.stat(os.path.expanduser(path))
    except (OSError, ValueError):
        return 0
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise NotAFile(f"{path} {NotAFile.reason}.")
    check_memory(f"Reading {path}", copies * status.st_size, "Check that it is the right file, or split it.")
    return status.st_size


class NotAFile(UserError):
    reason = "is a pipe, a device or a socket; save its contents as an ordinary file"


def check_nesting(name: object, value: Any) -> None:
    """Whatever copies, compares or prints a value recurses, so a deep one would overflow the stack."""
    level = [value]
    for _ in range(NESTING.most + 1):
        holders = {id(each): each for each in level if isinstance(each, (list, tuple, dict))}.values()
        if not holders:
            return
        level = [item for each in holders for item in (each.values() if isinstance(each, dict) else each)]
    raise too_deep(name)


def too_deep(name: object) -> UserError:
    return UserError(f"{name} is over the limit of {NESTING.most} {NESTING.what}. Flatten it.")


def parse_json(name: object, text: str | bytes) -> Any:
    """`json.loads`, for text that a user brings."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep(name) from None
    if len(text) > 2 * NESTING.most:
        check_nesting(name, value)
    return value


def check_batch(rows: int, *shapes: tuple[int, ...], cure: str = SMALLER_BATCH) -> None:
    """For one host's uint8 images. Reading ahead and copying keep about four batches at once."""
    BATCH.check("batch_size", rows)
    check_memory(
        f"Reading batches of {rows:,} images of {shapes[0][0]}x{shapes[0][1]}",
        4 * rows * sum(map(math.prod, shapes)),
        cure,
    )
