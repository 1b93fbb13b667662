"""The baseline of `time_to_accuracy`: a `timm` ViT trained from scratch with AdamW, for a given time.

The schedule follows the clock, which starts before the imports, so the run uses all of its time. The images
stay in memory and are augmented a batch at a time, which is faster than a DataLoader on a few cores. It
prints one line of JSON.
"""

import time

STARTED = time.time()

import argparse  # noqa: E402
import json  # noqa: E402
import math  # noqa: E402
from collections.abc import Iterator, Sequence  # noqa: E402
from pathlib import Path  # noqa: E402

import numpy as np  # noqa: E402
import timm.optim  # noqa: E402
import torch  # noqa: E402
from PIL import Image  # noqa: E402

Split = tuple[torch.Tensor, torch.Tensor]


def read(folder: Path) -> Split:
    files = sorted(folder.glob("*/*"))
    classes = sorted({file.parent.name for file in files})
    pixels = torch.from_numpy(np.stack([Image.open(file).convert("RGB") for file in files]))
    return (pixels / 255 - 0.47) / 0.25, torch.tensor([classes.index(file.parent.name) for file in files])


def batches(split: Split, size: int, padding: int) -> Iterator[Split]:
    """With random shifts and flips."""
    (images, labels), side = split, torch.arange(split[0].shape[1])
    padded = torch.nn.functional.pad(images, (0, 0, *[padding] * 4))
    while True:
        for rows in torch.randperm(len(labels))[: len(labels) // size * size].split(size):
            down, across = torch.randint(2 * padding + 1, (2, size, 1)) + side
            across = torch.where(torch.rand(size, 1) < 0.5, across, across.flip(1))
            yield (
                padded[rows[:, None, None], down[:, :, None], across[:, None]].permute(0, 3, 1, 2),
                labels[rows],
            )


def accuracy(model: torch.nn.Module, split: Split) -> float:
    """Averaged with the mirror image, as ours is."""
    with torch.inference_mode():
        parts = split[0].permute(0, 3, 1, 2).split(250)
        logits = torch.cat([model(part) + model(part.flip(3)) for part in parts])
    return (logits.argmax(1) == split[1]).float().mean().item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with train/CLASS/ and test/CLASS/")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--holdout", type=int, default=0, help="score this many training images, for tuning")
    parser.add_argument("--autocast", action="store_true")
    parser.add_argument("--compile", action="store_true")
    defaults = dict(seed=0, depth=2, width=96, mlp_dim=192, heads=4, patch=8, batch=128, padding=2)
    for name, value in (defaults | dict(rate=2e-3, decay=0.1, smoothing=0.1)).items():
        parser.add_argument(f"--{name}", type=type(value), default=value)
    args = parser.parse_args(argv)

    train = read(args.folder / "train")
    if args.holdout:
        order = np.random.default_rng(0).permutation(len(train[1]))
        scored, train = ((train[0][rows], train[1][rows]) for rows in np.split(order, [args.holdout]))
    else:
        scored = read(args.folder / "test")
    torch.manual_seed(args.seed)
    model = timm.models.VisionTransformer(
        img_size=train[0].shape[1],
        patch_size=args.patch,
        num_classes=int(train[1].max()) + 1,
        embed_dim=args.width,
        depth=args.depth,
        num_heads=args.heads,
        mlp_ratio=args.mlp_dim / args.width,
        class_token=False,
        global_pool="avg",
    )
    groups = timm.optim.param_groups_weight_decay(model, args.decay, model.no_weight_decay())
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    forward = torch.compile(model) if args.compile else model
    steps, first_ended, done = 0, 0.0, 0.0
    for images, labels in batches(train, args.batch, args.padding):
        for group in optimizer.param_groups:
            group["lr"] = args.rate * min(done / 0.1, (1 + math.cos(math.pi * done)) / 2)
        with torch.autocast("cpu", torch.bfloat16, enabled=args.autocast):
            loss = torch.nn.functional.cross_entropy(forward(images), labels, label_smoothing=args.smoothing)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        steps, first_ended = steps + 1, first_ended or time.time()
        if (now := time.time()) >= STARTED + args.seconds:
            break
        done = (now - first_ended) / (STARTED + args.seconds - first_ended)
    size = sum(each.numel() for each in model.parameters())
    print(json.dumps({"steps": steps, "accuracy": accuracy(model.eval(), scored), "params": size}))


if __name__ == "__main__":
    main()
