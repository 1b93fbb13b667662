"""What a Pallas kernel costs, which XLA does not estimate: the length of its compiled instruction schedule.

The compiler writes schedules only under flags that it reads as it loads, and then for every operation of
the module. So each kernel is compiled again on its own, by this file run as a program.
"""

import base64
import dataclasses
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.dialects import tpu as tpu_dialect
from jax.extend.mlir import ir

from vit_jax.errors import RunFailed
from vit_jax.planning import hlo, slices
from vit_jax.planning.slices import Slice, find_slice

_DTYPES = {"bf16": "bfloat16", "f32": "float32", "s32": "int32", "u32": "uint32", "s8": "int8", "u8": "uint8"}


@dataclasses.dataclass(frozen=True)
class Schedule:
    bundles: int  # Of one grid step, at one a cycle. Waits for memory are not in it, so it is a lower bound.
    grid_steps: int
    has_uncounted_loop: bool  # If so, `bundles` holds that loop's body just once.


def mosaic_text(body: str) -> str:
    """A kernel's bytecode in base 64 as text, without the source locations that any edit would change."""
    with ir.Context() as context:
        tpu_dialect.register_dialect(context)
        context.allow_unregistered_dialects = True
        return str(ir.Module.parse(base64.b64decode(body)).operation.get_asm(enable_debug_info=False))


def schedule(call: hlo.Instruction, operands: Sequence[hlo.Array], target: Slice) -> Schedule:
    config = json.JSONDecoder().raw_decode(call.attributes.partition("backend_config=")[2])[0]
    request = {  # All that it takes to compile the kernel.
        "config": {
            key: config[key] for key in ("custom_call_config", "scoped_memory_configs") if key in config
        },
        "operands": [(array.shape, _DTYPES[array.dtype]) for array in operands],
        "results": [(array.shape, _DTYPES[array.dtype]) for array in call.results],
    }
    text = mosaic_text(body := config["custom_call_config"]["body"])
    key = ("depths", target.tpu.name, text, json.dumps(request).replace(body, ""))
    return from_depths(
        slices.remember_compiled(key, lambda: _bundles_by_depth(json.dumps(request), target)), text
    )


def from_depths(bundles: Sequence[int], text: str) -> Schedule:
    """`bundles[n]` is how many lie inside n loops, and `text` is the kernel's Mosaic module."""
    grid = re.search(r"iteration_bounds = array<i64: ([\d, ]+)>", text)
    steps = math.prod(map(int, grid[1].split(","))) if grid else 1
    loops = len(re.findall(r"scf\.(?:for|while)\b", text))
    trips = _trips(text) if loops == 1 else None
    depth = 1 + (steps > 1)  # The grid is itself a loop.
    if trips is None or len(bundles) != depth + 1:
        # A loop of one trip is compiled to straight-line code.
        return Schedule(sum(bundles), steps, has_uncounted_loop=loops > 0 and trips != 1)
    return Schedule(sum(bundles) + (trips - 1) * bundles[depth], steps, has_uncounted_loop=False)


def _trips(text: str) -> int | None:
    """Of a module's only loop, if its bounds are constants, as `fori_loop` writes them."""
    before, _, after = text.partition('scf.for"(')
    known = {name: int(n) for name, n in re.findall(r'(%\w+) = \S+constant"\(\) {value = (-?\d+) :', before)}
    for name, left, right in re.findall(r'(%\w+) = \S+addi"\((%\w+), (%\w+)\)', before):
        if left in known and right in known:
            known[name] = known[left] + known[right]
    bounds = after.partition(")")[0].split(", ")[:3]
    return len(range(*(known[name] for name in bounds))) if all(name in known for name in bounds) else None


def _bundles_by_depth(request: str, target: Slice) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true"
        flags += " --xla_jf_dump_llo_pass_label_regex=final_bundles"
        environment = os.environ | {
            "LIBTPU_INIT_ARGS": f"{os.environ.get('LIBTPU_INIT_ARGS', '')} {flags}".strip(),
            "JAX_PLATFORMS": "cpu",
            "JAX_ENABLE_COMPILATION_CACHE": "false",
        }
        command = [sys.executable, "-m", __name__, target.name]
        done = subprocess.run(command, input=request, env=environment, text=True, capture_output=True)
        if (depths := _dumped_depths(Path(folder))) is not None:
            return np.bincount(depths).tolist()
    raise RunFailed(
        "The TPU compiler gave no schedule for a Pallas kernel, so its cost is unknown. Plan with"
        f" --config.execution.attention=plain, or use the libtpu in constraints.txt. {done.stderr[-500:]}"
    )


def _dumped_depths(folder: Path) -> list[int] | None:
    """`read_depths` of the kernel's listing, which is the one as long as its schedule's report says."""
    for path in folder.glob("*schedule-analysis_final_bundles.txt"):
        report = path.read_text(errors="replace")
        total = re.search(r"total scheduled bundles:\s*(\d+)", report)
        if not total or "tpu_custom_call" not in report or "-TLP-" in path.name:
            continue
        for listing in folder.glob(f"{path.name.partition('-')[0]}-*[0-9]-final_bundles.txt"):
            depths = read_depths(listing.read_text(errors="replace"))
            if len(depths) == int(total[1]):
                return depths
    return None


def read_depths(listing: str) -> list[int]:
    """Each bundle's number of enclosing loops, which the compiler's listing shows as that many ">"."""
    depths: list[int] = []
    for marks, is_empty in re.findall(r"^\s*(?:0x[0-9a-f]+|0) +[A-Z, ]*: (>*) {(}?)", listing, re.MULTILINE):
        depths.append(depths[-1] if is_empty and depths else len(marks))  # Idle bundles carry no marks.
    return depths


def _compile_alone(request: dict[str, Any], target: Slice) -> None:
    place = jax.sharding.SingleDeviceSharding(target.devices[0])
    operands = [
        jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=place) for shape, dtype in request["operands"]
    ]
    results = [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape, dtype in request["results"]]
    call = jax.ffi.ffi_call(
        "tpu_custom_call",
        results,
        custom_call_api_version=1,
        legacy_backend_config=json.dumps(request["config"]),
    )
    jax.jit(call).lower(*operands).compile()


if __name__ == "__main__":
    _compile_alone(json.load(sys.stdin), find_slice(sys.argv[1]))
