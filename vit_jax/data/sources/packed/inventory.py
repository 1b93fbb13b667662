"""Tells from names alone which files are packs of images, which split each is, and whether one is missing."""

import collections
import contextlib
import dataclasses
import logging
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vit_jax import storage
from vit_jax.components import Section
from vit_jax.data import listing
from vit_jax.data.sources import doubts
from vit_jax.data.sources.base import BuiltIn, Layout, Request, Unlabelled
from vit_jax.data.splits import ROLE_NAMES, Source
from vit_jax.errors import UserError

logger = logging.getLogger(__name__)

_SUFFIX = re.compile(r"\.(parquet|zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)$", re.IGNORECASE)
# A name that ends in a number, but not in a version such as 1.0, and that is not a WordNet id.
_SHARD = re.compile(r"(?!n\d{8}$)(?P<prefix>.*?)(?<!\d)(?<!\d\.)(?P<number>\d+)(-of-(?P<total>\d+)(-\w+)?)?")
_ILLUSTRATIONS = 5  # A data set's repository may have a few pictures for its README.


class Pack(NamedTuple):
    """An archive or Parquet file, or one tar inside another."""

    path: str
    name: str  # Relative to the source.
    size: int
    modified: int
    start: int = 0
    role: str | None = None  # None if the name does not say.

    @property
    def stem(self) -> str:
        return _SUFFIX.sub("", os.path.basename(self.name))

    @property
    def is_parquet(self) -> bool:
        return self.name.lower().endswith(".parquet")

    @property
    def is_official(self) -> bool:
        return self.stem.startswith(("ILSVRC2012_img_", "ILSVRC2012_devkit_"))

    @property
    def series(self) -> str:
        """The name without its number, which part1.tar and part2.tar share."""
        match = _SHARD.fullmatch(self.stem)
        return match["prefix"] if match else self.stem

    @property
    def is_shard(self) -> bool:
        """Numbered as writers do it, with leading zeros or a total, and so not as in photos-2019.tar."""
        match = _SHARD.fullmatch(self.stem)
        return bool(match and (match["total"] or match["number"].startswith("0")))

    @property
    def is_plainly_data(self) -> bool:
        return self.is_shard or self.is_official


def is_pack(path: str) -> bool:
    return bool(_SUFFIX.search(path)) and not any(map(listing.is_clutter, path.split("/")))


def in_folder(root: str, image_count: int, others: Sequence[listing.File], ignore: str | None) -> list[Pack]:
    """The packs that a folder stands for: none if it has images of its own, or a TFDS data set."""
    is_ignored = listing.ignoring(ignore)
    packs = [_pack(root, file) for file in others if is_pack(file.path) and not is_ignored(file.path)]
    if image_count:
        return packs if image_count <= _ILLUSTRATIONS and any(pack.is_plainly_data for pack in packs) else []
    return [] if any(file.path.endswith("/features.json") for file in others) else packs


def beside_images(request: Request) -> Iterator[str]:
    """A doubt, if a folder of image files has shards too."""
    packs = in_folder(str(request.path), 0, request.listed[1], request.ignore)
    if shards := [pack.name for pack in packs if pack.is_plainly_data]:
        yield (
            f"{request.name} has image files, so those packed in files such as {shards[0]} would not be "
            f"used. {doubts.ACCEPT} If not, give them a folder of their own, and prepare that."
        )


def alone(path: storage.Path) -> Pack:
    root = str(path.parent)
    return _pack(root, listing.describe(root, path.name))


def _pack(root: str, file: listing.File) -> Pack:
    return Pack(listing.join(root, file.path), file.path, file.size, file.modified)


class NeedsPreparing(UserError):
    """The source is packs, which nothing but `data prepare` reads."""

    def __init__(self, spec: Section, packs: Sequence[Pack]):
        self.packs = packs
        kind = "Parquet files" if any(pack.is_parquet for pack in packs) else "archives"
        imagenet = any(pack.is_official or pack.stem.startswith("imagenet1k-") for pack in packs)
        name = "imagenet2012" if imagenet else listing.default_name(spec.source)
        out = spec.data_dir or os.environ.get("TFDS_DATA_DIR") or os.path.expanduser("~/tensorflow_datasets")
        words = ["vit-jax", "data", "prepare", spec.source, f"--out={out}", f"--name={name}"]
        words += [f"--label_key={spec.label_key}"] if spec.label_key else []
        super().__init__(
            f"{spec.source} has its images packed in {kind}, which only `data prepare` reads. There is no "
            f"need to unpack them. Run `{shlex.join(words)}`, and then use tfds:{name} as the source"
            f"{f', with data.data_dir={out}' if spec.data_dir else ''}."
        )


def arrange(spec: Section, packs: Sequence[Pack]) -> list[Pack]:
    """The packs to read, each with its split, once nothing is missing or ambiguous."""
    source, archives = spec.source, {_SUFFIX.sub("", pack.name) for pack in packs if not pack.is_parquet}
    # img2dataset puts a table of metadata beside each tar.
    packs = [pack for pack in packs if not (pack.is_parquet and _SUFFIX.sub("", pack.name) in archives)]
    if len(examples := {pack.is_parquet: pack.name for pack in packs}) > 1:
        raise UserError(
            f"{source} has both Parquet files ({examples[True]}) and archives ({examples[False]}). Name a "
            "folder with only one kind."
        )
    packs = [pack._replace(role=_role(pack)) for pack in packs]
    if any(pack.role for pack in packs) and (unnamed := [pack.name for pack in packs if not pack.role]):
        doubt = (
            f"{len(unnamed):,} file(s) of {source}, such as {unnamed[0]}, would not be used, since their "
            f"names do not say train, validation or test. {doubts.ACCEPT} If not, rename them."
        )
        doubts.settle(spec, [doubt])
        packs = [pack for pack in packs if pack.role]
    for role in dict.fromkeys(pack.role for pack in packs):
        _check_series(source, [pack for pack in packs if pack.role == role])
    return packs


