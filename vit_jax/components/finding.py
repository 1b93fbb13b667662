"""Finds a component by its built-in name, or by `module:Name`."""

import contextlib
import contextvars
import dataclasses
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from vit_jax.errors import UserError, in_users_code, unknown

_MAY_IMPORT = contextvars.ContextVar("may_import", default=True)


class Unavailable(UserError):
    """A component's code is missing or has changed. A file that names it is not damaged."""


@dataclasses.dataclass(frozen=True)
class _NoKeys:
    pass


class Kind:
    """One sort of component. `key` is the config key that names one of them, or several."""

    def __init__(self, key: str, built_in: Mapping[str, Any], base: type = object) -> None:
        self.key, self.built_in, self.base = key, built_in, base

    def chosen(self, value: Any) -> tuple[str, ...]:
        """The names of the components that a value of `key` stands for."""
        return tuple(value) if isinstance(value, tuple | list) else (value,)

    def find(self, name: str) -> Any:
        if name in self.built_in:
            return self.built_in[name]
        if not is_external(name):
            raise UserError(f"{unknown(self.key, name, self.built_in)} Or name your own, as module:Name.")
        module_name, _, attribute = name.partition(":")
        module = import_module(module_name, f"{self.key}={name}")
        # A module's own __getattr__ may import others.
        component = getattr(module, attribute, None) if _MAY_IMPORT.get() else vars(module).get(attribute)
        if component is None and module_name == "__main__":
            raise Unavailable(
                f"{self.key}={name} is not defined in this script or notebook. Define or import it here."
                " For a command, put it in a module and pass --import=MODULE."
            )
        if component is None:
            offered = [n for n, value in vars(module).items() if n[0] != "_" and not self.objection(value)]
            where = vars(module).get("__file__") or module_name
            raise Unavailable(f"{self.key}={name}: {unknown(f'name in {where}:', attribute, offered)}")
        if objection := self.objection(component):
            raise Unavailable(f"{self.key}={name} {objection}.")
        return component

    def objection(self, component: Any) -> str | None:
        """Why something cannot be a component of this kind."""
        if not (isinstance(component, type) and issubclass(component, self.base)):
            return f"is not a subclass of {self.base.__module__}.{self.base.__name__}"
        if missing := getattr(component, "__abstractmethods__", None):
            return f"must define {', '.join(sorted(missing))}"
        config = self.config_class(component)
        if inspect.get_annotations(config) and "__dataclass_fields__" not in vars(config):
            return "needs @dataclasses.dataclass(frozen=True) on its Config"
        return None

    def config_class(self, component: Any) -> type:
        """The dataclass whose fields are the component's keys."""
        return getattr(component, "Config", _NoKeys)


def is_external(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*", name))


def import_module(name: str, asked_by: str) -> ModuleType:
    """From Python's path, or else from the current folder, which an installed command's path lacks."""
    if name in sys.modules:
        return sys.modules[name]
    if not all(map(str.isidentifier, name.split("."))):
        raise Unavailable(f"{asked_by}: give the module as `import` takes it, such as mine or project.mine.")
    if not _MAY_IMPORT.get():
        raise Unavailable(
            f"This file needs {asked_by}, and vit-jax never imports code because a file names it. If you"
            f" trust that module, pass --import={name} to the command, or `import {name}` first in Python."
        )
    search_current_folder()
    try:
        return importlib.import_module(name)
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            cure = " Leave out the .py." if name.endswith(".py") else ""
            raise Unavailable(
                f"{asked_by}: there is no module {name} in {os.getcwd()} or on Python's path.{cure}"
            ) from None
        raise Unavailable(f"{asked_by}: {in_users_code(error, name.replace('.', os.sep))}") from error


def search_current_folder() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()  # A notebook may have just written the file.


@contextlib.contextmanager
def only_imported() -> Iterator[None]:
    """For names that come from a stored file: they are found only in modules that are already imported."""
    token = _MAY_IMPORT.set(False)
    try:
        yield
    finally:
        _MAY_IMPORT.reset(token)
