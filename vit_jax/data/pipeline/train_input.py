"""Training batches, as a function of (seed, step): there is no iterator to save."""

import contextlib
import dataclasses
import itertools
import logging
import math
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from vit_jax import limits
from vit_jax.data import fields, images, order, parallel
from vit_jax.data.augment import crops
from vit_jax.data.augment.base import OnHost
from vit_jax.data.augment.on_host import NoCrop, Pad
from vit_jax.data.augment.spec import Augmentation
from vit_jax.data.fields import MASK
from vit_jax.data.libraries import tf, unconverted
from vit_jax.data.pipeline import eval_input
from vit_jax.data.pipeline.orders import BalancedOrder, BlockOrder, BlockReader
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.sources.arrays import ArrayStore
from vit_jax.data.sources.files import FileStore
from vit_jax.data.sources.tfds import records
from vit_jax.data.splits import Encoding, Split, Store, as_array, take
from vit_jax.errors import RunFailed, UserError, check_choice

log = logging.getLogger(__name__)
Batch = dict[str, Any]

_REMOTE_STEPS = 4  # Batches fetched at once, to hide a bucket's latency.
_REQUEST_PER_IMAGE = "A full shuffle asks the bucket for each image by itself, which is too slow for a pod. "
_USE_BLOCKS = (
    "--config.data.shuffle=blocks reads many at once; a run that has begun also needs"
    " --config.allow_changes=True, since its order changes."
)
_USE_WEIGHTS = "data.sampling=balanced needs one, and objective.class_weights=balanced does not."
_PREPARE_AGAIN = "`vit-jax data prepare` stores the images in a random order, so that many are read at once."


class Batches:
    """An endless iterator of batches. `close` stops its threads, as does the end of the program."""

    def __init__(self, batches: Generator[Batch, None, None]):
        self._batches = batches
        self._finalizer = weakref.finalize(self, _close, batches)

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Batch:
        return next(self._batches)

    def close(self) -> None:
        self._finalizer()


def _close(batches: Generator[Batch, None, None]) -> None:
    # A generator that another thread is inside cannot be closed; it goes when that thread lets go.
    if not batches.gi_running:  # type: ignore[attr-defined]
        batches.close()


def choose_shuffle(
    split: Split,
    views: Sequence[Augmentation],
    batch_size: int,
    requested: str = "auto",
    sampling: str = "uniform",
) -> str:
    """Resolves `data.shuffle`. Where the data lies plays no part, so that moving it changes no result."""
    store = split.store
    check_choice("data.sampling", sampling, ("uniform", "balanced"))
    if sampling == "balanced":
        if not store.random_access:
            raise UserError(
                "data.sampling=balanced picks single images, but this source can only be read in sequence."
                " Convert it with `vit-jax data prepare`, or use objective.class_weights=balanced instead."
            )
        if requested == "blocks":
            raise UserError(
                "data.sampling=balanced picks single images, so it cannot read blocks of them. Set"
                " data.shuffle=full, or use objective.class_weights=balanced instead."
            )
        return "full"
    can_use_blocks = store.contiguous and store.shuffled
    if requested == "blocks" and not can_use_blocks:
        raise UserError(
            "data.shuffle=blocks needs ArrayRecord shards that are stored in a random order. Write them with"
            " `vit-jax data prepare`, or use data.shuffle=auto."
        )
    if requested != "auto":
        return requested
    is_large = BlockOrder(split.count, _distinct(batch_size, views)).has_room
    return "blocks" if can_use_blocks and is_large and not store.as_arrays() else "full"


