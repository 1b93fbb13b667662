"""Time to the first training batch, and peak memory, as a folder of images grows.

    python benchmarks/folder_scale.py [--counts 10000 100000]

Each figure comes from a new process, forked once the libraries are imported, since that costs the same for
any folder. The listing is `os.walk` with a `stat` of every file.
"""

import argparse
import importlib
import io
import multiprocessing
import os
import resource
import sys
import tempfile
import time

import numpy as np
from PIL import Image

from vit_jax import data

CASES = {
    "listing": "listing alone",
    "first": "first run (scans)",
    "again": "next run (cached)",
    "resume": "resume at step 1,000,000",
}


def make_folder(folder, count):
    contents = []
    for seed in range(16):
        buffer = io.BytesIO()
        Image.fromarray(np.random.RandomState(seed).randint(0, 256, (32, 32, 3), np.uint8)).save(
            buffer, "JPEG"
        )
        contents.append(buffer.getvalue())
    for number in range(count):
        os.makedirs(parent := os.path.join(folder, f"class_{number % 100}"), exist_ok=True)
        with open(os.path.join(parent, f"photo_{number:08d}.jpg"), "wb") as file:
            file.write(contents[number % 16])


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def one_case(case, folder):
    start, cpu, before = time.perf_counter(), time.process_time(), peak_megabytes()
    if case == "listing":
        paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]
        sorted((path, os.stat(path).st_size) for path in paths)
    else:
        os.environ["VIT_JAX_CACHE"] = os.path.join(folder, ".cache")
        source = data.open_source(data.SourceSpec(source=folder), verify=case != "resume")
        assert source.fingerprint  # Training computes it too.
        views, size = [data.Augmentation(crop="inception")], data.Preprocessing(size=(32, 32))
        step = 1_000_000 if case == "resume" else 0
        next(data.train_batches(source.splits["train"], views, size, batch_size=128, seed=0, start_step=step))
    return time.perf_counter() - start, time.process_time() - cpu, peak_megabytes() - before


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    args = parser.parse_args(argv)

    importlib.import_module("tensorflow")  # Imported but not started, so it has no threads to lose in a fork.
    print(f"Imports: {time.process_time():.1f} s of CPU, {peak_megabytes():.0f} MB")
    print(f"{'files':>9}  {'':<26}{'seconds':>8}{'of CPU':>8}{'peak MB added':>15}")
    results = {}
    for count in args.counts:
        with tempfile.TemporaryDirectory() as folder:
            make_folder(folder, count)
            for case, title in CASES.items():
                with multiprocessing.get_context("fork").Pool(1) as process:
                    seconds, cpu, added = results[count, case] = process.apply(one_case, (case, folder))
                print(f"{count:>9,}  {title:<26}{seconds:>8.2f}{cpu:>8.2f}{added:>15.0f}")
    return results


if __name__ == "__main__":
    main()
