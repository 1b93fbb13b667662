"""Time and memory to open a folder and a CSV file of images as they grow, beside plain scripts.

    python benchmarks/folder_scale.py [--counts 200000 1000000] [--keep FOLDER]

Each figure comes from a new process, forked once the libraries are imported. The plain scripts number
the classes and check that each file exists: one reads `os.walk`, and the other `csv.reader`.
"""

import argparse
import csv
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time

from vit_jax import data
from vit_jax.data import images

CASES = {
    "first": "folder, first opening",
    "walk": "folder, plain script",
    "folder": "folder, later openings",
    "reader": "CSV, plain script",
    "table": "CSV, later openings",
}


def make_folder(folder, count):
    """Distinct images of 4 x 4 pixels in 100 classes, and a table of them in a random order."""
    draw, paths = random.Random(0), [f"class_{n % 100}/photo_{n:08d}.ppm" for n in range(count)]
    for path in paths:
        os.makedirs(os.path.dirname(full := os.path.join(folder, "set", path)), exist_ok=True)
        with open(full, "wb") as file:
            file.write(b"P6 4 4 255\n" + draw.randbytes(48))
    draw.shuffle(paths)
    with open(os.path.join(folder, "labels.csv"), "w") as file:
        file.write("path,label,width\n")
        file.writelines(f"set/{path},{path.partition('/')[0]},4\n" for path in paths)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def plainly(labelled):
    numbers = {name: number for number, name in enumerate(sorted({name for _, name in labelled}))}
    return [(path, numbers[name]) for path, name in labelled if os.path.exists(path)]


def one_case(case, folder):
    """Seconds, CPU seconds, added megabytes, and the images that were opened."""
    os.environ["VIT_JAX_CACHE"] = os.path.join(folder, "cache")
    opened, open_image = [], images.opened
    images.opened = lambda source: opened.append(None) or open_image(source)
    start, cpu, before = time.perf_counter(), time.process_time(), peak_megabytes()
    if case == "walk":
        walk = os.walk(os.path.join(folder, "set"))
        plainly([(f"{parent}/{name}", parent) for parent, _, names in walk for name in names])
    elif case == "reader":
        with open(os.path.join(folder, "labels.csv"), newline="") as file:
            plainly([(f"{folder}/{row[0]}", row[1]) for row in csv.reader(file)][1:])
    else:
        name = "labels.csv" if "table" in case else "set"
        source = data.open_source(data.SourceSpec(source=os.path.join(folder, name)))
        assert source.fingerprint and source.content  # Training computes them too.
    return time.perf_counter() - start, time.process_time() - cpu, peak_megabytes() - before, len(opened)


def in_process(function, *arguments):
    with multiprocessing.get_context("fork").Pool(1) as process:
        return process.apply(function, arguments)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--counts", type=int, nargs="+", default=[200_000, 1_000_000])
    parser.add_argument(
        "--keep", metavar="FOLDER", help="keep the files and their scans here for another run"
    )
    parser.add_argument("--rounds", type=int, default=5, help="interleaved; the median is shown")
    args = parser.parse_args(argv)

    print(f"{'files':>10}  {'':<24}{'seconds':>8}{'of CPU':>8}{'MB added':>10}{'images read':>13}")
    results = {}
    with tempfile.TemporaryDirectory() as temporary:
        for count in args.counts:
            if not os.path.exists(folder := os.path.join(args.keep or temporary, str(count))):
                in_process(make_folder, folder, count)
            in_process(one_case, "first table", folder)
            runs = {"first": [in_process(one_case, "first", folder)]}
            for case in [*CASES][1:] * args.rounds:
                runs.setdefault(case, []).append(in_process(one_case, case, folder))
            for case, title in CASES.items():
                seconds, cpu, added, read = results[count, case] = sorted(runs[case])[len(runs[case]) // 2]
                print(f"{count:>10,}  {title:<24}{seconds:>8.2f}{cpu:>8.2f}{added:>10.0f}{read:>13,}")
    return results


if __name__ == "__main__":
    main()
