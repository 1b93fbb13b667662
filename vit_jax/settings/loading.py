"""Finds a config by name or path, and applies overrides in such a way that its references follow them."""

import dataclasses
import importlib
import inspect
import json
import pathlib
import pkgutil
import re
import runpy
import sys
from collections.abc import Callable, Container, Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference

from vit_jax import components, limits, migrations, storage
from vit_jax.errors import UserError, check_choice, in_users_code, unknown
from vit_jax.models import ModelSpec
from vit_jax.settings import phases, provenance, schema, sweep_section, unused

_PACKAGE = "vit_jax.configs"


def names() -> list[str]:
    """The installed configs. Modules whose names start with an underscore are parts that they share."""
    modules = pkgutil.iter_modules([str(pathlib.Path(__file__).parents[1] / "configs")])
    return sorted(m.name for m in modules if not m.name.startswith("_"))


def arguments(name: str) -> dict[str, Any]:
    """An installed config's arguments, with their defaults."""
    parameters = inspect.signature(_module(name).get_config).parameters
    return {key: parameter.default for key, parameter in parameters.items()}


def variants(name: str) -> list[str]:
    """The rows of an installed config's table, each as `load_config` takes it."""
    return [f"{name}:{text}" for text in getattr(_module(name), "VARIANTS", ())] or [name]


def _module(name: str) -> Any:
    check_choice("config", name, names())
    return importlib.import_module(f"{_PACKAGE}.{name}")


