"""The host's share of augmentation, inside tf.data: decoding, cropping and resizing, uint8 to uint8."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vit_jax.components import Section
from vit_jax.data import images
from vit_jax.data.augment.base import OnHost
from vit_jax.data.libraries import tf
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.splits import Encoding
from vit_jax.errors import UserError

Tensor = Any
Area = tuple[float, float]  # The least and the most of the image, as shares.

_KERNELS = {"bilinear": "triangle", "bicubic": "keyscubic", "area": "box"}  # Pillow's filters.
_JPEG = {"dct_method": "INTEGER_ACCURATE"}  # As Pillow's. The default is a level or so away.
_SCALES = (1, 2, 4, 8)


def make_views(
    example: dict[str, Tensor],
    picture: Callable[[bytes], images.Picture],
    views: Sequence[Section],
    preprocessing: Preprocessing,
    seeds: Tensor,
    failures: list[UserError],
    drafts: bool,
    mask: Tensor = None,
) -> tuple[tuple[Tensor, ...], Tensor]:
    """uint8 [H, W, C] for each view of one parsed example, and the first view's part of any [H, W] mask.

    `picture` decodes what TensorFlow cannot.
    tf.data turns every error into one of its own, so those of users' operations are added to `failures`.
    With `drafts`, `fast_decode` may also pass `picture` by, and have Pillow decode a JPEG at reduced scale.
    """
    whole = functools.partial(decode, example, picture, preprocessing.channels)
    steps = [view.host_operations() for view in views]
    targets = [view.preprocessing_from(preprocessing) for view in views]
    # Several views share one decoding of the whole image, which is cheaper than a crop for each.
    fused = (
        "content" in example
        and mask is None
        and all(
            crop.while_decoding and (len(views) == 1 or view.fast_decode)
            for view, (crop, *_) in zip(views, steps, strict=True)
        )
    )
    largest = max(each.size[0] for each in targets), max(each.size[1] for each in targets)
    pixels = None if fused else whole(largest if all(view.fast_decode for view in views) else None, drafts)
    made = []
    for view, (crop, *rest), target, seed in zip(views, steps, targets, tf.unstack(seeds), strict=True):
        if fused:
            image = crop.while_decoding(example, whole, target, seed, fast=view.fast_decode, drafts=drafts)
        else:
            image = _apply(crop, pixels, target, seed, failures)
        image.set_shape([*target.size, target.channels])
        for operation in rest:
            image = _apply(operation, image, target, seed, failures)
        made.append(image)
    if mask is not None:
        # At the size of the decoded image, on which a random crop depends.
        shape, mask = tf.shape(pixels)[:2], tf.cast(mask, tf.int32)[..., None]
        mask = _nearest(mask, shape, shape / tf.shape(mask)[:2], [0.0, 0.0])
        for operation in steps[0]:
            mask = _apply(operation, mask, targets[0], seeds[0], failures)
        mask = tf.ensure_shape(tf.cast(mask[..., 0], tf.uint8), targets[0].size)
    return tuple(made), mask


def is_mask(pixels: Tensor) -> bool:
    """A mask goes through its image's operations as int32 [H, W, 1], and is never blended."""
    return pixels.dtype == tf.int32


