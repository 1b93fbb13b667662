"""What a protocol is asked to score, and how that becomes the configs and workdir of its runs."""

import dataclasses
import functools
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from vit_jax import configs, outputs, storage
from vit_jax.configs import _datasets, transfer
from vit_jax.errors import UserError
from vit_jax.runtime import hosts
from vit_jax.runtime.stored_weights import checkpoint_of
from vit_jax.runtime.workdir import Workdir, is_config
from vit_jax.settings import provenance
from vit_jax.studies import claims
from vit_jax.studies.initial_weights import InitialWeights
from vit_jax.weights.bundle import Weights

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    location: str  # Of the weights.
    weights: Weights
    source: str
    overrides: Mapping[str, Any]  # The user's config keys. They outrank whatever a protocol sets.
    num_heads: int | None = None
    command: str = ""  # A checksum of all that was asked, by which a rerun finds its unfinished study.

    @property
    def checkpoint(self) -> storage.Path | None:
        return None if self.location.startswith("hf:") else checkpoint_of(self.weights)

    @property
    def dataset(self) -> str:
        """The row of the ViT paper's Table 4 that the data has."""
        name = re.sub(r"(?<=\w):[\d.*]+$", "", self.source)  # Without a TFDS version.
        return next((row for row in transfer.TABLE_4 if _datasets.DATASETS[row].source == name), "own")

    @functools.cached_property
    def fingerprint(self) -> str:
        return claims.fingerprint(self.weights)

    def config(self, base: Any, settings: Mapping[str, Any]) -> ConfigDict:
        """`base`, starting from the weights."""
        # A run may save again while this one lasts, so its checkpoint is named and not its workdir.
        start = {"init_from": str(self.checkpoint or self.location), "model.name": None}
        heads = {"model.num_heads": self.num_heads} if self.num_heads else {}
        config = configs.load_config(base, {**start, **heads, **settings, **self.overrides})
        if configs.is_sweep(config):
            raise UserError(f"{base} is a sweep. Give one run's config, or use `vit-jax sweep`.")
        return config

    def claim(
        self,
        workdir: storage.PathLike | None,
        protocol: str,
        recipe: Any,
        overwrite: bool = False,
        runs: Iterable[str] = (),
    ) -> storage.Path:
        """The protocol's workdir. A run resumes without reading its weights, so they are checked here.

        The default name follows from the weights and `recipe`, so that the same command resumes.
        `runs` names the folders in it that will be trained in.
        """
        name = f"{claims.DEFAULT_PARENT}/{protocol}-{provenance.checksum([self.fingerprint, recipe])}"
        folder = storage.as_path(workdir or name)
        hosts.check_same({"weights": self.fingerprint})
        hosts.on_lead(lambda: self._claim(folder, protocol, overwrite, runs))
        if self.checkpoint:
            InitialWeights(folder).keep(str(self.checkpoint), self.weights)
        log.info(f"Working in {folder}. If this stops, the same command resumes.")
        return folder

    def _claim(self, folder: storage.Path, protocol: str, overwrite: bool, runs: Iterable[str]) -> None:
        claims.check_workdir(folder, protocol, overwrite)
        for name in runs:
            if not outputs.recognised(Workdir(folder / name).config, is_config):
                Workdir(folder / name).check(overwrite=overwrite)
        ours: dict[str, Any] = {
            "protocol": protocol,
            "fingerprint": self.fingerprint,
            "weights": self.location,
        }
        if origin := str(self.checkpoint or ""):
            ours |= {"location": claims.absolute(self.location), "command": self.command}
            ours |= {"origin": origin, "history": claims.history(origin)}
        claims.claim(folder, ours)