def _distinct(batch_size: int, views: Sequence[Augmentation]) -> int:
    return -(-batch_size // max(view.repeats for view in views))


def train_batches(
    split: Split,
    views: Sequence[Augmentation],
    preprocessing: Preprocessing,
    *,
    batch_size: int,
    seed: int,
    start_step: int = 0,
    host: int = 0,
    num_hosts: int = 1,
    shuffle: str = "auto",
    sampling: str = "uniform",
) -> Batches:
    """This host's rows of each global batch from `start_step` on: uint8 views, label, index and any fields.

    With random access the global batch is the same for any number of hosts. Without, each host shuffles
    its own share of the files, and the batches are the same for the same number of hosts.
    """
    rows = order.host_rows(batch_size, host, num_hosts)
    if split.count < (1 if split.random_access else num_hosts):
        raise UserError(f"The training split has {split.count} examples, too few for {num_hosts} host(s).")
    in_blocks = choose_shuffle(split, views, batch_size, shuffle, sampling) == "blocks"
    sizes = [view.preprocessing_from(preprocessing).size for view in views]
    limits.check_batch(len(rows), *((*size, preprocessing.channels) for size in sizes))
    split = split.scaled_for(preprocessing).reduced_for(preprocessing.size, *sizes)
    if arrays := split.store.as_arrays() or decode_tiny_files(split.store, views, preprocessing.channels):
        arrays.multi_label = split.store.multi_label
        split = Split(arrays, split.ids)
    feed = _Feed(split, views, preprocessing, batch_size, seed, rows, sampling == "balanced", in_blocks)
    return Batches(feed.gathered(start_step) if feed.only_gathers() else feed.decoded(start_step))


@dataclasses.dataclass
class _Feed:
    split: Split
    views: Sequence[Augmentation]
    preprocessing: Preprocessing
    batch_size: int
    seed: int
    rows: range
    balanced: bool = False
    in_blocks: bool = False

    def __post_init__(self) -> None:
        split, store, views = self.split, self.split.store, self.views
        self.failures: list[UserError] = []
        if store.masks:
            views[0].check_masks()
        self.repeats = max(view.repeats for view in views)
        self.steps = [(view.host_operations(), view.preprocessing_from(self.preprocessing)) for view in views]
        blocks = BlockOrder(split.count, _distinct(self.batch_size, views), self.seed)
        self.plan: BlockOrder | BalancedOrder | None = blocks if self.in_blocks else None
        if self.balanced:
            self.plan = BalancedOrder(split, blocks.distinct, self.seed)
        self.reader = BlockReader(split, blocks, self.rows) if self.in_blocks and store.contiguous else None
        self.held: dict[str, np.ndarray] | None = None
        if store.remote and store.contiguous and not self.in_blocks:
            if blocks.has_room:
                cure = _USE_WEIGHTS if self.balanced else _USE_BLOCKS if store.shuffled else _PREPARE_AGAIN
                log.warning(_REQUEST_PER_IMAGE + cure)
            else:  # No more than the blocks of one global batch would be.
                self.held = store.rows(as_array(split.ids))

    def positions(self, step: int) -> np.ndarray:
        if self.plan:
            return self.plan.positions(self.rows, step)
        count, size = self.split.count, self.batch_size
        return order.batch_positions(
            self.rows, step, count=count, batch_size=size, repeats=self.repeats, seed=self.seed
        )

    def seeds(self, step: int) -> dict[str, np.ndarray]:
        return {"seeds": order.view_seeds(self.rows, step, views=len(self.views), seed=self.seed)}

    def read(self, step: int) -> dict[str, np.ndarray]:
        positions = self.positions(step)
        if self.reader:
            rows = self.reader.read(step)
        elif self.held:
            rows = {name: values[positions] for name, values in self.held.items()}
        else:
            rows = self.split.store.rows(take(self.split.ids, positions))
        return {**rows, **self.seeds(step), "index": positions.astype(np.int32)}

    def only_gathers(self) -> bool:
        """Whether the images are arrays from which every view can be made a batch at a time."""
        shape = None if self.split.store.masks else self.split.store.shape
        return shape is not None and all(
            operation.takes_arrays(shape, target) or self._resizes_at_once(operation, target)
            for operations, target in self.steps
            for operation in operations
        )

    def _resizes_at_once(self, operation: OnHost, target: Preprocessing) -> bool:
        """tf.data's own work for each example is many times that of resizing a tiny image."""
        store = self.split.store
        return (
            type(operation) in (NoCrop, Pad)
            and isinstance(store, ArrayStore)
            and store.shape[2] == target.channels
            and max(*store.shape[:2], *target.size) <= TINY_SIDE
            and not images.is_prepared(store.shape, target)
        )

    def gathered(self, start_step: int) -> Generator[Batch, None, None]:
        for step in itertools.count(start_step):
            rows, views = self.read(step), []
            whole: Any = (
                rows["pixels"] if "pixels" in rows else [*map(self.split.store.picture, rows["content"])]
            )
            for number, (operations, target) in enumerate(self.steps):
                pixels = whole
                if self._resizes_at_once(operations[0], target):
                    pixels = crops.fit_batch(pixels, target)
                for operation in operations:
                    pixels = operation.on_arrays(pixels, target, rows["seeds"][:, number])
                views.append(pixels)
            label = self.split.shape_labels(rows["label"])
            yield _batch(views, label, rows["index"], fields.from_rows(rows))

    def decoded(self, start_step: int) -> Generator[Batch, None, None]:
        step = start_step
        try:
            for batch in self._dataset(start_step):
                # `numpy()` would copy the pixels.
                batch = tf.nest.map_structure(lambda tensor: np.asarray(memoryview(tensor)), batch)
                yield {**batch, "label": self.split.shape_labels(batch["label"])}
                step += 1
        except (tf.errors.OpError, images.UnreadableImage) as error:
            if self.failures:
                raise self.failures[0] from self.failures[0].__cause__
            if self.split.random_access:  # Decoding the batch again names the file.
                list(eval_input.map_pictures(self.split.select(self.positions(step)), lambda _: None))
            reason = records.summarise(error) if isinstance(error, tf.errors.OpError) else error
            raise RunFailed(f"The batch for step {step} could not be read: {reason}") from None
        finally:
            if self.reader:
                self.reader.close()

    def _dataset(self, start_step: int) -> Any:
        store = self.split.store
        drafts = store.opens_as_seen

        def prepare(row: dict[str, Any]) -> Batch:
            example = store.parse(row)
            values, seeds = fields.from_rows(example), row["seeds"]
            whole = crops.in_python(store.masks, [values[MASK]], [None, None]) if store.masks else None
            views, mask = crops.make_views(
                example, store.picture, self.views, self.preprocessing, seeds, self.failures, drafts, whole
            )
            return _batch(
                views, example["label"], row["index"], values | ({MASK: mask} if store.masks else {})
            )

        if store.random_access:
            at_once = _REMOTE_STEPS if store.remote and not self.reader else None
            rows = _by_step(self.read, start_step, at_once, in_turn=bool(self.reader))
        else:
            rows = self._streamed(start_step)
        # In a fixed order, one large photo holds up those behind it. AUTOTUNE's one a core then idles cores.
        prepared = rows.unbatch().map(unconverted(prepare), 8 * parallel.cores())
        options = tf.data.Options()
        options.deterministic = True
        # Every stage's parallelism is fixed, and closing would wait out the tuner's sleep of up to a minute.
        options.autotune.enabled = False
        options.threading.max_intra_op_parallelism = 1
        options.threading.private_threadpool_size = parallel.cores() + (_REMOTE_STEPS if store.remote else 0)
        # Parallel stages read ahead too, and unlike `prefetch` they do not shout on stderr whenever a
        # compilation or an evaluation keeps a batch waiting.
        options.experimental_optimization.inject_prefetch = False
        return prepared.batch(len(self.rows), drop_remainder=True, num_parallel_calls=2).with_options(options)

    def _streamed(self, start_step: int) -> Any:
        first, last = (self.split.count * row // self.batch_size for row in (self.rows.start, self.rows.stop))
        distinct = -(-len(self.rows) // self.repeats)
        copies = np.arange(len(self.rows)) % distinct
        host_seed = int(order.below(order.hash_numbers(self.seed, self.rows.start), 2**62)[0])
        stream = self.split.store.stream(
            self.split.ids[first:last], seed=host_seed, skip=start_step * distinct
        )

        def combine(rows: dict[str, Any], seeds: dict[str, Any]) -> dict[str, Any]:
            if self.repeats > 1:
                rows = {key: tf.gather(value, copies) for key, value in rows.items()}
            return {**rows, **seeds, "index": rows["index"] + first}

        batches = stream.batch(distinct, drop_remainder=True)
        return tf.data.Dataset.zip(batches, _by_step(self.seeds, start_step)).map(unconverted(combine))


def _batch(views: Sequence[Any], label: Any, index: Any, values: dict[str, Any]) -> Batch:
    return {"views": tuple(views), "label": label, "index": index, **({"fields": values} if values else {})}


def _by_step(
    function: Callable[[int], dict[str, np.ndarray]],
    start_step: int,
    at_once: int | None = None,
    in_turn: bool = False,
) -> Any:
    """The tf.data.Dataset of `function(step)`, for every step from `start_step`.

    Unless it must be called `in_turn`, tf.data may call it from several threads whatever `at_once` says.
    """
    first = function(start_step)
    shapes = {key: value.shape for key, value in first.items()}
    dtypes = [tf.string if value.dtype == object else tf.as_dtype(value.dtype) for value in first.values()]

    def call(step: Any) -> dict[str, Any]:
        values = tf.numpy_function(
            lambda at: list(function(int(at)).values()), [step], dtypes, stateful=in_turn
        )
        return {key: tf.ensure_shape(value, shapes[key]) for key, value in zip(shapes, values, strict=True)}

    return tf.data.Dataset.range(start_step, 2**62).map(unconverted(call), at_once)


# Decodes a folder of tiny images once, because opening each file again in every epoch costs more.


TINY_SIDE = 64
_AT_ONCE = 256
_FEWEST, _MOST_BYTES = 1000, 256 * 2**20  # Fewer files are seldom read for long enough to matter.
_held: weakref.WeakKeyDictionary[Store, dict[int, ArrayStore | None]] = weakref.WeakKeyDictionary()


def decode_tiny_files(store: Store, views: Sequence[Augmentation], channels: int) -> ArrayStore | None:
    """The pixels that training would decode, if these are tiny local files of one shape and format."""
    if type(store) is not FileStore or store.remote or store.count < _FEWEST or channels not in (1, 3):
        return None
    if store.fields:
        return None
    if any(view.fast_decode or view.host_operations()[0].while_decoding for view in views):
        return None  # Decoding a part of a JPEG, or at a reduced scale, gives other pixels.
    by_channels = _held.setdefault(store, {})
    if channels not in by_channels:
        by_channels[channels] = None
        # The usual pipeline names a damaged file, and takes images of any shape.
        with contextlib.suppress(UserError, RunFailed):
            by_channels[channels] = _decode_all(store, channels)
    return by_channels[channels]


def _decode_all(store: FileStore, channels: int) -> ArrayStore | None:
    with images.opened(store.name(0)) as (first, _):
        shape = (store.count, first.height, first.width, channels)
    if max(shape[1:3]) > TINY_SIDE or math.prod(shape) > _MOST_BYTES:
        return None
    rows = store.rows(np.arange(store.count))
    encoding, *others = np.unique(rows["encoding"]).tolist()
    if others or encoding == Encoding.OTHER:
        return None

    def decode(path: Any) -> Any:
        whole = crops.decode_as(Encoding(encoding), tf.io.read_file(path), channels)
        return tf.ensure_shape(whole, shape[1:])

    pixels = np.empty(shape, np.uint8)
    batches = (
        tf.data.Dataset.from_tensor_slices(rows["content"]).map(unconverted(decode), _AT_ONCE).batch(_AT_ONCE)
    )
    for number, batch in enumerate(records.iterate(batches)):
        pixels[_AT_ONCE * number : _AT_ONCE * (number + 1)] = batch
    return ArrayStore("decoded", pixels, rows["label"], checksum=0)
