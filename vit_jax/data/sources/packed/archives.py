"""Reads the files in a tar or zip archive in one pass, and refuses an archive that is not whole."""

import contextlib
import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

from vit_jax.data import listing
from vit_jax.data.sources.packed import extents, inventory
from vit_jax.data.sources.packed.inventory import Pack
from vit_jax.errors import UserError

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_MOST_PADDING = 2**20  # tar pads to 10 KiB unless it is told otherwise.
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


@contextlib.contextmanager
def _explained(pack: Pack) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        where = f"{pack.name} in {pack.path}" if pack.start else pack.path
        raise inventory.damaged(where, str(error).splitlines()[0].rstrip(":")) from None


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
            if not entry.is_dir():
                yield Member(entry.filename, 0, entry.file_size, partial(archive.open, entry))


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


def files(pack: Pack, wanted: Callable[[str], bool]) -> Iterator[tuple[Member, bytes]]:
    """The wanted files, in stored order. A tar inside the archive is read as a folder of its name."""

    def walk(members: Iterator[Member], folder: str) -> Iterator[tuple[Member, bytes]]:
        for member in members:
            name = posixpath.join(folder, member.name)
            if any(map(listing.is_clutter, name.split("/"))):
                continue
            if name.lower().endswith(".tar"):
                yield from walk(_tar_members(member.open(), member.offset, "r:"), name[: -len(".tar")])
            elif wanted(name):
                yield member._replace(name=name), member.open().read()

    with _explained(pack):
        yield from walk(_members(pack), "")
