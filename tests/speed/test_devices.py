"""What is chosen for each kind of device, and what is said when it runs out of memory."""

import logging
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import vit_jax
from tests.learners import with_kernel
from tests.runs import tiny
from vit_jax import precision
from vit_jax.errors import RunFailed, UserError
from vit_jax.models import Execution, kernels, model_spec
from vit_jax.planning import memory
from vit_jax.runtime import hardware
from vit_jax.training import kernel_choice, loop


def device(kind, capability=None):
    platform = "gpu" if capability else "tpu" if kind.startswith("TPU") else "cpu"
    return SimpleNamespace(platform=platform, device_kind=kind, compute_capability=capability)


def choose(on, requested="auto", spec=None, size=224, dtype=None):
    mesh = SimpleNamespace(devices=np.array([on]))
    execution = Execution(dtype or precision.default_dtype(on), mesh=mesh)
    return kernel_choice.choose_attention(
        requested, spec or model_spec("B/16"), (size, size), execution, verify=False
    )


V5E = device("TPU v5 lite")


@pytest.mark.parametrize(
    ("on", "dtype", "path", "teraflops"),
    [
        (device("cpu"), "float32", "plain", None),
        (device("TPU v3"), "bfloat16", "plain", 123 / 2),
        (device("TPU v4"), "bfloat16", "pallas", 275),
        (V5E, "bfloat16", "pallas", 197),
        (device("TPU v5"), "bfloat16", "pallas", 459),
        (device("TPU v6 lite"), "bfloat16", "pallas", 918),
        (device("TPU7x"), "bfloat16", "pallas", 2307 / 2),
        (device("Tesla T4", "7.5"), "float32", "plain", None),
        (device("NVIDIA A100-SXM4-40GB", "8.0"), "bfloat16", "cudnn", 312),
        (device("NVIDIA L4", "8.9"), "bfloat16", "cudnn", 121),
        (device("NVIDIA B200", "10.0"), "bfloat16", "cudnn", 2250),
        (device("AMD Instinct MI300X", "gfx942"), "bfloat16", "plain", None),
    ],
    ids=lambda value: getattr(value, "device_kind", ""),
)
def test_defaults(on, dtype, path, teraflops):
    assert (precision.default_dtype(on), choose(on)) == (dtype, path)
    assert hardware.peak_flops(on) == (teraflops and pytest.approx(teraflops * 1e12, rel=0.005))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"spec": model_spec("B/16", position="relative")}, "relative"),
        ({"spec": model_spec("B/16", attention_dropout=0.1)}, "attention_dropout"),
        ({"spec": model_spec("B/16", num_heads=64)}, "multiple of 8"),
        ({"size": 1024}, "tokens"),
        ({"spec": model_spec("AxialResNet50"), "size": 512}, "on-chip memory"),
    ],
)
def test_auto_avoids_what_a_named_kernel_refuses(options, reason):
    assert choose(V5E, **options) == "plain"
    with pytest.raises(UserError, match=reason):
        choose(V5E, "pallas", **options)


def test_a_kernel_for_other_hardware_is_refused():
    with pytest.raises(UserError, match="NVIDIA"):
        choose(V5E, "cudnn")


def test_only_pallas_has_a_kernel_for_an_axial_resnet():
    spec, a100 = model_spec("AxialResNet50"), device("NVIDIA A100-SXM4-40GB", "8.0")
    assert [choose(V5E, spec=spec, size=size) for size in (224, 384)] == ["pallas", "pallas"]
    assert choose(a100, spec=spec) == choose(V5E, spec=model_spec("ResNet50")) == "plain"
    with pytest.raises(UserError, match="relative positions"):
        choose(a100, "cudnn", spec)


def crashing(kernel):
    def call(*args, **options):
        raise RuntimeError("Mosaic failed to compile")

    return call


def wrong_only_backwards(kernel):
    def call(*args, **options):
        out = kernel(*args, **options).astype("float32")
        return (1.1 * out - 0.1 * jax.lax.stop_gradient(out)).astype("bfloat16")

    return call


def not_a_number(kernel):
    return lambda *args, **options: kernel(*args, **options) * np.nan


@pytest.mark.parametrize(
    ("fault", "warning"),
    [(None, None), (crashing, "Mosaic failed"), (wrong_only_backwards, "differs"), (not_a_number, "differs")],
)
@pytest.mark.parametrize(
    ("kernel", "spec", "size"),
    [
        ("fused_attention", model_spec("B/16", width=32, num_heads=2), 224),
        (
            "fused_axial_attention",
            model_spec("AxialResNet50", units=(1,), width_factor=1 / 16, num_heads=2),
            20,
        ),
    ],
    ids=["vit", "axial_resnet"],
)
def test_the_start_up_check(kernel, spec, size, fault, warning, monkeypatch, caplog):
    with_kernel("pallas", monkeypatch)  # Interpreted here.
    if fault:
        monkeypatch.setattr(kernels, kernel, fault(getattr(kernels, kernel)))
    with caplog.at_level(logging.WARNING):
        path = kernel_choice.choose_attention("auto", spec, (size, size), Execution("bfloat16"), verify=True)
    assert path == ("plain" if fault else "pallas")
    assert warning in caplog.text if fault else not caplog.text


@pytest.mark.parametrize(
    ("error", "gib"),
    [
        (
            "RESOURCE_EXHAUSTED: Ran out of memory on HBM, memory required for HLO temporaries (276.21G)",
            276.21,
        ),
        (
            "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 20.5G of 15.75G",
            19.5,
        ),
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 3.50GiB.", 3.5),
        ("RESOURCE_EXHAUSTED: Out of memory allocating 2147483648 bytes.", 2),
    ],
)
def test_reading_a_refusal(error, gib):
    assert memory.is_out_of_memory(RuntimeError(error))
    assert memory.needed(error, memory.Memory(hardware.GIB)).activations / hardware.GIB == pytest.approx(gib)


@pytest.mark.parametrize(
    "error",
    [
        "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem",
        "RESOURCE_EXHAUSTED: No space left on device",
    ],
)
def test_other_shortages_are_not_mistaken_for_it(error):
    assert not memory.is_out_of_memory(RuntimeError(error))


def test_train_explains_running_out_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(loop.Loop, "run", lambda *args: jax.numpy.zeros(2**46).block_until_ready())
    with pytest.raises(
        RunFailed, match=r"(?s)parameters .* activations 262144.00 GiB.*microbatch_size=8.*fsdp=8"
    ):
        vit_jax.train(tiny(), tmp_path)
