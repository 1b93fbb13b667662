"""The time and peak memory of every command and Python call, beside what a user would run instead.

    python -m benchmarks.interfaces [NAME ...] [--images 50 1000] [--side 64] [--classes 10] [--alone]

Each figure comes from a new process with empty caches. A command is timed from start to exit, and a Python
call without the imports and the loading before it. The images are generated, and the model is a ViT of two
random blocks of DINOv2-S's width. So the figures show what surrounds a model, and little of the model itself.
"""

import argparse
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

TIMED = "\n# Timed from here.\n"
BATCH = 16
RATES = (0.003, 0.01, 0.03)

# Programs run in an empty folder beside "weights" and "images", which has train/CLASS and test/CLASS.
FILES = "import glob\nfiles = sorted(glob.glob('../images/*/*/*'))\n"
OUR_MODEL = FILES + "import vit_jax\nmodel = vit_jax.load('../weights')\n"
THEIR_IMPORTS = """
import numpy as np, torch
from PIL import Image
from transformers import AutoImageProcessor, ViTForImageClassification
"""
THEIR_LOAD = """
processor = AutoImageProcessor.from_pretrained("../weights")
model = ViTForImageClassification.from_pretrained("../weights")
"""
THEIR_MODEL = f"""{FILES}{THEIR_IMPORTS}{THEIR_LOAD}
labels = np.array([int(file.split("/")[-2]) for file in files])
is_test = np.array(["/test/" in file for file in files])

def pixels(files):
    return processor([Image.open(file) for file in files], return_tensors="pt").pixel_values

@torch.inference_mode()
def run(function, files):
    return np.concatenate([function(pixels(files[i : i + 32])) for i in range(0, len(files), 32)])

def features():
    return run(lambda x: model.vit(x).last_hidden_state[:, 0], files)

def predict():
    return run(lambda x: model(x).logits.softmax(-1).topk(2).indices, files)

def accuracy():
    best = run(lambda x: model(x).logits.argmax(-1), np.array(files)[is_test].tolist())
    return (best == labels[is_test]).mean()

def train(rate):
    from torchvision import datasets, transforms as t
    crop = t.RandomResizedCrop(model.config.image_size, (0.5, 1))
    augment = t.Compose([crop, t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize(0.5, 0.5)])
    images = datasets.ImageFolder("../images/train", augment)
    optimizer = torch.optim.SGD(model.train().parameters(), rate, momentum=0.9)
    for x, y in torch.utils.data.DataLoader(images, {BATCH}, shuffle=True, drop_last=True):
        optimizer.zero_grad()
        model(x, labels=y).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    model.eval().save_pretrained(str(rate))
    print(accuracy())
"""
THEIR_FIT = """
from sklearn import linear_model, preprocessing
x, folds = preprocessing.scale(features()), min(5, *np.bincount(labels[~is_test]))
head = linear_model.LogisticRegressionCV(Cs=np.logspace(-5, 1, 7), class_weight="balanced", cv=folds)
print(head.fit(x[~is_test], labels[~is_test]).score(x[is_test], labels[is_test]))
"""
THEIR_SWEEP = f"""
for rate in {RATES}:
    model = ViTForImageClassification.from_pretrained("../weights")
    train(rate)
"""
THEIR_CHECK = """
import hashlib
from PIL import Image
print(len({hashlib.sha256(Image.open(file).tobytes()).digest() for file in files}))
"""
THEIR_EXPORT = """
side = model.config.image_size
torch.onnx.export(model, (torch.zeros(1, 3, side, side),), "model.onnx", dynamo=False)
"""

KEYS = {"init_from": "../weights", "data.source": "../images", "epochs": 1, "total_steps": None}
SWEEP = """
from vit_jax.settings.sweep_format import grid, sweep

def get_config():
    return sweep("finetune", grid({{"optimizer.learning_rate": {rates}}}), shared={keys})
"""
FIT = "vit-jax fit --weights=../weights --data=../images --workdir=run --config.execution.dtype=float32"
EMBED = "vit-jax embed --weights=../weights --out=features.npz ../images"
THEIR_EMBED = THEIR_MODEL + "np.savez('features.npz', paths=files, features=features())"


class Case(NamedTuple):
    ours: str  # A command, or a Python program.
    theirs: str | None = None
    before: str | None = None  # Run first, and not timed.
    reads_images: bool = True  # Otherwise one size is enough.


