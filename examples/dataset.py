"""Trains on a data set that is made in Python, and watches the run through a callback.

    python dataset.py WORKDIR

Run the same command again to resume. A list of (image, label) pairs, or a PyTorch, Hugging Face or Grain
data set, can take the place of `Shapes`.
"""

import sys

import numpy as np
from PIL import Image, ImageDraw

import vit_jax


class Shapes:
    classes = ("square", "ring", "cross")

    def __init__(self, count: int, seed: int) -> None:
        # A corner, and the greys of the paper and the ink. Copies of test images would not be trained on.
        self.looks = (
            np.random.default_rng(seed).integers([0, 0, 0, 160], [3, 3, 60, 256], (count, 4)).tolist()
        )
        self.targets = [index % 3 for index in range(count)]  # Optional. It spares reading every image.

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        """The same index must always give the same image. Leave randomness to the augment.* keys."""
        (x, y, paper, ink), label = self.looks[index], self.targets[index]
        image = Image.new("L", (8, 8), paper)
        draw = ImageDraw.Draw(image)
        if label == 0:
            draw.rectangle((x, y, x + 5, y + 5), fill=ink)
        elif label == 1:
            draw.ellipse((x, y, x + 5, y + 5), outline=ink)
        else:
            draw.line((x, y, x + 5, y + 5), fill=ink)
            draw.line((x, y + 5, x + 5, y), fill=ink)
        return image, label


def show(row: dict) -> None:
    if "train/loss" in row:
        print(f"step {row['step']}: loss {row['train/loss']:.3f}")


def main(workdir: str) -> None:
    config = vit_jax.load_config("quickstart", {"total_steps": 100, "model.depth": 1})
    data = {"train": Shapes(600, seed=0), "test": Shapes(90, seed=1)}
    summary = vit_jax.train(config, workdir, data=data, callbacks=[show])
    print(f"Test accuracy: {summary['eval/accuracy']:.1%}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit("Usage: python dataset.py WORKDIR"))
