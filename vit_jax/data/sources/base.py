"""What a source subclasses."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal

from vit_jax import storage
from vit_jax.components import Section
from vit_jax.data import listing
from vit_jax.data.sources import indexed
from vit_jax.data.splits import Source
from vit_jax.errors import UserError, blamed

# Keys that several built-in sources have.
# "accept" reads as "auto" does, despite any doubts. "plain" takes the names of folders and columns literally.
Layout = Literal["auto", "accept", "plain"]
Unlabelled = Literal["refuse", "skip", "keep"]  # Examples labelled nan, -1 or the like; "keep" is a class.


@dataclasses.dataclass
class Request:
    """What to open. It looks at the disk only when it is asked to, and lists a folder once."""

    name: str
    image_size: tuple[int, int]
    need_labels: bool
    verify: bool
    data: Mapping[str, Any] | None = None  # Splits that the calling program gives.
    ignore: str | None = None

    @functools.cached_property
    def path(self) -> storage.Path:
        return storage.as_path(self.name)

    @functools.cached_property
    def is_folder(self) -> bool:
        return bool(self.name) and self.path.is_dir()

    @functools.cached_property
    def is_file(self) -> bool:
        return bool(self.name) and not self.is_folder and self.path.exists()

    @functools.cached_property
    def listed(self) -> tuple[list[listing.File], list[listing.File]]:
        """A folder's images, and its other files."""
        return listing.list_files(str(self.path), self.ignore) if self.is_folder else ([], [])


class Reader:
    """A kind of source. Define `splits`, or else `open` to serve a `Store` of your own.

    The fields of a subclass's `Config` become `data.*` keys, and their values are in `self.config`.
    `self.spec` has the keys that all sources share as well.
    """

    @dataclasses.dataclass(frozen=True)
    class Config:
        pass

    def __init__(self, config: Any, spec: Section) -> None:
        self.config, self.spec = config, spec

    def splits(self) -> Mapping[str, Any]:
        """By "train", "validation" and "test": anything with `__len__`, whose items are (image, label)."""
        raise NotImplementedError

    def open(self, request: Request) -> Source:
        with blamed(f"The source {request.name}", self):
            given = self.splits()
        return indexed.open_splits(self.spec, given, request.need_labels)


class BuiltIn(Reader):
    """Found by what `data.source` looks like, and not by the name of a class."""

    @classmethod
    def is_named_by(cls, text: str) -> bool:
        """Whether the text alone says so."""
        return False

    @classmethod
    def recognises(cls, request: Request) -> bool:
        return request.is_file and cls.is_named_by(request.path.name)

    @classmethod
    def is_at_path(cls, text: str) -> bool:
        return True


class Named(BuiltIn):
    """Found by one word."""

    word: str

    @classmethod
    def is_named_by(cls, text: str) -> bool:
        return text == cls.word

    @classmethod
    def recognises(cls, request: Request) -> bool:
        return cls.is_named_by(request.name)

    @classmethod
    def is_at_path(cls, text: str) -> bool:
        return False


class FromPython(Named):
    """What a run records as its source when it is given `data=`, so that no other is taken for it."""

    word = "<python>"

    @dataclasses.dataclass(frozen=True)
    class Config:
        group_key: str | None = None  # The key of the items whose images stay on one side of a split.

    def open(self, request: Request) -> Source:
        if request.data is None:
            raise UserError(
                "This run's data was given in Python, and is not stored with it. Go on with"
                " vit_jax.train(config, workdir, data=...) and the same data. To train on a source"
                " instead, set data.source and use a new workdir."
            )
        return indexed.open_splits(self.spec, request.data, request.need_labels)
