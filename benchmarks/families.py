"""Trains a small member of each model family, and each position embedding, on Fashion-MNIST.

python benchmarks/families.py --workdir=runs/families

This runs the `families` sweep, or as much as is left of it, and prints a row for each model. Each trains
for 500 steps of 64 images, with AdamW at a rate of 3e-3 and no augmentation, in under a minute of CPU time.
The rows are ranked on 1,200 held-out training images. The sampling error alone is 1.1 points there, and 0.4
on the test split. docs/models.md sums up the results.
"""

import argparse

import vit_jax
from vit_jax.studies import sweep


def percent(mean: float | None, spread: float | None) -> str:
    if mean is None:
        return "diverged"
    return f"{100 * mean:.1f}" + ("" if spread is None else f" ± {100 * spread:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workdir", default="runs/families")
    parser.add_argument("--seeds", help="such as 0,1,2; the default is 0 alone")
    args = parser.parse_args()
    config = vit_jax.load_config("families", {"sweep.seeds": args.seeds} if args.seeds else {})
    result = sweep.run(config, args.workdir)
    summaries = {trial["id"]: trial["summary"] or {} for trial in result["trials"]}
    print("| Family | Positions | Parameters | Training GFLOPs | Runs | Validation % | Test % |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for row in result["table"]:
        family, *positions = row["settings"].values()
        summary = next((summaries[name] for name in row["trials"] if summaries[name]), {})
        print(
            f"| {family} | {', '.join(positions)} | {summary.get('params', 0):,} |"
            f" {summary.get('exaflops', 0) * 1e9:.0f} | {row['runs']} | {percent(row['mean'], row['std'])} |"
            f" {percent(row['test_mean'], row['test_std'])} |"
        )


if __name__ == "__main__":
    main()
