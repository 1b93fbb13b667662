"""Vendors' published figures for accelerators."""

import dataclasses
from typing import Any

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Tpu:
    """One generation. Figures are for one JAX device: a chip, or on v3 and v7 half of one."""

    name: str
    device_kinds: tuple[str, ...]
    devices_per_chip: int
    clock_hz: float
    flops_per_cycle: int  # bfloat16
    hbm_bytes: int
    hbm_bytes_per_second: float
    link_bytes_per_second: float  # One direction of one link between chips.
    torus_axes: int
    cores: int = 1  # They share out a kernel's grid.
    matrix_unit: int = 128  # The side of its square.

    @property
    def peak_flops(self) -> float:
        return self.clock_hz * self.flops_per_cycle


TPUS = {
    tpu.name: tpu
    for tpu in (
        Tpu("v3", ("TPU v3",), 2, 0.94e9, 2**16, 16 * GIB, 0.45e12, 7e10, 2),
        Tpu("v4", ("TPU v4",), 1, 1.05e9, 2**18, 32 * GIB, 1.2e12, 4.5e10, 3, cores=2),
        Tpu("v5e", ("TPU v5 lite", "TPU v5e"), 1, 1.5e9, 2**17, 16 * GIB, 0.82e12, 4.5e10, 2),
        Tpu("v5p", ("TPU v5", "TPU v5p"), 1, 1.75e9, 2**18, 96 * GIB, 2.765e12, 9e10, 3, cores=2),
        Tpu("v6e", ("TPU v6 lite", "TPU v6e"), 1, 1.75e9, 2**19, 32 * GIB, 1.64e12, 9e10, 2, matrix_unit=256),
        Tpu("v7", ("TPU7x", "TPU7"), 2, 2.2e9, 2**19, 96 * GIB, 3.7e12, 9e10, 3, matrix_unit=256),
    )
}

# Dense bfloat16 with float32 accumulation. The first name found in the device's kind wins.
_GPU_PEAK_FLOPS = {
    "B200": 2250e12,
    "H200": 989e12,
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "A100": 312e12,
    "A10G": 70e12,
    "A10": 125e12,
    "L40S": 362e12,
    "L4": 121e12,
    "RTX 4090": 165e12,
    "RTX 3090": 71e12,
}


def tpu_of(device: Any) -> Tpu | None:
    return next((tpu for tpu in TPUS.values() if device.device_kind in tpu.device_kinds), None)


def peak_flops(device: Any) -> float | None:
    """The bfloat16 FLOP/s of one JAX device, or None if we do not know them."""
    if tpu := tpu_of(device):
        return tpu.peak_flops
    words = f" {device.device_kind.replace('-', ' ')} "
    return next((flops for name, flops in _GPU_PEAK_FLOPS.items() if f" {name} " in words), None)


def compiler_options(mesh: Any) -> dict[str, Any]:
    """For the train step.

    The TPU compiler would cut each matmul into pieces, to overlap the gathering of its weights or the
    scattering of their gradient. That stops GELU and LayerNorm from fusing into the matmul, and pays only
    where activations are what is sent.
    """
    if mesh.devices.flat[0].platform != "tpu" or mesh.shape["tensor"] > 1:
        return {}
    return {f"xla_tpu_enable_windowed_einsum_for_{kind}": False for kind in ("all_gather", "reduce_scatter")}
