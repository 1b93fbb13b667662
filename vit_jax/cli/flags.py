"""Flags and output that several commands share."""

import argparse
import json
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from vit_jax.errors import UserError, check_range

if TYPE_CHECKING:
    from vit_jax.inference import Model

_OVERRIDE = "--config."
OVERWRITE_HELP = "replace files in the way that this command did not write"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def check_numbers(args: argparse.Namespace) -> None:
    """What holds for a flag of any command. Python reads "inf" and "nan" as numbers."""
    for name, given in vars(args).items():
        for value in given if isinstance(given, tuple | list) else [given]:
            if isinstance(value, float) and not math.isfinite(value):
                raise UserError(f"--{name} must be a finite number, but is {value}.")
            if name in ("num_heads", "num_processes") and value is not None:
                check_range(f"--{name}", value, 1)


def add_config(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Adds --config. The command's --config.KEY=VALUE flags arrive as `args.overrides`."""
    parser.add_argument(
        "--config",
        required=required,
        metavar="NAME[:ARGS]",
        help="a name from `vit-jax list configs` or a .py file; change any key with --config.KEY=VALUE",
    )


def add_weights(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--weights",
        required=not default,
        default=default,
        help="a workdir, hf:OWNER/NAME, a model's or an adapter's folder, or a weights file; FILE#KEY chooses"
        " among several models, and FILE#NAME=VALUE states what the file does not, as in"
        " model.pth#normalisation=imagenet" + (f" (default: {default})" if default else ""),
    )
    parser.add_argument("--num_heads", type=int, help="attention heads, for a file that does not say")


def add_pixel_range(parser: argparse.ArgumentParser) -> None:
    def black_and_white(text: str) -> tuple[float, float]:
        black, white = map(float, text.split(","))
        return black, white

    parser.add_argument(
        "--pixel_range",
        type=black_and_white,
        metavar="BLACK,WHITE",
        help="the scale of images with more than 8 bits, such as 0,4095",
    )


def add_frequencies(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--frequencies",
        metavar="equal|data|LIST",
        help="how common to expect each class: equally, as in the training data, or as in cat=9,dog=1",
    )


def add_hosts(parser: argparse.ArgumentParser) -> None:
    """The arguments of `hosts.start`."""
    parser.add_argument("--platform", choices=("cpu", "gpu", "tpu"), help="fail if JAX finds another")
    group = parser.add_argument_group("several hosts (detected on Cloud TPU, GKE and Slurm)")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    group.add_argument("--num_processes", type=int)
    group.add_argument("--process_id", type=int)


def add_imports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        metavar="MODULE",
        help="import your module first, to open weights whose backbone it defines",
    )


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def print_result(args: argparse.Namespace, document: Any, text: str) -> None:
    print(json.dumps(document, indent=2) if args.json else text)


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separates `--config.KEY=VALUE` and `--config.KEY VALUE` from the other arguments."""
    rest: list[str] = []
    overrides: dict[str, str] = {}
    words = iter(argv)
    for word in words:
        if word == "--":
            rest += [word, *words]
        elif word.startswith(_OVERRIDE):
            key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
            if not equals and (value := next(words, "--")).startswith("--"):
                raise UserError(f"{word} needs a value, as in {word}=VALUE.")
            overrides[key] = value
        else:
            rest.append(word)
    return rest, overrides


# The model and the images that `predict` and `embed` take.


def add_pictures(parser: argparse.ArgumentParser) -> None:
    add_weights(parser)
    add_pixel_range(parser)
    parser.add_argument(
        "--image_size",
        "--image-size",
        type=_image_size,
        metavar="PIXELS",
        help="such as 384, or 224x320 for height and width; the default is the weights' own size",
    )
    parser.add_argument(
        "--dtype",
        default="float32",
        help="the precision: float32 (the default), fastest, int8, or another value of execution.dtype",
    )
    parser.add_argument(
        "--merge_tokens",
        "--merge-tokens",
        type=int,
        metavar="R",
        help="merge R tokens in each block of a ViT, for speed; the default is the weights' own number",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="images or .npy files, or folders of them")


def _image_size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([1-9]\d*)(?:[x,]([1-9]\d*))?", text)):
        raise argparse.ArgumentTypeError(f"must be a number of pixels such as 384 or 224x320, not {text!r}")
    return int(found[1]), int(found[2] or found[1])


def find_pictures(args: argparse.Namespace) -> list[str]:
    from vit_jax import data

    return [str(path) for path in data.find_images(args.paths)]


def load_model(args: argparse.Namespace) -> "Model":
    from vit_jax import inference
    from vit_jax.runtime import compilation

    compilation.enable_cache()
    size = args.image_size
    # The size also tells the grid of a file that does not state its own.
    model = inference.load(
        args.weights,
        num_heads=args.num_heads,
        image_size=size,
        pixel_range=args.pixel_range,
        dtype=args.dtype,
        merge_tokens=args.merge_tokens,
        frequencies=getattr(args, "frequencies", None),
    )
    return model.at_size(size) if size else model
