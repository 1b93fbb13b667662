"""What is too large, too deep or endless is refused. These inputs share one process with capped memory."""

import contextlib
import gzip
import io
import json
import os
import re
import shlex
import socket
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import vit_jax
from tests import capped, fuzzing, runs
from tests.fuzzing import npy, npy_with, png, tarred, zipped
from vit_jax import UserError, cli, experiment, limits
from vit_jax.data.sources.packed import index
from vit_jax.settings import sweep_format
from vit_jax.weights.files import containers, torch_pickle

DEEP = "[" * 100_000 + "]" * 100_000
TINY = " ".join(runs.tiny_flags())
TRAIN = f"train {TINY} --workdir=run"
FIT = "fit --weights=model.npz --data=photos --workdir=fit"
EVAL = "eval --weights=model.npz --data=photos"
HUGE_SOURCE = "--config.data.source=synthetic --config.data.num_examples=1e12"
MEMORY, NESTING, PIPE = r"needs at least .* limit on this machine is 4.0 GiB", "100 levels", "is a pipe"

# A command or a function, and what its refusal says.
REFUSED = {
    # Keys.
    f"{TRAIN} --config.batch_size=1000000000": "batch_size: .* images in a batch",
    f"{TRAIN} --config.evaluators.batch_size=1000000000": "images in a batch",
    f"{TRAIN} --config.image_size=1000000": "image_size: .* pixels",
    f"{TRAIN} --config.augment.size=8x1000000": "augment.size: .* pixels",
    f"{TRAIN} --config.image_size=8192": "tokens",
    f"{TRAIN} --config.model.depth=100000": "model.depth: .* layers",
    f"{TRAIN} --config.model.width=1000000000 --config.model.num_heads=7": "model.width: .* units",
    f"{TRAIN} --config.model.mlp_dim=1000000000": "model.mlp_dim: .* units",
    f"{TRAIN} --config.model.num_heads=1000000000": "does not divide",
    f"{TRAIN} --config.model.position_grid=10000,10000": "tokens",
    f"{TRAIN} --config.model.name=R300002x1": "model.units: .* layers",
    f"{TRAIN} --config.model.name=R50x100000": "units in a layer",
    f"{TRAIN} --config.data.source=synthetic --config.data.num_classes=1000000000": "classes",
    f"{TRAIN} --config.objective.name=mae --config.objective.decoder_depth=100000": "layers",
    f"{TRAIN} --config.objective.name=dino --config.objective.local_views=100000": "repeats",
    f"{TRAIN} '--config.schedule.phases=0.5 image_size=1000000'": "pixels",
    "plan --config=pretrain --tpu=v4-8 --config.model.depth=100000": "layers",
    "benchmark --config.batch_size=1000000000": "images in a batch",
    f"{FIT} --config.batch_size=2000000000": "images in a batch",
    f"{FIT} --config.image_size=1000000": "pixels",
    f"{EVAL} --config.batch_size=2000000000": "images in a batch",
    f"{EVAL} --protocol=fewshot --seeds=1000000000": "repeats",
    "predict --weights=model.npz --image_size=1000000 photos": "pixels",
    "embed --weights=model.npz --image_size=16000 --out=features.npz photos": "tokens",
    "create_model": "layers",
    "new_head": "classes",
    "many_phases": "schedule.phases: .* repeats",
    # Within the limits of the keys, but not of the memory.
    f"{TRAIN} --config.model.width=1000000": f"Holding the model.*{MEMORY}",
    f"{TRAIN} --config.image_size=512 --config.model.depth=2": f"The train step.*{MEMORY}",
    f"{TRAIN} --config.image_size=1024 --config.model.position=relative": f"relative {MEMORY}",
    f"{TRAIN} --config.augment.crop=pad --config.augment.padding=16000": f"padded batch {MEMORY}",
    f"{TRAIN} {HUGE_SOURCE} --config.data.sampling=balanced": f"examples {MEMORY}",
    "data check synthetic --config.data.num_examples=1e12": f"examples {MEMORY}",
    f"benchmark {TINY} --config.model.width=1000000": MEMORY,
    f"{FIT} --config.batch_size=4000000": f"Reading batches.*{MEMORY}",
    f"{FIT} --config.image_size=1024": f"Running the model.*{MEMORY}",
    f"{EVAL} --config.image_size=1024": f"Running the model.*{MEMORY}",
    "predict --weights=model.npz --image_size=1024 photos": f"Running the model.*{MEMORY}",
    # Sweeps.
    "sweep --config=grid.py --workdir=sweep": "grid: 10,000,000 .* settings",
    "sweep --config=seeds.py --workdir=sweep": "runs in a sweep",
    "many_draws": "draws: .* settings",
    "long_zip": "settings",
    # Nesting.
    "data check deep.json": NESTING,
    "data check deep.jsonl": NESTING,
    "data prepare deep.tar --out=out": NESTING,
    "data prepare tars.tar --out=out": NESTING,
    "train --config=deep_config.json --workdir=run": NESTING,
    "predict --weights=deep_hf photos": NESTING,
    "predict --weights=deep.safetensors photos": "damaged",
    "predict --weights=deep_note.npz photos": "damaged vit_jax_export",
    "predict --weights=deep_lists.pth photos": NESTING,
    "predict --weights=deep_key.pth photos": NESTING,
    "predict --weights=doubling_key.pth photos": NESTING,
    "predict --weights=shared_lists.pth photos": NESTING,
    "deep_text": "preprocess.mean must be a list",
    "deep_signs": "preprocess.mean must be a list",
    "deep_value": NESTING,
    # Files that state more than they hold, or that expand.
    "data prepare large.zip --out=out": "bytes in an image file",
    "data prepare large.tgz --out=out": "bytes in an image file",
    "data prepare long_name.tgz --out=out": "damaged",
    "data prepare large_label.zip --out=out": "bytes in a label file",
    "data prepare levels.parquet --out=out": "damaged",
    "data check large.csv": MEMORY,
    "data check ragged.csv": "widest row",
    "data check ragged.jsonl": "widest row",
    "data check large_header.npz": "its header states",
    "data check large.npz": MEMORY,
    "predict --weights=large.npz photos": MEMORY,
    "predict --weights=large.safetensors photos": MEMORY,
    "predict --weights=large.pth photos": MEMORY,
    "predict --weights=large_memo.pth photos": "damaged",
    "predict --weights=large_frame.pth photos": "longer than the file",
    "predict --weights=large_bytes.pth photos": "damaged",
    "predict --weights=no_strides.pth photos": "more numbers than are stored",
    "predict --weights=many_blocks.npz photos": "layers",
    "large_image": "1,000,000,000 bytes",
    # Pipes, devices and sockets.
    f"{TRAIN} --config.data.source=with_pipe": f"camera.png {PIPE}",
    f"{TRAIN} --config.data.exclude=pipe.csv": PIPE,
    "data check pipe.csv": PIPE,
    "data check zero.csv": PIPE,
    "data check socket.csv": PIPE,
    "data check pipe.npz": PIPE,
    "data prepare pipe.tar --out=out": PIPE,
    "data prepare pipe.parquet --out=out": PIPE,
    "train --config=pipe.json --workdir=run": PIPE,
    "train --config=pipe.py --workdir=run": PIPE,
    "predict --weights=pipe.npz photos": PIPE,
    "predict --weights=pipe.onnx photos": PIPE,
    "predict --weights=pipe_hf photos": PIPE,
    "pipe_in_a_list": PIPE,
}
ACCEPTED = [
    "data check with_pipe",
    "data check long_cells.jsonl",
    "coco_zip",
    "vit_22b",
    "predict --weights=model.npz photos",
]


