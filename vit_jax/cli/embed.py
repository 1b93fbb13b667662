"""`vit-jax embed`."""

import argparse
import csv
import io
from collections.abc import Sequence
from typing import Any

from vit_jax.cli import flags
from vit_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_weights(parser)
    parser.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help="an .npz with `paths` and `features`, or a .csv with a row an image",
    )
    parser.add_argument(
        "--layer",
        default="pooled",
        choices=("pooled", "pre_logits"),
        help="the backbone's output (the default), or the head's input",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="images, or folders of them")
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax import data, inference, storage

    out = storage.as_path(args.out)
    encode = {".npz": _as_npz, ".csv": _as_csv}.get(out.suffix.lower())
    if encode is None or out.is_dir():
        raise UserError(f"--out must name a file that ends in .npz or .csv, not {args.out}.")
    paths = [str(path) for path in data.find_images(args.paths)]
    features = inference.load(args.weights, num_heads=args.num_heads).features(paths, args.layer)
    with storage.writing(out):
        storage.write_whole(out, encode(paths, features))
    count, width = features.shape
    document = {"out": str(out), "count": count, "width": width, "layer": args.layer}
    flags.print_result(args, document, f"Wrote {width:,} features for each of {count:,} images to {out}.")


def _as_npz(paths: Sequence[str], features: Any) -> bytes:
    import numpy as np

    file = io.BytesIO()
    np.savez(file, paths=np.array(paths), features=features)
    return file.getvalue()


def _as_csv(paths: Sequence[str], features: Any) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["path", *(f"feature_{index}" for index in range(features.shape[1]))])
    writer.writerows([path, *map(str, row)] for path, row in zip(paths, features, strict=True))
    return text.getvalue().encode(errors="surrogateescape")
