"""Picks a run's attention path, and checks a kernel on the device before trusting it."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from vit_jax import precision
from vit_jax.errors import UserError, check_choice
from vit_jax.models import kernels
from vit_jax.models.attention import Sequences, attend
from vit_jax.models.axial_resnet import Lines, attend_along
from vit_jax.models.execution import ATTENTION_PATHS, MESH_AXES, Execution
from vit_jax.models.kernels.tiling import LANES
from vit_jax.models.spec import ModelSpec
from vit_jax.runtime import hardware, hosts

log = logging.getLogger(__name__)

# Rounding to bfloat16 leaves under 0.01. A wrong mask, scale or head leaves several times this.
TOLERANCE = 0.02
Case = Sequences | Lines


def choose_attention(
    requested: str,
    spec: ModelSpec,
    image_size: tuple[int, int],
    execution: Execution,
    *,
    verify: bool,
    device: Any = None,
) -> str:
    """Resolves "auto", or checks that a named path can run. `verify` needs devices that can execute.

    `device` is the kind to choose for, if it is not the mesh's.
    """
    check_choice("execution.attention", requested, ("auto", *ATTENTION_PATHS))
    if requested == "plain" or not (cases := cases_of(spec, image_size)):
        return "plain"
    device = device or _first_device(execution)
    if requested != "auto":
        if reason := _obstacle(requested, device, spec, cases, execution.dtype):
            raise UserError(f"execution.attention={requested} cannot run here: {reason}. Use auto.")
        return requested
    path = _kernel_for(device)
    if path is None or execution.dtype != "bfloat16" or _obstacle(path, device, spec, cases, "bfloat16"):
        return "plain"
    is_sound = not verify or holds_for(dataclasses.replace(execution, attention=path), [(spec, image_size)])
    return path if is_sound else "plain"


def holds_for(execution: Execution, models: Iterable[tuple[ModelSpec, tuple[int, int]]]) -> bool:
    """Checks the chosen kernel on each model and size. A layer that it cannot take does without it."""
    for spec, size in dict.fromkeys(models):
        cases = cases_of(spec, size)
        if not cases or any(case.obstacle(execution.attention, execution.dtype) for case in cases):
            continue
        if fault := check(execution, spec, size)[1]:
            log.warning(
                f"The {execution.attention} attention kernel {fault}. Using the plain path, which is slower."
            )
            return False
    return True


def paths_here(spec: ModelSpec, image_size: tuple[int, int], execution: Execution) -> dict[str, str | None]:
    """The attention paths that the device has, and the one in use, each with why it cannot run this model."""
    device, cases = _first_device(execution), cases_of(spec, image_size)
    kernels = {_kernel_for(device), execution.attention} - {"plain"} if cases else set()
    return {"plain": None} | {
        path: _obstacle(path, device, spec, cases, execution.dtype)
        for path in ATTENTION_PATHS
        if path in kernels
    }


def _first_device(execution: Execution) -> Any:
    return jax.local_devices()[0] if execution.mesh is None else execution.mesh.devices.flat[0]


def _kernel_for(device: Any) -> str | None:
    if tpu := hardware.tpu_of(device):
        return None if tpu.name == "v3" else "pallas"  # Pallas has no bfloat16 matmul there.
    return "cudnn" if precision.is_ampere_or_later(device) else None


def _obstacle(path: str, device: Any, spec: ModelSpec, cases: list[Case], dtype: str) -> str | None:
    is_interpreted = path == "pallas" and device.platform == "cpu"
    if path != _kernel_for(device) and not is_interpreted:
        needs = "a TPU v4 or later" if path == "pallas" else "an NVIDIA GPU of the Ampere generation or later"
        return f"it needs {needs}, not {device.device_kind}"
    if spec.position == "relative" or spec.attention_dropout:
        return "it supports neither model.position=relative nor model.attention_dropout"
    return next(filter(None, (case.obstacle(path, dtype) for case in cases)), None)


def check(
    execution: Execution, spec: ModelSpec, image_size: tuple[int, int]
) -> tuple[float | None, str | None]:
    """A kernel's largest distance from the plain path, if it has one on every host, and its fault if any.

    All hosts must compile the same step, so one host's failure is everyone's.
    """
    own = _check_here(execution, cases_of(spec, image_size))
    distances, faults = zip(*hosts.gather(own), strict=True)
    fault = own[1] or ("failed its check on another host" if any(faults) else None)
    return None if None in distances else max(distances), fault


def failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"failed to run ({type(error).__name__}: {first_line[:200]})"


def _check_here(execution: Execution, cases: list[Case]) -> tuple[float | None, str | None]:
    mesh = execution.mesh
    device = jax.local_devices()[0] if mesh is None else mesh.local_devices[0]
    shards = 1 if mesh is None else mesh.shape["tensor"]
    alone = dataclasses.replace(execution, mesh=Mesh(np.reshape([device], (1, 1, 1)), MESH_AXES))
    try:
        worst = float(np.max([kernel_error(alone, case, shards) for case in cases]))
    except Exception as error:  # Compilers and drivers raise all sorts, and each has the same cure.
        return None, failure(error)
    fault = None if worst <= TOLERANCE else f"differs from the plain path by {worst:.1%}"
    return worst if np.isfinite(worst) else None, fault


def cases_of(spec: ModelSpec, image_size: tuple[int, int]) -> list[Case]:
    return spec.backbone.attention_shapes(image_size)


def kernel_error(execution: Execution, case: Case, shards: int) -> float:
    """The largest relative distance of the kernel's output or gradients from the plain path's.

    `shards` is the number of devices that share the heads, if it divides them.
    """
    rng = np.random.default_rng(0)
    heads = case.heads if case.heads % shards else case.heads // shards

    def draw(*shape: int, scale: float = 1.0) -> np.ndarray:
        return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(execution.dtype))

    if isinstance(case, Lines):
        shape = (3, LANES // 2, case.length)  # One whole block of lines, and one padded.
        tables = [draw(2 * case.length - 1, depth, scale=0.5) for depth in case.depths]
        return _distance(
            functools.partial(kernels.fused_axial_attention, execution=execution),
            attend_along,
            (draw(*shape, heads * sum(case.depths), scale=0.5), tables),
            draw(*shape, heads * case.value_depth),
        )
    width = heads * case.head_dim
    shape = (16 if case.tokens <= LANES else 2, case.tokens, width)  # Enough short sequences to be packed.

    def plain(inputs: kernels.Qkv, biases: jax.Array) -> jax.Array:
        q, k, v = (x + bias for x, bias in zip(inputs, biases, strict=True))
        return attend(q, k, v, heads)

    return _distance(
        lambda inputs, biases: kernels.fused_attention(inputs, list(biases), heads, execution),
        plain,
        # The biases go together, since the keys' has a gradient of zero.
        ([draw(*shape) for _ in range(3)], draw(3, width, scale=0.5)),
        draw(*shape),
    )


def _distance(
    kernel: Callable[..., jax.Array], plain: Callable[..., jax.Array], inputs: tuple[Any, ...], d_out: Any
) -> float:
    def widen(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(jnp.float32), tree)

    def results(path: Callable[..., jax.Array], inputs: tuple[Any, ...], d_out: jax.Array) -> list[jax.Array]:
        out, pull_back = jax.vjp(path, *inputs)
        return jax.tree.leaves(widen((out, pull_back(d_out))))

    @jax.jit
    def compare(*arguments: Any) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            wanted = results(plain, *widen(arguments))
        pairs = zip(results(kernel, *arguments), wanted, strict=True)
        # A line of one position has weights of 1, and so gradients of zero.
        return jnp.stack([jnp.linalg.norm(a - b) / (jnp.linalg.norm(b) + 1e-3) for a, b in pairs]).max()

    return float(compare(inputs, d_out))
