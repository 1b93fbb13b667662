"""Compares vit-jax with `transformers` on published weights and real photographs.

    python benchmarks/parity.py FOLDER [--weights=hf:OWNER/NAME] [--exports]

FOLDER holds images and a labels.csv with the columns `file` and `label` (the class's index).
"""

import argparse
import csv
import json
import os
import tempfile
from pathlib import Path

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


def exported_logits(format: str, path: str, pixels: torch.Tensor) -> np.ndarray:
    if format == "onnx":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        return onnxruntime.InferenceSession(path).run(None, {"pixel_values": pixels.numpy()})[0]
    if format == "timm":
        import timm

        return timm.create_model(f"local-dir:{path}", pretrained=True).eval()(pixels).numpy()
    return transformers.AutoModelForImageClassification.from_pretrained(path)(pixels).logits.numpy()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--weights", default="hf:google/vit-base-patch16-224")
    parser.add_argument("--compare", type=int, help="compare logits on only this many images")
    parser.add_argument("--exports", action="store_true", help=f"also run each export on {BATCH} images")
    args = parser.parse_args()

    paths, labels = labelled_images(args.folder)
    ours, name = vit_jax.load(args.weights), args.weights.removeprefix("hf:")
    theirs = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)

    def their_pixels(batch: list[Path]) -> torch.Tensor:
        return processor(
            [Image.open(path).convert("RGB") for path in batch], return_tensors="pt"
        ).pixel_values

    def our_logits(pixels: torch.Tensor) -> np.ndarray:
        return np.asarray(ours.logits(pixels.permute(0, 2, 3, 1).numpy()))

    compared, pairs = paths[: args.compare], []
    for start in range(0, len(compared), BATCH):
        pixels = their_pixels(compared[start : start + BATCH])
        pairs.append((our_logits(pixels), theirs(pixels).logits.numpy()))
    actual, expected = map(np.concatenate, zip(*pairs, strict=True))
    predicted = [prediction[0]["index"] for prediction in ours.predict(paths, top=1)]
    result = {
        "compared": len(compared),
        "max_logit_difference": float(np.abs(actual - expected).max()),
        "transformers_right": int((expected.argmax(-1) == labels[: len(compared)]).sum()),
        "predicted": len(paths),
        "predict_right": int((predicted == labels).sum()),
    }
    for format in ("hf", "timm", "onnx") if args.exports else ():
        with tempfile.TemporaryDirectory() as folder:
            path = str(weights.export(ours.weights, format, Path(folder) / "model"))
            logits = exported_logits(format, path, their_pixels(compared[:BATCH]))
        result[f"max_{format}_export_difference"] = float(np.abs(logits - actual[:BATCH]).max())
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
