"""How common a head's probabilities take each class to be. By Bayes's rule, its biases can change that."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from vit_jax.errors import UserError, unknown

Choice = str | Sequence[float] | Mapping[str, float]
UNEVEN = 1.5  # The commonest class over the rarest.
_RAREST = 1e-12  # A class that never occurs still needs a finite bias.
_FORMS = "equal, data, a number for each class as in 9,1, or names with numbers as in cat=9,dog=1"


@dataclasses.dataclass(frozen=True)
class Frequencies:
    """The share of images that have each class. Under sigmoids, they need not add up to 1."""

    assumed: tuple[float, ...]
    data: tuple[float, ...] | None  # Of the training images, if they were counted.

    @classmethod
    def of(cls, assumed: np.ndarray, data: np.ndarray) -> "Frequencies":
        return cls(tuple(assumed.tolist()), tuple(data.tolist()))

    def expecting(self, choice: Choice, labels: Sequence[str], sigmoid: bool) -> "Frequencies":
        if isinstance(choice, str) and choice == "equal":
            return dataclasses.replace(self, assumed=tuple(equal(len(labels), sigmoid).tolist()))
        if not (isinstance(choice, str) and choice == "data"):
            return dataclasses.replace(self, assumed=tuple(_shares(choice, labels, sigmoid).tolist()))
        if self.data is None:
            raise UserError(
                "These weights do not record how common their training classes were. Give the frequencies as"
                " numbers, as in 9,1. `vit-jax data check` counts them."
            )
        return dataclasses.replace(self, assumed=self.data)

    def log_odds(self, sigmoid: bool) -> np.ndarray:
        """What the assumption adds to each logit."""
        shares = np.array(self.assumed)
        return np.log(shares.clip(_RAREST)) - sigmoid * np.log((1 - shares).clip(_RAREST))

    def describe(self, sigmoid: bool) -> str:
        """What the probabilities assume, or "" if the classes are even in that and in the data."""
        if not _is_even(self.assumed, sigmoid):
            is_own = self.data is not None and np.allclose(self.assumed, self.data)
            whose = "the class frequencies of the training data" if is_own else "these class frequencies"
            return f"The probabilities assume {whose}: {_span(self.assumed)}."
        if self.data is None or _is_even(self.data, sigmoid):
            return ""
        even = "each label is on half of the images" if sigmoid else "all classes are equally common"
        return (
            f"The probabilities assume that {even}. In the training data they range {_span(self.data)}; to"
            " expect that, pass --frequencies=data to predict or export."
        )


def equal(num_classes: int, sigmoid: bool) -> np.ndarray:
    return np.full(num_classes, 0.5 if sigmoid else 1 / num_classes)


def _is_even(shares: Sequence[float], sigmoid: bool) -> bool:
    present = [share for share in (*shares, *(1 - share for share in shares if sigmoid)) if share]
    return max(present) < UNEVEN * min(present)


def _span(shares: Sequence[float]) -> str:
    return f"from {100 * min(shares):.3g}% to {100 * max(shares):.3g}%"


def _shares(choice: Choice, labels: Sequence[str], sigmoid: bool) -> np.ndarray:
    try:
        listed = _parse(choice) if isinstance(choice, str) else choice
        values = np.array(_in_order(listed, labels) if isinstance(listed, Mapping) else listed, float)
    except UserError:
        raise
    except (ValueError, TypeError):
        raise UserError(f"The frequencies must be {_FORMS}, not {choice!r}.") from None
    if values.shape != (len(labels),):
        raise UserError(f"There are {values.size:,} frequencies, but the head has {len(labels):,} classes.")
    if sigmoid and not ((values >= 0) & (values <= 1)).all():
        raise UserError("Each label's frequency is the share of images that have it, from 0 to 1.")
    if not ((values >= 0).all() and 0 < values.sum() < np.inf):
        raise UserError("The frequencies must be finite and not negative, and one must be above 0.")
    return values if sigmoid else values / values.sum()


def _parse(text: str) -> list[float] | dict[str, float]:
    items = [item.rpartition("=") for item in text.split(",")]
    if not any(sign for _, sign, _ in items):
        return [float(number) for *_, number in items]
    named = {name.strip(): float(number) for name, _, number in items}
    if len(named) < len(items) or "" in named:
        raise ValueError(text)
    return named


def _in_order(named: Mapping[str, float], labels: Sequence[str]) -> list[float]:
    if strangers := named.keys() - set(labels):
        raise unknown("class among the frequencies:", min(strangers), labels)
    if missing := [label for label in labels if label not in named]:
        raise UserError(f"The frequencies leave out {len(missing):,} class(es), such as {missing[0]!r}.")
    return [named[label] for label in labels]
