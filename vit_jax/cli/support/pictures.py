"""The model and the images that `predict` and `embed` take."""

import argparse
import re
from typing import TYPE_CHECKING

from vit_jax.cli.support import flags

if TYPE_CHECKING:
    from vit_jax.inference import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_weights(parser)
    flags.add_pixel_range(parser)
    parser.add_argument(
        "--image_size",
        "--image-size",
        type=_size,
        metavar="PIXELS",
        help="such as 384, or 224x320 for height and width; the default is the weights' own size",
    )
    parser.add_argument(
        "--dtype",
        default="float32",
        help="the precision: float32 (the default), fastest, or another value of execution.dtype",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="images, or folders of them")


def _size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([1-9]\d*)(?:[x,]([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(f"must be a number of pixels such as 384 or 224x320, not {text!r}")
    return int(found[1]), int(found[2] or found[1])


def find(args: argparse.Namespace) -> list[str]:
    from vit_jax import data

    return [str(path) for path in data.find_images(args.paths)]


def load_model(args: argparse.Namespace) -> "Model":
    from vit_jax import inference

    size = args.image_size
    # The size also tells the grid of a file that does not state its own.
    model = inference.load(
        args.weights,
        num_heads=args.num_heads,
        image_size=size,
        pixel_range=args.pixel_range,
        dtype=args.dtype,
    )
    return model.at_size(size) if size else model
