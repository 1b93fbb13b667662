"""The folder that `--emit` writes. Its first file lists the others' checksums, since users edit manifests."""

import contextlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path

from vit_jax import outputs, storage
from vit_jax.errors import UserError
from vit_jax.launch.bundle import Bundle

_LIST, _KEY = ".vit-jax-emit.json", "vit_jax_emit"
_is_list = outputs.json_with(_KEY)


def check(out: str, *, overwrite: bool = False) -> Path:
    """Everything in the folder is sent to the workers, so it must be one of its own."""
    if not out:
        raise UserError("--emit needs --out, a new folder for the manifest and the code.")
    if storage.is_remote(out):
        raise UserError(f"Docker and SkyPilot read a local folder, so --out cannot be {out}.")
    folder = storage.as_path(out)
    is_others = folder.is_dir() and any(path.name[:8] != ".vit-jax" for path in folder.iterdir())
    if is_others and not overwrite and not _listed(folder):
        raise UserError(f"--out={out} is not an empty folder. Name a new one, or pass --overwrite.")
    return Path(outputs.check_folder(folder, {_LIST: _is_list}, overwrite=overwrite))


def write(out: str, bundle: Bundle, manifests: Mapping[str, str], *, overwrite: bool = False) -> Path:
    folder = storage.as_path(check(out, overwrite=overwrite))
    files = bundle.files | {name: text.encode() for name, text in manifests.items()}
    listed = _listed(folder)

    def is_unchanged(path: storage.Path) -> bool:
        return zlib.crc32(path.read_bytes()) == listed[path.relative_to(folder).as_posix()]

    recognisers = dict.fromkeys(files, is_unchanged)
    outputs.check_replaceable(folder, recognisers, inputs=bundle.sources, overwrite=overwrite)
    stale = [name for name in listed if name not in files and outputs.recognised(folder / name, is_unchanged)]
    checksums = {name: zlib.crc32(content) for name, content in files.items()}
    files = {_LIST: json.dumps({_KEY: checksums}).encode(), **files}
    modes = {name: 0o600 if name == "jobset.yaml" else bundle.mode(name) for name in files}
    outputs.write_together(folder, files, stale=stale, modes=modes)
    return Path(folder)


def _listed(folder: storage.Path) -> dict[str, int]:
    with contextlib.suppress(UserError):
        listed = storage.read_object(folder / _LIST, **{_KEY: dict})[_KEY]
        return {name: crc for name, crc in listed.items() if not {"", ".."} & set(name.split("/"))}
    return {}
