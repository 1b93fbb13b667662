"""Requests, open files and memory when one host of a pod reads ArrayRecord shards from a bucket.

The bucket is the tests' loopback server, read by the real client. One prepared shard is served under every
shard's name, so a data set of ImageNet's size costs the memory of one.

    python -m benchmarks.bucket --photos FOLDER
"""

import argparse
import contextlib
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests import bucket
from vit_jax import data
from vit_jax.data.tools import prepare

OPEN_FILES = 1024  # The usual limit.


def publish(server: Any, source: data.Source, per_shard: int, shards: int) -> None:
    """Serves gs://bucket/set: a training split of `shards` copies of one shard."""
    train = source.splits["train"]
    repeated = train.select([number % train.count for number in range(per_shard)])
    source = data.Source(source.name, {"train": repeated}, source.class_names, source.channels)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(prepare.prepare(source, scratch, name="set", shards=1).folder)
        files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    shard, info = files.pop("set-train.array_record-00000-of-00001"), json.loads(files["dataset_info.json"])
    info["splits"][0]["shardLengths"] *= shards
    files["dataset_info.json"] = json.dumps(info).encode()
    files |= {f"set-train.array_record-{number:05d}-of-{shards:05d}": shard for number in range(shards)}
    server.objects |= {f"set/{name}": (content, 1) for name, content in files.items()}


def measure(server: Any, **work: Any) -> dict[str, float]:
    """`read` in a process of its own, with the requests that the server saw for shards."""
    server.requests.clear()
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.bucket", f"--read={json.dumps(work)}"],
        env=os.environ | server.env,
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        check=True,
        timeout=1800,
    )
    requests = sum("array_record-" in request.target for request in server.requests)
    return {**json.loads(result.stdout), "requests": requests}


def read(
    mode: str, batch_size: int, hosts: int, steps: int, size: int = 224, repeats: int = 1, start_step: int = 0
) -> dict[str, float]:
    """The last host's share. `mode` is "evaluation", or a value of `data.shuffle`."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    split = data.open_source(data.SourceSpec("gs://bucket/set", holdout=0), checked=False).splits["train"]
    share = {"batch_size": batch_size, "host": hosts - 1, "num_hosts": hosts}
    preprocessing = data.Preprocessing((size, size))
    with watching() as peaks:
        started = time.perf_counter()
        if mode == "evaluation":
            batches = data.eval_batches(split.select(range(steps * batch_size)), preprocessing, **share)
        else:
            views = [data.Augmentation(crop="inception", repeats=repeats)]
            batches = data.train_batches(
                split, views, preprocessing, seed=0, start_step=start_step, shuffle=mode, **share
            )
        images = len(next(batches)["label"])
        first = time.perf_counter() - started
        images += sum(len(batch["label"]) for batch in itertools.islice(batches, steps - 1))
        batches.close()
    return {"images": images, "seconds_to_first_batch": first, **peaks}


@contextlib.contextmanager
def watching() -> Iterator[dict[str, float]]:
    """The most files that the process has open, and the most memory that it adds."""

    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    def watch() -> None:
        while not done.wait(0.02):
            peaks["open_files"] = max(peaks["open_files"], len(os.listdir("/proc/self/fd")))
            peaks["bytes_added"] = max(peaks["bytes_added"], resident() - before)

    peaks, before, done = {"open_files": 0.0, "bytes_added": 0.0}, resident(), threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    yield peaks
    done.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", help="any source of photos")
    parser.add_argument("--shards", type=int, default=1024)
    parser.add_argument("--per_shard", type=int, default=1251)
    parser.add_argument("--read", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.read:
        return print(json.dumps(read(**json.loads(args.read))))
    if not args.photos:
        parser.error("--photos is required")
    rows = {
        "Training, one of 16 hosts": dict(mode="auto", hosts=16, steps=200),
        "The same, resumed at step 90,000": dict(mode="auto", hosts=16, steps=100, start_step=90_000),
        "Training, one of 64 hosts": dict(mode="auto", hosts=64, steps=200),
        "Evaluation, one of 16 hosts": dict(mode="evaluation", hosts=16, steps=12),
        "`data.shuffle=full`, one of 16 hosts": dict(mode="full", hosts=16, steps=40),
    }
    with tempfile.TemporaryDirectory() as home, bucket.serve(home) as server:
        source = data.open_source(data.SourceSpec(args.photos, holdout=0), learns=False)
        publish(server, source, args.per_shard, args.shards)
        print("| | Images | Images per request | Most open files | Memory added, GiB | First batch, s |")
        for name, work in rows.items():
            found = measure(server, batch_size=4096, **work)
            print(
                f"| {name} | {found['images']:,} | {found['images'] / found['requests']:.1f} |"
                f" {found['open_files']} | {found['bytes_added'] / 2**30:.1f} |"
                f" {found['seconds_to_first_batch']:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
