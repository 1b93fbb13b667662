"""Images a second through the training input pipeline, beside plain tf.data in the same run.

    python benchmarks/input.py [--photos FOLDER] [--randaugment]

The baseline is the usual fast pipeline: crop while decoding, resize, flip and scale to floats on the host,
in parallel and in any order. Ours makes the same crop and resize in a fixed order, and leaves the flip and
the scaling to the accelerator, whose share is not timed here.

With --randaugment, our own plain pipeline is the baseline, for RandAugment and for smaller images.
RandAugment runs wholly on the host, so all of its cost is timed.

The pipelines take turns, and each figure is the median of the rounds.
"""

import argparse
import contextlib
import json
import os
import statistics
import tempfile
import time

import numpy as np
from PIL import Image

from vit_jax import data
from vit_jax.data import parallel
from vit_jax.data.libraries import tensorflow

SIZE = (224, 224)
BASELINE = "plain tf.data, fused crop and floats"
TUNED = "the same, casting before the resize"  # As ours does: how much of the gain that alone gives.
CROP = {"crop": "inception", "flip": True}
PIPELINES = {
    "vit-jax": [data.Augmentation(**CROP)],
    # The baseline never antialiases, so this is its very resize.
    "vit-jax, no antialiasing": [data.Augmentation(**CROP, antialias_above=1000.0)],
    "vit-jax, fast_decode": [data.Augmentation(**CROP, fast_decode=True)],
    "vit-jax, two views": [data.Augmentation(**CROP)] * 2,
}
AGAINST_OURS = {
    "plain": [data.Augmentation(**CROP)],
    "RandAugment(2, 10)": [data.Augmentation(**CROP, randaugment_ops=2)],
    **{
        f"plain, {size} px{', fast_decode' * fast}": [data.Augmentation(**CROP, size=size, fast_decode=fast)]
        for size in (160, 96)
        for fast in (False, True)
    },
}


def baseline(paths, batch_size, cast_first=False):
    tf = tensorflow()

    def prepare(path, label):
        content = tf.io.read_file(path)
        begin, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(content),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1.0),
            use_image_if_no_bounding_boxes=True,
        )
        window = tf.stack([begin[0], begin[1], extent[0], extent[1]])
        image = tf.io.decode_and_crop_jpeg(content, window, channels=3)
        image = tf.image.resize(tf.cast(image, tf.float32) if cast_first else image, SIZE)
        return tf.image.random_flip_left_right(image) * (2 / 255) - 1, label

    options = tf.data.Options()
    options.deterministic = False
    options.threading.max_intra_op_parallelism = 1
    options.threading.private_threadpool_size = parallel.cores()
    rows = tf.data.Dataset.from_tensor_slices((paths, np.arange(len(paths)))).shuffle(len(paths)).repeat()
    batches = rows.map(prepare, tf.data.AUTOTUNE).batch(batch_size, drop_remainder=True).prefetch(2)
    for images, _ in batches.with_options(options):
        yield np.asarray(memoryview(images))


def rate(batches, batch_size, seconds):
    """Images a second, and CPU seconds an image, once what was prefetched has been used up."""
    with contextlib.closing(batches):
        for _ in range(6):
            next(batches)
        start, cpu, count = time.perf_counter(), time.process_time(), 0
        while time.perf_counter() - start < seconds:
            next(batches)
            count += batch_size
        return count / (time.perf_counter() - start), (time.process_time() - cpu) / count


def make_photos(folder, count=64):
    """JPEGs of ImageNet's usual size, with detail at every scale."""
    random = np.random.RandomState(0)
    for number in range(count):
        layers = [
            Image.fromarray(random.randint(0, 256, (side, side, 3), np.uint8)) for side in (4, 16, 64, 300)
        ]
        pixels = np.mean([layer.resize((500, 375), Image.Resampling.BICUBIC) for layer in layers], axis=0)
        Image.fromarray(pixels.astype(np.uint8)).save(os.path.join(folder, f"{number}.jpg"), quality=96)
    return folder


def measure(folder, pipelines, baselines, batch_size, seconds, rounds):
    """Ratios are to the first baseline, or else to the first pipeline."""
    split = data.open_source(data.SourceSpec(source=folder, holdout=0), need_labels=False).splits["train"]
    jpegs = []
    for index in range(split.count):  # The baseline can read nothing else.
        with Image.open(split.name_of(index)) as image:
            if image.format == "JPEG":
                jpegs.append(index)
    split = split.select(jpegs)
    paths = [split.name_of(index) for index in range(split.count)]
    preprocessing = data.Preprocessing(size=SIZE)
    runs = {name: [] for name in (*baselines, *pipelines)}
    for seed in range(rounds):  # In turns, so that a busy moment falls on all alike.
        for name in baselines:
            runs[name].append(rate(baseline(paths, batch_size, name == TUNED), batch_size, seconds))
        for name, views in pipelines.items():
            batches = data.train_batches(split, views, preprocessing, batch_size=batch_size, seed=seed)
            runs[name].append(rate(batches, batch_size, seconds))
    results, first = {}, next(iter(runs.values()))
    for name, timings in runs.items():
        ratios = [ours[0] / plain[0] for ours, plain in zip(timings, first, strict=True)]
        results[name] = {
            "images_per_second": statistics.median(speed for speed, _ in timings),
            "cpu_ms_per_image": 1000 * statistics.median(cpu for _, cpu in timings),
            "ratio": statistics.median(ratios),
            "ratio_range": [min(ratios), max(ratios)],
        }
    return results


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--photos", help="a folder of JPEGs (default: generated ones)")
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each pipeline in each round")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--crop_only", action="store_true", help="of our pipelines, time only the default")
    parser.add_argument("--randaugment", action="store_true", help="time it, and smaller sizes, instead")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(argv)

    pipelines = {"vit-jax": PIPELINES["vit-jax"]} if args.crop_only else PIPELINES
    pipelines, baselines = (AGAINST_OURS, ()) if args.randaugment else (pipelines, (BASELINE, TUNED))
    with tempfile.TemporaryDirectory() as scratch:
        results = measure(
            args.photos or make_photos(scratch),
            pipelines,
            baselines,
            args.batch_size,
            args.seconds,
            args.rounds,
        )
    if args.json:
        print(json.dumps(results, indent=2))
        return results
    print(f"Input at 224 px from {args.photos or 'generated photos'}, {parallel.cores()} cores")
    print(f"{'':<38}{'images/s':>9}{'CPU ms':>8}{'ratio':>7}  range over {args.rounds} rounds")
    for name, row in results.items():
        low, high = row["ratio_range"]
        figures = f"{row['images_per_second']:>9,.0f}{row['cpu_ms_per_image']:>8.2f}{row['ratio']:>6.2f}x"
        print(f"{name:<38}{figures}  {low:.2f}-{high:.2f}")
    return results


if __name__ == "__main__":
    main()
