"""`vit-jax fit`."""

import argparse
import shlex
from typing import Any

from vit_jax.cli import closing, flags

_WEIGHTS = "hf:facebook/dinov2-small"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_weights(parser, default=_WEIGHTS)
    parser.add_argument(
        "--data",
        required=True,
        help="a folder of class folders, or of images and masks; a table; or any data.source",
    )
    parser.add_argument(
        "--workdir", default="runs/fit", help="a folder or gs:// path for the model (%(default)s)"
    )
    parser.add_argument(
        "--tune", action="store_true", help="also tune the backbone, for the most accurate model"
    )
    parser.add_argument_group(
        "config keys",
        "It takes --config.data.*, --config.preprocess.*, --config.image_size, --config.batch_size,"
        " --config.execution.dtype, --config.model.merge_tokens and --config.seed.",
    )
    flags.add_overwrite(parser)
    flags.add_json(parser)
    parser.set_defaults(config=None)


def run(args: argparse.Namespace) -> None:
    from vit_jax import experiment

    summary = experiment.fit(
        args.weights,
        args.data,
        args.workdir,
        args.overrides,
        num_heads=args.num_heads,
        overwrite=args.overwrite,
        tune=args.tune,
    )
    flags.print_result(args, summary, _closing_words(summary, args))


def _closing_words(summary: dict[str, Any], args: argparse.Namespace) -> str:
    from vit_jax import components
    from vit_jax.experiment import tuning
    from vit_jax.fitting import head

    where, model = shlex.quote(args.workdir), summary["model"]
    imports = f" --import={model.partition(':')[0]}" if components.is_external(model) else ""
    commands = [
        f"report {where}",
        f"predict --weights={where}{imports} IMAGE",
        f"export --weights={where}{imports} --format=onnx --out=model.onnx",
    ]
    about = tuning.describe(summary["tuning"]) if args.tune else head.describe(summary["fit"])
    lines = about, closing.run_scores(summary, args.workdir), summary["frequencies"]
    suggestions = closing.try_next(*commands)
    if not args.tune:
        given = {"data": args.data, "workdir": args.workdir, "num_heads": args.num_heads}
        given |= {"weights": args.weights} if args.weights != _WEIGHTS else {}
        given |= {f"config.{key}": value for key, value in args.overrides.items()}
        same = shlex.join(f"--{flag}={value}" for flag, value in given.items() if value is not None)
        suggestions += (
            f"\nFor a more accurate model, which takes longer:\n  vit-jax fit --tune {same}{imports}"
        )
    return "\n".join(filter(None, lines)) + f"\n\n{suggestions}"
