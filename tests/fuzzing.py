"""Seeded mutations of valid files, for the parsers that we wrote. Each input is a function of its number.

For a longer run than the suite's: python -m tests.fuzzing COUNT [FIRST] [KIND ...]
"""

import argparse
import collections
import gzip
import io
import json
import logging
import pickle
import pickletools
import random
import re
import signal
import struct
import sys
import tarfile
import tempfile
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from tests import capped
from vit_jax import data, storage
from vit_jax.data.sources.packed import archives, index, inventory, parquet
from vit_jax.data.specs import SourceSpec
from vit_jax.errors import UserError
from vit_jax.weights import statements
from vit_jax.weights.files import containers, leftovers
from vit_jax.weights.files.tensors import Tensors

NUMBERS = [0, 1, -1, 2, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 10**12, 2**63 - 1, -(2**63), 10**30]
VALUES = [*NUMBERS, None, True, 0.5, float("nan"), "", "0", "\ud800", "cpu", b"x", (), (1,), [], [[]], {}]


def zipped(members, method=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return buffer.getvalue()


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def tarred(members, **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", **options) as tar:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def npy_with(header, body=b""):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header) + 1) + header.encode() + b"\n" + body


def png(shade=0):
    Image.new("RGB", (4, 4), (shade, 0, 0)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_checkpoints(folder):
    """Apart from the fuzzing, because PyTorch takes much of the capped memory."""
    import safetensors.torch
    import torch

    shapes = {"patch_embed.proj.weight": (4, 3, 2, 2), "blocks.0.norm1.weight": (4,), "head.weight": (3, 4)}
    tensors = {name: torch.arange(float(np.prod(shape))).reshape(shape) for name, shape in shapes.items()}
    model = collections.OrderedDict(tensors, cls_token=torch.nn.Parameter(tensors["head.weight"][1:].T))
    extras = {
        "args": argparse.Namespace(arch="vit", mean=[0.5], classes={"a": 0}, betas=(0.9, 0.99)),
        "scores": [np.float32(1), {2}],
    }
    checkpoint = {"state_dict": model, "optimizer": {0: {"step": torch.tensor(1)}}, **extras}
    torch.save(checkpoint, Path(folder) / "zip.pth")
    torch.save(checkpoint, Path(folder) / "legacy.pth", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(tensors, Path(folder) / "model.safetensors")


# Mutations.


def damaged(rng, content):
    """Changes that know only where a zip's headers are."""
    content = bytearray(content)
    headers = [match.start() for match in re.finditer(rb"PK[\1\3\5\6]", content)]
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.choice(headers) + rng.randrange(46) if headers and rng.random() < 0.6 else None
        at = rng.randrange(len(content) + 1) if at is None else at
        size = rng.choice([1, 2, 4, 8])
        match rng.randrange(8):
            case 0:
                del content[at:]
            case 1:
                del content[at : at + size]
            case 2 | 3 | 4:
                content[at : at + size] = (rng.choice(NUMBERS) % 256**size).to_bytes(size, "little")
            case _:
                content[at : at + 1] = rng.randbytes(1)
    return bytes(content)


def edited(rng, parts, new):
    """A list with some parts removed, repeated, moved, or replaced by `new()`."""
    parts = list(parts)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(parts) + 1)
        match rng.randrange(7):
            case 0:
                del parts[at : at + rng.choice([1, 1, 3, 1000])]
            case 1:
                parts[at:at] = parts[at : at + rng.randint(1, 4)] * rng.choice([1, 1, 3, 30, 3000])
            case 2:
                parts[at : at + 1] = rng.sample(parts, min(1, len(parts)))
            case 3:
                parts.insert(at, new())
            case _:
                parts[at : at + 1] = [new()]
    return parts


def mutated_pickle(rng, content):
    """Whole instructions. Most changes swap one value for another, so that the rest still parses."""
    steps = list(pickletools.genops(content))
    ends = [*(start for _, _, start in steps[1:]), steps[-1][2] + 1]
    parts = [content[start:end] for (_, _, start), end in zip(steps, ends, strict=True)]

    def value():
        if rng.random() < 0.2:
            return pickle.BINGET + bytes([rng.randrange(60)])
        return pickletools.optimize(pickle.dumps(rng.choice(VALUES), 3))[2:-1]

    def instruction():
        opcode = rng.choice(pickletools.opcodes)
        size = {-2: 1, -3: 4, -4: 4, -5: 8}.get(opcode.arg.n, opcode.arg.n) if opcode.arg else 0
        number = rng.choice(NUMBERS)
        argument = b"%d\n" % number if size < 0 else (number % 256**size).to_bytes(size, "little")
        return opcode.code.encode("latin-1") + argument

    if rng.random() < 0.6:
        values = [at for at, (step, *_) in enumerate(steps) if not step.stack_before and step.stack_after]
        parts[rng.choice(values)] = value()
    else:
        parts = edited(rng, parts, lambda: rng.choice([value, instruction])())
    return b"".join(parts) + content[ends[-1] :]


def mutated_json(rng, value):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        value[key] = mutated_json(rng, value[key])
        return value
    return rng.choice([each for each in VALUES if not isinstance(each, bytes)])


_TYPES = ["u1", "?", "i1", ">i8", "u8", "f2", "f8", "c8", "U3", "S3", "V2", "M8[s]", "m8[s]", "u1,u1", "g"]


def mutated_array(rng, content):
    """Either its header alone, or a valid array of another type, shape or contents."""
    array = np.load(io.BytesIO(content))
    if rng.random() < 0.3:
        header = dict(descr=array.dtype.str, fortran_order=False, shape=array.shape)
        shape = tuple(edited(rng, array.shape, lambda: rng.choice(VALUES)))[:40]
        header |= rng.choice([{"shape": shape}, {"descr": rng.choice([*_TYPES, "O", "U0", *VALUES])}])
        words = re.findall(r"\w+|.", ascii(header))
        words = edited(rng, words, lambda: rng.choice("(['-,\\\n")) if rng.random() < 0.3 else words
        return npy_with("".join(words)[:60_000], array.tobytes())
    shape = edited(rng, array.shape, lambda: rng.choice([0, 1, 2, 3, 5]))[:5]
    shape = array.shape if rng.random() < 0.5 else shape
    kind = np.dtype(rng.choice(_TYPES))
    if rng.random() < 0.5 or kind.kind in "VMmU":
        size = int(np.prod(shape)) * kind.itemsize
        return npy(
            np.frombuffer(rng.randbytes(size) if kind.kind != "U" else bytes(size), kind).reshape(shape)
        )
    odd = np.array([rng.choice([0, 1, 1, 2, -1, 0.5, np.nan, np.inf, 1e7]) for _ in range(3)])
    return npy(np.resize(odd, shape).astype(kind))


def mutated_zip(rng, content, change):
    members = unzipped(content)
    name = rng.choice(list(members))
    match rng.randrange(8):
        case 0:
            del members[name]
        case 1:
            members[name] = damaged(rng, members[name])
        case 2:
            members[rng.choice(["x_val.npy", "y.npy", "labels", "a/data.pkl", "classes.npy"])] = members[name]
        case _:
            name = next((each for each in members if each.endswith(".pkl")), name)
            members[name] = change(rng, members[name])
    return zipped(members, rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))


_WORDS = [
    *",;\t|\n\r\"' #[](){}:\\/.\0-+&",
    *("\ufeff", "\udcff", "é", "²", "٣", "nan", "1e999", "1.0e+09", "9" * 5000, "train", "test", "label"),
    *("image", "split", "is_valid", "0.png", "../", "~x/", "\\x", "\\N{", "\\ud800", "\\u0000", "null", "-1"),
    *("0", "1", "yes", "[]", " " * 20_000, '<?xml encoding="rot13"?>', "x" * 300),
]
_KEYS = {
    "label_key": ["label", "2", "cat,dog", "image"],
    "image_key": ["image", "1", "2", "label"],
    "split_key": ["split", "none", "2", "label"],
    "label_separator": ["space", "none", ";"],
    "multi_label": [True, False],
    "unlabelled": ["skip", "keep"],
    "layout": ["plain"],
}


def _tables():
    rows = [(f"{i}.png", ["cat", "dog"][i % 2], ["train", "train", "test"][i % 3]) for i in range(6)]
    records = [{"image": image, "label": [label], "split": split} for image, label, split in rows]

    def lines(header, line):
        return header + "".join(line.format(*row, i, i % 2, 1 - i % 2) + "\n" for i, row in enumerate(rows))

    return [
        ("t.csv", lines("image,label,split\n", "{0},{1},{2}")),
        ("t.csv", lines("id;cat;dog;is_valid\n", "{3};{4};{5};{4}")),
        ("t.csv", lines("image,labels\n", "{0},\"['{1}', 'a {4}']\"")),
        ("t.tsv", lines("", "{0}\t{1} {2}")),
        ("t.txt", lines("", "{0} {4}")),
        ("t.txt", lines("6\ncat dog\n", "{0} {4} {5}")),
        ("t.jsonl", "\n".join(map(json.dumps, records))),
        ("t.json", json.dumps(records, indent=1)),
    ]


# Readers. Each gives what it has read, in a form that can be compared.


def read_weights(path):
    with containers.listed(path, path.name) as listing:
        arrays = {name: x.read() for name, x in listing.tensors.items() if not name.startswith("optimizer.")}
        statements.of_entries(path.name, leftovers.entries(listing, "state_dict.", ["state_dict."], ()), {})
    tensors = Tensors(path.name, arrays)
    return {name: tensors.take(name, array.shape).tobytes() for name, array in tensors.arrays.copy().items()}


def read_source(path, **keys):
    source = data.open_source(SourceSpec(source=str(path), holdout=0, **keys))
    found = {}
    for role, split in source.splits.items():
        assert split.labels().min() >= -1 and split.labels().max() < max(source.num_classes, 1)
        picture = split.store.picture(next(iter(split.examples())).content)
        found[role] = split.labels().tolist(), np.asarray(picture).tobytes()
    return found


def read_pack(path):
    pack, spool = inventory.alone(storage.as_path(path)), storage.as_path(path.with_name("spool"))
    if pack.is_parquet:
        return parquet.Table(pack, index.Keys()).read(spool).names
    return archives.read_webdataset(pack, index.Keys(), spool).names


class Fuzzer:
    """Each kind's method makes one input and reads it."""

    KINDS = ("torch_zip", "torch_legacy", "safetensors", "npz_weights", "npz_data", "table", "pack")

    def __init__(self, folder):
        self.folder = Path(folder)
        (self.folder / "photos").mkdir(exist_ok=True)
        for number in range(6):
            (self.folder / f"photos/{number}.png").write_bytes(png(number))

    def put(self, name, content):
        (self.folder / name).write_bytes(content)
        return self.folder / name

    def _zip(self, rng, name, content, change, read):
        if rng.random() < 0.7:
            return read(self.put(name, mutated_zip(rng, content, change)))
        # Members have checksums, so whatever is read from a damaged file must be what was saved.
        saved, found = read(self.put(name, content)), read(self.put(name, damaged(rng, content)))
        assert all(value in saved.values() for value in found.values())

    def torch_zip(self, rng):
        self._zip(rng, "input", (self.folder / "zip.pth").read_bytes(), mutated_pickle, read_weights)

    def torch_legacy(self, rng):
        file = io.BytesIO(content := (self.folder / "legacy.pth").read_bytes())
        for _ in range(rng.choice([1, 2, 3, 3, 3, 3, 3, 4])):
            list(pickletools.genops(file))
        change = rng.choice([mutated_pickle, mutated_pickle, damaged])
        read_weights(self.put("input", content[: file.tell()] + change(rng, content[file.tell() :])))

    def safetensors(self, rng):
        content = (self.folder / "model.safetensors").read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        header = json.dumps(mutated_json(rng, json.loads(content[8:end]))).encode()
        header = header.replace(b"F32", rng.choice([b"F32", b"F32", b"I32", b"U32", b"C64", b"F8_E4M3"]))
        rewritten = struct.pack("<Q", len(header)) + header + content[end:]
        read_weights(self.put("input", rng.choice([rewritten, rewritten, damaged(rng, content)])))

    def npz_weights(self, rng):
        shapes = {"embedding/kernel": (2, 2, 3, 4), "Transformer/norm/scale": (4,), "head/kernel": (4, 3)}
        members = {f"{name}.npy": npy(np.ones(shape, np.float32)) for name, shape in shapes.items()}
        self._zip(rng, "input", zipped(members, rng.choice([0, 8])), mutated_array, read_weights)

    def npz_data(self, rng):
        pixels = np.arange(6 * 25, dtype=np.uint8).reshape(6, 5, 5)
        labels = rng.choice([np.arange(6) % 2, np.eye(2)[np.arange(6) % 2], np.array(["a", "b"] * 3)])
        arrays = dict(x_train=pixels, y_train=labels, class_names=np.array(["a", "b"]))
        arrays |= rng.choice([{}, dict(x_test=pixels, y_test=labels)])
        content = zipped({f"{name}.npy": npy(x) for name, x in arrays.items()}, rng.choice([0, 8]))
        self._zip(rng, "input.npz", content, mutated_array, read_source)

    def table(self, rng):
        name, text = rng.choice(_tables())
        if name == "t.json" and rng.random() < 0.7:
            text = json.dumps(mutated_json(rng, json.loads(text)))
        else:
            parts = text.splitlines(True) if rng.random() < 0.2 else re.findall(r"\w+|\W", text)
            text = "".join(edited(rng, parts, lambda: rng.choice(_WORDS)))
        encoding = rng.choice([*["utf-8"] * 8, "utf-16"])
        path = self.put(f"photos/{name}", text.encode(encoding, "surrogatepass"))
        read_source(path, **{key: rng.choice(_KEYS[key]) for key in _KEYS if rng.random() < 0.08})

    def pack(self, rng):
        import pyarrow.parquet

        note = json.dumps(mutated_json(rng, {"label": 1, "filename": "a.png"})).encode()
        members = {
            "a.png": png(),
            "a.json": note,
            f"{'é' * 60}.png": png(),
            "b.tar": tarred({"c.png": png()}),
        }
        name = rng.choice(["p.zip", "p.tar", "p.tgz", "p.parquet"])
        if name == "p.parquet":
            described = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["a", "b"]}}}}
            metadata = {"huggingface": json.dumps(mutated_json(rng, described))} if rng.random() < 0.3 else {}
            table = pyarrow.table(
                {"image": [{"bytes": png(), "path": "a"}] * 2, "label": [0, 1]}, metadata=metadata
            )
            pyarrow.parquet.write_table(table, buffer := io.BytesIO())
            content = buffer.getvalue()
        else:
            content = zipped(members, rng.choice([0, 8, 12, 14])) if name == "p.zip" else tarred(members)
        content = gzip.compress(content, mtime=0) if name == "p.tgz" else content
        read_pack(self.put(name, damaged(rng, content) if rng.random() < 0.8 else content))


def run(folder, count, first=0, *kinds):
    """By kind: how many inputs were read and refused, and the first input with each other outcome."""
    logging.disable()
    warnings.simplefilter("ignore")
    fuzzer, found = Fuzzer(folder), {}
    for kind in kinds or Fuzzer.KINDS:
        tally = found[kind] = {"read": 0, "refused": 0, "faults": {}}
        for number in range(int(first), int(first) + int(count)):
            try:
                with capped.within(10, signal.ITIMER_PROF):
                    getattr(fuzzer, kind)(random.Random(f"{kind}/{number}"))
                tally["read"] += 1
            except UserError:
                tally["refused"] += 1
            except (Exception, capped.TooSlow) as error:
                frames = traceback.extract_tb(error.__traceback__)
                last = ([each for each in frames if "/vit_jax/" in each.filename] or frames)[-1]
                where = f"{type(error).__name__} in {Path(last.filename).name}:{last.lineno}"
                tally["faults"].setdefault(where, f"input {number}: {ascii(str(error))[:200]}")
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoints(scratch)
        print(json.dumps(capped.call("tests.fuzzing", "run", scratch, *sys.argv[1:]), indent=1))