def _vit_22b():
    """Planning and launching make no model, so this machine's memory is no limit to them."""
    shape = {"model.width": 6144, "model.mlp_dim": 24576, "model.num_heads": 48, "model.depth": 4}
    config = vit_jax.load_config("pretrain", shape | {"batch_size": 65536, "data.num_classes": 30_000})
    experiment.check(config)
    assert experiment.abstract_run(config).learner.abstract_state
    assert vit_jax.create_model("B/14", width=6144, mlp_dim=24576, num_heads=48, depth=48)


def _coco_zip():
    assert fuzzing.read_pack(Path("coco.zip").absolute()) == ["a.png"]


FUNCTIONS = {
    "create_model": lambda: vit_jax.create_model("B/16", depth=100_000),
    "new_head": lambda: vit_jax.load("model.npz").trainable(10**9),
    "many_phases": lambda: vit_jax.train(runs.tiny({"schedule.phases": ["0.00001"] * 10**5}), "run"),
    "many_draws": lambda: sweep_format.draws(10**9, {"seed": [0, 1]}),
    "long_zip": lambda: sweep_format.zipped({"seed": range(10**12)}),
    "deep_text": lambda: runs.tiny({"preprocess.mean": DEEP}),
    "deep_signs": lambda: runs.tiny({"preprocess.mean": "-" * 100_000 + "1"}),
    "deep_value": lambda: runs.tiny({"preprocess.mean": json.loads(DEEP[99_500:-99_500])}),
    "large_image": lambda: vit_jax.load("model.npz").predict("large.png"),
    "pipe_in_a_list": lambda: vit_jax.train(runs.tiny(), "run", data={"train": [("pipe.csv", 0)] * 16}),
    "vit_22b": _vit_22b,
    "coco_zip": _coco_zip,
}


