"""Where a device's memory goes, in the terms that both `plan` and an out-of-memory error use."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import jax

from vit_jax.errors import RunFailed
from vit_jax.runtime import hardware
from vit_jax.runtime.hardware import GIB
from vit_jax.training import sharding
from vit_jax.training.capacity import shard_bytes
from vit_jax.training.state import TrainState
from vit_jax.training.step import Step

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_SIZE = r"([\d.]+) ?([KMGT]?)"


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes on one device."""

    parameters: int
    optimizer: int = 0
    other_state: int = 0  # A teacher, batch statistics, an average, the monitor's queue.
    batch: int = 0
    activations: int = 0  # With the gradients and all else that lasts only for a step.
    program: int = 0

    @property
    def total(self) -> int:
        return sum(dataclasses.astuple(self))

    @property
    def state(self) -> int:
        return self.parameters + self.optimizer + self.other_state

    def __str__(self) -> str:
        parts = {name: size for name, size in dataclasses.asdict(self).items() if size}
        return (
            ", ".join(f"{name.replace('_', ' ')} {size / GIB:.2f}" for name, size in parts.items()) + " GiB"
        )


def held_by(state: TrainState, batch: Any) -> Memory:
    """What a step is given, before it computes anything."""
    parameters, optimizer = shard_bytes(state.params), shard_bytes(state.optimizer)
    return Memory(parameters, optimizer, shard_bytes(state) - parameters - optimizer, shard_bytes(batch))


def is_out_of_memory(error: BaseException) -> bool:
    """Of the device's main memory. A kernel that overflows on-chip memory has another cure."""
    text = str(error).lower()
    is_on_chip = re.search(r"(space|on|in) [vs]mem", text.partition("\n")[0])
    return bool(re.search(r"resource_exhausted|out of memory", text)) and "memory" in text and not is_on_chip


def needed(error: str, inputs: Memory) -> Memory:
    """`inputs`, with the activations that the compiler's refusal implies, if it gives a figure."""
    if match := re.search(rf"HLO temporaries \({_SIZE}", error):
        return dataclasses.replace(inputs, activations=_bytes(match))
    if match := re.search(rf"Used {_SIZE} of", error):
        return dataclasses.replace(inputs, activations=max(0, _bytes(match) - inputs.total))
    if match := re.search(rf"(?:allocate|allocating|reserve) {_SIZE}", error):
        return dataclasses.replace(inputs, activations=_bytes(match))
    return inputs


def _bytes(match: re.Match[str]) -> int:
    return round(float(match[1]) * _UNITS[match[2]])


# Turns a device's out-of-memory error into `vit-jax plan`'s terms, with the settings that would help.


@contextlib.contextmanager
def out_of_memory_explained(step: Step) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # A failed transfer raises the second.
        if not is_out_of_memory(error):
            raise
        raise RunFailed(explain(str(error), step)) from error


def explain(error: str, step: Step) -> str:
    learner = step.learner
    needs = needed(error, held_by(learner.abstract_state, step.abstract_batch))
    device = learner.mesh.local_devices[0]
    tpu = hardware.tpu_of(device)
    capacity = tpu.hbm_bytes if tpu else (device.memory_stats() or {}).get("bytes_limit")
    has = f" has {capacity / hardware.GIB:.1f} GiB and" if capacity else ""
    cures = _cures(step)
    if tpu:
        name = f"{tpu.name}-{learner.mesh.size * tpu.cores}"
        cures.append(f"what `vit-jax plan --tpu={name}` finds with the same --config flags, on any machine")
    listing = "".join(f"\n  {cure}" for cure in cures)
    first_line = error.strip().partition("\n")[0][:300]
    return f"Out of memory. Each device{has} needs at least: {needs}. Try:{listing}\nJAX said: {first_line}"


def _cures(step: Step) -> list[str]:
    learner = step.learner
    task, mesh = step.objective.task, learner.mesh
    shards, microbatch = sharding.batch_shards(mesh), learner.batch_size // task.microbatches
    smaller = [n for n in range(shards, microbatch // 2 + 1, shards) if learner.batch_size % n == 0]
    cures = []
    if smaller and not step.objective.uses_batch_statistics:
        cures.append(
            f"--config.microbatch_size={smaller[-1]}: the same batch and gradient, with fewer activations"
        )
    if task.execution.remat != "full":
        cures.append("--config.execution.remat=full: recomputes activations, for about a third more time")
    if mesh.shape["data"] > 1:
        cures.append(f"--config.mesh.fsdp={shards}: shards the parameters and their gradients")
    return [*cures, "a smaller batch_size, image_size or model, or more devices"]
