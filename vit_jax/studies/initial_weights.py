"""A study's own copy of the weights that it starts from.

A run that is still training saves new checkpoints and deletes old ones. With the copy, every trial starts
from the same weights, however long the study takes and however often it is resumed.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import uuid
from typing import Any

from ml_collections import ConfigDict

from vit_jax import configs, experiment, inference, migrations, outputs, storage
from vit_jax.errors import UserError
from vit_jax.experiment import inputs
from vit_jax.runtime import checkpoints, hosts, stored_weights
from vit_jax.runtime.stored_weights import run_of
from vit_jax.runtime.workdir import Workdir
from vit_jax.settings import provenance, schema
from vit_jax.weights.bundle import Pretraining, Weights

log = logging.getLogger(__name__)
FOLDER = "initial_weights"


def read(location: str, num_heads: int | None = None, image_size: tuple[int, int] | None = None) -> Weights:
    """The same weights on every host, though a run may save between one host's look and another's."""
    loaded = []

    def choose() -> str:
        loaded.append(inference.read_weights(location, num_heads))
        return loaded[0].origin

    origin = hosts.on_lead(choose) if hosts.on_lead(lambda: bool(run_of(location))) else location
    return loaded[0] if loaded else inference.read_weights(origin, num_heads, image_size)


@dataclasses.dataclass(frozen=True)
class InitialWeights:
    """Every host calls each method."""

    study: storage.Path

    def copy_of(self, location: str) -> str | None:
        noted = hosts.on_lead(lambda: self._noted(location))
        return noted and str(self.study / FOLDER / noted["copy"])

    def keep(self, location: str, weights: Weights | None = None) -> None:
        """Copies the `weights` at `location`, if they are a run's and have no copy yet."""
        if noted := hosts.on_lead(lambda: self._noted(location)):
            if weights is None:
                log.info(f"Trials start from the study's copy of {noted['origin']}, as the earlier ones did.")
            return
        if not hosts.on_lead(lambda: bool(run_of(location))):
            return
        weights = weights or read(location)
        name = hosts.on_lead(lambda: uuid.uuid4().hex[:10])
        log.info(
            f"Keeping a copy of {weights.origin} in {self.study / FOLDER}, for every trial to start from."
        )
        with storage.writing(self.study, "--workdir"):
            _save(weights, self.study / FOLDER / name)
            hosts.on_lead(lambda: self._note(location, weights.origin, name))

    def changes(self, config: ConfigDict) -> list[str]:
        """The keys whose run has been replaced since the copy was made. It may have trained on."""

        def is_replaced(location: str) -> bool:
            if (noted := self._noted(location)) and (run := run_of(location)):
                if noted["run"] and (inputs.identity(run) or noted["run"]) != noted["run"]:
                    return True
                with contextlib.suppress(UserError):  # The run may have deleted that checkpoint.
                    places = noted["origin"], self.study / FOLDER / noted["copy"]
                    return len({inputs.checksum_of(inference.read_weights(place)) for place in places}) > 1
            return False

        return [
            f"{key}: {config[key]} holds other weights than the trials began with"
            for key in schema.weights_keys(config)
            if hosts.on_lead(functools.partial(is_replaced, config[key]))
        ]

    def from_copy(self, config: ConfigDict, workdir: storage.Path) -> ConfigDict:
        """`config` still names the original, so that trials keep their ids."""
        for key in schema.weights_keys(config):
            if copy := self.copy_of(config[key]):
                # A run that has saved resumes only under the name that it began with.
                latest = inputs.latest(Workdir(workdir))
                earlier = inputs.flat(latest.run.config) if latest and latest.run else {}
                config = configs.load_config(config, {key: earlier.get(key) or copy})
        return config

    def train(self, config: ConfigDict, workdir: storage.Path, overwrite: bool = False) -> dict[str, Any]:
        return experiment.train(self.from_copy(config, workdir), workdir, overwrite=overwrite)

    def _record(self, location: str) -> storage.Path:
        return self.study / FOLDER / f"{provenance.checksum(location)}.json"

    def _noted(self, location: str) -> dict[str, Any] | None:
        if not (path := self._record(location)).exists():
            return None
        return migrations.weights_note(storage.read_object(path, origin=str, copy=str))

    def _note(self, location: str, origin: str, name: str) -> None:
        """Shards that start together each make a copy, and all use the first to be finished."""
        run = run_of(location)
        record = {"init_from": location, "origin": origin, "copy": name, "run": run and inputs.identity(run)}
        storage.write_if_absent(self._record(location), json.dumps(record, indent=2) + "\n")
        if (noted := self._noted(location)) and noted["copy"] != name:
            outputs.remove([self.study / FOLDER / name])


def _save(weights: Weights, workdir: storage.Path) -> None:
    """From memory, since the original may be deleted at any moment, and without the optimizer's state."""
    kept = weights.pretraining or Pretraining({}, {})
    about = stored_weights.describe(
        weights.spec,
        weights.preprocessing,
        weights.labels,
        weights.sigmoid,
        predicts=weights.predicts,
        objective=kept.keys,
        kept_parts=list(kept.params),
    )
    state = {"params": weights.params | kept.params, "objective": {"batch_stats": weights.batch_stats}}
    with contextlib.closing(checkpoints.Saver(Workdir(workdir), 1, about, weights.seen)) as saver:
        saver.save(0, state)
