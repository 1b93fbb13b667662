"""CSV in which names stay text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

# A file's name, such as 007.jpg, is text already, and programs that read the table must still find the file.
_RISKY = re.compile(r" *([-=+@\t\r\n]|\d(?!.*\.[A-Za-z]{2}\w{1,2}\Z))")


def csv_text(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows([_cell(value) for value in row] for row in (header, *rows))
    return buffer.getvalue()


def _cell(value: Any) -> Any:
    """Unless an apostrophe comes first, a spreadsheet runs "=..." and reads "007" as a number."""
    return f"'{value}" if isinstance(value, str) and _RISKY.match(value) else value
