"""RandAugment's two dialects: which operations there are, and what a magnitude means to each.

"big_vision" is the original's: every drawn operation is applied, and a low magnitude is not always mild.
"timm" is DeiT's `rand-m9-mstd0.5-inc1`: each is applied half the time, and harder as magnitude rises.
"""

from collections.abc import Callable
from typing import Any

from vit_jax.data.augment import pixel_ops as ops
from vit_jax.data.libraries import tf
from vit_jax.data.preprocessing import Preprocessing

Tensor = Any


def apply(image: Tensor, view: Any, preprocessing: Preprocessing, seed: Tensor) -> Tensor:
    """`view` has the `randaugment_*` keys."""
    count, timm = view.randaugment_ops, view.randaugment_style == "timm"
    # Never compiled, because XLA has a generator of its own.
    draws = tf.random.stateless_uniform([count, 5], seed)
    magnitudes = tf.fill([count], float(view.randaugment_magnitude))
    if view.randaugment_std:
        magnitudes += view.randaugment_std * tf.random.stateless_normal([count], seed + 1)
    levels = tf.clip_by_value(magnitudes / 10, 0, max(view.randaugment_magnitude / 10, 1) if timm else 3)

    def layer(image: Tensor, draws: Tensor, level: Tensor) -> Tensor:
        which, skips, flips, *place = tf.unstack(draws)
        named = operations(image, view, preprocessing, level, flips < 0.5, tf.stack(place))
        index = tf.cast(which * len(named), tf.int32)
        if timm:
            index = tf.where(skips < 0.5, index, len(named))
        changed = tf.switch_case(index, list(named.values()), default=lambda: image)
        changed.set_shape(image.shape)
        return changed

    def all_layers(image: Tensor, draws: Tensor, levels: Tensor) -> Tensor:
        """A loop, so that each operation is compiled once, and one call runs them all."""
        return tf.while_loop(
            lambda at, _: at < count,
            lambda at, image: (at + 1, layer(image, tf.gather(draws, at), tf.gather(levels, at))),
            (0, image),
        )[1]

    return ops.compiled(all_layers)(image, draws, levels)


def operations(
    image: Tensor,
    view: Any,
    preprocessing: Preprocessing,
    level: Tensor,
    negate: Tensor,
    place: Tensor,
) -> dict[str, Callable[[], Tensor]]:
    """Each operation at `level` (magnitude / 10). `negate` and `place`, in [0, 1)², are its own draws."""
    height, width, _ = image.shape
    timm = view.randaugment_style == "timm"
    signed = tf.where(negate, -level, level)
    if timm:
        fill = [min(round(255 * mean), 255) for mean in preprocessing.mean]
        factor = tf.maximum(1 + 0.9 * signed, 0.1)
        bits, threshold = 4 - tf.floor(4 * level), 256 - tf.floor(256 * level)
        shift = 0.45 * signed
    else:
        fill = [128]
        factor = 0.1 + 1.8 * level
        bits, threshold = tf.floor(4 * level), tf.floor(256 * level)
        shift = 100 / 224 * signed  # The original's distances are pixels of a 224-pixel image.

    def affine(*matrix: Tensor) -> Tensor:
        return ops.affine(image, matrix, fill, smooth=timm)

    def cutout() -> Tensor:
        reach = tf.cast(level * (40 * min(height, width) / 224), tf.int32)
        return ops.cutout(image, tf.cast(place * [height, width], tf.int32), reach, fill)

    named = {
        "autocontrast": lambda: ops.autocontrast(image),
        "equalise": lambda: ops.equalise(image),
        "invert": lambda: 255 - image,
        "posterise": lambda: ops.posterise(image, tf.clip_by_value(bits, 0, 8)),
        "solarise": lambda: ops.solarise(image, threshold),
        "solarise_add": lambda: ops.solarise_add(image, 110 * level),
        "colour": lambda: ops.colour(image, factor),
        "contrast": lambda: ops.contrast(image, factor),
        "brightness": lambda: ops.brightness(image, factor),
        "sharpness": lambda: ops.sharpness(image, factor),
        "rotate": lambda: affine(*ops.rotation(30 * signed, height, width)),
        "shear_x": lambda: affine(1, 0.3 * signed, 0, 0, 1, 0),
        "shear_y": lambda: affine(1, 0, 0, 0.3 * signed, 1, 0),
        "translate_x": lambda: affine(1, 0, shift * width, 0, 1, 0),
        "translate_y": lambda: affine(1, 0, 0, 0, 1, shift * height),
    }
    return named if timm else {**named, "cutout": cutout}