def _nearest(mask: Tensor, size: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    for axis in (0, 1):
        centres = (tf.range(size[axis], dtype=tf.float32) + 0.5 - shift[axis]) / tf.cast(
            scale[axis], tf.float32
        )
        mask = tf.gather(
            mask, tf.clip_by_value(tf.cast(centres, tf.int32), 0, tf.shape(mask)[axis] - 1), axis=axis
        )
    return mask


def _apply(
    operation: OnHost, pixels: Tensor, target: Preprocessing, seed: Tensor, failures: list[UserError]
) -> Tensor:
    if operation.in_graph:
        return operation.in_graph(pixels, target, seed)

    def call(image: np.ndarray, seed: np.ndarray) -> np.ndarray:
        try:
            return operation.on_array(image, target, seed)
        except UserError as error:
            failures.append(error)
            raise

    if is_mask(pixels):
        moved = in_python(call, [tf.cast(pixels[..., 0], tf.uint8), seed], target.size)
        return tf.cast(moved, tf.int32)[..., None]
    return in_python(call, [pixels, seed], [*target.size, target.channels])


def in_python(function: Callable[..., Any], inputs: list[Tensor], shape: Any, dtype: str = "uint8") -> Tensor:
    result = tf.numpy_function(function, inputs, tf.as_dtype(dtype), stateful=False)
    result.set_shape(shape)
    return result


def decode(
    example: dict[str, Tensor],
    picture: Callable[[bytes], images.Picture],
    channels: int,
    at_least: tuple[int, int] | None = None,
    drafts: bool = False,
) -> Tensor:
    """The whole image. With `at_least`, a JPEG may come smaller, down to twice that size."""
    if "pixels" in example:
        return _with_channels(example["pixels"], channels)
    content, shape = example["content"], [None, None, channels]

    def other() -> Tensor:
        return in_python(lambda data: images.to_array(picture(data), channels), [content], shape)

    branches = {each: functools.partial(decode_as, each, content, channels) for each in Encoding}
    decoders: dict[Encoding, Callable[[], Tensor]] = {**branches, Encoding.OTHER: other}
    if at_least:
        decoders[Encoding.JPEG] = lambda: _at_reduced_scale(
            branches[Encoding.JPEG], tf.image.extract_jpeg_shape(content)[:2] // 2, at_least
        )
    if at_least and drafts:
        decoders[Encoding.OTHER] = lambda: _if_jpeg(
            content, lambda size: _draft(content, 2 ** _halvings(size // 2, at_least), channels), other
        )
    pixels = tf.switch_case(example["encoding"], [*decoders.values()])
    pixels.set_shape(shape)
    return pixels


def decode_as(encoding: Encoding, content: Tensor, channels: int, scale: int = 1) -> Tensor:
    """`decode`, for what is known to be a JPEG or a PNG."""
    if encoding == Encoding.JPEG:
        return tf.io.decode_jpeg(content, channels, ratio=scale, **_JPEG)
    # libpng's own conversion to grey depends on the file's gamma.
    return tf.io.decode_png(content, 3) if channels == 3 else _grey(tf.io.decode_png(content))


def _grey(pixels: Tensor) -> Tensor:
    def weighted() -> Tensor:
        return _rounded(tf.reduce_sum(tf.cast(pixels[..., :3], tf.float32) * [0.299, 0.587, 0.114], 2, True))

    return tf.cond(tf.shape(pixels)[2] < 3, lambda: pixels[..., :1], weighted)


def _with_channels(pixels: Tensor, channels: int) -> Tensor:
    if pixels.shape[2] == channels:
        return pixels
    if pixels.shape[2] == 1:
        return tf.concat([pixels] * channels, axis=2)
    return in_python(lambda array: images.to_array(array, channels), [pixels], [*pixels.shape[:2], channels])


def _at_reduced_scale(decoder: Callable[[int], Tensor], extent: Tensor, size: tuple[int, int]) -> Tensor:
    """Decodes at the smallest of JPEG's scales that leaves `extent` no smaller than `size`."""
    return tf.switch_case(_halvings(extent, size), [functools.partial(decoder, scale) for scale in _SCALES])


def _halvings(extent: Tensor, size: tuple[int, int]) -> Tensor:
    return tf.reduce_sum(tf.cast(tf.reduce_min(extent // size) >= _SCALES[1:], tf.int32))


def _if_jpeg(content: Tensor, then: Callable[[Tensor], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
    """`then` is given the height and width that a person sees, after any EXIF rotation."""
    size = in_python(lambda data: np.array(images.jpeg_size(data), np.int32), [content], [2], "int32")
    return tf.cond(size[0] > 0, lambda: then(size), otherwise)


def _draft(content: Tensor, scale: Tensor, channels: int) -> Tensor:
    def decoded(data: bytes, by: np.ndarray) -> np.ndarray:
        return images.to_array(images.open_jpeg(data, int(by)), channels)

    return in_python(decoded, [content, scale], [None, None, channels])


def inception_box(shape: Tensor, area: Area, size: tuple[int, int], seed: Tensor) -> tuple[Tensor, Tensor]:
    """Where a random crop begins and its extent, as `tf.slice` takes them; the whole image if none fits."""
    aspect = size[1] / size[0]
    begin, extent, _ = tf.raw_ops.StatelessSampleDistortedBoundingBox(
        image_size=shape,
        bounding_boxes=np.zeros((0, 0, 4), np.float32),
        min_object_covered=0.0,
        seed=seed,
        aspect_ratio_range=(aspect * 3 / 4, aspect * 4 / 3),
        area_range=area,
        use_image_if_no_bounding_boxes=True,
    )
    return begin, extent


def inception_crop(pixels: Tensor, area: Area, size: tuple[int, int], seed: Tensor) -> Tensor:
    crop = tf.slice(pixels, *inception_box(tf.shape(pixels), area, size, seed))
    crop.set_shape([None, None, pixels.shape[2]])
    return crop


def decode_crop(
    area: Area,
    example: dict[str, Tensor],
    whole: Callable[[], Tensor],
    target: Preprocessing,
    seed: Tensor,
    fast: bool,
    drafts: bool,
) -> Tensor:
    """`inception_crop`, decoding only the part of a JPEG that it needs, and if `fast` at a reduced scale."""
    content, size, channels = example["content"], target.size, target.channels

    def corners(begin: Tensor, extent: Tensor, scale: Tensor) -> list[Tensor]:
        return [(edge + scale // 2) // scale for edge in (begin[:2], begin[:2] + extent[:2])]

    def of_jpeg() -> Tensor:
        begin, extent = inception_box(tf.image.extract_jpeg_shape(content), area, size, seed)
        window = tf.gather(tf.concat([begin, extent], 0), [0, 1, 3, 4])

        def crop_at(scale: int) -> Tensor:
            start, stop = corners(begin, extent, scale)
            scaled = tf.concat([start, stop - start], 0) if scale > 1 else window
            return tf.io.decode_and_crop_jpeg(content, scaled, channels, ratio=scale, **_JPEG)

        return _at_reduced_scale(crop_at, extent[:2], size) if fast else crop_at(1)

    def of_draft(seen: Tensor) -> Tensor:
        """The same box and scale, for a JPEG that only Pillow shows as it is seen."""
        begin, extent = inception_box(tf.concat([seen, [channels]], 0), area, size, seed)
        start, stop = corners(begin, extent, scale := 2 ** _halvings(extent[:2], size))
        return _draft(content, scale, channels)[start[0] : stop[0], start[1] : stop[1]]

    def of_whole() -> Tensor:
        return inception_crop(whole(), area, size, seed)

    other = functools.partial(_if_jpeg, content, of_draft, of_whole) if fast and drafts else of_whole
    return tf.cond(tf.equal(example["encoding"], int(Encoding.JPEG)), of_jpeg, other)


def random_window(pixels: Tensor, larger: tuple[int, int], size: tuple[int, int], seed: Tensor) -> Tensor:
    choices = [larger[0] - size[0] + 1, larger[1] - size[1] + 1, 1]
    return tf.slice(pixels, tf.gather(seed, [0, 1, 0]) % choices, np.array([*size, -1], np.int64))


def fit(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """`images.fit`, to within a level of rounding, without holding the interpreter's lock."""
    size = preprocessing.size

    def fitted() -> Tensor:
        scale, shift = _placement(tf.shape(pixels)[:2], preprocessing)
        return _filtered(pixels, size, scale, shift, preprocessing.interpolation)

    if preprocessing.crop_fraction < 1:
        return fitted()
    return tf.cond(tf.reduce_all(tf.equal(tf.shape(pixels)[:2], size)), lambda: pixels, fitted)


def fit_batch(batch: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """`fit` for uint8 [batch, H, W, C] that needs resizing, outside tf.data."""
    with tf.device("CPU"):
        scale, shift = _placement(tf.constant(batch.shape[1:3]), preprocessing)
        # As the channels of one image, because the kernel wakes its threads for every image.
        planes = np.moveaxis(batch, 0, 2).reshape(*batch.shape[1:3], -1)
        resized = _filtered(planes, preprocessing.size, scale, shift, preprocessing.interpolation).numpy()
    return np.ascontiguousarray(np.moveaxis(resized.reshape(*preprocessing.size, len(batch), -1), 2, 0))


def _placement(shape: Tensor, preprocessing: Preprocessing) -> tuple[Tensor, Tensor]:
    """The scale and the shift with which `fit` samples an image of this height and width."""
    size = preprocessing.size
    larger = tf.constant(images.enlarged(size, preprocessing.crop_fraction))
    if preprocessing.resize == "short_side":
        larger = tf.maximum(larger, larger[::-1] * shape // shape[::-1])
    rounded = tf.floor if preprocessing.crop_rounding == "down" else tf.round
    return tf.cast(larger / shape, tf.float32), -rounded(tf.cast(larger - size, tf.float32) / 2)


def resize(pixels: Tensor, size: tuple[int, int], interpolation: str, antialias_above: float) -> Tensor:
    """Antialiasing costs several times a plain resize, so it is kept for images that shrink a lot."""

    def filtered() -> Tensor:
        scale = size / tf.cast(tf.shape(pixels)[:2], tf.float32)
        return _filtered(pixels, size, scale, [0.0, 0.0], interpolation)

    def plain() -> Tensor:
        operation = tf.raw_ops.ResizeBilinear if interpolation == "bilinear" else tf.raw_ops.ResizeBicubic
        floats = tf.cast(tf.expand_dims(pixels, 0), tf.float32)  # The kernel is vectorised for floats only.
        resized = tf.squeeze(operation(images=floats, size=size, half_pixel_centers=True), 0)
        return _rounded(resized, clip=interpolation == "bicubic")

    if interpolation == "area" or is_mask(pixels):
        return filtered()
    limits = [int(min(antialias_above * length, 2**30)) for length in size]
    return tf.cond(tf.reduce_any(tf.shape(pixels) > [*limits, 2**30]), filtered, plain)


def _filtered(
    pixels: Tensor, size: tuple[int, int], scale: Tensor, shift: Tensor, interpolation: str
) -> Tensor:
    if is_mask(pixels):
        return _nearest(pixels, size, scale, shift)
    resized = tf.raw_ops.ScaleAndTranslate(
        images=tf.expand_dims(pixels, 0),
        size=size,
        scale=scale,
        translation=shift,
        kernel_type=_KERNELS[interpolation],
        antialias=True,
    )
    return _rounded(tf.squeeze(resized, 0), clip=interpolation == "bicubic")


def _rounded(values: Tensor, clip: bool = False) -> Tensor:
    return tf.cast((tf.clip_by_value(values, 0.0, 255.0) if clip else values) + 0.5, tf.uint8)
