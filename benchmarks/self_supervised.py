"""Trains each method's `ssl_quickstart`, and scores its backbone against the same one untrained.

    python benchmarks/self_supervised.py --data=tfds:fashion_mnist --workdir=runs/ssl --plot=curves.png

Both scores use the whole training split and are reported on the test split: kNN (200 neighbours), and a
linear classifier (the few-shot probe's ridge regression). Finished runs in --workdir are reused, and their
time then means nothing.
"""

import argparse
import functools
import time
from pathlib import Path

import jax
import matplotlib.pyplot as plt

import vit_jax
from vit_jax import data, experiment, forward, storage
from vit_jax.data.specs import SourceSpec
from vit_jax.evaluation import fewshot, knn
from vit_jax.models import Classifier
from vit_jax.runtime import journal
from vit_jax.training import sharding

METHODS = ("moco_v3", "simclr", "byol", "swav", "masked_patch", "mae", "dino", "dinov2", "lejepa")


@functools.cache
def extractor(spec, preprocessing) -> forward.Forward:
    return forward.Forward(
        forward.feature_function(Classifier(spec, 0)), preprocessing, sharding.create_mesh(), 500
    )


def score(weights, params, source: data.Source) -> tuple[float, float]:
    extract = extractor(weights.spec, weights.preprocessing)
    variables = jax.device_put({"params": {"backbone": params["backbone"]}})
    train, test = (extract(variables, source.splits[role]) for role in ("train", "test"))
    neighbours = knn.classify([train], test["features"], source.num_classes)
    linear = fewshot.fit(train["features"], train["label"], source.num_classes).predict(test["features"])
    return (neighbours == test["label"]).mean(), (linear == test["label"]).mean()


def plot(workdirs: dict[str, Path], out: str) -> None:
    curves = {
        "monitor/knn": "kNN monitor",
        "monitor/effective_rank": "Effective rank",
        "train/loss": "Loss / first loss",
    }
    figure, axes = plt.subplots(1, 3, figsize=(11, 3), layout="constrained")
    for axis, (key, title) in zip(axes, curves.items(), strict=True):
        for method, workdir in workdirs.items():
            rows = [row for row in journal.read_rows(storage.Path(workdir / "metrics.jsonl")) if key in row]
            scale = rows[0][key] if key == "train/loss" else 1
            axis.plot([row["step"] for row in rows], [row[key] / scale for row in rows], label=method)
        axis.set(title=title, xlabel="step")
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].legend(frameon=False)
    figure.savefig(out, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="tfds:fashion_mnist")
    parser.add_argument("--workdir", default="runs/ssl")
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--plot")
    args = parser.parse_args()
    source = data.open_source(SourceSpec(args.data))
    workdirs = {method: Path(args.workdir, f"ssl-{method}") for method in args.methods}
    print(
        "| Method | Steps | kNN, untrained | kNN | Linear, untrained | Linear | Warnings | Seconds |\n"
        + "|---" * 8
        + "|"
    )
    for method, workdir in workdirs.items():
        config = vit_jax.load_config(f"ssl_quickstart:objective={method}", {"data.source": args.data})
        started = time.time()
        summary = vit_jax.train(config, workdir)
        seconds = f"{time.time() - started:.0f}"
        weights = vit_jax.load(workdir).weights
        config.data.channels = source.channels
        start = experiment.abstract_run(config).learner.init(config.seed)  # The run's own first weights.
        before, after = score(weights, start.params, source), score(weights, weights.params, source)
        cells = [f"{accuracy:.1%}" for pair in zip(before, after, strict=True) for accuracy in pair]
        warnings = ", ".join(sorted({warning["kind"] for warning in summary["warnings"]})) or "none"
        print("|", " | ".join([method, f"{summary['step']:,}", *cells, warnings, seconds]), "|", flush=True)
    if args.plot:
        plot(workdirs, args.plot)


if __name__ == "__main__":
    main()
