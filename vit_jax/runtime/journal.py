"""A file of JSON rows, one a step, that a crash cannot leave with a torn or repeated row."""

import json
import os
import tempfile
from collections.abc import Mapping
from typing import Any

from vit_jax import storage, uploads
from vit_jax.errors import UserError


def read_rows(path: storage.Path) -> list[dict[str, Any]]:
    """The whole rows. A last line with no newline was cut off, or is being written."""
    if not path.exists():
        return []
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], start=1):
        try:
            row = json.loads(line)
        except ValueError:
            continue  # A power cut can leave a block of zeros.
        if not is_row(row):
            raise UserError(
                f"Line {number} of {path} is not a row of metrics: a JSON object with a whole number as its"
                " 'step', and numbers as its scores. Remove that line."
            )
        rows.append(row)
    return rows


def is_row(row: Any) -> bool:
    """Metrics are the keys with a slash, such as "train/loss"."""
    return (
        isinstance(row, dict)
        and isinstance(row.get("step"), int)
        and all(isinstance(value, int | float) for key, value in row.items() if "/" in key)
    )


class Journal:
    def __init__(self, path: storage.Path, from_step: int) -> None:
        """Drops the rows from `from_step` on, since the run is about to make them again."""
        earlier = read_rows(path) if from_step else []
        kept = "".join(json.dumps(row) + "\n" for row in earlier if row["step"] < from_step)
        self._path, self._copy = path, None
        if storage.is_remote(path):
            self._staging = tempfile.TemporaryDirectory()
            self._path = storage.Path(self._staging.name) / path.name
            self._copy = uploads.GrowingCopy(self._path, path)
        storage.write_whole(self._path, kept)
        self.flush()

    def add(self, *rows: Mapping[str, Any]) -> None:
        with open(self._path, "a") as file:
            file.write("".join(json.dumps(row) + "\n" for row in rows))
        if self._copy:
            self._copy.update_if_due()

    def flush(self) -> None:
        """Makes the rows durable. A checkpoint must never be ahead of them."""
        if self._copy:
            self._copy.update()
            return
        with open(self._path, "a") as file:
            os.fsync(file.fileno())
