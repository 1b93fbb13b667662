"""Reads the files in a tar or zip archive in one pass, and refuses an archive that is not whole."""

import bz2
import contextlib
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


@contextlib.contextmanager
def _explained(pack: Pack) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except _DAMAGE as error:
        where = f"{pack.name} in {pack.path}" if pack.start else pack.path
        raise inventory.damaged(where, str(error).partition("\n")[0].rstrip(":")) from None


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
    with _explained(pack):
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

    with _explained(pack):
        yield from walk(_members(pack), "")


# Indexes an archive's images, with the labels that WebDataset keeps beside them in KEY.cls or KEY.json.


def read_webdataset(pack: Pack, keys: index.Keys, spool: storage.Path) -> index.Index:
    sidecars = _Sidecars(pack, keys.label)
    others: dict[str, int] = {}

    def wanted(member: Member) -> bool:
        if listing.is_image(name := member.name):
            return keys.image in (None, _key_and_kind(name)[1])
        others[name] = member.size
        return name.rpartition(".")[2] in ("cls", "json", keys.label) and sidecars.has_room(member)

    def images() -> Iterator[index.Found]:
        for member, content in files(pack, wanted):
            if listing.is_image(member.name):
                yield index.Found(member.name, content, member.offset)
            else:
                sidecars.add(member.name, content)

    found = index.collect(images(), spool if needs_spool(pack) else None)
    if keys.image and not found.names:
        raise UserError(f"{pack.path} has no images named KEY.{keys.image}. Check --image_key.")
    stems = {stem for name in found.names for stem in (name, name.rpartition(".")[0], _key_and_kind(name)[0])}
    sidecars.attach(found)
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


class _Sidecars:
    """The small files of one archive, by key. They may come before or after their images."""

    def __init__(self, pack: Pack, label_key: str | None):
        self._pack, self._label_key = pack, label_key
        self._values: dict[str, dict[str, Any]] = {}  # By extension or JSON field, then by key.
        self._fields: dict[str, set[str]] = {}
        self._file_names: dict[str, str] = {}
        self._too_large: dict[str, Member] = {}

    def has_room(self, member: Member) -> bool:
        """A large file, such as COCO's annotations, is not read. That matters if an image has its key."""
        if member.size <= limits.NOTE_BYTES.most:
            return True
        self._too_large[key := member.name.rpartition(".")[0]] = member
        self._fields.setdefault(key, set())
        return False

    def add(self, name: str, content: bytes) -> None:
        key, _, kind = name.rpartition(".")
        try:
            text = content.decode("utf-8-sig").strip()
            is_json = kind == "json" or re.fullmatch(r"-?(0|[1-9]\d*)", text)
            value = limits.parse_json("it", text) if is_json else text
        except ValueError as error:
            raise UserError(
                f"{name} in {self._pack.path} cannot be read: {str(error).rstrip('.')}."
            ) from None
        fields = value if isinstance(value, dict) else {kind: value}
        self._fields.setdefault(key, set()).update(fields)
        for field in set(fields).intersection((self._label_key, *index.USUAL_LABELS)):
            self._values.setdefault(field, {})[key] = fields[field]
        if isinstance(original := fields.get("filename"), str):
            self._file_names[key] = original

    def attach(self, found: index.Index) -> None:
        stems = (name.rpartition(".")[0] for name in found.names)
        keys = [stem if stem in self._fields else _key_and_kind(stem)[0] for stem in stems]
        for member in filter(None, map(self._too_large.get, keys)):
            limits.NOTE_BYTES.check(
                f"{member.name} in {self._pack.path}", member.size, "Keep only its label."
            )
        found.fields = sorted({field for key in keys for field in self._fields.get(key, ())})
        if self._label_key and self._label_key not in found.fields:
            raise unknown(f"--label_key for {self._pack.path}", self._label_key, found.fields)
        field = next((f for f in (self._label_key, "cls", *index.USUAL_LABELS) if f in found.fields), None)
        if field or self._pack.is_shard:
            self._check_one_image_each(keys, found.names)
        if not field:
            return
        labels = self._values[field]
        if lone := set(labels) - set(keys):
            raise UserError(f"The sample {min(lone)} in {self._pack.path} has a label but no image.")
        found.labels = [labels.get(key) for key in keys]
        found.names = [self._file_names.get(key, name) for key, name in zip(keys, found.names, strict=True)]

    def _check_one_image_each(self, keys: list[str], names: list[str]) -> None:
        seen: dict[str, str] = {}
        for key, name in zip(keys, names, strict=True):
            if key in seen:
                kinds = sorted({_key_and_kind(each)[1] for each in (seen[key], name)})
                cure = f"Choose with --image_key={' or --image_key='.join(kinds)}."
                raise UserError(
                    f"The sample {key} in {self._pack.path} has more than one image. "
                    + (cure if len(kinds) > 1 else "Keys must differ within a shard.")
                )
            seen[key] = name