def _stating(size, members, name):
    """A zip whose index gives one member this size."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for each, content in members.items():
            archive.writestr(each, content)
        archive.getinfo(name).file_size = size
    return buffer.getvalue()


def _tgz(name, size, kind=tarfile.REGTYPE):
    header = tarfile.TarInfo(name)
    header.size, header.type = size, kind
    return gzip.compress(header.tobuf(tarfile.GNU_FORMAT))


def _parquet_at_odds():
    """Its schema and a column's statistics disagree, on which Arrow may abort the process."""
    import pyarrow.parquet

    table = pyarrow.table({"image": [{"bytes": png(), "path": "a"}]})
    pyarrow.parquet.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue().replace(b"%\2\x18\4path", b"%\0\x18\4path")


def _pickles():
    def text(word):
        return b"X" + struct.pack("<I", len(word)) + word

    storage = b"(" + text(b"storage") + b"ctorch\nFloatStorage\n" + text(b"0") + b"tQ"
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"K\0I1000000\n2\x86K\0K\0\x86tR"
    return {
        "deep_lists": b"]" * 100_000 + b"a" * 99_999,
        "deep_key": b"})" + b"\x85" * 10**6 + b"Ns",
        "doubling_key": b"})" + b"2\x86" * 90 + b"Ns",
        "shared_lists": b"(" + b"(" + b"N" * 50_000 + b"l" + b"2" * 50_000 + b"l",
        "large_memo": b"}r\xff\xff\xff\xff",
        "large_bytes": b"\x8e" + struct.pack("<Q", 10**12),
        "no_strides": b"}"
        + b"".join(text(name) + tensor + b"s" for name in (b"conv1.weight", b"layer1.0.x")),
    }


