"""Muon against its formula in NumPy, and across devices."""

import functools
import re

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh

from tests import learners
from tests.speed import lowering
from tests.trees import assert_close
from vit_jax.errors import UserError
from vit_jax.models import Execution
from vit_jax.models.backbone import Backbone, Features
from vit_jax.models.execution import MESH_AXES
from vit_jax.training import orthogonalising, sharding
from vit_jax.training.optimizers import OptimizerSpec, create_optimizer
from vit_jax.training.sharding import MeshSpec, create_mesh
from vit_jax.training.state import path_name

MUON = {"optimizer.name": "muon", "optimizer.learning_rate": 0.01, "schedule.decay": "constant"}
SHAPES = {"tall": (9, 4), "wide": (4, 9), "square": (6, 6), "b": (6, 6), "c": (6, 6), "conv": (3, 3, 2, 5)}
MATRICES = SHAPES | {"conv": (18, 5)}


def orthogonalised(u, steps=5):
    is_tall = u.shape[0] > u.shape[1]
    x = (u.T if is_tall else u) / (np.linalg.norm(u) + 1e-7)
    for _ in range(steps):
        a = x @ x.T
        x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
    return x.T if is_tall else x


def on_mesh(devices, **axes):
    return Execution(mesh=create_mesh(MeshSpec(**axes), jax.devices()[:devices]))


@pytest.mark.parametrize(
    ("devices", "axes", "keys"),
    [
        (1, {}, {}),
        (1, {}, {"muon_momentum": 0.7, "newton_schulz_steps": 3}),
        (8, {}, {}),  # More devices than matrices.
        (6, {"fsdp": 3}, {}),
        (8, {"fsdp": 2}, {}),  # Two groups on the data axis repeat the work.
        (8, {"fsdp": 2, "tensor": 2}, {}),  # The long sides do not divide by 4.
    ],
    ids=str,
)
def test_updates_follow_the_formula(devices, axes, keys):
    rng, beta, steps = (
        np.random.default_rng(0),
        keys.get("muon_momentum", 0.95),
        keys.get("newton_schulz_steps", 5),
    )
    expected = {
        name: rng.standard_normal(shape) for name, shape in (SHAPES | {"head": (4, 9), "bias": (4,)}).items()
    }
    params, decayed = (
        {name: value.astype(np.float32) for name, value in expected.items()},
        ["tall", "square", "head"],
    )
    optimizer = create_optimizer(
        OptimizerSpec("muon", weight_decay=0.3, **keys),
        lambda step: 0.1 / (step + 1),
        decayed,
        {"square": 0.5},
        hidden_matrices=MATRICES,
        execution=on_mesh(devices, **axes),
    )
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    m, v = dict.fromkeys(params, 0), dict.fromkeys(params, 0)
    for t in (1, 2, 3, 4):
        gradients = {name: rng.standard_normal(p.shape).astype(np.float32) / t for name, p in params.items()}
        updates, state = jax.device_get(update(gradients, state, params))
        params = optax.apply_updates(params, updates)
        for name, p in expected.items():
            g = gradients[name].astype(np.float64)
            if name in MATRICES:
                m[name] = beta * m[name] + (1 - beta) * g
                u = ((1 - beta) * g + beta * m[name]).reshape(MATRICES[name])
                step = 0.2 * np.sqrt(max(u.shape)) * orthogonalised(u, steps).reshape(p.shape)
            else:
                m[name], v[name] = 0.9 * m[name] + 0.1 * g, 0.999 * v[name] + 0.001 * g * g
                step = m[name] / (1 - 0.9**t) / (np.sqrt(v[name] / (1 - 0.999**t)) + 1e-8)
            rate = 0.1 / t * (0.5 if name == "square" else 1)
            expected[name] = (1 - rate * 0.3 * (name in decayed)) * p - rate * step
    assert_close(params, expected)


@functools.cache
def after_two_steps(devices, **overrides):
    learner = learners.learner({**MUON, "model.depth": 2, "optimizer.epsilon": 1e-3, **overrides}, devices)
    state = learners.random_state(learner)
    for seed in range(2):
        state, _ = learner.step(state, learners.random_batch(learner, seed))
    return jax.device_get(state.params)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"mesh.fsdp": 8},
        pytest.param({"mesh.tensor": 2}, marks=pytest.mark.slow),
        {"mesh.fsdp": 2, "mesh.tensor": 2, "mesh.shard_optimizer": True, "microbatch_size": 8},
    ],
    ids=str,
)
def test_eight_devices_match_one(layout):
    assert_close(after_two_steps(8, **layout), after_two_steps(1), 2e-5)


def compiled_update(shapes, execution):
    optimizer = create_optimizer(
        OptimizerSpec("muon"), lambda step: 0.1, (), hidden_matrices=shapes, execution=execution
    )

    def placed(path, leaf):
        where = sharding.parameter_sharding(execution.mesh, path_name(path), leaf.shape)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where)

    params = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    inputs = jax.tree.map_with_path(placed, (params, jax.eval_shape(optimizer.init, params)))
    outputs = jax.tree.map(lambda leaf: leaf.sharding, inputs)
    return jax.jit(optimizer.update, out_shardings=outputs).lower(*inputs, inputs[0]).compile()


BLOCKS = {f"{i}/mlp/hidden/kernel": (128, 256) for i in range(4)} | {
    f"{i}/mlp/out/kernel": (256, 128) for i in range(4)
}


