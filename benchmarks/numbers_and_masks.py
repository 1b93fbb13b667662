"""`vit-jax fit` on numbers and on masks, against a PyTorch script on the same frozen backbone.

    python benchmarks/numbers_and_masks.py TABLE --target_key=COLUMN [--only=script,fit,tune]
    python benchmarks/numbers_and_masks.py TABLE --mask_key=COLUMN

TABLE is a CSV file with the columns image and split, and masks have the values 0 and 255. Each method is a
process of its own, timed from start-up to the test score, with only the weights at hand.
The script squashes images to 224 px. For numbers it fits scikit-learn's RidgeCV to the class token and the
mean patch. For masks it trains BatchNorm and a linear layer on the patches, whose logits it enlarges.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

from small_folder import MODEL, fit, timed

EPOCHS, BATCH = 10, 16


def tokens_of(files: list[Path]):
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(
        MODEL, size={"height": 224, "width": 224}, do_center_crop=False
    )
    model, parts = AutoModel.from_pretrained(MODEL, attn_implementation="sdpa").eval(), []
    for start in range(0, len(files), 8):
        pictures = [Image.open(file).convert("RGB") for file in files[start : start + 8]]
        with torch.no_grad():
            parts.append(model(**processor(pictures, return_tensors="pt")).last_hidden_state)
    return torch.cat(parts)


def numbers(tokens, cells: list[str], trains) -> dict[str, float]:
    import numpy as np
    from sklearn import linear_model, pipeline, preprocessing

    features, targets = np.hstack([tokens[:, 0], tokens[:, 1:].mean(1)]), np.array(cells, float)
    model = pipeline.make_pipeline(
        preprocessing.StandardScaler(), linear_model.RidgeCV(np.logspace(-2, 6, 17))
    )
    model.fit(features[trains], targets[trains])
    return {"eval/mae": float(abs(model.predict(features[~trains]) - targets[~trains]).mean())}


def masks(tokens, files: list[Path], trains) -> dict[str, float]:
    import numpy as np
    import torch
    from PIL import Image
    from torch.nn import functional

    torch.manual_seed(0)
    grids, truth = tokens[:, 1:].unflatten(1, (16, 16)).permute(0, 3, 1, 2), [*map(Image.open, files)]
    small = torch.tensor(np.array([x.resize((224, 224), Image.Resampling.NEAREST) for x in truth]) // 255)
    head = torch.nn.Sequential(torch.nn.BatchNorm2d(grids.shape[1]), torch.nn.Conv2d(grids.shape[1], 2, 1))
    optimizer, rows = torch.optim.AdamW(head.parameters(), 1e-2), torch.tensor(np.flatnonzero(trains))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * -(-len(rows) // BATCH))
    for _ in range(EPOCHS):
        for batch in rows[torch.randperm(len(rows))].split(BATCH):
            logits = functional.interpolate(head(grids[batch]), 224, mode="bilinear")
            functional.cross_entropy(logits, small[batch].long()).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    confusion = np.zeros((2, 2))
    for row in np.flatnonzero(~trains):
        true = np.asarray(truth[row]) // 255
        with torch.no_grad():
            logits = functional.interpolate(head.eval()(grids[row][None]), true.shape, mode="bilinear")
        predicted = (logits[0, 1] > logits[0, 0]).numpy()
        confusion += np.bincount((2 * true + predicted).ravel(), minlength=4).reshape(2, 2)
    right = confusion.diagonal()
    return {"eval/miou": float(np.mean(right / (confusion.sum(0) + confusion.sum(1) - right)))}


def script(table: Path, target_key: str | None, mask_key: str | None) -> dict[str, float]:
    import numpy as np

    rows = list(csv.DictReader(table.read_text().splitlines()))
    tokens = tokens_of([table.parent / row["image"] for row in rows])
    trains = np.array([row["split"] == "train" for row in rows])
    if target_key:
        return numbers(tokens, [row[target_key] for row in rows], trains)
    return masks(tokens, [table.parent / row[mask_key] for row in rows], trains)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    keys = parser.add_mutually_exclusive_group(required=True)
    keys.add_argument("--target_key")
    keys.add_argument("--mask_key")
    parser.add_argument("--only", default="script,fit,tune", help="the methods to run")
    parser.add_argument("--script", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.script:
        return print(json.dumps(script(args.table, args.target_key, args.mask_key)))
    import huggingface_hub

    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    key, metric = (
        (f"target_key={args.target_key}", "mae") if args.target_key else (f"mask_key={args.mask_key}", "miou")
    )
    with tempfile.TemporaryDirectory() as scratch:
        for method in args.only.split(","):
            if method == "script":
                result, seconds = timed(__file__, args.table, "--script", f"--{key}")
            else:
                flags = [f"--config.data.{key}", *["--tune"] * (method == "tune")]
                result, seconds = fit(args.table, Path(scratch) / method, *flags)
            print(f"{method}: {metric} {result[f'eval/{metric}']:.4g} in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
