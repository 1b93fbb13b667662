"""Turns a device's out-of-memory error into `vit-jax plan`'s terms, with the settings that would help."""

import contextlib
from collections.abc import Iterator

import jax

from vit_jax.errors import RunFailed
from vit_jax.planning import memory
from vit_jax.runtime import hardware
from vit_jax.training import sharding
from vit_jax.training.step import Learner


@contextlib.contextmanager
def explained(learner: Learner) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # A failed transfer raises the second.
        if not memory.is_out_of_memory(error):
            raise
        raise RunFailed(explain(str(error), learner)) from error


def explain(error: str, learner: Learner) -> str:
    needs = memory.needed(error, memory.held_by(learner.abstract_state, learner.abstract_batch))
    device = learner.mesh.local_devices[0]
    tpu = hardware.tpu_of(device)
    capacity = tpu.hbm_bytes if tpu else (device.memory_stats() or {}).get("bytes_limit")
    has = f" has {capacity / hardware.GIB:.1f} GiB and" if capacity else ""
    cures = _cures(learner)
    if tpu:
        name = f"{tpu.name}-{learner.mesh.size * tpu.cores}"
        cures.append(f"what `vit-jax plan --tpu={name}` finds with the same --config flags, on any machine")
    listing = "".join(f"\n  {cure}" for cure in cures)
    first_line = error.strip().partition("\n")[0][:300]
    return f"Out of memory. Each device{has} needs at least: {needs}. Try:{listing}\nJAX said: {first_line}"


def _cures(learner: Learner) -> list[str]:
    task, mesh = learner.objective.task, learner.mesh
    shards, microbatch = sharding.batch_shards(mesh), learner.batch_size // task.microbatches
    smaller = [n for n in range(shards, microbatch // 2 + 1, shards) if learner.batch_size % n == 0]
    cures = []
    if smaller and not learner.objective.uses_batch_statistics:
        cures.append(
            f"--config.microbatch_size={smaller[-1]}: the same batch and gradient, with fewer activations"
        )
    if task.execution.remat != "full":
        cures.append("--config.execution.remat=full: recomputes activations, for about a third more time")
    if mesh.shape["data"] > 1:
        cures.append(f"--config.mesh.fsdp={shards}: shards the parameters and their gradients")
    return [*cures, "a smaller batch_size, image_size or model, or more devices"]