@pytest.mark.parametrize(
    ("devices", "axes"), [(1, {}), (2, {}), (8, {}), (8, {"fsdp": 8}), (8, {"fsdp": 2, "tensor": 2})], ids=str
)
def test_each_device_computes_only_its_share(devices, axes):
    compiled = compiled_update(BLOCKS, on_mesh(devices, **axes))
    one_iteration = 2 * (2 * 128 * 128 * 256 + 128**3)  # XLA counts a loop's body once.
    assert 1 <= compiled.cost_analysis()["flops"] / (8 / devices * one_iteration) < 1.15
    assert len(re.findall(r" while\(", compiled.as_text())) == 1  # A matrix and its transpose share a stack.
    if axes == {"fsdp": 8}:
        assert " all-gather(" not in compiled.as_text() and " all-to-all(" in compiled.as_text()


@pytest.mark.parametrize(
    ("count", "shape", "matrices", "ways"),
    [
        (48, (8, 1, 1), 6, 8),
        (24, (16, 1, 1), 2, 16),
        (24, (256, 1, 1), 1, 32),
        (24, (32, 8, 2), 1, 2),
        (4, (3, 1, 1), 2, 3),
    ],
)
def test_a_large_slice_gathers_among_few_devices(count, shape, matrices, ways):
    assert orthogonalising.share_of(count, AbstractMesh(shape, MESH_AXES)) == (matrices, ways)


def test_bfloat16_stays_near_the_formula_and_zeros_stay_zero():
    u = np.random.default_rng(0).standard_normal((32, 96)).astype(np.float32)
    arrays, execution = {"a": 1e-4 * u, "b": 0 * u}, Execution("bfloat16", traced_for="tpu")
    found = orthogonalising.orthogonalise(arrays, dict.fromkeys(arrays, u.shape), 5, execution)
    error = np.linalg.norm(found["a"] - orthogonalised(u)) / np.linalg.norm(orthogonalised(u))
    assert 1e-3 < error < 0.05 and found["a"].dtype == np.float32 and not found["b"].any()


@pytest.mark.parametrize(
    ("platform", "dtype", "iterated_in"),
    [
        ("tpu", "bfloat16", "bf16"),
        ("cuda", "bfloat16", "bf16"),
        ("cuda", "float32", "f32"),
        ("cpu", "bfloat16", "f32"),
    ],
)
def test_the_step_lowers_for_accelerators(platform, dtype, iterated_in, monkeypatch):
    keys = {**MUON, "execution.dtype": dtype, "execution.attention": "plain", "mesh.fsdp": 2}
    lowered = lowering.lower_for(platform, learners.learner(keys, 8), monkeypatch)
    operations = list(lowering.operations(lowered.compiler_ir()))
    for name in ("all_to_all", "all_gather"):
        sent = [op.results[0].type for op in operations if op.name == f"stablehlo.{name}"]
        assert {str(each.element_type) for each in sent} == {iterated_in}


class OfFlaxLayers(Backbone):
    @nn.compact
    def __call__(self, images, *, train=False, keys=None, grid=False):
        x = self.param("table", nn.initializers.zeros, (4, 8))
        x += nn.Conv(8, (4, 4), 4, name="stem")(images).reshape(len(images), 4, 8)
        return Features(nn.MultiHeadDotProductAttention(2, name="mix")(x).mean(1))


class Misdeclared(OfFlaxLayers):
    def hidden_matrices(self, image, shapes):
        return {"table": (4, 9)}


def hidden_matrices(overrides):
    found = learners.learner(MUON | overrides).hidden_matrices
    return {name.removeprefix("backbone/").removesuffix("/kernel"): shape for name, shape in found.items()}


ATTENTION = {f"attention/{name}": (16, 16) for name in ("query", "key", "value", "out")}
BLOCK = ATTENTION | {"mlp/hidden": (16, 24), "mlp/out": (24, 16)}
NARROW = {"model.width_factor": 0.125, "model.groups": 2, "image_size": 32}


def under(prefix, matrices):
    return {f"{prefix}/{name}": shape for name, shape in matrices.items()}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"model.pool": "attention", "model.position_at": "each_layer"}, under("block_0", BLOCK)),
        ({"objective.name": "moco_v3", "optimizer.freeze": "mlp"}, under("block_0", ATTENTION)),
        ({**NARROW, "model.name": "R14+Ti/16"}, under("block_0", BLOCK)),
        (
            {"model.name": "Axial-B/4", "model.position": "relative"},
            under("block_0/row", BLOCK) | under("block_0/column", BLOCK),
        ),
        (
            {**NARROW, "model.name": "R14x1", "model.units": (1,)},
            under(
                "stage_0/unit_0",
                {"conv1": (8, 8), "conv2": (72, 8), "conv3": (8, 32), "shortcut_conv": (8, 32)},
            ),
        ),
        (
            {"model.family": f"{__name__}:OfFlaxLayers", "model.name": None},
            under("mix", dict.fromkeys(("query", "key", "value", "out"), (8, 8))),
        ),
    ],
    ids=["vit", "moco_v3", "hybrid", "axial", "resnet", "own"],
)
def test_backbones_name_their_blocks_matrices(overrides, expected):
    assert hidden_matrices(overrides) == expected


def test_a_wrong_declaration_is_refused():
    with pytest.raises(
        UserError, match=r"Misdeclared.hidden_matrices .* table, which has the shape \(4, 8\)"
    ):
        hidden_matrices({"model.family": f"{__name__}:Misdeclared", "model.name": None})


def test_with_a_frozen_backbone_it_is_adamw_and_says_so(caplog):
    caplog.set_level("INFO", "vit_jax")
    probe = {"optimizer.freeze": "backbone", "optimizer.weight_decay": 0.1}
    assert_close(after_two_steps(1, **probe), after_two_steps(1, **probe, **{"optimizer.name": "adamw"}), 0)
    assert caplog.text.count("no hidden matrix to train: all of them are frozen") == 1