def _write_inputs():
    from tests.weights import examples
    from vit_jax.weights import exporting

    exporting.export(
        examples.random_weights(examples.vit(depth=2), labels=("a", "b", "c")), "npz", "model.npz"
    )
    model, tars = fuzzing.unzipped(Path("model.npz").read_bytes()), tarred({"a.png": png()})
    for _ in range(110):
        tars = tarred({"a.tar": tars})
    header = "{'descr': 'u1', 'fortran_order': False, 'shape': (1000000000, 224, 224, 3)}"
    sweep = "from vit_jax.settings.sweep_format import *\ndef get_config(): return sweep('quickstart', {})"
    deep_header = f'{{"a": {DEEP}}}'.encode()
    long_cells = ["(" + " " * 200_000 + "x", " ".join(map(str, range(50_000))), "1 2"]
    files = {
        **{f"{top}/{'abc'[i % 3]}/{i}.png": png(i) for top in ("photos", "with_pipe") for i in range(15)},
        **{
            f"{name}.pth": zipped({"a/data.pkl": b"\x80\2" + steps + b".", "a/data/0": bytes(4)})
            for name, steps in _pickles().items()
        },
        "grid.py": sweep.format("grid({f'args.key{i}': range(10) for i in range(7)})"),
        "seeds.py": sweep.format("seeds=range(10**12)"),
        "deep.json": DEEP,
        "deep.jsonl": f'{{"image": "photos/a/0.png", "label": {DEEP[99_500:-99_500]}}}',
        "deep.tar": tarred({"a.png": png(), "a.json": DEEP.encode()}),
        "tars.tar": tars,
        "deep_config.json": '{"a":' * 500 + "1" + "}" * 500,
        "deep_hf/config.json": DEEP,
        "deep.safetensors": struct.pack("<Q", len(deep_header)) + deep_header,
        "deep_note.npz": zipped(model | {"vit_jax_export.npy": npy(np.frombuffer(DEEP.encode(), "u1"))}),
        "many_blocks.npz": zipped({k.replace("block_1/", "block_99999999/"): x for k, x in model.items()}),
        "large.zip": _stating(2**30, {"a/a.png": png()}, "a/a.png"),
        "large.tgz": _tgz("a/a.png", 5 * 10**9),
        "long_name.tgz": _tgz("name", 5 * 10**9, tarfile.GNUTYPE_LONGNAME),
        "large_label.zip": _stating(10**8, {"a.png": png(), "a.json": "{}"}, "a.json"),
        "coco.zip": _stating(10**10, {"a.png": png(), "instances.json": "{"}, "instances.json"),
        "ragged.csv": "photos/a/0.png,a\n" * 5000 + "photos/b/1.png" + ",b" * 10**6,
        "ragged.jsonl": "".join(f'{{"image": "photos/a/0.png", "{i}": 1}}\n' for i in range(30_000)),
        "long_cells.jsonl": "\n".join(
            json.dumps({"image": f"photos/a/{3 * i}.png", "labels": cell})
            for i, cell in enumerate(long_cells)
        ),
        "large_header.npz": zipped({"x.npy": npy_with(header), "y.npy": npy(np.zeros(4))}),
        "large.npz": _stating(10**10, {"x.npy": b""}, "x.npy"),
        "large.pth": _stating(10**10, {"a/data.pkl": b""}, "a/data.pkl"),
        "large_frame.pth": torch_pickle.LEGACY_START + b".\x95" + struct.pack("<Q", 10**12) + b"N." * 4,
        "levels.parquet": _parquet_at_odds(),
        "large.safetensors": b"\2\0\0\0\0\0\0\0{}",
        "large.csv": "",
        "large.png": png(),
    }
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    for name in ("large.safetensors", "large.csv", "large.png"):
        os.truncate(name, 5 * 10**9)  # A hole, which takes no disk.
    os.mkdir("pipe_hf")
    pipes = (f"pipe.{suffix}" for suffix in ("csv", "npz", "tar", "parquet", "json", "py", "onnx"))
    for name in (*pipes, "with_pipe/a/camera.png", "pipe_hf/config.json"):
        os.mkfifo(name)
    os.symlink("/dev/zero", "zero.csv")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket.csv")


def _outcome(case):
    said = io.StringIO()
    try:
        with capped.within(120), contextlib.redirect_stderr(said):
            status = FUNCTIONS[case]() or 0 if case in FUNCTIONS else cli.main(shlex.split(case))
    except UserError as error:
        return 2, str(error)
    except (Exception, capped.TooSlow) as error:
        return 1, repr(error)[:1000]
    return status, said.getvalue().rpartition("vit-jax: error: ")[2]


