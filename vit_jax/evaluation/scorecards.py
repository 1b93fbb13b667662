"""All the scores of a classifier on a split, as scikit-learn defines them, gathered a batch at a time."""

import base64
import contextlib
import dataclasses
import functools
import io
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from vit_jax import data, faults, measures
from vit_jax.data import images
from vit_jax.data.pipeline import eval_input
from vit_jax.data.sources import audit
from vit_jax.evaluation.evaluator import Better, named
from vit_jax.forward import Rows, collect
from vit_jax.objectives.supervised import cross_entropy, dense_targets
from vit_jax.runtime import hosts

_MISTAKES = 24
_THUMBNAIL_PIXELS = 96
_BINS = 10


def judge(
    logits: jax.Array, labels: jax.Array, loss: str = "softmax", multi_label: bool = False
) -> dict[str, Any]:
    """Each example's five best classes, the first one's probability, its loss, and its true classes.

    `multi_label` adds "label_scores", which rise with each label's probability and are 0 at one half.
    """
    classes = logits.shape[-1]
    # On a CPU, XLA sorts whole rows if top_k's values are sliced or are not float32.
    best, top = logits.max(-1), jax.lax.top_k(logits.astype(jnp.float32), min(5, classes))[1]
    softmax = jnp.exp(best - jax.nn.logsumexp(logits, -1))
    judged = {
        "top": top,
        "probability": softmax if loss == "softmax" else jax.nn.sigmoid(best),
        "loss": cross_entropy(logits, dense_targets(labels, classes), loss),
        "truth": labels.reshape(len(labels), -1),
    }
    if multi_label:
        exact = logits.astype(jnp.float32)
        judged["label_scores"] = jax.nn.log_softmax(exact) + jnp.log(2) if loss == "softmax" else exact
    return judged


def hits(rows: Rows) -> np.ndarray:
    """[examples, ranks]. With several labels an example, a prediction is right if it is any of them."""
    return (rows["top"][:, :, None] == rows["truth"][:, None]).any(-1)


def score(rows: Rows) -> dict[str, Any]:
    right = hits(rows)
    return {
        "accuracy": float(right[:, 0].mean()),
        "top5": float(right.any(-1).mean()),
        "loss": float(rows["loss"].mean(dtype=np.float64)),
        "count": len(right),
    }


def _true_class(rows: Rows) -> np.ndarray:
    """One class an example: of several labels, the predicted one if it is among them, else the first."""
    return np.where(hits(rows)[:, 0], rows["top"][:, 0], rows["truth"][:, 0])


def breakdown(rows: Rows, names: Sequence[str]) -> dict[str, Any]:
    """A "per_class" entry for every class, and the "confusion" matrix's non-zero [true, predicted, count].

    The matrix's classes are positions in "per_class". A class with no example has the accuracy None.
    """
    example, slot = np.nonzero(rows["truth"] >= 0)
    labels = rows["truth"][example, slot]
    counts = np.bincount(labels, minlength=len(names)).tolist()
    right = np.bincount(labels, hits(rows)[example, 0], minlength=len(names)).tolist()
    pairs = np.stack([_true_class(rows), rows["top"][:, 0]], axis=1)
    cells, sizes = np.unique(pairs[pairs[:, 0] >= 0], axis=0, return_counts=True)
    return {
        "per_class": [
            {"label": name, "count": count, "accuracy": won / count if count else None}
            for name, count, won in zip(names, counts, right, strict=True)
        ],
        "confusion": np.column_stack([cells, sizes]).tolist(),
    }


def mistakes(rows: Rows, names: Sequence[str], split: data.Split, thumbnails: bool) -> list[dict[str, Any]]:
    """The most confident errors, which is where wrong labels show."""
    truth = _true_class(rows)
    wrong = np.flatnonzero((truth != rows["top"][:, 0]) & (truth >= 0))
    worst = wrong[np.argsort(-rows["probability"][wrong], kind="stable")[:_MISTAKES]]
    found = [
        {
            "label": names[truth[row]],
            "predicted": names[rows["top"][row, 0]],
            "probability": float(rows["probability"][row]),
        }
        for row in worst
    ]
    return pictured(found, split.select(rows["index"][worst]), thumbnails)


def pictured(entries: Sequence[Mapping[str, Any]], split: data.Split, thumbnails: bool = True) -> list[Any]:
    """An entry for each image of `split`, with its name. The first few get a thumbnail: a JPEG in base64."""
    found = [{"name": split.name_of(index), **entry} for index, entry in enumerate(entries)]
    if thumbnails and found:
        first = split.select(range(min(split.count, _MISTAKES)))
        for example, thumbnail in eval_input.map_pictures(first, lambda x: as_thumbnail(small(x))):
            found[example.position]["thumbnail"] = thumbnail
    return found


