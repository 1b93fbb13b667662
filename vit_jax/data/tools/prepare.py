"""Writes any source as a shuffled, sharded TFDS data set in ArrayRecord, which a pod can read."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from vit_jax import environment, faults, lock, migrations, outputs, storage
from vit_jax.data import fields, listing, order, parallel, sources
from vit_jax.data.libraries import tensorflow_datasets
from vit_jax.data.sources import audit, doubts
from vit_jax.data.sources.arrays import ArrayStore
from vit_jax.data.sources.files import FileStore
from vit_jax.data.sources.packed import inventory, spool
from vit_jax.data.sources.packed.store import PackedStore, open_packs
from vit_jax.data.sources.spec import is_path
from vit_jax.data.sources.tfds import checksums, shard_writer
from vit_jax.data.sources.tfds.shard_writer import Item
from vit_jax.data.specs import SourceSpec
from vit_jax.data.splits import Example, Source, Split
from vit_jax.errors import RunFailed, UserError, check_range

logger = logging.getLogger(__name__)

VERSION = "1.0.0"
PLAN = "prepared_from.json"
_RECEIPT = ".finished.json"
_SHARD_BYTES = 512 * 2**20
_IMAGENET = {"train": 1_281_167, "validation": 50_000}
_MOST_SHARDS = 99_999  # Their names have five digits.


@dataclasses.dataclass(frozen=True)
class Prepared:
    name: str
    folder: str
    counts: dict[str, int]
    shards: dict[str, int]
    num_classes: int
    skipped: int  # Unreadable images.
    held_out: bool  # Whether the validation split was taken out of the training images.


@dataclasses.dataclass(frozen=True)
class _Receipt:
    request: str
    files: list[str]
    result: Prepared


def prepare(source: Source, out: storage.PathLike, *, name: str | None = None, **options: Any) -> Prepared:
    """Writes OUT/NAME/1.0.0. Running it again keeps the shards that are finished."""
    target = _Target(out, name or listing.default_name(source.name), **options)
    with target.writing():
        return target.write(source)


def prepare_spec(
    spec: SourceSpec, out: storage.PathLike, *, name: str | None = None, **options: Any
) -> Prepared:
    """`prepare` for a source that is not yet open, which may also be archives or Parquet files."""
    target = _Target(out, name or listing.default_name(spec.source), **options)
    source = None
    if not (packs := _packs_around(spec, target.folder)):
        try:
            source = target.open(spec, functools.partial(sources.open_with_any_labels, learns=False))
        except inventory.NeedsPreparing as packed:
            packs = list(packed.packs)
    if source:
        with target.writing():
            return target.write(source)
    # Opening packs reads all of them, so what can be told from the listing is told first.
    files = _digest([(pack.name, pack.size) for pack in packs])
    request = _digest(packs, spec, target.shards, target.max_side, _excluded(spec))
    target.refuse_others({"files": files, "max_side": target.max_side})
    if (done := target.finished(request)) and not target.scratch.exists():
        return done
    with target.writing():
        if done:
            return done

        def opened(spec: SourceSpec, *, checked: bool) -> Source:
            return sources.with_roles(
                open_packs(spec, packs, target.scratch), spec, learns=False, checked=checked
            )

        return target.write(target.open(spec, opened), {"files": files}, request)


def _check_imagenet(spec: SourceSpec, source: Source) -> None:
    """Recipes take the name at its word, and last shards can be missing with nothing else to show it."""
    for role, whole in _IMAGENET.items():
        parts = [split for each, split in (*source.splits.items(), *source.left_out) if each == role]
        if parts and (count := sum(split.count for split in parts)) != whole:
            found = f"{source.name} gives {count:,} {role} images, but ImageNet has {whole:,}."
            if source.num_classes == 1000:  # Nothing else could pass for it.
                doubts.settle(spec, [f"{found} {doubts.ACCEPT} If not, finish the download."])
            logger.info(found)


def _packs_around(spec: SourceSpec, folder: storage.Path) -> list[inventory.Pack]:
    """With --out inside the source, the finished data set must not pass for the source on a rerun."""
    if not spec.source or not is_path(spec.source):
        return []
    root = str(storage.as_path(spec.source))
    if not str(folder).startswith(f"{root}/") or not (folder / PLAN).exists():
        return []
    found, others = listing.list_files(root)
    outside = [file for file in others if not listing.join(root, file.path).startswith(f"{folder}/")]
    return inventory.in_folder(root, len(found), outside, spec.ignore)


def _excluded(spec: SourceSpec) -> listing.File | None:
    return listing.describe("", str(storage.as_path(spec.exclude))) if spec.exclude else None


def _digest(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


class _Target:
    """The data set's folder, and the scratch space that belongs to it."""

    def __init__(
        self,
        out: storage.PathLike,
        name: str,
        shards: int | None = None,
        max_side: int | None = None,
        scratch: storage.PathLike | None = None,
    ):
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise UserError(f"{name!r} cannot name a TFDS data set. Use lower-case letters, digits and _.")
        check_range("--shards", 1 if shards is None else shards, 1, _MOST_SHARDS)
        check_range("--max_side", 1 if max_side is None else max_side, 1)
        self._name, self.shards, self.max_side = name, shards, max_side
        self.folder = storage.as_path(out) / name / VERSION
        if not (self.folder / PLAN).exists():  # A finished data set may be on a disk that is read-only.
            self.refuse_others({})
            outputs.check_writable(self.folder)
        own = f"scratch-{name}-{_digest(str(self.folder))}"
        cached = storage.as_path(environment.cache_dir("prepare") / own)
        remote = storage.is_remote(self.folder)
        self.scratch = (
            storage.as_path(scratch) / own if scratch else cached if remote else self.folder / ".scratch"
        )
        # ArrayRecord writes only local files, and a rename does not cross disks.
        self._staging = (
            self.folder if not remote else cached if storage.is_remote(self.scratch) else self.scratch
        )

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """The scratch space is kept after a failure, for the rerun."""
        # Beside the data set and not in it, so that a source which is refused leaves no folder behind.
        stem = self.folder.parent.parent / outputs.HIDDEN / f"prepare-{self._name}"
        with lock.hold(self.folder, "--out", stem):
            try:
                with faults.explained(self.folder):
                    yield
                    outputs.remove({self.scratch, self._staging} - {self.folder})
            except UserError:
                raise
            except OSError as error:
                raise RunFailed(
                    f"{self.folder} could not be written: {error}. Rerun the command to carry on."
                ) from None

    def refuse_others(self, plan: dict[str, Any]) -> dict[str, Any]:
        """Refuses to mix shards with another data set's. Returns the plan of the run that began this one."""
        folder = self.folder
        if any(path.is_file() for path in (folder.parent.parent, folder.parent, folder)):
            raise UserError(f"{folder} cannot be made, because a file is in the way. Choose another --out.")
        if not folder.exists() or all(path.name.startswith(".") for path in folder.iterdir()):
            return {}
        begun = storage.read_json(folder / PLAN) if (folder / PLAN).exists() else None
        if isinstance(begun, dict) and (begun := migrations.prepare_plan(begun))["content"] is None:
            plan = plan | {"content": None}
        if not isinstance(begun, dict) or any(begun.get(key) != value for key, value in plan.items()):
            raise UserError(
                f"{folder} holds a data set made from other images or settings. Delete it, or choose another "
                "--out or --name."
            )
        return begun

    def open(self, spec: SourceSpec, open_: Callable[..., Source]) -> Source:
        """An earlier release may have begun this data set, and read the source otherwise."""
        if (begun := self.refuse_others({})) and begun["read_otherwise"] and not spec.ignore:
            source = sources.as_begun(spec, begun["fingerprint"], open_)
        else:
            source = open_(spec, checked=True)
        if self._name == "imagenet2012":
            _check_imagenet(spec, source)
        return source

    def finished(self, request: str) -> Prepared | None:
        """The result of an earlier run with the same files and settings, if all that it wrote is there."""
        if not (self.folder / _RECEIPT).exists():
            return None
        try:
            receipt = storage.typed(_Receipt, storage.read_json(self.folder / _RECEIPT))
        except ValueError as error:
            raise storage.wrong_shape(self.folder / _RECEIPT, f"is not a receipt ({error})") from None
        if receipt.request != request or not set(receipt.files) <= self._present():
            return None
        return dataclasses.replace(receipt.result, folder=str(self.folder))

    def _present(self) -> set[str]:
        return {path.name for path in self.folder.iterdir()}

    def write(
        self, source: Source, plan: dict[str, Any] | None = None, request: str | None = None
    ) -> Prepared:
        if source.channels not in (1, 3):
            raise UserError(
                f"TFDS stores images of 1 or 3 channels, but {source.name} has {source.channels}."
            )
        source.scale.settle()  # Scaling to 8 bits cannot be undone.
        plan = {**(plan or {}), "fingerprint": source.fingerprint, "max_side": self.max_side}
        plan["content"] = source.content
        if source.pixel_range not in (None, (), (0, 1), (0, 255), (0, 65535)):
            plan["pixel_range"] = list(source.pixel_range or ())
        if any(map(_is_ordered_stream, source.splits.values())):
            plan["streams"] = "shuffled"  # So that no shard that was left in order is taken up.
        logger.info("\n".join(audit.understood(source)))
        writers = {role: _SplitWriter(source, split, self.max_side) for role, split in source.splits.items()}
        begun = self.refuse_others(plan).get("shards", {})
        plan["shards"] = {
            role: min(self.shards or begun.get(role) or writer.count_shards(), source.splits[role].count)
            for role, writer in writers.items()
        }
        if not (stored := self.refuse_others(plan)):
            storage.write_json(self.folder / PLAN, stored := plan)
        self._staging.mkdir(parents=True, exist_ok=True)
        for left in self._staging.glob(f"{shard_writer.PARTIAL}*"):  # By a run that was killed.
            left.rmtree()
        lengths = {
            role: self._write_split(writer, role, plan["shards"][role]) for role, writer in writers.items()
        }
        if stored["content"]:  # Otherwise nothing shows that the shards hold these very images.
            known = {role: x for role, writer in writers.items() if (x := writer.checksums()) is not None}
            checksums.save(self.folder, known)
        _write_metadata(source, self._name, self.folder, lengths, self.max_side)
        counts = {role: split.count for role, split in source.splits.items()}
        about = (source.num_classes, len(source.skipped), source.held_out)
        done = Prepared(self._name, str(self.folder), counts, plan["shards"], *about)
        if request:
            files = sorted(name for name in self._present() if not name.startswith("."))
            storage.write_json(self.folder / _RECEIPT, dataclasses.asdict(_Receipt(request, files, done)))
        return done

    def _write_split(self, writer: "_SplitWriter", role: str, shards: int) -> tuple[list[int], int]:
        """Returns each shard's length, and the bytes of them all."""
        prefix, present = f"{self._name}-{role}", self._present()
        bounds = (np.arange(shards + 1) * writer.count // shards).tolist()
        paths = [
            self.folder / f"{prefix}.array_record-{shard:05d}-of-{shards:05d}" for shard in range(shards)
        ]
        pending = {
            str(path): range(start, stop)
            for path, start, stop in zip(paths, bounds[:-1], bounds[1:], strict=True)
            if path.name not in present
        }
        done = writer.count - sum(map(len, pending.values()))
        with tqdm(
            desc=prefix, total=writer.count, initial=done, unit=" images", disable=None, leave=False
        ) as bar:
            for count in writer.write(pending, str(self._staging), self.scratch / role) if pending else ():
                bar.update(count)
        return np.diff(bounds).tolist(), sum(path.stat().length for path in paths)


def _is_ordered_stream(split: Split) -> bool:
    return not split.random_access and not split.store.shuffled


class _SplitWriter:
    """Decides which example is each record of a split, and shares the shards among the cores."""

    def __init__(self, source: Source, split: Split, max_side: int | None):
        self.count, self._split, store = split.count, split, split.store
        # The examples of these stores are only addresses, so other processes can be given them.
        self._portable = type(store) in (FileStore, PackedStore)
        self._encoder = shard_writer.Encoder(
            source.channels,
            source.labelled,
            source.multi_label,
            max_side,
            None if self._portable else store.picture,
            store.stores_pictures,
            store.pixel_range,
            store.masks,
        )

    @functools.cached_property
    def _record_bytes(self) -> float:
        sample = self._split.sample(0, min(self.count, 16))
        return float(np.mean([len(self._encoder.record(item)) for item in _items(sample)]))

    def count_shards(self) -> int:
        return int(np.clip(np.ceil(self._record_bytes * self.count / _SHARD_BYTES), 1, _MOST_SHARDS))

    def checksums(self) -> np.ndarray | None:
        known = self._split.checksums()
        return None if known is None else known[self._positions(range(self.count))]

    def _positions(self, records: range) -> range | np.ndarray:
        """One permutation of the whole split, so that every stretch of it is a fair sample."""
        return records if self._split.store.shuffled else order.permute(records, self.count, keys=1)

    def write(self, pending: dict[str, range], staging: str, scratch: storage.Path) -> Iterator[int]:
        """Writes each path's stretch of the records, and yields its length."""
        split, store = self._split, self._split.store
        copies = spool.copy(split, scratch) if _is_ordered_stream(split) else None

        def shard(path: str, records: range) -> shard_writer.Shard:
            places = self._positions(records)
            items = _items(split, map(copies, places)) if copies else _items(split.select(places))
            remote = storage.is_remote(scratch) if copies else store.remote
            return shard_writer.Shard(
                path, list(items) if self._portable else items, self._encoder, remote, staging
            )

        size = self._record_bytes * sum(map(len, pending.values()))
        # Each worker has one shard on the local disk, which may be small when the data set is in a bucket.
        room = int(shutil.disk_usage(staging).free / (1.5 * size / len(pending)))
        most = min(len(pending), room) if self._portable else 1
        return parallel.in_processes(
            shard_writer.write, itertools.starmap(shard, pending.items()), most=most, size=size
        )


def _items(split: Split, examples: Iterable[Example] | None = None) -> Iterator[Item]:
    for position, content, label, values in examples or split.examples():
        yield Item(content, label, split.key_of(position), split.name_of(position), values)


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
    # Prediction from the original files needs the scale on which they were stored here.
    metadata: dict[str, Any] = {"pixel_range": list(source.pixel_range)} if source.pixel_range else {}
    if source.labelled:
        label = tfds.features.ClassLabel(names=list(source.class_names))
        features["label"] = tfds.features.Sequence(label) if source.multi_label else label
        if source.multi_label:
            metadata["max_labels"] = max(split.select([0]).labels().shape[1] for split in splits)
    for field_name, field in source.fields.items():
        if field_name == fields.MASK:
            feature, metadata["mask_classes"] = (
                tfds.features.Image(shape=(None, None, 1)),
                list(field.classes),
            )
        else:
            feature = tfds.features.Tensor(shape=field.shape, dtype=np.dtype(field.dtype))
        features[fields.PREFIX + field_name] = feature
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version(VERSION), str(folder), module_name="")
    info = tfds.core.DatasetInfo(
        builder=identity,
        description=f"Prepared by vit-jax from a source with the fingerprint {source.fingerprint}.",
        features=tfds.features.FeaturesDict(features),
        supervised_keys=("image", "label") if source.labelled else None,
        metadata=tfds.core.MetadataDict(metadata),
        disable_shuffling=False,  # Readers rely on any stretch of the records being a random sample.
    )
    info.set_file_format("array_record")
    template = tfds.core.ShardedFileTemplate(folder, dataset_name=name, filetype_suffix="array_record")
    infos = [
        tfds.core.SplitInfo(role, shard_lengths, num_bytes, template.replace(split=role))
        for role, (shard_lengths, num_bytes) in lengths.items()
    ]
    info.set_splits(tfds.core.SplitDict(infos))
    info.write_to_directory(folder)
