"""Formats that say which of their values are labels: COCO, Label Studio's exports and CVAT's XML."""

import collections
import json
import posixpath
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

from vit_jax.data import listing, roles
from vit_jax.data.sources.tables import formats
from vit_jax.data.sources.tables.formats import NamesNoImages, Parsing
from vit_jax.data.sources.tables.locating import Finder
from vit_jax.errors import UserError

# The number of an image in the file, its fields, and its labels of each kind.
Entry = tuple[int, Mapping[str, Any], Mapping[str, Sequence[Any]]]

_STUDIO_TITLES = {"annotation_id", "annotator"}  # Of its flat exports: CSV, TSV and JSON-MIN.
_STUDIO_NOTES = {*_STUDIO_TITLES, "id", "created_at", "updated_at", "lead_time", "agreement"}


def _table(name: str, entries: Iterable[Entry], usual: str = "") -> Parsing:
    try:
        found = list(entries)
    except UserError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise UserError(f"{name} lacks a part of its format, or has a wrong one: {error}.") from None
    rows = [
        (number, {**fields, **{title: list(dict.fromkeys(map(str, x))) for title, x in labels.items()}})
        for number, fields, labels in found
    ]
    lists = list(dict.fromkeys(title for *_, labels in found for title in labels))
    # An empty column of labels keeps the other fields from passing for them.
    rows = [(number, row if lists else row | {"label": None}) for number, row in rows]
    return formats.records(name, rows)._replace(lists=lists, usual=usual)


def from_json(name: str, values: Mapping[int, Any], finder: Finder, label_key: str | None) -> Parsing:
    first = next(iter(values.values()), None)
    if not (first and all(isinstance(value, dict) for value in values.values())):
        raise NamesNoImages(f'{name} should hold one object per image: {{"file": "1.jpg", "label": "cat"}}.')
    if len(values) == 1 and isinstance(first.get("images"), list):
        return _table(name, _coco(first), "label")
    if isinstance(first.get("data"), dict) and "annotations" in first:
        return _table(name, _with_local_paths(_label_studio(values, label_key == "annotations"), finder))
    if len(values) == 1 and any(map(listing.is_image, first)):  # By the images' names.
        by_name = ({"file": key, **(x if isinstance(x, dict) else {"label": x})} for key, x in first.items())
        return formats.records(name, enumerate(by_name, 1))
    return formats.records(name, values.items())


def _coco(whole: Mapping[str, Any]) -> Iterator[Entry]:
    categories = {category["id"]: category for category in whole.get("categories", ())}
    shown: dict[Any, list[Any]] = collections.defaultdict(list)
    for annotation in whole.get("annotations", ()) if categories else ():
        parts = annotation.get("segments_info", [annotation])
        shown[annotation["image_id"]] += [categories[part["category_id"]] for part in parts]
    for number, image in enumerate(whole["images"], 1):
        own = shown.pop(image["id"], [])
        fields = {key: x for key, x in image.items() if key != "id" and not key.endswith("url")}
        broad = [category["supercategory"] for category in own if category.get("supercategory")]
        labels = {"label": [category["name"] for category in own], "supercategory": broad}
        yield number, fields, {title: names for title, names in labels.items() if names}
    if shown:
        raise ValueError(f"no image has the id {next(iter(shown))!r}")


def _label_studio(tasks: Mapping[int, Any], as_one: bool) -> Iterator[Entry]:
    """A row for each annotation, so that two which disagree are noticed. Each control is a column."""
    for number, task in tasks.items():
        done = [each for each in task["annotations"] if not each.get("was_cancelled")]
        for annotation in [each for each in done if each.get("ground_truth")] or done or [{"result": []}]:
            labels: dict[str, list[str]] = collections.defaultdict(list)
            for result in annotation["result"]:
                if names := _chosen(result.get("value", {})):
                    labels["annotations" if as_one else result["from_name"]] += names
            yield number, task["data"], labels


def _chosen(value: Any) -> list[str]:
    """The choices, the ends of a taxonomy's paths, or the labels of regions."""
    if isinstance(value, list):
        return [name for each in value for name in _chosen(each)]
    return [
        name[-1] if isinstance(name, list) else name
        for key, names in value.items()
        if key in ("choices", "taxonomy") or key.endswith("labels")
        for name in names
    ]


def unflattened(name: str, parsing: Parsing, finder: Finder) -> Parsing:
    """Label Studio's flat exports have one choice as text, and several as an object."""
    if not (parsing.head and {*parsing.head[0]} >= _STUDIO_TITLES):
        return parsing

    def entries() -> Iterator[Entry]:
        _, *body = parsing.rows()
        rows = [
            (line, {k: x for k, x in zip(parsing.head[0], cells, strict=False) if k not in _STUDIO_NOTES})
            for line, cells in body
            if any(cells)
        ]
        # Nothing tells the controls from the task's own data, so any column that repeats may be one.
        cells = {key: {row.get(key, "") for _, row in rows} for key in parsing.head[0]}
        controls = [key for key, x in cells.items() if len(x) < max(len(rows), 10) and not roles.is_id(key)]
        controls = [key for key in controls if not any(map(listing.is_image, cells[key])) and key != "split"]
        for line, row in rows:
            yield line, row, {key: _flat_choices(row[key]) for key in controls if row.get(key)}

    return _table(name, _with_local_paths(entries(), finder))


def _flat_choices(cell: str) -> list[str]:
    return _chosen(json.loads(cell)) if re.match(r'\[?\s*\{\s*"', cell) else [cell]


def _with_local_paths(entries: Iterable[Entry], finder: Finder) -> Iterator[Entry]:
    """Label Studio names an image by its address, and puts a code before the name of an upload."""

    def local(value: Any) -> Any:
        address = urllib.parse.urlsplit(value if isinstance(value, str) and "/" in value else "")
        path = urllib.parse.parse_qs(address.query).get("d", [urllib.parse.unquote(address.path)])[0]
        if not listing.is_image(path):
            return value
        bare = posixpath.basename(path)
        return next(filter(finder.knows, (path, bare, re.sub(r"^[0-9a-f]{8}-", "", bare))), value)

    for number, fields, labels in entries:
        yield number, {key: local(value) for key, value in fields.items()}, labels


def from_xml(name: str) -> Parsing:
    content = formats.read_bytes(name)
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise NamesNoImages(f"{name} is not XML in UTF-8: {error}.") from None
    if root.tag != "annotations" or root.find("image") is None:
        raise NamesNoImages(f"{name} is not an export of CVAT for images. Save its labels as CSV.")
    return _table(name, _cvat(root), "label")


def _cvat(root: ElementTree.Element) -> Iterator[Entry]:
    """An image's tags are its labels. In an export with no tags, the labels of its shapes are."""
    kind = "*[@label]" if root.find("image/tag") is None else "tag"
    subsets = {image.get("subset", "") for image in root.iterfind("image")}
    for number, image in enumerate(root.iterfind("image"), 1):
        labels = collections.defaultdict(list)
        for mark in image.iterfind(kind):
            labels["label"].append(mark.attrib["label"])
            for attribute in mark.iterfind("attribute"):
                labels[attribute.attrib["name"]] += filter(None, [attribute.text])
        subset = {"subset": image.get("subset", "")} if any(map(roles.role_of, subsets)) else {}
        yield number, {"name": image.attrib["name"], **subset}, labels
