"""How the Pallas kernels cut attention into grid steps."""

import dataclasses

LANES = 128
MAX_TOKENS = 2048  # Beyond this, one head's scores for one block of queries crowd a v4's on-chip memory.
_MAX_WHOLE_QUERIES = 3 * LANES
# A step is straight-line code, so these bound its compile time as well as its memory.
_SCORES_PER_STEP = 16 * 264 * 384
_HEADS_PER_STEP = 24
# Tokens x features in a step. The backward kernel keeps about 28 bytes for each, and 16 MiB must also hold
# the scores, which take more room when the queries come in blocks.
_ELEMENTS_PER_STEP = 350_000
_ELEMENTS_PER_BLOCKED_STEP = 250_000
_MAX_TOKENS_FOR_WIDE_BLOCKS = 1400
_SCORES_IN_FLIGHT = 3 * 200 * 256
_ON_CHIP_BYTES = 15 * 2**20  # Of the 16 MiB that a kernel gets on every generation.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """One grid step takes `images` x `heads` x `queries`, against all the keys."""

    images: int
    heads: int
    queries: int
    head_dim: int
    lookahead: int  # Heads whose first matmuls are issued early, to overlap the current head's softmax.

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


def choose_tiling(batch: int, tokens: int, num_heads: int, head_dim: int) -> Tiling:
    block, elements = tokens, _ELEMENTS_PER_STEP
    if tokens > _MAX_WHOLE_QUERIES:
        wastes_little = _round_up(tokens, 2 * LANES) <= 1.1 * _round_up(tokens, LANES)
        block = 2 * LANES if wastes_little and tokens <= _MAX_TOKENS_FOR_WIDE_BLOCKS else LANES
        elements = _ELEMENTS_PER_BLOCKED_STEP
    scores = _round_up(tokens, 8) * _round_up(block, LANES)
    affordable = min(_HEADS_PER_STEP, _SCORES_PER_STEP // scores, elements // (tokens * head_dim))
    # A block must span the whole width or whole lane tiles.
    legal = [n for n in _divisors(num_heads) if n == num_heads or n * head_dim % LANES == 0]
    heads = max((n for n in legal if n <= affordable), default=legal[0])
    is_small = scores <= LANES * LANES
    images = max(n for n in _divisors(batch) if n == 1 or (is_small and n * heads <= affordable))
    return Tiling(images, heads, block, head_dim, lookahead=max(1, min(8, _SCORES_IN_FLIGHT // scores)))


def padded_head_dim(tokens: int, head_dim: int) -> int:
    """Heads of 80 fill whole lane tiles only eight at a time, which is too many for a long sequence."""
    return head_dim if tokens <= _MAX_WHOLE_QUERIES else 1 << (head_dim - 1).bit_length()


def sequences_to_pack(batch: int, tokens: int) -> int:
    """How many short sequences, such as an axial model's rows, to lay end to end across the lanes."""
    if tokens > LANES // 4:
        return 1
    return max(n for n in _divisors(batch) if n * tokens <= LANES)


def lines_fit(length: int, depth: int, itemsize: int) -> bool:
    """Whether the axial backward kernel has room for a head whose query, key and value total `depth`."""
    # In float32: the table and its gradient, each twice a line's length, and three working copies.
    # Then two buffers for each of those three. The output's gradient is half the size of the others.
    element_bytes = 4 * (2 + 2 + 2.5) + itemsize * 2 * 2.5
    return element_bytes * depth * _round_up(length, 8) * LANES <= _ON_CHIP_BYTES


def _divisors(n: int) -> list[int]:
    return [d for d in range(1, n + 1) if n % d == 0]


def _round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple
