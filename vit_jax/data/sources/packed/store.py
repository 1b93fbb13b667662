"""Indexes packs on all cores, and presents them as a source with random access."""

import copy
import hashlib
import json
import logging
import posixpath
import re
import shutil
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from vit_jax import limits, storage
from vit_jax.components import Section
from vit_jax.data import depth, fields, images, listing, order, parallel, roles
from vit_jax.data.sources import leftovers, table
from vit_jax.data.sources.packed import archives, imagenet, inventory, labels, parquet
from vit_jax.data.sources.packed.extents import Extent
from vit_jax.data.sources.packed.index import Index, Keys
from vit_jax.data.sources.packed.inventory import Pack
from vit_jax.data.splits import Example, Ids, Source, Split, Store, as_array
from vit_jax.errors import UserError

logger = logging.getLogger(__name__)

_VERSION = 4  # Of the saved indexes: raise it when the rules change.
# What Hugging Face, timm, img2dataset and OpenCLIP write about their shards.
_ABOUT_SHARDS = re.compile(r"(_infos?|_stats|\bstate|\bsizes|\bdataset_dict)\.json$")


class _Job(NamedTuple):
    pack: Pack
    keys: Keys
    scratch: str

    def file(self, suffix: str) -> storage.Path:
        identity = json.dumps([_VERSION, self.pack, self.keys]).encode()
        return storage.as_path(self.scratch) / f"{hashlib.sha256(identity).hexdigest()[:24]}.{suffix}"


