"""`vit-jax fit` against the script that people write: `transformers` features and scikit-learn's regression.

    python benchmarks/long_tail.py CIFAR_FOLDER [--keep=FOLDER]

CIFAR_FOLDER has train/CLASS and test/CLASS folders. Both sides run in float32 as processes of their own, from
start-up to the score, with the weights already downloaded and nothing else cached.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "facebook/dinov2-small"
TRAINING_IMAGES = (120, 84, 58, 41, 28, 20, 14, 10, 7, 5)  # Of the classes, in name order.
TEST_IMAGES = 30


def make_long_tail(source: Path, target: Path) -> None:
    for folder, count in zip(sorted((source / "train").iterdir()), TRAINING_IMAGES, strict=True):
        for split, size in (("train", count), ("test", TEST_IMAGES)):
            (target / split / folder.name).mkdir(parents=True, exist_ok=True)
            for file in sorted((source / split / folder.name).iterdir())[:size]:
                shutil.copy(file, target / split / folder.name)


def script(folder: Path) -> dict[str, float]:
    import numpy as np
    import torch
    from PIL import Image
    from sklearn.linear_model import LogisticRegression
    from transformers import AutoImageProcessor, AutoModel

    processor, model = AutoImageProcessor.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).eval()

    def read(split: str) -> tuple[np.ndarray, list[str]]:
        files, parts = sorted((folder / split).glob("*/*")), []
        for start in range(0, len(files), 16):
            pictures = [Image.open(file).convert("RGB") for file in files[start : start + 16]]
            with torch.inference_mode():
                parts.append(model(**processor(pictures, return_tensors="pt")).pooler_output.numpy())
        return np.concatenate(parts), [file.parent.name for file in files]

    train, test = read("train"), read("test")

    def accuracy(**settings: object) -> float:
        return LogisticRegression(max_iter=1000, **settings).fit(*train).score(*test)

    return {
        "unweighted": accuracy(),
        "balanced, best C on the test images": max(
            accuracy(C=c, class_weight="balanced") for c in (1e-4, 1e-3, 1e-2, 0.1, 1)
        ),
    }


def timed(*arguments: object, cache: Path) -> tuple[dict, float]:
    started, environment = time.perf_counter(), {**os.environ, "VIT_JAX_CACHE": str(cache)}
    printed = subprocess.check_output([sys.executable, *map(str, arguments)], env=environment)
    return json.loads(printed), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--keep", type=Path, help="where to leave the long-tailed set")
    parser.add_argument("--script", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.script:
        return print(json.dumps(script(args.folder)))
    import huggingface_hub

    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        make_long_tail(args.folder, folder := args.keep or scratch / "images")
        theirs, their_seconds = timed(__file__, folder, "--script", cache=scratch)
        command = ("-m", "vit_jax", "fit", f"--data={folder}", f"--workdir={scratch / 'run'}", "--json")
        ours, seconds = timed(*command, cache=scratch)
        _, cached_seconds = timed(*command, cache=scratch)
    print(f"script: {their_seconds:.0f} s;", "; ".join(f"{name} {x:.1%}" for name, x in theirs.items()))
    print(f"fit: {seconds:.0f} s ({seconds / their_seconds:.2f}x); {ours['eval/accuracy']:.1%}")
    print(f"fit again, with cached features: {cached_seconds:.0f} s")


if __name__ == "__main__":
    main()