def reliability(rows: Rows) -> list[dict[str, Any]]:
    """The images by the probability of their likeliest class, and how often that class is right."""
    bins = np.minimum(np.nan_to_num(rows["probability"]) * _BINS, _BINS - 1).astype(int)
    counts, stated, right = (
        np.bincount(bins, x, _BINS) for x in (None, rows["probability"], hits(rows)[:, 0])
    )
    return [
        {"count": int(n), "probability": float(stated[at] / n), "accuracy": float(right[at] / n)}
        for at, n in enumerate(counts)
        if n
    ]


def small(picture: images.Picture, side: int = _THUMBNAIL_PIXELS) -> Image.Image:
    if isinstance(picture, np.ndarray) and picture.shape[2] > 4:  # Spectral bands: show the first three.
        picture = picture[..., :3]
    image = Image.fromarray(images.to_array(picture, 3))
    image.thumbnail((side, side))
    return image


def as_thumbnail(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()


def metric_directions(multi_label: bool, predicts: measures.Prediction = "classes") -> Better:
    """The numbers that a head gets, and whether each is better high or low."""
    if predicts != "classes":
        return {name: each.better for name, each in measures.BY_PREDICTION[predicts].items()} | {
            "count": "high"
        }
    even = measures.main(predicts, multi_label)
    return {
        "accuracy": "high",
        "top5": "high",
        "loss": "low",
        "count": "high",
        even: "high",
        "macro_f1": "high",
    }


@dataclasses.dataclass(frozen=True)
class Scorecard:
    rows: Rows  # What `judge` gave, in the split's order.
    names: Sequence[str]
    true: np.ndarray  # For each class: the images that have it,
    predicted: np.ndarray  # those that the model gave it,
    right: np.ndarray  # and those that are both.
    average_precision: np.ndarray | None = None  # For multi-label data.

    def metrics(self) -> dict[str, Any]:
        """A class with no image has no recall, so the means are over the others."""
        by_class, has_images = self._by_class(), self.true > 0
        if self.average_precision is None:
            means = {"balanced_accuracy": by_class["recall"], "macro_f1": by_class["f1"]}
        else:
            means = {"map": self.average_precision, "macro_f1": by_class["f1"]}
        return score(self.rows) | {
            name: float(values[has_images].mean()) if has_images.any() else 0.0
            for name, values in means.items()
        }

    def breakdown(self) -> dict[str, Any]:
        """`breakdown`, with more about each class."""
        details = breakdown(self.rows, self.names)
        for name, values in {"predicted": self.predicted, **self._by_class()}.items():
            for entry, value in zip(details["per_class"], values.tolist(), strict=True):
                entry[name] = value
        return details

    def _by_class(self) -> dict[str, np.ndarray]:
        scores = {
            "precision": self.right / np.maximum(self.predicted, 1),
            "recall": self.right / np.maximum(self.true, 1),
            "f1": 2 * self.right / np.maximum(self.true + self.predicted, 1),
        }
        return (
            scores
            if self.average_precision is None
            else scores | {"average_precision": self.average_precision}
        )


class Tally:
    """Takes what `judge` gives for each batch, and keeps a few numbers for each image."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._parts: list[Rows] = []
        self._counts = np.zeros((3, len(names)), np.int64)  # True, predicted and right.
        self._ranking: AveragePrecision | None = None

    def add(self, part: Rows) -> None:
        self._parts.append({name: array for name, array in part.items() if name != "label_scores"})
        if "label_scores" in part:
            self._add_several(part["label_scores"], part["truth"])
            return
        labelled = part["truth"][:, 0] >= 0
        true, predicted = part["truth"][labelled, 0], part["top"][labelled, 0]
        for counts, classes in zip(self._counts, (true, predicted, true[true == predicted]), strict=True):
            np.add.at(counts, classes, 1)

    def _add_several(self, scores: np.ndarray, truth: np.ndarray) -> None:
        is_true, is_predicted = np.zeros(scores.shape, bool), scores > 0
        image, slot = np.nonzero(truth >= 0)
        is_true[image, truth[image, slot]] = True
        self._counts += [each.sum(0) for each in (is_true, is_predicted, is_true & is_predicted)]
        self._ranking = self._ranking or AveragePrecision(len(self._names))
        self._ranking.add(scores, is_true)

    def rows(self) -> Rows:
        return collect(iter(self._parts))

    def scorecard(self) -> Scorecard:
        true, predicted, right = self._counts
        ranked = self._ranking.result() if self._ranking else None
        return Scorecard(self.rows(), self._names, true, predicted, right, ranked)

    def close(self) -> None:
        if self._ranking:
            self._ranking.close()


def scorecard(parts: Iterable[Rows], names: Sequence[str]) -> Scorecard:
    with contextlib.closing(Tally(names)) as tally:
        for part in parts:
            tally.add(part)
        return tally.scorecard()


def of_predictions(draws: Sequence[np.ndarray], labels: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """The scores of a method that gives classes and no probabilities, as means over its `draws`."""
    rows = {"truth": labels[:, None], "loss": np.zeros(len(labels)), "index": np.arange(len(labels))}
    cards = [scorecard([rows | {"top": predicted[:, None]}], names) for predicted in draws]
    metrics, breakdowns = [card.metrics() for card in cards], [card.breakdown() for card in cards]

    def means(each: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> dict[str, Any]:
        return {
            key: None if each[0][key] is None else float(np.mean([one[key] for one in each])) for key in keys
        }

    result = means(metrics, ("accuracy", "balanced_accuracy", "macro_f1")) | {"count": len(labels)}
    if len(draws) == 1:
        return result | breakdowns[0]
    by_class = zip(*(breakdown["per_class"] for breakdown in breakdowns), strict=True)
    varying = ("accuracy", "predicted", "precision", "recall", "f1")
    return result | {"per_class": [entries[0] | means(entries, varying) for entries in by_class]}


def run_metrics(cards: Mapping[str, Scorecard]) -> dict[str, Any]:
    """The "validation/" and "eval/" numbers of a run's row, from each held-out split's scorecard."""
    return named({role: card.metrics() for role, card in cards.items()})


def for_a_run(results: Mapping[str, Mapping[str, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A run's numbers and its evaluation.json, from each held-out split's numbers and lists."""
    every = named(results)
    details = {name: x for name, x in every.items() if isinstance(x, list) and name.startswith("eval/")}
    return {name: x for name, x in every.items() if not isinstance(x, list)}, details


def run_details(cards: Mapping[str, Scorecard], source: data.Source) -> dict[str, Any]:
    """What evaluation.json says about the test split, or else about the validation split."""
    if not cards:
        return {}
    role = "test" if "test" in cards else "validation"
    card, split = cards[role], source.splits[role]
    details = card.breakdown()
    details["mistakes"] = mistakes(card.rows, card.names, split, hosts.is_lead())
    details["reliability"] = reliability(card.rows)
    if (trained := audit.class_counts(source, "train")) is not None:
        details["train_counts"] = trained.tolist()
    return {f"eval/{key}": value for key, value in details.items()}


def score_logits(
    source: data.Source,
    batches: Mapping[str, Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]],
    loss: str = "softmax",
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The numbers and evaluation.json that training would give, from logits that are at hand.

    For "validation" and "test", `batches` gives (logits, labels, positions in the split), in any order.
    """
    judged = jax.jit(functools.partial(judge, loss=loss, multi_label=source.multi_label))
    cards = {
        role: scorecard(
            (jax.device_get(judged(logits, labels)) | {"index": index} for logits, labels, index in each),
            source.class_names,
        )
        for role, each in batches.items()
    }
    return run_metrics(cards), run_details(cards, source)


# Each label's exact average precision, without holding every image's score for every label.
#
# The precision at a true label's score needs only how many images score at least as high. The true labels'
# scores are few, and stay in memory. The others wait in a temporary file, and are counted a block at a time.


_BYTES_IN_MEMORY = 32 << 20
_SCORES_A_BLOCK = 1 << 21
_NEXT_LABEL = np.uint64(1 << 32)


class AveragePrecision:
    def __init__(self, num_labels: int) -> None:
        self._num_labels = num_labels
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        self._true_keys = [np.zeros(0, np.uint64)]
        self._lowest_true = np.full(num_labels, np.inf, np.float32)

    def add(self, scores: np.ndarray, is_true: np.ndarray) -> None:
        """Both are [images, labels]."""
        scores = np.fmax(scores, -np.inf, dtype=np.float32)  # NaN ranks last.
        labels, true_scores = np.nonzero(is_true)[1], scores[is_true]
        self._true_keys.append(_keys(labels, true_scores))
        np.minimum.at(self._lowest_true, labels, true_scores)
        with faults.explained(tempfile.gettempdir()):
            self._file.write(scores.tobytes())

    def result(self) -> np.ndarray:
        """As scikit-learn's: tied scores share one threshold, and a label that no image has gets 0."""
        true = np.sort(np.concatenate(self._true_keys))
        labels = (true // _NEXT_LABEL).astype(np.intp)
        ends = (true // _NEXT_LABEL + np.uint64(1)) * _NEXT_LABEL

        def at_least_as_high(keys: np.ndarray) -> np.ndarray:
            return np.searchsorted(keys, ends) - np.searchsorted(keys, true)

        retrieved = np.zeros(len(true), np.int64)
        self._file.seek(0)
        while block := self._file.read(4 * self._num_labels * max(1, _SCORES_A_BLOCK // self._num_labels)):
            scores = np.frombuffer(block, np.float32).reshape(-1, self._num_labels)
            matters = scores >= self._lowest_true
            retrieved += at_least_as_high(np.sort(_keys(np.nonzero(matters)[1], scores[matters])))
        sums = np.bincount(labels, at_least_as_high(true) / retrieved, self._num_labels)
        return sums / np.maximum(np.bincount(labels, minlength=self._num_labels), 1)

    def close(self) -> None:
        self._file.close()


def _keys(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Integers that sort by label and then by score, so that one search serves all labels."""
    bits = (scores + np.float32(0)).view(np.uint32)  # The sum turns -0.0 into 0.0.
    return labels.astype(np.uint64) * _NEXT_LABEL + np.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))
