"""Indexes a Parquet file of images, as Hugging Face's `datasets` writes it or with a column of bytes."""

from collections.abc import Iterator
from typing import Any

import pyarrow
import pyarrow.parquet
from pyarrow import types

from vit_jax import limits, storage
from vit_jax.components import Section
from vit_jax.data import fields
from vit_jax.data.sources.packed import extents, index, inventory
from vit_jax.data.sources.packed.inventory import Pack
from vit_jax.errors import UserError, unknown

_ROWS = 64
_SHRINK = "Remove the largest images, or shrink them."
_DAMAGE = (pyarrow.ArrowException, OSError, UnicodeDecodeError)


class Table:
    """One file's columns. Making it reads only the footer."""

    def __init__(self, pack: Pack, keys: index.Keys):
        self._pack = pack
        with inventory.blaming(pack, _DAMAGE):
            # Without a buffer of its own, Arrow reads a row group's whole column, which may be gigabytes.
            self._file = pyarrow.parquet.ParquetFile(
                extents.open_range(pack.path, 0, pack.size, buffer=2**16),
                buffer_size=8 * 2**20,
                pre_buffer=False,
                page_checksum_verification=True,
            )
        schema = self._file.schema_arrow
        self._groups = [*map(self._file.metadata.row_group, range(self._file.num_row_groups))]
        # A row's name, place and label are Python objects, and a few bytes of a file can repeat one for ever.
        rows = sum(group.num_rows for group in self._groups)
        limits.check_memory(f"Listing the {rows:,} rows of {pack.path}", 200 * rows, "Split the file.")
        try:
            self._names = _class_names(schema.metadata)
        except (ValueError, AttributeError, LookupError, TypeError) as error:
            raise inventory.damaged(pack.path, f"its huggingface metadata: {error}") from None
        self.fields = [field.name for field in schema if _could_be_label(field.type)]
        pictures = [field.name for field in schema if _could_be_image(field.type)]
        self._image = self._choose("image", keys.image, pictures, ("image", "img"), pictures)
        if self._image is None:
            raise UserError(f"{pack.path} has no column of images. It has: {', '.join(schema.names)}.")
        declared = [name for name in self.fields if name in self._names]
        self.label = self._choose("label", keys.label, self.fields, index.USUAL_LABELS, declared)

    def _choose(
        self, what: str, given: str | None, possible: list[str], usual: tuple[str, ...], likely: list[str]
    ) -> str | None:
        if given and given not in possible:
            raise unknown(f"--{what}_key for {self._pack.path}", given, possible)
        choices = [given] if given else [name for name in possible if name.casefold() in usual] or likely
        if len(choices) > 1:
            raise UserError(
                f"{self._pack.path} has several columns that could be the {what}: {', '.join(choices)}. "
                f"Choose one with --{what}_key."
            )
        return choices[0] if choices else None

    def labels(self) -> list[Any] | None:
        with inventory.blaming(self._pack, _DAMAGE):
            return self._file.read([self.label], use_threads=False)[0].to_pylist() if self.label else None

    def field(self, spec: Section, name: str) -> list[Any]:
        """Each row's array of numbers, or the bytes of its mask."""
        key, suits = fields.wanted(spec)[name], _could_be_image if name == fields.MASK else _is_numeric
        usable = [
            each.name for each in self._file.schema_arrow if suits(each.type) and each.name != self._image
        ]
        if key not in usable:
            raise fields.missing(spec, name, usable)
        with inventory.blaming(self._pack, _DAMAGE):
            cells = self._file.read([key], use_threads=False)[0].to_pylist()
        values = [
            x["bytes"] if isinstance(x, dict) else x if name == fields.MASK else fields.numbers(x)
            for x in cells
        ]
        for row in (row for row, value in enumerate(values) if value is None):
            raise UserError(f"Row {row} of {self._pack.path} has no value for {key!r}. Remove such rows.")
        return values

    def _rows_at_once(self, group: Any) -> int:
        """The footer has no image's size. One may fill its group, and every row may repeat it."""
        size = group.total_byte_size  # Asked about one damaged column, Arrow aborts the process.
        limits.IMAGE_BYTES.check(self._pack.path, size // max(group.num_rows, 1), _SHRINK)
        return min(max(limits.IMAGE_BYTES.most // max(size, 1), 1), _ROWS)

    def _images(self) -> Iterator[index.Found]:
        with inventory.blaming(self._pack, _DAMAGE):
            # Group by group, because one reader for all of them keeps what it has read.
            batches = (
                batch
                for number, rows in enumerate([*map(self._rows_at_once, self._groups)])
                for batch in self._file.iter_batches(rows, [number], [self._image], use_threads=False)
            )
            for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
                content, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
                if content is None and path:
                    raise UserError(
                        f"{self._pack.path} has only the path of the image {path}, and not its bytes. List "
                        "the paths and labels in a CSV file, and prepare that."
                    )
                limits.IMAGE_BYTES.check(self._pack.path, len(content or b""), _SHRINK)
                yield index.Found(path or f"{self._pack.name}[{row}]", content or b"")

    def read(self, spool: storage.Path) -> index.Index:
        found = index.collect(self._images(), spool)
        found.labels, found.fields = self.labels(), self.fields
        found.class_names = self._names.get(self.label or "")
        return found


def _could_be_image(kind: Any) -> bool:
    kinds = [field.type for field in kind if field.name == "bytes"] if types.is_struct(kind) else [kind]
    return any(types.is_binary(x) or types.is_large_binary(x) or types.is_binary_view(x) for x in kinds)


def _is_numeric(kind: Any) -> bool:
    if hasattr(kind, "value_type"):
        return _is_numeric(kind.value_type)
    return types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)


def _could_be_label(kind: Any) -> bool:
    kind = getattr(kind, "value_type", kind)  # Of a list, or of a dictionary-encoded column.
    tests = (types.is_integer, types.is_boolean, types.is_string, types.is_large_string, types.is_string_view)
    return any(test(kind) for test in tests)


def _class_names(metadata: dict[bytes, bytes] | None) -> dict[str, list[str]]:
    """The names of each ClassLabel column, alone or in a list."""
    described = limits.parse_json("it", (metadata or {}).get(b"huggingface", b"{}"))
    found = {}
    for column, feature in described.get("info", {}).get("features", {}).items():
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            found[column] = [str(name) for name in feature["names"]]
    return found
