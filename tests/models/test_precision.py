"""bfloat16 matmul operands with all else in float32, and how `fastest` chooses it."""

import dataclasses
import json
import re
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.special
from PIL import Image

import vit_jax
from tests import learners
from tests.models.test_transformers import build
from tests.speed import lowering
from tests.trees import assert_close, randomised
from tests.weights.test_onnx_operations import IMAGES as ONNX_IMAGES
from tests.weights.test_onnx_operations import exported
from vit_jax import UserError, cli, experiment, precision, weights
from vit_jax.data.specs import Preprocessing
from vit_jax.experiment import plan
from vit_jax.experiment.build import build as build_run
from vit_jax.models import Classifier, Execution, ModelSpec, layers
from vit_jax.models import execution as execution_module
from vit_jax.models.kernels.rounded_attention import rounded_attention
from vit_jax.planning import slices
from vit_jax.runtime import hosts

MIXED = "bfloat16_matmul"
KEYS = {"execution.dtype": MIXED, "model.depth": 2}
IMAGES = np.random.default_rng(1).standard_normal((32, 8, 12, 2), np.float32)  # Enough to average the errors.


def noise(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def value_and_gradients(function, inputs, slope):
    def both(*inputs):
        value, pull_back = jax.vjp(function, *inputs)
        return value, *pull_back(slope)

    return jax.jit(both)(*inputs)


def distance(actual, expected):
    """Relative to the size of the whole tree."""
    actual, expected = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture(params=[False, True], ids=["copied", "read transposed"])
def either_jax(request, monkeypatch):
    monkeypatch.setattr(execution_module, "_READS_LEFT_TRANSPOSED", request.param)


@pytest.fixture
def processor(monkeypatch):
    return lambda has_bfloat16: monkeypatch.setattr(
        precision, "cpu_multiplies_bfloat16", lambda: has_bfloat16
    )


@pytest.mark.parametrize(("inputs", "outputs"), [(16, 40), (40, 16)])
def test_a_matmul_and_its_gradients_round_their_operands_and_nothing_else(inputs, outputs, either_jax):
    x, kernel, slope = noise((3, 11, inputs), (inputs, outputs), (3, 11, outputs))
    found = value_and_gradients(Execution(MIXED).matmul, (x, kernel), slope)
    x, kernel, slope = map(rounded, (x, kernel, slope))
    assert {array.dtype for array in found} == {np.dtype(np.float32)}
    assert_close(found, (x @ kernel, slope @ kernel.T, np.einsum("bti,bto->io", x, slope)))


def test_attention_and_its_gradients_match_torch_on_rounded_inputs(either_jax):
    torch = pytest.importorskip("torch")
    *qkv, slope = noise(*[(2, 19, 24)] * 4)
    found = value_and_gradients(lambda *qkv: rounded_attention(*qkv, 3), qkv, slope)
    given = [torch.tensor(rounded(x), requires_grad=True) for x in qkv]
    heads = [x.unflatten(-1, (3, 8)).transpose(1, 2) for x in given]
    output = torch.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    output.backward(torch.tensor(slope, dtype=torch.float64))
    for ours, theirs in zip(found, (output.detach(), *(x.grad for x in given)), strict=True):
        assert distance(ours, theirs.numpy()) < 2**-8  # One rounding, of the weights or the slopes.


def test_attention_with_huge_scores_stays_finite():
    q, k, v, slope = noise(*[(1, 9, 8)] * 4)
    found = value_and_gradients(lambda *qkv: rounded_attention(*qkv, 1), (300 * q, 300 * k, v), slope)
    assert all(np.isfinite(array).all() for array in found)
    assert_close(found[0][0], rounded(v)[0, (rounded(300 * q) @ rounded(300 * k).mT)[0].argmax(-1)])


def test_the_cheaper_gelu_is_the_exact_one():
    x = np.linspace(-8, 8, 101, dtype=np.float32)
    assert_close(layers.gelu(x, "erf", is_rounded_next=True), x * scipy.special.ndtr(x), 2e-6)


def model_gradients(execution, **changes):
    model, variables = build(execution=execution, **changes)

    def loss(variables):
        keys = jax.random.split(jax.random.key(0), len(IMAGES))
        return jnp.sin(model.apply(variables, IMAGES, train=True, keys=keys).pooled).sum()

    return jax.jit(jax.grad(loss))(variables)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"position": "relative", "attention_dropout": 0.2},
        {"position": "rotary", "pool": "attention", "gelu": "erf"},
    ],
)
def test_a_model_is_near_float32_and_nearer_than_in_bfloat16(changes):
    exact, mixed, narrow = (
        model_gradients(Execution(dtype), depth=2, **changes) for dtype in ("float32", MIXED, "bfloat16")
    )
    assert 1e-4 < distance(mixed, exact) < min(0.02, distance(narrow, exact))


