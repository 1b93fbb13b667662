"""Speed and peak memory of `vit-jax data prepare` on each form of ImageNet, for each number of cores.

    python -m benchmarks.prepare PHOTOS [--count 20000] [--cores 1 2] [--layouts official parquet]

The photos are repeated to make up the count. Each figure is for the whole command, start-up included, in
new processes. Memory is the sum over them of the proportional set size. Linux only.
"""

import argparse
import functools
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.data import packs
from vit_jax import data

LAYOUTS = ("official", "parquet", "webdataset", "folders")


def make(layout: str, photos: list[bytes], count: int, root: Path) -> None:
    """With about as many images in a class, a shard or a row group as the real files have."""
    wnids = [f"n{number:08}" for number in range(max(count // 1280, 2))]
    held = count // 26
    labels = [index * len(wnids) // (count - held) for index in range(count - held)]
    splits = {
        "train": {f"{wnids[c]}_{i}.JPEG": (photos[i % len(photos)], c) for i, c in enumerate(labels)},
        "validation": {
            f"ILSVRC2012_val_{i + 1:08}.JPEG": (photos[i % len(photos)], i % len(wnids)) for i in range(held)
        },
    }
    if layout == "official":
        files = packs.official(splits, wnids)
    elif layout == "parquet":
        files = packs.hub(splits, wnids, max(count // 4400, 2), row_group_size=100, use_dictionary=False)
    elif layout == "webdataset":
        files = packs.webdataset(splits, len(wnids))
    else:
        files = {f"{s}/{wnids[c]}/{name}": image for s in splits for name, (image, c) in splits[s].items()}
    packs.write(root, files)


def memory(process: psutil.Process) -> int:
    try:
        return sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True)))
    except psutil.Error:  # One has just ended.
        return 0


def measure(source: Path, work: Path, cores: int) -> tuple[float, float, float, int]:
    """Seconds of wall time, of the command's CPU time and of other programs', and the peak bytes."""

    def clocks() -> tuple[float, float, float]:
        children, machine = resource.getrusage(resource.RUSAGE_CHILDREN), psutil.cpu_times()
        return time.perf_counter(), children.ru_utime + children.ru_stime, machine.user + machine.system

    before, peak = clocks(), 0
    child = psutil.Popen(
        [Path(sys.executable).with_name("vit-jax"), "data", "prepare", source, f"--out={work}/out"],
        env={**os.environ, "VIT_JAX_CACHE": str(work / "cache")},
        stdout=subprocess.DEVNULL,
        preexec_fn=functools.partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[:cores]),
    )
    while child.poll() is None:
        peak = max(peak, memory(child))
        time.sleep(0.25)
    if child.returncode:
        sys.exit(child.returncode)
    wall, own, machine = (after - start for after, start in zip(clocks(), before, strict=True))
    return wall, own, max(machine - own, 0), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    args = parser.parse_args()
    photos = [Path(path).read_bytes() for path in data.find_images(args.photos)]
    print("| Input | Cores | Images/s | CPU ms per image | Cores used | by other programs | Peak MB |")
    for layout in args.layouts:
        with tempfile.TemporaryDirectory() as folder:
            source, work = Path(folder, "source"), Path(folder, "work")
            make(layout, photos, args.count, source)
            for cores in args.cores:
                os.sync()
                wall, own, others, peak = measure(source, work, cores)
                shutil.rmtree(work)
                print(
                    f"| {layout} | {cores} | {args.count / wall:,.0f} | {1000 * own / args.count:.2f} | "
                    f"{own / wall:.2f} | {others / wall:.2f} | {peak / 1e6:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
