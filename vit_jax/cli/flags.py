"""Flags and output that several commands share."""

import argparse
import json
from collections.abc import Sequence
from typing import Any, NoReturn

from vit_jax.errors import UserError

_OVERRIDE = "--config."


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def add_config(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Adds --config. The command's --config.KEY=VALUE flags arrive as `args.overrides`."""
    parser.add_argument(
        "--config",
        required=required,
        metavar="NAME[:ARGS]",
        help="a name from `vit-jax list configs` or a .py file; change any key with --config.KEY=VALUE",
    )


def add_weights(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", required=True, help="a workdir, hf:OWNER/NAME, a Hugging Face folder or a weights file"
    )
    parser.add_argument("--num_heads", type=int, help="attention heads, for a file that does not say")


def add_hosts(parser: argparse.ArgumentParser) -> None:
    """The arguments of `hosts.start`."""
    parser.add_argument("--platform", choices=("cpu", "gpu", "tpu"), help="fail if JAX finds another")
    group = parser.add_argument_group("several hosts (detected on Cloud TPU, GKE and Slurm)")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    group.add_argument("--num_processes", type=int)
    group.add_argument("--process_id", type=int)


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