def test_remat_and_scan_give_the_same_gradients():
    plain = model_gradients(Execution(MIXED))
    for how in ({"remat": "matmuls"}, {"remat": "full", "scan": True}):
        assert distance(model_gradients(Execution(MIXED, **how)), plain) < 1e-3


def test_flax_layers_can_be_given_the_dtype():
    execution = dataclasses.replace(Execution(MIXED), remat="full")
    assert (execution.precision, execution.dtype) == (MIXED, "float32")
    assert (
        nn.Dense(2, dtype=execution.dtype).init_with_output(jax.random.key(0), IMAGES)[0].dtype == "float32"
    )
    assert dataclasses.replace(execution, dtype="bfloat16") == Execution("bfloat16", remat="full")


@pytest.mark.parametrize("mesh", [{}, {"mesh.fsdp": 2, "mesh.tensor": 2}])
def test_eight_devices_match_one(mesh):
    one = learners.loss_and_gradients(learners.learner(KEYS))
    eight = learners.loss_and_gradients(learners.learner(KEYS | mesh, devices=8))
    # Another order of summing can move an operand across a rounding boundary, but that is rare.
    assert eight[0] == pytest.approx(one[0], rel=1e-4) and distance(eight[1], one[1]) < 1e-3


def test_data_parallel_devices_exchange_only_sums():
    text = learners.learner(KEYS, devices=8).step.lower().compile().as_text()
    assert "all-reduce" in text and not re.search("all-gather|all-to-all", text)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_it_lowers_for_accelerators(platform, monkeypatch):
    learner = learners.learner(KEYS | {"model.pool": "mean"}, devices=8)
    operations = lowering.operations(lowering.lower_for(platform, learner, monkeypatch).compiler_ir())
    types = [
        tuple(str(value.type.element_type) for value in (*operation.operands, *operation.results))
        for operation in operations
        if operation.name == "stablehlo.dot_general"
    ]
    # Each block has eight matmuls, with two gradients each. The pixels need no gradient.
    assert types.count(("bf16", "bf16", "f32")) == 2 * 8 * 3 + 2
    assert types.count(("f32", "f32", "f32")) == 3  # The head's.


@pytest.mark.skipif(not precision.cpu_multiplies_bfloat16(), reason="this processor has no bfloat16")
def test_the_cpu_compiler_widens_no_matmul():
    """If it does, the results are the same and the speed is lost."""
    sizes = {
        "image_size": 32,
        "model.width": 64,
        "model.mlp_dim": 128,
        "model.depth": 1,
        "model.pool": "mean",
    }
    text = learners.learner(KEYS | sizes).step.lower().compile().as_text()
    types = dict(re.findall(r"%([\w.-]+) = (\w+)\[", text))
    assert [types[name] for name in re.findall(r" dot\(%([\w.-]+),", text)].count("bf16") == 8 * 3 + 2