def load_config(config: Any, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """A complete config with checked keys and types.

    Args:
      config: "NAME", "NAME:key=value,key=value", a .py file with `get_config` (arguments likewise), a
        workdir's config.json, or a ConfigDict or dict with any of the keys.
      overrides: Values by dotted key. Text is parsed as on the command line. A key that the config derives
        from an overridden one, through a reference, follows it.
    """
    source = config if isinstance(config, ConfigDict | Mapping) else _read(str(config))
    limits.check_nesting("The config", source)
    sweep, overrides = source.get("sweep"), dict(overrides or {})
    sweep = sweep.to_dict() if isinstance(sweep, ConfigDict) else sweep
    is_stored = source is not config and str(config).endswith(".json")
    with components.only_imported(is_stored):
        settings, given = _settings(source)
        loaded = filled(settings)
        if is_stored:
            external_components(schema.flat(loaded))
    mark_given(loaded, given)
    if sweep is not None:
        sweep, overrides = sweep_section.read(sweep, overrides, loaded, is_stored)
    earlier = given - overrides.keys() if overrides else set()
    before = schema.flat(loaded) if earlier else {}
    override(loaded, overrides)
    if earlier:  # What the overrides have made idle is merely inherited.
        mark_given(loaded, given_keys(loaded) - unused.newly(earlier, before, schema.flat(loaded)))
    if sweep is not None:
        with loaded.unlocked():
            loaded.sweep = sweep
    return loaded


def _settings(source: Any) -> tuple[dict[str, Any], set[str]]:
    """The keys that are set, with their values, and those of them that the user gave."""
    settings = settings_of(source)
    has_slots = any(isinstance(field, schema.Slot) for _, field in schema.fields_of(source))
    is_whole = all(section in source for section, _ in schema.DECLARATIONS if section)
    if has_slots or not (is_whole or "set_keys" in source):
        return settings, given_keys(source)
    # A run's config.json has every key. One that it does not list as set counts only if it was edited.
    settings.pop("set_keys", None)
    known = schema.keys(schema.choices(settings))
    changed = [name for name, value in settings.items() if not _is_default(value, known.get(name))]
    # A sweep's values stand against those of its base, even if they are the defaults.
    listed = migrations.config(source, list(settings) if "sweep" in source else changed)["set_keys"]
    if not isinstance(listed, list | tuple) or not all(isinstance(name, str) for name in listed):
        raise UserError(f"set_keys must be a list of config keys, not {listed!r}.")
    counted = {*listed, *changed}
    return {name: x for name, x in settings.items() if name in counted}, counted - set(listed)


def _is_default(value: Any, key: components.Key | None) -> bool:
    value = components.as_tuples(value)
    return key is not None and type(value) is type(key.default) and value == key.default


def given_keys(config: Any) -> set[str]:
    """The keys that the user set, and that the config does not merely inherit."""
    return {name for name, field in schema.fields_of(config) if getattr(field, "is_given", True)}


def mark_given(config: ConfigDict, names: Container[str]) -> None:
    for name, slot in schema.fields_of(config):
        slot.is_given = slot.is_set and name in names


def filled(settings: Mapping[str, Any]) -> ConfigDict:
    """The defaults, with these values and formulas by dotted key."""
    _set_all(config := schema.defaults(), settings)
    if config.about.published:
        provenance.check_published(config)
    return config


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    if not overrides:
        return
    settings = settings_of(config)
    derived = {name: config[name] for name, x in settings.items() if isinstance(x, Formula)}
    follows_epochs = depends_on(settings, "total_steps", "epochs")
    if schema.convert("epochs", overrides.get("epochs")) and not follows_epochs:
        overrides = {"total_steps": None, **overrides}  # It would silently outrank the epochs.
    _set_all(config, overrides)
    for name in overrides:
        _check_unset(config, name)
    unset = [name for name, x in derived.items() if x is not None and config.get(name, x) is None]
    if lost := [name for name in unset if name not in overrides]:
        sources = ", ".join(sorted({source for name in lost for source in _names_in(settings[name])}))
        raise UserError(
            f"The config works out {', '.join(lost)} from {sources}, and that is now unset. Give each a"
            f" value, or do without: {' '.join(f'--config.{name}=None' for name in lost)}"
        )
    if config.about.published:
        provenance.check_published(config)


def _set_all(config: ConfigDict, settings: Mapping[str, Any]) -> None:
    for name in settings.keys() & schema.CHOICES.keys():  # First, since they bring their components' keys.
        set_value(config, name, settings[name], schema.key_of(name))
    known = schema.keys(config)
    for name, value in settings.items():
        if name not in schema.CHOICES:
            set_value(config, name, value, known.get(name))


def external_components(values: Mapping[str, Any]) -> list[str]:
    """Finds every `module:Name` that a whole config by dotted key names."""
    named = [(key, values[key]) for key in schema.CHOICES]
    named += [("model.family", values["model.name"]), ("data.source", values["evaluators.fewshot_source"])]
    named += [each for phase in phases.read(values) for each in schema.choices(phase.changes).items()]
    found = set()
    for kind, value in ((schema.CHOICES[key], value) for key, value in named if value):
        for name in filter(components.is_external, kind.chosen(value)):
            if kind.find(name) not in kind.built_in.values() or kind.key != "data.source":  # Not a path.
                found.add(name)
    return sorted(found)


def _check_unset(config: ConfigDict, name: str) -> None:
    """None leaves a model's key to its default, so it cannot also be a value of that key."""
    if name.startswith("model.") and config[name] is None:
        own = ModelSpec.keys_with({"family": config.model.family}).get(name.removeprefix("model."))
        if own and own.optional and own.default is not None:
            raise UserError(
                f"{name}=None would leave it at its default, {own.default}. Make None its default in the"
                " backbone's Config, or turn it off with another value."
            )


def set_value(config: ConfigDict, name: str, value: Any, key: components.Key | None = None) -> None:
    key = key or schema.key_of(name, config)
    if isinstance(value, Formula):
        slots, sources = dict(schema.fields_of(config)), sorted(_names_in(value))
        for source in sources:
            schema.key_of(source, config)
        value = _Derived(name, key, value, {source: slots[source] for source in sources})
    else:
        value = schema.convert(name, value, key)
    section, _, last = name.rpartition(".")
    (config[section] if section else config)[last] = value


def is_sweep(config: ConfigDict) -> bool:
    return "sweep" in config


def as_json(config: ConfigDict) -> dict[str, Any]:
    return json.loads(json.dumps(config.to_dict()))


def _read(text: str) -> Any:
    if text.endswith(".json"):
        return storage.read_object(text)
    match = re.fullmatch(r"(.*?\.py)(?::(.*))?", text)
    if not match:
        name, _, given = text.partition(":")
        return _call(_module(name).get_config, name, given)
    path = pathlib.Path(match[1]).expanduser()
    limits.check_file(path)
    if not path.is_file():
        raise UserError(
            f"The config file {path} does not exist. `vit-jax list configs` shows the installed ones."
        )
    if not components.MAY_IMPORT.get() and not _is_imported(path):
        raise components.Unavailable(
            f"This file needs {path}, and vit-jax never runs code because a file names it. If you trust it,"
            f" pass --import={path.stem} to the command, or `import {path.stem}` first in Python. Its folder"
            " must be the current one, or on Python's path."
        )
    components.search_current_folder()  # For its imports.
    try:
        function = runpy.run_path(str(path)).get("get_config")
        if not callable(function):
            raise UserError(f"{path} must define get_config().")
        config = _call(function, str(path), match[2] or "")
    except UserError:
        raise
    except Exception as error:
        raise UserError(in_users_code(error, str(path))) from error
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"get_config in {path} must return a ConfigDict, not {type(config).__name__}.")
    return config


