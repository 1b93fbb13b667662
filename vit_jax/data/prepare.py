"""Writes any source as a sharded TFDS data set in ArrayRecord, which a pod reads with random access."""

import dataclasses
import io
import logging
import os
import re
import shutil
import tempfile
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from vit_jax import storage
from vit_jax.data import images, order, scan, threads
from vit_jax.data.arrays import ArrayStore
from vit_jax.data.libraries import tensorflow, tensorflow_datasets
from vit_jax.data.splits import Encoding, Example, Source, Split
from vit_jax.errors import RunFailed, UserError, check_range

logger = logging.getLogger(__name__)

VERSION = "1.0.0"
_PLAN = "prepared_from.json"
_SHARD_BYTES = 512 * 2**20
_MOST_SHARDS = 512  # Training keeps this many open at once.


@dataclasses.dataclass(frozen=True)
class Prepared:
    name: str
    folder: str
    counts: dict[str, int]
    shards: dict[str, int]


def prepare(
    source: Source,
    out: storage.PathLike,
    *,
    name: str | None = None,
    shards: int | None = None,
    max_side: int | None = None,
) -> Prepared:
    """Writes OUT/NAME/1.0.0. Running it again keeps the shards that are finished."""
    name = name or _default_name(source.name)
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise UserError(f"{name!r} cannot name a TFDS data set. Use lower-case letters, digits and _.")
    for flag, value in (("--shards", shards), ("--max_side", max_side)):
        check_range(flag, 1 if value is None else value, 1)
    if source.channels not in (1, 3):
        raise UserError(f"TFDS stores images of 1 or 3 channels, but {source.name} has {source.channels}.")
    folder = storage.as_path(out) / name / VERSION
    writer = _Writer(source, max_side)
    counts = {
        role: min(shards or writer.count_shards(split), split.count) for role, split in source.splits.items()
    }
    try:
        _claim(folder, {"fingerprint": source.fingerprint, "shards": counts, "max_side": max_side})
        lengths = {
            role: writer.write_split(split, folder, f"{name}-{role}", counts[role])
            for role, split in source.splits.items()
        }
        _write_metadata(source, name, folder, lengths, max_side)
    except OSError as error:
        raise RunFailed(f"{folder} could not be written: {error}. Rerun the command to carry on.") from None
    return Prepared(name, str(folder), {role: split.count for role, split in source.splits.items()}, counts)


def _default_name(source_name: str) -> str:
    tfds_name = source_name.startswith("tfds:") and re.split("[/:]", source_name)[1]
    stem = tfds_name or storage.as_path(source_name).stem
    name = re.sub(r"[^a-z0-9]+", "_", stem.lower()).strip("_")
    return name if name[:1].isalpha() else f"images_{name}".rstrip("_")


def _claim(folder: storage.Path, plan: dict[str, Any]) -> None:
    """Refuses to mix shards with another data set's."""
    if any(path.is_file() for path in (folder.parent.parent, folder.parent, folder)):
        raise UserError(f"{folder} cannot be made, because a file is in the way. Choose another --out.")
    occupied = folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir())
    if occupied and not ((folder / _PLAN).exists() and storage.read_json(folder / _PLAN) == plan):
        raise UserError(
            f"{folder} holds a data set made from other images or settings. Delete it, or choose another "
            "--out or --name."
        )
    storage.write_json(folder / _PLAN, plan)


