"""Small pictures, folders and TFDS data sets for the tests."""

import contextlib
import io
import itertools
import re
import shlex

import numpy as np
from PIL import Image

import vit_jax
from vit_jax import data
from vit_jax.data.libraries import tensorflow_datasets


def photo(seed, width=48, height=40):
    """Smooth colour with some grain, different for each seed and with no symmetry."""
    random = np.random.RandomState(seed)
    coarse = Image.fromarray(random.randint(20, 236, (5, 6, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC), int)
    return Image.fromarray(np.clip(smooth + random.randint(-6, 7, smooth.shape), 0, 255).astype(np.uint8))


def encoded(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_photos(root, paths, first_seed=0):
    for seed, path in enumerate(paths, first_seed):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        photo(seed).save(root / path)
    return root


def write_tfds(data_dir, name, features, splits, file_format="tfrecord", shards=3, **info):
    """Builds a data set with TFDS's own writer. `splits` maps names to lists of examples."""
    tfds = tensorflow_datasets()

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features), **info)

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples(examples) for split, examples in splits.items()}

        def _generate_examples(self, examples):
            yield from enumerate(examples)

    Builder.name = name
    builder = Builder(data_dir=str(data_dir), file_format=file_format)
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    builder.download_and_prepare(download_config=config)
    return builder


SOURCE_KEYS = set(vit_jax.load_config({}).data)


def open_source(source, learns=False, **options):
    keys = {key: options.pop(key) for key in list(options) if key in SOURCE_KEYS}
    return data.open_source(data.SourceSpec(source=str(source), **keys), learns=learns, **options)


def cures(refusal):
    """The sets of keys that a message advises. Keys with only spaces between them go together."""
    runs = re.findall(r"(?:data\.\w+=(?:'[^']*'|\S+) ?)+", str(refusal))
    words = [shlex.split(run.strip().rstrip(".,")) for run in runs]
    found = [dict(word.removeprefix("data.").split("=", 1) for word in each) for each in words]
    return [{key: {"True": True}.get(x, x) for key, x in keys.items()} for keys in found]


def take_batches(split, steps, views=(data.Augmentation(),), size=(16, 16), channels=3, **options):  # noqa: B008
    options = {"batch_size": 8, "seed": 0, **options}
    preprocessing = options.pop("preprocessing", data.Preprocessing(size=size, channels=channels))
    with contextlib.closing(data.train_batches(split, views, preprocessing, **options)) as batches:
        return list(itertools.islice(batches, steps))


def evaluate(split, preprocessing, batch_size=8, **options):
    """The unpadded rows of every evaluation batch."""
    batches = list(data.eval_batches(split, preprocessing, batch_size=batch_size, **options))
    return {key: np.concatenate([batch[key][batch["mask"]] for batch in batches]) for key in batches[0]}


def distance(first, second):
    return np.abs(np.asarray(first, float).squeeze() - np.asarray(second, float).squeeze())
