"""`vit-jax export`."""

import argparse

from vit_jax.cli import closing, flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_weights(parser)
    parser.add_argument("--format", required=True, metavar="hf|timm|npz|onnx|peft", help="who will read it")
    parser.add_argument("--out", required=True, help="a file for npz and onnx, and otherwise a folder")
    parser.add_argument(
        "--dtype", default="float32", metavar="float32|int8", help="int8 makes onnx smaller and faster"
    )
    flags.add_frequencies(parser)
    flags.add_overwrite(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax import inference
    from vit_jax.weights import exporting

    exporting.check_target(args.format, args.out, args.weights, overwrite=args.overwrite, dtype=args.dtype)
    loaded = inference.expecting(inference.read_weights(args.weights, args.num_heads), args.frequencies)
    written = exporting.export(loaded, args.format, args.out, overwrite=args.overwrite, dtype=args.dtype)
    closing.say_frequencies(loaded)
    flags.print_result(args, {"format": args.format, "path": str(written)}, f"Wrote {written}")
