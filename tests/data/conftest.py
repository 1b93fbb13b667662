import io

import numpy as np
import pytest

from tests.data.samples import encoded, photo, write_photos, write_tfds
from vit_jax.data.libraries import tensorflow_datasets
from vit_jax.data.sources.tfds import records


@pytest.fixture(autouse=True)
def scan_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIT_JAX_CACHE", str(tmp_path / ".cache"))


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """The same 20 training and 7 test pictures, in three classes, as every kind of source."""
    root = tmp_path_factory.mktemp("stored")
    seeds = {"train": range(20), "test": range(20, 27)}
    write_photos(root / "folder", [f"{split}/{i % 3}/{i}.jpg" for split in seeds for i in seeds[split]])
    arrays = {f"x_{split}": np.stack([photo(i, 16, 16) for i in ids]) for split, ids in seeds.items()}
    np.savez(
        root / "arrays.npz", **arrays, **{f"y_{split}": np.array(ids) % 3 for split, ids in seeds.items()}
    )
    kinds = tensorflow_datasets().features
    for file_format in ("tfrecord", "array_record"):
        splits = {
            split: [
                {
                    "image": io.BytesIO(encoded(photo(i), "JPEG" if i % 4 else "PNG")),
                    "label": i % 3,
                    "seed": i,
                }
                for i in ids
            ]
            for split, ids in seeds.items()
        }
        features = {
            "image": kinds.Image(),
            "label": kinds.ClassLabel(names=["a", "b", "c"]),
            "seed": np.int64,
        }
        write_tfds(root, f"as_{file_format}", features, splits, file_format)
    return root


@pytest.fixture
def locations(stored, monkeypatch):
    """The source for a kind. "stream" is TFRecord too large to hold in memory."""

    def location(kind):
        if kind == "stream":
            monkeypatch.setattr(records, "IN_MEMORY_BYTES", 0)
        names = {"folder": "folder", "npz": "arrays.npz", "array_record": "as_array_record"}
        return stored / names.get(kind, "as_tfrecord")

    return location
