"""`vit-jax eval`."""

import argparse
from collections.abc import Callable
from typing import Any

from vit_jax.cli import closing, flags

_PROTOCOLS = ("classify", "fewshot", "knn", "linear", "finetune", "vtab", "real", "objectnet")
_WORST_CLASSES = 10
_COLUMNS = {"average_precision": "AP", "recall": "recall", "precision": "precision"}


def _list_of(kind: type) -> Callable[[str], tuple[Any, ...]]:
    def parse(text: str) -> tuple[Any, ...]:
        return tuple(kind(item.strip()) for item in text.split(","))

    parse.__name__ = f"comma-separated {kind.__name__}"  # For argparse's message.
    return parse


_OPTIONS: dict[str, dict[str, Any]] = {
    "split": dict(help="classify, fewshot, knn: what to score; the default is test, or else validation"),
    "shots": dict(type=_list_of(int), metavar="N[,N...]", help="fewshot: images a class (1,5,10,25)"),
    "seeds": dict(type=int, help="fewshot: how many draws to average (3)"),
    "l2": dict(type=float, help="fewshot: the ridge penalty (1024)"),
    "layer": dict(
        choices=("pooled", "pre_logits"), help="the features of fewshot (pre_logits) and of knn (pooled)"
    ),
    "neighbours": dict(type=int, help="knn: how many vote (200)"),
    "temperature": dict(type=float, help="knn: a vote weighs exp(cosine / temperature) (0.07)"),
    "labels": dict(metavar="FILE", help="real: real.json, if --data is a folder of images"),
    "workdir": dict(help="linear, finetune, vtab: where to train and resume; the default is under runs/"),
    "config": dict(metavar="NAME[:ARGS]", help="linear, finetune: a recipe to use instead of the paper's"),
    "rates": dict(
        type=_list_of(float), metavar="R[,R...]", help="linear, finetune: the learning rates to try"
    ),
    "rule": dict(
        choices=("vit", "bit"),
        help="finetune: ViT's Table 4 (the default), or BiT's rule for the data's size",
    ),
    "tasks": dict(type=_list_of(str), metavar="T[,T...]", help="vtab: tasks or groups (all 19)"),
    "overwrite": dict(
        action="store_true", default=None, help=f"linear, finetune, vtab: {flags.OVERWRITE_HELP}"
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_weights(parser)
    parser.add_argument(
        "--data", help="tfds:NAME, a folder, a .csv or .npz file, or digits; for vtab, TFDS's data folder"
    )
    parser.add_argument("--protocol", default="classify", help=f"one of {', '.join(_PROTOCOLS)}")
    group = parser.add_argument_group(
        "protocols' options",
        "Protocols that train take any --config.KEY=VALUE. The others take --config.data.*,"
        " --config.preprocess.*, --config.image_size, --config.batch_size, --config.execution.dtype and"
        " --config.model.merge_tokens.",
    )
    for name, settings in _OPTIONS.items():
        group.add_argument(f"--{name}", **settings)
    flags.add_hosts(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax.runtime import hosts
    from vit_jax.studies import protocols

    options = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    hosts.start(args.coordinator, args.num_processes, args.process_id, args.platform)
    with hosts.exiting_at_once_on_failure():
        result = protocols.evaluate(
            args.weights, args.data, args.protocol, args.overrides, args.num_heads, **options
        )
    if hosts.is_lead():
        flags.print_result(args, result, "\n".join(_describe(result)))


def _describe(result: dict[str, Any]) -> list[str]:
    if "tasks" in result:
        lines = [f"{task['accuracy']:8.2%}  {task['name']}" for task in result["tasks"]]
        lines += ["", *(f"{mean:8.2%}  {group}" for group, mean in result["groups"].items())]
        return [*lines, f"{result['mean']:8.2%}  mean of {len(result['tasks'])} of the 19 tasks"]
    if "workdir" in result:
        summary = {f"eval/{name}": value for name, value in result.items()}
        lines = [closing.run_scores(summary, result["workdir"], "images", top5=True)]
    else:
        lines = [closing.scores(result, top5=True)]
    for row in result.get("by_shots", ()):
        lines.append(f"{row['accuracy']:8.2%} +- {row['std']:.2%}  {row['shots']}-shot")
    for row in result.get("rates", ()):
        score = "diverged" if row["accuracy"] is None else f"{row['accuracy']:8.2%}"
        chosen = " (chosen)" if row["learning_rate"] == result["learning_rate"] else ""
        lines.append(f"{score}  on development data at the rate {row['learning_rate']:g}{chosen}")
    if "per_class" in result:
        lines += _classes(result["per_class"], result.get("confusion", []))
    if len(targets := result.get("per_target", ())) > 1:
        lines.append(f"\n{'MAE':>10}{'R²':>10}")
        lines += [f"{each['mae']:10.4g}{each['r2']:10.3f}  {each['label']}" for each in targets]
    if scored := [each for each in result.get("per_mask_class", ()) if each["iou"] is not None]:
        lines.append(f"\n{'IoU':>10}")
        lines += [f"{each['iou']:10.2%}  {each['label']} ({each['pixels']:,} pixels)" for each in scored]
    if result.get("trained_on"):
        lines.append(
            "\nThe model was trained on these images, or on some of them. The scores do not tell how it"
            " does on new images."
        )
    elif left_out := result.get("left_out", 0):
        lines.append(f"\n{left_out:,} more images were left out, because the model was trained on them.")
    elif left_out is None:
        lines.append("\nThe weights do not list their training images, so any among these were scored too.")
    if "workdir" in result:
        lines.append(f"The run is in {result['workdir']}.")
    return lines


def _classes(per_class: list[dict[str, Any]], confusion: list[list[int]]) -> list[str]:
    commonest = {
        true: f", {count:,} taken for {per_class[predicted]['label']}"
        for true, predicted, count in sorted(confusion, key=lambda cell: cell[2])
        if true != predicted
    }
    columns = {key: title for key, title in _COLUMNS.items() if key in per_class[0]}
    scored = [(index, entry) for index, entry in enumerate(per_class) if entry["count"]]
    scored.sort(key=lambda pair: [pair[1][key] for key in columns])
    heading = (
        "Classes, worst first" if len(scored) <= _WORST_CLASSES else f"The {_WORST_CLASSES} worst classes"
    )
    return [
        f"\n{heading} (--json has them all):",
        "".join(f"{title:>10}" for title in columns.values()),
        *(
            "".join(f"{entry[key]:10.2%}" for key in columns)
            + f"  {entry['label']} ({entry['count']:,} images{commonest.get(index, '')})"
            for index, entry in scored[:_WORST_CLASSES]
        ),
    ]
