"""Sample data, for a notebook that is run with no files of the user's."""

import collections
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from vit_jax.errors import UserError, check_range

if TYPE_CHECKING:
    from vit_jax.data import Source


def download(source: str) -> None:
    """Prepares a `tfds:NAME` source unless it is there already. Other sources need no download."""
    if source.startswith("tfds:"):
        from vit_jax.data.sources.tfds import tfds_builders

        tfds_builders.download(source.removeprefix("tfds:"))


def write_sample(source: str, folder: str | os.PathLike[str], per_class: int = 10) -> str:
    """Writes the first `per_class` images of each class and split as `folder/SPLIT/CLASS/N.png`.

    Returns the folder. One that has files already is left as it is.
    """
    from vit_jax import data

    check_range("per_class", per_class, 1)
    target = Path(folder)
    if target.is_dir() and any(target.iterdir()):
        return str(target)
    if target.is_file():
        raise UserError(f"{target} is a file. Choose another folder for the sample.")
    download(source)
    opened = data.open_source(data.SourceSpec(source=source), learns=False)
    if opened.multi_label:
        raise UserError(f"{source} has several labels per image, so it cannot be sorted into class folders.")
    target.parent.mkdir(parents=True, exist_ok=True)
    # An interrupted cell must not leave a part of the sample, which the next run would take for all of it.
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        for name, content in _files(opened, per_class):
            path = Path(scratch, "sample", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        Path(scratch, "sample").replace(target)
    return str(target)


def _files(source: "Source", per_class: int) -> Iterator[tuple[str, bytes]]:
    from PIL import Image

    from vit_jax.data import images

    for role, split in source.splits.items():
        counts: collections.Counter[int] = collections.Counter()
        for example in split.examples():
            if counts[label := int(example.label)] == per_class:
                continue
            pixels = images.to_array(split.store.picture(example.content), source.channels)
            file = io.BytesIO()
            Image.fromarray(pixels[..., 0] if source.channels == 1 else pixels).save(file, "PNG")
            name = source.class_names[label].replace("/", " or ")
            yield f"{role}/{name}/{counts[label]}.png", file.getvalue()
            counts[label] += 1
            if counts.total() == per_class * source.num_classes:
                break
