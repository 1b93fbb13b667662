"""`vit_jax.load`: any weights, ready to predict and to embed. It does not need TensorFlow."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from PIL import Image

from vit_jax import storage, weights
from vit_jax.data import depth, device, images
from vit_jax.data.specs import Preprocessing
from vit_jax.errors import UserError, check_choice, check_range
from vit_jax.models import Classifier, ModelSpec
from vit_jax.training import checkpoint_folders, checkpoint_metadata, journal
from vit_jax.training.checkpoint_folders import Damaged
from vit_jax.training.progress import Progress
from vit_jax.weights.bundle import Weights

log = logging.getLogger(__name__)
_BATCH_SIZE = 32


def load(
    location: storage.PathLike,
    *,
    num_heads: int | None = None,
    image_size: tuple[int, int] | None = None,
    pixel_range: tuple[float, ...] | None = None,
) -> "Model":
    """Opens a workdir, one of its checkpoints, `hf:OWNER/NAME`, a Hugging Face folder or a weights file.

    A workdir gives its last sound checkpoint, and "WORKDIR@best" the one that scored best on validation data.
    `image_size` gives the grid of a weights file that does not state its own. `pixel_range` is black and
    white in images of more than 8 bits, in the place of the range that the weights were trained with.
    """
    loaded = read_weights(location, num_heads, image_size)
    if pixel_range:
        preprocessing = dataclasses.replace(loaded.preprocessing, pixel_range=tuple(pixel_range))
        loaded = dataclasses.replace(loaded, preprocessing=preprocessing)
    return Model(loaded)


def read_weights(
    location: storage.PathLike, num_heads: int | None = None, image_size: tuple[int, int] | None = None
) -> Weights:
    name = str(location)
    if not name.startswith("hf:"):
        path = storage.as_path(name.removesuffix("@best"))
        signs = (checkpoint_folders.FOLDER, "metrics.jsonl", checkpoint_folders.METADATA_FILE)
        if checkpoint_folders.workdir_of(path) or (path.is_dir() and any((path / s).exists() for s in signs)):
            return _read_own(path, best=name.endswith("@best"))
    return weights.read(name, num_heads=num_heads, image_size=image_size)


def _read_own(path: storage.Path, best: bool) -> Weights:
    if not (workdir := checkpoint_folders.workdir_of(path)) and not checkpoint_folders.is_checkpoint(path):
        read = _read_best if best else _read_checkpoint
        return checkpoint_folders.read_newest(path, read, or_earlier=not best)
    try:
        return _read_checkpoint(path)
    except Damaged as error:
        others = checkpoint_folders.name_others(workdir, but=path.name) if workdir else ""
        raise Damaged(f"{error}{others}") from None


def _read_best(newest: storage.Path) -> Weights:
    about = checkpoint_metadata.read_run(newest)
    return _read_checkpoint(newest.parent / str(_best_step(newest.parent.parent, about)))


def _read_checkpoint(path: storage.Path) -> Weights:
    from vit_jax.training import checkpoints  # Orbax is slow to import.

    about = checkpoint_metadata.read_weights(path)
    stored = {name.partition("/")[0] for name in about["arrays"]}
    group = "average" if "average" in stored else "params"
    statistics = "average_stats" if "average_stats" in stored else "objective/batch_stats"
    names = {"backbone": "backbone", "pre_logits": "pre_logits", _head_name(path, about): "head"}
    arrays = checkpoints.read_arrays(path, [*(f"{group}/{name}" for name in names), statistics])
    if "backbone" not in arrays.get(group, {}):
        raise checkpoint_folders.unreadable(path, "it lists no backbone")
    params = {names[name]: tree for name, tree in arrays[group].items()}
    spec = ModelSpec.from_dict(about["model"])
    lacks_statistics = group == "average" and spec.has_batch_norm and "average_stats" not in stored
    # A probe's backbone never moves.
    if (
        lacks_statistics
        and checkpoint_metadata.read_run(path)["config"]["objective"]["name"] != "linear_probe"
    ):
        log.warning(
            f"{path} holds Polyak's average without BatchNorm statistics of its own, so it gets the live"
            " weights' and may score lower than it should. To measure them, rerun the run's train command; if"
            " it has finished, add 50 to total_steps and pass --config.allow_changes=True."
        )
    return Weights(
        spec=spec if "pre_logits" in params else spec.replace(pre_logits=0),
        params=params,
        preprocessing=Preprocessing.from_dict(about["preprocessing"]),
        batch_stats=arrays.get("average_stats") or arrays.get("objective", {}).get("batch_stats", {}),
        labels=tuple(about["labels"]) if about["labels"] and "head" in params else None,
        sigmoid=about["sigmoid"],
        origin=str(path),
    )


def _best_step(workdir: storage.Path, newest: dict[str, Any]) -> int:
    if newest.get("is_best"):  # Its row may not be in the log yet, while the earlier best is already deleted.
        return newest["step"]
    config, progress = newest["config"], Progress(**newest["progress"])
    # A checkpoint is saved before its own step's score counts.
    if config["keep_best"] or config["early_stopping"]:
        for row in journal.read_rows(workdir / "metrics.jsonl"):
            if row["step"] == newest["step"] and config["select_by"] in row:
                progress.select(row, config["select_by"])
    if not progress.best:
        raise UserError(f"{workdir} has no best checkpoint; train with --config.keep_best=True.")
    return progress.best["step"]


def _head_name(checkpoint: storage.Path, about: dict[str, Any]) -> str:
    """A linear probe with several rates has a head for each, and validation data has chosen one."""
    if not any(name.startswith("params/probe_") for name in about["arrays"]):
        return "head"
    metrics = checkpoint.parent.parent / "metrics.jsonl"
    rows = [row for row in journal.read_rows(metrics) if row["step"] <= about["step"]]
    if chosen := [row["validation/probe"] for row in rows if "validation/probe" in row]:
        return f"probe_{chosen[-1]}"
    log.warning(
        f"{checkpoint} has a head for each of several rates, and no {metrics} says which was chosen, so only"
        " its backbone is loaded. Keep the whole workdir, or export from it."
    )
    return "head"


def _highest(values: np.ndarray, count: int) -> list[int]:
    """The start of a stable sort from high to low, which sorts only what can be in it."""
    keys, last = -values, min(count, len(values)) - 1
    candidates = np.flatnonzero(~(keys > np.partition(keys, last)[last]))  # Unlike <=, this keeps NaN.
    return candidates[np.argsort(keys[candidates], kind="stable")[:count]].tolist()


class Model:
    """Weights on the default device, in float32. Images may be paths, PIL images or uint8 arrays."""

    def __init__(self, loaded: Weights) -> None:
        self.weights = loaded
        self.module = Classifier(loaded.spec, loaded.num_classes)
        self._logits = jax.jit(self.module.apply)
        self._features = jax.jit(functools.partial(self.module.apply, method="features"))

    @property
    def params(self) -> dict[str, Any]:
        return self.weights.params

    @property
    def labels(self) -> list[str]:
        return list(self.weights.labels or map(str, range(self.weights.num_classes)))

    @functools.cached_property
    def variables(self) -> dict[str, Any]:
        return jax.device_put(self.weights.variables)

    def logits(self, pixels: Any) -> np.ndarray:
        """For images that are already resized and normalised: [batch, height, width, channels] floats."""
        weights.require_head(self.weights)
        preprocessing, pixels = self.weights.preprocessing, np.asarray(pixels)
        shape = (*preprocessing.size, preprocessing.channels)
        if pixels.shape[1:] != shape or np.issubdtype(pixels.dtype, np.integer):
            raise UserError(
                f"logits takes normalised floats of shape (batch, {str(shape)[1:]}, not {pixels.dtype}"
                f" {pixels.shape}. `predict` takes pictures as they are."
            )
        return self._run(self._logits, pixels)

    def predict(self, pictures: Any, top: int = 5) -> list[list[dict[str, Any]]]:
        """For each image, its `top` classes as {index, label, probability}, the likeliest first."""
        check_range("top", top, 1)
        weights.require_head(self.weights)
        labels, results = self.labels, []
        for pixels, count in self._batches(pictures):
            logits = self._run(self._logits, pixels)[:count]
            scores = np.asarray(self.weights.scores(logits))
            for row, best in zip(scores, (_highest(each, top) for each in logits), strict=True):
                results.append([{"index": i, "label": labels[i], "probability": float(row[i])} for i in best])
        return results

    def features(self, pictures: Any, layer: str = "pooled") -> np.ndarray:
        """[images, width]: the backbone's output, or with layer="pre_logits" the head's input."""
        check_choice("layer", layer, ("pooled", "pre_logits"))
        batches = self._batches(pictures)
        return np.concatenate(
            [self._run(self._features, x)[layer == "pre_logits"][:count] for x, count in batches]
        )

    def as_list(self, pictures: Any) -> list[Any]:
        """One image, or any number. A 3-D array is one image if its last axis could be its channels."""
        if isinstance(pictures, np.ndarray):
            channels = max(4, self.weights.preprocessing.channels)
            is_one = pictures.ndim == 2 or (pictures.ndim == 3 and pictures.shape[-1] <= channels)
        else:
            is_one = isinstance(pictures, str | os.PathLike | Image.Image)
        if not (items := [pictures] if is_one else list(pictures)):
            raise UserError("No images were given.")
        return items

    def _run(self, function: Any, pixels: Any) -> Any:
        with jax.default_matmul_precision("highest"):  # Accelerators round float32 matmuls by default.
            return jax.device_get(function(self.variables, pixels))

    def _batches(self, pictures: Any) -> Iterator[tuple[jax.Array, int]]:
        """Normalised batches of one size, to compile once, and the number of real images in each."""
        items = self.as_list(pictures)
        size, preprocessing = min(_BATCH_SIZE, len(items)), self.weights.preprocessing
        for start in range(0, len(items), size):
            batch = [images.prepare(item, preprocessing) for item in items[start : start + size]]
            if not start:
                depth.warn_if_blank(batch, preprocessing.pixel_range)
            yield (
                device.normalise(np.stack(batch + batch[-1:] * (size - len(batch))), preprocessing),
                len(batch),
            )
