"""The peak memory of `vit-jax fit` as the images grow.

    python benchmarks/fit_scale.py [COUNT ...]

The images are tiny files in class folders, and the backbone is one random block of DINOv2-S's width. So the
features, the cache and the solver have their real size, and the model takes little time.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES, SIDE, WIDTH = 10, 8, 384


def write_weights(folder: Path) -> None:
    import jax

    from vit_jax import weights
    from vit_jax.data.specs import Preprocessing
    from vit_jax.models import Classifier, ModelSpec

    spec = ModelSpec(width=WIDTH, depth=1, mlp_dim=WIDTH, num_heads=6, patch_size=SIDE // 2)
    variables = Classifier(spec, 0).init(jax.random.key(0), np.zeros((1, SIDE, SIDE, 3)))
    params = jax.device_get(variables["params"])
    weights.export(weights.Weights(spec, params, Preprocessing((SIDE, SIDE))), "hf", folder)


def write_images(folder: Path, numbers: range) -> None:
    patterns = np.random.default_rng(0).normal(128, 20, (CLASSES, SIDE, SIDE, 3))
    noise = np.random.default_rng(numbers.start + 1)
    for label in range(CLASSES):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        pixels = noise.normal(patterns[number % CLASSES], 50).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(content := io.BytesIO(), "BMP")
        (folder / str(number % CLASSES) / f"{number}.bmp").write_bytes(content.getvalue())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("counts", nargs="*", type=int, default=[50_000, 500_000])
    parser.add_argument("--weights_to", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.weights_to:  # In a process of its own, since a child starts with its parent's peak.
        return write_weights(args.weights_to)
    with tempfile.TemporaryDirectory() as name:
        folder, written = Path(name), 0
        subprocess.check_call([sys.executable, __file__, f"--weights_to={folder / 'weights'}"])
        for count in sorted(args.counts):
            write_images(folder / "images", range(written, count))
            written, started = count, time.perf_counter()
            command = ["fit", "--weights=weights", "--data=images", "--config.batch_size=256", "--json"]
            environment = {**os.environ, "VIT_JAX_CACHE": str(folder / f"cache-{count}")}
            child = subprocess.Popen(
                [sys.executable, "-m", "vit_jax", *command],
                cwd=folder,
                env=environment,
                stdout=subprocess.PIPE,
            )
            assert child.stdout
            summary = json.loads(child.stdout.read())
            peak = os.wait4(child.pid, 0)[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            print(
                f"{count:,} images: {peak / 1e9:.2f} GB at the peak, {time.perf_counter() - started:.0f} s,"
                f" {summary['eval/accuracy']:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
