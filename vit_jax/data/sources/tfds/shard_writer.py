"""Encodes examples as TFDS records, and writes one ArrayRecord shard whole or not at all."""

import dataclasses
import functools
import io
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vit_jax import storage
from vit_jax.data import fields, images, masks, parallel, scan
from vit_jax.data.sources.packed.extents import Extent
from vit_jax.data.splits import Encoding
from vit_jax.errors import RunFailed, UserError

PARTIAL = ".partial-"


class Item(NamedTuple):
    content: Any
    label: np.ndarray
    key: str
    name: str  # For messages.
    fields: Mapping[str, Any] = {}


@dataclasses.dataclass(frozen=True)
class Encoder:
    channels: int
    labelled: bool
    multi_label: bool
    max_side: int | None
    # A store's own decoder, which cannot be sent to another process. None is for ordinary image files.
    picture: Callable[[Any], images.Picture] | None = None
    stores_pictures: bool = True
    pixel_range: tuple[float, ...] | None = None
    classes: masks.Classes | None = None  # Of the masks, which are stored as class numbers.

    def record(self, item: Item) -> bytes:
        # TFDS's copy of tf.train.Example spares each worker the import of TensorFlow.
        from tensorflow_datasets.proto import tf_example_pb2

        record = tf_example_pb2.Example()
        features = record.features.feature
        try:
            features["image"].bytes_list.value.append(self._encode(item.content))
        except images.UnreadableImage as error:
            raise UserError(f"{item.name} {error.reason}.") from None
        features["file_name"].bytes_list.value.append(item.key.encode(errors="replace"))
        if self.labelled:
            labels = np.atleast_1d(item.label)
            features["label"].int64_list.value.extend(labels[labels >= 0] if self.multi_label else labels)
        for name, value in item.fields.items():
            feature = features[fields.PREFIX + name]
            if self.classes and name == fields.MASK:
                mask = value.read() if isinstance(value, Extent) else value
                feature.bytes_list.value.append(masks.as_png(self.classes(mask)))
            else:
                numbers = feature.float_list if value.dtype.kind == "f" else feature.int64_list
                numbers.value.extend(value.ravel().tolist())
        return record.SerializeToString(deterministic=True)

    def _encode(self, content: Any) -> bytes:
        """A plain JPEG or PNG as it is; anything else as the picture that a person sees."""
        lossy, upright = False, True
        if isinstance(content, Extent):
            content, upright = content.read(), content.upright
        elif isinstance(content, str):
            content = storage.as_path(content).read_bytes()
        if isinstance(content, bytes):
            with images.opened(content) as (header, _):
                lossy = header.format in ("JPEG", "MPO", "HEIF", "AVIF")
                small = not self.max_side or max(header.size) <= self.max_side
                jpeg = header.format == "JPEG" and header.mode in ("RGB", "L") and content[-2:] == b"\xff\xd9"
            # Readers of TFDS ignore EXIF, so a JPEG that is not to be turned may keep its tag.
            plain = (jpeg and not upright) or scan.encoding_of(content) != Encoding.OTHER
            if plain and small and self.stores_pictures:
                return content
        decode = functools.partial(images.open_image, upright=upright, pixel_range=self.pixel_range)
        pixels = images.to_array((self.picture or decode)(content), self.channels)
        image = Image.fromarray(pixels if self.channels == 3 else pixels[..., 0])
        if self.max_side:
            image.thumbnail((self.max_side, self.max_side), Image.Resampling.BICUBIC)
        buffer = io.BytesIO()
        image.save(
            buffer, **({"format": "JPEG", "quality": 95, "subsampling": 0} if lossy else {"format": "PNG"})
        )
        return buffer.getvalue()


class Shard(NamedTuple):
    path: str
    items: Iterable[Item]
    encoder: Encoder
    remote: bool  # Whether reading an item waits for a bucket.
    staging: str  # A local folder, on the same disk as `path` if that is local too.


def write(shard: Shard) -> int:
    """Returns the number of records."""
    from array_record.python.array_record_module import ArrayRecordWriter

    path, count = storage.as_path(shard.path), 0
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=shard.staging) as scratch:
        partial = os.path.join(scratch, path.name)
        # One record a chunk is what makes reads random; images are compressed already.
        writer = ArrayRecordWriter(partial, "group_size:1,uncompressed")
        try:
            for record in parallel.map_ahead(shard.encoder.record, shard.items, remote=shard.remote):
                writer.write(record)
                count += 1
            writer.close()
        except RunFailed:
            raise
        except RuntimeError as error:  # How the writer reports a full disk.
            raise OSError(str(error)) from None
        publish(partial, path)
    return count


def publish(local: str, path: storage.Path) -> None:
    """Gives a finished file its name, at once, since a rerun trusts any file that has one."""
    if not storage.is_remote(path):
        with open(local, "rb") as file:
            os.fsync(file.fileno())
        os.replace(local, path)
        return
    # Unlike closing an open file, which publishes however little was sent, this states the size first.
    storage.bucket_client().put_file(local, str(path), chunksize=16 * 2**20)
