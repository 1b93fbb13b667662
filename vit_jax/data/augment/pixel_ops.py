"""RandAugment's operations in TensorFlow, on one uint8 [H, W, C] image. Each follows Pillow's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vit_jax.data.libraries import tf

Tensor = Any


def floats(image: Tensor) -> Tensor:
    return tf.cast(image, tf.float32)


def truncated(values: Tensor) -> Tensor:
    return tf.cast(tf.clip_by_value(values, 0.0, 255.0), tf.uint8)


def by_rows(image: Tensor, per_channel: Tensor) -> Tensor:
    """Repeats [C] along a row, for [H, W * C]: broadcasting over a short last axis is many times slower."""
    return tf.tile(per_channel, [image.shape[1]])


def rows_of(image: Tensor) -> Tensor:
    return tf.reshape(image, [image.shape[0], -1])


def _luma(image: Tensor) -> Tensor:
    """Rounded, as float32 [H * W, 1]."""
    channels = image.shape[2]
    weights = np.array([0.299, 0.587, 0.114] if channels == 3 else [1 / channels] * channels, np.float32)
    return tf.floor(tf.matmul(tf.reshape(floats(image), [-1, channels]), weights[:, None]) + 0.5)


def blend(other: Tensor, image: Tensor, factor: Tensor) -> Tensor:
    return truncated(other + factor * (floats(image) - other))


def posterise(image: Tensor, bits: Tensor) -> Tensor:
    mask = tf.bitwise.left_shift(255, 8 - tf.cast(bits, tf.int32)) % 256
    return tf.bitwise.bitwise_and(image, tf.cast(mask, tf.uint8))


def solarise(image: Tensor, threshold: Tensor) -> Tensor:
    is_bright = tf.cast(image, tf.int16) >= tf.cast(threshold, tf.int16)
    return tf.bitwise.bitwise_xor(image, tf.cast(is_bright, tf.uint8) * 255)


def solarise_add(image: Tensor, addition: Tensor) -> Tensor:
    """Brightens the pixels below 128."""
    return truncated(floats(image) + floats(image < 128) * tf.floor(floats(addition)))


def stretch(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the offset that take each channel's extremes to 0 and 255."""
    scale = tf.where(high > low, 255 / tf.maximum(high - low, 1), 1)
    # The thousandth is so that the brightest is not truncated to 254.
    return scale, tf.where(high > low, 1e-3 - low * scale, 0)


def autocontrast(image: Tensor) -> Tensor:
    rows = floats(rows_of(image))
    low = tf.reduce_min(tf.reshape(tf.reduce_min(rows, 0), image.shape[1:]), 0)
    high = tf.reduce_max(tf.reshape(tf.reduce_max(rows, 0), image.shape[1:]), 0)
    scale, offset = stretch(low, high)
    return tf.reshape(truncated(rows * by_rows(image, scale) + by_rows(image, offset)), image.shape)


def equalise(image: Tensor) -> Tensor:
    channels = image.shape[2]
    bins = tf.cast(rows_of(image), tf.int32) + by_rows(image, tf.range(channels) * 256)
    counts = tf.raw_ops.Bincount(arr=bins, size=channels * 256, weights=tf.zeros([0], tf.int32))
    return tf.reshape(tf.gather(equalising_table(tf.reshape(counts, [channels, 256])), bins), image.shape)


