"""Time to the first training batch, and peak memory, as a folder of images grows.

    python benchmarks/folder_scale.py [--counts 10000 100000]

Each figure comes from a fresh process. The listing is `os.walk` with a `stat` of every file.
"""

import argparse
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time

CASES = {
    "listing": "listing alone",
    "first": "first run (scans)",
    "again": "next run (cached)",
    "resume": "resume at step 1,000,000",
}


def make_folder(folder, count):
    import numpy as np
    from PIL import Image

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
    from vit_jax import data
    from vit_jax.data.libraries import tensorflow

    tensorflow()  # Imports cost the same for any folder.
    start, cpu, before = time.perf_counter(), time.process_time(), peak_megabytes()
    if case == "listing":
        paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]
        sorted((path, os.stat(path).st_size) for path in paths)
    else:
        source = data.open_source(data.SourceSpec(source=folder), verify=case != "resume")
        assert source.fingerprint
        views, size = [data.Augmentation(crop="inception")], data.Preprocessing(size=(32, 32))
        step = 1_000_000 if case == "resume" else 0
        next(data.train_batches(source.splits["train"], views, size, batch_size=128, seed=0, start_step=step))
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu,
        "peak_mb": peak_megabytes(),
        "added_mb": peak_megabytes() - before,
    }


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.case:
        print(json.dumps(one_case(*args.case)))
        return None

    results = {}
    print(f"{'files':>9}  {'':<26}{'seconds':>8}{'of CPU':>8}{'peak MB':>9}{'over imports':>14}")
    for count in args.counts:
        with tempfile.TemporaryDirectory() as scratch:
            make_folder(folder := os.path.join(scratch, "photos"), count)
            environment = {**os.environ, "VIT_JAX_CACHE": os.path.join(scratch, "cache")}
            for case, title in CASES.items():
                output = subprocess.check_output(
                    [sys.executable, __file__, "--case", case, folder], env=environment
                )
                row = results[count, case] = json.loads(output)
                seconds, cpu, peak, added = row.values()
                print(f"{count:>9,}  {title:<26}{seconds:>8.2f}{cpu:>8.2f}{peak:>9.0f}{added:>14.0f}")
    return results


if __name__ == "__main__":
    main()
