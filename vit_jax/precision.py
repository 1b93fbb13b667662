"""The precision that suits each device."""

import ctypes
import functools
import logging
import platform
import sys
from typing import Any

from vit_jax.errors import check_choice

log = logging.getLogger(__name__)
DTYPES = ("auto", "fastest", "float32", "bfloat16", "bfloat16_matmul", "int8")  # What a user may ask for.
_AT_HWCAP2, _HWCAP2_BF16 = 26, 1 << 14  # From Linux's headers for arm64.


def is_ampere_or_later(device: Any) -> bool:
    """Whether this is an NVIDIA card with bfloat16 tensor cores and cuDNN's fused attention."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "gpu" and major.isdigit() and int(major) >= 8


def default_dtype(device: Any) -> str:
    """bfloat16 where the hardware multiplies it, otherwise float32.

    Older cards (T4, V100) only emulate bfloat16, and their float16 overflows without loss scaling.
    """
    is_recent_amd = str(getattr(device, "compute_capability", "")).startswith(("gfx90a", "gfx94", "gfx95"))
    native = device.platform == "tpu" or is_ampere_or_later(device) or is_recent_amd
    return "bfloat16" if native else "float32"


def choose_dtype(requested: str, device: Any = None) -> str:
    """The precision that one of `DTYPES` stands for on this device, or else on the default one."""
    check_choice("execution.dtype", requested, DTYPES)
    if requested not in ("auto", "fastest", "int8"):
        return requested
    import jax  # `launch --help` reads this module, and must not wait for JAX.

    device = device or jax.local_devices()[0]
    if requested == "int8":
        if device.platform == "cpu" and jax.__version_info__ < (0, 12, 1):
            _tell_that_int8_is_slow(jax.__version__)
        return requested
    if requested == "fastest" and device.platform == "cpu" and cpu_multiplies_bfloat16():
        return "bfloat16_matmul"
    return default_dtype(device)


@functools.cache
def _tell_that_int8_is_slow(version: str) -> None:
    log.info(
        f"On a CPU, int8 saves no time with jax {version}. Use jax 0.12.1 or later, on Python 3.12 or later."
    )


def cpu_multiplies_bfloat16() -> bool:
    """Whether this processor has AVX512-BF16, as all with AMX do, or Arm's BF16 under Linux."""
    if (sys.platform, platform.machine()) == ("linux", "aarch64"):  # NumPy does not look for Arm's.
        return bool(ctypes.CDLL(None).getauxval(_AT_HWCAP2) & _HWCAP2_BF16)
    # Older NumPy names the instructions only as a part of Sapphire Rapids' set.
    return any(_cpu_features().get(name) for name in ("AVX512BF16", "AVX512_SPR"))


def _cpu_features() -> dict[str, bool]:
    try:
        from numpy._core._multiarray_umath import __cpu_features__
    except ImportError:  # The name is private, and float32 is always sound.
        return {}
    return __cpu_features__
