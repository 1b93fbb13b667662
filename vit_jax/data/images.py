"""Decodes an image to the picture that a person sees, and prepares it for evaluation. No TensorFlow."""

import contextlib
import dataclasses
import functools
import io
import math
import os
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from vit_jax import faults, limits, storage
from vit_jax.data import depth, npy, parallel
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.errors import Refused, RunFailed, UserError

Picture = Image.Image | np.ndarray
ImageLike = Picture | storage.PathLike

MAX_PIXELS = limits.PIXELS.most
EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}
    | {".heic", ".heif", ".avif", ".ppm", ".pgm", ".pbm", ".jp2"}
)
# Pillow knows others, such as EPS, which it would hand to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF", "PPM", "JPEG2000")
JPEG_FORMATS = ("JPEG", "MPO")  # Many phones write MPO: a JPEG followed by previews or depth maps.
_JPEG_NAMES = (".jpg", ".jpeg")  # These have 8 bits, and need not be opened to tell.
_JUDGED = 256
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "area": Image.Resampling.BOX,
}


class UnreadableImage(UserError):
    def __init__(self, name: object, reason: str):
        super().__init__(f"{name} {reason}.")
        self.reason = reason


@functools.cache
def _formats() -> tuple[str, ...]:
    Image.init()
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def is_picture(head: bytes) -> bool:
    """Whether a file that begins with these bytes is in one of the formats."""
    return head[4:12] in _HEIC_BRANDS or any((test := Image.OPEN[x][1]) and test(head) for x in _formats())


def _open_file(source: storage.PathLike | bytes) -> IO[bytes]:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if storage.is_remote(source):
        return io.BytesIO(storage.as_path(source).read_bytes())
    try:
        size = limits.check_file(source)
    except limits.NotAFile as error:
        raise UnreadableImage(source, error.reason) from None
    if size > limits.IMAGE_BYTES.most:  # Training, and some decoders, read a file whole.
        raise UnreadableImage(
            source, f"has more than the limit of {limits.IMAGE_BYTES.most:,} bytes; shrink it"
        )
    return open(os.path.expanduser(source), "rb")


@contextlib.contextmanager
def opened(source: storage.PathLike | bytes) -> Iterator[tuple[Image.Image, IO[bytes]]]:
    """An image with only its header read, and its file. A failure to decode it names it."""
    name = "An image" if isinstance(source, bytes) else source
    too_large = f"has more than the limit of {MAX_PIXELS:,} pixels; shrink it"
    head = b""
    try:
        with _open_file(source) as file:
            head = file.read(12)
            file.seek(0)
            image = Image.open(file, formats=_formats())
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImage(name, too_large)
            yield image, file
    except (UnreadableImage, Refused, RunFailed, MemoryError):
        raise
    except FileNotFoundError:
        raise UnreadableImage(name, "does not exist") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnreadableImage(name, too_large) from None
    except UnidentifiedImageError:
        if head[4:] in _HEIC_BRANDS and "HEIF" not in _formats():
            raise UnreadableImage(
                name, "is HEIC, which needs the heic extra: pip install pillow-heif"
            ) from None
        reason = _unsupported_tiff(source, head) or "is not an image, or is damaged" if head else "is empty"
        raise UnreadableImage(name, reason) from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        if faults.classify(error) == faults.Fault.PASSING:  # Such an image must not be skipped as unreadable.
            faults.check(error, name)
        raise UnreadableImage(name, f"cannot be read: {str(error).strip().rstrip('.')}") from None


def _unsupported_tiff(source: storage.PathLike | bytes, head: bytes) -> str | None:
    """What a TIFF holds, if its directory is sound and Pillow has no mode for its samples."""
    if head[:4] not in TiffImagePlugin.PREFIXES:
        return None
    with contextlib.suppress(Exception), _open_file(source) as file:
        tags = TiffImagePlugin.ImageFileDirectory_v2(file.read(16 if head[2] == 43 else 8))  # 43 is BigTIFF.
        file.seek(tags.next)
        tags.load(file)
        kind = {1: "unsigned", 2: "signed", 3: "float"}[tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0]]
        bands, bits = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1), tags[TiffImagePlugin.BITSPERSAMPLE][0]
        if TiffImagePlugin.STRIPOFFSETS in tags or TiffImagePlugin.TILEOFFSETS in tags:
            return (
                f"is a TIFF of a kind that Pillow does not read, with {bands} band(s) of {bits}-bit {kind} "
                "samples. Save such images as arrays in an .npz file, which may have any number of bands"
            )
    return None


def open_image(
    source: storage.PathLike | bytes, *, upright: bool = True, pixel_range: depth.PixelRange | None = None
) -> Image.Image:
    """A file's picture, in mode RGB or L. `upright` applies its EXIF orientation."""
    with opened(source) as (image, _):
        return as_seen(image, upright=upright, pixel_range=pixel_range)


