"""The files that `predict --out` and `embed` write."""

import contextlib
import hashlib
import io
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from vit_jax import inference, outputs, storage, trees
from vit_jax.analysis import spreadsheet
from vit_jax.data import listing, masks, npy
from vit_jax.data.images import UnreadableImage
from vit_jax.errors import UserError, check_range
from vit_jax.weights import Weights, require_head

log = logging.getLogger(__name__)
_MOST_WARNINGS = 10


def check_predictions(
    out: storage.PathLike, inputs: Sequence[storage.PathLike], overwrite: bool
) -> outputs.Output:
    if storage.as_path(out).suffix.lower() != ".csv":
        raise UserError(f"--out must name a file that ends in .csv, or a folder for masks, not {out}.")
    return outputs.file("predict", out, inputs, overwrite)


def write_predictions(out: outputs.Output, model: inference.Model, paths: Sequence[str], top: int) -> int:
    """Writes a row for each image, and returns how many of them were unreadable."""
    check_range("top", top, 1)
    require_head(model.weights)
    top, target = min(top, model.weights.num_classes), out.path
    draft = target.with_name(f"{target.name}.{_checksum(model.weights, model.dtype, paths, top)}.partial")
    with out.locked():
        unreadable = _complete(draft, model, paths, top)
        out.write({target.name: draft})
        is_draft = re.compile(re.escape(target.name) + r"\.[0-9a-f]{12}\.partial").fullmatch
        outputs.remove([path for path in target.parent.iterdir() if is_draft(path.name)])
    return unreadable


def _complete(draft: storage.Path, model: inference.Model, paths: Sequence[str], top: int) -> int:
    with storage.writing(draft), _appending(draft) as file:
        done, unreadable = _keep_whole_rows(file, _line(header := _header(model, top)))
        if done:
            log.info(f"Going on after the {done:,} images that {draft} has.")
        try:
            with contextlib.closing(model.stream(paths[done:], top)) as results:
                for path, result in zip(paths[done:], results, strict=True):
                    if isinstance(result, UnreadableImage):
                        file.write(_line([path, *[""] * (len(header) - 2), result.reason]))
                        if (unreadable := unreadable + 1) <= _MOST_WARNINGS:
                            log.warning(str(result))
                    else:
                        file.write(_line([path, *_cells(result), ""]))
                    file.flush()
        except BaseException:
            log.info(f"The rows so far are in {draft}. The same command goes on from there.")
            raise
    return unreadable


def _header(model: inference.Model, top: int) -> list[str]:
    if model.weights.regression:
        return ["path", *model.labels, "error"]
    endings = ["", *(f"_{rank}" for rank in range(2, top + 1))]
    fields = "label", "index", inference.SCORE_NAMES[model.weights.predicts]
    return ["path", *(field + ending for ending in endings for field in fields), "error"]


def _cells(best: Sequence[dict[str, Any]]) -> list[Any]:
    # A float32 prints with only the digits that it has.
    if "value" in best[0]:
        return [np.float32(one["value"]) for one in best]
    return [
        cell for index, label, score in map(dict.values, best) for cell in (label, index, np.float32(score))
    ]


def _line(cells: Sequence[Any]) -> bytes:
    return spreadsheet.csv_text(cells, ()).encode(errors="surrogateescape")


def _checksum(weights: Weights, dtype: str, paths: Sequence[str], top: int) -> str:
    about = (weights.spec.to_dict(), weights.preprocessing, weights.labels, weights.sigmoid, top, dtype)
    digest = hashlib.sha256(ascii(about).encode())
    for array in trees.flatten(weights.variables).values():
        digest.update(np.asarray(array).tobytes())
    for path in paths:
        digest.update(ascii(path).encode())
        with contextlib.suppress(OSError):  # An image in a bucket is known by its name alone.
            status = os.stat(npy.file_of(path))
            digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()[:12]


@contextlib.contextmanager
def _appending(path: storage.Path) -> Iterator[IO[bytes]]:
    """A bucket has no append, so its file is written here and uploaded when the work stops."""
    if not storage.is_remote(path):
        with open(path, "a+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        return
    with tempfile.TemporaryDirectory() as folder:
        local = os.path.join(folder, "draft")
        if path.exists():
            path.copy(local)
        try:
            with open(local, "a+b") as file:
                yield file
        finally:
            storage.bucket_client().put_file(local, str(path))


def _keep_whole_rows(file: IO[bytes], header: bytes) -> tuple[int, int]:
    """Cuts off a row that a kill left unfinished. Returns the numbers of rows, and of those with an error."""
    file.seek(0)
    if file.readline() != header:
        file.truncate(0)
        file.write(header)
        return 0, 0
    rows, errors, quotes, end = 0, 0, 0, file.tell()
    while (line := file.readline()).endswith(b"\n") and b"\0" not in line:  # A power cut can leave zeros.
        quotes += line.count(b'"')
        if quotes % 2 == 0:  # Otherwise the line ends inside a name.
            rows, errors, end = rows + 1, errors + (not line.endswith(b",\r\n")), file.tell()
    file.truncate(end)
    file.seek(end)
    return rows, errors


def write_masks(
    folder: storage.PathLike,
    model: inference.Model,
    paths: Sequence[str],
    inputs: Sequence[Any],
    overwrite: bool,
) -> int:
    """A PNG for each image, with the values of the training masks. Returns how many were unreadable."""
    root = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    names = [os.path.relpath(os.path.abspath(path), root) for path in paths]
    stems = [listing.without_suffix(name) for name in names]
    # 1.jpg and 1.png would have one mask.
    names = [f"{name}.png" for name in (stems if len({*map(str.casefold, stems)}) == len(stems) else names)]
    out, files = outputs.Output("predict", storage.as_path(folder), names, inputs, overwrite).check(), {}
    with out.locked(), contextlib.closing(model.stream_masks(paths)) as results:
        for done, (name, result) in enumerate(zip(names, results, strict=True)):
            if not isinstance(result, UnreadableImage):
                files[name] = masks.as_png(result, model.labels)
            elif done - len(files) < _MOST_WARNINGS:
                log.warning(str(result))
        if files:
            out.write(files, stale=names)
    return len(paths) - len(files)


# The two kinds of file that `embed` writes.


def check_features(
    out: storage.PathLike, inputs: Sequence[storage.PathLike], overwrite: bool
) -> outputs.Output:
    target = storage.as_path(out)
    if target.suffix.lower() not in (".npz", ".csv") or target.is_dir():
        raise UserError(f"--out must name a file that ends in .npz or .csv, not {out}.")
    return outputs.file("embed", target, inputs, overwrite)


def write_features(out: outputs.Output, paths: Sequence[str], features: np.ndarray) -> None:
    if out.path.suffix.lower() == ".npz":
        file = io.BytesIO()
        np.savez(file, paths=np.array(paths), features=features)
        content = file.getvalue()
    else:
        header = ["path", *(f"feature_{index}" for index in range(features.shape[1]))]
        rows = ([path, *row] for path, row in zip(paths, features, strict=True))
        content = spreadsheet.csv_text(header, rows).encode(errors="surrogateescape")
    out.write({out.path.name: content})