class PackedStore(Store):
    """The images of all the packs, or a `part` of them."""

    _labels: np.ndarray

    def __init__(self, jobs: Sequence[_Job], indexes: Sequence[Index], values: dict[str, np.ndarray]):
        self._values, self.fields = values, fields.described(values)
        self._paths = [job.pack.path for job in jobs]
        self._holders = [
            str(job.file("images")) if index.spooled else job.pack.path
            for job, index in zip(jobs, indexes, strict=True)
        ]
        self._packs = np.repeat(np.arange(len(jobs)), [len(index.names) for index in indexes])
        self._names = np.array([name for index in indexes for name in index.names], object)
        self._extents = np.concatenate([index.extents for index in indexes])
        self._checksums = np.array([each for index in indexes for each in index.checksums], np.uint64)
        self._has_imagenet = any(map(imagenet.is_its_image, self._names))
        self.count, self.remote = len(self._names), any(map(storage.is_remote, self._holders))
        self.scale = depth.Scale.of(each for index in indexes for each in index.extremes)

    def part(self, rows: np.ndarray, labels: np.ndarray) -> "PackedStore":
        part = copy.copy(self)
        part.count, part._labels, part._values = len(rows), labels, fields.at(self._values, rows)
        part._packs, part._names = self._packs[rows], self._names[rows]
        part._extents, part._checksums = self._extents[rows], self._checksums[rows]
        return part

    def labels(self, ids: Ids) -> np.ndarray:
        return self._labels[as_array(ids)]

    def key(self, id_: int) -> str:
        return self._names[id_]

    def name(self, id_: int) -> str:
        return f"{self._names[id_]} in {self._paths[self._packs[id_]]}"

    def digest(self) -> bytes:
        parts = order.hash_names(self._names), self._extents[:, 1:], self._labels
        return hashlib.sha256(
            b"".join(part.tobytes() for part in parts) + fields.as_bytes(self._values)
        ).digest()

    def checksums(self, ids: Ids) -> np.ndarray | None:
        # ImageNet has copies across its splits, and published figures rest on those splits as they are.
        return None if self._has_imagenet else self._checksums[as_array(ids)]

    def examples(self, ids: Ids) -> Iterator[Example]:
        for position, id_ in enumerate(ids):
            offset, size, checksum = self._extents[id_].tolist()
            # TFDS and torchvision do not turn ImageNet's photos, and published figures rest on that.
            upright = not imagenet.is_its_image(self._names[id_])
            extent = Extent(self._holders[self._packs[id_]], offset, size, checksum, upright)
            yield Example(position, extent, self._labels[id_], fields.at(self._values, id_))

    def picture(self, content: Extent) -> images.Picture:
        return images.open_image(content.read(), upright=content.upright, pixel_range=self.pixel_range)

    def rows(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        raise TypeError("Training cannot read packed images. Prepare them first.")


def open_packs(spec: Section, packs: Sequence[Pack], scratch: storage.Path) -> Source:
    """Reads each pack that `scratch` has no index of. The source reads from `scratch` too."""
    if broken := [pack.path for pack in packs if pack.size < 0]:
        raise UserError(f"{broken[0]} cannot be read. Is it a broken link?")
    for pack in packs:
        limits.check_file(pack.path)
    keys = Keys(spec.image_key, spec.label_key)
    release = imagenet.Release(spec.source, packs) if any(pack.is_official for pack in packs) else None
    packs = release.packs if release else _without_withheld(inventory.arrange(spec, packs), keys)
    lengths = inventory.listed_lengths(spec.source, packs)
    jobs = [_Job(pack, keys, str(scratch)) for pack in packs]
    _index_all(jobs, scratch)
    saved = (job.file("json") for job in jobs)
    indexes = list(parallel.map_ahead(Index.load, saved, remote=storage.is_remote(scratch)))
    indexed = list(zip(packs, indexes, strict=True))
    problems: dict[int, str] = {}  # By an image's place among those of all the packs.
    start = 0
    for pack, index in indexed:
        count = len(index.names)
        if (listed := lengths.get(pack.path, count)) != count:
            raise inventory.damaged(pack.path, f"it has {count:,} of _info.json's {listed:,} images")
        if release:
            release.label(pack, index)
        problems |= {start + place: problem for place, problem in index.problems}
        start += count
        if (spec.target_key or spec.mask_key) and not spec.label_key:
            index.labels = None
    values = {
        name: fields.column(name, [x for pack in packs for x in parquet.Table(pack, keys).field(spec, name)])
        for name in (fields.wanted(spec) if packs[0].is_parquet else ())
    }
    if not (store := PackedStore(jobs, indexes, values)).count:
        raise UserError(f"{spec.source} holds no images. If it holds other archives, unpack it first.")
    rows = labels.read(spec, indexed, store.name)
    rows = rows.noting(doubts=() if release else _unread(spec, indexed, scratch))
    places = enumerate(rows.image.tolist())
    unusable = {row: f"{store.name(at)} {problems[at]}" for row, at in places if at in problems}
    has_lists = any(isinstance(label, list) for index in indexes for label in index.labels or ())
    return table.to_source(
        spec,
        rows,
        lambda members, numbers: Split.whole(store.part(rows.image[members], numbers)),
        problems=unusable,
        declared=labels.declared_names(indexed, rows),
        multi_label=has_lists and bool(rows.class_names),
    )


def _unread(spec: Section, indexed: labels.Indexed, scratch: storage.Path) -> Iterator[str]:
    """Doubts about the files in and beside the packs that may hold labels or splits."""
    root, count = str(storage.as_path(spec.source)), sum(len(index.names) for _, index in indexed)
    others = listing.list_files(root)[1] if storage.as_path(root).is_dir() else []
    plans = [file.path for file in others if posixpath.basename(file.path) == "prepared_from.json"]
    own = (f"{scratch}/", *(listing.join(root, posixpath.dirname(plan) + "/") for plan in plans))
    places = {
        file.path: root
        for file in others
        if file.size > count  # One that has less than a byte for each image says nothing of them.
        and not (inventory.is_pack(file.path) or listing.join(root, file.path).startswith(own))
    }
    places |= {name: pack.path for pack, index in indexed for name in index.unread}
    if unread := [x for x in leftovers.candidates([*places], spec.ignore) if not _ABOUT_SHARDS.search(x)]:
        kinds = sorted({f"*{posixpath.splitext(name)[1]}" for name in unread})
        yield (
            f"Files such as {unread[0]} in {places[unread[0]]} are not read, but may hold labels or splits. "
            "If they do, unpack the images beside them, and give that folder as the source. If not, set "
            f"{roles.ignoring(spec, ','.join(kinds))}."
        )


def _without_withheld(packs: list[Pack], keys: Keys) -> list[Pack]:
    """Leaves out a Parquet test split with no labels. Reading every footer also finds a cut file early."""
    if not packs[0].is_parquet:
        return packs
    first_other = next((pack for pack in packs if pack.role != "test"), None)

    def has_labels(pack: Pack) -> bool:
        file = parquet.Table(pack, keys)
        # Labels cost a request for each row group, so they are read only where they decide.
        decides = pack.role == "test" or pack == first_other
        return decides and any(label not in (None, "", -1) for label in file.labels() or ())

    found = parallel.map_ahead(has_labels, packs, remote=storage.is_remote(packs[0].path), chunk=1)
    labelled = {pack.role for pack, has in zip(packs, found, strict=True) if has}
    if not labelled or "test" in labelled or all(pack.role != "test" for pack in packs):
        return packs
    logger.info("Not using the test split, which has no labels.")
    return [pack for pack in packs if pack.role != "test"]


def _index_all(jobs: Sequence[_Job], scratch: storage.Path) -> None:
    done = {path.name for path in scratch.iterdir()} if scratch.exists() else set()
    # The largest go first, so that no core is left alone with one at the end.
    pending = [
        job for job in sorted(jobs, key=lambda job: -job.pack.size) if job.file("json").name not in done
    ]
    if not pending:
        return
    size = sum(job.pack.size for job in pending)
    if not storage.is_remote(scratch):
        scratch.mkdir(parents=True, exist_ok=True)
        # A tar with the wrong name may be compressed too, but opening each to see would be slow in a bucket.
        copied = sum(job.pack.size for job in pending if not job.pack.name.lower().endswith(".tar"))
        if copied > (free := shutil.disk_usage(scratch).free):
            raise UserError(
                f"Shuffling these files needs about {copied / 1e9:,.1f} GB in {scratch}, where "
                f"{free / 1e9:,.1f} GB is free. Name a larger disk, or a gs:// folder, with --scratch."
            )
    logger.info("Checking %s of images. Progress is kept in %s.", tqdm.format_sizeof(size, "B"), scratch)
    with tqdm(desc="checking", total=size, unit="B", unit_scale=True, disable=None, leave=False) as progress:
        for finished in parallel.in_processes(_index, pending, most=len(pending), size=size):
            progress.update(finished)


def _index(job: _Job) -> int:
    pack, spool = job.pack, job.file("images")
    if pack.is_parquet:
        found = parquet.Table(pack, job.keys).read(spool)
    else:
        found = archives.read_webdataset(pack, job.keys, spool)
    found.save(job.file("json"))
    return pack.size
