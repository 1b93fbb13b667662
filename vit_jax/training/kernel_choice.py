"""Picks a run's attention path, and checks a kernel on the device before trusting it."""

import dataclasses
import functools
import logging
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from vit_jax.errors import UserError, check_choice
from vit_jax.models import kernels
from vit_jax.models.attention import attend
from vit_jax.models.execution import ATTENTION_PATHS, MESH_AXES, Execution
from vit_jax.models.kernels.tiling import LANES
from vit_jax.models.spec import ModelSpec
from vit_jax.training import hardware

log = logging.getLogger(__name__)

# Rounding to bfloat16 leaves under 0.01. A wrong mask, scale or head leaves several times this.
TOLERANCE = 0.02


def choose_attention(
    requested: str, spec: ModelSpec, image_size: tuple[int, int], execution: Execution, *, verify: bool
) -> str:
    """Resolves "auto", or checks that a named path can run. `verify` needs devices that can execute."""
    check_choice("execution.attention", requested, ("auto", *ATTENTION_PATHS))
    if requested == "plain" or not spec.is_transformer:
        return "plain"
    device = jax.local_devices()[0] if execution.mesh is None else execution.mesh.devices.flat[0]
    lengths = _sequence_lengths(spec, image_size)
    if requested != "auto":
        if reason := _obstacle(requested, device, spec, lengths, execution.dtype):
            raise UserError(f"execution.attention={requested} cannot run here: {reason}. Use auto.")
        return requested
    path = _kernel_for(device)
    if path is None or execution.dtype != "bfloat16" or _obstacle(path, device, spec, lengths, "bfloat16"):
        return "plain"
    if verify and (
        fault := _fault_on_any_host(dataclasses.replace(execution, attention=path), spec, lengths)
    ):
        log.warning(f"The {path} attention kernel {fault}. Using the plain path, which is slower.")
        return "plain"
    return path


def _kernel_for(device: Any) -> str | None:
    if tpu := hardware.tpu_of(device):
        return None if tpu.name == "v3" else "pallas"  # Pallas has no bfloat16 matmul there.
    return "cudnn" if hardware.is_ampere_or_later(device) else None


def _sequence_lengths(spec: ModelSpec, image_size: tuple[int, int]) -> set[int]:
    grid = spec.grid(image_size)
    return set(grid) if spec.family == "axial_vit" else {math.prod(grid) + (spec.pool == "token")}


def _obstacle(path: str, device: Any, spec: ModelSpec, lengths: set[int], dtype: str) -> str | None:
    is_interpreted = path == "pallas" and device.platform == "cpu"
    if path != _kernel_for(device) and not is_interpreted:
        needs = "a TPU v4 or later" if path == "pallas" else "an NVIDIA GPU of the Ampere generation or later"
        return f"it needs {needs}, not {device.device_kind}"
    if spec.position == "relative" or spec.attention_dropout:
        return "it supports neither model.position=relative nor model.attention_dropout"
    reasons = (kernels.obstacle(path, tokens, spec.width // spec.num_heads, dtype) for tokens in lengths)
    return next(filter(None, reasons), None)


def _fault_on_any_host(execution: Execution, spec: ModelSpec, lengths: set[int]) -> str | None:
    """All hosts must compile the same step, so one host's failure is everyone's."""
    fault = _fault(execution, spec, lengths)
    if jax.process_count() > 1 and multihost_utils.process_allgather(np.array(bool(fault))).any():
        return fault or "failed its check on another host"
    return fault


def _fault(execution: Execution, spec: ModelSpec, lengths: set[int]) -> str | None:
    mesh = execution.mesh
    device = jax.local_devices()[0] if mesh is None else mesh.local_devices[0]
    shards = 1 if mesh is None or spec.num_heads % mesh.shape["tensor"] else mesh.shape["tensor"]
    alone = dataclasses.replace(execution, mesh=Mesh(np.reshape([device], (1, 1, 1)), MESH_AXES))
    try:
        errors = [
            kernel_error(alone, n, spec.num_heads // shards, spec.width // spec.num_heads) for n in lengths
        ]
    except Exception as error:  # Compilers and drivers raise all sorts, and each has the same cure.
        first_line = str(error).strip().partition("\n")[0]
        return f"failed to run ({type(error).__name__}: {first_line[:200]})"
    worst = np.max(errors)
    return None if worst <= TOLERANCE else f"differs from the plain path by {worst:.1%}"


def kernel_error(execution: Execution, tokens: int, num_heads: int, head_dim: int) -> float:
    """The largest relative distance of the kernel's output or gradients from the float32 plain path's."""
    rng, width = np.random.default_rng(0), num_heads * head_dim
    batch = 16 if tokens <= LANES else 2  # Enough short sequences for them to be packed.
    *inputs, d_out = rng.standard_normal((4, batch, tokens, width), np.float32).astype(
        jnp.dtype(execution.dtype)
    )
    biases = list(rng.normal(0, 0.5, (3, width)).astype(d_out.dtype))

    def plain(inputs: kernels.Qkv, biases: kernels.Qkv) -> jax.Array:
        q, k, v = (x.astype(jnp.float32) + bias for x, bias in zip(inputs, biases, strict=True))
        with jax.default_matmul_precision("highest"):
            return attend(q, k, v, num_heads).astype(execution.dtype)

    @jax.jit
    def distance(inputs: kernels.Qkv, biases: kernels.Qkv, d_out: jax.Array) -> jax.Array:
        results = []
        for path in (
            functools.partial(kernels.fused_attention, num_heads=num_heads, execution=execution),
            plain,
        ):
            out, pull_back = jax.vjp(path, inputs, biases)
            d_inputs, d_biases = pull_back(d_out)
            # The biases go together, since the keys' has a gradient of zero.
            results.append([x.astype(jnp.float32) for x in (out, *d_inputs, jnp.stack(d_biases))])
        return jnp.stack(
            [jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in zip(*results, strict=True)]
        ).max()

    return float(distance(inputs, biases, d_out))