def size_of(picture: Picture | storage.PathLike | bytes) -> tuple[int, int]:
    """The height and width that a person sees. A file is decoded only if it has to be turned."""
    if isinstance(picture, Image.Image):
        return (picture if orientation(picture) < 5 else as_seen(picture)).size[::-1]
    if not isinstance(picture, str | bytes | os.PathLike):
        return np.shape(picture)[0], np.shape(picture)[1]
    with opened(picture) as (image, _):
        return size_of(image)


def jpeg_size(content: bytes) -> tuple[int, int]:
    """The height and width of a JPEG as a person sees it, from its header. Anything else gives (0, 0)."""
    if content.startswith(b"\xff\xd8"):
        with contextlib.suppress(UnreadableImage), opened(content) as (image, _):
            return image.size if orientation(image) >= 5 else (image.height, image.width)
    return 0, 0


def open_jpeg(content: bytes, scale: int) -> Image.Image:
    """`open_image` for a JPEG, whose decoder can make it 2, 4 or 8 times smaller for much less work."""
    with opened(content) as (image, _):
        image.draft(None, (max(image.width // scale, 1), max(image.height // scale, 1)))
        return as_seen(image)


def orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(0x0112, 1)
    except Exception:  # A viewer shows a photo whose metadata is damaged, and so do we.
        return 1
    return value if value in range(2, 9) else 1


def as_seen(
    image: Image.Image, *, upright: bool = True, pixel_range: depth.PixelRange | None = None
) -> Image.Image:
    """Applies EXIF orientation, scales deep pixels to 8 bits and puts transparency on white."""
    image = depth.rereadable(image)
    # Pillow itself scales colour that fills 16 bits.
    is_deep = depth.is_deep(image, colour=pixel_range not in (None, (), (0, 65535)))
    values = depth.stored_values(image) if is_deep else None
    image.load()  # Before its orientation is read, because a TIFF turns itself as it loads.
    turn = orientation(image) if upright else 1
    if values is not None:
        image = _with_eight_bits(image, values, pixel_range)
    if turn != 1:
        # Pillow rewrites the other tags as it turns an image, and fails on odd ones.
        bare = image.copy()
        bare.info = {key: value for key, value in image.info.items() if key == "transparency"}
        bare.getexif()[0x0112] = turn
        image = ImageOps.exif_transpose(bare)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("RGB", "L") else image.convert("L" if image.mode == "1" else "RGB")


def _with_eight_bits(
    image: Image.Image, values: np.ndarray, pixel_range: depth.PixelRange | None
) -> Image.Image:
    pixels = depth.to_eight_bits(values, pixel_range)
    if "transparency" in image.info:
        pixels[(np.atleast_3d(values) == image.info["transparency"]).all(axis=2)] = 255
    scaled = Image.fromarray(pixels)
    if image.mode == "RGBA":
        scaled.putalpha(image.getchannel("A"))
    return scaled


def to_array(picture: Picture, channels: int) -> np.ndarray:
    """uint8 [H, W, channels], from a picture as `open_image` or a store gives it."""
    if isinstance(picture, np.ndarray):
        if picture.shape[2] == channels:
            return picture
        if picture.shape[2] > 4:
            raise UserError(f"The image has {picture.shape[2]} channels, but {channels} are needed.")
        picture = as_seen(Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture))
    if channels not in (1, 3):
        raise UserError(
            f"A photo has 1 or 3 channels, but {channels} are needed. Give arrays with {channels} channels."
        )
    mode = "L" if channels == 1 else "RGB"
    return np.atleast_3d(np.asarray(picture if picture.mode == mode else picture.convert(mode)))


def enlarged(size: tuple[int, int], crop_fraction: float) -> tuple[int, int]:
    """The size to resize to before cropping: 224 and 0.875 give 256, and 0.9 gives timm's 248."""
    return math.floor(size[0] / crop_fraction + 1e-6), math.floor(size[1] / crop_fraction + 1e-6)


def extremes_of(image: ImageLike | bytes) -> depth.Extremes | None:
    """None unless it has more than 8 bits. Whoever decodes an image says what is wrong with it."""
    if isinstance(image, str | bytes | os.PathLike):
        with contextlib.suppress(UnreadableImage), opened(image) as (header, _):
            return extremes_of(header)
        return None
    if isinstance(image, Image.Image):
        return depth.extremes(depth.stored_values(depth.rereadable(image))) if depth.is_deep(image) else None
    array = np.asarray(image)
    is_deep = array.dtype != np.uint8 and array.dtype.kind in "buif" and array.ndim in (2, 3) and array.size
    return depth.extremes(array) if is_deep else None


def load_array(image: ImageLike, channels: int) -> ImageLike:
    """A .npy file's array, or any other image as it is."""
    if not (isinstance(image, str | os.PathLike) and npy.is_npy(image)):
        return image
    try:
        return npy.read(image, channels)
    except ValueError as error:
        raise UnreadableImage(image, f"cannot be read: {str(error).rstrip('.')}") from None


def scaled_for(
    pictures: Sequence[ImageLike], preprocessing: Preprocessing, stated: depth.PixelRange | None = None
) -> Preprocessing:
    """The weights' preprocessing with the range for these images, which is judged by a sample of them."""
    sample = [
        each for each in pictures if not isinstance(each, str) or not each.lower().endswith(_JPEG_NAMES)
    ]
    sample = sample[:: len(sample) // _JUDGED + 1]

    def judge(picture: ImageLike) -> depth.Extremes | None:
        try:
            loaded = load_array(picture, preprocessing.channels)
        except UnreadableImage:
            return None
        if isinstance(loaded, np.ndarray) and loaded.size and not (stated or preprocessing.pixel_range):
            name, key = ("An image", "pixel_range") if loaded is picture else (str(picture), "--pixel_range")
            depth.refuse_normalised(loaded, name, key)
        return extremes_of(loaded)

    is_remote = len(sample) > 1 and all(isinstance(each, str) and storage.is_remote(each) for each in sample)
    found = parallel.map_ahead(judge, sample, remote=True) if is_remote else map(judge, sample)
    scale = dataclasses.replace(depth.Scale.of(found), stated=stated)
    scale = scale.settle_alone(preprocessing.pixel_range, "--pixel_range")
    return dataclasses.replace(preprocessing, pixel_range=scale.pixel_range)


def prepare(image: ImageLike, preprocessing: Preprocessing) -> np.ndarray:
    """uint8 [H, W, C]: the pixels that evaluation gives a model, from a path, PIL image or array."""
    picture: Picture
    image, pixel_range = load_array(image, preprocessing.channels), preprocessing.pixel_range
    if isinstance(image, Image.Image):
        picture = as_seen(image, pixel_range=pixel_range)
    elif isinstance(image, str | os.PathLike):
        picture = open_image(image, pixel_range=pixel_range)
    else:
        picture = np.asarray(image)
        if pixel_range and picture.dtype != np.uint8 and picture.dtype.kind in "buif":
            picture = depth.to_eight_bits(picture, pixel_range)
        if picture.dtype != np.uint8 or picture.ndim not in (2, 3) or not picture.size:
            raise UserError(
                "An image array must be uint8, [height, width] or [height, width, channels], but this is "
                f"{picture.dtype} {list(picture.shape)}."
            )
        picture = np.atleast_3d(picture)
    return fit(picture, preprocessing)


def fit(picture: Picture, preprocessing: Preprocessing) -> np.ndarray:
    """Resizes and crops a decoded picture."""
    channels = preprocessing.channels
    if isinstance(picture, Image.Image) and picture.mode == ("L" if channels == 1 else "RGB"):
        return to_array(resize_and_crop(picture, preprocessing), channels)
    pixels = to_array(picture, channels)
    if is_prepared(pixels.shape, preprocessing):
        return pixels
    planes = [pixels] if channels == 3 else list(np.moveaxis(pixels, 2, 0))
    return np.dstack([np.asarray(resize_and_crop(Image.fromarray(p), preprocessing)) for p in planes])


def is_prepared(shape: tuple[int, ...], preprocessing: Preprocessing) -> bool:
    """Whether `fit` leaves an image of this shape as it is."""
    return shape == (*preprocessing.size, preprocessing.channels) and preprocessing.crop_fraction == 1


def resize_and_crop(
    image: Image.Image, preprocessing: Preprocessing, resample: Image.Resampling | None = None
) -> Image.Image:
    height, width = preprocessing.size
    rows, columns = enlarged(preprocessing.size, preprocessing.crop_fraction)
    if preprocessing.resize == "short_side":
        rows, columns = (
            max(rows, columns * image.height // image.width),
            max(columns, rows * image.width // image.height),
        )
    rounded = math.floor if preprocessing.crop_rounding == "down" else round
    top, left = rounded((rows - height) / 2), rounded((columns - width) / 2)
    resample = _FILTERS[preprocessing.interpolation] if resample is None else resample
    if rows * columns > 16 * height * width:  # Enlarging all of a thin strip could fill the memory.
        down, across = image.height / rows, image.width / columns
        right, bottom = min((left + width) * across, image.width), min((top + height) * down, image.height)
        return image.resize((width, height), resample, box=(left * across, top * down, right, bottom))
    return image.resize((columns, rows), resample).crop((left, top, left + width, top + height))
