"""`vit-jax predict`."""

import argparse

from vit_jax.cli.support import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_weights(parser)
    flags.add_pixel_range(parser)
    parser.add_argument("--top", type=int, default=5, help="classes to show for each image")
    parser.add_argument("paths", nargs="+", metavar="PATH", help="images, or folders of them")
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax import data, inference

    paths = [str(path) for path in data.find_images(args.paths)]
    model = inference.load(args.weights, num_heads=args.num_heads, pixel_range=args.pixel_range)
    predictions = model.predict(paths, top=args.top)
    lines = []
    for path, top in zip(paths, predictions, strict=True):
        lines += [path, *(f"  {entry['probability']:7.2%}  {entry['label']}" for entry in top)]
    document = [{"path": path, "top": top} for path, top in zip(paths, predictions, strict=True)]
    flags.print_result(args, document, "\n".join(lines))