def _is_imported(path: pathlib.Path) -> bool:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return any(
        str(file).endswith(path.name) and pathlib.Path(str(file)).resolve() == path.resolve()
        for file in files
    )


def _call(get_config: Callable[..., Any], name: str, text: str) -> Any:
    """Passes "a=1,b=x" as keywords, each converted to its default's type."""
    parameters = inspect.signature(get_config).parameters
    if list(parameters) in (["arg"], ["config_string"]):  # ml_collections' own convention.
        return get_config(text) if text else get_config()
    keywords: dict[str, Any] = {}
    for part in re.split(r",(?=\s*\w+=)", text) if text else ():
        key, equals, value = (word.strip() for word in part.partition("="))
        if not parameters:
            raise UserError(f"The config {name} takes no arguments; change its keys with --config.KEY=VALUE.")
        if not equals:
            raise UserError(f"Give {name}'s arguments as key=value, with keys from: {', '.join(parameters)}.")
        if key not in parameters:
            raise unknown(f"argument of {name}:", key, parameters)
        keywords[key] = schema.like(parameters[key].default, key, value)
    return get_config(**keywords)


@dataclasses.dataclass(frozen=True)
class _Link:
    name: str


@dataclasses.dataclass(frozen=True)
class Formula:
    """An ml_collections reference, such as `config.get_ref("total_steps") // 10`, over the names of keys.

    A reference points at objects of the config that made it, but this can go into any other, such as a
    sweep's trial. `start` and each step's arguments are plain values, links or other formulas.
    """

    start: Any
    steps: tuple[tuple[Callable[..., Any], tuple[Any, ...]], ...] = ()


def _names_in(term: Any) -> set[str]:
    if not isinstance(term, Formula):
        return {term.name} if isinstance(term, _Link) else set()
    return _names_in(term.start).union(*(_names_in(x) for _, arguments in term.steps for x in arguments))


def depends_on(settings: Mapping[str, Any], name: str, other: str) -> bool:
    return any(key == other or depends_on(settings, key, other) for key in _names_in(settings.get(name)))


class _Derived(FieldReference):
    """A formula's present value in one config, with the type of the key that it is for."""

    def __init__(
        self, name: str, key: components.Key, formula: Formula, sources: Mapping[str, FieldReference]
    ) -> None:
        super().__init__(None, field_type=object)
        self.name, self.key, self.formula, self.sources = name, key, formula, sources

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def get(self) -> Any:
        try:
            return schema.convert(self.name, self._evaluate(self.formula), self.key)
        except (ArithmeticError, TypeError, ValueError, AttributeError) as error:
            given = ", ".join(f"{name}={source.get()}" for name, source in self.sources.items())
            raise UserError(
                f"The config works out {self.name} from {given}, which fails: {str(error).rstrip('.')}. Mend"
                f" the reference, or set {self.name} itself."
            ) from None

    def _evaluate(self, term: Any) -> Any:
        if not isinstance(term, Formula):
            return self.sources[term.name].get() if isinstance(term, _Link) else term
        value = self._evaluate(term.start)
        for function, terms in term.steps:
            arguments = [self._evaluate(argument) for argument in terms]
            value = None if value is None or None in arguments else function(value, *arguments)
        return value


def settings_of(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """By dotted name, each set key's value, or its `Formula` if it follows others. A sweep is left out.

    ml_collections has no public view of a reference's operations, so this reads what it pickles.
    """
    fields = dict(schema.fields_of(config))
    # Keys can share one reference. It belongs to the first of them, and top-level keys come first.
    owners: dict[int, str] = {}
    for name in sorted(fields, key=lambda name: "." in name):
        if isinstance(fields[name], FieldReference):
            owners.setdefault(id(fields[name]), name)
    for name in list(owners.values()):  # So does a reference of the user's own that was assigned to a key.
        if isinstance(inner := fields[name]._value, FieldReference) and not fields[name]._ops:
            owners.setdefault(id(inner), name)

    def term(field: Any, name: str) -> Any:
        if not isinstance(field, FieldReference):
            return field
        if owners.get(id(field), name) != name:
            return Formula(_Link(owners[id(field)]))
        if isinstance(field, _Derived):
            return field.formula if id(field) in owners else field.get()
        if not field._ops:
            return term(field._value, name)
        steps = tuple((op.fn, tuple(term(x, name) for x in op.args)) for op in field._ops)
        formula = Formula(term(field._value, name), steps)
        return formula if _names_in(formula) else field.get()

    return {name: term(field, name) for name, field in fields.items() if getattr(field, "is_set", True)}
