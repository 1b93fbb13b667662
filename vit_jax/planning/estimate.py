"""Compiles a lowered step for a slice, and reads off its memory and its time."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax

from vit_jax.models.execution import REMAT_POLICIES
from vit_jax.planning import cost, kernel_schedules, memory, slices
from vit_jax.planning.memory import Memory
from vit_jax.planning.slices import Slice
from vit_jax.training.capacity import bytes_of


@dataclasses.dataclass(frozen=True)
class Estimate:
    target: Slice
    images: int  # In a step, over the whole slice.
    memory: Memory
    cost: cost.Cost | None  # None if it does not fit, since the compiler then stops.

    @property
    def fits(self) -> bool:
        return self.cost is not None

    def per_image(self, cycles: float) -> float:
        """From a device's cycles in a step to a chip's cycles for each of its images."""
        return cycles * self.target.chips / self.images

    @property
    def cycles_per_image(self) -> float:
        """Without collectives."""
        assert self.cost
        return self.per_image(self.cost.compute_cycles)

    @property
    def step_seconds(self) -> float:
        """With no collective hidden behind compute."""
        assert self.cost
        return (self.cost.compute_cycles + self.cost.cycles("collective")) / self.target.tpu.clock_hz


def estimate(
    lowered: jax.stages.Lowered, target: Slice, images: int, inputs: Memory, options: Any = None
) -> Estimate:
    """`inputs` is what the step's arguments take, which the compiler gives only as a sum.

    `options` are those that the step was jitted with. Its text does not show them, and the cache must.
    """
    result = slices.remember_compiled(
        (target.name, _canonical(lowered), repr(options)), lambda: _compile(lowered)
    )
    if "refusal" in result:
        return Estimate(target, images, memory.needed(result["refusal"], inputs), None)
    # Whatever the compiler counts beyond the inputs' own size is their padding, or else temporary.
    used = dataclasses.replace(
        inputs, activations=max(0, result["data"] - inputs.total), program=result["program"]
    )
    fits = used.total <= target.tpu.hbm_bytes
    return Estimate(target, images, used, cost.count(result["text"], target) if fits else None)


def _canonical(lowered: jax.stages.Lowered) -> str:
    body = re.compile(r"\\22body\\22: ?\\22([A-Za-z0-9+/=]+)")
    return body.sub(lambda match: kernel_schedules.mosaic_text(match[1]), lowered.as_text())


def _compile(lowered: jax.stages.Lowered) -> dict[str, Any]:
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if not memory.is_out_of_memory(error):
            raise
        return {"refusal": str(error)}
    sizes: Any = compiled.memory_analysis()
    data, program = bytes_of(sizes), sizes.generated_code_size_in_bytes
    return {"text": compiled.as_text(), "data": data, "program": program}


# Searches for settings that fit. The compiler refuses in seconds but succeeds in minutes, so these start
# from the side that does not fit, and use the refusals' figures to skip ahead.


# From here on, accumulating over more microbatches costs less than any recomputation would.
_AMPLE_MICROBATCH = 32
_SMALL_SHARE_OF_MEMORY = 0.1
_USABLE_SHARE_OF_MEMORY = 0.97  # The runtime keeps some back.
_BATCH_TOLERANCE = 0.05
_BATCH_MULTIPLE = 8


@dataclasses.dataclass(frozen=True)
class Layout:
    """The settings that trade memory for time, and leave what is learned the same."""

    fsdp: int
    tensor: int
    remat: str
    microbatch_size: int

    def overrides(self) -> dict[str, int | str]:
        return {
            "mesh.fsdp": self.fsdp,
            "mesh.tensor": self.tensor,
            "execution.remat": self.remat,
            "microbatch_size": self.microbatch_size,
        }


Trial = Callable[[Layout], Estimate | None]  # None if the recipe forbids that layout.


def cheapest_layout(start: Layout, refused: Estimate, trial: Trial) -> tuple[Layout, Estimate] | None:
    """The quickest that fits, among each sharding and remat policy at its largest microbatch."""
    devices = refused.target.num_devices
    trial_once = lambda layout: refused if layout == start else trial(layout)  # noqa: E731
    found = [
        fit
        for fsdp in _fsdp_choices(start, refused)
        for fit in _fits(dataclasses.replace(start, fsdp=fsdp), devices, refused.images, trial_once)
    ]
    # Splitting layers is the last resort, as it communicates in every block.
    tensor = 2 * start.tensor
    while not found and devices % tensor == 0 and tensor <= 8:
        layout = Layout(devices // tensor, tensor, "full", start.microbatch_size)
        found, tensor = list(_fits(layout, devices, refused.images, trial)), 2 * tensor
    return min(found, key=lambda fit: fit[1].step_seconds, default=None)


def _fsdp_choices(start: Layout, refused: Estimate) -> list[int]:
    """The given sharding, and the least that makes weights and gradients a small share of memory."""
    room, capacity = refused.target.num_devices // start.tensor, refused.target.tpu.hbm_bytes
    unsharded = (refused.memory.state + refused.memory.parameters) * start.fsdp
    enough = (
        n
        for n in range(start.fsdp, room)
        if room % n == 0 and unsharded / n <= _SMALL_SHARE_OF_MEMORY * capacity
    )
    return sorted({start.fsdp, next(enough, room)})


def _fits(start: Layout, devices: int, batch_size: int, trial: Trial) -> Iterator[tuple[Layout, Estimate]]:
    shards, policies = devices // start.tensor, list(REMAT_POLICIES)
    sizes = [n for n in range(start.microbatch_size // shards * shards, 0, -shards) if batch_size % n == 0]
    for remat in policies[policies.index(start.remat) :]:
        if fit := _largest_microbatch(dataclasses.replace(start, remat=remat), sizes, trial):
            yield fit
            if fit[0].microbatch_size >= _AMPLE_MICROBATCH * shards:
                return
            # Recomputing more can pay only by allowing a larger microbatch.
            sizes = [n for n in sizes if n > fit[0].microbatch_size]


def _largest_microbatch(start: Layout, sizes: list[int], trial: Trial) -> tuple[Layout, Estimate] | None:
    while sizes:
        layout = dataclasses.replace(start, microbatch_size=sizes[0])
        if (result := trial(layout)) is None:
            return None
        if result.fits:
            return layout, result
        # A refusal's figure is rough, so keep sizes that are near it.
        limit = 1.25 * sizes[0] * _headroom(result.memory, result.target.tpu.hbm_bytes)
        sizes = [n for n in sizes[1:] if n <= limit]
    return None


def _headroom(memory: Memory, capacity: int) -> float:
    """The factor by which what grows with the batch could grow."""
    return (capacity - memory.state - memory.program) / max(memory.activations + memory.batch, 1)


def largest_batch(first: Estimate, trial: Callable[[int], Estimate]) -> Estimate | None:
    """The fitting estimate for the most images a device, to within 5%. `trial` takes that number."""
    capacity = round(_USABLE_SHARE_OF_MEMORY * first.target.tpu.hbm_bytes)
    best, result, fitting, refused = None, first, 0, float("inf")
    while True:
        images = result.images // result.target.num_devices
        if result.fits:
            best, fitting = result, images
        else:
            refused = images
        guess = images * _headroom(result.memory, capacity)
        if result.fits and guess <= fitting * (1 + _BATCH_TOLERANCE):
            return best
        if not fitting < guess < refused * (1 - _BATCH_TOLERANCE / 2):
            guess = (fitting + refused) / 2
        multiple = _BATCH_MULTIPLE if guess >= 20 * _BATCH_MULTIPLE else 1
        next_images = int(guess) // multiple * multiple
        if next_images <= fitting or refused <= fitting * (1 + _BATCH_TOLERANCE):
            return best
        result = trial(next_images)
