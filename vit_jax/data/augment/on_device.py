"""The device's share of augmentation, in JAX, so that hosts only decode and crop and send uint8.

Each function takes one image, float32 [H, W, C] in [0, 1], and follows Pillow's of the same name.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from vit_jax.components import Probability, Section
from vit_jax.data.augment.base import DeviceOperation
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.errors import UserError

if TYPE_CHECKING:
    from vit_jax.data.augment.spec import Augmentation

_ERASE_AREA = (0.02, 1 / 3)
_ERASE_ASPECT = 1 / 0.3


def normalise(pixels: ArrayLike, preprocessing: Preprocessing) -> jax.Array:
    """uint8 [..., C] to the float32 that the model reads."""
    return _standardise(jnp.asarray(pixels, jnp.float32) / 255, preprocessing)


def _standardise(image: jax.Array, preprocessing: Preprocessing) -> jax.Array:
    return (image - np.array(preprocessing.mean, np.float32)) / np.array(preprocessing.std, np.float32)


def convert(images: jax.Array, source: Preprocessing, target: Preprocessing) -> jax.Array:
    """Images of any size that are normalised for one model, as another's input."""
    if source.pixel_range and target.pixel_range and source.pixel_range != target.pixel_range:
        theirs, ours = (",".join(f"{x:g}" for x in each.pixel_range or ()) for each in (target, source))
        raise UserError(
            f"The two models disagree on black and white: one was trained with {theirs}, and this run has"
            f" {ours}. Set data.pixel_range={theirs}."
        )
    if (source.channels, source.mean, source.std) != (target.channels, target.mean, target.std):
        pixels = images * np.array(source.std, np.float32) + np.array(source.mean, np.float32)
        if source.channels != target.channels:
            if 1 not in (source.channels, target.channels):
                raise UserError(
                    f"Images of {source.channels} channels cannot feed a model that takes {target.channels}."
                )
            pixels = jax.vmap(greyscale)(pixels).repeat(target.channels, axis=-1)
        images = _standardise(pixels, target)
    if images.shape[1:3] == target.size:
        return images
    method = "cubic" if target.interpolation == "bicubic" else "linear"
    return jax.image.resize(images.astype(jnp.float32), (len(images), *target.size, target.channels), method)


def augment(
    keys: jax.Array, pixels: ArrayLike, augmentation: Section, preprocessing: Preprocessing
) -> jax.Array:
    """uint8 [batch, H, W, C] to augmented, normalised float32. Each image depends on its own key alone."""

    def one(key: jax.Array, image: jax.Array) -> jax.Array:
        draws, waiting = _draws(key), augmentation.device_operations()

        def apply_while(is_due: Callable[[DeviceOperation], bool], image: jax.Array) -> jax.Array:
            while waiting and is_due(waiting[0]):
                operation = waiting.pop(0)
                if isinstance(operation, _Drawn) and operation.is_built_in:
                    image = operation.drawn(draws, key, image)
                else:
                    image = operation.on_array(key, image)
            return image

        image = apply_while(lambda each: type(each) is Flip, image)  # Bytes are cheaper to move than floats.
        image = apply_while(lambda each: not each.normalised, image.astype(jnp.float32) / 255)
        return apply_while(lambda each: True, _standardise(image, preprocessing))

    return jax.vmap(one)(keys, jnp.asarray(pixels))


def augment_masks(keys: jax.Array, masks: ArrayLike, augmentation: Section) -> jax.Array:
    """Moves uint8 [batch, H, W] masks as `augment` moves the images that have the same keys."""

    def one(key: jax.Array, mask: jax.Array) -> jax.Array:
        for operation in augmentation.device_operations():
            is_drawn = isinstance(operation, _Drawn) and operation.is_built_in
            mask = operation.on_mask(key, mask) if is_drawn else operation.on_array(key, mask)
        return mask

    return jax.vmap(one)(keys, jnp.asarray(masks))


def _draws(key: jax.Array) -> jax.Array:
    return jax.random.uniform(key, (19,))


