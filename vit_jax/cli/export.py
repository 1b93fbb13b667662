"""`vit-jax export`."""

import argparse

from vit_jax.cli import flags
from vit_jax.errors import check_choice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_weights(parser)
    parser.add_argument("--format", required=True, metavar="hf|timm|npz|onnx", help="who will read it")
    parser.add_argument("--out", required=True, help="a folder for hf and timm, a file for npz and onnx")
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax import inference, weights

    check_choice("format", args.format, weights.FORMATS)
    written = weights.export(
        inference.read_weights(args.weights, num_heads=args.num_heads), args.format, args.out
    )
    flags.print_result(args, {"format": args.format, "path": str(written)}, f"Wrote {written}")
