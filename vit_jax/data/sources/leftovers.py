"""Decides whether a file that no reader used may hold labels or splits."""

import contextlib
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from vit_jax.components import Section
from vit_jax.data import images, listing, roles
from vit_jax.data.sources import folders, tables
from vit_jax.data.sources.table import Rows
from vit_jax.data.sources.tables import Finder, Listed, formats
from vit_jax.data.sources.tables.locating import HOLDS_TABLES
from vit_jax.errors import UserError

# Labels come in these too, but they are not read.
OTHER_FORMATS = (
    *(".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".mat", ".npy", ".npz", ".pkl", ".pickle"),
    *(".parquet", ".feather", ".arrow", ".db", ".sqlite", ".csv.gz", ".json.gz", ".csv.zip"),
)
# A competition's sample submission has a made-up label for each test image.
_NO_LABELS = re.compile(r"submission|readme|(licen[cs]e|citation|requirements).*\.txt|^~\$", re.IGNORECASE)
_IN_NAME = r"[^\s,;|\"'/\\<>]"
_ENDING = "|".join(map(re.escape, images.EXTENSIONS))
_IMAGE_NAME = re.compile(rf"(?<!{_IN_NAME}){_IN_NAME}+(?=(?:{_ENDING})\b)", re.IGNORECASE)
_SPLITS = re.compile(r"split|partition", re.IGNORECASE)
_FEW = 10  # Entries that any note may have.


def stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def candidates(paths: Sequence[str], ignore: str | None) -> list[str]:
    """The files that may hold labels or splits, the outermost first."""
    is_ignored, suffixes = listing.ignoring(ignore), (*tables.SUFFIXES, *OTHER_FORMATS)
    paths = [path for path in paths if path.lower().endswith(suffixes) and not listing.is_hidden(path)]
    paths = [path for path in paths if not (is_ignored(path) or _NO_LABELS.search(posixpath.basename(path)))]
    return sorted(paths, key=lambda path: path.count("/"))


def beside(spec: Section, root: str, table: str) -> list[str]:
    """The files near a table whose names speak of splits, or that the split keys name."""
    names = sorted(listing.names_in(root))
    inner = [
        f"{x}/{y}" for x in filter(HOLDS_TABLES.fullmatch, names) for y in listing.names_in(f"{root}/{x}")
    ]
    parts = [part.strip() for text in roles.requested(spec).values() for part in text.split("+")]
    named = [x for x in parts if x.lower().endswith(tables.SUFFIXES) and listing.describe(root, x).size >= 0]
    near, asked = candidates([*names, *sorted(inner)], spec.ignore), roles.named(spec) - {*roles.EXACT}
    named += [path for path in near if stem(path).casefold() in asked]
    if named or spec.split_key or spec.layout == "plain":
        return named
    return [
        path
        for path in near
        if path != table
        and (roles.role_of(stem(path)) in ("validation", "test") or _SPLITS.search(stem(path)))
    ]


def without_notes(
    spec: Section, finder: Finder, by_folders: Rows, paths: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Sets aside the files about one image or one class, with a doubt if they may name other classes."""
    classes = folders.class_names(by_folders)
    stems = {listing.stem(file.path) for file in finder.files} if paths else set()
    tables_of_all: list[str] = []
    first_of_kind: dict[tuple[str, bool], str] = {}
    for path in paths:
        is_twin = stem(path) in stems or listing.stem(stem(path)) in stems  # 1.txt, or 1.jpg.json.
        if is_twin or (classes & {*path.split("/")[:-1]} and not roles.is_only_a_role(stem(path))):
            first_of_kind.setdefault((posixpath.splitext(path)[1], is_twin), path)
        else:
            tables_of_all.append(path)
    doubts = []
    for (suffix, is_twin), path in first_of_kind.items() if classes else ():
        text, own = _text(finder, path), classes & {*path.split("/")} or classes
        names_its_class = any(name.casefold() in f"{stem(path)} {text}".casefold() for name in own)
        if not names_its_class and (is_twin or (text and _may_matter(path, text, stems, classes))):
            cure = roles.ignoring(spec, f"*{suffix}" if is_twin else posixpath.basename(path))
            doubts.append(
                f"Files such as {path} are not read, but may give the images other labels than their folders "
                f"do. If so, make a table of them. If not, set {cure}."
            )
    return tables_of_all, doubts


def is_numbered(listed: Listed) -> bool:
    return all(map(str.isdigit, listed.sheet.columns[listed.sheet.path].values))


def lists_classes(listed: Listed, rows: Rows) -> bool:
    """A list of the classes may pass for a table of the images 0, 1 and 2."""
    is_short = len(listed.rows) == len(rows.class_names) < len(rows) / 2
    return is_short and is_numbered(listed) and not roles.has_role_word(stem(listed.origin.path))


def doubts(
    spec: Section,
    finder: Finder,
    rows: Rows,
    unread: Mapping[str, UserError | None],
    used: Collection[str],
    is_beside: bool,
) -> Iterator[str]:
    """`unread` has the reason for each file that was tried in vain."""
    twins = {posixpath.splitext(path)[0] for path in used}  # The same table in another format.
    paths = [path for path in unread if posixpath.splitext(path)[0] not in twins]
    stems = {listing.stem(finder.files[number].path) for number in rows.image.tolist()} if paths else set()
    classes = {str(name) for name in rows.class_names}
    unused = [x for x in paths if not unread[x] or _may_matter(x, _text(finder, x), stems, classes)]
    if is_beside:
        for path in unused[:1]:
            cures = roles.setting("join", path), roles.ignoring(spec, path)
            yield f"{path} may hold the splits. If so, set {cures[0]}. If not, set {cures[1]}."
        return
    unclear = [x for x in unused if unread[x] and not isinstance(unread[x], tables.NamesNoImages)]
    for path in unclear[:1]:
        yield f"{unread[path]} To do without {path}, set {roles.ignoring(spec, path)}."
    if unused := [path for path in unused if path not in unclear]:
        cure = roles.ignoring(spec, ",".join(unused)) if len(unused) <= 6 else "data.layout=accept"
        yield (
            f"{spec.source} has files that are not used, but may hold labels or splits: "
            f"{roles.some(unused, 6)}. Save such a file as a CSV table of images, or join it by id to a "
            f"table of images with data.join=FILE. To do without them, set {cure}."
        )


def _text(finder: Finder, path: str) -> str | None:
    if path.lower().endswith(tables.SUFFIXES) and not path.lower().endswith(".xlsx"):
        with contextlib.suppress(UserError):
            return formats.read_text(listing.join(finder.root, path), None)[0]
    return None


def _may_matter(path: str, text: str | None, stems: set[str], classes: Collection[str]) -> bool:
    """Notes and lists of classes do not. They name no image, and are short or name each class once."""
    if text is None:
        return True
    if named := {listing.composed(name) for name in _IMAGE_NAME.findall(text)}:
        return len(named & {name.rpartition(" ")[2] for name in stems}) > 1
    if roles.has_role_word(stem(path)):
        return text.count("\n") + text.count(",") > 1
    entries = text.count("," if path.lower().endswith(".json") else "</" if "</" in text else "\n")
    some = [name for name in sorted(classes)[:20] if not name.isdigit()]
    return entries > max(len(stems) / 2, _FEW) and not (some and all(0 < text.count(x) < 3 for x in some))
