"""The real TPU compiler, which runs without a TPU."""

import importlib.util
import json

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.sharding import NamedSharding, PartitionSpec

from tests.runs import tiny_flags
from vit_jax import UserError, cli, load_config
from vit_jax.cli.plan import describe
from vit_jax.experiment.plan import plan_training
from vit_jax.models import Execution, kernels
from vit_jax.planning.estimate import estimate
from vit_jax.planning.memory import Memory
from vit_jax.planning.slices import find_slice
from vit_jax.training import sharding

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs jax[tpu]")
slow = pytest.mark.slow


def plan(capsys, *flags):
    assert cli.main(["plan", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def on_one_device(target, *shapes):
    mesh = sharding.create_mesh(devices=target.devices[:1])
    return mesh, [
        jax.ShapeDtypeStruct(s, jnp.bfloat16, sharding=NamedSharding(mesh, PartitionSpec())) for s in shapes
    ]


def test_a_tiny_step_with_kernels(capsys):
    flags = tiny_flags(
        {"model.depth": 2, "model.pool": "token", "microbatch_size": 8, "data.num_classes": 10}
    )
    report = plan(capsys, "--tpu=v5e-4", *flags)
    assert report["fits"] and report["attention"] == "pallas" and not report["caveats"]
    assert all(cycles > 0 for cycles in report["cycles_breakdown"].values())
    assert report["cycles_per_image"] == pytest.approx(sum(report["cycles_breakdown"].values()))
    cycles = report["cycles_per_image"] + report["collective_cycles_per_image"]
    assert report["images_per_second"] == pytest.approx(4 * 1.5e9 / cycles)
    assert report["hbm_bytes"] == sum(report["hbm_breakdown"].values()) and 0 < report["mfu"] < 1
    assert report["collective_bytes"] and "compiler estimates, not measurements" in describe(report)


def test_a_compiled_loop_is_counted_by_its_trips():
    target = find_slice("v5e-4")
    _, (x,) = on_one_device(target, (256, 256))

    def cycles(trips):
        repeat = jax.jit(lambda x: jax.lax.scan(lambda y, _: (jnp.tanh(y @ x), None), x, length=trips)[0])
        return estimate(repeat.lower(x), target, 1, Memory(0)).cost.cycles("xla")

    assert cycles(700) == pytest.approx(7 * cycles(100), rel=0.02)


@pytest.mark.parametrize("steps", [4, pytest.param(1, marks=slow)])
def test_a_kernels_loop_is_counted_by_its_trips(steps):
    target = find_slice("v5e-4")
    _, (x,) = on_one_device(target, (steps * 256, 128))

    def counted(loop):
        def kernel(x_ref, out_ref):
            def body(*_):
                out_ref[...] = jnp.sin(out_ref[...].astype(jnp.float32)).astype(out_ref.dtype)

            out_ref[...] = x_ref[...]
            loop(body)

        block = pl.BlockSpec((256, 128), lambda i: (i, 0))
        call = pl.pallas_call(kernel, x, grid=(steps,), in_specs=[block], out_specs=block)
        return estimate(jax.jit(call).lower(x), target, 1, Memory(0)).cost

    once, looped = counted(lambda body: body()), counted(lambda body: jax.lax.fori_loop(3, 53, body, None))
    assert (
        looped.cycles("kernel") == pytest.approx(50 * once.cycles("kernel"), rel=0.2) and not looped.caveats
    )
    open_ended = counted(lambda body: jax.lax.fori_loop(0, 50 + pl.program_id(0), body, None))
    assert "counted once" in open_ended.caveats[0]


@slow
@pytest.mark.parametrize("name", ["v3-8", "v4-8", "v5e-1", "v5p-8", "v6e-4", "v7-8"])
def test_each_generations_peak_agrees_with_the_compilers_own_model(name):
    target = find_slice(name)
    assert len(target.devices) == target.num_devices
    _, (x,) = on_one_device(target, (8192, 8192))
    cycles = estimate(jax.jit(jnp.dot).lower(x, x), target, 1, Memory(0)).cost.compute_cycles
    assert 0.6 < 2 * 8192**3 / target.tpu.flops_per_cycle / cycles <= 1


@slow
@pytest.mark.parametrize("name", ["v4-8", "v5e-4", "v5p-8", "v6e-4", "v7-8"])
@pytest.mark.parametrize(
    ("tokens", "heads", "dim"), [(14, 12, 64), (50, 12, 32), (197, 12, 64), (257, 16, 80), (1370, 16, 80)]
)
def test_the_kernels_compile(name, tokens, heads, dim):
    mesh, (x, bias) = on_one_device(find_slice(name), (16, tokens, heads * dim), (heads * dim,))
    execution = Execution("bfloat16", attention="pallas", mesh=mesh)
    loss = jax.value_and_grad(lambda *args: kernels.fused_attention(*args, heads, execution).sum(), (0, 1))
    text = jax.jit(loss).lower([x] * 3, [bias] * 3).compile().as_text()
    assert text.count('custom_call_target="tpu_custom_call"') == 2


@slow
@pytest.mark.parametrize("name", ["v4-8", "v5e-4", "v5p-8", "v6e-4", "v7-8"])
@pytest.mark.parametrize(
    ("length", "depth", "dtype"),
    # The first of each dtype are the largest that `lines_fit` allows.
    [
        (104, 16, "bfloat16"),
        (24, 64, "bfloat16"),
        (80, 16, "float32"),
        (28, 16, "bfloat16"),
        (7, 64, "bfloat16"),
        (1, 2, "bfloat16"),
    ],
)
def test_the_axial_kernels_compile(name, length, depth, dtype):
    assert kernels.axial_obstacle("pallas", length, 2 * depth, dtype) is None
    tables = [(2 * length - 1, d) for d in (depth // 2, depth // 2, depth)]
    mesh, (x, *tables) = on_one_device(find_slice(name), (8, 32, length, 4 * depth), *tables)
    execution = Execution(dtype, attention="pallas", mesh=mesh)

    def loss(x, tables):
        return kernels.fused_axial_attention(x.astype(dtype), tables, execution).sum()

    text = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(x, tables).compile().as_text()
    assert text.count('custom_call_target="tpu_custom_call"') == 2


@slow
def test_b16_compiles_for_a_v5e_and_meets_its_target():
    report = plan_training(load_config("benchmark:model=B/16"), "v5e-4")
    assert (report["fits"], report["dtype"], report["batch_size"]) == (True, "bfloat16", 256)
    assert 0.74e6 < report["cycles_per_image"] <= 1.45e6  # The lower figure is the matmuls at peak.


@slow
def test_moco_v3_b16_at_batch_4096_fits_a_v5e_64():
    report = plan_training(load_config("moco_v3:model=B/16"), "v5e-64", find_fit=False)
    assert (report["fits"], report["batch_size"]) == (True, 4096)


SMALL = ("--config=benchmark:model=B/16", "--config.model.depth=1", "--config.model.width=96", "--tpu=v5e-4")


@slow
# Activations overflow only with a second block, since the last one keeps them for the class token alone.
@pytest.mark.parametrize(("depth", "batch"), [(1, 131072), (2, 32768)], ids=["float_pixels", "activations"])
def test_the_suggested_flags_fit(depth, batch, capsys):
    crowded = (*(flag.replace("depth=1", f"depth={depth}") for flag in SMALL), f"--config.batch_size={batch}")
    report = plan(capsys, *crowded)
    assert not report["fits"] and report["hbm_bytes"] > report["hbm_capacity_bytes"]
    assert report["suggestion"]["flags"] in describe(report)
    again = plan(capsys, *crowded, *report["suggestion"]["flags"].split())
    assert again["fits"] and again["cycles_per_image"] == report["suggestion"]["cycles_per_image"]


@slow
def test_nothing_is_suggested_when_the_pixels_alone_overflow(capsys):
    report = plan(capsys, *SMALL, "--config.batch_size=524288")  # 18 GiB of uint8 a chip.
    assert not report["fits"] and report["suggestion"] is None
    assert "smaller batch_size" in describe(report)


@slow
def test_inference_finds_a_batch_that_cannot_be_doubled(capsys):
    report = plan(capsys, *SMALL, "--inference")
    largest = report["largest_batch"]
    assert largest["fits"] and f"{largest['batch_size']:,}" in describe(report)
    doubled = plan(
        capsys, *SMALL, "--inference", "--no_search", f"--config.batch_size={2 * largest['batch_size']}"
    )
    assert not doubled["fits"]


@pytest.mark.parametrize("name", ["v5e-16", "v6e-64", "v4-32"])
def test_the_tensor_axis_stays_within_a_host(name):
    target = find_slice(name)
    mesh = sharding.create_mesh(sharding.MeshSpec(fsdp=2, tensor=4), target.devices)
    assert {len({device.process_index for device in group}) for group in mesh.devices.reshape(-1, 4)} == {1}
    assert len(set(mesh.devices.flat)) == target.num_devices
    with pytest.raises(UserError, match="4 devices of one host"):
        plan_training(load_config("benchmark", {"mesh.tensor": 8}), name)
