"""Images of one bright rectangle, with its mask and its measurements."""

import numpy as np
from PIL import Image


def rectangle(number, size=(24, 32)):
    """An image, its mask of 0 and 1, and the rectangle's height and width."""
    random = np.random.default_rng(number)
    height, width = (int(random.integers(side // 4, 3 * side // 4)) for side in size)
    top, left = random.integers(size[0] - height), random.integers(size[1] - width)
    mask = np.zeros(size, np.uint8)
    mask[top : top + height, left : left + width] = 1
    image = 200 * mask[..., None] + random.integers(40, size=(*size, 3))
    return image.astype(np.uint8), mask, height, width


def write(folder, count=40, table=True):
    """images/ and masks/, in two sizes. In the table every fourth image is for testing."""
    lines = ["image,mask,height,width,split"]
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for number in range(count):
        image, mask, height, width = rectangle(number, (24, 32) if number % 3 else (30, 30))
        Image.fromarray(image).save(folder / f"images/{number:02}.png")
        Image.fromarray(255 * mask).save(folder / f"masks/{number:02}.png")
        split = "train" if number % 4 else "test"
        lines.append(f"images/{number:02}.png,masks/{number:02}.png,{height},{width + 1000.5},{split}")
    if table:
        (folder / "labels.csv").write_text("\n".join(lines) + "\n")
    return str(folder)
