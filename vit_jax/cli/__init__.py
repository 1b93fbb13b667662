"""The `vit-jax` program: picks a command's module and turns errors into exit statuses.

A command's module has `add_arguments(parser)` and `run(args)`. It imports the library inside `run`,
so that `--help` answers at once.
"""

import argparse
import atexit
import gc
import importlib
import signal
import sys
from collections.abc import Sequence

import vit_jax
from vit_jax import components, environment, errors, faults, logs
from vit_jax.cli import flags, streams

COMMANDS = {
    "fit": "Make a classifier from a folder in minutes. With --tune, the most accurate one.",
    "train": "Train or fine-tune a model. Rerun the same command to resume.",
    "eval": "Score weights on a data set, by any protocol.",
    "predict": "Classify images, on the screen or into a table.",
    "embed": "Write images' features to a file.",
    "inspect": "Draw attention maps, attention distances, position embeddings and patch filters.",
    "export": "Convert weights for Hugging Face, peft, timm, Google's code or ONNX.",
    "plan": "Estimate a run's memory, speed and chip-hours on a TPU slice, without a TPU.",
    "benchmark": "Measure the train step, the input pipeline and checkpoints on this machine or slice.",
    "sweep": "Run a sweep's trials and rank them.",
    "report": "Write one HTML page about a run or a sweep, or compare runs.",
    "launch": "Run on Cloud TPU, through preemptions.",
    "data": "Check, prepare or deduplicate a data set.",
    "list": "List the models, the configs or the config keys.",
    "doctor": "Check the installation, devices and paths.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    try:
        with faults.explained():
            return _dispatch([*(sys.argv[1:] if argv is None else argv)])  # Importing cli.list hides `list`.
    except errors.EXPLAINED as error:
        return errors.report(error)


def run_program(argv: Sequence[str] | None = None) -> None:
    # Another program that calls this function may have done things that it would then do twice.
    if environment.own_program() in ("vit-jax", "vit_jax", "vit_jax.main"):
        environment.restart_with_huge_pages()
        # Imports and tracing make millions of objects and little garbage. Searching them takes seconds.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    # Wherever nothing is waiting to be saved, SIGTERM is one more Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with streams.outliving_their_readers():
        sys.exit(main(argv))


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0].startswith("-"):
        overview = _overview()
        overview.parse_args(argv)
        overview.print_help(sys.stderr)
        return 2
    name, *rest = argv
    errors.check_choice("command", name, COMMANDS)
    command = importlib.import_module(f"vit_jax.cli.{name}")
    parser = flags.Parser(prog=f"vit-jax {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    flags.add_imports(parser)
    rest, overrides = flags.split_overrides(rest)
    args = parser.parse_args(rest)
    if overrides and "config" not in args:
        raise errors.UserError(f"`vit-jax {name}` takes no --config.KEY flags.")
    flags.check_numbers(args)
    args.overrides = overrides
    logs.show()
    for module in args.imports or ():
        # As `from module import *` would, for weights whose class was made in a notebook.
        for found, value in vars(components.import_module(module, f"--import={module}")).items():
            if isinstance(value, type):
                vars(sys.modules["__main__"]).setdefault(found, value)
    return command.run(args) or 0


def _overview() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    parser = flags.Parser(
        prog="vit-jax",
        usage="vit-jax COMMAND [--help] ...",
        description=f"{vit_jax.__doc__}\n\ncommands:\n{listing}",
        epilog="Start with: vit-jax train --config=quickstart",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"vit-jax {vit_jax.__version__}")
    return parser
