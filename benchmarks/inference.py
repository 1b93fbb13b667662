"""Times the inference of released models on this CPU, beside ONNX Runtime, OpenVINO and PyTorch.

    python -m benchmarks.inference --photos=FOLDER [--peers_python=PYTHON]

The folder has photos, and a labels.csv with the columns `file` and `label`, which is an ImageNet class's
number. The peers need torch, transformers, onnxscript, onnxruntime and openvino.

All sides take turns, and compute the pooled features. vit-jax gets resized uint8 images through
`Model.features`, and the others get them already normalised. A peer that reads ONNX is timed on PyTorch's
export and on ours, and the faster counts. Cosines and agreement are with vit-jax in float32.
"""

import argparse
import csv
import dataclasses
import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import vit_jax
from benchmarks import against_torch, turns
from benchmarks.turns import Side
from vit_jax import precision, weights
from vit_jax.data import images, parallel
from vit_jax.inference import Model

MODELS = ("google/vit-base-patch16-224", "facebook/dinov2-small")
OURS, SIZE = "vit-jax", 224
_FAILURE = (
    "The peers' side failed. Give a --peers_python that has their packages, or leave some out with --sides."
)


class Entry(NamedTuple):
    time: Callable[[], list[float]]
    features: Callable[[], Any]  # Of all the batches.