class _Drawn(DeviceOperation):
    """Built-ins have fixed places in one draw: each call of the generator is a loop to compile and run."""

    def __call__(self, key: jax.Array, image: jax.Array) -> jax.Array:
        return self.drawn(_draws(key), key, image)

    def on_mask(self, key: jax.Array, mask: jax.Array) -> jax.Array:
        return mask

    @abc.abstractmethod
    def drawn(self, draws: jax.Array, key: jax.Array, image: jax.Array) -> jax.Array: ...

    @property
    def is_on(self) -> bool:
        """The key that switches a built-in on has its name."""
        return not self.is_built_in or bool(getattr(self.config, self.name))


class Flip(_Drawn):
    """Mirrors and turns."""

    @dataclasses.dataclass(frozen=True)
    class Config:
        flip: Literal[False, True] = False  # Mirror left to right, half of the time.
        flip_vertical: Literal[False, True] = False  # Mirror top to bottom, half of the time.
        quarter_turns: Literal[False, True] = False  # Turn square images by 0, 90, 180 or 270 degrees.

    @property
    def is_on(self) -> bool:
        return super().is_on or self.config.flip_vertical or self.config.quarter_turns

    def on_mask(self, key: jax.Array, mask: jax.Array) -> jax.Array:
        return self(key, mask)

    def check_size(self, size: tuple[int, ...]) -> None:
        if self.config.quarter_turns and size[0] != size[1]:
            raise UserError(
                f"augment.quarter_turns needs square images, but these are {size[0]}x{size[1]}. Make them"
                " square, or use augment.flip and augment.flip_vertical, which together include half turns."
            )

    def drawn(self, draws: jax.Array, key: jax.Array, image: jax.Array) -> jax.Array:
        config = self.config
        if config.flip or not self.is_built_in:
            image = jnp.where(draws[0] < 0.5, image[:, ::-1], image)
        if not (config.flip_vertical or config.quarter_turns):
            return image
        self.check_size(image.shape)
        upside_down, half_turn, quarter_turn = jax.random.bernoulli(jax.random.fold_in(key, 2), shape=(3,))
        if config.flip_vertical:
            image = jnp.where(upside_down, image[::-1], image)
        if config.quarter_turns:
            image = jnp.where(half_turn, image[::-1, ::-1], image)
            image = jnp.where(quarter_turn, jnp.rot90(image), image)
        return image


class Jitter(_Drawn):
    @dataclasses.dataclass(frozen=True)
    class Config:
        jitter: Probability = 0.0  # The probability of colour jitter.
        # Its strength for brightness, contrast, saturation and hue. Hue is at most 0.5.
        jitter_strength: tuple[float, ...] = (0.4, 0.4, 0.2, 0.1)

        def __post_init__(self) -> None:
            strength = self.jitter_strength
            if len(strength) != 4 or min(strength) < 0 or strength[3] > 0.5:
                raise UserError(
                    "augment.jitter_strength is brightness, contrast, saturation and hue: four values from"
                    f" 0, with hue at most 0.5, not {strength}."
                )

    @classmethod
    def unused_keys(cls, config: Any) -> dict[str, str]:
        return {} if config.jitter else {"jitter_strength": "augment.jitter=0.8"}

    def drawn(self, draws: jax.Array, key: jax.Array, image: jax.Array) -> jax.Array:
        strength = np.array(self.config.jitter_strength, np.float32)
        neutral = np.array([1, 1, 1, 0], np.float32)
        low = np.maximum(neutral - strength, [0, 0, 0, -0.5])
        amounts = low + draws[7:11] * (neutral + strength - low)
        turns = jnp.sum(draws[11:15, None] > draws[11:15], axis=1)
        return jnp.where(draws[1] < self.config.jitter, jitter(image, amounts, turns), image)


class Greyscale(_Drawn):
    @dataclasses.dataclass(frozen=True)
    class Config:
        greyscale: Probability = 0.0  # The probability of turning an image grey.

    def drawn(self, draws: jax.Array, key: jax.Array, image: jax.Array) -> jax.Array:
        return jnp.where(draws[2] < self.config.greyscale, greyscale(image), image)


