"""RandAugment's operations on one uint8 [H, W, C] image, which run under `compiled`. Each follows Pillow's.

XLA computes a cheap value again wherever it is used, even for every pixel, unless the value is `_stored`.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tensorflow.compiler.tf2xla.python import xla

from vit_jax.data.libraries import tf

Tensor = Any


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    _start_compiler()
    return tf.function(function, jit_compile=True, autograph=False)


@functools.cache
def _start_compiler() -> None:
    """TensorFlow's XLA reads XLA_FLAGS once, and ends the process if it has a flag that only JAX's knows."""
    flags = os.environ.get("XLA_FLAGS")
    # Each core has images of its own. Sharing out an image's loops would only make idle threads spin.
    os.environ["XLA_FLAGS"] = "--xla_disable_hlo_passes=cpu-parallel-task-assigner"
    try:
        with tf.init_scope(), tf.device("CPU"):
            tf.function(lambda x: x + 1, jit_compile=True, autograph=False)(tf.constant(0))
    finally:
        del os.environ["XLA_FLAGS"]
        if flags is not None:
            os.environ["XLA_FLAGS"] = flags


def _stored(value: Tensor) -> Tensor:
    return xla.optimization_barrier(value)[0]


def _floats(image: Tensor) -> Tensor:
    return tf.cast(image, tf.float32)


def _rows_of(image: Tensor) -> Tensor:
    return tf.reshape(image, [image.shape[0], -1])


def _truncated(values: Tensor) -> Tensor:
    """XLA's own conversion is not vectorised. Adding 1.5 * 2²³ leaves a whole number in the lowest bits."""
    offset = np.float32(1.5 * 2**23)
    whole = tf.bitcast(tf.floor(values) + offset, tf.int32) - offset.view(np.int32)
    return tf.cast(tf.clip_by_value(whole, 0, 255), tf.uint8)


def _blend(other: Tensor, image: Tensor, factor: Tensor) -> Tensor:
    return _truncated(other + factor * (_floats(image) - other))


def _on_rows(function: Callable[[Tensor], Tensor], image: Tensor) -> Tensor:
    """A loop whose innermost axis is the channels is several times slower."""
    return tf.reshape(_stored(function(_stored(_rows_of(image)))), image.shape)


def posterise(image: Tensor, bits: Tensor) -> Tensor:
    mask = tf.bitwise.left_shift(255, 8 - tf.cast(bits, tf.int32)) % 256
    return tf.bitwise.bitwise_and(image, tf.cast(mask, tf.uint8))


def solarise(image: Tensor, threshold: Tensor) -> Tensor:
    is_bright = tf.cast(image, tf.int16) >= tf.cast(threshold, tf.int16)
    return tf.bitwise.bitwise_xor(image, tf.cast(is_bright, tf.uint8) * 255)


def solarise_add(image: Tensor, addition: Tensor) -> Tensor:
    """Brightens the pixels below 128."""
    return _on_rows(lambda rows: _truncated(_floats(rows) + _floats(rows < 128) * tf.floor(addition)), image)


def brightness(image: Tensor, factor: Tensor) -> Tensor:
    return _on_rows(lambda rows: _truncated(_floats(rows) * factor), image)


def _luma(image: Tensor) -> Tensor:
    """Rounded, as uint8 [H, W, 1]."""
    channels = image.shape[2]
    weights = [0.299, 0.587, 0.114] if channels == 3 else [1 / channels] * channels
    total = sum(weight * _floats(image[..., i]) for i, weight in enumerate(weights))
    return _stored(_truncated(total + 0.5))[..., None]


def autocontrast(image: Tensor) -> Tensor:
    rows = _rows_of(image)
    low, high = (
        _floats(extreme(tf.reshape(_stored(extreme(rows, 0)), image.shape[1:]), 0))
        for extreme in (tf.reduce_min, tf.reduce_max)
    )
    scale = tf.where(high > low, 255 / tf.maximum(high - low, 1), 1)
    # The thousandth is so that the brightest is not truncated to 254.
    offset = tf.where(high > low, 1e-3 - low * scale, 0)
    # Repeated along a row, because broadcasting over a short last axis is many times slower.
    scale, offset = (_stored(tf.tile(each, [image.shape[1]])) for each in (scale, offset))
    return _on_rows(lambda rows: _truncated(_floats(rows) * scale + offset), image)


