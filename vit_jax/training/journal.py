"""A file of JSON rows, one a step, that a crash cannot leave with a torn or repeated row."""

import json
import os
import time
from collections.abc import Mapping
from typing import Any

from vit_jax import storage

_UPLOAD_SECONDS = 30


def read_rows(path: storage.Path) -> list[dict[str, Any]]:
    """The whole rows. A last line with no newline was cut off, or is being written."""
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().split(b"\n")[:-1]:
        try:
            rows.append(json.loads(line))
        except ValueError:
            continue  # A power cut can leave a block of zeros.
    return rows


class Journal:
    def __init__(self, path: storage.Path, from_step: int) -> None:
        """Drops the rows from `from_step` on, since the run is about to make them again."""
        self._path = path
        kept = "".join(json.dumps(row) + "\n" for row in read_rows(path) if row["step"] < from_step)
        storage.write_whole(path, kept)
        # A bucket has no append, so there the text is kept and uploaded whole.
        self._lines = [kept] if storage.is_remote(path) else None
        self._uploaded_at = time.monotonic()

    def add(self, *rows: Mapping[str, Any]) -> None:
        text = "".join(json.dumps(row) + "\n" for row in rows)
        if self._lines is None:
            with open(self._path, "a") as file:
                file.write(text)
            return
        self._lines.append(text)
        if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Makes the rows durable. A checkpoint must never be ahead of them."""
        if self._lines is None:
            with open(self._path, "a") as file:
                os.fsync(file.fileno())
        else:
            storage.write_whole(self._path, "".join(self._lines))
            self._uploaded_at = time.monotonic()
