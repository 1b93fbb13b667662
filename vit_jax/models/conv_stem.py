"""A few small convolutions before the patches, with which a ViT learns sooner from few images."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.errors import UserError
from vit_jax.models.execution import Execution

_WINDOW = np.indices((3, 3)).reshape(2, -1).T
_CORRELATION = 0.9  # In photos, of neighbouring pixels, and of one pixel's channels.
_VARIANCE_FLOOR = 0.005  # Fainter directions are mostly noise.


def whitening(channels: int) -> np.ndarray:
    """Turns a photo's 3x3 windows into uncorrelated features, as far as all photos are alike."""
    in_space = _CORRELATION ** np.linalg.norm(_WINDOW[:, None] - _WINDOW, axis=-1)
    in_colour = _CORRELATION + (1 - _CORRELATION) * np.eye(channels)
    variances, directions = np.linalg.eigh(np.kron(in_space, in_colour))
    # Turned back, since the directions themselves differ from one linear algebra library to the next.
    return (directions / np.sqrt(variances + _VARIANCE_FLOOR) @ directions.T).astype(np.float32)


class _Conv(nn.Module):
    """A 3x3 convolution as a matmul. It then has the run's precision, and a CPU's gradients are quicker."""

    width: int
    execution: Execution
    whitens: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        _, height, width, channels = x.shape
        init = nn.initializers.xavier_uniform(in_axis=(0, 1, 2), out_axis=3)
        kernel = self.param("kernel", init, (3, 3, channels, self.width)).reshape(-1, self.width)
        if self.whitens:
            kernel = whitening(channels) @ kernel
        padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        windows = [
            padded[:, down : down + height, across : across + width] for down, across in _WINDOW.tolist()
        ]
        return self.execution.matmul(jnp.concatenate(windows, axis=-1), kernel.astype(x.dtype))


def _max_pool(x: jax.Array) -> jax.Array:
    """`max` would look for its result among values that XLA has computed again, and divide by 0 matches."""
    rows, columns = x.shape[1] // 2, x.shape[2] // 2
    x = x[:, : 2 * rows, : 2 * columns].reshape(len(x), rows, 2, columns, 2, x.shape[-1])
    for axis in (2, 3):
        one, other = (jax.lax.index_in_dim(x, index, axis, keepdims=False) for index in (0, 1))
        x = jnp.where(one >= other, one, other)
    return x


class ConvStem(nn.Module):
    """Each layer convolves, halves the grid by its maxima, and applies BatchNorm and a ReLU."""

    widths: tuple[int, ...]
    execution: Execution

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        if min(images.shape[1:3]) < 2 ** len(self.widths):
            raise UserError(
                f"model.conv_stem halves a {images.shape[1]}x{images.shape[2]} input {len(self.widths)}"
                " times, which leaves nothing. Give it fewer layers, or raise image_size."
            )
        x = images.astype(self.execution.dtype)
        for index, width in enumerate(self.widths):
            x = _max_pool(_Conv(width, self.execution, whitens=index == 0, name=f"conv_{index}")(x))
            x = nn.relu(nn.BatchNorm(not train, momentum=0.9, dtype=x.dtype, name=f"norm_{index}")(x))
        return x
