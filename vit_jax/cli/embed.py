"""`vit-jax embed`."""

import argparse

from vit_jax.cli.support import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_weights(parser)
    flags.add_pixel_range(parser)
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
    flags.add_overwrite(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax import data, inference
    from vit_jax.analysis import feature_files
    from vit_jax.weights import exporting

    paths = [str(path) for path in data.find_images(args.paths)]
    out = feature_files.check(args.out, [*exporting.input_files(args.weights), *paths], args.overwrite)
    model = inference.load(args.weights, num_heads=args.num_heads, pixel_range=args.pixel_range)
    features = model.features(paths, args.layer)
    feature_files.write(out, paths, features)
    count, width = features.shape
    document = {"out": str(out), "count": count, "width": width, "layer": args.layer}
    flags.print_result(args, document, f"Wrote {width:,} features for each of {count:,} images to {out}.")
