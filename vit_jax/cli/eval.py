"""`vit-jax eval`."""

import argparse

from vit_jax.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_weights(parser)
    parser.add_argument("--data", required=True)
    parser.add_argument("--protocol", default="classify", choices=("classify", "fewshot", "knn"))
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax import data, inference
    from vit_jax.evaluation.frozen import Frozen

    frozen = Frozen(inference.read_weights(args.weights, args.num_heads))
    source = data.open_source(data.SourceSpec(args.data, holdout=0 if args.protocol == "classify" else 0.1))
    result = getattr(frozen, args.protocol)(source, list(source.splits)[-1])
    flags.print_result(args, result, f"Accuracy: {result['accuracy']:.2%} of {result['count']:,} images.")
