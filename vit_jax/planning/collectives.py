"""The traffic between chips in a compiled step, and its time by the usual ring model."""

import dataclasses
import math
import re
from collections.abc import Iterator

from vit_jax.planning import hlo
from vit_jax.planning.slices import Slice

_KINDS = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
_SECONDS_PER_HOP = 1e-6


@dataclasses.dataclass(frozen=True)
class Transfer:
    kind: str
    bytes_sent: float  # By each device.
    seconds: float


def transfers(module: hlo.Module, computation: hlo.Computation, target: Slice) -> Iterator[Transfer]:
    """One for each collective, bare or fused, in a computation. Its loops are not entered."""
    seen = set()
    for outer in computation.values():
        for name, instruction in _collectives(module, outer):
            # A collective that overlaps compute is repeated in each of the fusions that carry it along.
            if chain := instruction.find(r'chain_id="(\d+)"'):
                if chain in seen:
                    continue
                seen.add(chain)
            is_scattered = "all-reduce-scatter" in name
            owner = module.computations[name] if name else computation
            yield _transfer(
                "reduce-scatter" if is_scattered else _kind(instruction), instruction, owner, target
            )


def only_communicates(module: hlo.Module, instruction: hlo.Instruction) -> bool:
    """For an instruction with no estimate: whether its cost is a transfer's."""
    return any(_collectives(module, instruction))


def _kind(instruction: hlo.Instruction) -> str:
    return instruction.opcode.removesuffix("-start")


def _collectives(
    module: hlo.Module, instruction: hlo.Instruction, owner: str = ""
) -> Iterator[tuple[str, hlo.Instruction]]:
    if _kind(instruction) in _KINDS:
        yield owner, instruction
    for name in instruction.callees.get("calls", []):
        for inner in module.computations[name].values():
            yield from _collectives(module, inner, name)


def _transfer(kind: str, instruction: hlo.Instruction, owner: hlo.Computation, target: Slice) -> Transfer:
    held = sum(array.bytes for name in instruction.operands for array in owner[name].results)
    if kind == "collective-permute":
        return Transfer(kind, held, held / target.tpu.link_bytes_per_second + _SECONDS_PER_HOP)
    return ring(kind, held, _group_size(instruction) or target.num_devices, target)


def ring(kind: str, held: float, group: int, target: Slice) -> Transfer:
    """A collective among `group` devices, each of which starts with `held` bytes."""
    passes = {"all-reduce": 2, "all-gather": group}.get(kind, 1)
    sent = passes * held * (group - 1) / group
    links, hops = _reach(target, group)
    return Transfer(kind, sent, sent / (links * target.tpu.link_bytes_per_second) + hops * _SECONDS_PER_HOP)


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
