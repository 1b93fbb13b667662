"""Indexes packs on all cores, and presents them as a source with random access."""

import collections
import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from vit_jax import limits, storage
from vit_jax.components import Section
from vit_jax.data import depth, images, order, parallel, roles
from vit_jax.data.sources.packed import archives, imagenet, inventory, labels, parquet
from vit_jax.data.sources.packed.extents import Extent
from vit_jax.data.sources.packed.index import Index, Keys
from vit_jax.data.sources.packed.inventory import Pack
from vit_jax.data.splits import Example, Ids, Source, Split, Store, as_array
from vit_jax.errors import UserError

logger = logging.getLogger(__name__)

_VERSION = 3  # Of the saved indexes: raise it when the rules change.


class _Job(NamedTuple):
    pack: Pack
    keys: Keys
    scratch: str

    def file(self, suffix: str) -> storage.Path:
        identity = json.dumps([_VERSION, self.pack, self.keys]).encode()
        return storage.as_path(self.scratch) / f"{hashlib.sha256(identity).hexdigest()[:24]}.{suffix}"


class PackedStore(Store):
    """The `rows` of the images of all the packs."""

    def __init__(self, table: "_Table", rows: np.ndarray, labels: np.ndarray):
        self.count = len(rows)
        self.remote = any(map(storage.is_remote, table.holders))
        self._table, self._rows, self._labels = table, rows, labels

    def labels(self, ids: Ids) -> np.ndarray:
        return self._labels[as_array(ids)]

    def key(self, id_: int) -> str:
        return self._table.names[self._rows[id_]]

    def name(self, id_: int) -> str:
        return self._table.describe(self._rows[id_])

    def digest(self) -> bytes:
        keys = order.hash_names(map(self.key, range(self.count)))
        sizes_and_checksums = self._table.extents[self._rows, 1:]
        return hashlib.sha256(
            keys.tobytes() + sizes_and_checksums.tobytes() + self._labels.tobytes()
        ).digest()

    def examples(self, ids: Ids) -> Iterator[Example]:
        for position, id_ in enumerate(ids):
            yield Example(position, self._table.extent(self._rows[id_]), self._labels[id_])

    def picture(self, content: Extent) -> images.Picture:
        return images.open_image(content.read(), upright=content.upright, pixel_range=self.pixel_range)

    def rows(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        raise TypeError("Training cannot read packed images. Prepare them first.")


class _Table:
    def __init__(self, jobs: Sequence[_Job], indexes: Sequence[Index]):
        self._paths = [job.pack.path for job in jobs]
        self.holders = [
            str(job.file("images")) if index.spooled else job.pack.path
            for job, index in zip(jobs, indexes, strict=True)
        ]
        self._packs = np.repeat(np.arange(len(jobs)), [len(index.names) for index in indexes])
        self.names = [name for index in indexes for name in index.names]
        self.extents = np.concatenate([index.extents for index in indexes])
        starts = np.searchsorted(self._packs, np.arange(len(jobs))).tolist()
        self.problems = {
            start + place: f"{self.describe(start + place)} {problem}"
            for start, index in zip(starts, indexes, strict=True)
            for place, problem in index.problems
        }

    def describe(self, row: int) -> str:
        return f"{self.names[row]} in {self._paths[self._packs[row]]}"

    def extent(self, row: int) -> Extent:
        offset, size, checksum = self.extents[row].tolist()
        # TFDS and torchvision do not turn ImageNet's photos, and published figures rest on that.
        upright = not imagenet.is_its_image(self.names[row])
        return Extent(self.holders[self._packs[row]], offset, size, checksum, upright)


def open_packs(spec: Section, packs: Sequence[Pack], scratch: storage.Path, image_key: str | None) -> Source:
    """Reads each pack that `scratch` has no index of. The source reads from `scratch` too."""
    if broken := [pack.path for pack in packs if pack.size < 0]:
        raise UserError(f"{broken[0]} cannot be read. Is it a broken link?")
    for pack in packs:
        limits.check_file(pack.path)
    keys = Keys(image_key, spec.label_key)
    release = imagenet.Release(spec.source, packs) if any(pack.is_official for pack in packs) else None
    packs = release.packs if release else _without_withheld(inventory.arrange(spec.source, packs), keys)
    lengths = inventory.listed_lengths(spec.source, packs)
    jobs = [_Job(pack, keys, str(scratch)) for pack in packs]
    _index_all(jobs, scratch)
    indexes = list(
        parallel.map_ahead(Index.load, (job.file("json") for job in jobs), remote=storage.is_remote(scratch))
    )
    indexed = list(zip(packs, indexes, strict=True))
    for pack, index in indexed:
        if (length := lengths.get(pack.path, len(index.names))) != len(index.names):
            raise inventory.damaged(
                pack.path, f"it has {len(index.names):,} of _info.json's {length:,} images"
            )
        if not index.names and not pack.is_parquet:
            logger.warning("%s holds no images.", pack.name)
        if release:
            release.label(pack, index)
    table = _Table(jobs, indexes)
    if not table.names:
        raise UserError(f"{spec.source} holds no images. If it holds other archives, unpack it first.")
    labelling = labels.assign(spec, indexed)
    splits, skipped = {}, []
    scale = depth.Scale.of(each for index in indexes for each in index.extremes)
    names = roles.split_names(spec, labelling.rows)
    by_name: dict[str, list[int]] = collections.defaultdict(list)
    for name, members in labelling.rows.items():
        by_name[names[name]] += members
    for name, members in by_name.items():
        skipped += [table.problems[row] for row in members if row in table.problems]
        rows = as_array([row for row in members if row not in table.problems])
        splits[name] = Split.whole(PackedStore(table, rows, labelling.labels[rows]))
        splits[name].store.scale = scale
    if skipped:
        _report(skipped, spec)
    multi_label = labelling.labels.ndim == 2
    source = Source(spec.source, splits, labelling.class_names, 3, multi_label, skipped=tuple(skipped))
    unread = [
        f"{index.tables[0]} in {pack.path} is not read. If it holds the labels, unpack the archive and give "
        "its folder as the source."
        for pack, index in indexed
        if index.tables and index.labels is None
    ]
    return source.noting([*labelling.notes, *roles.renaming_note(names)], [*labelling.cautions, *unread[:1]])


def _without_withheld(packs: list[Pack], keys: Keys) -> list[Pack]:
    """Leaves out a Parquet test split with no labels. Reading every footer also finds a cut file early."""
    if not packs[0].is_parquet:
        return packs
    first_other = next((pack for pack in packs if pack.role != "test"), None)

    def has_labels(pack: Pack) -> bool:
        table = parquet.Table(pack, keys)
        # Labels cost a request for each row group, so they are read only where they decide.
        decides = pack.role == "test" or pack == first_other
        return decides and not all(map(labels.is_missing, table.labels() or ()))

    found = parallel.map_ahead(has_labels, packs, remote=storage.is_remote(packs[0].path), chunk=1)
    labelled = {pack.role for pack, has in zip(packs, found, strict=True) if has}
    if not labelled or "test" in labelled or all(pack.role != "test" for pack in packs):
        return packs
    logger.info("Not using the test split, which has no labels.")
    return [pack for pack in packs if pack.role != "test"]


def _index_all(jobs: Sequence[_Job], scratch: storage.Path) -> None:
    done = {path.name for path in scratch.iterdir()} if scratch.exists() else set()
    # The largest go first, so that no core is left alone with one at the end.
    pending = sorted(
        (job for job in jobs if job.file("json").name not in done), key=lambda job: -job.pack.size
    )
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


def _report(problems: Sequence[str], spec: Section) -> None:
    shown = "".join(f"\n  {problem}" for problem in problems[:10]) + "\n  ..." * (len(problems) > 10)
    if not spec.skip_unreadable:
        raise UserError(
            f"{len(problems):,} image(s) in {spec.source} cannot be used:{shown}\n"
            "Leave them out with --skip_unreadable. The files will not be checked again."
        )
    logger.warning("Skipping %s unreadable image(s):%s", f"{len(problems):,}", shown)
