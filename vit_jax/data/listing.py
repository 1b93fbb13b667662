"""Lists the files under a folder, on a disk or in a bucket, without what operating systems leave there."""

import contextlib
import fnmatch
import functools
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from vit_jax import cache, faults, limits, storage
from vit_jax.data import images, npy, parallel
from vit_jax.errors import UserError

_IMAGE_SUFFIXES = tuple(images.EXTENSIONS)
_EXTENSION = re.compile(r"\.[A-Za-z][^./]*$")  # 1.2.840 has none.
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"}
_HIDDEN = re.compile(rf"/(\.|({'|'.join(map(re.escape, _CLUTTER))})(/|$))", re.IGNORECASE)


class File(NamedTuple):
    path: str  # Relative to the folder, with "/".
    size: int  # -1 if it does not exist, as for a broken link.
    modified: int
    changed: int = 0  # Programs can put the time of modification back, but not this.


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _CLUTTER


def is_image(path: str) -> bool:
    return path.lower().endswith(_IMAGE_SUFFIXES)


def without_suffix(path: str) -> str:
    return path.rpartition(".")[0] if is_image(path) else path


def stem(path: str) -> str:
    return composed(without_suffix(path.replace("\\", "/").rpartition("/")[2]))


# macOS spells accents as two characters and others as one; both are the same name.
composed: Callable[[str], str] = functools.partial(unicodedata.normalize, "NFC")


def join(root: str, path: str) -> str:
    return path if storage.is_remote(path) else os.path.join(root, path)


def ignoring(patterns: str | None) -> Callable[[str], bool]:
    """Whether a run of a path's parts fits one of the patterns. "*." fits a name with no extension."""
    each = [composed(pattern).strip().strip("/").split("/") for pattern in (patterns or "").split(",")]

    def is_ignored(path: str) -> bool:
        parts = composed(path).split("/")
        return (["*."] in each and not _EXTENSION.search(path)) or any(
            all(x == wanted or fnmatch.fnmatch(x, wanted) for x, wanted in zip(parts[at:], run, strict=False))
            for run in each
            for at in range(len(parts) - len(run) + 1)
        )

    return is_ignored if patterns else lambda path: False


