"""`vit-jax data check | prepare | dedup`."""

import argparse
import dataclasses
import logging
import sys
from typing import Any

from vit_jax.cli import flags
from vit_jax.errors import UserError

logger = logging.getLogger(__name__)

_SOURCE = "tfds:NAME, a folder of images, a .csv or .npz file, digits, or synthetic"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        action.add_argument("source", help=_SOURCE)
        action.add_argument("--data_dir", help="where TFDS keeps its data sets")
        action.add_argument("--label_key", help="the TFDS feature or CSV column with the label")
        action.add_argument(
            "--multi_label",
            action="store_const",
            const=True,
            help="a CSV's labels are lists, commas included",
        )
        flags.add_json(action)
        return action

    check = add("check", "Count each class; list unreadable and ignored files, and duplicates across splits.")
    check.add_argument("--strict", action="store_true", help="exit with 2 on unreadable or duplicated images")

    prepare = add("prepare", "Write a sharded TFDS data set (ArrayRecord) for reading at pod scale.")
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

    dedup = add("dedup", "List the training images that nearly duplicate a test image, for data.exclude.")
    dedup.add_argument(
        "--against", required=True, action="append", help="the source whose test split to protect; repeatable"
    )
    dedup.add_argument("--out", metavar="FILE", help="write the list here instead of to stdout")
    dedup.add_argument("--threshold", type=float, help="similarity from 0 to 1 (default: 0.9)")

    for action in (prepare, dedup):
        action.add_argument("--skip_unreadable", action="store_true", help="leave out damaged images")


def run(args: argparse.Namespace) -> None:
    if hasattr(sys.stdout, "reconfigure"):  # File names need not be valid text.
        sys.stdout.reconfigure(
            errors="surrogateescape" if sys.stdout.encoding == "utf-8" else "backslashreplace"
        )
    {"check": _check, "prepare": _prepare, "dedup": _dedup}[args.action](args)


def _spec(args: argparse.Namespace, **changes: Any) -> Any:
    from vit_jax.data import SourceSpec

    given = {
        field.name: getattr(args, field.name)
        for field in dataclasses.fields(SourceSpec)
        if field.name in args
    }
    return SourceSpec(**{**given, **changes})


def _check(args: argparse.Namespace) -> None:
    from vit_jax.data import check

    report = check.check_source(_spec(args))
    flags.print_result(args, report, check.describe(report))
    if args.strict and (report["unreadable"] or report["duplicates"]):
        raise UserError(f"{args.source} has unreadable or duplicated images. Repair or remove those listed.")


def _prepare(args: argparse.Namespace) -> None:
    from vit_jax.data import prepare, sources

    source = sources.open_with_any_labels(_spec(args))
    done = prepare.prepare(source, args.out, name=args.name, shards=args.shards, max_side=args.max_side)
    counts = ", ".join(f"{count:,} {role}" for role, count in done.counts.items())
    kind = f"in {source.num_classes:,} classes" if source.labelled else "without labels"
    text = f"Wrote {counts} images {kind}. Train on them with --config.data.source={done.folder}"
    flags.print_result(args, {**dataclasses.asdict(done), "skipped": len(source.skipped)}, text)


def _dedup(args: argparse.Namespace) -> None:
    from vit_jax import data, storage
    from vit_jax.data import dedup, similarity

    if args.out and storage.as_path(args.out).is_dir():
        raise UserError(f"--out={args.out} is a folder. Name a file for the list.")
    threshold = similarity.THRESHOLD if args.threshold is None else args.threshold
    source = data.open_source(_spec(args, holdout=0), need_labels=False)
    tests = []
    for name in args.against:
        # A source checked against itself protects the split that training would hold out.
        same = storage.as_path(name) == storage.as_path(args.source)
        if same and len(source.splits) == 1:
            source = data.open_source(_spec(args), need_labels=False, need_validation=True)
        other = _spec(args, source=name, holdout=0, label_key=None)
        tests.append(dedup.split_to_protect(source if same else data.open_source(other, need_labels=False)))
    train = dedup.split_to_clean(source)
    found = dedup.find_duplicates(train, tests, threshold)
    listing = dedup.exclusion_list(found)
    if args.out:
        storage.write_whole(args.out, listing.encode(errors="surrogateescape"))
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
