"""What a protocol is asked to score, and how that becomes the configs and workdir of its runs."""

import dataclasses
import functools
import hashlib
import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from vit_jax import configs, storage
from vit_jax.configs import _datasets, provenance, transfer
from vit_jax.errors import UserError
from vit_jax.training import checkpoints, hosts
from vit_jax.training.state import flatten
from vit_jax.weights.bundle import Weights

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    location: str  # Of the weights.
    weights: Weights
    source: str
    overrides: Mapping[str, Any]  # The user's config keys. They outrank whatever a protocol sets.
    num_heads: int | None = None

    @property
    def checkpoint(self) -> storage.Path | None:
        """The checkpoint that the weights came from, if they are a run's."""
        origin = None if self.location.startswith("hf:") else storage.as_path(self.weights.origin)
        return origin if origin and origin.is_dir() and checkpoints.is_checkpoint(origin) else None

    @property
    def dataset(self) -> str:
        """The row of the ViT paper's Table 4 that the data has."""
        name = re.sub(r"(?<=\w):[\d.*]+$", "", self.source)  # Without a TFDS version.
        return next((row for row in transfer.TABLE_4 if _datasets.DATASETS[row].source == name), "own")

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, array in sorted(flatten(self.weights.variables).items()):
            digest.update(name.encode() + np.asarray(array).tobytes())
        return digest.hexdigest()[:16]

    def config(self, base: Any, settings: Mapping[str, Any]) -> ConfigDict:
        """`base`, starting from the weights."""
        # A run may save again while this one lasts, so its checkpoint is named and not its workdir.
        start = {"init_from": str(self.checkpoint or self.location), "model.name": None}
        heads = {"model.num_heads": self.num_heads} if self.num_heads else {}
        config = configs.load_config(base, {**start, **heads, **settings, **self.overrides})
        if configs.is_sweep(config):
            raise UserError(f"{base} is a sweep. Give one run's config, or use `vit-jax sweep`.")
        return config

    def claim(self, workdir: storage.PathLike | None, protocol: str, recipe: Any) -> storage.Path:
        """The protocol's workdir. A run resumes without reading its weights, so they are checked here.

        The default name follows from the weights and `recipe`, so that the same command resumes.
        """
        name = f"runs/{protocol}-{provenance.checksum([self.fingerprint, recipe])}"
        folder = storage.as_path(workdir or name)
        hosts.check_same({"weights": self.fingerprint})
        hosts.on_lead(lambda: self._claim(folder, protocol))
        log.info(f"Working in {folder}. If this stops, the same command resumes.")
        return folder

    def _claim(self, folder: storage.Path, protocol: str) -> None:
        path, ours = folder / "protocol.json", {"protocol": protocol, "fingerprint": self.fingerprint}
        if path.exists():
            theirs = storage.read_json(path)
            if any(theirs.get(key) != value for key, value in ours.items()):
                raise UserError(
                    f"{folder} holds --protocol={theirs.get('protocol')} of the weights that were at "
                    f"{theirs.get('weights')}, which is not what this command asks. Choose another --workdir."
                )
            return
        if any((folder / sign).exists() for sign in ("config.json", "sweep.json")):
            raise UserError(f"{folder} holds another run. Give the protocol a --workdir of its own.")
        with storage.writing(folder, "--workdir"):
            storage.write_json(path, ours | {"weights": self.location})
