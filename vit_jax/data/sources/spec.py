"""The `data.*` keys, and how `data.source` chooses a source."""

import dataclasses
import difflib
import os
import re
import types
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from vit_jax import limits, storage
from vit_jax.components import Between, Count, Kind, Section, Unavailable, Width, is_external, narrow
from vit_jax.data import listing
from vit_jax.data.preprocessing import check_pixel_range
from vit_jax.data.sources import arrays, local
from vit_jax.data.sources.base import BuiltIn, FromPython, Reader, Request
from vit_jax.data.sources.packed import inventory
from vit_jax.data.sources.tfds import tfds_source
from vit_jax.data.splits import Source
from vit_jax.errors import UserError, blamed

_KINDS = "tfds:NAME, a folder of images, a table, an .npz file, digits, synthetic, or module:Name"
SHARED_KEYS = ("data_dir", "skip_unreadable")  # With `evaluators.fewshot_source`.


class AnyPath(BuiltIn):
    """A path whose text does not say what it holds. It is opened only if no other source recognises it."""

    @dataclasses.dataclass(frozen=True)
    class Config(local.Folder.Config, tfds_source.Tfds.Config, inventory.Packed.Config):
        pass

    @classmethod
    def recognises(cls, request: Request) -> bool:
        return True

    def open(self, request: Request) -> Source:
        name, others = request.name, [file.path for file in request.listed[1]]
        if not name:
            raise UserError(f"No data was given. Set data.source to {_KINDS}.")
        if any(os.path.basename(other) == "prepared_from.json" for other in others):
            raise UserError(
                f"{name} is not finished. Rerun the `vit-jax data prepare` command that began it."
            )
        if arrays_inside := [other for other in others if other.endswith(".npz")]:
            raise UserError(f"{name} holds no images. Give a file in it as the source: {arrays_inside[0]}.")
        if request.is_folder:
            raise listing.no_images(name)
        if not request.is_file:
            raise UserError(
                f"The data source {name} does not exist.{_suggestion(name)} A source is {_KINDS}."
            )
        if request.path.suffix.lower() in (".xls", ".ods", ".numbers"):
            raise UserError(f"{name} is a spreadsheet. Save it as CSV or .xlsx, and give that as the source.")
        raise UserError(f"{name} is not a kind of data source. A source is {_KINDS}.")


def _suggestion(name: str) -> str:
    parent = os.path.dirname(name.rstrip("/"))
    nearby = ["digits", "synthetic"]
    if not storage.is_remote(name) and os.access(parent or ".", os.R_OK) and os.path.isdir(parent or "."):
        nearby += [os.path.join(parent, entry) for entry in os.listdir(parent or ".")]
    by_base = {os.path.basename(entry): entry for entry in nearby}
    if close := difflib.get_close_matches(os.path.basename(name.rstrip("/")), by_base, n=1, cutoff=0.75):
        return f" Did you mean {by_base[close[0]]}?"
    return f" If it is a TFDS data set, write tfds:{name}." if re.fullmatch(r"\w+", name) else ""


class _Sources(Kind):
    def chosen(self, value: Any) -> tuple[str, ...]:
        text = str(value)
        for name, reader in self.built_in.items():
            if reader.is_named_by(text):
                return (name,)
        return (text,) if is_external(text) and not text.startswith("hf:") else ("path",)

    def find(self, name: str) -> Any:
        if is_external(name) and os.path.lexists(name):  # Such as photos:v2.
            return AnyPath
        try:
            return super().find(name)
        except Unavailable as error:
            if not isinstance(error.__context__, ModuleNotFoundError) or error.__cause__:
                raise
            raise Unavailable(f"{error} Nor does a file or folder {name} exist.") from None

    def cure(self, names: Iterable[str]) -> str:
        return f"use a kind of source that has it ({', '.join(name for name in names if name != 'path')})"

    def objection(self, component: Any) -> str | None:
        if objection := super().objection(component):
            return objection
        return (
            "must define splits"
            if (component.splits, component.open) == (Reader.splits, Reader.open)
            else None
        )


# The first that recognises a source opens it.
SOURCES = _Sources(
    "data.source",
    dict(
        synthetic=arrays.Synthetic,
        digits=arrays.Digits,
        python=FromPython,
        tfds=tfds_source.Tfds,
        packed=inventory.Packed,
        folder=local.Folder,
        npz=arrays.Npz,
        table=local.TableFile,
        path=AnyPath,
    ),
    Reader,
)


def is_path(source: str) -> bool:
    """Whether a value of `data.source` stands for a file or a folder."""
    reader = SOURCES.find(*SOURCES.chosen(source))
    return issubclass(reader, BuiltIn) and reader.is_at_path(source)


