"""Reads the files in a tar or zip archive in one pass, and refuses an archive that is not whole."""

import bz2
import copy
import lzma
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

from vit_jax import limits, storage
from vit_jax.data import listing, zips
from vit_jax.data.sources.packed import extents, index, inventory
from vit_jax.data.sources.packed.inventory import Pack
from vit_jax.errors import UserError, unknown

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_MOST_PADDING = 2**20  # tar pads to 10 KiB unless it is told otherwise.
_EXTENDED = (b"L", b"K", b"x", b"g", b"X")  # The types of those tar headers.
_DAMAGE = (*zips.DAMAGE, tarfile.TarError, lzma.LZMAError, RecursionError)
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    open: Callable[[], Any]


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive, and says nothing."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # The block of zeros that ends a whole archive.
                raise
            raise tarfile.ReadError(f"no valid header at byte {tar.offset:,}") from None

    def _proc_member(self, tar: tarfile.TarFile) -> Any:
        """tarfile's hook for subclasses. It is about to read a long name or an extended header whole."""
        if self.size < 0 or (self.type in _EXTENDED and self.size > limits.NOTE_BYTES.most):
            raise tarfile.ReadError(f"the header at byte {tar.offset:,} states {self.size:,} bytes")
        return super()._proc_member(tar)  # type: ignore[misc]


def _tar_members(file: IO[bytes], start: int, mode: Any) -> Iterator[Member]:
    with tarfile.open(fileobj=file, mode=mode, tarinfo=_StrictHeader) as tar:
        while entry := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            name = posixpath.normpath(entry.name).lstrip("/")
            if entry.isreg():
                yield Member(name, start + entry.offset_data, entry.size, partial(tar.extractfile, entry))
            elif (entry.islnk() or entry.issym()) and listing.is_image(name):
                raise UserError(
                    f"{name} is a link, which cannot be followed inside an archive. Unpack the archive, and "
                    "prepare the folder."
                )
        # A download that reserved its space has zeros where it stopped. This also checks gzip's CRC.
        rest = tar.fileobj.read(_MOST_PADDING)
        if len(rest) == _MOST_PADDING or any(rest):
            raise tarfile.ReadError(f"the archive ends at byte {tar.offset:,}, but the file goes on")


def _zip_members(file: IO[bytes]) -> Iterator[Member]:
    with zipfile.ZipFile(file) as archive:
        for entry in sorted(archive.infolist(), key=lambda entry: entry.header_offset):
            if entry.flag_bits & 1 or entry.compress_type not in _ZIP_METHODS:
                raise UserError(
                    f"{entry.filename} is encrypted, or compressed in a way that Python cannot read. Unpack "
                    "the archive, and prepare the folder."
                )
            if not entry.filename:
                raise zipfile.BadZipFile("a file in it has no name")
            if not entry.is_dir():
                yield Member(entry.filename, 0, entry.file_size, partial(_open_in_zip, archive, entry))


