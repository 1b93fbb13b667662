"""The device's share of augmentation, in JAX, so that hosts only decode and crop and send uint8.

Each operation takes one image, float32 [H, W, C] in [0, 1], and follows Pillow's of the same name.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from vit_jax.data.specs import Augmentation, Preprocessing

_ERASE_AREA = (0.02, 1 / 3)
_ERASE_ASPECT = 1 / 0.3


def normalise(pixels: ArrayLike, preprocessing: Preprocessing) -> jax.Array:
    """uint8 [..., C] to the float32 that the model reads."""
    return _standardise(jnp.asarray(pixels, jnp.float32) / 255, preprocessing)


def _standardise(image: jax.Array, preprocessing: Preprocessing) -> jax.Array:
    return (image - np.array(preprocessing.mean, np.float32)) / np.array(preprocessing.std, np.float32)


def augment(
    keys: jax.Array, pixels: ArrayLike, augmentation: Augmentation, preprocessing: Preprocessing
) -> jax.Array:
    """uint8 [batch, H, W, C] to augmented, normalised float32. Each image depends on its own key alone."""
    one = functools.partial(_augment_one, augmentation=augmentation, preprocessing=preprocessing)
    return jax.vmap(one)(keys, jnp.asarray(pixels))


def _augment_one(
    key: jax.Array, pixels: jax.Array, augmentation: Augmentation, preprocessing: Preprocessing
) -> jax.Array:
    # One draw for everything: each call of the generator is a loop to compile and run.
    draws = jax.random.uniform(key, (19,))
    flips, jitters, greys, blurs, solarises, erases, sigma = (draws[index] for index in range(7))
    if augmentation.flip:
        pixels = jnp.where(flips < 0.5, pixels[:, ::-1], pixels)
    image = pixels.astype(jnp.float32) / 255
    if augmentation.jitter:
        strength = np.array(augmentation.jitter_strength, np.float32)
        neutral = np.array([1, 1, 1, 0], np.float32)
        low = np.maximum(neutral - strength, [0, 0, 0, -0.5])
        amounts = low + draws[7:11] * (neutral + strength - low)
        turns = jnp.sum(draws[11:15, None] > draws[11:15], axis=1)
        image = jnp.where(jitters < augmentation.jitter, jitter(image, amounts, turns), image)
    if augmentation.greyscale:
        image = jnp.where(greys < augmentation.greyscale, greyscale(image), image)
    if augmentation.blur:
        lowest, highest = augmentation.blur_sigma
        blurred = blur(image, lowest + sigma * (highest - lowest), highest)
        image = jnp.where(blurs < augmentation.blur, blurred, image)
    if augmentation.solarise:
        image = jnp.where(solarises < augmentation.solarise, solarise(image), image)
    image = _standardise(image, preprocessing)
    if augmentation.erase:
        noise = jax.random.normal(jax.random.fold_in(key, 1), image.shape)
        image = jnp.where((erases < augmentation.erase) & _erased(image.shape, draws[15:19]), noise, image)
    return image


def greyscale(image: jax.Array) -> jax.Array:
    """[H, W, 1]: the luma of RGB, or the mean of any other channels."""
    if image.shape[2] != 3:
        return image.mean(axis=2, keepdims=True)
    return 0.299 * image[..., :1] + 0.587 * image[..., 1:2] + 0.114 * image[..., 2:]


def enhance(image: jax.Array, brightness: ArrayLike, contrast: ArrayLike, saturation: ArrayLike) -> jax.Array:
    """Pillow's three blends (with black, the mean grey and each pixel's grey), of which one is not 1."""
    grey = greyscale(image)
    blended = brightness * contrast * saturation * image + (1 - saturation) * grey
    return jnp.clip(blended + (1 - contrast) * grey.mean(), 0, 1)


def shift_hue(image: jax.Array, shift: ArrayLike) -> jax.Array:
    """Turns the hue of HSV by `shift` of a circle. Only RGB has a hue."""
    if image.shape[2] != 3:
        return image
    red, green, blue = image[..., :1], image[..., 1:2], image[..., 2:]
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    sector = jnp.where(
        value == red,
        green - blue,
        jnp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    ) / jnp.maximum(chroma, 1e-8)
    angle = sector + 6 * shift + np.array([5, 3, 1], np.float32)
    angle -= 6 * jnp.floor(angle / 6)
    return value - chroma * jnp.clip(jnp.minimum(angle, 4 - angle), 0, 1)


def jitter(image: jax.Array, amounts: jax.Array, turns: jax.Array) -> jax.Array:
    """Changes brightness, contrast, saturation and hue by `amounts`, each in its turn from 0 to 3.

    Every image has its own order, and a batch runs all branches. So the costly hue runs once, with three
    places before it and three after for the blends; an empty place blends by 1.
    """
    places = turns[:3] - turns[3]
    if image.shape[2] != 3:
        places = jnp.sum(turns[:3, None] > turns[:3], axis=1) + 1
    for place in range(-3 if image.shape[2] == 3 else 1, 4):
        if place == 0:
            image = shift_hue(image, amounts[3])
        else:
            factors = jnp.where(places == place, amounts[:3], 1.0)
            image = enhance(image, factors[0], factors[1], factors[2])
    return image


def blur(image: jax.Array, sigma: ArrayLike, max_sigma: float) -> jax.Array:
    """A Gaussian that repeats the edge pixels, as two matrix products, which every device is good at."""
    radius = math.ceil(3 * max_sigma)
    offsets = np.arange(-radius, radius + 1)
    taps = jax.nn.softmax(-0.5 * jnp.square(offsets / jnp.asarray(sigma)))

    def matrix(length: int) -> jax.Array:
        sources = jnp.clip(jnp.arange(length) + offsets[:, None], 0, length - 1)
        return jnp.einsum("t,tij->ij", taps, jax.nn.one_hot(sources, length), precision="high")

    image = jnp.einsum("ih,hwc->iwc", matrix(image.shape[0]), image, precision="high")
    return jnp.einsum("jw,hwc->hjc", matrix(image.shape[1]), image, precision="high")


def solarise(image: jax.Array) -> jax.Array:
    return jnp.where(image >= 0.5, 1 - image, image)


def _erased(shape: tuple[int, ...], draws: jax.Array) -> jax.Array:
    """[H, W, 1]: a rectangle of random area, aspect ratio and place, as in Random Erasing."""
    height, width = shape[:2]
    area = height * width * (_ERASE_AREA[0] + draws[0] * (_ERASE_AREA[1] - _ERASE_AREA[0]))
    aspect = _ERASE_ASPECT ** (2 * draws[1] - 1)

    def span(length: int, wanted: jax.Array, draw: jax.Array) -> jax.Array:
        extent = jnp.clip(jnp.round(wanted), 1, length)
        start = jnp.floor(draw * (length - extent + 1))
        return (jnp.arange(length) >= start) & (jnp.arange(length) < start + extent)

    rows, columns = (
        span(height, jnp.sqrt(area * aspect), draws[2]),
        span(width, jnp.sqrt(area / aspect), draws[3]),
    )
    return rows[:, None, None] & columns[:, None]