def in_batches(photos: Sequence[Path], model: Model, size: int) -> np.ndarray:
    """uint8 [batches, size, height, width, 3], which need at most a crop. The first photos fill the last."""
    own = model.weights.preprocessing
    uncropped = dataclasses.replace(own, size=images.enlarged(own.size, own.crop_fraction), crop_fraction=1.0)
    prepared = np.stack([images.prepare(photo, uncropped) for photo in photos])
    return np.resize(prepared, (-(-len(photos) // size), size, *prepared.shape[1:]))


def our_entry(model: Model, photos: Sequence[Path], args: argparse.Namespace) -> Entry:
    batches = in_batches(photos, model, args.batch_size)
    return Entry(
        lambda: turns.timed(lambda: model.features(batches[0]), args.steps),
        functools.cache(lambda: np.concatenate([model.features(batch) for batch in batches])),
    )


def our_settings(patch_size: int, args: argparse.Namespace) -> dict[str, tuple[int, dict[str, Any]]]:
    """For each, the image size and the options of `vit_jax.load`."""
    dtypes = dict.fromkeys(["float32", precision.choose_dtype("fastest"), "int8"])
    return {
        **{dtype: (SIZE, {"dtype": dtype}) for dtype in dtypes},
        **{f"int8, merging {r}": (SIZE, {"dtype": "int8", "merge_tokens": r}) for r in args.merge_tokens},
        **{f"int8 at {size} px": (size, {"dtype": "int8"}) for size in args.sizes if size % patch_size == 0},
    }


def peer_runners(args: argparse.Namespace) -> dict[Side, list[tuple[str, ...]]]:
    """For each side in the peers' process, the runners of which the fastest counts."""
    exporters = ("torch", OURS)
    return {
        (OURS, "int8 export in onnxruntime"): [("onnxruntime", "as exported", f"{OURS}-int8")],
        **{
            ("onnxruntime", setting): [("onnxruntime", setting, exporter) for exporter in exporters]
            for setting in ("float32", "int8", "int8+reduce_range")
        },
        ("openvino", "default"): [("openvino", "default", exporter) for exporter in exporters],
        **{
            ("torch", setting): [("torch", setting)]
            for setting in against_torch.torch_settings(False, jax.devices("cpu")[0], args)
        },
    }


def peers_work(
    name: str, model: Model, photos: Sequence[Path], exporters: set[str], args: argparse.Namespace
) -> dict[str, Any]:
    """Writes the files that the peers read. Our exports are made anew, since our code may have changed."""
    folder = args.cache.resolve() / name.replace("/", "--")
    folder.mkdir(parents=True, exist_ok=True)
    headless, preprocessing = weights.without_head(model.weights), model.weights.preprocessing
    exports = {
        exporter: str(weights.export(headless, "onnx", folder / f"{exporter}.onnx", dtype=dtype))
        for exporter, dtype in ((OURS, "float32"), (f"{OURS}-int8", "int8"))
        if exporter in exporters
    }
    cropped = [
        [images.fit(x, preprocessing) for x in batch] for batch in in_batches(photos, model, args.batch_size)
    ]
    pixels = (np.array(cropped) / 255 - preprocessing.mean) / preprocessing.std
    np.save(batches := folder / "batches.npy", np.ascontiguousarray(np.moveaxis(pixels, -1, 2), np.float32))
    return dict(model=name, folder=str(folder), exports=exports, batches=str(batches), cores=parallel.cores())


def compare(name: str, photos: Sequence[Path], labels: np.ndarray, args: argparse.Namespace) -> str:
    def is_wanted(side: Side) -> bool:
        return any(re.search(pattern, " ".join(side)) for pattern in args.sides)

    exact = vit_jax.load(f"hf:{name}").at_size(SIZE)
    reference = our_entry(exact, photos, args)
    entries: dict[Side, Entry] = {}
    for setting, (size, options) in our_settings(exact.weights.spec.patch_size, args).items():
        if is_wanted(side := (OURS, setting)) and setting == "float32":
            entries[side] = reference
        elif is_wanted(side):
            entries[side] = our_entry(vit_jax.load(f"hf:{name}", **options).at_size(size), photos, args)
    rivals = [[side] for side in entries]
    runners = {side: each for side, each in peer_runners(args).items() if is_wanted(side)}
    work = peers_work(name, exact, photos, {x[-1] for each in runners.values() for x in each}, args)
    with turns.started(args.peers_python, "benchmarks.peers", work, _FAILURE) as call:
        for (library, setting), each in runners.items():
            sides = [(library, f"{setting}, on {x[-1]}'s export" if len(each) > 1 else setting) for x in each]
            for side, runner in zip(sides, each, strict=True):
                timer = functools.partial(call, "time", runner, args.steps)
                entries[side] = Entry(timer, functools.partial(call, "features", runner))
            rivals.append(sides)
        versions = call("versions", sorted({each[0][0] for each in runners.values()}))
        seconds = turns.take_turns({side: entry.time for side, entry in entries.items()}, args.rounds)
        counted = [min(sides, key=lambda side: np.median(seconds[side][:, 0])) for sides in rivals]
        rows = speeds({side: seconds[side][:, 0] for side in counted}, args.batch_size * args.steps)
        for side in () if args.no_quality else counted:
            features = np.asarray(entries[side].features())
            rows[side] += quality(features, reference.features(), labels, exact.weights.params.get("head"))
    title = f"{name}, batch {args.batch_size}" + f", with {versions}" * bool(versions)
    return "\n".join([title, *(f"  {' '.join(side):<52}{row}".rstrip() for side, row in rows.items())])


def speeds(seconds: dict[Side, np.ndarray], count: int) -> dict[Side, str]:
    """Images a second, and the ratio in each round to the peer whose median is the best."""
    rates = {side: count / np.median(each) for side, each in seconds.items()}
    fastest = max([side for side in rates if side[0] != OURS] or rates, key=rates.get, default=None)
    ratios = {side: turns.spread(seconds[fastest] / each) for side, each in seconds.items()}
    ratios[fastest] = "the baseline"
    return {side: f"{rate:7.2f} images/s  {ratios[side]:<21}" for side, rate in rates.items()}


def quality(features: np.ndarray, reference: np.ndarray, labels: np.ndarray, head: Any) -> str:
    both = np.stack([features, reference])[:, : len(labels)]
    cosines = np.prod(both / np.linalg.norm(both, axis=-1, keepdims=True), axis=0).sum(-1)
    text = f" cosine {cosines.mean():.4f}, lowest {cosines.min():.4f}"
    if head is None:
        return text
    classes, exact = (both @ head["kernel"] + head["bias"]).argmax(-1)
    return f"{text}; top-1 {np.mean(classes == labels):.1%}, agreement {np.mean(classes == exact):.1%}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--sides", nargs="+", default=[""], help="regular expressions for the rows to keep")
    parser.add_argument("--merge_tokens", nargs="*", type=int, default=[8, 13])
    parser.add_argument(
        "--sizes", nargs="*", type=int, default=[196, 182, 168], help="for models whose patches divide them"
    )
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=2, help="batches in each turn")
    parser.add_argument("--no_quality", action="store_true", help="only time the sides")
    parser.add_argument("--quality_images", type=int, help="how many photos to score (default: all)")
    parser.add_argument("--no_compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--peers_python", default=sys.executable, help="an interpreter that has the peers")
    cache = Path(tempfile.gettempdir(), "peer-models")
    parser.add_argument("--cache", type=Path, default=cache, help=f"for converted models (default: {cache})")
    args = parser.parse_args(argv)
    os.environ["VIT_JAX_FEATURES_GB"] = "0"  # Every turn has the same images, which the cache would answer.
    jax.config.update("jax_platforms", "cpu")
    with (args.photos / "labels.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    count = args.batch_size if args.no_quality else args.quality_images or len(rows)
    rows = rows[:: max(len(rows) // count, 1)][:count]  # The table may be in the order of its classes.
    photos, labels = [args.photos / row["file"] for row in rows], np.array([int(x["label"]) for x in rows])
    print(
        f"Measured on {against_torch.conditions(jax.devices()[0])}: median and range of {args.rounds} rounds."
    )
    if not args.no_quality:
        print(f"Scored on {len(photos)} photos.")
    for name in args.models:
        print(compare(name, photos, labels, args), flush=True)


if __name__ == "__main__":
    against_torch.keep_freed_memory()
    main()
