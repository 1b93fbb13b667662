"""Small files in the layouts that ImageNet comes in, and a reader for what `data prepare` makes of them."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import scipy.io
from PIL import Image

from tests.data.samples import encoded, photo

# In the order of their ILSVRC2012_IDs, from 1: the first four of the real devkit.
BY_DEVKIT_ID = ("n02119789", "n02100735", "n02110185", "n02096294")
WNIDS = sorted(BY_DEVKIT_ID)


def tar(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, format=tarfile.GNU_FORMAT) as archive:
        for name, content in files.items() if isinstance(files, dict) else files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def jpeg(seed):
    return encoded(photo(seed))


def imagenet(wnids=WNIDS, per_class=3, validation=6):
    """Each split's {file name: (content, label)}, sorted by class, with the oddities of the real set."""
    train = {
        f"{wnid}_{i}.JPEG": (jpeg(label * per_class + i), label)
        for label, wnid in enumerate(wnids)
        for i in range(per_class)
    }
    turned = Image.Exif()
    turned[0x0112] = 6
    odd = (
        encoded(photo(0).convert("RGBA"), "PNG"),
        encoded(photo(1).convert("CMYK"), quality=95),
        encoded(photo(2).convert("L")),
        encoded(photo(3), exif=turned),
    )
    train.update({name: (content, train[name][1]) for name, content in zip(train, odd, strict=False)})
    held = {
        f"ILSVRC2012_val_{i + 1:08}.JPEG": (jpeg(9000 + i), 3 * i % len(wnids)) for i in range(validation)
    }
    return {"train": train, "validation": held}


def devkit(by_id, truth):
    """meta.mat's `synsets` lists the classes, and then WordNet's inner nodes."""
    fields = "ILSVRC2012_ID WNID words gloss num_children children wordnet_height num_train_images".split()  # noqa: SIM905
    rows = [(i, wnid, "a, b", "a gloss", 0, np.empty((1, 0)), 0, 1300) for i, wnid in enumerate(by_id, 1)]
    rows.append((len(rows) + 1, "n00001740", "entity", "a gloss", 2, np.array([[1, 2]]), 19, 0))
    meta = io.BytesIO()
    scipy.io.savemat(meta, {"synsets": np.array(rows, [(field, object) for field in fields])[:, None]})
    lines = "".join(f"{by_id.index(wnid) + 1}\n" for wnid in truth)
    files = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": lines.encode()}
    return tar({f"ILSVRC2012_devkit_t12/data/{name}": content for name, content in files.items()}, "w:gz")


def official(splits, by_id=BY_DEVKIT_ID):
    wnids = sorted(by_id)
    classes = {wnid: {} for wnid in by_id}
    for name, (content, label) in splits["train"].items():
        classes[wnids[label]][name] = content
    held = splits["validation"]
    return {
        "ILSVRC2012_img_train.tar": tar({f"{wnid}.tar": tar(files) for wnid, files in classes.items()}),
        "ILSVRC2012_img_val.tar": tar({name: held[name][0] for name in reversed(held)}),
        "ILSVRC2012_devkit_t12.tar.gz": devkit(by_id, [wnids[label] for _, label in held.values()]),
    }


def parquet(columns, options=None, **features):
    """`features` are as Hugging Face's `datasets` describes them."""
    table = pyarrow.table(columns)
    if features:
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(table, buffer, **options or {"row_group_size": 4})
    return buffer.getvalue()


def class_label(names):
    return {"names": list(names), "_type": "ClassLabel"}


def _parts(examples, count):
    items = list(examples.items())
    return [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]


def hub(splits, names=WNIDS, shards=3, **options):
    files = {"README.md": b"# ImageNet"}
    for split, examples in {**splits, "test": {"ILSVRC2012_test_00000001.JPEG": (jpeg(0), -1)}}.items():
        parts = _parts(examples, shards if split == "train" else 1)
        for number, part in enumerate(parts):
            columns = {
                "image": [{"bytes": content, "path": name} for name, (content, _) in part],
                "label": [label for _, (_, label) in part],
            }
            content = parquet(columns, options, image={"_type": "Image"}, label=class_label(names))
            files[f"data/{split}-{number:05}-of-{len(parts):05}.parquet"] = content
    return files


def webdataset(splits, shards=3, suffix=".tar"):
    files, info = {}, {}
    for split, examples in splits.items():
        lengths = {}
        for number, part in enumerate(_parts(examples, shards if split == "train" else 1)):
            members = {}
            for name, (content, label) in part:
                key = name.removesuffix(".JPEG")
                members[f"{key}.cls"], members[f"{key}.jpg"] = str(label).encode(), content
                members[f"{key}.json"] = json.dumps({"label": label, "filename": name}).encode()
            shard = f"imagenet1k-{split}-{number:0{4 if split == 'train' else 2}}{suffix}"
            files[shard], lengths[shard] = tar(members, "w" if suffix == ".tar" else "w:gz"), len(part)
        info[split] = {"name": split, "filenames": [*lengths], "shard_lengths": [*lengths.values()]}
    return {**files, "_info.json": json.dumps({"splits": info}).encode()}


def records(folder, split):
    """(file name, content, labels) of each record, in stored order."""
    from array_record.python.array_record_module import ArrayRecordReader
    from tensorflow_datasets.proto import tf_example_pb2

    found = []
    for path in sorted(Path(folder).glob(f"*-{split}.array_record-*")):
        reader = ArrayRecordReader(str(path))
        for record in reader.read_all():
            fields = tf_example_pb2.Example.FromString(record).features.feature
            name, content = (fields[key].bytes_list.value[0] for key in ("file_name", "image"))
            found.append((name.decode(), content, list(fields["label"].int64_list.value)))
        reader.close()
    return found