def _open_in_zip(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    if entry.compress_type != zipfile.ZIP_BZIP2:
        return archive.open(entry)
    # However little is asked for, zipfile expands 4 KB of bzip2 at once, which can be gigabytes.
    packed = copy.copy(entry)
    packed.compress_type, packed.file_size = zipfile.ZIP_STORED, entry.compress_size
    del packed.CRC  # bzip2 has its own.
    return bz2.BZ2File(archive.open(packed))


def needs_spool(pack: Pack) -> bool:
    """Whether its images cannot be read where they lie."""
    return not pack.name.lower().endswith(".tar") or _is_compressed(pack)


def _is_compressed(pack: Pack) -> bool:
    return extents.read_range(pack.path, pack.start, min(pack.size, 6)).startswith(_COMPRESSED)


def _members(pack: Pack, buffer: int | None = None) -> Iterator[Member]:
    file = extents.open_range(pack.path, pack.start, pack.size, buffer=buffer)
    if pack.name.lower().endswith(".zip"):
        return _zip_members(file)
    return _tar_members(file, pack.start, "r:*" if _is_compressed(pack) else "r:")


def inner_tars(pack: Pack) -> list[Pack]:
    """The tars in a plain tar, from its headers alone."""
    with inventory.blaming(pack, _DAMAGE):
        return [
            pack._replace(name=member.name, start=member.offset, size=member.size)
            for member in _members(pack, buffer=2048)
            if inventory.is_pack(member.name)
        ]


def files(pack: Pack, wanted: Callable[[Member], bool]) -> Iterator[tuple[Member, bytes]]:
    """The wanted files, in stored order. A tar inside the archive is read as a folder of its name."""

    def walk(members: Iterator[Member], folder: str) -> Iterator[tuple[Member, bytes]]:
        for member in members:
            name = posixpath.join(folder, member.name)
            if any(map(listing.is_clutter, name.split("/"))):
                continue
            limits.NESTING.check(pack.path, name.count("/"), "Flatten its folders.")
            if name.lower().endswith(".tar"):
                yield from walk(_tar_members(member.open(), member.offset, "r:"), name[: -len(".tar")])
            elif wanted(member := member._replace(name=name)):
                limits.IMAGE_BYTES.check(f"{name} in {pack.path}", member.size, "Remove it, or shrink it.")
                # Given no size, zipfile expands a gigabyte before it compares with the stated one.
                yield member, member.open().read(member.size + 1)

    with inventory.blaming(pack, _DAMAGE):
        yield from walk(_members(pack), "")


# Indexes an archive's images, with the labels that WebDataset keeps beside them in KEY.cls or KEY.json.

_Samples = dict[str, dict[str, Any]]  # The fields of each key.


def read_webdataset(pack: Pack, keys: index.Keys, spool: storage.Path) -> index.Index:
    others: dict[str, int] = {}  # The size of each file that is no image.
    samples: _Samples = {}  # A sample's small files may come before or after its image.
    sidecars = ("cls", "json", keys.label)

    def wanted(member: Member) -> bool:
        if listing.is_image(member.name):
            return keys.image in (None, _key_and_kind(member.name)[1])
        others[member.name] = member.size
        key, _, kind = member.name.rpartition(".")
        if kind in sidecars:
            samples.setdefault(key, {})
        return kind in sidecars and member.size <= limits.NOTE_BYTES.most

    def images() -> Iterator[index.Found]:
        for member, content in files(pack, wanted):
            if listing.is_image(member.name):
                yield index.Found(member.name, content, member.offset)
            else:
                samples[member.name.rpartition(".")[0]] |= _fields(pack, member.name, content, keys.label)

    found = index.collect(images(), spool if needs_spool(pack) else None)
    if keys.image and not found.names:
        raise UserError(f"{pack.path} has no images named KEY.{keys.image}. Check --image_key.")
    bare = (name.rpartition(".")[0] for name in found.names)
    owners = [stem if stem in samples else _key_and_kind(stem)[0] for stem in bare]
    # A large file, such as COCO's annotations, was not read. That matters if an image has its key.
    for name in (f"{key}.{kind}" for key in owners for kind in sidecars):
        limits.NOTE_BYTES.check(f"{name} in {pack.path}", others.get(name, 0), "Keep only its label.")
    _label(pack, found, owners, samples, keys.label)
    stems = {stem for name in found.names for stem in (name, name.rpartition(".")[0], _key_and_kind(name)[0])}
    twins = {name for name in others if name.rpartition(".")[0] in stems}
    # A file with less than a byte for each image says nothing of them.
    found.unread = [name for name, size in others.items() if name not in twins and size > len(found.names)]
    if found.labels is None:  # One of each kind stands for the rest.
        found.unread += {posixpath.splitext(name)[1]: name for name in sorted(twins)}.values()
    return found


def _key_and_kind(name: str) -> tuple[str, str]:
    """WebDataset ends a key at the first dot of the file's own name."""
    folder, base = posixpath.split(name)
    key, _, kind = base.partition(".")
    return posixpath.join(folder, key), kind


def _fields(pack: Pack, name: str, content: bytes, label_key: str | None) -> dict[str, Any]:
    """What a small file says of its sample. Only the values that may be needed are kept."""
    kind = name.rpartition(".")[2]
    try:
        text = content.decode("utf-8-sig").strip()
        is_json = kind == "json" or re.fullmatch(r"-?(0|[1-9]\d*)", text)
        value = limits.parse_json("it", text) if is_json else text
    except ValueError as error:
        raise UserError(f"{name} in {pack.path} cannot be read: {str(error).rstrip('.')}.") from None
    fields = value if isinstance(value, dict) else {kind: value}
    needed = (label_key, *index.USUAL_LABELS, "filename")
    return {field: value if field in needed else None for field, value in fields.items()}


def _label(pack: Pack, found: index.Index, keys: list[str], samples: _Samples, label_key: str | None) -> None:
    """`keys` has the key of each image."""
    own = [samples.get(key, {}) for key in keys]
    found.fields = sorted(set().union(*own))
    if label_key and label_key not in found.fields:
        raise unknown(f"--label_key for {pack.path}", label_key, found.fields)
    field = next((each for each in (label_key, "cls", *index.USUAL_LABELS) if each in found.fields), None)
    if field or pack.is_shard:
        _check_one_image_each(pack, keys, found.names)
    if not field:
        return
    if lone := {key for key, fields in samples.items() if field in fields} - {*keys}:
        raise UserError(f"The sample {min(lone)} in {pack.path} has a label but no image.")
    found.labels = [fields.get(field) for fields in own]
    originals = (fields.get("filename") for fields in own)
    found.names = [x if isinstance(x, str) else name for x, name in zip(originals, found.names, strict=True)]


def _check_one_image_each(pack: Pack, keys: list[str], names: list[str]) -> None:
    seen: dict[str, str] = {}
    for key, name in zip(keys, names, strict=True):
        if key in seen:
            kinds = sorted({_key_and_kind(each)[1] for each in (seen[key], name)})
            cure = f"Choose with --image_key={' or --image_key='.join(kinds)}."
            raise UserError(
                f"The sample {key} in {pack.path} has more than one image. "
                + (cure if len(kinds) > 1 else "Keys must differ within a shard.")
            )
        seen[key] = name
