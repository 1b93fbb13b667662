"""What users' own backbones are made of, translated and run by onnxruntime."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import traverse_util
from jax import lax

from tests.trees import randomised
from vit_jax import UserError
from vit_jax.weights.formats import onnx_graph

IMAGES = np.random.default_rng(0).normal(size=(3, 6, 5, 4)).astype(np.float32)
ROWS, COLUMNS = np.array([[4, 0], [-1, 2]]), np.array([1, 3])


def tokens(x):
    return x.reshape(len(x), -1, x.shape[-1])


def margins(rows, columns):
    return (0, 0), rows, columns, (0, 0)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.Dense(4)(nn.LayerNorm()(x)), None


def scanned_blocks(x):
    stack = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
    return stack()(x, None)[0]


def recurrence(x, reverse):
    def step(carry, row):
        state, count = carry
        return (jnp.tanh(state + row * x[:, 0]), count + 1), state * lax.dynamic_slice_in_dim(x, count, 1, 1)[
            :, 0
        ]

    (last, _), states = lax.scan(step, (jnp.zeros_like(x[:, 0]), 0), x.swapaxes(0, 1), reverse=reverse)
    return states.swapaxes(0, 1) + last[:, None]


def flipped_too(x):
    first, second = jnp.split(jnp.tanh(jnp.concatenate([x, x[:, :, ::-1]])), 2)
    return first - 2 * second


# Each gives a list of arrays, so that one compilation and one session serve several operations.
CASES = {
    "convolutions": lambda x: [
        nn.Conv(3, (3, 2), strides=(2, 1))(x),
        nn.Conv(3, (2, 2), kernel_dilation=2, padding="VALID")(x),
        nn.Conv(6, (3, 3), feature_group_count=2, padding="CIRCULAR")(x),
        nn.Conv(4, (3, 3), feature_group_count=4, padding="REFLECT")(x),
        nn.Conv(2, (2, 2), padding=((-1, 3), (0, -1)))(x),
        nn.Conv(3, (3,), padding="CAUSAL")(tokens(x)),
        nn.Conv(3, (3,), strides=2)(x),
        nn.Conv(2, (2, 2, 2))(x[..., None]),
    ],
    "transposed convolutions": lambda x: [
        nn.ConvTranspose(3, (3, 2), strides=(2, 3))(x),
        nn.ConvTranspose(3, (2, 3), strides=(3, 2), padding="VALID", transpose_kernel=True)(x),
        nn.ConvTranspose(2, (3,), strides=(2,), kernel_dilation=(2,))(tokens(x)),
        nn.Conv(4, (3, 3), strides=(1, 2), input_dilation=2, feature_group_count=2, padding=1)(x),
    ],
    "pooling": lambda x: [
        nn.max_pool(x, (3, 2), (2, 2), "SAME"),
        nn.max_pool(tokens(x), (4,), (3,)),
        nn.max_pool(x, (1, 2), (1, 2)),
        nn.max_pool(x, (1, 1), (2, 2)),
        nn.pooling.min_pool(x, (2, 2)),
        nn.avg_pool(x, (2, 2), (2, 2)),
        nn.avg_pool(x, (3, 3), padding="SAME"),
        nn.avg_pool(x, (3, 3), (2, 2), "SAME", count_include_pad=False),
        nn.avg_pool(x, (2, 2), padding=((2, 0), (0, 3))),
        lax.reduce_window(x, 0.0, lax.add, (1, 1, 1, 3), (1, 1, 1, 1), "SAME"),
    ],
    "norms": lambda x: [
        nn.LayerNorm()(x),
        nn.RMSNorm()(x),
        nn.GroupNorm(2)(x),
        nn.InstanceNorm()(x),
        nn.BatchNorm(use_running_average=True)(x),
        *(jnp.linalg.norm(x, order, axis=-1) for order in (None, 1, np.inf)),
        jnp.linalg.norm(x, axis=(1, 2)),
        x.std(1),
    ],
    "what is almost a fused function": lambda x: [
        nn.LayerNorm(epsilon=0.5)(x),
        nn.LayerNorm(epsilon=abs(x).max() * 0 + 0.5)(x),
        nn.LayerNorm(reduction_axes=2)(x),
        nn.LayerNorm(feature_axes=1)(x[:, :4]),
        nn.LayerNorm(use_bias=False)(x),
        nn.softmax(x[:, :4], 1),
        nn.softmax(x, where=x > -1),
        0.5 * x * lax.erfc(-x * np.float32(0.6)),
        0.5 * x * lax.erfc(-jnp.sin(x) * np.float32(0.5**0.5)),
    ],
    "attention": lambda x: [
        nn.MultiHeadDotProductAttention(2)(tokens(x)),
        nn.MultiHeadDotProductAttention(2, qkv_features=16, normalize_qk=True)(
            x, mask=nn.make_causal_mask(x[..., 0])
        ),
        jax.nn.dot_product_attention(x, x, x),
        jax.nn.dot_product_attention(x, x[:, :, :1], x[:, :, 1:2], is_causal=True),
        jax.nn.dot_product_attention(x, x, x, bias=x[:, :1, :1, :1], local_window_size=1),
        jnp.einsum("bhwc,bgwd->bdhg", x, x),
        jnp.einsum("bhwc,bhwc,w->b", x, x, np.arange(5.0) / 50),
    ],
    "activations": lambda x: [
        *(
            f(3 * x)
            for f in (nn.relu, nn.relu6, nn.gelu, nn.silu, nn.softplus, nn.elu, nn.leaky_relu, nn.selu)
        ),
        *(f(3 * x) for f in (nn.hard_swish, jax.nn.mish, nn.celu, nn.glu, nn.log_sigmoid, nn.hard_tanh)),
        *(f(x) for f in (nn.softmax, nn.log_softmax, nn.PReLU(), nn.soft_sign)),
        nn.gelu(x, approximate=False),
        nn.softplus(200 * x) / 200,
        nn.logsumexp(x, -1),
    ],
    "arithmetic": lambda x: [
        *(f(x) for f in (jnp.abs, jnp.sin, jnp.cos, jnp.sign, jnp.floor, jnp.round, jnp.exp2, jnp.cbrt)),
        *(jnp.log(abs(x)), abs(x) ** 1.5, 2**x, x**3, (2 + abs(x)) ** -2, x % 0.7, x.astype(int) // 2),
        *(jnp.clip(x, -0.5, 1), lax.clamp(-1.0, x, 0.5), jnp.where(x > 0, x, 0.1), jnp.nan_to_num(x)),
        *(x < 0, x <= 1, x >= 1, x == x.max(1, keepdims=True), x.round() != 0, (x > 0) & ~(x > 1) | (x < -1)),
        *(jnp.where(x > 0, x > 1, x < -1), (x > 1).any(1), (x > -1).all(1), x.min(2), x.prod(3)),
        *(x.cumsum(1), x.argmax(1), x.argmin(2), *lax.top_k(x, 2), nn.one_hot(x.argmax(3), 4)),
    ],
    "rearranging": lambda x: [
        *(jnp.pad(x, margins((1, 2), (2, 0)), mode) for mode in ("constant", "edge", "reflect", "wrap")),
        lax.pad(x, 2.0, [(0, 0, 0), (-1, 3, 1), (1, 0, 2), (0, 0, 0)]),
        *(
            jnp.roll(x, (-2, 1), (1, 2)),
            *jnp.split(x, [1, 4], 1),
            *jnp.unstack(x, axis=3),
            jnp.stack([x, -x], 2),
        ),
        *(jnp.tile(x, (1, 2, 1, 3)), jnp.repeat(x, 2, 1), jnp.flip(x, (1, 3)), jnp.tril(x), flipped_too(x)),
        jnp.concatenate([jnp.tile(np.ones((1, 1, 4)), (len(x), 1, 1)), tokens(x), tokens(x)[:, :0]], 1),
    ],
    "indexing": lambda x: [
        *(x[:, -1], x[:, 1::2, ::-2], x[..., None, 1:3], x[:, ROWS], x[:, ROWS, COLUMNS], x[:, 1:4, COLUMNS]),
        x[:, ROWS, :, COLUMNS].transpose(2, 0, 1, 3),
        jnp.take(x, np.array([0, 9]), 2, fill_value=7),
        jnp.take(x, np.array([0, 9]), 2, mode="clip"),
        x[:, :1, :1] + nn.Embed(7, 4)(ROWS),
        nn.Embed(7, 2)(x.argmax(1)),
        jnp.take_along_axis(x, lax.top_k(x, 2)[1], 3),
        x[jnp.arange(len(x)), x[:, :, 0, 0].argmax(1)],
        jax.vmap(lambda image: lax.dynamic_slice(image, (image[0, 0].argmax(), 1, 0), (4, 2, 3)))(x),
        *(x.at[:, 0].set(1.0), x.at[:, 1:, 2].add(x[:, :5, 0]), x.at[..., :2].multiply(3)),
        lax.dynamic_update_slice_in_dim(x, x[:, :2], 5, 1),
    ],
    "resizing": lambda x: [
        jax.image.resize(x, (len(x), 4, 9, 4), method) for method in ("nearest", "bilinear", "bicubic")
    ],
    "control flow": lambda x: [
        nn.remat(Block)()(x)[0],
        scanned_blocks(x),
        recurrence(x, reverse=False),
        recurrence(x, reverse=True),
        lax.fori_loop(0, 3, lambda i, y: jnp.sin(y) + i, x),
        lax.map(jnp.tanh, x),
        lax.cond(True, jnp.sin, jnp.cos, x),
        lax.switch((x[0, 0, 0, 0] > 0) + 1, [jnp.sin, jnp.cos, jnp.tanh], x),
    ],
    "the rest": lambda x: [
        x - x.mean(0) + x[-1],
        x * jax.random.normal(jax.random.key(0), (4,)),
        nn.Dropout(0.5, deterministic=True)(x),
        (jnp.sort(x), x)[1],
    ],
}


class Net(nn.Module):
    function: object

    @nn.compact
    def __call__(self, x):
        return jnp.concatenate([y.reshape(len(x), -1).astype(np.float32) for y in self.function(x)], 1)


def exported(function):
    net = Net(function)
    variables = randomised(jax.eval_shape(net.init, jax.random.key(0), IMAGES))
    weights = {name: np.asarray(x) for name, x in traverse_util.flatten_dict(variables, sep="/").items()}

    def forward(flat, x):
        return net.apply(traverse_util.unflatten_dict(flat, sep="/"), x)

    graph = onnx_graph.translate(forward, weights, IMAGES.shape[1:], "x", "y")
    assert weights.keys() <= {tensor.name for tensor in graph.initializer}
    return runner(graph), lambda x: jax.jit(forward)(weights, x)


def runner(graph):
    opsets = [onnx.helper.make_opsetid("", onnx_graph.OPSET)]
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=opsets)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]


@pytest.mark.parametrize("name", CASES)
def test_agrees_at_two_batch_sizes(name):
    theirs, ours = exported(CASES[name])
    expected = np.asarray(ours(IMAGES))
    np.testing.assert_allclose(theirs(IMAGES), expected, rtol=1e-5, atol=2e-5)
    alone = ours(IMAGES[:1]) if name == "the rest" else expected[:1]  # Only there do examples interact.
    np.testing.assert_allclose(theirs(IMAGES[:1]), alone, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("count", [1, 3, 5])
def test_int8_products_are_those_of_the_rounded_numbers(count, outputs):
    """The first row and column are all at their largest, which saturates x86 without VNNI if anything can."""
    rng = np.random.default_rng(0)
    matrix, rows = (rng.normal(size=shape).astype(np.float32) for shape in ((65, outputs), (5, 65)))
    matrix[:, 0], rows[0], rows[1], rows[2] = 2, 3, 0, -abs(rows[2])
    graph = onnx_graph.translate(lambda w, x: x @ w["w"], {"w": matrix}, (65,), "x", "y", may_round=["w"])
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    rounded = stored["w/int8"] * stored["w/scales"]
    assert (abs(rounded - matrix) <= abs(matrix).max(0) / 126).all()
    for row, result in zip(rows[:count], runner(graph)(rows[:count]), strict=True):
        step = (max(row.max(), 0) - min(row.min(), 0)) / 255 or 1
        np.testing.assert_allclose(result, np.rint(row / step) * step @ rounded, rtol=1e-5, atol=1e-4)


def test_a_rounded_matrix_may_have_other_uses():
    def tied(weights, x):
        return lax.map(lambda each: each @ weights["w"] @ weights["w"].T, x.swapaxes(0, 1)).swapaxes(0, 1)

    weights = {"w": np.random.default_rng(0).normal(size=(4, 7)).astype(np.float32) / 3}
    graph = onnx_graph.translate(tied, weights, IMAGES.shape[1:], "x", "y", may_round=["w"])
    assert "w" not in {tensor.name for tensor in graph.initializer}
    np.testing.assert_allclose(runner(graph)(IMAGES), tied(weights, IMAGES), atol=0.1)


def test_bfloat16_layers_run_in_float32():
    theirs, ours = exported(lambda x: [nn.gelu(nn.Conv(3, (3, 3), dtype=jnp.bfloat16)(x))])
    np.testing.assert_allclose(theirs(IMAGES), ours(IMAGES), atol=0.05)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (jnp.sort, "JAX's sort in Net,"),
        (lambda x: lax.while_loop(lambda y: y.max() > 1, lambda y: y / 2, x), "JAX's while"),
        (lambda x: jnp.fft.fft(x).real, "FFT"),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "random numbers"),
        (lambda x: x.at[:, COLUMNS].set(0), "scatter"),
        (lambda x: x.at[:, 0].apply(jnp.sin), "scatter with a function"),
        (lambda x: x.astype(int) & 1, "and on the bits"),
        (lambda x: x / len(x) ** 0.5, "computed from the batch size"),
        (lambda x: x - x[len(x) // 2], "computed from the batch size"),
    ],
)
def test_what_cannot_be_translated_is_named(function, named):
    with pytest.raises(UserError, match=named):
        exported(lambda x: [function(x)])
