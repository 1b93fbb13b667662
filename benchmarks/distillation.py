"""Trains a teacher, and compares `distill_quickstart`'s student with the same student trained on labels.

    python -m benchmarks.distillation --dataset=cifar10 --data=FOLDER

The teacher has 204,000 parameters, and is trained by the `fast` config on the same images. A student has
73,000 or 81,000. Every student has the same 1,500 steps of 128 images, and the same optimizer. The learning
rate and the temperature were chosen on validation data. Scores are on the test split. Finished runs in
--workdir are reused.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import jax

import vit_jax

TEACHERS: dict[str, dict[str, Any]] = {
    "fashion_mnist": {"total_steps": 1500, "augment.flip": True},
    "cifar10": {"total_steps": 3000},
}
AUGMENTATIONS: dict[str, dict[str, Any]] = {
    "fashion_mnist": {"augment.crop": "none"},
    "cifar10": {"augment.flip": True},
}
ON_LABELS = {"objective.name": "supervised"}
STUDENTS: dict[str, dict[str, Any]] = {
    "Labels": ON_LABELS,
    "Labels, with smoothing": ON_LABELS | {"objective.label_smoothing": 0.1},
    "Labels, with smoothing and mixup": ON_LABELS | {"objective.label_smoothing": 0.1, "augment.mixup": 0.2},
    "Distilled": {},
}


def parameters(workdir: Path) -> int:
    return sum(x.size for x in jax.tree.leaves(vit_jax.load(workdir).weights.params))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dataset", choices=TEACHERS, default="fashion_mnist")
    parser.add_argument("--data", help="a source to use in place of the data set in TFDS")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workdir", default="runs/distillation")
    args = parser.parse_args()
    folder, data = Path(args.workdir, args.dataset), {"data.source": args.data or f"tfds:{args.dataset}"}

    def row(title: str, name: str, keys: dict[str, Any], workdirs: list[Path]) -> None:
        configs = [vit_jax.load_config(name, data | keys | {"seed": seed}) for seed in range(len(workdirs))]
        runs = list(map(vit_jax.train, configs, workdirs))
        scores = [run["eval/accuracy"] for run in runs]
        spread = f" ± {100 * statistics.stdev(scores):.2f}" if scores[1:] else ""
        accuracy, size = f"{statistics.mean(scores):.2%}{spread}", parameters(workdirs[0])
        print(f"| {title} | {size:,} | {runs[0]['step']:,} | {accuracy} |", flush=True)

    print("| Model | Parameters | Steps | Accuracy |\n|---|--:|--:|--:|")
    row("Teacher", f"fast:dataset={args.dataset}", TEACHERS[args.dataset], [folder / "teacher"])
    for index, (title, keys) in enumerate(STUDENTS.items()):
        workdirs = [folder / f"student-{index}-{seed}" for seed in range(args.seeds)]
        teacher = {} if "objective.name" in keys else {"objective.teacher": str(folder / "teacher")}
        row(title, "distill_quickstart", AUGMENTATIONS[args.dataset] | teacher | keys, workdirs)


if __name__ == "__main__":
    main()