def try_all(folder):
    os.chdir(folder)
    _write_inputs()
    return {case: _outcome(case) for case in (*REFUSED, *ACCEPTED)}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return capped.call("tests.test_limits", "try_all", tmp_path_factory.mktemp("limits"))


def _short(case):
    return case.replace(f" {TINY}", "")


@pytest.mark.parametrize("case", REFUSED, ids=_short)
def test_refused(outcomes, case):
    status, said = outcomes[case]
    assert status == 2 and re.search(REFUSED[case], said) and len(said) < 1000, said[:1000]


@pytest.mark.parametrize("case", ACCEPTED, ids=_short)
def test_accepted(outcomes, case):
    status, said = outcomes[case]
    assert status == 0, said


def test_the_page_has_every_limit():
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text()
    rows = {what.lower(): most for what, most in re.findall(r"(?m)^\| (.+?) \| ([\d,]+) \|", page)}
    defined = [each for each in vars(limits).values() if isinstance(each, limits.Limit)]
    assert rows == {each.what.lower(): f"{each.most:,}" for each in defined}


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/job/step\n", {"job/memory.max": "1000\n", "job/step/memory.max": "max\n"}),
        ("0::/\n", {"memory.max": "1000\n"}),
        ("5:cpu:/other\n4:memory:/docker/abc\n0::/\n", {"memory/memory.limit_in_bytes": "1000\n"}),
    ],
    ids=["a job's parent", "a container", "version 1"],
)
def test_a_cgroup_limits_the_memory(tmp_path, listing, files):
    for name, text in {"listing": listing, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits._cgroup_limits(str(tmp_path / "listing"), str(tmp_path)) == [1000]


@pytest.mark.usefixtures("one_device")
def test_a_microbatch_cures_a_step_that_is_too_large(tmp_path, monkeypatch):
    large = runs.tiny({"evaluators.batch_size": 16}, batch_size=256, total_steps=1)
    monkeypatch.setattr(limits, "memory", lambda: 400_000)
    with pytest.raises(UserError, match=r"The train step.* set microbatch_size"):
        vit_jax.train(large, tmp_path)
    large.microbatch_size = 16
    assert vit_jax.train(large, tmp_path)["step"] == 1


def test_large_images_of_an_archive_are_not_all_read_ahead(monkeypatch):
    monkeypatch.setattr(index, "_STRETCH_BYTES", 3 * len(png()))
    read = []
    images = (read.append(i) or index.Found(str(i), png()) for i in range(20))
    ahead = [(image.name, len(read) - int(image.name)) for image, *_ in index._checked(images)]
    assert [name for name, _ in ahead] == list(map(str, range(20)))
    assert max(count for _, count in ahead) == 3


def test_a_parquet_file_is_read_in_parts_that_fit_the_limit(tmp_path, monkeypatch):
    import pyarrow.parquet

    monkeypatch.setattr(limits, "IMAGE_BYTES", limits.Limit(10_000, "bytes"))
    for sizes, is_read in (([9000] * 5, True), ([20_000], False), ([20_000, 0, 0, 0], False)):
        images = [png(i).ljust(size, b"\0") for i, size in enumerate(sizes)]
        pyarrow.parquet.write_table(
            pyarrow.table({"image": images}), tmp_path / "a.parquet", write_statistics=False
        )
        with contextlib.nullcontext() if is_read else pytest.raises(UserError, match="limit of 10,000"):
            assert len(fuzzing.read_pack(tmp_path / "a.parquet")) == len(sizes)


def test_views_of_one_storage_share_it(tmp_path):
    import torch

    torch.save(dict(zip("ab", torch.arange(8.0).reshape(2, 4), strict=True)), tmp_path / "a.pth")
    with containers.listed(tmp_path / "a.pth", "a.pth") as listing:
        tensors = {name: stored.read() for name, stored in listing.tensors.items()}
    assert tensors["a"].base is tensors["b"].base and tensors["b"].tolist() == [4, 5, 6, 7]
