"""Two more tests of an ImageNet classifier: the reassessed labels (ReaL), and ObjectNet's photographs."""

import re
from typing import Any

import jax
import numpy as np

from vit_jax import data, storage, weights
from vit_jax.data import images, listing, scan
from vit_jax.data.sources.files import FileStore
from vit_jax.data.splits import pad_labels
from vit_jax.errors import UserError
from vit_jax.evaluation import scorecards
from vit_jax.evaluation.frozen import Frozen
from vit_jax.forward import collect
from vit_jax.weights.classes import imagenet_ids, match_classes

# BiT's, which the ViT paper follows: the central 480 of a short side of 512.
OBJECTNET_CROP = {"resize": "short_side", "crop_fraction": 480 / 512}
_BORDER = 2  # ObjectNet frames its images in red, to keep them out of training sets.


def _model_classes(frozen: Frozen) -> np.ndarray:
    """The model's class for each of ImageNet's."""
    weights.require_head(frozen.weights)
    try:
        return np.array(match_classes(imagenet_ids(), frozen.weights))
    except UserError:
        raise UserError(
            f"This protocol needs a classifier of ImageNet's 1,000 classes, but {frozen.weights.origin} has "
            f"{frozen.weights.num_classes:,} others. Fine-tune it on ImageNet first (--config=transfer)."
        ) from None


def real(frozen: Frozen, spec: data.SourceSpec, labels_file: str | None = None) -> dict[str, Any]:
    """A prediction is right if it is any of an image's labels. Images with none are not counted.

    `spec` is tfds:imagenet2012_real, or the validation images as files with real.json as `labels_file`.
    """
    model_class_of = _model_classes(frozen)
    spec = spec.replace(holdout=0)
    # The scan gives the checksums.
    source = data.open_source(
        spec, need_labels=not labels_file, verify=bool(frozen.weights.seen), learns=False
    )
    split = source.splits.get("validation") or next(iter(source.splits.values()))
    split, left_out = frozen.unseen(split, source.name)
    listed = _listed_labels(split, labels_file) if labels_file else None
    if listed is None:
        if not source.multi_label:
            raise UserError(
                f"{source.name} does not have the ReaL labels. Use --data=tfds:imagenet2012_real, or a "
                "folder of the validation images with --labels=real.json."
            )
        model_class_of = np.array(match_classes(source.class_names, frozen.weights, source.name))

    rows = collect(frozen.judged(split, lambda logits, _: {"top": jax.lax.top_k(logits, 5)[1]}))
    labels = rows["label"] if listed is None else listed
    counted = (labels >= 0).any(1)
    if not counted.any():
        raise UserError(f"No image of {source.name} has a ReaL label. Give the whole validation set.")
    truth = np.where(labels < 0, -1, model_class_of[labels])
    hits = scorecards.hits({"top": rows["top"], "truth": truth})[counted]
    return {
        "accuracy": float(hits[:, 0].mean()),
        "top5": float(hits.any(1).mean()),
        "count": len(hits),
        "unlabelled": int((~counted).sum()),
        **left_out,
    }


def _listed_labels(split: data.Split, labels_file: str) -> np.ndarray:
    """real.json has a list for each image, in the order of the numbers in their names."""
    lists = storage.read_json(labels_file)
    if not isinstance(lists, list) or not all(
        isinstance(each, list) and all(label in range(1000) for label in each) for each in lists
    ):
        raise UserError(f"{labels_file} is not ReaL's real.json, which is a list of lists of class numbers.")
    found = []
    for name in map(split.name_of, range(split.count)):
        match = re.search(r"ILSVRC2012_val_(\d{8})[^/]*$", name, re.IGNORECASE)
        if not match or not 1 <= int(match[1]) <= len(lists):
            raise UserError(
                f"{labels_file} has no entry for {name}. The images must be files with their original names, "
                f"from ILSVRC2012_val_00000001 to ILSVRC2012_val_{len(lists):08}."
            )
        found.append(lists[int(match[1]) - 1])
    return pad_labels(found)


class _Unframed(FileStore):
    def picture(self, content: str | bytes) -> images.Picture:
        image = images.open_image(content)
        if min(image.size) <= 2 * _BORDER:
            raise images.UnreadableImage(content, "is too small to be one of ObjectNet's")
        return image.crop((_BORDER, _BORDER, image.width - _BORDER, image.height - _BORDER))


def objectnet(frozen: Frozen, root: storage.PathLike) -> dict[str, Any]:
    """Scores the classes that ObjectNet shares with ImageNet. `root` holds its images/ and mappings/.

    A shared class's score is the highest logit among its ImageNet classes, and only shared classes compete.
    "accuracy_among_all" lets all of the model's classes compete instead.
    """
    model_class_of, folder = _model_classes(frozen), storage.as_path(root)
    shared = _shared_classes(folder)
    names, widest = list(shared), max(map(len, shared.values()))
    members = model_class_of[np.array([np.resize(each, widest) for each in shared.values()])]
    found, _ = listing.list_files(str(folder / "images"))
    if not (files := [file for file in found if file.path.partition("/")[0] in shared]):
        raise UserError(
            f"{folder / 'images'} has no folder of a class that ImageNet has, such as {names[0]}."
        )
    labels = np.array([names.index(file.path.partition("/")[0]) for file in files], np.int32)
    survey = scan.survey(str(folder / "images"), files, verify=bool(frozen.weights.seen))
    store = _Unframed(str(folder / "images"), survey, labels)
    split, left_out = frozen.unseen(data.Split.whole(store), str(folder))
    labels = split.labels()

    def judge(logits: jax.Array, labels: jax.Array) -> dict[str, Any]:
        return {**scorecards.judge(logits[:, members].max(-1), labels), "overall": logits.argmax(-1)}

    rows = collect(frozen.judged(split, judge))
    card = scorecards.scorecard([rows], names)
    return {
        **card.metrics(),
        "accuracy_among_all": float((members[labels] == rows["overall"][:, None]).any(1).mean()),
        **card.breakdown(),
        **left_out,
    }


def _shared_classes(root: storage.Path) -> dict[str, list[int]]:
    """The ImageNet classes of each folder that has any, through the release's own four tables."""
    mappings = root / "mappings"
    if not (mappings.exists() and (root / "images").exists()):
        raise UserError(
            f"{root} is not ObjectNet's release. Give the folder that holds images/ and mappings/."
        )
    label_of_folder = storage.read_json(mappings / "folder_to_objectnet_label.json")
    imagenet_names = storage.read_json(mappings / "objectnet_to_imagenet_1k.json")
    line_of_class = storage.read_json(mappings / "pytorch_to_imagenet_2012_id.json")
    try:
        lines = (mappings / "imagenet_to_label_2012_v2").read_text().splitlines()
        class_of_name = {lines[line].strip(): int(index) for index, line in line_of_class.items()}
        shared = {
            folder: [class_of_name[name.strip()] for name in imagenet_names[label].split(";")]
            for folder, label in sorted(label_of_folder.items())
            if label in imagenet_names
        }
    except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"The tables in {mappings} do not fit together ({error!r}); unpack them again."
        ) from None
    if not shared:
        raise UserError(f"The tables in {mappings} name no class that ImageNet has; unpack them again.")
    return shared
