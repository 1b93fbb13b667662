"""The user's own receivers of logged rows."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from vit_jax.errors import RunFailed, UserError
from vit_jax.runtime import hosts

if TYPE_CHECKING:  # CLU's writers import TensorFlow.
    from clu.metric_writers import MetricWriter

Callback: TypeAlias = "Callable[[dict[str, Any]], object] | MetricWriter"


class Callbacks:
    """Every host makes one and calls `give`, but only the lead host's callbacks count."""

    def __init__(self, callbacks: Iterable[Callback] = ()) -> None:
        self._functions: list[Callable[[dict[str, Any]], object]] = []
        self._count = hosts.on_lead(lambda: self._accept(callbacks))

    def _accept(self, callbacks: Iterable[Callback]) -> int:
        if not isinstance(callbacks, Iterable) or isinstance(callbacks, str | Mapping):
            raise UserError(f"callbacks must be a list, as in callbacks=[print], but is {callbacks!r}.")
        self._functions = [_as_function(item, f"callbacks[{i}]") for i, item in enumerate(callbacks)]
        return len(self._functions)

    def give(self, row: Mapping[str, Any]) -> BaseException | None:
        """Returns a failure on all hosts or on none, so that they can save together before they raise it."""
        if not self._count:
            return None
        failure = None
        try:
            for function in self._functions:
                function(dict(row))
        except (Exception, SystemExit) as error:  # Not a second Ctrl-C, which means to quit without saving.
            failure = error
        name = hosts.on_lead(lambda: None if failure is None else type(failure).__name__)
        if name and failure is None:
            return RunFailed(f"A callback raised {name} on host 0, at step {row['step']}.")
        return failure


def write_row(writer: "MetricWriter", row: Mapping[str, Any]) -> None:
    writer.write_scalars(row["step"], {key: value for key, value in row.items() if key != "step"})


def _as_function(callback: Any, name: str) -> Callable[[dict[str, Any]], object]:
    if hasattr(callback, "write_scalars") and hasattr(callback, "flush"):
        if isinstance(callback, type):
            raise UserError(f"{name} is the class {callback.__name__}. Pass an instance of it.")

        def write(row: dict[str, Any]) -> None:
            write_row(callback, row)
            callback.flush()  # An asynchronous writer reports its failures here.

        return write
    if not callable(callback):
        raise UserError(f"{name} is {callback!r}, which is neither callable nor a CLU MetricWriter.")
    if inspect.iscoroutinefunction(callback):
        raise UserError(f"{name} is an async function, which nothing would await. Pass a plain function.")
    try:
        inspect.signature(callback, follow_wrapped=False).bind({})
    except TypeError as error:
        raise UserError(f"{name} must take one argument, the logged row: {error}.") from None
    except ValueError:
        pass  # Some built-in functions have no signature.
    return callback