def test_onnx_export_computes_it_in_float32():
    def layer(x):
        tokens = Execution(MIXED).matmul(x.reshape(len(x), -1, 4), jnp.eye(4)[::-1])
        return [rounded_attention(tokens, tokens, tokens, 2)]

    theirs, ours = exported(layer)
    assert distance(theirs(ONNX_IMAGES), ours(ONNX_IMAGES)) < 0.01


@pytest.mark.parametrize(
    ("platform", "capability", "has_bfloat16", "auto", "fastest"),
    [
        ("cpu", None, True, "float32", MIXED),
        ("cpu", None, False, "float32", "float32"),
        ("tpu", None, True, "bfloat16", "bfloat16"),
        ("gpu", "9.0", False, "bfloat16", "bfloat16"),
        ("gpu", "7.5", True, "float32", "float32"),
    ],
)
def test_what_auto_and_fastest_choose(platform, capability, has_bfloat16, auto, fastest, processor):
    processor(has_bfloat16)
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    chosen = [precision.choose_dtype(name, device) for name in ("auto", "fastest", "float32", MIXED)]
    assert chosen == [auto, fastest, "float32", MIXED]


def test_the_instructions_are_found_as_linux_lists_them():
    try:
        with open("/proc/cpuinfo") as file:
            listed = set(file.read().split())
    except FileNotFoundError:
        pytest.skip("not Linux")
    if "avx512_bf16" in listed and "AVX512BF16" not in precision._cpu_features():
        pytest.skip("this NumPy is too old to tell")
    assert precision.cpu_multiplies_bfloat16() == bool(listed & {"avx512_bf16", "bf16"})


def test_a_plan_for_a_tpu_takes_bfloat16(capsys, processor, monkeypatch):
    processor(True)
    for module in (plan, slices):
        monkeypatch.setattr(module, "has_compiler", lambda: False)
    flags = ["--config=benchmark:model=Ti/16", "--config.model.depth=1", "--config.execution.dtype=fastest"]
    assert cli.main(["plan", "--json", "--tpu=v3-8", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["dtype"] == "bfloat16"


def test_hosts_with_different_processors_agree_on_float32(processor, monkeypatch):
    processor(True)
    config = learners.small({"execution.dtype": "fastest"})
    step = experiment.abstract_run(config, jax.devices()[:1])
    for other in (MIXED, "float32"):
        monkeypatch.setattr(hosts, "gather", lambda own, other=other: [own, other])
        chosen = build_run(step.recipe, step.task, step.learner.mesh, verify=True).task.execution
        assert chosen.precision == other


def test_predict_and_embed_offer_it(tmp_path, processor, capsys):
    processor(True)
    spec = ModelSpec(width=16, depth=2, mlp_dim=16, num_heads=2, patch_size=4)
    shapes = jax.eval_shape(Classifier(spec, 3).init, jax.random.key(0), np.zeros((1, 8, 8, 3)))
    loaded = weights.Weights(spec, randomised(shapes)["params"], Preprocessing((8, 8)))
    folder, photo = weights.export(loaded, "hf", tmp_path / "hf"), tmp_path / "photo.png"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)).save(photo)

    def outputs(*flags):
        common = [f"--weights={folder}", "--json", *flags, str(photo)]
        assert cli.main(["embed", f"--out={tmp_path}/f.npz", "--overwrite", *common]) == 0
        capsys.readouterr()
        assert cli.main(["predict", *common]) == 0
        top = json.loads(capsys.readouterr().out)[0]["top"]
        return np.load(tmp_path / "f.npz")["features"], [entry["probability"] for entry in top]

    exact, quick = outputs(), outputs("--dtype=fastest")
    assert all(0 < distance(ours, theirs) < 0.02 for ours, theirs in zip(quick, exact, strict=True))
    assert vit_jax.load(folder, dtype="fastest").at_size(12).dtype == MIXED
    assert vit_jax.load(folder, dtype="bfloat16").features(photo, "block_0").dtype == np.float32
    with pytest.raises(UserError, match="bfloat16_matmul"):
        vit_jax.load(folder, dtype="bfloat16_matmuls")
