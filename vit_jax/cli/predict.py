"""`vit-jax predict`."""

import argparse
import os
from typing import Any

from vit_jax.cli import closing, flags
from vit_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_pictures(parser)
    parser.add_argument("--top", type=int, default=5, help="classes to show for each image")
    parser.add_argument(
        "--out",
        metavar="FILE.csv|FOLDER",
        help="write a table with a row for each image instead, or its mask",
    )
    flags.add_frequencies(parser)
    flags.add_overwrite(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    paths = flags.find_pictures(args)
    if args.out is not None:
        return _write(args, paths)
    model = flags.load_model(args)
    predictions = model.predict(paths, top=args.top)
    closing.say_frequencies(model.weights)
    lines = []
    for path, top in zip(paths, predictions, strict=True):
        lines += [path, *(f"  {_shown(entry)}  {entry['label']}" for entry in top)]
    document = [{"path": path, "top": top} for path, top in zip(paths, predictions, strict=True)]
    flags.print_result(args, document, "\n".join(lines))


def _shown(entry: dict[str, Any]) -> str:
    return (
        f"{entry['value']:10.6g}"
        if "value" in entry
        else f"{entry.get('share', entry.get('probability')):7.2%}"
    )


def _write(args: argparse.Namespace, paths: list[str]) -> None:
    from vit_jax.analysis import result_files
    from vit_jax.weights import exporting

    inputs, is_table = (
        [*exporting.input_files(args.weights), *paths],
        os.path.splitext(args.out)[1][1:].isalpha(),
    )
    model = None if is_table else flags.load_model(args)
    if model and model.weights.segmentation:
        where, what, outcome = args.out, "masks", "They have no masks."
        unreadable = result_files.write_masks(args.out, model, paths, inputs, args.overwrite)
    else:
        out = result_files.check_predictions(args.out, inputs, args.overwrite)
        where, what = str(out.path), "predictions"
        outcome = "The table is complete, and its `error` column says what is wrong with each."
        model = flags.load_model(args)
        model.preprocessing_for(paths)  # A refusal should leave no draft.
        unreadable = result_files.write_predictions(out, model, paths, args.top)
    closing.say_frequencies(model.weights)
    count = len(paths) - unreadable
    document = {"out": where, "count": count, "unreadable": unreadable}
    flags.print_result(args, document, f"Wrote the {what} for {count:,} images to {where}.")
    if unreadable:
        raise UserError(f"{unreadable:,} of the {len(paths):,} images could not be read. {outcome}")
