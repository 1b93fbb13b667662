"""Adds up a compiled step's cycles on one device.

Most operations carry XLA's own estimate. Three kinds carry none, and none of them is free:
- a Pallas kernel is charged the larger of its compiled schedule and its memory traffic;
- a copy, reshape or other data movement is charged its memory traffic;
- a collective is charged its bytes over the slice's links, on a line of its own.
Asynchronous prefetches from HBM are left out, as they run beside other work.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Iterator

from vit_jax.planning import collectives, hlo, kernel_schedules
from vit_jax.planning.kernel_schedules import Kernel, Schedule
from vit_jax.planning.slices import Slice

_BOOKKEEPING = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"),
    *("partition-id", "replica-id", "add-dependency"),
}
_FREE_CUSTOM_CALLS = {"ConcatBitcast", "AllocateBuffer", "AssumeGatherIndicesInBound"}
_READS_ONLY_ITS_RESULT = {"slice", "dynamic-slice", "gather"}


@dataclasses.dataclass(frozen=True)
class Charge:
    kind: str  # "xla", "kernel", "copy" or "collective"
    label: str
    cycles: float
    bytes_sent: float = 0.0


@dataclasses.dataclass(frozen=True)
class Cost:
    charges: list[Charge]  # Loops' trips are multiplied in.
    caveats: list[str]  # Where the count is known to be too low.

    def cycles(self, *kinds: str) -> float:
        return sum(charge.cycles for charge in self.charges if charge.kind in kinds)

    @property
    def compute_cycles(self) -> float:
        return self.cycles("xla", "kernel", "copy")

    def traffic(self) -> dict[str, float]:
        """The bytes that a device sends, by collective."""
        sent: dict[str, float] = collections.defaultdict(float)
        for charge in self.charges:
            if charge.kind == "collective":
                sent[charge.label] += charge.bytes_sent
        return dict(sent)

    def costliest(self, count: int) -> list[tuple[str, float]]:
        totals: dict[str, float] = collections.defaultdict(float)
        for charge in self.charges:
            if charge.kind != "collective":
                totals[charge.label] += charge.cycles
        return sorted(totals.items(), key=lambda item: -item[1])[:count]


def count(
    text: str, target: Slice, schedule: Callable[[Kernel, Slice], Schedule] = kernel_schedules.schedule
) -> Cost:
    counter = _Counter(hlo.parse(text), target, schedule)
    charges = list(counter.walk(counter.module.entry, 1))
    return Cost(charges, sorted(counter.caveats))


@dataclasses.dataclass
class _Counter:
    module: hlo.Module
    target: Slice
    schedule: Callable[[Kernel, Slice], Schedule]
    caveats: set[str] = dataclasses.field(default_factory=set)

    def walk(self, name: str, trips: int) -> Iterator[Charge]:
        computation = self.module.computations[name]
        for transfer in collectives.transfers(self.module, computation, self.target):
            cycles = transfer.seconds * self.target.tpu.clock_hz
            yield Charge("collective", transfer.kind, trips * cycles, trips * transfer.bytes_sent)
        for instruction in computation.values():
            if instruction.opcode == "while":
                if (count := hlo.trip_count(self.module, computation, instruction)) is None:
                    self.caveats.add(
                        f"The loop {_label(instruction)} has no fixed length and is counted once."
                    )
                yield from self.walk(instruction.callees["body"][0], trips * (1 if count is None else count))
            elif instruction.opcode in ("conditional", "call"):
                branches = [
                    list(self.walk(n, trips)) for names in instruction.callees.values() for n in names
                ]
                yield from max(branches, key=lambda charges: sum(charge.cycles for charge in charges))
            elif charge := self._charge(instruction, computation):
                yield dataclasses.replace(charge, cycles=trips * charge.cycles)

    def _charge(self, instruction: hlo.Instruction, computation: hlo.Computation) -> Charge | None:
        called = instruction.find(r'custom_call_target="(\w+)"')
        if called == "tpu_custom_call":
            return self._kernel(instruction, computation)
        if (cycles := instruction.estimated_cycles) is not None:
            return Charge("xla", _label(instruction), cycles)
        if (
            instruction.opcode in _BOOKKEEPING
            or called in _FREE_CUSTOM_CALLS
            or instruction.opcode.endswith(("-start", "-done"))
            or collectives.only_communicates(self.module, instruction)
        ):
            return None
        return Charge("copy", _label(instruction), self._memory_cycles(_touched(instruction, computation)))

    def _kernel(self, call: hlo.Instruction, computation: hlo.Computation) -> Charge:
        operands = _operands(call, computation)
        schedule, name = self.schedule(Kernel.of(call, operands), self.target), call.name.partition(".")[0]
        if schedule.has_uncounted_loop:
            self.caveats.add(f"The kernel {name} has an inner loop, which is counted once.")
        scheduled = schedule.bundles * math.ceil(schedule.grid_steps / self.target.tpu.cores)
        return Charge(
            "kernel", f"{name} (Pallas)", max(scheduled, self._memory_cycles(operands + call.results))
        )

    def _memory_cycles(self, arrays: list[hlo.Array]) -> float:
        tpu = self.target.tpu
        return sum(array.padded_bytes for array in arrays) / tpu.hbm_bytes_per_second * tpu.clock_hz


def _operands(instruction: hlo.Instruction, computation: hlo.Computation) -> list[hlo.Array]:
    return [array for name in instruction.operands for array in computation[name].results]


def _touched(instruction: hlo.Instruction, computation: hlo.Computation) -> list[hlo.Array]:
    if instruction.opcode in _READS_ONLY_ITS_RESULT:
        return 2 * instruction.results
    if instruction.opcode == "dynamic-update-slice":  # In place.
        return 2 * computation[instruction.operands[1]].results
    return _operands(instruction, computation) + instruction.results


def _label(instruction: hlo.Instruction) -> str:
    """Such as "mlp/hidden/dot_general, backward": the same for every block, so that they add up."""
    source = re.split("[; ]", instruction.source)[0]
    noise = (
        r".*[().\[].*|while|body|cond|closed_call|checkpoint|rematted_computation|shard_map|(block|unit)_\d+"
    )
    parts = [part for part in source.split("/") if part and not re.fullmatch(noise, part)]
    parts = [part for part in parts if part != "backbone" and not part[0].isupper()]
    name = "/".join(parts[-3:]) or re.sub(r"[.\d]+$", "", instruction.name)
    if "rematted_computation" in source or ".remat" in instruction.name:
        return f"{name}, recomputed"
    return f"{name}, backward" if "transpose(" in source else name
