"""Lists the training images that nearly duplicate a test image, for `data.exclude`.

A k-d tree over coarse descriptors of the indexed pictures, and of light crops of them, proposes a few
candidates. Each is then aligned with the query, and counts only if the fine detail agrees as well.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage, spatial
from tqdm import tqdm

from vit_jax.data import images
from vit_jax.data.pipeline import eval_input
from vit_jax.data.splits import Source, Split
from vit_jax.errors import UserError, check_range

THRESHOLD = 0.9
SIDE = 48  # Of a thumbnail.

_FREQUENCIES = 5
_REACH = 0.55  # How far apart two unit descriptors may be and still be worth aligning.
_CANDIDATES = 3
_TRIM = 0.08
# Windows are (top, bottom, left, right), as shares of the picture.
_CROPS = [(a, 1 - b, c, 1 - d) for a, b, c, d in itertools.product((0, _TRIM), repeat=4)]
_INDEXED = np.array([*_CROPS, *((t, 1 - t, t, 1 - t) for t in (_TRIM / 2, 1.75 * _TRIM))], np.float32)
# The query is cropped too, in case the indexed picture is the cropped one: whole, centre and corners.
_QUERIED = np.array([_CROPS[index] for index in (0, 15, 5, 6, 9, 10)], np.float32)


class Match(NamedTuple):
    query: int
    indexed: int
    similarity: float


def thumbnail(picture: images.Picture) -> np.ndarray:
    """uint8 [SIDE, SIDE]: the brightness, squashed."""
    if isinstance(picture, np.ndarray):
        many = picture.shape[2] > 4
        picture = Image.fromarray(
            picture.mean(2).astype(np.uint8) if many else images.to_array(picture, 1)[..., 0]
        )
    return np.asarray(picture.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=3))


class Index:
    def __init__(self, thumbnails: np.ndarray):
        self._thumbnails = thumbnails
        # A blank picture has no detail to compare, so identical thumbnails are looked up first.
        self._identical = {hash(picture.tobytes()): number for number, picture in enumerate(thumbnails)}
        parts = np.array_split(thumbnails, -(-len(thumbnails) // 1024))
        self._tree = spatial.KDTree(np.concatenate([_describe(part, _INDEXED) for part in parts]))
        self.compared = 0  # Pairs aligned so far.

    def search(self, thumbnails: np.ndarray, threshold: float = THRESHOLD) -> list[Match]:
        """The best match of each thumbnail that has one."""
        best: dict[int, Match] = {}
        for number, picture in enumerate(thumbnails):
            if (twin := self._identical.get(hash(picture.tobytes()))) is not None:
                best[number] = Match(number, twin, 1.0)
        candidates = [row for row in self._candidates(thumbnails) if row[0] not in best]
        if candidates:
            query, window, indexed, crop = np.array(candidates).T
            scores = _agreement(
                thumbnails[query], _QUERIED[window], self._thumbnails[indexed], _INDEXED[crop]
            )
            self.compared += len(scores)
            for row in np.argsort(scores):
                if scores[row] >= threshold and scores[row] > best.get(query[row], (0, 0, -1))[2]:
                    best[int(query[row])] = Match(int(query[row]), int(indexed[row]), float(scores[row]))
        return sorted(best.values())

    def _candidates(self, thumbnails: np.ndarray) -> list[tuple[int, int, int, int]]:
        """(query, its window, indexed picture, its window) for the nearest few pictures of each query."""
        distances, points = self._tree.query(
            _describe(thumbnails, _QUERIED), k=4, eps=2, distance_upper_bound=_REACH, workers=-1
        )
        found, rows = [], (len(thumbnails), -1)
        for query, (near, at) in enumerate(zip(distances.reshape(rows), points.reshape(rows), strict=True)):
            pictures: dict[int, tuple[int, int, int, int]] = {}
            for place in np.argsort(near)[: np.isfinite(near).sum()]:
                indexed, crop = divmod(int(at[place]), len(_INDEXED))
                pictures.setdefault(indexed, (query, place // 4, indexed, crop))
            found += list(pictures.values())[:_CANDIDATES]
        return found


def _sampler(spans: np.ndarray, count: int, blur: float) -> np.ndarray:
    """[n, count, SIDE]: Gaussian weights that take `count` even samples between each (start, stop)."""
    steps = (np.arange(count, dtype=np.float32) + 0.5) / count
    centres = np.clip((spans[:, :1] + (spans[:, 1:] - spans[:, :1]) * steps) * SIDE - 0.5, 0, SIDE - 1)
    exponents = np.square((np.arange(SIDE, dtype=np.float32) - centres[..., None]) / blur) / 2
    weights = np.exp(-np.minimum(exponents, 30))  # Smaller numbers are denormal, and slow.
    return weights / weights.sum(axis=2, keepdims=True)


def _sample(pictures: np.ndarray, windows: np.ndarray, count: int, blur: float) -> np.ndarray:
    rows, columns = _sampler(windows[:, :2], count, blur), _sampler(windows[:, 2:], count, blur)
    return rows @ pictures @ columns.transpose(0, 2, 1)


def _unit(values: np.ndarray) -> np.ndarray:
    return values / (np.sqrt(np.square(values).sum(axis=(-2, -1), keepdims=True)) + 1e-2)


def _describe(thumbnails: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """[thumbnails * windows, 24]: each window's lowest cosine frequencies, of unit length."""
    frequencies = np.arange(_FREQUENCIES)
    basis = np.cos(np.pi * frequencies[:, None] * (np.arange(16) + 0.5) / 16).astype(np.float32)
    rows, columns = (basis @ _sampler(spans, 16, 1.5) for spans in (windows[:, :2], windows[:, 2:]))
    spectrum = rows @ thumbnails[:, None].astype(np.float32) @ columns.transpose(0, 2, 1)
    # Photos have most of their energy in the lowest few, which would drown the rest; this drops the mean too.
    weights = np.hypot(frequencies[:, None], frequencies) ** 0.75
    return _unit(spectrum * weights).reshape(-1, _FREQUENCIES**2)[:, 1:]


