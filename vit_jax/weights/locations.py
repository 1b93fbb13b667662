"""A location of weights, and the choices that may follow it: `FILE#KEY` and `FILE#HEIGHTxWIDTH`."""

import dataclasses
import re

from vit_jax import storage
from vit_jax.errors import UserError

_SIZE = re.compile(r"([1-9]\d*)x([1-9]\d*)")


@dataclasses.dataclass(frozen=True)
class Location:
    path: str  # Or hf:OWNER/NAME.
    key: str = ""  # Which of the file's models.
    size: tuple[int, int] | None = None  # Of the images that it was trained on.


def parse(location: storage.PathLike) -> Location:
    """A file whose own name has a # in it is still that file."""
    path, keys, sizes = str(location), [], []
    while "#" in path and (path.startswith("hf:") or not storage.as_path(path).exists()):
        path, _, choice = path.rpartition("#")
        if size := _SIZE.fullmatch(choice):
            sizes.append((int(size[1]), int(size[2])))
        else:
            keys.append(choice)
    if path != str(location) and not path.startswith("hf:") and not (path and storage.as_path(path).exists()):
        return Location(str(location))
    if len(keys) > 1 or len(sizes) > 1:
        raise UserError(f"{location} may end in one key and one size, as in {path}#teacher#224x448.")
    return Location(path, keys[0] if keys else "", sizes[0] if sizes else None)
