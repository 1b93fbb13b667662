"""Finds a TFDS data set on disk or in a bucket, says how to get one that is not there, and gets it."""

import contextlib
import importlib.util
import os
import re
import shlex
import sys
import textwrap
from typing import Any

from vit_jax import environment, lock, outputs, storage
from vit_jax.components import Section
from vit_jax.data import listing, order
from vit_jax.data.libraries import tensorflow, tensorflow_datasets
from vit_jax.data.sources.tfds import shard_writer
from vit_jax.errors import RunFailed, UserError, unknown

# What the builders of our recipes' data sets import beyond our own requirements.
_MODULES = {"sun397": "cv2", "kitti": "cv2", "diabetic_retinopathy_detection": "cv2"}
_PACKAGES = {"cv2": "opencv-python-headless", "skimage": "scikit-image"}


def open_prepared(spec: Section, folder: str | None) -> Any:
    if folder is not None:
        return tensorflow_datasets().builder_from_directory(folder)
    return _by_name(spec.source.removeprefix("tfds:"), spec.data_dir)


def _by_name(name: str, data_dir: str | None) -> Any:
    tfds = tensorflow_datasets()
    data_dir = str(storage.as_path(data_dir)) if data_dir else None
    try:
        return tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        raise _not_prepared(name, str(storage.as_path(data_dir or tfds.core.constants.DATA_DIR))) from None
    except ValueError as error:
        raise UserError(f"tfds:{name} cannot be opened: {str(error).strip().splitlines()[0]}") from None


def _not_prepared(name: str, data_dir: str) -> UserError:
    base = _base(name)
    prepared = sorted({*listing.names_in(data_dir)} - {"downloads", outputs.HIDDEN})
    if base not in (known := [*prepared, *_catalogue()]):
        return UserError(f"{unknown('TFDS data set', base, known)} Looked in {data_dir} (data.data_dir).")
    problem = f"The TFDS data set {name} is not prepared in {data_dir}."
    files = listing.names_in(listing.join(data_dir, f"{base}/1.0.0"))
    if "prepared_from.json" in files and "dataset_info.json" not in files:
        return UserError(f"{problem} It was begun: rerun that `vit-jax data prepare` command to finish it.")
    if base not in _catalogue():
        return UserError(f"{problem} Check its version, or set data.data_dir to where it is.")
    return UserError(f"{problem} {_how_to_get(name, data_dir)} Or set data.data_dir to where it is.")


def _base(name: str) -> str:
    return re.split("[/:]", name)[0]


def _catalogue() -> list[str]:
    return tensorflow_datasets().list_builders(with_community_datasets=False)


def _how_to_get(name: str, data_dir: str) -> str:
    base = _base(name)
    if base == "imagenet2012":
        command = f"vit-jax data prepare IMAGENET_FOLDER {shlex.quote(f'--out={data_dir}')} --name={base}"
        return f"Run `{command}`, on a folder with the official tars, or with Parquet or WebDataset shards."
    where = shlex.quote(f"--data_dir={data_dir}")
    command = f"vit-jax data download {shlex.quote(name)} {where}"
    first = f"{_install(module)}, and then " if (module := _missing_module(base)) else ""
    if _manual_steps(base):
        return f"Run {first}`{command} --manual_dir=FOLDER`, which lists the files to download by hand."
    if base == "fashion_mnist" and not storage.is_remote(data_dir):
        return f"Run `{command}`, or offline `python -m vit_jax.data.fashion_mnist {where}`."
    return f"Run {first}`{command}`."


def _missing_module(base: str) -> str | None:
    return module if (module := _MODULES.get(base)) and not importlib.util.find_spec(module) else None


def _install(module: str) -> str:
    return f"`pip install {_PACKAGES.get(module, module)}`"


def _manual_steps(base: str) -> str:
    steps = getattr(tensorflow_datasets().builder_cls(base), "MANUAL_DOWNLOAD_INSTRUCTIONS", None)
    return textwrap.dedent(steps or "").strip()


