"""Refuses work that a CPU has no memory for. An accelerator says so itself, but a CPU hangs or is killed."""

import math
import re
from collections.abc import Callable
from typing import Any

import jax

from vit_jax import limits

_SMALLER_STEP = (
    "Use a smaller model, image_size or batch_size, or set microbatch_size or execution.remat=full."
)


def check_state(state: Any, batch: Any, lower: Callable[[], Any]) -> None:
    """Before the abstract `state` and `batch` are made. `lower` gives the step that takes them."""
    if (devices := _cpus(jax.tree.leaves(state)[0].sharding)) == 0:
        return
    held = devices * shard_bytes((state, batch))
    cure = "Use a smaller model, image_size or batch_size."
    limits.check_memory("Holding the model, its optimizer's state and a batch", held, cure)
    if held > limits.memory() / 8:  # A smaller state is better made while the step compiles.
        check_step(lower().compile())


def check_step(compiled: Any, what: str = "The train step") -> None:
    if devices := _cpus(compiled.output_shardings):
        limits.check_memory(what, devices * bytes_of(compiled.memory_analysis()), _SMALLER_STEP)


def _check_forward(compiled: Any, cure: str) -> None:
    """With no gradient to keep it for, attention's matrix lies in a library, where the analysis misses it."""
    if devices := _cpus(compiled.output_shardings):
        products = re.findall(r" = f32\[([\d,]+)\]\S* dot\(", compiled.as_text())
        largest = max((4 * math.prod(map(int, shape.split(","))) for shape in products), default=0)
        limits.check_memory(
            "Running the model", devices * max(bytes_of(compiled.memory_analysis()), largest), cure
        )


def shard_bytes(tree: Any) -> int:
    """One device's share of abstract arrays that carry their shardings."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def bytes_of(sizes: Any) -> int:
    """What a program needs on one device, from its `memory_analysis`."""
    fresh_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + fresh_outputs + sizes.temp_size_in_bytes


def checked(forward: Any, cure: str = limits.SMALLER_BATCH) -> Callable[..., Any]:
    """A jitted function of variables and a batch. The call reuses what the check has compiled."""
    seen = set()

    def call(variables: Any, batch: Any, **static: Any) -> Any:
        if (key := (*(x.shape for x in jax.tree.leaves(batch)), *static.values())) not in seen:
            _check_forward(forward.lower(variables, batch, **static).compile(), cure)
            seen.add(key)
        return forward(variables, batch, **static)

    return call


def _cpus(shardings: Any) -> int:
    """Simulated devices share one memory."""
    return sum(device.platform == "cpu" for device in jax.tree.leaves(shardings)[0].addressable_devices)
