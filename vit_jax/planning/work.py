"""Counts a traced function's matmuls, other arithmetic and memory traffic, and the memory that it holds.

A compiler does not store every value. Here the result of a matmul, convolution or kernel is stored, and so
is any value that is smaller than the stored arrays that it is computed from. The rest is computed again
wherever it is used.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from vit_jax.models.counting import macs_of

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2", "shard_map")
_READS_A_PART = ("slice", "dynamic_slice", "gather")
_NO_ARITHMETIC = ("broadcast_in_dim", "reshape", "squeeze", "layout_constraint", "stop_gradient", "iota")
# About how many simple operations the compiler makes of each: polynomials, and the rounds of a cipher.
_OPERATIONS = {"erf": 25, "erfc": 60, "erf_inv": 40, "random_bits": 55, "threefry2x32": 110}
_SUBLANES = 8


@dataclasses.dataclass
class Work:
    matmul_flops: float = 0.0  # With each side rounded up to whole matrix units.
    convolution_flops: float = 0.0  # Likewise.
    vector_operations: float = 0.0
    bytes_moved: float = 0.0
    bytes_rearranged: float = 0.0


@dataclasses.dataclass(eq=False)
class _Stored:
    size: float
    born: int
    last_used: int


_Sources = frozenset[_Stored]


@dataclasses.dataclass(frozen=True)
class Count:
    work: dict[str, Work]  # Under "kernel" for Pallas, and "xla" for the rest.
    peak_bytes: float  # Beyond the function's arguments.


def count(jaxpr: Any, unit: int, size_of: Callable[[Any], float] | None = None) -> Count:
    """`unit` is the side of the chip's matrix unit. `size_of` gives the bytes that an array takes."""
    counter = _Counter(unit, size_of or array_bytes)
    arguments = [frozenset([_Stored(counter.size_of(v.aval), 0, 0)]) for v in jaxpr.invars]
    for sources in counter.walk(jaxpr, arguments, 1):
        counter.use(sources)
    changes = np.zeros(counter.clock + 2)
    for array in counter.stored:
        changes[array.born] += array.size
        changes[array.last_used + 1] -= array.size
    return Count(dict(counter.work), float(changes.cumsum().max()))


def array_bytes(aval: Any) -> float:
    return math.prod(aval.shape) * aval.dtype.itemsize


def _changes_layout(equation: Any) -> bool:
    """Memory holds an array's last two axes in tiles, so regrouping those axes means a copy."""
    if equation.primitive.name not in ("transpose", "reshape"):
        return False
    before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    if equation.primitive.name == "transpose":
        return len(after) > 2  # A matmul takes a matrix either way round.
    if before[-2:] == after[-2:] or min(len(before), len(after)) < 2:
        return False
    return bool(before[-1] != after[-1] or before[-2] % _SUBLANES or after[-2] % _SUBLANES)


class _Counter:
    def __init__(self, unit: int, size_of: Callable[[Any], float]) -> None:
        self.unit, self.size_of, self.clock = unit, size_of, 0
        self.work: dict[str, Work] = collections.defaultdict(Work)
        self.stored: list[_Stored] = []

    def walk(self, jaxpr: Any, arguments: Sequence[_Sources], trips: int) -> list[_Sources]:
        known = dict(zip(jaxpr.invars, arguments, strict=True))

        def look_up(variables: Iterable[Any]) -> list[_Sources]:
            return [
                frozenset() if isinstance(v, core.Literal) else known.get(v, frozenset()) for v in variables
            ]

        for equation in jaxpr.eqns:
            self.clock += 1
            results = self._apply(equation, look_up(equation.invars), trips)
            known.update(zip(equation.outvars, results, strict=True))
        return look_up(jaxpr.outvars)

    def use(self, sources: Iterable[_Stored]) -> float:
        for array in sources:
            array.last_used = self.clock
        return sum(array.size for array in sources)

    def _store(self, variables: Iterable[Any]) -> list[_Sources]:
        arrays = [_Stored(self.size_of(v.aval), self.clock, self.clock) for v in variables]
        self.stored += arrays
        return [frozenset([array]) for array in arrays]

    def _apply(self, equation: Any, inputs: list[_Sources], trips: int) -> list[_Sources]:
        name, inner = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        if name in _CALLS:
            return self.walk(inner[0], inputs, trips)
        sources = frozenset().union(*inputs)
        if name in ("scan", "while", "cond"):
            results = self._store(equation.outvars)
            body = max(inner, key=lambda branch: len(branch.eqns))
            slices = [frozenset([_Stored(self.size_of(v.aval), 0, 0)]) for v in body.invars]
            outputs = self.walk(body, slices, trips * equation.params.get("length", 1))
            self.use(sources.union(*results, *outputs))
            return results
        work = self.work["kernel" if name == "pallas_call" else "xla"]
        repeats = trips * (math.prod(equation.params["grid_mapping"].grid) if name == "pallas_call" else 1)
        self._add_arithmetic(equation, work, repeats)
        written = sum(self.size_of(v.aval) for v in equation.outvars)
        if _changes_layout(equation):
            work.bytes_rearranged += trips * 2 * written
        is_heavy = name in ("dot_general", "conv_general_dilated", "pallas_call")
        if not is_heavy and written >= sum(array.size for array in sources):
            return [sources] * len(equation.outvars)
        read = self.use(sources)
        work.bytes_moved += trips * (written + (written if name in _READS_A_PART else read))
        return self._store(equation.outvars)

    def _add_arithmetic(self, equation: Any, work: Work, repeats: int) -> None:
        name = equation.primitive.name
        if name == "dot_general":
            work.matmul_flops += repeats * self._padded_flops(equation)
        elif name == "conv_general_dilated":
            work.convolution_flops += repeats * self._padded_flops(equation)
        elif inner := list(core.jaxprs_in_params(equation.params)):
            for child in inner[0].eqns:
                self._add_arithmetic(child, work, repeats * equation.params.get("length", 1))
        elif name not in _NO_ARITHMETIC:
            operands = equation.invars if name.startswith("reduce") else equation.outvars
            elements = max((math.prod(v.aval.shape) for v in operands), default=0)
            work.vector_operations += repeats * elements * _OPERATIONS.get(name, 1)

    def _padded_flops(self, equation: Any) -> float:
        """The longest of the three sides streams through the unit. The other two fill it."""
        left, right = (v.aval.shape for v in equation.invars)
        macs, numbers = macs_of(equation), equation.params["dimension_numbers"]
        if not macs:
            return 0.0
        inner = macs // equation.outvars[0].aval.size
        if equation.primitive.name == "dot_general":
            batch = math.prod(left[axis] for axis in numbers[1][0])
            columns = math.prod(right) // (batch * inner)
        else:
            batch, columns = 1, right[numbers.rhs_spec[0]]
        *held, streamed = sorted((macs // (batch * inner * columns), inner, columns))
        return 2.0 * batch * streamed * math.prod(-(-side // self.unit) * self.unit for side in held)