class SourceSpec(Section):
    KINDS = (SOURCES,)

    # `tfds:NAME`, a folder, a table, an `.npz` file, `digits`, `synthetic` or `module:Name`.
    source: str = "synthetic"
    train_split: str | None = None  # The split to train on, as in `train[:99%]`. None finds it by name.
    validation_split: str | None = None  # The split to validate on, in the same form.
    test_split: str | None = None  # The split to test on, in the same form.
    # The column, key or feature with the number to predict, or several with commas between. See
    # docs/regression-and-segmentation.md.
    target_key: str | None = None
    # The column, key or feature with each image's mask. Or the masks' folder, or a pattern like `*_mask.*`.
    mask_key: str | None = None
    # The values or colours of masks that are neither learned nor scored, as in `0,255` or `#e0e0c0`, or
    # `none`. `auto` is 255 in masks of indices.
    mask_ignore: str = "auto"
    # Numeric fields to read beside those that the objective and the evaluators declare.
    extra_fields: tuple[str, ...] = ()
    fraction: float = 1.0  # A fixed random share of the training split to use, above 0 and at most 1.
    # The share held out of training when a validation split has to be made, at least 0 and below 1.
    holdout: float = 0.1
    # `apart` holds copies of an image out together, and trains on no copy of a held-out one. `keep` does not.
    copies: Literal["apart", "keep"] = "apart"
    exclude: str | None = None  # A list of training examples to leave out, from `vit-jax data dedup`.
    # The classes that `synthetic` generates, and that `plan` assumes without opening the source.
    num_classes: Annotated[int, Between(0), limits.CLASSES] | None = None
    # Like `num_classes`, for the number of examples.
    num_examples: Annotated[Count, limits.EXAMPLES] | None = None
    # Like `num_classes`, for channels. 1 or 3 converts images. None keeps an array's own; photos are RGB.
    channels: Width | None = None
    multi_label: bool | None = None  # Whether an image can have several labels. None follows the data.
    # `blocks` reads neighbours together, for large ArrayRecord data. See docs/data.md#order-and-resuming.
    shuffle: Literal["auto", "full", "blocks"] = "auto"
    # Black and white in images of more than 8 bits. None measures them. See docs/data.md#pixels.
    pixel_range: tuple[float, ...] | None = None
    # `balanced` draws every class equally often. See docs/data.md#balanced-sampling.
    sampling: Literal["uniform", "balanced"] = "uniform"
    # Read large photos through reduced copies, which are kept on disk. See docs/data.md#large-photos.
    cache_photos: bool = False
    cache_scale: Annotated[float, Between(1, 100)] = 2.0  # A copy's short side, in multiples of `image_size`.
    cache_gb: Annotated[float, Between(0, 1e6)] = 10.0  # The most that all copies may take, in GB.

    def __post_init__(self) -> None:
        if not 0 < self.fraction <= 1:
            raise UserError(f"data.fraction must be above 0 and at most 1, but is {self.fraction}.")
        if not 0 <= self.holdout < 1:
            raise UserError(f"data.holdout must be at least 0 and below 1, but is {self.holdout}.")
        if self.label_separator == "":
            raise UserError('data.label_separator is empty. Give some text, "space" or "none".')
        if not re.fullmatch(r"auto|none|(\s*(\d+|#[0-9a-fA-F]{6})\s*(,|$))+", self.mask_ignore):
            raise UserError(
                f"data.mask_ignore is auto, none, or values as in 255,#e0e0c0, but not {self.mask_ignore!r}."
            )
        check_pixel_range(self.pixel_range)

    def idle_keys(self) -> dict[str, str]:
        off = () if self.cache_photos else ("cache_scale", "cache_gb")
        return super().idle_keys() | dict.fromkeys(off, "data.cache_photos=True")

    def beside(self, source: str) -> "SourceSpec":
        """Another source that the same run reads. It is looked for, and checked, in the same way."""
        return SourceSpec(source, **{key: x for key, x in self._changed.items() if key in SHARED_KEYS})

    def reader_for(self, request: Request) -> Reader:
        """Among the built-ins, what is on the disk decides: a folder may be called photos.csv."""
        (_, reader, config), spec = self.chosen()[0], self
        if issubclass(reader, BuiltIn):
            reader = next(each for each in SOURCES.built_in.values() if each.recognises(request))
            config = narrow(reader.Config, types.SimpleNamespace(**self._changed))
            vars(spec := self.replace()).update(vars(config))
        with blamed(f"The source {self.source}", reader):
            return reader(config, spec)
