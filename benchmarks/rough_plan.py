"""Fits the rough plan to the compiler's estimates in docs/performance.md, and gives its error on each.

It needs no libtpu. The fit sees the v5e rows and two of the v6e rows; the others test it.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

import vit_jax
from benchmarks.tpu import MODELS
from vit_jax.experiment.plan import plan_training
from vit_jax.planning import rough

FITTED_ON_V6E = ("S/16", "H/14")


class Row(NamedTuple):
    model: str
    tpu: str
    batch_size: int
    hbm_gib: float
    megacycles: float
    collective_megacycles: float
    images_per_second: float

    @property
    def is_fitted(self) -> bool:
        return self.tpu.startswith("v5e") or self.model in FITTED_ON_V6E

    def plan(self) -> dict[str, Any]:
        config, _, _, settings = MODELS[self.model]
        config = vit_jax.load_config(config, {"batch_size": self.batch_size, **settings})
        return plan_training(config, self.tpu, find_fit=False, basis="rough")


def compiler_rows() -> list[Row]:
    page = (Path(__file__).parents[1] / "docs/performance.md").read_text()
    table = page.partition("## Planned figures")[2].partition("\n## ")[0].replace(",", "")
    found = re.findall(r"^\| (.+?) \| (v\w+-\d+) \| (\d+)" + 4 * r" \| ([\d.]+)", table, re.M)
    return [Row(model, tpu, int(batch), *map(float, rest)) for model, tpu, batch, *rest in found]


def fit(counted: Any, wanted: Any) -> np.ndarray:
    """The factors, none negative, with the least squared relative error."""
    wanted = np.array(wanted)
    return scipy.optimize.nnls(
        np.reshape(counted, (len(wanted), -1)) / wanted[:, None], np.ones(len(wanted))
    )[0]


def main() -> None:
    plans = {row: row.plan() for row in compiler_rows()}
    fitted = {row: plan for row, plan in plans.items() if row.is_fitted}
    cycles = [
        {item["name"]: item["cycles_per_image"] for item in plan["costliest"]} for plan in fitted.values()
    ]
    shares = fit(
        [[each.get(name, 0) / share for name, share in rough.SHARES.items()] for each in cycles],
        [1e6 * row.megacycles for row in fitted],
    )
    (collective,) = fit(
        [plan["collective_cycles_per_image"] / rough.COLLECTIVE_FACTOR for plan in fitted.values()],
        [1e6 * row.collective_megacycles for row in fitted],
    )
    activations = [plan["hbm_breakdown"]["activations"] for plan in fitted.values()]
    (activation,) = fit(
        np.divide(activations, rough.ACTIVATION_FACTOR),
        [
            row.hbm_gib * 2**30 - plan["hbm_bytes"] + n
            for (row, plan), n in zip(fitted.items(), activations, strict=True)
        ],
    )
    print("Best fit of SHARES:", shares.round(2))
    print(f"Of COLLECTIVE_FACTOR: {collective:.2f}. Of ACTIVATION_FACTOR: {activation:.2f}.")
    print("Errors with the values in planning/rough.py:\n\n| Model | Slice | Fitted | Images/s | HBM |")
    for row, plan in plans.items():
        speed, memory = (
            plan["images_per_second"] / row.images_per_second,
            plan["hbm_bytes"] / 2**30 / row.hbm_gib,
        )
        errors = f"{speed - 1:+.0%} | {memory - 1:+.0%}"
        print(f"| {row.model} | {row.tpu} | {'yes' if row.is_fitted else 'no'} | {errors} |")


if __name__ == "__main__":
    main()
