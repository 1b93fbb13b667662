"""`vit-jax train`."""

import argparse
import pathlib
import shlex
from typing import Any

from vit_jax.cli import closing, flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_config(parser)
    parser.add_argument("--workdir", help="a folder or gs:// path for the run; the default is runs/NAME")
    flags.add_overwrite(parser)
    flags.add_hosts(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax import configs, experiment
    from vit_jax.runtime import hosts
    from vit_jax.runtime.workdir import Workdir

    config = configs.load_config(args.config, args.overrides)
    workdir = args.workdir or f"runs/{pathlib.Path(args.config.partition(':')[0]).stem}"
    hosts.start(args.coordinator, args.num_processes, args.process_id, args.platform)
    with hosts.exiting_at_once_on_failure():
        # The config's own file is an input that `train` does not know of.
        hosts.on_lead(lambda: bool(Workdir(workdir).check([args.config], args.overwrite)))
        summary = experiment.train(config, workdir, overwrite=args.overwrite)
    if hosts.is_lead():
        flags.print_result(args, summary, _closing_words(summary, workdir, config))


def _closing_words(summary: dict[str, Any], workdir: str, config: Any) -> str:
    from vit_jax import components
    from vit_jax.experiment.recipe import read_recipe

    result = f"Finished at step {summary['step']:,} with a training loss of {summary['train/loss']:.4f}."
    if (best := summary["best"]) and best["step"] != summary["step"]:
        result += f" It hands over the weights of step {best['step']:,}, which were best on validation data."
    if scores := closing.run_scores(summary, workdir):
        result += f" {scores}"
    if comparison := closing.against_fitted_head(summary):
        result += f"\n{comparison}"
    where = shlex.quote(workdir)
    weights = f"--weights={where}"
    if components.is_external(summary.get("model")):
        weights += f" --import={summary['model'].partition(':')[0]}"
    predicts = read_recipe(config).has_head
    use = f"predict {weights} IMAGE" if predicts else f"eval {weights} --protocol=knn --data=FOLDER"
    suggestions = (
        f"report {where}",
        use,
        "fit --data=FOLDER",
        "list configs",
    )
    return f"{result}\n\n{closing.try_next(*suggestions)}"
