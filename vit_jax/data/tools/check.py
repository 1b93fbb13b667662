"""Reads all of a source and reports what is in it, and what is wrong with it."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from vit_jax.data import depth, images, parallel
from vit_jax.data.sources import audit, open_with_any_labels
from vit_jax.data.specs import SourceSpec
from vit_jax.data.splits import Example, Source, Split, check_listable

_SHOWN = 20


def check_source(spec: SourceSpec) -> dict[str, Any]:
    """A report for JSON. Duplicates are images with identical decoded pixels, in one split or several."""
    source = open_with_any_labels(spec.replace(skip_unreadable=True))
    source.scale.settle()
    unreadable = list(source.skipped)
    splits, digests = {}, {}
    blank: list[str] = []
    for role, split in source.splits.items():
        digests[role], counts = _read(split, source, unreadable, blank)
        per_class = dict.fromkeys(source.class_names, 0)
        for name, count in zip(source.class_names, counts.tolist(), strict=True):
            per_class[name] += count
        splits[role] = {"count": int(np.count_nonzero(digests[role])), "classes": per_class}
    read = [(role, split, digests[role]) for role, split in source.splits.items()]
    read += [(role, split, _read(split, source, unreadable, blank)[0]) for role, split in source.left_out]
    duplicates = _duplicates(source, read)
    return {
        "source": source.name,
        "classes": list(source.class_names),
        "multi_label": source.multi_label,
        "validation_held_out": source.held_out,
        "splits": splits,
        "pixel_range": source.pixel_range or None,
        **audit.record(source),
        "unreadable": unreadable,
        "blank": blank,
        "ignored": list(source.ignored),
        "duplicates": duplicates,
        "under_two_labels": sum(len({tuple(x["labels"]) for x in group}) > 1 for group in duplicates),
    }


def _read(
    split: Split, source: Source, unreadable: list[str], blank: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """A digest of each example's pixels (0 if it is unreadable), and the count of each class."""

    def digest(example: Example) -> tuple[Example, int | str, bool]:
        try:
            pixels = images.to_array(split.store.picture(example.content), source.channels)
        except images.UnreadableImage as error:
            return example, f"{split.name_of(example.position)} {error.reason}.", False
        hashed = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes())
        return example, int.from_bytes(hashed.digest()[:8], "little") | 1, depth.is_blank(pixels)

    check_listable(split.count)
    digests = np.zeros(split.count, np.uint64)
    counts = np.zeros(source.num_classes, np.int64)
    results = parallel.map_ahead(digest, split.examples(), remote=split.store.remote)
    progress = tqdm(results, total=split.count, unit=" images", disable=None, leave=False, delay=1)
    for example, result, is_blank in progress:
        if isinstance(result, str):
            unreadable.append(result)
        else:
            digests[example.position] = result
            blank += [split.name_of(example.position)] if is_blank else []
            labels = np.atleast_1d(example.label)
            counts[labels[labels >= 0]] += 1
    return digests, counts


def _duplicates(source: Source, read: list[tuple[str, Split, np.ndarray]]) -> list[list[dict[str, Any]]]:
    """`read` has the role and the digests of each split."""
    values, counts = np.unique(np.concatenate([digests for *_, digests in read]), return_counts=True)
    shared = values[(counts > 1) & (values > 0)]
    groups: dict[int, list[dict[str, Any]]] = {}
    for role, split, digests in read:
        if not len(positions := np.flatnonzero(np.isin(digests, shared))):
            continue
        for position, labels in zip(positions.tolist(), split.select(positions).labels(), strict=True):
            names = sorted(source.class_names[label] for label in np.atleast_1d(labels) if label >= 0)
            member = {"split": role, "path": split.name_of(position), "labels": names}
            groups.setdefault(int(digests[position]), []).append(member)
    return list(groups.values())


def describe(report: dict[str, Any]) -> str:
    """The report as text. Long lists of ignored files and duplicates are cut; JSON has them whole."""
    splits, names = report["splits"], report["classes"]
    kind = f"{len(names):,} classes" if names else "no labels"
    lines = [f"{report['source']}: {kind}{', several labels an image' if report['multi_label'] else ''}", ""]
    lines.append("".join(f"{role:>12}" for role in splits))
    for name in dict.fromkeys(names):
        lines.append("".join(f"{split['classes'][name]:>12,}" for split in splits.values()) + f"  {name}")
    lines.append("".join(f"{split['count']:>12,}" for split in splits.values()) + "  (all)")
    lines += ["", *report["understood"]]
    duplicates = [
        " = ".join(f"{x['path']} ({', '.join([x['split'], *x['labels']])})" for x in group)
        for group in report["duplicates"]
    ]
    lines += _section("Unreadable", report["unreadable"], None)
    lines += _section("Nearly blank", report["blank"], _SHOWN)
    lines += _section("Ignored", report["ignored"], _SHOWN)
    lines += _section("Sets of duplicates", duplicates, _SHOWN)
    lines += ["", f"Sets of duplicates under two labels: {report['under_two_labels']:,}"]
    return "\n".join(lines)


def _section(title: str, items: Sequence[str], limit: int | None) -> list[str]:
    shown = items[:limit]
    more = [f"  ... and {len(items) - len(shown):,} more; see --json"] if len(shown) < len(items) else []
    return ["", f"{title}: {len(items):,}", *(f"  {item}" for item in shown), *more]
