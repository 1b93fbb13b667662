"""Compares the few-shot probe with a NumPy solve on `transformers` features, and with scikit-learn's ridge.

    python benchmarks/fewshot_parity.py FOLDER [--weights=hf:OWNER/NAME] [--features=FILE.npz]

FOLDER has train/CLASS/ and test/CLASS/. Each class's first files by name are used.

With the ImageNet-21k ViT-B/16 on CIFAR-10 as JPEG files, squashed to 224 px, with 10 training and 50 test
files of each class:

    Features, 10-shot   vit-jax   NumPy   Largest feature difference   Difference from scikit-learn's weights
    Class token         82.8%     82.8%   1.7e-5                       5e-16
    Pre-logits          82.0%     82.0%   3.7e-5                       4e-16
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.linear_model import Ridge

from vit_jax import data, inference
from vit_jax.evaluation import fewshot
from vit_jax.evaluation.frozen import Frozen
from vit_jax.features import whole

LAYERS = ("pooled", "pre_logits")
BATCH = 20


def our_features(location: str, source: data.Source) -> dict[str, np.ndarray]:
    frozen = Frozen(inference.read_weights(location), BATCH)
    return {
        f"ours_{role}_{layer}": whole(functools.partial(frozen.features, layer=layer), split)["features"]
        for role, split in source.splits.items()
        for layer in LAYERS
    }


def their_features(location: str, files: dict[str, list[Path]]) -> dict[str, np.ndarray]:
    import torch
    import transformers

    model = transformers.ViTModel.from_pretrained(location.removeprefix("hf:")).eval()
    found = {}
    for role, paths in files.items():
        parts = []
        for start in range(0, len(paths), BATCH):
            pictures = [Image.open(path).convert("RGB") for path in paths[start : start + BATCH]]
            pixels = np.stack([picture.resize((224, 224), Image.Resampling.BILINEAR) for picture in pictures])
            with torch.no_grad():
                output = model(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1)
            parts.append(np.stack([output.last_hidden_state[:, 0], output.pooler_output]))
        found |= {f"theirs_{role}_{layer}": x for layer, x in zip(LAYERS, np.hstack(parts), strict=True)}
    return found


def design(train: np.ndarray, test: np.ndarray) -> list[np.ndarray]:
    mean, scale = train.mean(0, np.float64), train.std(0, np.float64) + 1e-5
    return [np.c_[(x - mean) / scale, np.full(len(x), 100.0)] for x in (train, test)]


def compare(features: dict[str, np.ndarray], layer: str, labels: dict[str, np.ndarray]) -> dict[str, float]:
    ours, theirs = ([features[f"{side}_{role}_{layer}"] for role in labels] for side in ("ours", "theirs"))
    num_classes = labels["train"].max() + 1
    targets = 2 * np.eye(num_classes)[labels["train"]] - 1
    train, test = design(*theirs)
    solved = np.linalg.solve(train.T @ train + fewshot.L2 * np.eye(train.shape[1]), train.T @ targets)
    ridge = fewshot.fit(ours[0], labels["train"], num_classes)
    library = Ridge(alpha=fewshot.L2, fit_intercept=False).fit(design(*ours)[0], targets)
    return {
        "vit_jax_accuracy": float((ridge.predict(ours[1]) == labels["test"]).mean()),
        "transformers_numpy_accuracy": float(((test @ solved).argmax(1) == labels["test"]).mean()),
        "max_feature_difference": float(np.abs(np.vstack(ours) - np.vstack(theirs)).max()),
        "max_weight_difference_from_scikit_learn": float(np.abs(ridge.weights - library.coef_.T).max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", default="hf:google/vit-base-patch16-224-in21k")
    parser.add_argument("--shots", type=int, default=10)
    parser.add_argument("--queries", type=int, default=50, help="test images a class")
    parser.add_argument("--features", type=Path, help="save the features here, or reuse them if it exists")
    args = parser.parse_args()

    classes = sorted(path.name for path in (args.folder / "train").iterdir())
    counts = {"train": args.shots, "test": args.queries}
    files = {
        role: [path for name in classes for path in sorted((args.folder / role / name).iterdir())[:count]]
        for role, count in counts.items()
    }
    labels = {role: np.array([classes.index(path.parent.name) for path in files[role]]) for role in files}
    if args.features and args.features.exists():
        features = dict(np.load(args.features))
    else:
        with tempfile.TemporaryDirectory() as subset:
            for path in (*files["train"], *files["test"]):
                link = subset / path.relative_to(args.folder)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path.resolve())
            features = our_features(args.weights, data.open_source(data.SourceSpec(subset)))
        features |= their_features(args.weights, files)
        if args.features:
            np.savez(args.features, **features)
    print(json.dumps({layer: compare(features, layer, labels) for layer in LAYERS}, indent=2))


if __name__ == "__main__":
    main()