def _agreement(first: np.ndarray, fixed: np.ndarray, second: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """The correlation of fine detail in each pair, after moving the second window to fit the first."""
    first, second = first.astype(np.float32), second.astype(np.float32)
    fixed, moving = _inner(fixed), _inner(moving)
    for count, blur in ((12, 2.0), (12, 2.0), (20, 1.2), (20, 1.2), (32, 0.8)):
        moving = _align(_sample(first, fixed, count, blur), _sample(second, moving, count, blur), moving)

    def detail(pictures: np.ndarray, windows: np.ndarray) -> np.ndarray:
        sampled = _sample(pictures, windows, 32, 0.8)
        fine = sampled - ndimage.gaussian_filter(sampled, 1.5, axes=(1, 2))
        # Otherwise the outline of any object on a plain ground would outweigh all that is inside it.
        return _unit(np.tanh(fine / 4))

    return (detail(first, fixed) * detail(second, moving)).sum(axis=(1, 2))


def _inner(windows: np.ndarray) -> np.ndarray:
    """Without the margins, which the other picture may lack."""
    return windows + 0.05 * (windows[:, [1, 0, 3, 2]] - windows)


def _align(target: np.ndarray, current: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """One Gauss-Newton step on the four edges of the windows that `current` was sampled from."""
    target, current = (_unit(x - x.mean(axis=(1, 2), keepdims=True)) for x in (target, current))
    count = target.shape[1]
    along = (np.arange(count, dtype=np.float32) + 0.5) / count
    down, across = np.gradient((target + current) * (count / 2), axis=(1, 2))
    slopes = [down * (1 - along[:, None]), down * along[:, None], across * (1 - along), across * along]
    jacobian = np.stack(slopes, axis=1).reshape(len(target), 4, -1)
    normal = jacobian @ jacobian.transpose(0, 2, 1) + 1e-2 * np.eye(4, dtype=np.float32)
    step = np.linalg.solve(normal, jacobian @ (target - current).reshape(len(target), -1, 1))[..., 0]
    extents = np.repeat(windows[:, 1::2] - windows[:, ::2], 2, axis=1)
    return windows + np.clip(step, -0.05, 0.05) * extents


class Duplicate(NamedTuple):
    key: str  # As `data.exclude` names the training example.
    path: str
    duplicates: str
    similarity: float


def find_duplicates(train: Split, tests: Sequence[Split], threshold: float = THRESHOLD) -> list[Duplicate]:
    """Holds the test sets' thumbnails in memory, and streams the training set past them."""
    check_range("The threshold", threshold, 0, 1)
    names: list[str] = []
    parts = []
    for test in tests:
        for positions, thumbnails in _thumbnails(test):
            names += map(test.name_of, positions.tolist())
            parts.append(thumbnails)
    index = Index(np.concatenate(parts))
    found = []
    for positions, queries in _thumbnails(train):
        for match in index.search(queries, threshold):
            position = int(positions[match.query])
            twin = names[match.indexed]
            found.append(Duplicate(train.key_of(position), train.name_of(position), twin, match.similarity))
    return found


def split_to_protect(source: Source) -> Split:
    """The test split, or else the validation split, or else everything there is."""
    return next(source.splits[role] for role in ("test", "validation", "train") if role in source.splits)


def split_to_clean(source: Source) -> Split:
    if "train" not in source.splits:
        raise UserError(f"{source.name} has no training split. Name the training data first, then --against.")
    return source.splits["train"]


def exclusion_list(duplicates: Iterable[Duplicate]) -> str:
    return "".join(f"{item.key}\t{item.duplicates}\t{item.similarity:.3f}\n" for item in duplicates)


def _thumbnails(split: Split) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    decoded = eval_input.map_pictures(split, thumbnail, ahead=256)
    progress = iter(tqdm(decoded, total=split.count, unit=" images", disable=None, leave=False, delay=1))
    while part := list(itertools.islice(progress, 256)):
        yield np.array([example.position for example, _ in part]), np.stack([small for _, small in part])
