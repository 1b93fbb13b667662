"""Adds up a compiled step's cycles on one device.

Most operations carry XLA's own estimate. Three kinds carry none, and none of them is free:
- a Pallas kernel is charged the larger of its compiled schedule and its memory traffic;
- a copy, reshape or other data movement is charged its memory traffic;
- a collective is charged its bytes over the slice's links, on a line of its own.
Asynchronous prefetches from HBM are left out, as they run beside other work.
"""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator

from vit_jax.planning import hlo, kernel_schedules
from vit_jax.planning.slices import Slice

_KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_SECONDS_PER_HOP = 1e-6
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
    bytes_sent: float = 0.0  # By each device.

    def times(self, trips: int) -> "Charge":
        return Charge(self.kind, self.label, trips * self.cycles, trips * self.bytes_sent)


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
        return _totals((x.label, x.bytes_sent) for x in self.charges if x.kind == "collective")

    def costliest(self, count: int) -> list[tuple[str, float]]:
        totals = _totals((x.label, x.cycles) for x in self.charges if x.kind != "collective")
        return sorted(totals.items(), key=lambda item: -item[1])[:count]


def _totals(amounts: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for label, amount in amounts:
        totals[label] = totals.get(label, 0.0) + amount
    return totals


def collective(kind: str, held: float, group: int, target: Slice) -> Charge:
    """Among `group` devices that each start with `held` bytes. All but a permutation go round a ring."""
    if kind == "collective-permute":
        sent, links, hops = held, 1.0, 1
    else:
        passes = {"all-reduce": 2, "all-gather": group}.get(kind, 1)
        sent, (links, hops) = passes * held * (group - 1) / group, _reach(target, group)
    seconds = sent / (links * target.tpu.link_bytes_per_second) + hops * _SECONDS_PER_HOP
    return Charge("collective", kind, seconds * target.tpu.clock_hz, sent)


def _group_size(instruction: hlo.Instruction) -> int:
    """From any of the three ways of writing `replica_groups`; 0 means every device."""
    if axes := instruction.find(r"replica_groups=mesh\[([^\]]*)\]"):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", axes))
        used = instruction.find(r"replica_groups=mesh\[[^{]*\{([^}]*)\}") or ""
        # An entry is a whole axis, 'name', or a part of one, 'name':(stride)size.
        return math.prod(
            int(part or sizes[name]) for name, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", used)
        )
    if size := instruction.find(r"replica_groups=\[\d+,(\d+)\]"):
        return int(size)
    listed = instruction.find(r"replica_groups=\{\{([\d,]+)\}")
    return len(listed.split(",")) if listed else 0


def _reach(target: Slice, group: int) -> tuple[float, int]:
    """The links that a device can send on at once, and the hops across a compactly placed group."""
    links, hops, chips_left = 0, 0, math.ceil(group / target.tpu.devices_per_chip)
    for side, wraps in zip(target.shape, target.wraps, strict=True):
        if (spanned := min(side, chips_left)) > 1:
            is_ring = wraps and spanned == side
            links += 2 if is_ring else 1
            hops += spanned // 2 if is_ring else spanned - 1
            chips_left = math.ceil(chips_left / side)
    return max(links, 1) / target.tpu.devices_per_chip, hops


def count(text: str, target: Slice) -> Cost:
    counter = _Counter(hlo.parse(text), target)
    return Cost(list(counter.walk(counter.module.entry)), sorted(counter.caveats))


@dataclasses.dataclass
class _Counter:
    module: hlo.Module
    target: Slice
    caveats: set[str] = dataclasses.field(default_factory=set)

    def walk(self, name: str) -> Iterator[Charge]:
        computation = self.module.computations[name]
        yield from self._transfers(name)
        for instruction in computation.values():
            if instruction.opcode == "while":
                if (trips := hlo.trip_count(self.module, computation, instruction)) is None:
                    trips, loop = 1, _label(instruction)
                    self.caveats.add(f"The loop {loop} has no fixed length and is counted once.")
                yield from (charge.times(trips) for charge in self.walk(instruction.callees["body"][0]))
            elif instruction.opcode in ("conditional", "call"):
                branches = [list(self.walk(n)) for names in instruction.callees.values() for n in names]
                yield from max(branches, key=lambda charges: sum(charge.cycles for charge in charges))
            elif (called := instruction.find(r'custom_call_target="(\w+)"')) == "tpu_custom_call":
                yield self._kernel(instruction, _operands(instruction, computation))
            elif (cycles := instruction.find(r'"estimated_cycles":"(\d+)"')) is not None:
                yield Charge("xla", _label(instruction), int(cycles))
            elif not (
                instruction.opcode in _BOOKKEEPING
                or called in _FREE_CUSTOM_CALLS
                or instruction.opcode.endswith(("-start", "-done"))
                or any(self._collectives(name, [instruction]))
            ):
                yield Charge(
                    "copy", _label(instruction), self._memory_cycles(_touched(instruction, computation))
                )

    def _transfers(self, name: str) -> Iterator[Charge]:
        """One for each collective in a computation. Its loops are not entered."""
        seen = set()
        for owner, kind, instruction in self._collectives(name, self.module.computations[name].values()):
            # A collective that overlaps compute is repeated in each of the fusions that carry it along.
            if (chain := instruction.find(r'chain_id="(\d+)"')) and chain in seen:
                continue
            seen.add(chain)
            kind = "reduce-scatter" if owner != name and "all-reduce-scatter" in owner else kind
            held = sum(array.bytes for array in _operands(instruction, self.module.computations[owner]))
            yield collective(kind, held, _group_size(instruction) or self.target.num_devices, self.target)

    def _collectives(
        self, owner: str, instructions: Iterable[hlo.Instruction]
    ) -> Iterator[tuple[str, str, hlo.Instruction]]:
        """Bare or fused, each after the name of the computation that holds it, and its kind."""
        for instruction in instructions:
            if (kind := instruction.opcode.removesuffix("-start")) in _KINDS:
                yield owner, kind, instruction
            for name in instruction.callees.get("calls", []):
                yield from self._collectives(name, self.module.computations[name].values())

    def _kernel(self, call: hlo.Instruction, operands: list[hlo.Array]) -> Charge:
        schedule, name = kernel_schedules.schedule(call, operands, self.target), call.name.partition(".")[0]
        if schedule.has_uncounted_loop:
            self.caveats.add(f"The kernel {name} has an inner loop, which is counted once.")
        scheduled = schedule.bundles * math.ceil(schedule.grid_steps / self.target.tpu.cores)
        traffic = self._memory_cycles(operands + call.results)
        return Charge("kernel", f"{name} (Pallas)", max(scheduled, traffic))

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
    source = instruction.find(r'op_name="([^"; ]*)') or ""  # Its path of modules, and its JAX operation.
    noise = (
        r".*[().\[].*|while|body|cond|closed_call|checkpoint|rematted_computation|shard_map|(block|unit)_\d+"
    )
    parts = [part for part in source.split("/") if part and not re.fullmatch(noise, part)]
    parts = [part for part in parts if part != "backbone" and not part[0].isupper()]
    name = "/".join(parts[-3:]) or re.sub(r"[.\d]+$", "", instruction.name)
    if "rematted_computation" in source or ".remat" in instruction.name:
        return f"{name}, recomputed"
    return f"{name}, backward" if "transpose(" in source else name