class _Writer:
    def __init__(self, source: Source, max_side: int | None):
        self._source = source
        self._max_side = max_side

    def count_shards(self, split: Split) -> int:
        sample = split.sample(0, min(split.count, 16))
        mean = np.mean([len(self._record(sample, example)) for example in sample.examples()])
        return int(np.clip(np.ceil(mean * split.count / _SHARD_BYTES), 1, _MOST_SHARDS))

    def write_split(
        self, split: Split, folder: storage.Path, prefix: str, shards: int
    ) -> tuple[list[int], int]:
        """Returns each shard's length, and the bytes of them all."""
        bounds = np.arange(shards + 1) * split.count // shards
        paths = [folder / f"{prefix}.array_record-{shard:05d}-of-{shards:05d}" for shard in range(shards)]
        with tqdm(desc=prefix, total=split.count, unit=" images", disable=None, leave=False) as progress:
            for path, start, stop in zip(paths, bounds[:-1].tolist(), bounds[1:].tolist(), strict=True):
                if path.exists():
                    progress.update(stop - start)
                elif _reorders(split):  # So that a slice such as train[:1%] is a fair sample.
                    places = order.permute(np.arange(start, stop), split.count, keys=1)
                    self._write_shard(split.select(places), path, progress)
                else:
                    self._write_shard(split.select(range(start, stop)), path, progress)
        return np.diff(bounds).tolist(), sum(path.stat().length for path in paths)

    def _write_shard(self, split: Split, path: storage.Path, progress: Any) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        remote = storage.is_remote(path)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=None if remote else path.parent) as scratch:
            partial = os.path.join(scratch, path.name)
            # One record a chunk is what makes reads random; images are compressed already.
            writer = ArrayRecordWriter(partial, "group_size:1,uncompressed")
            records = threads.map_ahead(
                lambda example: self._record(split, example), split.examples(), remote=split.store.remote
            )
            try:
                for record in records:
                    writer.write(record)
                    progress.update()
                writer.close()
            except RunFailed:
                raise
            except RuntimeError as error:  # How the writer reports a full disk.
                raise OSError(str(error)) from None
            if not remote:
                os.replace(partial, path)
                return
            try:
                with open(partial, "rb") as local, path.open("wb") as uploaded:
                    shutil.copyfileobj(local, uploaded, 16 * 2**20)
            except BaseException:
                path.unlink(missing_ok=True)  # Closing an upload publishes it, however little was sent.
                raise

    def _record(self, split: Split, example: Example) -> bytes:
        record = tensorflow().train.Example()
        features = record.features.feature
        try:
            features["image"].bytes_list.value.append(self._encode(split, example.content))
        except images.UnreadableImage as error:
            raise images.UnreadableImage(split.name_of(example.position), error.reason) from None
        features["file_name"].bytes_list.value.append(split.key_of(example.position).encode(errors="replace"))
        if self._source.labelled:
            labels = np.atleast_1d(example.label)
            features["label"].int64_list.value.extend(
                labels[labels >= 0] if self._source.multi_label else labels
            )
        return record.SerializeToString()

    def _encode(self, split: Split, content: Any) -> bytes:
        """A plain JPEG or PNG as it is; anything else as the picture that a person sees."""
        lossy = False
        if isinstance(content, str):
            content = storage.as_path(content).read_bytes()
        if isinstance(content, bytes):
            with images.opened(content) as (header, _):
                lossy = header.format in ("JPEG", "MPO", "HEIF", "AVIF")
                small = not self._max_side or max(header.size) <= self._max_side
            if small and split.store.stores_pictures and scan.encoding_of(content) != Encoding.OTHER:
                return content
        pixels = images.to_array(split.store.picture(content), self._source.channels)
        image = Image.fromarray(pixels if self._source.channels == 3 else pixels[..., 0])
        if self._max_side:
            image.thumbnail((self._max_side, self._max_side), Image.Resampling.BICUBIC)
        buffer = io.BytesIO()
        image.save(
            buffer, **({"format": "JPEG", "quality": 95, "subsampling": 0} if lossy else {"format": "PNG"})
        )
        return buffer.getvalue()


def _reorders(split: Split) -> bool:
    return split.random_access and not split.store.shuffled


def _write_metadata(
    source: Source,
    name: str,
    folder: storage.Path,
    lengths: dict[str, tuple[list[int], int]],
    max_side: int | None,
) -> None:
    """Written last, so that an unfinished data set does not open."""
    tfds = tensorflow_datasets()
    splits = source.splits.values()
    sizes = {split.store.shape[:2] if isinstance(split.store, ArrayStore) else None for split in splits}
    size = (None if len(sizes) > 1 or max_side else sizes.pop()) or (None, None)
    features = {
        "image": tfds.features.Image(shape=(*size, source.channels)),
        "file_name": tfds.features.Text(),
    }
    metadata = {}
    if source.labelled:
        label = tfds.features.ClassLabel(names=list(source.class_names))
        features["label"] = tfds.features.Sequence(label) if source.multi_label else label
        if source.multi_label:
            metadata["max_labels"] = max(split.select([0]).labels().shape[1] for split in splits)
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version(VERSION), str(folder), module_name="")
    info = tfds.core.DatasetInfo(
        builder=identity,
        description=f"Prepared by vit-jax from a source with the fingerprint {source.fingerprint}.",
        features=tfds.features.FeaturesDict(features),
        supervised_keys=("image", "label") if source.labelled else None,
        metadata=tfds.core.MetadataDict(metadata),
        disable_shuffling=not all(_reorders(split) or split.store.shuffled for split in splits),
    )
    info.set_file_format("array_record")
    template = tfds.core.ShardedFileTemplate(folder, dataset_name=name, filetype_suffix="array_record")
    infos = [
        tfds.core.SplitInfo(role, shard_lengths, num_bytes, template.replace(split=role))
        for role, (shard_lengths, num_bytes) in lengths.items()
    ]
    info.set_splits(tfds.core.SplitDict(infos))
    info.write_to_directory(folder)
