"""The linear probe of any weights on any data: one run of the `linear_probe` config."""

from collections.abc import Sequence
from typing import Any

import jax

from vit_jax import storage
from vit_jax.errors import UserError
from vit_jax.runtime import hosts
from vit_jax.runtime.workdir import Workdir
from vit_jax.settings import provenance
from vit_jax.studies import claims, development
from vit_jax.studies.initial_weights import InitialWeights
from vit_jax.studies.request import Request

_FEWEST_STEPS_AN_EPOCH = 8


def run(
    request: Request,
    workdir: storage.PathLike | None = None,
    config: Any = None,
    rates: Sequence[float] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Chooses a rate on development data, and scores its probe. Rates are for a batch of 256."""
    base = config or f"linear_probe:dataset={request.dataset},grid={rates is None or len(set(rates)) > 1}"
    settings: dict[str, Any] = {
        "data.source": request.source,
        "image_size": request.weights.preprocessing.size,
    }
    draft = request.config(base, settings)
    if draft.objective.name != "linear_probe":
        raise UserError(f"{base} is no linear probe: its objective.name is {draft.objective.name}.")
    if rates is not None:
        if request.overrides.keys() & {"optimizer.learning_rate", "objective.rate_factors"}:
            raise UserError("Give --rates, or optimizer.learning_rate and objective.rate_factors; not both.")
        settings |= {"optimizer.learning_rate": 1.0, "objective.rate_factors": development.check_rates(rates)}
    source = development.open_data(draft)
    settings |= development.ensure_test_split(draft, source)
    if config is None:
        settings["batch_size"] = _batch_size(draft.batch_size, source.splits["train"].count)
    settings["need_validation"] = len(request.config(base, settings).objective.rate_factors) > 1
    final = request.config(base, settings)

    folder = request.claim(workdir, "linear", [provenance.recipe(final), source.fingerprint], overwrite)
    summary = InitialWeights(folder).train(final, folder, overwrite)
    hosts.on_lead(lambda: claims.finish(folder))
    result = development.scores(summary, folder) | {"workdir": str(folder)}
    if "validation/probe" not in summary:
        return result | {"learning_rate": final.optimizer.learning_rate * final.objective.rate_factors[0]}
    tried = hosts.on_lead(lambda: _rates_tried(Workdir(folder).evaluation, summary["validation/probe"]))
    chosen = tried[summary["validation/probe"]]["learning_rate"]
    development.note_edge(chosen, tried)
    return result | {"learning_rate": chosen, "rates": tried}


def _rates_tried(path: storage.Path, chosen: Any) -> list[dict[str, Any]]:
    tried = storage.read_object(path, **{"validation/rates": list})["validation/rates"]
    for row in tried:
        storage.check_object(row, path, learning_rate=int | float, accuracy=int | float | None)
    if not isinstance(chosen, int) or not 0 <= chosen < len(tried):
        raise storage.wrong_shape(path, "lacks the rate that the run has chosen")
    return tried


def _batch_size(largest: int, examples: int) -> int:
    """With ImageNet's batch, a small folder's 90 epochs would be a handful of steps."""
    size, devices = largest, jax.device_count()
    while size > 8 and size * _FEWEST_STEPS_AN_EPOCH > examples:
        size //= 2
    return -(-size // devices) * devices
