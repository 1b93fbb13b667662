"""The two kinds of file that `embed` writes."""

import io
import re
from collections.abc import Sequence

import numpy as np

from vit_jax import outputs, storage
from vit_jax.analysis import spreadsheet
from vit_jax.errors import UserError


def check(out: storage.PathLike, inputs: Sequence[storage.PathLike], overwrite: bool) -> storage.Path:
    target = storage.as_path(out)
    is_ours = {".npz": _is_npz, ".csv": _is_csv}.get(target.suffix.lower())
    if is_ours is None or target.is_dir():
        raise UserError(f"--out must name a file that ends in .npz or .csv, not {out}.")
    return outputs.check_file(target, is_ours, inputs=inputs, overwrite=overwrite)


def write(target: storage.Path, paths: Sequence[str], features: np.ndarray) -> None:
    if target.suffix.lower() == ".npz":
        file = io.BytesIO()
        np.savez(file, paths=np.array(paths), features=features)
        content = file.getvalue()
    else:
        rows = ([path, *row] for path, row in zip(paths, features, strict=True))
        content = spreadsheet.csv_text(_header(features.shape[1]), rows).encode(errors="surrogateescape")
    with storage.writing(target):
        storage.write_whole(target, content)


def _header(width: int) -> list[str]:
    return ["path", *(f"feature_{index}" for index in range(width))]


def _is_csv(path: storage.Path) -> bool:
    names = outputs.beginning(path).partition(b"\r\n")[0].decode().split(",")
    return len(names) > 1 and names == _header(len(names) - 1)


def _is_npz(path: storage.Path) -> bool:
    if not outputs.npz_with("paths", "features")(path):
        return False
    with outputs.opened_zip(path) as archive:
        headers = b""
        for member in archive.infolist():
            with archive.open(member) as file:
                headers += b"" if member.compress_type else file.readline()
    return bool(re.search(rb"'<U\d+'.*\((\d+),\).*'<f4'.*\(\1, \d+\)", headers, re.DOTALL))
