"""Compares vit-jax with `transformers` on published weights and real photographs.

    python benchmarks/parity.py FOLDER [--weights=hf:OWNER/NAME] [--exports]

FOLDER holds images and a labels.csv with the columns `file` and `label` (the class's index).
A classifier is compared by its logits. A backbone is compared by its features, as in:

    python benchmarks/parity.py FOLDER --weights=hf:facebook/dinov2-small
    python benchmarks/parity.py FOLDER --weights=hf:google/siglip-base-patch16-224
    python benchmarks/parity.py FOLDER --weights=hf:facebook/vit-mae-base
"""

import argparse
import csv
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import torch
import transformers
from PIL import Image

import vit_jax
from vit_jax import weights

BATCH = 8


def labelled_images(folder: Path) -> tuple[list[Path], np.ndarray]:
    with open(folder / "labels.csv", newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return [folder / row["file"] for row in rows], np.array([int(row["label"]) for row in rows])


def in_transformers(name: str, has_head: bool) -> Callable[[torch.Tensor], np.ndarray]:
    """From pixels to a classifier's logits, or to a backbone's features."""
    if has_head:
        classifier = transformers.AutoModelForImageClassification.from_pretrained(name)
        return lambda pixels: classifier(pixels).logits.numpy()
    config = transformers.AutoConfig.from_pretrained(name)
    if config.model_type == "vit_mae":  # It would hide most patches, and it has no pooled output.
        encoder = transformers.AutoModel.from_pretrained(name, mask_ratio=0.0)
        return lambda pixels: encoder(pixels).last_hidden_state[:, 0].numpy()
    if config.architectures == ["CLIPVisionModelWithProjection"]:
        tower = transformers.CLIPVisionModelWithProjection.from_pretrained(name)
        return lambda pixels: tower(pixels).image_embeds.numpy()
    model = transformers.AutoModel.from_pretrained(name)
    return lambda pixels: getattr(model, "get_image_features", model)(pixels).pooler_output.flatten(1).numpy()


def exported_outputs(format: str, path: str, has_head: bool, pixels: torch.Tensor) -> np.ndarray:
    if format == "onnx":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        return onnxruntime.InferenceSession(path).run(None, {"pixel_values": pixels.numpy()})[0]
    if format == "timm":
        import timm

        return timm.create_model(f"local-dir:{path}", pretrained=True).eval()(pixels).numpy()
    return in_transformers(path, has_head)(pixels)


def relative_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """The worst image's largest difference, as a share of that image's largest feature."""
    return float((np.abs(actual - expected).max(-1) / np.abs(expected).max(-1)).max())


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first * second).sum(-1) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", default="hf:google/vit-base-patch16-224")
    parser.add_argument("--compare", type=int, help="compare outputs on only this many images")
    parser.add_argument("--exports", action="store_true", help=f"also run each export on {BATCH} images")
    args = parser.parse_args()

    paths, labels = labelled_images(args.folder)
    ours, name = vit_jax.load(args.weights), args.weights.removeprefix("hf:")
    has_head = bool(ours.weights.num_classes)
    theirs, forward = in_transformers(name, has_head), jax.jit(ours.module.apply)
    processor = transformers.AutoImageProcessor.from_pretrained(name)

    def their_pixels(batch: list[Path]) -> torch.Tensor:
        return processor(
            [Image.open(path).convert("RGB") for path in batch], return_tensors="pt"
        ).pixel_values

    def our_outputs(pixels: torch.Tensor) -> np.ndarray:
        with jax.default_matmul_precision("highest"):
            return np.asarray(forward(ours.variables, pixels.permute(0, 2, 3, 1).numpy()))

    compared, pairs = paths[: args.compare], []
    for start in range(0, len(compared), BATCH):
        pixels = their_pixels(compared[start : start + BATCH])
        pairs.append((our_outputs(pixels), theirs(pixels)))
    actual, expected = map(np.concatenate, zip(*pairs, strict=True))
    result: dict[str, float] = {"compared": len(compared)}
    if has_head:
        predicted = [prediction[0]["index"] for prediction in ours.predict(paths, top=1)]
        result |= {
            "max_logit_difference": float(np.abs(actual - expected).max()),
            "transformers_right": int((expected.argmax(-1) == labels[: len(compared)]).sum()),
            "predicted": len(paths),
            "predict_right": int((predicted == labels).sum()),
        }
    else:
        from_files = cosines(ours.features(compared, "pre_logits"), expected)
        result |= {
            "max_relative_difference": relative_difference(actual, expected),
            "lowest_cosine_from_files": float(from_files.min()),
            "mean_cosine_from_files": float(from_files.mean()),
        }
    for format in ("hf", "timm", "onnx") if args.exports else ():
        with tempfile.TemporaryDirectory() as folder:
            path = str(weights.export(ours.weights, format, Path(folder) / "model"))
            outputs = exported_outputs(format, path, has_head, their_pixels(compared[:BATCH]))
        if has_head:
            result[f"max_{format}_export_difference"] = float(np.abs(outputs - actual[:BATCH]).max())
        else:
            result[f"max_{format}_export_relative_difference"] = relative_difference(outputs, actual[:BATCH])
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