def equalise(image: Tensor) -> Tensor:
    _, width, channels = image.shape
    bins = tf.cast(_rows_of(image), tf.int32) + np.tile(256 * np.arange(channels, dtype=np.int32), width)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(bins), bins, 256 * channels)
    counts, levels = tf.reshape(counts, [channels, 256]), tf.range(256)
    brightest = tf.reduce_max(tf.where(counts > 0, levels, 0), axis=1, keepdims=True)
    step = tf.reduce_sum(tf.where(levels < brightest, counts, 0), axis=1, keepdims=True) // 255
    table = tf.minimum((tf.cumsum(counts, axis=1, exclusive=True) + step // 2) // tf.maximum(step, 1), 255)
    table = tf.reshape(tf.cast(tf.where(step > 0, table, levels), tf.uint8), [-1])
    return tf.reshape(_stored(tf.gather(_stored(table), bins)), image.shape)


def contrast(image: Tensor, factor: Tensor) -> Tensor:
    columns = tf.reduce_sum(tf.cast(_luma(image)[..., 0], tf.int32), 0)
    mean = tf.reduce_mean(_floats(columns)) / image.shape[0]
    return _on_rows(lambda rows: _blend(_stored(tf.floor(mean + 0.5)), rows, factor), image)


def colour(image: Tensor, factor: Tensor) -> Tensor:
    return _blend(_floats(_luma(image)), image, factor)


def sharpness(image: Tensor, factor: Tensor) -> Tensor:
    """Blends with Pillow's SMOOTH filter, which leaves the border alone."""
    height, width, channels = image.shape
    if min(height, width) < 3:
        return image
    rows = _rows_of(image)
    wide = tf.cast(rows, tf.int16)
    columns = _stored(wide[:-2] + wide[1:-1] + wide[2:])
    box = columns[:, : -2 * channels] + columns[:, channels:-channels] + columns[:, 2 * channels :]
    centre = rows[1:-1, channels:-channels]
    smooth = tf.floor((_floats(box) + 4 * _floats(centre)) * (1 / 13) + 0.5)
    inside = _stored(_blend(smooth, centre, factor))
    return tf.reshape(xla.dynamic_update_slice(rows, inside, [1, channels]), image.shape)


def affine(image: Tensor, matrix: Sequence[Tensor], fill: Sequence[int], smooth: bool) -> Tensor:
    """Output (x, y) shows input (a x + b y + c, d x + e y + f), with pixel centres at halves, as Pillow's."""
    height, width, channels = image.shape
    a, b, c, d, e, f = map(_floats, matrix)
    c, f = c + (a + b - 1) / 2, f + (d + e - 1) / 2  # For pixel centres at whole numbers.
    a, b, c, d, e, f = tf.unstack(_stored(tf.stack([a, b, c, d, e, f])))
    if not smooth and all(isinstance(matrix[i], int) and matrix[i] == (i in (0, 4)) for i in (0, 1, 3, 4)):
        return _shifted(image, _nearest(f), _nearest(c), fill)
    x, y = _floats(tf.range(width)), _floats(tf.range(height))[:, None]
    across, down = a * x + b * y + c, d * x + e * y + f
    colours = np.resize(np.array(fill, np.uint8), (1, channels))
    pixels = _stored(tf.concat([tf.reshape(image, [-1, channels]), colours], 0))

    def at(row: Tensor, column: Tensor) -> Tensor:
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        return tf.gather(pixels, _stored(tf.where(inside, row * width + column, height * width)))

    if not smooth:
        return at(_nearest(down), _nearest(across))
    top, left = (tf.cast(tf.floor(value), tf.int32) for value in (down, across))
    lower, further = (_stored(value - tf.floor(value))[..., None] for value in (down, across))
    upper_row, lower_row = (
        (1 - further) * _floats(at(row, left)) + further * _floats(at(row, left + 1))
        for row in (top, top + 1)
    )
    return _truncated((1 - lower) * upper_row + lower * lower_row + 0.01)


def _nearest(position: Tensor) -> Tensor:
    return tf.cast(tf.floor(position + 0.5), tf.int32)


def _shifted(image: Tensor, down: Tensor, across: Tensor, fill: Sequence[int]) -> Tensor:
    """Output (y, x) shows input (y + down, x + across). That is one stretch of the image's memory."""
    height, width, channels = image.shape
    size = height * width * channels
    flat = tf.reshape(image, [size])
    start = (down * width + across) * channels % size
    # With `tf.slice`, the start would count as a constant, and every image would be compiled for.
    moved = xla.dynamic_slice(_stored(tf.concat([flat, flat], 0)), [start], [size])
    row, column = tf.range(height) + down, tf.range(width * channels) // channels + across
    inside = ((row >= 0) & (row < height))[:, None] & _stored((column >= 0) & (column < width))
    colours = np.resize(np.array(fill, np.uint8), width * channels)
    return tf.reshape(tf.where(inside, tf.reshape(moved, [height, -1]), colours), image.shape)


def rotation(degrees: Tensor, height: int, width: int) -> tuple[Tensor, ...]:
    """The `affine` matrix that turns an image anticlockwise about its centre."""
    radians = _floats(degrees) * (np.pi / 180)
    cos, sin = tf.cos(radians), tf.sin(radians)
    x, y = width / 2, height / 2
    return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y


def cutout(image: Tensor, centre: Tensor, reach: Tensor, fill: Sequence[int]) -> Tensor:
    """Fills the square that reaches `reach` pixels each way from (row, column) `centre`."""
    height, width, channels = image.shape
    down, across = tf.range(height) - centre[0], tf.range(width * channels) // channels - centre[1]
    inside = ((down >= -reach) & (down < reach))[:, None] & (across >= -reach) & (across < reach)
    colours = np.resize(np.array(fill, np.uint8), width * channels)
    return tf.reshape(tf.where(inside, colours, _rows_of(image)), image.shape)