class Blur(_Drawn):
    @dataclasses.dataclass(frozen=True)
    class Config:
        blur: Probability = 0.0  # The probability of Gaussian blur.
        blur_sigma: tuple[float, ...] = (0.1, 2.0)  # The blur's lowest and highest sigma.

        def __post_init__(self) -> None:
            if len(self.blur_sigma) != 2 or not 0 < self.blur_sigma[0] <= self.blur_sigma[1]:
                raise UserError(f"augment.blur_sigma is a positive (lowest, highest), not {self.blur_sigma}.")

    @classmethod
    def unused_keys(cls, config: Any) -> dict[str, str]:
        return {} if config.blur else {"blur_sigma": "augment.blur=0.5"}

    def drawn(self, draws: jax.Array, key: jax.Array, image: jax.Array) -> jax.Array:
        lowest, highest = self.config.blur_sigma
        blurred = blur(image, lowest + draws[6] * (highest - lowest), highest)
        return jnp.where(draws[3] < self.config.blur, blurred, image)


class Solarise(_Drawn):
    @dataclasses.dataclass(frozen=True)
    class Config:
        solarise: Probability = 0.0  # The probability of solarisation.

    def drawn(self, draws: jax.Array, key: jax.Array, image: jax.Array) -> jax.Array:
        return jnp.where(draws[4] < self.config.solarise, solarise(image), image)


class Erase(_Drawn):
    @dataclasses.dataclass(frozen=True)
    class Config:
        erase: Probability = 0.0  # The probability of random erasing.

    normalised = True

    def drawn(self, draws: jax.Array, key: jax.Array, image: jax.Array) -> jax.Array:
        noise = jax.random.normal(jax.random.fold_in(key, 1), image.shape)
        return jnp.where((draws[5] < self.config.erase) & _erased(image.shape, draws[15:19]), noise, image)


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


# Mixup and CutMix, on the device, with one draw for the whole batch.


Labelled = tuple[jax.Array, jax.Array]  # Images [batch, H, W, C] and their targets [batch, classes].


def partners(rows: Any) -> Any:
    """For each row of these arrays, the row before.

    Pairing neighbours moves one image between devices, where reversing the batch would move them all.
    """
    return jax.tree.map(lambda x: jnp.roll(x, 1, axis=0), rows)


def mix(key: jax.Array, examples: Labelled, others: Labelled, augmentation: "Augmentation") -> Labelled:
    """Blends each example with the same row of `others`."""
    if not augmentation.mixes:
        return examples
    (images, targets), (other_images, other_targets) = examples, others
    choice_key, share_key, box_key = jax.random.split(key, 3)
    both = augmentation.mixup and augmentation.cutmix
    cuts = jax.random.bernoulli(
        choice_key, augmentation.cutmix_share if both else float(augmentation.cutmix > 0)
    )
    alpha = jnp.where(cuts, augmentation.cutmix, augmentation.mixup).astype(jnp.float32)
    share = jax.random.beta(share_key, alpha, alpha)
    own = jnp.maximum(share, 1 - share)  # So that a row is still mostly the example that it was.
    if augmentation.cutmix:
        own = jnp.where(cuts, ~_box(box_key, images.shape[1], images.shape[2], 1 - share), own)
    kept = own.mean()  # What a box really covers, once the edges have clipped it.
    mixed = own * images + (1 - own) * other_images
    return mixed.astype(images.dtype), kept * targets + (1 - kept) * other_targets


def _box(key: jax.Array, height: int, width: int, area: jax.Array) -> jax.Array:
    """[H, W, 1]: a box of the image's proportions, centred anywhere."""
    centre = jax.random.uniform(key, (2,))
    rows, columns = (
        jnp.abs((jnp.arange(length) + 0.5) / length - centre[axis]) < jnp.sqrt(area) / 2
        for axis, length in enumerate((height, width))
    )
    return rows[:, None, None] & columns[:, None]
