"""Finds a TFDS data set on disk or in a bucket, and says how to get one that is not there."""

import contextlib
import re
from typing import Any

from vit_jax import storage
from vit_jax.data.libraries import tensorflow_datasets
from vit_jax.data.specs import SourceSpec
from vit_jax.errors import UserError, unknown


def open_prepared(spec: SourceSpec, folder: str | None) -> Any:
    tfds = tensorflow_datasets()
    if folder is not None:
        return tfds.builder_from_directory(folder)
    name = spec.source.removeprefix("tfds:")
    data_dir = str(storage.as_path(spec.data_dir)) if spec.data_dir else None
    try:
        return tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        raise _not_prepared(name, data_dir or str(tfds.core.constants.DATA_DIR)) from None
    except ValueError as error:
        raise UserError(f"{spec.source} cannot be opened: {str(error).strip().splitlines()[0]}") from None


def _not_prepared(name: str, data_dir: str) -> UserError:
    base = re.split("[/:]", name)[0]
    prepared: list[str] = []
    with contextlib.suppress(OSError):
        prepared = sorted(
            path.name for path in storage.as_path(data_dir).iterdir() if path.name != "downloads"
        )
    known = [*prepared, *tensorflow_datasets().list_builders(with_community_datasets=False)]
    if base not in known:
        return UserError(f"{unknown('TFDS data set', base, known)} Looked in {data_dir} (data.data_dir).")
    offline = (
        " (or offline: `python -m vit_jax.data.fashion_mnist --help`)" if base == "fashion_mnist" else ""
    )
    return UserError(
        f"The TFDS data set {name} is not prepared in {data_dir}. Run `tfds build {name} "
        f"--data_dir={data_dir}`{offline}, or set data.data_dir to where it is."
    )
