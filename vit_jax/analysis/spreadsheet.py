"""CSV in which names stay text."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any


def csv_text(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows([_cell(value) for value in row] for row in (header, *rows))
    return buffer.getvalue()


def _cell(value: Any) -> Any:
    """Unless an apostrophe comes first, a spreadsheet runs "=..." and reads "007" as a number."""
    risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n0123456789"))
    return f"'{value}" if risky else value
