"""`vit-jax predict`."""

import argparse

from vit_jax.cli import closing, flags
from vit_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_pictures(parser)
    parser.add_argument("--top", type=int, default=5, help="classes to show for each image")
    parser.add_argument("--out", metavar="FILE.csv", help="write a table with a row for each image instead")
    flags.add_frequencies(parser)
    flags.add_overwrite(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    paths = flags.find_pictures(args)
    if args.out is not None:
        return _write_table(args, paths)
    model = flags.load_model(args)
    predictions = model.predict(paths, top=args.top)
    closing.say_frequencies(model.weights)
    lines = []
    for path, top in zip(paths, predictions, strict=True):
        lines += [path, *(f"  {entry['probability']:7.2%}  {entry['label']}" for entry in top)]
    document = [{"path": path, "top": top} for path, top in zip(paths, predictions, strict=True)]
    flags.print_result(args, document, "\n".join(lines))


def _write_table(args: argparse.Namespace, paths: list[str]) -> None:
    from vit_jax.analysis import result_files
    from vit_jax.weights import exporting

    out = result_files.check_predictions(
        args.out, [*exporting.input_files(args.weights), *paths], args.overwrite
    )
    model = flags.load_model(args)
    model.preprocessing_for(paths)  # A refusal should leave no draft.
    unreadable = result_files.write_predictions(out, model, paths, args.top)
    closing.say_frequencies(model.weights)
    count = len(paths) - unreadable
    document = {"out": str(out.path), "count": count, "unreadable": unreadable}
    flags.print_result(args, document, f"Wrote the predictions for {count:,} images to {out.path}.")
    if unreadable:
        raise UserError(
            f"{unreadable:,} of the {len(paths):,} images could not be read. The table is complete, and its"
            " `error` column says what is wrong with each."
        )
