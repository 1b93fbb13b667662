"""Lists the files under a folder, on a disk or in a bucket, without what operating systems leave there."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from vit_jax import faults, limits, storage
from vit_jax.data import images
from vit_jax.errors import UserError

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__"}


class File(NamedTuple):
    path: str  # Relative to the folder, with "/".
    size: int  # -1 if it does not exist, as for a broken link.
    modified: int
    changed: int = 0  # Programs can put the time of modification back, but not this.


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _CLUTTER


def is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in images.EXTENSIONS


def join(root: str, path: str) -> str:
    return path if storage.is_remote(path) else os.path.join(root, path)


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


def list_images(root: str) -> tuple[list[File], list[str]]:
    """The images under `root`, sorted by path, and the paths of everything else."""
    found, others = list_files(root)
    return found, [file.path for file in others]


def list_files(root: str) -> tuple[list[File], list[File]]:
    """The images under `root`, and everything else, both sorted by path."""
    found: list[File] = []
    others: list[File] = []
    for file in _walk_bucket(root) if storage.is_remote(root) else _walk(root, "", ()):
        wanted = is_image(file.path) and not any(map(is_clutter, file.path.split("/")))
        (found if wanted else others).append(file)
    return sorted(found), sorted(others)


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
    for name, is_folder in entries:
        if not is_folder:
            yield describe(root, prefix + name)
        elif is_clutter(name):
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
    """The files named, and the images under the folders named, in order."""
    found = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = str(given) if storage.is_remote(given) else os.path.expanduser(given)
        if storage.as_path(path).is_dir():
            inside, _ = list_images(path)
            if not inside:
                raise no_images(path)
            found += [join(path, file.path) for file in inside]
        elif storage.as_path(path).exists():
            found.append(path)
        else:
            raise UserError(f"{path} does not exist.")
    return found


def default_name(source: str) -> str:
    """A name that TFDS accepts, for a data set made from `source`."""
    tfds_name = source.startswith("tfds:") and re.split("[/:]", source)[1]
    stem = tfds_name or storage.as_path(source).stem.removesuffix(".tar")
    name = re.sub(r"[^a-z0-9]+", "_", stem.lower()).strip("_")
    return name if name[:1].isalpha() else f"images_{name}".rstrip("_")


def no_images(folder: str) -> UserError:
    return UserError(f"{folder} holds no images (files ending in {', '.join(sorted(images.EXTENSIONS))}).")