def cases(side: int) -> dict[str, Case]:
    keys = KEYS | {"image_size": side, "batch_size": BATCH}
    flags = " ".join(f"--config.{key}={value}" for key, value in keys.items())
    sweep = f"open('grid.py', 'w').write({SWEEP.format(rates=RATES, keys=keys)!r})"
    train = f"from vit_jax import load_config, train{TIMED}train(load_config('finetune', {keys}), 'run')"
    load = f"from vit_jax import load{TIMED}load('../weights')"
    export = "vit-jax export --weights=../weights --format=onnx --out=model.onnx"
    return {
        "import": Case("from vit_jax import load", THEIR_IMPORTS, reads_images=False),
        "help": Case("vit-jax --help", reads_images=False),
        "list": Case("vit-jax list configs", reads_images=False),
        "plan": Case("vit-jax plan --config=pretrain --tpu=v5e-256 --basis=rough", reads_images=False),
        "doctor": Case("vit-jax doctor", reads_images=False),
        "export": Case(export, THEIR_MODEL + THEIR_EXPORT, reads_images=False),
        "report": Case("vit-jax report run", before=FIT, reads_images=False),
        "load": Case(load, THEIR_IMPORTS + TIMED + THEIR_LOAD, reads_images=False),
        "data-check": Case("vit-jax data check ../images", FILES + THEIR_CHECK),
        "data-prepare": Case("vit-jax data prepare ../images --out=prepared"),
        "train": Case(f"vit-jax train --config=finetune {flags}", THEIR_MODEL + "train(0.02)"),
        "sweep": Case("vit-jax sweep --config=grid.py", THEIR_MODEL + THEIR_SWEEP, before=sweep),
        "fit": Case(FIT, THEIR_MODEL + THEIR_FIT),
        "eval": Case("vit-jax eval --weights=../weights --data=../images", THEIR_MODEL + "print(accuracy())"),
        "predict": Case("vit-jax predict --weights=../weights ../images", THEIR_MODEL + "print(predict())"),
        "embed": Case(EMBED, THEIR_EMBED),
        "embed-after-fit": Case(EMBED, THEIR_EMBED, before=FIT),
        "inspect": Case("vit-jax inspect --weights=../weights --out=figures ../images/test"),
        "Model.predict": Case(OUR_MODEL + TIMED + "model.predict(files)", THEIR_MODEL + TIMED + "predict()"),
        "Model.features": Case(
            OUR_MODEL + TIMED + "model.features(files)", THEIR_MODEL + TIMED + "features()"
        ),
        "vit_jax.train": Case(train, THEIR_MODEL + TIMED + "train(0.02)"),
    }


def write_weights(folder: Path, side: int, classes: int) -> None:
    import jax

    from vit_jax import weights
    from vit_jax.data.specs import Preprocessing
    from vit_jax.models import Classifier, ModelSpec

    spec = ModelSpec(width=384, depth=2, mlp_dim=1536, num_heads=6, patch_size=min(side, 16))
    variables = jax.jit(Classifier(spec, classes).init)(jax.random.key(0), np.zeros((1, side, side, 3)))
    params, labels = jax.device_get(variables["params"]), tuple(map(str, range(classes)))
    params["head"]["kernel"] = np.random.default_rng(0).normal(0, 0.05, (384, classes)).astype(np.float32)
    weights.export(weights.Weights(spec, params, Preprocessing((side, side)), labels=labels), "hf", folder)


def write_images(folder: Path, numbers: range, side: int, classes: int) -> None:
    """Noise around a coarse pattern for each class. One in five of a class is for the test."""
    patterns = np.random.default_rng(0).normal(128, 20, (classes, 4, 4, 3))
    noise = np.random.default_rng(numbers.start + 1)
    for number in numbers:
        turn, label = divmod(number, classes)
        path = folder / ("train" if turn % 5 else "test") / str(label) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = noise.normal(patterns[label], 30).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).resize((2 * side, 2 * side)).save(path)


class Cost(NamedTuple):
    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.gigabytes:.2f} GB"


def run(program: str, folder: Path) -> Cost:
    if program.startswith("vit-jax "):
        arguments = ["-m", "vit_jax", *shlex.split(program)[1:]]
    elif TIMED in program:
        timed = program.replace(TIMED, "\nimport time\nstarted = time.perf_counter()\n")
        arguments = ["-c", timed + "\nprint(time.perf_counter() - started, file=open('seconds', 'w'))"]
    else:
        arguments = ["-c", program]
    environment = os.environ | {"VIT_JAX_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    with open(folder / "log", "w") as log:
        started = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=environment, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(child.pid, 0)
    seconds, child.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{program}\nfailed:\n{(folder / 'log').read_text()[-3000:]}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(float((folder / "seconds").read_text()) if TIMED in program else seconds, peak / 1e9)


def measure(inputs: Path, *programs: str | None) -> Cost:
    """The cost of the last."""
    with tempfile.TemporaryDirectory(dir=inputs) as folder:
        return [run(program, Path(folder)) for program in programs if program][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(cases(0))}")
    parser.add_argument("--images", type=int, nargs="+", default=[50, 1000], help="5 a class at least")
    parser.add_argument("--side", type=int, default=64, help="of the model's input; the files' is twice that")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--alone", action="store_true", help="run only vit-jax")
    args = parser.parse_args()
    table, sizes, rows = cases(args.side), sorted(args.images), []
    if unknown := set(args.names) - set(table):
        parser.error(f"there is no row {min(unknown)}")
    with tempfile.TemporaryDirectory() as name:
        inputs = Path(name)
        with multiprocessing.Pool(1) as pool:  # Elsewhere, since a child starts with its parent's peak.
            pool.apply(write_weights, (inputs / "weights", args.side, args.classes))
        for written, count in zip([0, *sizes], sizes, strict=False):
            write_images(inputs / "images", range(written, count), args.side, args.classes)
            for what in args.names or table:
                case = table[what]
                if written and not case.reads_images:
                    continue
                ours = measure(inputs, case.before, case.ours)
                theirs = measure(inputs, case.theirs) if case.theirs and not args.alone else None
                ratio = ours.seconds / theirs.seconds if theirs else 0
                images = f"{count:,}" if case.reads_images else ""
                line = f"| {what} | {images} | {ours} | {theirs or ''} | {f'{ratio:.2f}' if ratio else ''} |"
                print(line, file=sys.stderr, flush=True)
                rows.append((ratio, ours.seconds, line))
    print("| What | Images | vit-jax | Instead | Ratio of times |\n|---|--:|--:|--:|--:|")
    print(*(line for *_, line in sorted(rows, reverse=True)), sep="\n")


if __name__ == "__main__":
    main()
