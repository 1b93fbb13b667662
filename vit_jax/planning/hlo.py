"""Reads the text of a compiled module: the only place where the compiler gives its cycle estimates."""

import dataclasses
import functools
import math
import re

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*)$")
_ARRAY = re.compile(r"([a-z]\w*)\[([\d,]*)\](?:\{([\d,]*)(?::T\(([\d,]+)\))?)?")
_CALLEE = re.compile(r"\b(calls|to_apply|body|condition|\w+_computations?)=(%[^\s,]+|\{[^}]*\})")


@dataclasses.dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]
    minor_to_major: tuple[int, ...] = ()
    tile: tuple[int, ...] = ()

    @property
    def itemsize(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return int(bits[0]) / 8 if bits else 1

    @property
    def bytes(self) -> int:
        return math.ceil(math.prod(self.shape) * self.itemsize)

    @property
    def padded_bytes(self) -> int:
        """As stored: the minor axes are rounded up to whole tiles."""
        sides = list(self.shape)
        for axis, multiple in zip(self.minor_to_major, reversed(self.tile), strict=False):
            sides[axis] = -(-sides[axis] // multiple) * multiple
        return math.ceil(math.prod(sides) * self.itemsize)


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    result_text: str
    operand_text: str
    attributes: str
    is_root: bool

    @property
    def results(self) -> list[Array]:
        return [Array(dtype, *map(_integers, rest)) for dtype, *rest in _ARRAY.findall(self.result_text)]

    @property
    def operands(self) -> list[str]:
        return _names(self.operand_text)

    @functools.cached_property
    def callees(self) -> dict[str, list[str]]:
        """Computations' names, by the attribute that gives them."""
        return {role: _names(names) for role, names in _CALLEE.findall(self.attributes)}

    def find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.attributes)
        return match[1] if match else None


Computation = dict[str, Instruction]


@dataclasses.dataclass(frozen=True)
class Module:
    computations: dict[str, Computation]
    entry: str


def parse(text: str) -> Module:
    computations: dict[str, Computation] = {}
    entry, current = "", {}
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif match := _INSTRUCTION.match(line):
            root, name, results, opcode, rest = match.groups()
            operands, _, attributes = rest.partition(")")
            current[name] = Instruction(name, opcode, results, operands, attributes, bool(root))
    if not entry:
        raise ValueError("This is not the text of a compiled module: it has no ENTRY.")
    return Module(computations, entry)


def trip_count(module: Module, caller: Computation, loop: Instruction) -> int | None:
    """How often a `while` runs, if it counts by constants as `scan` and `fori_loop` do."""
    if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
        return int(known)
    condition, body = (module.computations[loop.callees[role][0]] for role in ("condition", "body"))
    test = _root(condition)
    if test.opcode != "compare" or test.find(r"direction=(\w+)") != "LT":
        return None
    counter, limit = (_origin(condition, name) for name in test.operands)
    initial = caller[loop.operands[0]]
    if counter.opcode != "get-tuple-element" or initial.opcode != "tuple":
        return None
    index = int(counter.find(r"index=(\d+)") or 0)
    advance = _origin(body, _root(body).operands[index])
    strides = [n for name in advance.operands if (n := _constant(_origin(body, name)))]
    start, stop = _constant(_origin(caller, initial.operands[index])), _constant(limit)
    if start is None or stop is None or advance.opcode != "add" or len(strides) != 1:
        return None
    return len(range(start, stop, strides[0]))


def _root(computation: Computation) -> Instruction:
    return next(instruction for instruction in computation.values() if instruction.is_root)


def _origin(computation: Computation, name: str) -> Instruction:
    instruction = computation[name]
    is_copy = instruction.opcode in ("copy", "copy-start", "copy-done", "bitcast")
    return _origin(computation, instruction.operands[0]) if is_copy else instruction


def _constant(instruction: Instruction) -> int | None:
    is_integer = instruction.opcode == "constant" and re.fullmatch(r"-?\d+", instruction.operand_text)
    return int(instruction.operand_text) if is_integer else None


def _names(text: str) -> list[str]:
    return re.findall(r"%([^\s,}]+)", text)


def _integers(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in text.split(",") if number)
