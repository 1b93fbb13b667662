"""Reads the serialised examples of a TFDS split, from ArrayRecord or TFRecord shards."""

import collections
import contextlib
import functools
import os
import re
import resource
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from vit_jax import faults, storage
from vit_jax.data import order, parallel
from vit_jax.data.libraries import tensorflow, unconverted
from vit_jax.data.splits import Ids, as_array
from vit_jax.errors import RunFailed, UserError

IN_MEMORY_BYTES = 128 * 2**20  # A TFRecord split up to this size is held undecoded, for random access.
_INTERLEAVED_FILES = 16


class Shards:
    """The stretches of files that make up a split (TFDS's file instructions), numbered from 0."""

    def __init__(self, instructions: Sequence[Any]):
        self.paths = [str(piece.filename) for piece in instructions]
        self.remote = any(map(storage.is_remote, self.paths))
        self.skips = [int(piece.skip) for piece in instructions]
        self.starts = np.cumsum([0, *(piece.take for piece in instructions)])
        self.count = int(self.starts[-1])
        self._first_length = instructions[0].examples_in_shard if instructions else 1

    @functools.cached_property
    def record_bytes(self) -> float:
        """An average, from the first file."""
        try:
            return storage.as_path(self.paths[0]).stat().length / self._first_length if self.paths else 0
        except FileNotFoundError:
            raise damaged(f"{self.paths[0]} does not exist") from None

    def locate(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each id's shard, and its place in that shard's file."""
        shards = np.searchsorted(self.starts, ids, side="right") - 1
        return shards, ids - self.starts[shards] + np.take(self.skips, shards)

    def key(self, id_: int) -> str:
        """TFDS's own `tfds_id`."""
        (shard,), (place,) = self.locate(np.array([id_]))
        return f"{os.path.basename(self.paths[shard])}__{place}"

    def find(self, keys: Collection[str]) -> np.ndarray:
        places = collections.defaultdict(list)
        for name, _, place in (key.rpartition("__") for key in keys):
            if place.isdecimal():
                places[name].append(int(place))
        found = [np.empty(0, np.int64)]
        for shard, path in enumerate(self.paths):
            found.append(self._ids(shard, as_array(places[os.path.basename(path)])))
        return np.concatenate(found)

    def translate(self, other: "Shards", ids: Ids) -> np.ndarray:
        """The ids here of those of `other`'s records that are here too."""
        found = [np.empty(0, np.int64)]
        if set(self.paths) & set(other.paths):
            shards, places = other.locate(as_array(ids))
            for theirs, path in enumerate(other.paths):
                mine = [shard for shard, own in enumerate(self.paths) if own == path]
                found += [self._ids(shard, places[shards == theirs]) for shard in mine]
        return np.concatenate(found)

    def _ids(self, shard: int, places: np.ndarray) -> np.ndarray:
        ids = places - self.skips[shard] + self.starts[shard]
        return ids[(ids >= self.starts[shard]) & (ids < self.starts[shard + 1])]

    def describe(self) -> str:
        return repr(([os.path.basename(path) for path in self.paths], self.skips, self.starts.tolist()))


class HeldRecords:
    """Random access to a small TFRecord split, which is read once, on first use."""

    def __init__(self, shards: Shards):
        self._shards = shards
        self._records: np.ndarray | None = None

    def read(self, ids: np.ndarray) -> np.ndarray:
        if self._records is None:
            self._records = np.concatenate([*map(self._read_shard, range(len(self._shards.paths)))])
        return self._records[ids]

    def _read_shard(self, shard: int) -> np.ndarray:
        """`in_order` runs a function for each record, which costs far more than reading a small one."""
        path, skip = self._shards.paths[shard], self._shards.skips[shard]
        wanted = int(np.diff(self._shards.starts)[shard])
        stored = tensorflow().data.TFRecordDataset(path, buffer_size=2**20).skip(skip).take(wanted)
        records = np.concatenate([np.empty(0, object), *iterate(stored.batch(1024))])
        if len(records) < wanted:
            raise damaged(f"{path} has fewer records than the data set's description says")
        return records


def iterate(dataset: Any) -> Iterator[Any]:
    tf = tensorflow()
    options = tf.data.Options()
    # The tuner times every stage for every record, and threads that share out so little work mostly wait.
    options.autotune.enabled = False
    options.threading.max_intra_op_parallelism = 1
    try:
        yield from dataset.with_options(options).as_numpy_iterator()
    except tf.errors.OpError as error:
        if check := re.search(r"assertion failed: \[(.*?)\]", error.message):  # One of ours.
            raise UserError(f"{check[1]}.") from None
        faults.check(error, "The data")
        is_unclear = error.error_code in (tf.errors.INTERNAL, tf.errors.UNKNOWN)
        raise (unexplained if is_unclear else damaged)(summarise(error)) from None


def summarise(error: Any) -> str:
    """A TensorFlow error's message, without its graph nodes."""
    return error.message.split("}} ")[-1].split("[[{{")[0].split(" [Op:")[0].strip()


class _Selection:
    """Which records of each TFRecord file are wanted, and their positions among `ids`."""

    def __init__(self, shards: Shards, ids: Ids):
        self._shards = shards
        self._by_id = None if isinstance(ids, range) else np.argsort(ids, kind="stable")
        self._ids = ids if isinstance(ids, range) else ids[self._by_id]
        if isinstance(ids, range):
            self._bounds = np.clip(shards.starts - ids.start, 0, len(ids))
        else:
            self._bounds = np.searchsorted(self._ids, shards.starts)
            if (np.diff(self._ids) == 0).any():
                raise ValueError("A selection from a TFRecord split cannot hold an example twice.")
        self.shards = np.flatnonzero(np.diff(self._bounds))

    def _positions(self, shard: np.ndarray) -> np.ndarray:
        """For each record of a file up to the last one wanted: its position, or -1."""
        first, last = self._bounds[shard], self._bounds[shard + 1]
        _, places = self._shards.locate(as_array(self._ids[first:last]))
        positions = np.full(places[-1] + 1, -1, np.int32)
        positions[places] = np.arange(first, last) if self._by_id is None else self._by_id[first:last]
        return positions

    def read(self, shard: Any) -> Any:
        tf = tensorflow()
        positions = tf.numpy_function(self._positions, [shard], tf.int32, stateful=False)
        index = tf.data.Dataset.from_tensor_slices(tf.ensure_shape(positions, [None]))
        records = tf.data.TFRecordDataset(tf.gather(self._shards.paths, shard), buffer_size=2**20)
        rows = tf.data.Dataset.zip({"index": index, "record": records})
        # A file cut short at the end of a record would otherwise pass for a whole one.
        rows = rows.apply(tf.data.experimental.assert_cardinality(tf.size(positions, tf.int64)))
        return rows.filter(unconverted(lambda row: row["index"] >= 0))


def in_order(shards: Shards, ids: Ids) -> Any:
    """A tf.data.Dataset of {index, record}, in stored order, from only the files that hold `ids`."""
    selection = _Selection(shards, ids)
    files = tensorflow().data.Dataset.from_tensor_slices(selection.shards)
    return files.flat_map(unconverted(lambda shard: selection.read(shard)))


def shuffled(shards: Shards, ids: Ids, *, seed: int, skip: int, buffer: int) -> Any:
    """`in_order`, but endless, and shuffled by (seed, epoch). Of `skip`, only the last epoch is read."""
    tf = tensorflow()
    selection = _Selection(shards, ids)
    first_epoch, within = divmod(skip, len(ids))

    def plan(epoch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        key = order.hash_numbers(seed, epoch)
        files = order.permute(np.arange(len(selection.shards)), len(selection.shards), key)
        return selection.shards[files], order.below(key, 2**31 - 2)[0] + 1

    def one_epoch(epoch: Any) -> Any:
        files, epoch_seed = tf.numpy_function(plan, [epoch], [tf.int64, tf.int64], stateful=False)
        rows = tf.data.Dataset.from_tensor_slices(tf.ensure_shape(files, [None])).interleave(
            selection.read, _INTERLEAVED_FILES, num_parallel_calls=_INTERLEAVED_FILES, deterministic=True
        )
        # `Dataset.shuffle` would mix in TensorFlow's global seed.
        epoch_seed = tf.ensure_shape(epoch_seed, [])
        shuffling = tf.raw_ops.ShuffleDataset(
            input_dataset=tf.data.experimental.to_variant(rows),
            buffer_size=min(buffer, len(ids)),
            seed=epoch_seed,
            seed2=epoch_seed,
            reshuffle_each_iteration=False,
            output_types=[tf.int32, tf.string],
            output_shapes=[[], []],
        )
        return tf.data.experimental.from_variant(shuffling, rows.element_spec)

    return tf.data.Dataset.range(first_epoch, 2**62).flat_map(unconverted(one_epoch)).skip(within)


# Random access to ArrayRecord shards, in few requests and with few files open.


_FILES_PER_CONNECTION = 3  # A socket, and a pair with which the HTTP library wakes itself.
_MOST_FILES = 4096
_Key = tuple[object, str, int]  # Who owns a reader, its path, and the files that it keeps open.
_LARGEST_GAP = 32  # Fetching this many unwanted records costs about as much as another request.


def damaged(problem: str) -> UserError:
    return UserError(f"The data set is damaged or incomplete: {problem}. Copy or prepare it again.")


def unexplained(problem: str) -> RunFailed:
    """Not known to be the user's mistake, so a supervisor tries again."""
    return RunFailed(f"Reading the data failed: {problem}. If the network was at fault, a rerun will go on.")


def _spare_files() -> int:
    """Half of the limit on open files. Checkpoints, logs and the other hosts need the rest."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_FILES if limit == resource.RLIM_INFINITY else min(limit // 2, _MOST_FILES)


class _Readers:
    """The readers that the process has open. One that cannot get a socket would wait for ever."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._idle: dict[_Key, list[Any]] = {}  # Those that were used longest ago come first.
        self._files = 0

    @contextlib.contextmanager
    def borrow(self, owner: object, path: str, remote: bool) -> Iterator[Any]:
        """A reader that no other thread is using."""
        key = owner, path, (files := _FILES_PER_CONNECTION if remote else 1)
        with self._changed:
            while not self._idle.get(key) and self._files + files > max(_spare_files(), files):
                if self._idle:
                    self._drop(next(iter(self._idle)))
                else:
                    self._changed.wait()
            reader = self._idle[key].pop() if self._idle.get(key) else None
            self._files += 0 if reader else files
        try:
            reader = reader or _open(path, remote)
            yield reader
        except BaseException:
            reader = None  # One that has failed stays failed.
            raise
        finally:
            with self._changed:
                if reader:
                    self._idle[key] = [*self._idle.pop(key, ()), reader]
                else:
                    self._files -= files
                self._changed.notify_all()

    def _drop(self, key: _Key) -> None:
        # Closing a reader would not close its connection; letting go of it does.
        dropped = self._idle.pop(key, ())
        self._files -= key[2] * len(dropped)

    def forget(self, owner: object) -> None:
        with self._changed:
            for key in [key for key in list(self._idle) if key[0] is owner]:
                self._drop(key)


def _open(path: str, remote: bool) -> Any:
    from array_record.python.array_record_module import ArrayRecordReader

    # Wanted records that lie within the buffer's size of each other come in one request.
    options = "readahead_buffer_size:1G,max_parallelism:1" if remote else "readahead_buffer_size:0"
    reader = ArrayRecordReader(path, options, file_reader_buffer_size=32768)
    if not reader.ok():
        reader.close()  # Raises the reason.
    return reader


_READERS = _Readers()


class ArrayRecords:
    """Opens only the files that are asked for."""

    def __init__(self, shards: Shards):
        self._shards, self._owner = shards, object()
        weakref.finalize(self, _READERS.forget, self._owner).atexit = False

    def read(self, ids: np.ndarray) -> np.ndarray:
        records, remote = np.empty(len(ids), object), self._shards.remote
        shards, places = self._shards.locate(ids)

        def read_run(rows: np.ndarray) -> None:
            path = self._shards.paths[shards[rows[0]]]
            try:
                with _READERS.borrow(self._owner, path, remote) as reader:
                    records[rows] = np.array(reader.read(places[rows].tolist()), object)
            except (RuntimeError, IndexError) as error:
                faults.check(error, path)
                raise (unexplained if remote else damaged)(f"{path} cannot be read ({error})") from None

        in_order = np.lexsort((places, shards))
        ends = (np.diff(shards[in_order]) > 0) | (remote & (np.diff(places[in_order]) > _LARGEST_GAP))
        runs = np.split(in_order, np.flatnonzero(ends) + 1) if len(ids) else []
        list(parallel.map_ahead(read_run, runs, remote=remote, chunk=1))
        return records
