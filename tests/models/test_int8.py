"""Matmuls in int8, against plain loops, and weights that are rounded only once."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import learners
from tests.models.test_precision import IMAGES, distance, model_gradients, noise, value_and_gradients
from tests.models.test_transformers import build
from tests.speed import lowering
from tests.trees import assert_close
from vit_jax import experiment, precision
from vit_jax.forward import Program
from vit_jax.models import Execution, hoisting

KEYS = {"execution.dtype": "int8", "model.depth": 2}


@pytest.fixture(params=[False, True], ids=["float32", "bfloat16_matmul"])
def either_processor(request, monkeypatch):
    monkeypatch.setattr(precision, "cpu_multiplies_bfloat16", lambda: request.param)


def on_255_levels(vector):
    step = np.abs(vector).max() / 127
    return step * np.round(vector / step)


def on_its_own_range(vector):
    step = np.ptp([0, *vector]) / 255
    return step * np.round(vector / step)


def test_a_matmul_and_its_gradients_match_loops(either_processor):
    x, kernel, slope = noise((3, 11, 16), (16, 40), (3, 11, 40))
    x, kernel = (x + 2) * np.float32([[[1]], [[100]], [[0.01]]]), kernel * np.arange(1, 41, dtype=np.float32)
    value, of_x, of_kernel = value_and_gradients(Execution("int8").matmul, (x, kernel), slope)
    rounded = np.stack([on_255_levels(column) for column in kernel.T.astype(float)], axis=1)
    steps = np.abs(kernel).max(axis=0)
    for at in np.ndindex(3, 11):
        assert distance(value[at], on_its_own_range(x[at].astype(float)) @ rounded) < 1e-5
        assert distance(of_x[at], rounded @ (on_255_levels(slope[at] * steps) / steps)) < 1e-5
    assert distance(of_kernel, np.einsum("bti,bto->io", x, slope)) < (
        2**-7 if Execution("int8").rounds_operands else 1e-6
    )


def test_zeros_beside_an_outlier_add_no_error():
    x, kernel = np.zeros((1, 512), np.float32), np.ones((512, 1), np.float32)
    x[0, :2] = 200, -0.17  # As from a GELU.
    assert Execution("int8").matmul(x, kernel).item() == pytest.approx(200, abs=0.5)


def test_rows_and_columns_without_a_range_are_exact_and_what_is_not_finite_shows():
    x, kernel = np.float32([[0, 0], [3, 3], [np.nan, 1], [np.inf, 1]]), np.float32([[0, 2], [0, 2]])
    value, of_x, _ = value_and_gradients(Execution("int8").matmul, (x, kernel), np.zeros((4, 2), np.float32))
    assert_close(value[:2], np.float32([[0, 0], [0, 12]]))
    assert not np.isfinite(value[2:, 1]).any() and not of_x.any()


@pytest.mark.parametrize("changes", [{}, {"position": "rotary", "pool": "attention", "swiglu": True}])
def test_a_model_is_near_float32(changes, either_processor):
    exact, narrow = (model_gradients(Execution(dtype), depth=2, **changes) for dtype in ("float32", "int8"))
    assert 1e-3 < distance(narrow, exact) < 0.05


def test_remat_and_scan_give_the_same_gradients():
    plain = model_gradients(Execution("int8"))
    for how in ({"remat": "matmuls"}, {"remat": "full", "scan": True}):
        assert distance(model_gradients(Execution("int8", **how)), plain) < 5e-3


def test_the_rest_has_the_devices_fastest_precision(either_processor):
    execution = dataclasses.replace(Execution("int8"), remat="full")
    assert (execution.precision, execution.dtype) == ("int8", "float32")
    assert execution.rounds_operands == precision.cpu_multiplies_bfloat16()
    assert Execution("int8", traced_for="tpu").dtype == "bfloat16"


@pytest.mark.parametrize(("version", "is_told"), [((0, 10, 2), True), ((0, 12, 2), False)])
def test_a_cpu_says_if_its_jax_has_no_fast_kernel(version, is_told, monkeypatch, caplog):
    monkeypatch.setattr(jax, "__version_info__", version)
    precision._tell_that_int8_is_slow.cache_clear()
    with caplog.at_level("INFO"):
        assert precision.choose_dtype("int8") == precision.choose_dtype("int8") == "int8"
    assert caplog.text.count("saves no time") == is_told


def test_eight_devices_match_one():
    one = learners.loss_and_gradients(learners.learner(KEYS))
    eight = learners.loss_and_gradients(learners.learner(KEYS | {"mesh.fsdp": 2, "mesh.tensor": 2}, 8))
    # Another order of summing can move a value across a rounding boundary, but that is rare.
    assert eight[0] == pytest.approx(one[0], rel=1e-3) and distance(eight[1], one[1]) < 5e-3


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_accelerators_get_int8_for_two_of_three_products(platform, monkeypatch):
    monkeypatch.setattr(precision, "default_dtype", lambda device: "bfloat16")
    monkeypatch.setattr(precision, "cpu_multiplies_bfloat16", lambda: False)
    learner = experiment.abstract_run(learners.small(KEYS | {"model.pool": "mean"}), jax.devices()).learner
    operations = lowering.operations(lowering.lower_for(platform, learner, monkeypatch).compiler_ir())
    types = [
        tuple(str(value.type.element_type) for value in (*operation.operands, *operation.results))
        for operation in operations
        if operation.name == "stablehlo.dot_general"
    ]
    assert types.count(("i8", "i8", "i32")) == 2 * 6 * 2  # Two blocks of six layers.
    assert types.count(("f32", "f32", "f32")) == 3  # The head's.


@pytest.mark.parametrize(
    ("dtype", "stored", "kernels"), [("int8", "int8", 12), ("bfloat16_matmul", "bfloat16", 13)]
)
def test_inference_rounds_the_weights_apart_from_the_batches(dtype, stored, kernels):
    model, variables = build(execution=Execution(dtype), depth=2, pool="mean")
    whole = jax.jit(lambda variables, images: {"pooled": model.apply(variables, images).pooled})
    prepare, finish = hoisting.split(whole.trace(variables, IMAGES))
    prepared = jax.jit(prepare)(variables)
    assert sum(x.dtype == stored for x in prepared) == kernels  # The patches' kernel is never int8.
    spoilt = jax.tree_util.tree_map_with_path(
        lambda path, x: x * np.nan if "block" in str(path) and path[-1].key == "kernel" else x, variables
    )
    assert distance(jax.jit(finish)((spoilt, prepared), IMAGES), whole(variables, IMAGES)) < 1e-3


def test_a_program_prepares_again_only_for_other_weights():
    def function(variables, batch):
        doubled, of_batch = hoisting.once((2 * variables["w"], batch + 1))
        return doubled * of_batch

    program, variables = Program(function, ""), {"w": jnp.ones(2)}
    assert program(variables, jnp.ones(2)).tolist() == [4, 4]
    (first,) = program._prepared.values()
    assert program(dict(variables), jnp.zeros(2)).tolist() == [2, 2]
    assert [each is first for each in program._prepared.values()] == [True]
    variables["w"] = jnp.full(2, 5.0)
    assert program(variables, jnp.zeros((1, 2))).tolist() == [[10, 10]]
    assert program(variables, jnp.zeros(2)).tolist() == [10, 10]
