"""The Pallas kernels, interpreted, against attention and its derivative written out in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from tests.models.variants import VARIANTS
from tests.trees import assert_close, randomised
from vit_jax.models import Classifier, Execution, kernels, model_spec
from vit_jax.models.execution import MESH_AXES
from vit_jax.models.kernels.tiling import LANES, choose_tiling


def random_problem(batch, tokens, width, dtype="float32"):
    rng = np.random.default_rng(0)
    draw = lambda *shape: rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))  # noqa: E731
    *inputs, d_out = (draw(batch, tokens, width) for _ in range(4))
    return inputs, [draw(width) for _ in range(3)], d_out


def from_formula(inputs, biases, d_out, heads):
    """The output and its pulled-back `d_out`, in float64, a head at a time."""
    q, k, v = (np.float64(x + bias) for x, bias in zip(inputs, biases, strict=True))
    out, dq, dk, dv = (np.zeros_like(q) for _ in range(4))
    dim = q.shape[-1] // heads
    for image, head in np.ndindex(len(q), heads):
        at = np.s_[image, :, head * dim : (head + 1) * dim]
        scores = q[at] @ k[at].T / np.sqrt(dim)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        out[at] = weights @ v[at]
        g = np.float64(d_out[at])
        d_scores = weights * (g @ v[at].T - (g * out[at]).sum(1, keepdims=True)) / np.sqrt(dim)
        dq[at], dk[at], dv[at] = d_scores @ k[at], d_scores.T @ q[at], weights.T @ g
    return out, ([dq, dk, dv], [x.sum((0, 1)) for x in (dq, dk, dv)])


def from_kernel(inputs, biases, d_out, heads, mesh=None):
    execution = Execution(attention="pallas", mesh=mesh)

    @jax.jit
    def run(inputs, biases, d_out):
        attend = functools.partial(kernels.fused_attention, num_heads=heads, execution=execution)
        out, pull_back = jax.vjp(attend, inputs, biases)
        return out, pull_back(d_out)

    return jax.tree.map(np.float64, run(inputs, biases, d_out))


@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "dim"),
    [
        (2, 50, 2, 32),  # Two images a step, narrower than a lane tile.
        (2, 197, 3, 64),  # Ends half way through a lane tile.
        (1, 257, 4, 80),  # Heads straddle lane tiles.
        (12, 14, 2, 64),  # Axial rows, packed six together.
        (1, 577, 2, 80),  # Padded heads, and blocks of queries with the last one ragged.
        pytest.param(2, 1370, 8, 64, marks=pytest.mark.slow),  # Groups of heads as well.
        pytest.param(1, 1370, 16, 80, marks=pytest.mark.slow),
        pytest.param(1, 512, 12, 32, marks=pytest.mark.slow),
        pytest.param(3, 5, 2, 8, marks=pytest.mark.slow),
    ],
)
def test_values_and_gradients(batch, tokens, heads, dim):
    problem = random_problem(batch, tokens, heads * dim)
    assert_close(from_kernel(*problem, heads), from_formula(*problem, heads), 2e-4)


def test_bfloat16_keeps_a_float32_softmax():
    inputs, biases, d_out = random_problem(1, 197, 128, "bfloat16")
    inputs[0] *= 8  # Scores in the hundreds, which bfloat16 would round by whole units.
    out, (gradients, _) = from_kernel(inputs, biases, d_out, 2)
    wanted_out, (wanted_gradients, _) = from_formula(inputs, biases, d_out, 2)
    for got, wanted in zip([out, *gradients], [wanted_out, *wanted_gradients], strict=True):
        assert np.linalg.norm(got - wanted) < 0.005 * np.linalg.norm(wanted)


@pytest.mark.parametrize(("batch", "heads"), [(4, 2), (3, 1)], ids=["divides", "does not divide"])
def test_on_a_mesh(batch, heads):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2, 2)), MESH_AXES)
    problem = random_problem(batch, 40, heads * 16)
    assert_close(from_kernel(*problem, heads, mesh), from_formula(*problem, heads), 2e-4)


def tiny(name, **changes):
    return model_spec(name, width=16, num_heads=2, mlp_dim=16, patch_size=4, **{"depth": 2, **changes})


IMAGES = np.random.default_rng(0).standard_normal((2, 12, 12, 3), np.float32)


def variables_of(spec):
    return randomised(jax.eval_shape(Classifier(spec, 3).init, jax.random.key(0), IMAGES))


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (tiny("B/16"), {}),
        (tiny("B/16", position="rotary", registers=2), {}),
        pytest.param(tiny("B/16", depth=3, **VARIANTS["dinov3"]), {"scan": True}, marks=pytest.mark.slow),
        pytest.param(tiny("B/16", depth=1, **VARIANTS["siglip"]), {}, marks=pytest.mark.slow),
        pytest.param(tiny("B/16", depth=3), {"scan": True, "remat": "full"}, marks=pytest.mark.slow),
        pytest.param(tiny("Axial-B/16", depth=1), {"remat": "matmuls"}, marks=pytest.mark.slow),
    ],
)
def test_a_model_has_the_same_gradients_on_either_path(spec, options):
    def loss_and_gradients(path):
        model = Classifier(spec, 3, Execution(attention=path, **options))
        traced = jax.jit(jax.value_and_grad(lambda v: jnp.sin(model.apply(v, IMAGES)).sum())).trace(variables)
        assert ("pallas_call" in str(traced.jaxpr)) == (path == "pallas")
        return traced.lower().compile()(variables)

    variables = variables_of(spec)
    assert_close(loss_and_gradients("pallas"), loss_and_gradients("plain"), 1e-4)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, {"mutable": ["attention_maps"]}),
        ({"position": "relative"}, {}),
        ({"attention_dropout": 0.1}, {"train": True}),
    ],
)
def test_what_a_kernel_cannot_do_takes_the_plain_path(changes, options):
    spec = tiny("B/16", **changes)
    model = Classifier(spec, 3, Execution(attention="pallas"))
    keys = jax.random.split(jax.random.key(0), 2)
    jaxpr = jax.make_jaxpr(lambda v: model.apply(v, IMAGES, keys=keys, **options))(variables_of(spec))
    assert "pallas_call" not in str(jaxpr)


def test_every_tiling_is_one_that_the_compiler_accepts():
    for tokens in (2, 50, 197, 384, 385, 577, 1370, 2048):
        for heads, dim in ((1, 8), (3, 64), (6, 64), (12, 32), (12, 64), (16, 80), (16, 104), (2, 128)):
            tiling = choose_tiling(6, tokens, heads, dim)
            assert 6 % tiling.images == 0 and heads % tiling.heads == 0
            assert tiling.heads == heads or tiling.width % LANES == 0
            assert tiling.queries == tokens or tiling.queries % LANES == 0
