"""`vit-jax fit` and `fit --tune` against the scripts that people write with `transformers` and `peft`.

    python benchmarks/small_folder.py FOLDER [--long_tail] [--seeds=3] [--only=tune,peft]

FOLDER has train/CLASS and test/CLASS folders. Each method is a process of its own, timed from start-up to the
test score, with the weights already downloaded and nothing else cached. `flips` gives 4% of the training
images a wrong label, and counts how many of those the report ranks among its worst 8%.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "facebook/dinov2-small"
METHODS = ("probe", "fit", "flips", "peft", "tune")
TRAINING_IMAGES = (120, 84, 58, 41, 28, 20, 14, 10, 7, 5)  # Of a long tail's classes, in name order.
TEST_IMAGES = 30
EPOCHS, BATCH = 5, 32


def make_long_tail(source: Path, target: Path) -> Path:
    for folder, count in zip(sorted((source / "train").iterdir()), TRAINING_IMAGES, strict=True):
        for split, size in (("train", count), ("test", TEST_IMAGES)):
            (target / split / folder.name).mkdir(parents=True, exist_ok=True)
            for file in sorted((source / split / folder.name).iterdir())[:size]:
                shutil.copy(file, target / split / folder.name)
    return target


class Script:
    """A head on frozen features; LoRA from that head; and the head again."""

    def __init__(self, folder: Path, bfloat16: bool) -> None:
        import torch
        from transformers import AutoImageProcessor, AutoModel

        torch.manual_seed(0)
        self.processor = AutoImageProcessor.from_pretrained(MODEL)
        self.model = AutoModel.from_pretrained(MODEL, attn_implementation="sdpa")
        self.precision = torch.autocast("cpu", torch.bfloat16, enabled=bfloat16)
        self.files = {split: sorted((folder / split).glob("*/*")) for split in ("train", "test")}
        classes = sorted({file.parent.name for file in self.files["train"]})
        self.labels = {k: [classes.index(file.parent.name) for file in x] for k, x in self.files.items()}

    def features(self, split: str):
        import torch
        from PIL import Image

        parts, files = [], self.files[split]
        for start in range(0, len(files), 8):
            pictures = [Image.open(file).convert("RGB") for file in files[start : start + 8]]
            with torch.inference_mode(), self.precision:
                parts.append(self.model.eval()(**self.processor(pictures, return_tensors="pt")).pooler_output)
        return torch.cat(parts).float().numpy()

    def fit_head(self):
        from sklearn.linear_model import LogisticRegression

        return LogisticRegression(max_iter=1000, class_weight="balanced").fit(
            self.features("train"), self.labels["train"]
        )

    def steps(self, head, compiles: bool):
        """Yields after each."""
        import peft
        import torch
        from PIL import Image
        from torchvision.transforms import v2

        self.model = peft.get_peft_model(
            self.model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
        )
        forward = torch.compile(self.model) if compiles else self.model
        trained = [*(p for p in self.model.train().parameters() if p.requires_grad), *head.parameters()]
        optimizer = torch.optim.AdamW(trained, 1e-3, weight_decay=1e-3, fused=True)
        files, labels = self.files["train"], torch.tensor(self.labels["train"])
        total = EPOCHS * (len(files) // BATCH)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total, pct_start=0.1)
        view = v2.Compose(
            [
                *(v2.RandomResizedCrop(224, (0.4, 1)), v2.RandomHorizontalFlip(), v2.PILToTensor()),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize(self.processor.image_mean, self.processor.image_std),
            ]
        )
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(files)).split(BATCH)[: len(files) // BATCH]:
                pixels = torch.stack([view(Image.open(files[row]).convert("RGB")) for row in rows])
                with self.precision:
                    logits = head(forward(pixel_values=pixels).pooler_output)
                torch.nn.functional.cross_entropy(
                    logits.float(), labels[rows], label_smoothing=0.1
                ).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                yield total


def script(folder: Path, job: str, bfloat16: bool, compiles: bool) -> dict[str, float]:
    import torch

    own = Script(folder, bfloat16)
    head = torch.nn.Linear(own.model.config.hidden_size, max(own.labels["train"]) + 1)
    if job == "pace":
        steps, times = own.steps(head, compiles), [time.perf_counter()]
        for _ in range(4):
            total = next(steps)
            times.append(time.perf_counter())
        return {"seconds": times[1] - times[0] + (total - 1) * (times[-1] - times[-3]) / 2}
    fitted = own.fit_head()
    if job == "peft":
        head.weight.data, head.bias.data = (
            torch.tensor(x).float() for x in (fitted.coef_, fitted.intercept_)
        )
        list(own.steps(head, compiles))
        fitted = own.fit_head()
    return {"eval/accuracy": fitted.score(own.features("test"), own.labels["test"])}


def timed(*arguments: object) -> tuple[dict, float]:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "VIT_JAX_CACHE": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        started = time.perf_counter()
        printed = subprocess.check_output([sys.executable, *map(str, arguments)], env=environment)
        return json.loads(printed), time.perf_counter() - started


def fastest_setting(folder: Path) -> list[str]:
    """By the time that a few steps predict for all of them, with any compiling."""
    from vit_jax import precision

    precisions = [[], ["--bfloat16"]] if precision.cpu_multiplies_bfloat16() else [[]]
    settings = [[*each, *compiled] for each in precisions for compiled in ([], ["--compile"])]
    paces = [timed(__file__, folder, "--script=pace", *each)[0]["seconds"] for each in settings]
    for each, seconds in zip(settings, paces, strict=True):
        print(f"PyTorch's steps with {' '.join(each) or 'no option'}: about {seconds:.0f} s", flush=True)
    return settings[paces.index(min(paces))]


def fit(folder: Path, workdir: Path, *flags: str) -> tuple[dict, float]:
    return timed("-m", "vit_jax", "fit", f"--data={folder}", f"--workdir={workdir}", "--json", *flags)


def found_flips(folder: Path, scratch: Path) -> str:
    shutil.copytree(folder / "train", noisy := scratch / "noisy")
    files, draw = sorted(noisy.glob("*/*")), random.Random(0)
    flipped = draw.sample(files, round(0.04 * len(files)))
    for number, file in enumerate(flipped):
        other = draw.choice([each for each in sorted(noisy.iterdir()) if each != file.parent])
        file.rename(other / f"flipped-{number}{file.suffix}")
    fit(noisy, scratch / "flips", "--config.data.holdout=0")
    listed = json.loads((scratch / "flips/evaluation.json").read_text())["train/suspects"]
    worst = listed[: round(0.08 * len(files))]
    found = sum("flipped-" in each["name"] for each in worst)
    return f"{found} of {len(flipped)} are among the worst {len(worst)} of {len(files)} images"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--long_tail", action="store_true", help="use a long-tailed subset of ten classes")
    parser.add_argument("--seeds", type=int, default=3, help="for `fit --tune`")
    parser.add_argument("--only", default=",".join(METHODS), help="the methods to run")
    parser.add_argument("--script", help=argparse.SUPPRESS)
    for flag in ("--bfloat16", "--compile"):
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.script:
        return print(json.dumps(script(args.folder, args.script, args.bfloat16, args.compile)))
    import huggingface_hub

    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    with tempfile.TemporaryDirectory() as name:
        scratch, seconds = Path(name), {}
        folder = make_long_tail(args.folder, scratch / "images") if args.long_tail else args.folder
        for method in args.only.split(","):
            if method == "flips":
                print(f"flips: {found_flips(folder, scratch)}", flush=True)
                continue
            if method in ("probe", "peft"):
                setting = fastest_setting(folder) if method == "peft" else []
                runs = [timed(__file__, folder, f"--script={method}", *setting)]
            elif method == "fit":
                runs = [fit(folder, scratch / "fit")]
            else:
                runs = [
                    fit(folder, scratch / str(n), "--tune", f"--config.seed={n}") for n in range(args.seeds)
                ]
            seconds[method] = statistics.fmean(each for _, each in runs)
            each = ", ".join(f"{result['eval/accuracy']:.2%} in {taken:.0f} s" for result, taken in runs)
            mean = statistics.fmean(result["eval/accuracy"] for result, _ in runs)
            print(
                f"{method}: {mean:.2%} in {seconds[method]:.0f} s" + f" ({each})" * (len(runs) > 1),
                flush=True,
            )
    if {"peft", "tune"} <= seconds.keys():
        print(f"fit --tune takes {seconds['tune'] / seconds['peft']:.2f} of the script's time.")


if __name__ == "__main__":
    main()
