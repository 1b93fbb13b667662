"""The ways a run can end other than by finishing, and the wording of 'did you mean'."""

import collections
import contextlib
import difflib
import sys
import traceback
from collections.abc import Iterable, Iterator


class UserError(ValueError):
    """The user's mistake. The message names the cause and the cure; the program exits with 2."""


class Interrupted(Exception):
    """Stopped by a signal, with everything saved; the program exits with 75."""


class RunFailed(RuntimeError):
    """A failure that we can explain, such as a full disk; the program exits with 1 and no traceback."""


class TemporaryFailure(RunFailed):
    """A fault of the storage or the network that may pass; the program exits with 75."""


class Refused(UserError, PermissionError):
    """The storage does not let us in, and would not at another try."""


class Diverged(RunFailed):
    """The loss or its gradient stopped being finite."""


EXPLAINED = (UserError, RunFailed, Interrupted, KeyboardInterrupt)  # They need no traceback.


def report(error: BaseException) -> int:
    """Prints one of `EXPLAINED`, and returns the exit status. At 2, a supervisor deletes the slice."""
    label, status = ("error: ", 2) if isinstance(error, UserError) else ("", 75)
    if isinstance(error, RunFailed):
        label, status = "failed: ", 75 if isinstance(error, TemporaryFailure) else 1
    message = "Interrupted. It is safe to rerun the command." if type(error) is KeyboardInterrupt else error
    print(f"vit-jax: {label}{message}", file=sys.stderr, flush=True)
    return status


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


def unknown_key(kind: str, given: str, valid: Iterable[str]) -> UserError:
    """Like `unknown`, but suggests only a misspelling or a misplacing: a different key would do harm."""
    names, (section, _, last) = list(valid), given.rpartition(".")

    def likeness(first: str, second: str) -> float:
        return difflib.SequenceMatcher(None, first.casefold(), second.casefold()).ratio()

    def is_slip(meant: str) -> bool:
        """Two letters at most are missing or added. Another digit is another key, as in beta1 and beta2."""
        letters = collections.Counter(last.casefold())
        letters.subtract(meant)
        wrong = "".join(letter * abs(count) for letter, count in letters.items())
        return len(wrong) <= 2 and not wrong.isdigit() and likeness(last, meant) >= 0.75

    if close := [name for name in names if is_slip(name.rpartition(".")[2])]:
        nearest = max(close, key=lambda name: likeness(given, name))
        return UserError(f"Unknown {kind} {given!r}. Did you mean {nearest!r}?")
    if beside := [name.rpartition(".")[2] for name in names if name.rpartition(".")[0] == section]:
        sections = [] if section else sorted({f"{name.split('.')[0]}.*" for name in names if "." in name})
        return UserError(f"Unknown {kind} {given!r}. Choose from: {', '.join(beside + sections)}.")
    return unknown(kind, given, dict.fromkeys(f"{name.split('.')[0]}.*" for name in names if "." in name))


def in_users_code(error: Exception, file: str) -> str:
    """An error with the last line that it passed in the user's `file`, and without our frames."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if file in frame.filename]
    where = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else file
    return f"{where}: {type(error).__name__}: {error}"


def check_choice(kind: str, given: object, valid: Iterable[object]) -> None:
    choices = list(valid)
    if given not in choices:
        raise unknown(kind, given, choices)


def check_range(name: str, value: float, low: float, high: float = float("inf")) -> None:
    """Refuses a value outside [low, high], and NaN."""
    if not low <= value <= high:
        bounds = f"at least {low}" if high == float("inf") else f"between {low} and {high}"
        raise UserError(f"{name} must be {bounds}, but is {value}.")


@contextlib.contextmanager
def blamed(what: str, owner: object) -> Iterator[None]:
    """Reports an error in `owner`, a user's class or instance, by its place in their file, after `what`."""
    try:
        yield
    except (UserError, RunFailed, MemoryError):
        raise
    except Exception as error:
        module = (owner if isinstance(owner, type) else type(owner)).__module__
        file = getattr(sys.modules.get(module), "__file__", None) or module
        raise UserError(f"{what} failed: {in_users_code(error, file)}") from error
