"""The ways a run can end other than by finishing, and the wording of 'did you mean'."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """The user's mistake. The message names the cause and the cure; the program exits with 2."""


class Interrupted(Exception):
    """Stopped by a signal, with everything saved; the program exits with 75."""


class RunFailed(RuntimeError):
    """A failure that we can explain, such as a full disk; the program exits with 1 and no traceback."""


class Diverged(RunFailed):
    """The loss or its gradient stopped being finite."""


def unknown(kind: str, given: object, valid: Iterable[object]) -> UserError:
    """An error for a name that does not exist, with the nearest one that does."""
    names = [str(name) for name in valid]
    by_folded = {name.casefold(): name for name in names}
    nearest = difflib.get_close_matches(str(given).casefold(), by_folded, n=1, cutoff=0.4)
    message = f"Unknown {kind} {given!r}."
    if nearest:
        message += f" Did you mean {by_folded[nearest[0]]!r}?"
    if len(names) <= 12 or not nearest:
        message += f" Choose from: {', '.join(names[:40])}{', ...' if len(names) > 40 else ''}."
    return UserError(message)


def check_choice(kind: str, given: object, valid: Iterable[object]) -> None:
    choices = list(valid)
    if given not in choices:
        raise unknown(kind, given, choices)


def check_range(name: str, value: float, low: float, high: float = float("inf")) -> None:
    """Refuses a value outside [low, high], and NaN."""
    if not low <= value <= high:
        bounds = f"at least {low}" if high == float("inf") else f"between {low} and {high}"
        raise UserError(f"{name} must be {bounds}, but is {value}.")
