"""The one rule for what a command may replace, and writing several files that belong together.

Without `overwrite`, a command replaces only a file that is empty or is an earlier output of the same kind,
and never one of its own inputs. A file's content says whose it is, so no list of files can go out of date.
Call `check_file` or `check_folder` before the work starts. They leave nothing behind.
"""

import contextlib
import json
import os
import shutil
import tempfile
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from vit_jax import storage
from vit_jax.errors import UserError

# Says whether we wrote a file. It may raise on one that we did not.
Recogniser = Callable[[storage.Path], bool]
_STAGING = ".vit-jax-partial"


def check_file(
    path: storage.PathLike,
    is_ours: Recogniser,
    *,
    inputs: Iterable[storage.PathLike] = (),
    overwrite: bool = False,
    flag: str = "--out",
) -> storage.Path:
    """Raises `UserError` unless the file can be written and nothing of the user's would be lost."""
    target = storage.as_path(path)
    check_folder(target.parent, {target.name: is_ours}, inputs=inputs, overwrite=overwrite, flag=flag)
    return target


def check_folder(
    path: storage.PathLike,
    files: Mapping[str, Recogniser],
    *,
    inputs: Iterable[storage.PathLike] = (),
    overwrite: bool = False,
    flag: str = "--out",
) -> storage.Path:
    """`check_file` for each of `files`, by name, in a folder that need not exist yet."""
    folder = storage.as_path(path)
    check_writable(folder, flag)
    check_replaceable(folder, files, inputs=inputs, overwrite=overwrite, flag=flag)
    return folder


def check_writable(folder: storage.Path, flag: str = "--out") -> None:
    """Tries it, since permissions do not tell of a read-only disk or of a bucket."""
    if storage.is_remote(folder):
        probe = folder / f".vit-jax-probe-{uuid.uuid4().hex}"
        try:
            probe.write_bytes(b"")
            probe.unlink()
        except Exception as error:  # Each storage library has its own.
            raise UserError(
                f"Cannot write to {folder}: {str(error) or type(error).__name__}. Check the bucket's name and"
                f" your access to it, or choose another {flag}."
            ) from None
        return
    nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    if not nearest.is_dir():
        raise UserError(f"Cannot write to {folder}: {nearest} is a file. Choose another {flag}.")
    with storage.writing(folder, flag), tempfile.TemporaryFile(dir=nearest):
        pass


def check_replaceable(
    folder: storage.Path,
    files: Mapping[str, Recogniser],
    *,
    inputs: Iterable[storage.PathLike] = (),
    overwrite: bool = False,
    flag: str = "--out",
) -> list[storage.Path]:
    """The rule itself. Returns the files that only `overwrite` allows to be replaced."""
    with storage.writing(folder, flag):
        present = {folder / name: is_ours for name, is_ours in files.items() if _is_taken(folder / name)}
    read = {_identity(path) for path in inputs} if present else set()
    forced = []
    for path, is_ours in present.items():
        if path.is_dir() or (path.exists() and not storage.is_remote(path) and not os.path.isfile(path)):
            kind = "a folder" if path.is_dir() else "a device or a pipe"
            raise UserError(f"{path} is {kind}, where a file has to go. Choose another {flag}.")
        if _identity(path) in read:
            forced += permit(path, "is a file that this command has to read from", overwrite, flag)
        elif not recognised(path, is_empty) and not recognised(path, is_ours):
            forced += permit(path, "is not an earlier output of this command", overwrite, flag)
    return forced


def permit(path: storage.Path, objection: str, overwrite: bool, flag: str = "--out") -> list[storage.Path]:
    """The refusal, for a caller that has found by itself something that would be lost."""
    if not overwrite:
        raise UserError(
            f"{path} {objection}, and would be overwritten. Choose another {flag}, or pass --overwrite."
        )
    return [path]


def _is_taken(path: storage.Path) -> bool:
    return path.exists() if storage.is_remote(path) else os.path.lexists(path)


def _identity(path: storage.PathLike) -> object:
    """The same for every way to reach one file: relative, or through a symbolic or a hard link."""
    if not storage.is_remote(path):
        with contextlib.suppress(OSError):
            status = os.stat(os.path.expanduser(path))
            return status.st_dev, status.st_ino
    return str(path)


def recognised(path: storage.Path, is_ours: Recogniser) -> bool:
    """A file that is absent, or cannot be parsed as ours, is not ours."""
    try:
        return bool(is_ours(path))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, zipfile.BadZipFile):
        return False


def is_empty(path: storage.Path) -> bool:
    return path.stat().length == 0


def beginning(path: storage.Path, length: int = 1 << 20) -> bytes:
    with path.open("rb") as file:
        return file.read(length)


def json_with(*keys: str) -> Recogniser:
    """Recognises a JSON object that has all of `keys`."""
    return lambda path: json.loads(path.read_bytes()).keys() >= set(keys)


@contextlib.contextmanager
def opened_zip(path: storage.Path) -> Iterator[zipfile.ZipFile]:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        yield archive


def npz_with(*arrays: str) -> Recogniser:
    """Recognises an .npz file that has exactly these arrays, in this order."""

    def is_ours(path: storage.Path) -> bool:
        with opened_zip(path) as archive:
            return archive.namelist() == [f"{name}.npy" for name in arrays]

    return is_ours


def remove(paths: Iterable[storage.Path]) -> None:
    """Files or folders. Of a link, only the link goes."""
    for path in paths:
        if path.is_dir() and not os.path.islink(path):
            path.rmtree(missing_ok=True) if storage.is_remote(path) else shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def write_together(
    folder: storage.Path,
    files: Mapping[str, bytes],
    *,
    stale: Sequence[str] = (),
    modes: Mapping[str, int] | None = None,
) -> None:
    """Replaces `files` and removes `stale`. A failure leaves the old files as they were.

    All is written aside. Then the old files leave, last to first, and the new ones come, first to last.
    So even a kill never leaves old beside new, and the last file is there only with all the others.
    """
    first, *others = files
    with storage.writing(folder if others else folder / first):
        prefix = f"{_STAGING}-{uuid.uuid5(uuid.NAMESPACE_URL, ascii(first)).hex[:8]}-"
        if folder.exists():  # What a killed writer of the same files left.
            remove(path for path in folder.iterdir() if path.name.startswith(prefix))
        if not others and not stale and not modes:
            return storage.write_whole(folder / first, files[first])
        staging = folder / f"{prefix}{uuid.uuid4().hex[:8]}"
        old = [name for name in reversed([first, *stale, *others]) if _is_taken(folder / name)]
        moves = [(folder / name, staging / "old" / name) for name in dict.fromkeys(old)]
        moves += [(staging / "new" / name, folder / name) for name in files]
        with contextlib.ExitStack() as undo:
            undo.callback(remove, [staging])
            if not storage.is_remote(folder):
                folder.mkdir(parents=True, exist_ok=True)
                os.mkdir(staging, 0o700)  # Until they have their modes, the files are nobody else's to read.
            for name, content in files.items():
                storage.write_whole(staging / "new" / name, content)
                if modes:
                    allowed = os.stat(staging / "new" / name).st_mode  # By the umask.
                    os.chmod(staging / "new" / name, modes[name] & (allowed | (allowed & 0o444) >> 2))
            _move_all(moves)


def _move_all(moves: Sequence[tuple[storage.Path, storage.Path]]) -> None:
    done = []
    try:
        for source, target in moves:
            storage.move_file(source, target)
            done.append((target, source))
    except BaseException:
        for source, target in reversed(done):
            storage.move_file(source, target)
        raise
