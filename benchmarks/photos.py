"""CPU time per phone photo in the input pipelines, with and without `fast_decode` and `data.cache_photos`.

    python benchmarks/photos.py FOLDER

It tiles the images in FOLDER into JPEGs of 12 megapixels, stored upright and with an EXIF rotation. The time
is that of all threads, from the first read to the finished batch.
"""

import argparse
import contextlib
import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vit_jax import data, environment

WIDTH, HEIGHT, TILES = 4032, 3024, 8
PREPROCESSING = data.Preprocessing((224, 224), 3, "short_side", 0.875, "bicubic")
CROP = data.Augmentation(crop="inception", min_area=0.35, interpolation="bicubic", antialias_above=1)
BATCH = 8


def make_photos(source: str, count: int, root: Path) -> list[Path]:
    """Two folders with the same scenes."""
    size = WIDTH // TILES, HEIGHT // TILES
    tiles = [ImageOps.fit(data.images.open_image(path), size) for path in data.find_images(source)[:200]]
    folders, random, exif = [root / "upright", root / "rotated"], np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6
    for folder in folders:
        folder.mkdir()
    for number in range(count):
        scene = Image.new("RGB", (WIDTH, HEIGHT))
        for row, column in itertools.product(range(TILES), repeat=2):
            scene.paste(tiles[random.integers(len(tiles))], (column * size[0], row * size[1]))
        scene.save(folders[0] / f"{number}.jpg", quality=90)
        scene.transpose(Image.Transpose.ROTATE_90).save(folders[1] / f"{number}.jpg", quality=90, exif=exif)
    return folders


def open_split(folder: Path, **keys: object) -> data.Split:
    spec = data.SourceSpec(source=str(folder), holdout=0, **keys)
    return data.open_source(spec, need_labels=False).splits["train"]


def training(split: data.Split, view: data.Augmentation, steps: int) -> float:
    """Milliseconds per photo in a pipeline that is running, so it reads ahead as far at both ends."""
    batches = data.train_batches(split, [view], PREPROCESSING, batch_size=BATCH, seed=0)
    with contextlib.closing(batches):
        list(itertools.islice(batches, 4))
        return milliseconds(lambda: list(itertools.islice(batches, steps))) / (steps * BATCH)


def evaluation(split: data.Split, passes: int = 1) -> float:
    return milliseconds(lambda: [pixels(split) for _ in range(passes)]) / (passes * split.count)


def pixels(split: data.Split) -> np.ndarray:
    batches = data.eval_batches(split, PREPROCESSING, batch_size=BATCH)
    return np.concatenate([batch["image"][batch["mask"]] for batch in batches])


def milliseconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return 1000 * (time.process_time() - start)


def measure(folder: Path, steps: int) -> dict[str, dict[str, float]]:
    direct, cached = open_split(folder), open_split(folder, cache_photos=True)
    # A cache with no room makes every copy anew, as the first epoch does, however long it is timed for.
    never_kept = open_split(folder, cache_photos=True, cache_gb=0)
    return {
        "no cache": {"training": training(direct, CROP, steps), "evaluation": evaluation(direct)},
        "fast_decode": {"training": training(direct, CROP.replace(fast_decode=True), steps)},
        "cache, first epoch": {
            "training": training(never_kept, CROP, steps),
            "evaluation": evaluation(cached),
        },
        "cache, later epochs": {
            "training": training(cached, CROP, 8 * steps),
            "evaluation": evaluation(cached, passes=32),
        },
    }


def mean_megabytes(folder: Path) -> float:
    return float(np.mean([path.stat().st_size for path in folder.iterdir()])) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", help="the images to tile")
    parser.add_argument("--count", type=int, default=24, help="how many photos to make")
    parser.add_argument("--steps", type=int, default=16, help=f"batches of {BATCH} to time")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VIT_JAX_CACHE"] = os.path.join(scratch, "cache")
        folders = make_photos(args.folder, args.count, Path(scratch))
        times = {folder.name: measure(folder, args.steps) for folder in folders}
        direct, cached = (pixels(open_split(folders[1], cache_photos=on)) for on in (False, True))
        facts = {
            "photo_megabytes": mean_megabytes(folders[0]),
            "copy_megabytes": mean_megabytes(environment.cache_dir("photos")),
            "mean_difference_in_levels": float(np.abs(direct.astype(float) - cached).mean()),
        }
    if args.json:
        print(json.dumps({"cpu_ms_per_photo": times, **facts}, indent=2))
        return
    columns = list(itertools.product(("training", "evaluation"), times))
    print(f"{'CPU ms per photo':<22}" + "".join(f"{f'{use}, {kind}':>21}" for use, kind in columns))
    for name in times["upright"]:
        cells = (times[kind][name].get(use) for use, kind in columns)
        print(f"{name:<22}" + "".join(f"{cell:>21.1f}" if cell else " " * 21 for cell in cells))
    for name, value in facts.items():
        print(f"{name.replace('_', ' ')}: {value:.2f}")


if __name__ == "__main__":
    main()
