"""What a name such as v5e-16 means to each control plane."""

import dataclasses

from vit_jax.errors import UserError
from vit_jax.planning.slices import Slice, find_slice


@dataclasses.dataclass(frozen=True)
class Generation:
    api_name: str
    gke_label: str
    runtime_version: str | None  # None: not on the Cloud TPU API.
    machine_prefix: str | None = None  # None: not on Compute Engine.
    image_family: str = "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"


GENERATIONS = {
    "v4": Generation("v4", "tpu-v4-podslice", "tpu-ubuntu2204-base"),
    "v5e": Generation("v5litepod", "tpu-v5-lite-podslice", "v2-alpha-tpuv5-lite"),
    "v5p": Generation("v5p", "tpu-v5p-slice", "v2-alpha-tpuv5", "ct5p-hightpu"),
    "v6e": Generation("v6e", "tpu-v6e-slice", "v2-alpha-tpuv6e", "ct6e-standard"),
    "v7": Generation("tpu7x", "tpu7x", None, "tpu7x-standard", "ubuntu-accel-2404-amd64-tpu-tpu7x"),
}


class Accelerator(Slice):
    """A slice, with Google Cloud's names. The Cloud TPU API chooses its hosts for itself, and is asked."""

    @property
    def generation(self) -> Generation:
        return GENERATIONS[self.tpu.name]

    @property
    def api_name(self) -> str:
        return self.name.replace(self.tpu.name, self.generation.api_name)

    @property
    def machine_type(self) -> str:
        return f"{self.generation.machine_prefix}-{self.chips_per_host}t"


def parse(name: str) -> Accelerator:
    found = find_slice(name)
    if found.tpu.name not in GENERATIONS:
        raise UserError(f"`launch` cannot create a {name}. It knows {', '.join(GENERATIONS)}.")
    return Accelerator(found.name, found.tpu, found.shape)