def names_in(folder: str) -> list[str]:
    """Empty if it is no folder that can be listed."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError, ValueError):
        if storage.is_remote(folder):
            return [path.name for path in storage.as_path(folder).iterdir()]
        return os.listdir(folder)
    return []


def describe_all(root: str, paths: Sequence[str]) -> list[File]:
    if storage.is_remote(root) or (paths and storage.is_remote(paths[0])):
        return list(parallel.map_ahead(functools.partial(describe, root), paths, remote=True, chunk=64))
    found, prefix = [], os.path.join(root, "")
    new = functools.partial(tuple.__new__, File)  # File's own constructor takes a fifth of the time here.
    for path in paths:
        try:
            status = os.stat(path if path[:1] == "/" else prefix + path)
            found.append(new((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)))
        except (OSError, ValueError):
            found.append(describe(root, path))
    return found


def describe(root: str, path: str) -> File:
    full = join(root, path)
    try:
        if storage.is_remote(full):
            return _remote_file(path, storage.bucket_client().info(full))
        status = os.stat(full)
    except (OSError, ValueError) as error:
        if storage.is_remote(full) or faults.classify(error) == faults.Fault.PASSING:
            faults.check(error, full)
        return File(path, -1, 0)
    return File(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def list_files(root: str, ignore: str | None = None) -> tuple[list[File], list[File]]:
    """The images under `root`, and everything else, both sorted by path."""
    found: list[File] = []
    others: list[File] = []
    is_ignored = ignoring(ignore)
    for file in _walk_bucket(root) if storage.is_remote(root) else _walk(root, "", ()):
        (found if is_image(file.path) and not is_hidden(file.path) else others).append(file)
    found += without_extension(root, [file for file in others if not is_hidden(file.path)])
    if ignore:
        others, found = others + found, [file for file in found if not is_ignored(file.path)]
    return sorted(found), sorted({*others}.difference(found) if others else ())


def is_hidden(path: str) -> bool:
    return bool(_HIDDEN.search("/" + path))


def without_extension(root: str, files: Sequence[File]) -> list[File]:
    """Those that have no extension, but begin as images do."""

    def is_picture(file: File) -> bool:
        path = storage.as_path(join(root, file.path))
        with faults.explained(path), contextlib.suppress(IsADirectoryError), path.open("rb") as opened:
            return images.is_picture(opened.read(32))
        return False

    def read() -> list[bool]:
        return list(parallel.map_ahead(is_picture, bare, remote=storage.is_remote(root)))

    bare = sorted(file for file in files if file.size > 0 and not _EXTENSION.search(file.path))
    verdicts = cache.remember("pictures", (root, bare), read) if len(bare) > 1 else map(is_picture, bare)
    return [file for file, verdict in zip(bare, verdicts, strict=True) if verdict]


def _walk(root: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[File]:
    folder = os.path.realpath(os.path.join(root, prefix))
    if any(os.path.commonpath([folder, ancestor]) == folder for ancestor in ancestors):
        yield File(prefix.rstrip("/") + "/", 0, 0)  # A link back up would never end.
        return
    limits.NESTING.check(f"The folders in {root}", len(ancestors), "Flatten them.")
    try:
        with os.scandir(folder) as scan:
            entries = [(entry.name, _is_folder(entry)) for entry in scan]
    except OSError as error:
        raise UserError(f"{os.path.join(root, prefix)} cannot be listed: {error.strerror}.") from None
    yield from describe_all(root, [prefix + name for name, is_folder in entries if not is_folder])
    for name in (name for name, is_folder in entries if is_folder):
        if is_clutter(name):
            yield File(f"{prefix}{name}/", 0, 0)
        else:
            yield from _walk(root, f"{prefix}{name}/", (*ancestors, folder))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False


def _remote_file(path: str, details: dict[str, Any]) -> File:
    return File(path, int(details["size"]), int(details.get("generation") or 0))


def _walk_bucket(root: str) -> Iterator[File]:
    """One listing gives every name with its size; asking file by file would take hours."""
    prefix = root.removeprefix("gs://").rstrip("/") + "/"
    for name, details in storage.bucket_client().find(prefix, detail=True).items():
        if name.startswith(prefix) and not name.endswith("/"):
            yield _remote_file(name.removeprefix(prefix), details)


def find_images(paths: Iterable[storage.PathLike] | storage.PathLike) -> list[str]:
    """The files named, and the images under the folders named, in order. Without images, their .npy files."""
    found = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = str(given) if storage.is_remote(given) else os.path.expanduser(given)
        if storage.as_path(path).is_dir():
            inside, others = list_files(path)
            inside = inside or [file for file in others if npy.is_npy(file.path) and not is_hidden(file.path)]
            if not inside:
                raise no_images(path)
            found += [join(path, file.path) for file in inside]
        elif storage.as_path(npy.file_of(path)).exists():
            found.append(path)
        else:
            raise UserError(f"{path} does not exist.")
    return [name for path in found for name in (npy.images_in(path) if npy.is_npy(path) else [path])]


def default_name(source: str) -> str:
    """A name that TFDS accepts, for a data set made from `source`."""
    tfds_name = source.startswith("tfds:") and re.split("[/:]", source)[1]
    stem = tfds_name or storage.as_path(source).stem.removesuffix(".tar")
    name = re.sub(r"[^a-z0-9]+", "_", stem.lower()).strip("_")
    return name if name[:1].isalpha() else f"images_{name}".rstrip("_")


def no_images(folder: str) -> UserError:
    return UserError(f"{folder} holds no images (files ending in {', '.join(sorted(images.EXTENSIONS))}).")
