"""`vit-jax fit`."""

import argparse
import shlex
from typing import Any

from vit_jax.cli import closing, flags

_WEIGHTS = "hf:facebook/dinov2-small"
_PRESET = "finetune_adamw"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_weights(parser, default=_WEIGHTS)
    parser.add_argument(
        "--data", required=True, help="a folder with a folder for each class, a table, or any data.source"
    )
    parser.add_argument(
        "--workdir", default="runs/fit", help="a folder or gs:// path for the model (%(default)s)"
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
    )
    flags.print_result(args, summary, _closing_words(summary, args))


def _closing_words(summary: dict[str, Any], args: argparse.Namespace) -> str:
    from vit_jax import components, configs, storage
    from vit_jax.fitting import head
    from vit_jax.runtime.workdir import Workdir

    where, model = shlex.quote(args.workdir), summary["model"]
    imports = f" --import={model.partition(':')[0]}" if components.is_external(model) else ""
    same_data = {"data.source": args.data} | {k: x for k, x in args.overrides.items() if k != "batch_size"}
    # The preset has a size and a precision of its own, at which it could fit another head than this one.
    used, preset = storage.read_json(Workdir(args.workdir).config), configs.load_config(_PRESET)
    (height, width), dtype = used["image_size"], used["execution"]["dtype"]
    if dtype != preset.execution.dtype:
        same_data["execution.dtype"] = dtype
    if not height == width == preset.image_size:
        same_data["image_size"] = height if height == width else f"{height}x{width}"
    suggestions = closing.try_next(
        f"report {where}",
        f"predict --weights={where}{imports} IMAGE",
        f"export --weights={where}{imports} --format=onnx --out=model.onnx",
        f"train --config={_PRESET} --config.init_from={where}{imports} "
        + shlex.join(f"--config.{key}={value}" for key, value in same_data.items()),
    )
    lines = head.describe(summary["fit"]), closing.run_scores(summary, args.workdir)
    return "\n".join(filter(None, lines)) + f"\n\n{suggestions}"
