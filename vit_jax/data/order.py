"""Keyed hashes and permutations: which example a step reads, and with what seed, with nothing to save."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from vit_jax.errors import UserError

_ROUNDS = 6


def hash_numbers(*parts: ArrayLike) -> np.ndarray:
    """Well-mixed uint64s, from integers or integer arrays that broadcast (SplitMix64's finaliser)."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = state + np.asarray(part).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return state


def hash_names(names: Iterable[str]) -> np.ndarray:
    """A uint64 for each name, the same in every process."""
    digests = [hashlib.blake2b(x.encode("utf-8", "surrogatepass"), digest_size=8).digest() for x in names]
    return np.frombuffer(b"".join(digests), "<u8").astype(np.uint64)


def permute(positions: ArrayLike, count: int | np.ndarray, keys: ArrayLike) -> np.ndarray:
    """Where `positions` go in the permutation of range(count) that each one's key picks.

    A Feistel network on a grid just larger than `count`, so it needs no memory of that size.
    Each position may have its own `count`.
    """
    values = np.array(positions, np.int64, ndmin=1)
    counts = np.broadcast_to(np.asarray(count, np.int64), values.shape)
    all_rows = np.sqrt(counts - 1).astype(np.int64) + 1
    round_keys = np.broadcast_to(hash_numbers(keys, np.arange(_ROUNDS)[:, None]), (_ROUNDS, len(values)))
    pending = np.arange(len(values))
    while len(pending):
        rows = all_rows[pending]
        columns = -(-counts[pending] // rows)
        row, column = np.divmod(values[pending], columns)
        for first, second in round_keys[:, pending].reshape(_ROUNDS // 2, 2, -1):
            row = (row + below(hash_numbers(first + column.astype(np.uint64)), rows)) % rows
            column = (column + below(hash_numbers(second + row.astype(np.uint64)), columns)) % columns
        values[pending] = row * columns + column
        pending = pending[values[pending] >= counts[pending]]  # Walk on until back inside the range.
    return values


def below(hashes: np.ndarray, limit: int | np.ndarray) -> np.ndarray:
    return (hashes % np.asarray(limit, np.uint64)).astype(np.int64)


def host_rows(batch_size: int, host: int, num_hosts: int) -> range:
    """The rows of the global batch that one host supplies."""
    if not 0 <= host < num_hosts:
        raise ValueError(f"There is no host {host} among {num_hosts}.")
    if batch_size < 1 or batch_size % num_hosts:
        nearest = max(round(batch_size / num_hosts), 1) * num_hosts
        raise UserError(f"{num_hosts} host(s) cannot share a batch of {batch_size}. Use {nearest}.")
    share = batch_size // num_hosts
    return range(host * share, (host + 1) * share)


def batch_positions(
    rows: range, step: int, *, count: int, batch_size: int, repeats: int, seed: int
) -> np.ndarray:
    """The examples in `rows` of a step's global batch. Each epoch is a fresh permutation."""
    distinct = -(-batch_size // repeats)
    # Copies lie far apart, so that mixup, which pairs neighbours, does not mix an image with itself.
    epochs, places = np.divmod(step * distinct + np.asarray(rows) % distinct, count)
    return permute(places, count, hash_numbers(seed, epochs))


def view_seeds(rows: range, step: int, *, views: int, seed: int) -> np.ndarray:
    """int64 [rows, views, 2]: a seed for TensorFlow's stateless operations, for each view of each row."""
    parts = np.asarray(rows)[:, None, None], np.arange(views)[:, None], np.arange(2)
    return (hash_numbers(seed, step, *parts) >> np.uint64(1)).astype(np.int64)


def is_grouped(labels: np.ndarray) -> bool:
    """Whether neighbours have the same label far more often than in a random order."""
    random = np.random.RandomState(0)
    chance = np.array([np.count_nonzero(np.diff(random.permutation(labels))) for _ in range(200)])
    changes = np.count_nonzero(np.diff(labels))
    deviations = 3.5 if changes <= chance.mean() / 2 else 8
    return bool(changes < chance.mean() - deviations * max(chance.std(), 0.5))