def _role(pack: Pack) -> str | None:
    for part in reversed(pack.name.casefold().split("/")):
        words = set(re.findall("[a-z]+", part))
        roles = [role for role, names in ROLE_NAMES.items() if words & set(names)]
        if len(roles) > 1 and (pack.is_parquet or pack.is_shard):
            raise UserError(f"{pack.path} could be the {' or the '.join(roles)} split. Rename it.")
        if roles:
            return roles[0] if len(roles) == 1 else None  # As train_val.zip, which has folders to say.
    return None


def _check_series(source: str, packs: Sequence[Pack]) -> None:
    """One split is one numbered series, with no gaps."""
    series: dict[tuple[str, str, str | None], dict[int, Pack]] = collections.defaultdict(dict)
    for pack in packs:
        folder = os.path.dirname(pack.name)
        if match := _SHARD.fullmatch(pack.stem):
            first = series[folder, match["prefix"], match["total"]].setdefault(int(match["number"]), pack)
            if first != pack:
                raise UserError(f"{first.path} and {pack.path} are the same shard. Remove one.")
        elif pack.is_parquet:
            series[folder, "", ""].setdefault(0, pack)
    firsts = [members[min(members)] for members in series.values()]
    if len(rivals := [pack.name for pack in firsts if pack.is_shard or pack.is_parquet]) > 1:
        raise UserError(
            f"{source} has more than one set of files for a split, such as {rivals[0]} and {rivals[1]}. "
            "Name a folder with only one."
        )
    for ((_, _, total), members), first in zip(series.items(), firsts, strict=True):
        if not first.is_shard:
            continue
        if str(storage.as_path(source)) == first.path:
            logger.info("Reading only this shard. Name its folder to read them all.")
            continue
        start = int(max(members) == int(total)) if total else min(min(members), 1)  # Some count from 1.
        wanted = range(start, start + int(total) if total else max(members))
        if missing := [number for number in wanted if number not in members]:
            match = _SHARD.fullmatch(first.stem)
            assert match
            name = os.path.basename(first.name).removeprefix(match["prefix"] + match["number"])
            example = f"{match['prefix']}{missing[0]:0{len(match['number'])}}{name}"
            raise _missing(source, len(missing), os.path.join(os.path.dirname(first.name), example))


def listed_lengths(source: str, packs: Sequence[Pack]) -> dict[str, int]:
    """The samples in each shard by timm's _info.json, the only way to know that a last shard is missing."""
    lengths: dict[str, int] = {}
    here = {pack.path for pack in packs}
    folders = {os.path.dirname(path) for path in here} if storage.as_path(source).is_dir() else ()
    for folder in sorted(folders):
        if not (info := storage.as_path(folder) / "_info.json").exists():
            continue
        try:
            splits = [
                dict(zip(split["filenames"], split["shard_lengths"], strict=True))
                for split in storage.read_json(info)["splits"].values()
            ]
        except (KeyError, TypeError, AttributeError, ValueError):
            logger.info("Ignoring %s, which does not list shards as timm does.", info)
            continue
        for split in splits:
            missing = [name for name in split if listing.join(folder, name) not in here]
            if 0 < len(missing) < len(split):  # A whole split may have been left out on purpose.
                raise _missing(source, len(missing), missing[0])
            lengths.update({listing.join(folder, name): length for name, length in split.items()})
    return lengths


def _missing(source: str, count: int, example: str) -> UserError:
    return UserError(f"{source} lacks {count:,} shard(s), such as {example}. Finish the download, and rerun.")


def damaged(path: str, problem: object) -> UserError:
    return UserError(f"{path} is cut short or damaged ({str(problem).rstrip('.')}). Download it again.")


@contextlib.contextmanager
def blaming(pack: Pack, damage: tuple[type[Exception], ...]) -> Iterator[None]:
    """For a library that reads the pack, and raises `damage` if it is not whole."""
    try:
        yield
    except (UserError, MemoryError):  # Each can be of one of those types too.
        raise
    except damage as error:
        where = f"{pack.name} in {pack.path}" if pack.start else pack.path
        raise damaged(where, str(error).partition("\n")[0].rstrip(":")) from None


def at(request: Request) -> list[Pack]:
    """The packs that a path stands for."""
    if request.is_folder:
        return in_folder(str(request.path), len(request.listed[0]), request.listed[1], request.ignore)
    return [alone(request.path)] if request.is_file and is_pack(request.path.name) else []


class Packed(BuiltIn):
    @dataclasses.dataclass(frozen=True)
    class Config:
        image_key: str | None = None  # The Parquet column or WebDataset extension with the image.
        label_key: str | None = None  # The Parquet column or WebDataset extension with the label.
        ignore: str | None = None  # Files and folders to do without, as in `masks,*.xml`.
        unlabelled: Unlabelled = "refuse"  # What to do with examples labelled `nan`, `-1` or the like.
        layout: Layout = "auto"
        skip_unreadable: bool = False  # Pass over damaged images.
        data_dir: str | None = None  # The TFDS folder that the advice to run `data prepare` names.

    @classmethod
    def is_named_by(cls, text: str) -> bool:
        return is_pack(os.path.basename(text))

    @classmethod
    def recognises(cls, request: Request) -> bool:
        return bool(at(request))

    def open(self, request: Request) -> Source:
        raise NeedsPreparing(self.spec, at(request))