def download(
    name: str, data_dir: str | None = None, *, manual_dir: str | None = None, file_format: str | None = None
) -> str:
    """Builds a data set with TFDS's own builder, unless it is there already. Returns its folder."""
    tfds, base = tensorflow_datasets(), _base(name)
    root = storage.as_path(data_dir or tfds.core.constants.DATA_DIR)
    with contextlib.suppress(UserError):
        return str(_by_name(name, str(root)).data_dir)
    if base not in _catalogue():
        raise unknown("TFDS data set", base, _catalogue())
    if base == "imagenet2012":
        raise UserError(f"ImageNet cannot be downloaded without an account. {_how_to_get(name, str(root))}")
    if module := _missing_module(base):  # Before a download that may take hours.
        raise UserError(f"TFDS needs {module} to build {name}. Run {_install(module)}, and then this again.")
    with lock.hold(root / base, "--data_dir", root / outputs.HIDDEN / f"prepare-{base}"):
        if not storage.is_remote(root):
            return str(_build(name, root, manual_dir, file_format))
        # TFDS unpacks files and renames folders as it builds, which a bucket does slowly or not at all.
        own = order.hash_names([f"{root} {name}"])[0]
        local = storage.as_path(environment.cache_dir("tfds") / f"{own:016x}")
        built = _build(name, local, manual_dir, file_format)
        paths = [os.path.join(folder, each) for folder, _, names in os.walk(local / base) for each in names]
        with storage.writing(root / base, "--data_dir"):
            # TFDS takes a data set to be there once it sees dataset_info.json.
            for path in sorted(paths, key=lambda path: path.endswith("dataset_info.json")):
                shard_writer.publish(path, root / os.path.relpath(path, local))
        local.rmtree()
        return str(root / built.relative_to(local))


def _build(name: str, root: storage.Path, manual_dir: str | None, file_format: str | None) -> storage.Path:
    tfds = tensorflow_datasets()
    import requests
    from tensorflow_datasets.core.download import download_manager, extractor

    bad_files = (download_manager.NonMatchingChecksumError, extractor.ExtractError)
    manual = storage.as_path(manual_dir) if manual_dir else root / "downloads/manual"
    steps = _manual_steps(_base(name))
    by_hand = (
        f"{name} needs files that you download yourself, in {manual} (--manual_dir). TFDS says:\n{steps}"
    )
    if steps and not (manual.is_dir() and any(manual.iterdir())):
        raise UserError(by_hand)
    file_format = file_format or ("array_record" if importlib.util.find_spec("array_record") else "tfrecord")
    try:
        builder = tfds.builder(name, data_dir=str(root))
    except (ValueError, AssertionError, tfds.core.DatasetNotFoundError) as error:
        raise UserError(f"TFDS cannot build {name}: {_gist(error)}") from None
    config = tfds.download.DownloadConfig(manual_dir=manual, try_download_gcs=False)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            builder.download_and_prepare(download_config=config, file_format=file_format)
    except ImportError as error:
        missing = re.search(r"No module named '(\w+)", str(error))
        cure = f" Run {_install(missing[1])}, and then this again." if missing else ""
        raise UserError(f"TFDS needs another package to build {name}: {_gist(error)}.{cure}") from None
    except (requests.RequestException, tfds.download.DownloadError) as error:
        raise RunFailed(f"{name} could not be downloaded: {_gist(error)}. Rerun the command.") from None
    except (AssertionError, OSError, ValueError, tensorflow().errors.OpError, *bad_files) as error:
        if steps:
            raise UserError(f"{_gist(error)}\n{by_hand}") from None
        raise RunFailed(f"TFDS could not build {name} in {root}: {_gist(error)}") from None
    return storage.as_path(builder.data_dir)


def _gist(error: BaseException) -> str:
    return " ".join(str(error).split())[:500].rstrip(".")
