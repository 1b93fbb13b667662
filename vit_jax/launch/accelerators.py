"""What a name such as v5e-16 means to each control plane."""

import dataclasses
import itertools
import math
import re

from vit_jax.errors import UserError, unknown


@dataclasses.dataclass(frozen=True)
class Generation:
    api_name: str
    counted_per_chip: int  # The number in a slice's name counts cores for some generations.
    devices_per_chip: int
    dimensions: int
    most_chips: int
    gke_label: str
    runtime_version: str | None  # None: not on the Cloud TPU API.
    machine_prefix: str | None = None  # None: not on Compute Engine.
    image_family: str = "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"


GENERATIONS = {
    "v4": Generation("v4", 2, 1, 3, 4096, "tpu-v4-podslice", "tpu-ubuntu2204-base"),
    "v5e": Generation("v5litepod", 1, 1, 2, 256, "tpu-v5-lite-podslice", "v2-alpha-tpuv5-lite"),
    "v5p": Generation("v5p", 2, 1, 3, 6144, "tpu-v5p-slice", "v2-alpha-tpuv5", "ct5p-hightpu"),
    "v6e": Generation("v6e", 1, 1, 2, 256, "tpu-v6e-slice", "v2-alpha-tpuv6e", "ct6e-standard"),
    "tpu7x": Generation(
        "tpu7x", 2, 2, 3, 9216, "tpu7x", None, "tpu7x-standard", "ubuntu-accel-2404-amd64-tpu-tpu7x"
    ),
}
_ALIASES = {"v5litepod": "v5e", "v7": "tpu7x", "v7x": "tpu7x"}
_SHEETS = [(1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]
_PARTS_OF_A_CUBE = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)]


@dataclasses.dataclass(frozen=True)
class Accelerator:
    """One slice."""

    generation: Generation
    shape: tuple[int, ...]

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    @property
    def devices(self) -> int:
        return self.chips * self.generation.devices_per_chip

    @property
    def api_name(self) -> str:
        return f"{self.generation.api_name}-{self.chips * self.generation.counted_per_chip}"

    @property
    def topology(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def chips_per_host(self) -> int:
        """Where we choose the machine type. The Cloud TPU API chooses for itself, and is asked."""
        return self.chips if self.generation.dimensions == 2 and self.chips <= 8 else 4

    @property
    def hosts(self) -> int:
        return self.chips // self.chips_per_host

    @property
    def machine_type(self) -> str:
        return f"{self.generation.machine_prefix}-{self.chips_per_host}t"


def parse(name: str) -> Accelerator:
    match = re.fullmatch(r"(?:tpu-)?(\w+)-(\d+)", name.lower())
    if not match:
        raise UserError(f"--tpu={name} is not a generation and a size, such as v5e-16 or v5p-128.")
    family = _ALIASES.get(match[1], match[1])
    if family not in GENERATIONS:
        raise unknown("TPU generation", match[1], GENERATIONS)
    generation, size = GENERATIONS[family], int(match[2])
    shapes = {math.prod(shape) * generation.counted_per_chip: shape for shape in _shapes(generation)}
    if size not in shapes:
        nearest = sorted(sorted(shapes, key=lambda valid: abs(valid - size))[:2])
        raise UserError(
            f"There is no {name}. The nearest are {family}-{nearest[0]} and {family}-{nearest[1]}."
        )
    return Accelerator(generation, shapes[size])


def _shapes(generation: Generation) -> list[tuple[int, ...]]:
    """Every valid shape. Of those with equally many chips, the most compact comes last."""
    if generation.dimensions == 2:
        return list(_SHEETS)
    sides = range(4, generation.most_chips // 16 + 1, 4)
    whole_cubes = [
        (x, y, z)
        for x, y in itertools.combinations_with_replacement(sides[:12], 2)
        for z in sides
        if z >= y and x * y * z <= generation.most_chips
    ]
    return [*_PARTS_OF_A_CUBE, *sorted(whole_cubes, key=sum, reverse=True)]
