"""Times the `fast` configs against their baselines, and then with one technique changed at a time.

    python -m benchmarks.time_to_accuracy --cifar10=FOLDER --ablate --plot=curves.png
    python -m benchmarks.time_to_accuracy --cifar10=FOLDER --dtypes bfloat16 int8
    python -m benchmarks.time_to_accuracy --cifar10=FOLDER --timm 3 9

Each run is a new `vit-jax train` process with empty caches, timed from its start to its exit. Scores are on
the test split. Finished runs in --workdir are reused, so use a new one after changing the code.

Settings were chosen on held-out training images, with 15 to 20 CPU-minutes each for `timm` and for the `conv`
variants. The `timm` ViT has AdamW, shifts, flips and mirrored evaluation.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt

import vit_jax
from benchmarks import timed_runs
from benchmarks.timed_runs import Run
from vit_jax import precision
from vit_jax.analysis import style

Overrides = dict[str, Any]
HALF = "Half the steps"
_IN_BOTH: dict[str, Overrides] = {
    "SOAP instead of Muon": {"optimizer.name": "benchmarks.soap:soap", "optimizer.learning_rate": 6e-3},
    "Learned positions and a class token": {"model.position": "learned", "model.pool": "token"},
}
if precision.cpu_multiplies_bfloat16():
    _IN_BOTH["float32"] = {"execution.dtype": "float32"}
ABLATIONS: dict[str, dict[str, Overrides]] = {
    "fashion_mnist": {
        "AdamW instead of Muon": {"optimizer.name": "adamw", "optimizer.learning_rate": 4e-3},
        **_IN_BOTH,
        "The baseline's weight decay and input scaling, and one learning rate for all layers": {
            "optimizer.weight_decay": 0.1,
            "optimizer.rate_multipliers": (),
            "preprocess.mean": (0.5,),
            "preprocess.std": (0.5,),
        },
        "With patch dropout": {"model.patch_dropout": 0.25, "schedule.all_patches_share": 0.4},
        "With progressive resolution": {"schedule.phases": "0.5 image_size=21"},
    },
    "cifar10": {
        "AdamW instead of Muon": {"optimizer.name": "adamw", "optimizer.learning_rate": 2e-3},
        **_IN_BOTH,
        "No patch dropout": {"model.patch_dropout": 0.0},
        "Progressive resolution instead of patch dropout": {
            "model.patch_dropout": 0.0,
            "schedule.phases": "0.6 image_size=16",
        },
    },
}


class Mean(NamedTuple):
    seconds: float
    accuracy: float

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Mean":
        return cls(statistics.mean(run.seconds for run in runs), statistics.mean(r.accuracy for r in runs))


def time_for_equal_accuracy(changed: Mean, full: Mean, half: Mean) -> float | None:
    """The changed config's time over the time that `fast` would need for the changed config's accuracy.

    The runs with all and with half of the steps give the two lines: accuracy rises equally with each doubling
    of the steps, and time with each step.
    """
    if full.accuracy <= half.accuracy or full.seconds <= half.seconds:
        return None
    steps = math.pow(2, (changed.accuracy - full.accuracy) / (full.accuracy - half.accuracy))
    seconds = full.seconds + 2 * (steps - 1) * (full.seconds - half.seconds)
    return changed.seconds / seconds if seconds > 0 else None


def comparison(results: dict[str, list[Run]]) -> list[str]:
    """The baseline comes first."""
    lines = ["| Config | Steps | TFLOPs | Accuracy | By seed | Seconds | Share of the time |"]
    lines.append("|---|--:|--:|--:|---|--:|--:|")
    baseline = Mean.of(next(iter(results.values())))
    for name, runs in results.items():
        mean, times = Mean.of(runs), [run.seconds for run in runs]
        lines.append(
            f"| `{name}` | {runs[0].steps:,} | {runs[0].teraflops:.2f} | {mean.accuracy:.2%} |"
            f" {', '.join(f'{100 * run.accuracy:.2f}' for run in runs)} |"
            f" {mean.seconds:.0f} ({min(times):.0f} to {max(times):.0f}) |"
            f" {mean.seconds / baseline.seconds:.2f} |"
        )
    return lines


def timm_row(folder: str, seconds: float, seeds: int) -> str:
    """`comparison`'s columns, for PyTorch's baseline with a schedule that fills `seconds`."""
    command = [
        sys.executable,
        str(Path(__file__).with_name("timm_training.py")),
        folder,
        f"--seconds={seconds}",
    ]
    command += ["--autocast"] if precision.cpu_multiplies_bfloat16() else []
    runs = [json.loads(subprocess.check_output([*command, f"--seed={seed}"])) for seed in range(seeds)]
    scores = [run["accuracy"] for run in runs]
    return (
        f"| `timm` | {runs[0]['steps']:,} | | {statistics.mean(scores):.2%} |"
        f" {', '.join(f'{100 * score:.2f}' for score in scores)} | {seconds:.0f} | |"
    )


def ablation(full: Sequence[Run], results: dict[str, list[Run]]) -> list[str]:
    lines = ["| Change to `fast` | Accuracy | Loss | Seconds | Time for equal accuracy, estimated |"]
    lines.append("|---|--:|--:|--:|--:|")
    for name, runs in {"None": full, **results}.items():
        mean, loss = Mean.of(runs), statistics.mean(run.loss for run in runs)
        factor = time_for_equal_accuracy(mean, Mean.of(full), Mean.of(results[HALF]))
        shown = f"{factor:.1f}x" if factor and name not in ("None", HALF) else ""
        lines.append(f"| {name} | {mean.accuracy:.2%} | {loss:.3f} | {mean.seconds:.0f} | {shown} |")
    return lines


@style.applied()
def plot(results: dict[str, dict[str, list[Run]]], out: str) -> None:
    size = (5 * len(results), 3.2)
    figure, axes = plt.subplots(1, len(results), figsize=size, layout="constrained", squeeze=False)
    for axis, (dataset, configs) in zip(axes[0], results.items(), strict=True):
        for (name, runs), colour in zip(configs.items(), style.COLOURS, strict=False):
            for number, run in enumerate(runs):
                seconds, accuracies = zip(*run.curve, strict=True)
                percent = [100 * accuracy for accuracy in accuracies]
                axis.plot(seconds, percent, ".-", color=colour, alpha=0.8, label=None if number else name)
        axis.axhline(100 * Mean.of(configs[dataset]).accuracy, color=style.MUTED, linestyle=":")
        axis.set(xlabel="Seconds since the command began", ylabel="Test accuracy, %", xlim=(0, None))
        axis.legend(loc="lower right")
    figure.savefig(out, dpi=90)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--datasets", nargs="+", choices=list(ABLATIONS), default=list(ABLATIONS))
    parser.add_argument("--cifar10", default="tfds:cifar10", help="its data.source")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--ablate", type=int, nargs="?", const=3, default=0, metavar="SEEDS")
    parser.add_argument("--dtypes", nargs="+", help="only compare `fast` in these precisions")
    parser.add_argument(
        "--timm",
        nargs="+",
        type=float,
        metavar="TIMES",
        help="only compare the conv variants with timm, which gets these multiples of the short one's time",
    )
    parser.add_argument("--workdir", type=Path, default=Path("runs/time-to-accuracy"))
    parser.add_argument("--plot", help="an image file for the curves")
    args = parser.parse_args(argv)
    if args.seeds < 1 or args.ablate < 0:
        parser.error("--seeds must be at least 1, and --ablate at least 0")

    def measure(dataset: str, configs: dict[str, tuple[str, Overrides]], seeds: int, curves: bool) -> Any:
        """The configs take turns, so that a drift in the machine's speed slows them alike."""
        source = {"data.source": args.cifar10} if dataset == "cifar10" else {}
        results: dict[str, list[Run]] = {title: [] for title in configs}
        for seed in range(seeds):
            for title, (name, changes) in configs.items():
                overrides = {**source, **changes, "seed": seed}
                results[title].append(timed_runs.run(name, overrides, args.workdir, with_curve=curves))
        return results

    if args.timm:
        names = [f"fast:dataset=cifar10,conv={length}" for length in ("short", "long")]
        results = measure("cifar10", {name: (name, {}) for name in names}, args.seeds, False)
        plain = {"Without convolutions": ("fast:dataset=cifar10", {"total_steps": 8000})}
        print(*comparison(results | measure("cifar10", plain, 1, False)), sep="\n", flush=True)
        for times in args.timm:
            print(timm_row(args.cifar10, times * Mean.of(results[names[0]]).seconds, args.seeds), flush=True)
        return
    compared = {}
    for dataset in args.datasets:
        fast = f"fast:dataset={dataset}"
        configs = {name: (name, {}) for name in (dataset, fast)}
        if args.dtypes:
            configs = {f"{fast} in {dtype}": (fast, {"execution.dtype": dtype}) for dtype in args.dtypes}
        compared[dataset] = measure(dataset, configs, args.seeds, bool(args.plot))
        print("", *comparison(compared[dataset]), sep="\n", flush=True)
    if args.plot:
        plot(compared, args.plot)
    for dataset in args.datasets if args.ablate else ():
        fast = f"fast:dataset={dataset}"
        changes = {"None": {}, HALF: {"total_steps": vit_jax.load_config(fast).total_steps // 2}}
        configs = {title: (fast, each) for title, each in (changes | ABLATIONS[dataset]).items()}
        results = measure(dataset, configs, args.ablate, False)
        print(f"\n{dataset}, {args.ablate} seed(s)", *ablation(results.pop("None"), results), sep="\n")


if __name__ == "__main__":
    main()
