"""`vit-jax data check | prepare | dedup | download`."""

import argparse
import contextlib
import dataclasses
import logging
import re
import shlex
import sys
from typing import Any

from vit_jax.cli import flags
from vit_jax.errors import UserError

logger = logging.getLogger(__name__)

_SOURCE = "tfds:NAME, a folder of images, a table, an .npz file, digits, synthetic, or module:Name"
# The `data.*` keys that say how to read a source.
_DECLARATIONS = {
    "label_key": "the feature, field or column with the label; or several columns, with commas between",
    "target_key": "the column, key or feature with a number to predict; or several, with commas between",
    "mask_key": "the column, key or feature with each image's mask, or the masks' folder",
    "image_key": "the column, or WebDataset extension, with the image",
    "image_dir": "the folder with a table's images, relative to the table",
    "split_key": "a table's column of splits, path, or none",
    "class_folder": "which folder names the class: first (the default), last, or all",
    "group_key": "the column, such as a patient's id, whose images stay on one side; or folder, or none",
    "join": "more tables, with commas between, whose columns are added by image or id",
    "ignore": "files and folders to do without, as in masks,*.xml",
    "encoding": "of tables that are not in UTF-8, such as cp1251",
    "copies": "apart (the default) trains on no copy of a held-out image; keep does",
    "train_split": "the source's name for its training split",
    "validation_split": "the source's name for its validation split",
    "test_split": "the source's name for its test split",
    "label_separator": "what is between the labels in one cell: any text, space, newline or none",
    "unlabelled": "for labels such as nan and -1: refuse (the default), skip, or keep them as classes",
    "layout": "accept goes on despite doubts; plain also takes the names of folders and columns literally",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def add(name: str, summary: str, source: str = _SOURCE) -> argparse.ArgumentParser:
        epilog = "Set the keys of your own source, module:Name, with --config.data.KEY=VALUE."
        action = actions.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        action.set_defaults(config=None)  # Lets --config.KEY flags through.
        action.add_argument("source", help=source)
        action.add_argument("--data_dir", help="where TFDS keeps its data sets")
        for key, meaning in _DECLARATIONS.items():
            action.add_argument(f"--{key}", default=argparse.SUPPRESS, help=meaning)
        action.add_argument(
            "--multi_label",
            action="store_const",
            const=True,
            help="an image may have several labels, or none",
        )
        flags.add_pixel_range(action)
        flags.add_json(action)
        return action

    check = add("check", "Count each class; list unreadable and ignored files, and duplicates.")
    check.add_argument("--strict", action="store_true", help="exit with 2 on unreadable or duplicated images")

    prepare = add(
        "prepare",
        "Write a shuffled, sharded TFDS data set (ArrayRecord) for reading at pod scale.",
        f"{_SOURCE}; also ImageNet's official tars, Parquet or WebDataset shards, or a tar or zip of folders",
    )
    prepare.add_argument("--out", required=True, metavar="DIR", help="gets NAME/1.0.0; may be gs://")
    prepare.add_argument("--name", help="the data set's name (default: the source's)")
    prepare.add_argument("--shards", type=int, help="files a split (default: about 512 MiB each)")
    prepare.add_argument("--max_side", type=int, metavar="PIXELS", help="shrink larger images to this")
    prepare.add_argument(
        "--holdout",
        type=float,
        default=0.1,
        help="share for validation if nothing is held out (default: 0.1)",
    )
    prepare.add_argument("--exclude", metavar="FILE", help="training images to leave out, from `dedup`")
    prepare.add_argument(
        "--scratch",
        metavar="DIR",
        help="room for a copy of Parquet or compressed images; may be gs:// (default: in --out if that is "
        "local, or else in ~/.cache/vit-jax)",
    )

    dedup = add("dedup", "List the training images that nearly duplicate a test image, for data.exclude.")
    dedup.add_argument(
        "--against", required=True, action="append", help="the source whose test split to protect; repeatable"
    )
    dedup.add_argument("--out", metavar="FILE", help="write the list here instead of to stdout")
    dedup.add_argument("--threshold", type=float, help="similarity from 0 to 1 (default: 0.9)")
    flags.add_overwrite(dedup)

    for action in (prepare, dedup):
        action.add_argument("--skip_unreadable", action="store_true", help="leave out damaged images")

    summary = "Download and build a data set of the TFDS catalogue, to use as tfds:NAME."
    download = actions.add_parser("download", help=summary, description=summary, allow_abbrev=False)
    download.add_argument("name", help="NAME or NAME/CONFIG, such as cifar10")
    download.add_argument("--data_dir", help="where to put it; may be gs:// (default: ~/tensorflow_datasets)")
    download.add_argument("--manual_dir", help="the files that TFDS cannot download by itself")
    download.add_argument(
        "--file_format",
        choices=("array_record", "tfrecord"),
        help="default: array_record, if it is installed",
    )
    flags.add_json(download)


def run(args: argparse.Namespace) -> None:
    if hasattr(sys.stdout, "reconfigure"):  # File names need not be valid text.
        sys.stdout.reconfigure(
            errors="surrogateescape" if sys.stdout.encoding == "utf-8" else "backslashreplace"
        )
    try:
        {"check": _check, "prepare": _prepare, "dedup": _dedup, "download": _download}[args.action](args)
    except UserError as error:  # The library names the config's key, which is a flag of its own here.
        keys = "|".join([*_DECLARATIONS, "skip_unreadable", "multi_label", "pixel_range"])
        raise UserError(
            re.sub(rf"(?<![\w/.])(?:--config\.)?data\.({keys})\b(=True)?", r"--\1", str(error))
        ) from None


def _spec(args: argparse.Namespace, **changes: Any) -> Any:
    from vit_jax.data import SourceSpec

    # A flag that is not given leaves the key to the source's own default.
    flagged = {key: getattr(args, key, None) for key in SourceSpec.built_in_keys()}
    given = {key: value for key, value in flagged.items() if value is not None and value is not False}
    overrides = _overrides(args)
    spec = SourceSpec(**{**given, **overrides, **changes})
    spec.check_used({key: value for key, value in given.items() if key in _DECLARATIONS} | overrides)
    return spec


def _overrides(args: argparse.Namespace) -> dict[str, Any]:
    if not (overrides := getattr(args, "overrides", None)):
        return {}
    from vit_jax.settings import schema

    for name in overrides:
        if not name.startswith("data.") or name == "data.source":
            raise UserError(
                f"`vit-jax data` takes no --config.{name}, only the source's --config.data.KEY flags."
            )
    chosen = {"data.source": args.source}
    return {
        name.removeprefix("data."): schema.convert(name, value, schema.key_of(name, chosen))
        for name, value in overrides.items()
    }


def _check(args: argparse.Namespace) -> None:
    from vit_jax.data.tools import check

    report = check.check_source(_spec(args))
    flags.print_result(args, report, check.describe(report))
    if args.strict and (report["unreadable"] or report["duplicates"]):
        raise UserError(f"{args.source} has unreadable or duplicated images. Repair or remove those listed.")


def _prepare(args: argparse.Namespace) -> None:
    from vit_jax.data.tools import prepare

    options = {key: getattr(args, key) for key in ("name", "shards", "max_side", "scratch")}
    done = prepare.prepare_spec(spec := _spec(args), args.out, **options)
    if done.held_out:
        logger.info(
            "%s has nothing to score on, so the validation split is %g%% of its training images (--holdout).",
            args.source,
            100 * args.holdout,
        )
    counts = ", ".join(f"{count:,} {role}" for role, count in done.counts.items())
    kind = f"in {done.num_classes:,} classes" if done.num_classes else "without labels"
    text = f"Wrote {counts} images {kind}. Train on them with --config.data.source={done.folder}"
    for key in ("target_key", "mask_key"):
        text += f" --config.data.{key}={shlex.quote(value)}" if (value := getattr(spec, key)) else ""
    if (done.name, done.num_classes) == ("imagenet2012", 1000):
        text += f"\nThe ImageNet recipes find them with --config.data.data_dir={args.out}"
    flags.print_result(args, dataclasses.asdict(done), text)


def _download(args: argparse.Namespace) -> None:
    from vit_jax.data.sources.tfds import tfds_builders

    name = args.name.removeprefix("tfds:")
    folder = tfds_builders.download(
        name, args.data_dir, manual_dir=args.manual_dir, file_format=args.file_format
    )
    where = f" --config.data.data_dir={args.data_dir}" if args.data_dir else ""
    text = f"{name} is in {folder}. Train on it with --config.data.source=tfds:{name}{where}"
    flags.print_result(args, {"name": name, "folder": folder}, text)


def _dedup(args: argparse.Namespace) -> None:
    from vit_jax import data, outputs, storage
    from vit_jax.data.tools import dedup

    out = args.out and outputs.file("dedup", args.out, [args.source, *args.against], args.overwrite)
    threshold = dedup.THRESHOLD if args.threshold is None else args.threshold
    source = data.open_source(_spec(args, holdout=0), need_labels=False)
    tests = []
    for name in args.against:
        # A source checked against itself protects the split that training would hold out.
        same = storage.as_path(name) == storage.as_path(args.source)
        if same and len(source.splits) == 1:
            source = data.open_source(_spec(args), need_labels=False, need_validation=True)
        other = _spec(args).beside(name).replace(holdout=0, multi_label=args.multi_label)
        tests.append(dedup.split_to_protect(source if same else data.open_source(other, need_labels=False)))
    train = dedup.split_to_clean(source)
    with out.locked() if out else contextlib.nullcontext():
        found = dedup.find_duplicates(train, tests, threshold)
        listing = dedup.exclusion_list(found)
        if out:
            out.write({out.path.name: listing.encode(errors="surrogateescape")})
    test_count = sum(test.count for test in tests)
    summary = (
        f"{len(found):,} of {train.count:,} training images nearly duplicate the {test_count:,} to test on."
    )
    if found:
        summary += f" Leave them out with --config.data.exclude={args.out or 'FILE, after saving this list'}."
    if args.json or args.out:
        document = {"train_count": train.count, "test_count": test_count, "out": args.out}
        flags.print_result(args, {**document, "duplicates": [item._asdict() for item in found]}, summary)
    else:
        print(listing, end="")
        logger.info(summary)
