"""Fine-tuning as in the ViT paper: a rate chosen on a development split, then a rerun on all the data."""

import logging
import statistics
from collections.abc import Sequence
from typing import Any

from vit_jax import data, storage
from vit_jax.configs import _datasets, transfer
from vit_jax.data import images
from vit_jax.data.pipeline import eval_input
from vit_jax.errors import UserError, check_choice
from vit_jax.models import model_spec
from vit_jax.runtime import hosts
from vit_jax.settings import provenance, sweep_format
from vit_jax.studies import claims, development, sweep
from vit_jax.studies.initial_weights import InitialWeights
from vit_jax.studies.request import Request

log = logging.getLogger(__name__)
_RATE = "optimizer.learning_rate"
_MEASURED_IMAGES = 64


def run(
    request: Request,
    workdir: storage.PathLike | None = None,
    config: Any = None,
    rates: Sequence[float] | None = None,
    rule: str = "vit",
    overwrite: bool = False,
) -> dict[str, Any]:
    """The trials are a sweep in WORKDIR/rates, and the rerun is WORKDIR/final-RATE."""
    check_choice("rule", rule, ("vit", "bit"))
    if config and rule == "bit":
        raise UserError("--rule=bit chooses the config. Drop --config, and change keys with --config.KEY.")
    if rates is not None and _RATE in request.overrides:
        raise UserError(f"Give --rates or --config.{_RATE}, not both.")
    base = config or f"transfer:dataset={request.dataset}"
    settings: dict[str, Any] = {"data.source": request.source}
    draft = request.config(base, settings)
    source = development.open_data(draft)
    settings |= development.ensure_test_split(draft, source)
    if rule == "bit":
        base = bit_config(request, source.splits["train"])
    if rates is None:
        own = request.config(base, settings).optimizer
        fixed = rule == "bit" or _RATE in request.overrides or own.name != "sgd"  # Table 4's rates are SGD's.
        rates = (own.learning_rate,) if fixed else transfer.TABLE_4[request.dataset].rates
    rates = development.check_rates(rates)
    recipe = [provenance.recipe(request.config(base, settings)), source.fingerprint]
    folder = request.claim(workdir, "finetune", recipe, overwrite, [f"final-{rate:g}" for rate in rates])

    result: dict[str, Any] = {"learning_rate": rates[0]}
    final, final_folder = request.config(base, settings | {_RATE: rates[0]}), None
    if len(rates) > 1:
        chosen_splits = any(key.endswith("_split") for key in request.overrides)
        split = {} if chosen_splits else _datasets.development_split(request.dataset)
        trial = request.config(base, settings | split | {"need_validation": True})
        tried, best = _search(trial, rates, folder, overwrite)
        result = {"learning_rate": best["settings"][_RATE], "rates": tried}
        development.note_edge(result["learning_rate"], tried)
        final = request.config(base, settings | {_RATE: result["learning_rate"]})
        if not split and {"validation", "test"} <= source.splits.keys():
            log.info(
                "The data has a validation split of its own, so the best trial saw all the training data."
            )
            final.need_validation, final_folder = True, folder / "rates" / best["workdir"]
        else:
            log.info(f"\nTraining on all the training data at the rate {result['learning_rate']:g}.")
    final_folder = final_folder or folder / f"final-{result['learning_rate']:g}"
    summary = InitialWeights(folder).train(final, final_folder, overwrite)
    result = development.scores(summary, final_folder) | result | {"workdir": str(final_folder)}
    hosts.on_lead(lambda: storage.write_json(folder / "finetune.json", result))
    hosts.on_lead(lambda: claims.finish(folder))
    return result


def _search(
    trial: Any, rates: Sequence[float], study: storage.Path, overwrite: bool
) -> tuple[list[Any], dict[str, Any]]:
    """Each rate's development accuracy, and the best one's entry in the sweep."""
    config = sweep_format.sweep(trial, sweep_format.grid({_RATE: list(rates)}))
    entries = sweep.run(config, study / "rates", overwrite=overwrite, initial=InitialWeights(study))["trials"]
    entries = sorted(entries, key=lambda entry: entry["settings"][_RATE])
    tried = [
        {"learning_rate": e["settings"][_RATE], "accuracy": (e["summary"] or {}).get("validation/accuracy")}
        for e in entries
    ]
    best = max(  # A small development split often ties on accuracy.
        (entry for entry in entries if entry["summary"]),
        key=lambda entry: (entry["summary"]["validation/accuracy"], -entry["summary"]["validation/loss"]),
    )
    return tried, best


def bit_config(request: Request, train: data.Split) -> str:
    """BiT-HyperRule's config for the data's measured size, and the median area of a sample of its images."""
    sample = train.sample(0, min(train.count, _MEASURED_IMAGES))
    area = statistics.median(area for _, area in eval_input.map_pictures(sample, _area))
    largest, spec = model_spec("R152x4"), request.weights.spec
    is_largest = all(
        getattr(spec, key) == getattr(largest, key) for key in ("family", "units", "width_factor")
    )
    name = f"bit_transfer:dataset={request.dataset},examples={train.count},tiny_images={area < 96 * 96}"
    name += ",model=R152x4" if is_largest else ""
    log.info(f"BiT's rule for {train.count:,} images of about {area:,.0f} pixels is {name}.")
    return name


def _area(picture: images.Picture) -> int:
    height, width = images.to_array(picture, 3).shape[:2]
    return height * width