def equalising_table(counts: Tensor) -> Tensor:
    """uint8 [C * 256], from the histograms [C, 256]."""
    levels = tf.range(256)
    brightest = tf.reduce_max(tf.where(counts > 0, levels, 0), axis=1, keepdims=True)
    step = tf.reduce_sum(tf.where(levels < brightest, counts, 0), axis=1, keepdims=True) // 255
    table = tf.minimum((tf.cumsum(counts, axis=1, exclusive=True) + step // 2) // tf.maximum(step, 1), 255)
    return tf.reshape(tf.cast(tf.where(step > 0, table, levels), tf.uint8), [-1])


def brightness(image: Tensor, factor: Tensor) -> Tensor:
    return truncated(floats(image) * factor)


def contrast(image: Tensor, factor: Tensor) -> Tensor:
    return blend(tf.floor(tf.reduce_mean(_luma(image)) + 0.5), image, factor)


def colour(image: Tensor, factor: Tensor) -> Tensor:
    grey = tf.matmul(_luma(image), tf.ones([1, image.shape[2]]))
    return blend(tf.reshape(grey, image.shape), image, factor)


def sharpness(image: Tensor, factor: Tensor) -> Tensor:
    """Blends with Pillow's SMOOTH filter, which leaves the border alone."""
    height, width, channels = image.shape
    if min(height, width) < 3:
        return image
    rows = floats(rows_of(image))
    columns = rows[:-2] + rows[1:-1] + rows[2:]
    box = columns[:, : -2 * channels] + columns[:, channels:-channels] + columns[:, 2 * channels :]
    centre = rows[1:-1, channels:-channels]
    smooth = tf.floor((box + 4 * centre) / 13 + 0.5)
    change = tf.pad((factor - 1) * (centre - smooth), [[1, 1], [channels, channels]])
    return tf.reshape(truncated(rows + change), image.shape)


def between_indices(matrix: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """An `affine` matrix, for pixel centres at whole numbers."""
    a, b, c, d, e, f = (floats(value) for value in matrix)
    return a, b, c + (a + b - 1) / 2, d, e, f + (d + e - 1) / 2


def affine(image: Tensor, matrix: Sequence[Tensor], fill: Sequence[int], smooth: bool) -> Tensor:
    """Output (x, y) shows input (a x + b y + c, d x + e y + f), with pixel centres at halves, as Pillow's."""
    transform = tf.stack([*between_indices(matrix), 0.0, 0.0])

    def warp(pixels: Tensor, value: int) -> Tensor:
        warped = tf.raw_ops.ImageProjectiveTransformV3(
            images=floats(pixels[None]) if smooth else pixels[None],
            transforms=transform[None],
            output_shape=image.shape[:2],
            fill_value=float(value),
            interpolation="BILINEAR" if smooth else "NEAREST",
        )[0]
        return tf.cast(warped + 0.01, tf.uint8) if smooth else warped

    height, width, channels = image.shape
    if not smooth and channels > 1:  # The kernel works out the source again for every channel.
        sources = warp(tf.reshape(tf.range(height * width), [height, width, 1]), -1)[..., 0]
        colours = np.resize(np.array(fill, np.uint8), (1, channels))
        return tf.gather(tf.concat([colours, tf.reshape(image, [-1, channels])], 0), sources + 1)
    if len(set(fill)) == 1:
        return warp(image, fill[0])
    return tf.concat([warp(image[..., i : i + 1], value) for i, value in enumerate(fill)], axis=2)


def rotation(degrees: Tensor, height: int, width: int) -> tuple[Tensor, ...]:
    """The `affine` matrix that turns an image anticlockwise about its centre."""
    radians = floats(degrees) * (np.pi / 180)
    cos, sin = tf.cos(radians), tf.sin(radians)
    x, y = width / 2, height / 2
    return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y


def cutout(image: Tensor, centre: Tensor, reach: Tensor, fill: Sequence[int]) -> Tensor:
    """Fills the square that reaches `reach` pixels each way from (row, column) `centre`."""
    height, width, channels = image.shape
    down, across = tf.range(height) - centre[0], tf.range(width * channels) // channels - centre[1]
    inside = ((down >= -reach) & (down < reach))[:, None] & (across >= -reach) & (across < reach)
    colours = np.resize(np.array(fill, np.uint8), width * channels)
    return tf.reshape(tf.where(inside, colours, rows_of(image)), image.shape)
