"""What a sweep config holds, how to write one, and how it expands into runs.

A sweep config is a config with one more key, `sweep`. Its trials are a list of settings, each a dict from
dotted keys to values; `grid`, `zipped` and `draws` make such lists, and `+` joins them. A setting called
`args.NAME` is an argument of the base config, so it brings with it whatever depends on that argument.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import random
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from vit_jax import components, limits, migrations
from vit_jax.errors import UserError, check_range, unknown_key
from vit_jax.settings import loading, provenance, schema, unused
from vit_jax.settings.sweep_section import Settings, checked_trials, keys_of_trials, read

Distribution = Callable[[random.Random], Any]
ARGUMENT = "args."


@dataclasses.dataclass(frozen=True)
class Trial:
    id: str  # From the config, so it survives any change to the rest of the sweep.
    settings: Settings  # Without the seed.
    seed: int
    config: ConfigDict

    def __str__(self) -> str:
        return f"{self.id} ({describe_settings(self.settings | {'seed': self.seed})})"


def describe_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


def grid(*axes: Mapping[str, Sequence[Any]] | Sequence[Settings]) -> list[Settings]:
    """Every combination. An axis is a list of settings, or each key of a dict of lists."""
    factors: list[Sequence[Settings]] = []
    for axis in axes:
        if isinstance(axis, Mapping):
            factors += [[{name: value} for value in _listed(name, axis[name])] for name in axis]
        else:
            factors.append(checked_trials(axis))
    limits.SETTINGS.check(
        "grid", math.prod(map(len, factors)), "List fewer values, or sample them with `draws`."
    )
    return [functools.reduce(_merged, parts, {}) for parts in itertools.product(*factors)]


def zipped(columns: Mapping[str, Sequence[Any]]) -> list[Settings]:
    """The first value of every key, then the second, and so on."""
    lists = {name: _listed(name, column) for name, column in columns.items()}
    if len({len(column) for column in lists.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(column)}" for name, column in lists.items())
        raise UserError(f"Zipped lists must be equally long, but {lengths}.")
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def draws(count: int, space: Mapping[str, Distribution | Sequence[Any]], seed: int = 0) -> list[Settings]:
    """Random settings, from distributions or lists. Adding draws or keys leaves the earlier ones alone."""
    check_range("The number of draws", count, 1)
    limits.SETTINGS.check("draws", count)

    def draw(index: int, name: str) -> Any:
        generator, source = random.Random(f"{seed}/{index}/{name}"), space[name]
        if callable(source):
            return source(generator)
        options = _listed(name, source)
        return options[int(generator.random() * len(options))]  # Only random() is stable across Pythons.

    return [{name: draw(index, name) for name in space} for index in range(count)]


def uniform(low: float, high: float) -> Distribution:
    if not -math.inf < low <= high < math.inf:
        raise UserError(f"uniform needs finite ends with low <= high, not {low} and {high}.")
    return lambda generator: _rounded(low + (high - low) * generator.random(), low, high)


def log_uniform(low: float, high: float) -> Distribution:
    if not 0 < low <= high < math.inf:
        raise UserError(f"log_uniform needs finite ends with 0 < low <= high, not {low} and {high}.")
    return lambda generator: _rounded(low * math.pow(high / low, generator.random()), low, high)


def _rounded(value: float, low: float, high: float) -> float:
    """Four digits read well, and hide the last bit in which machines' maths libraries differ."""
    return min(max(float(f"{value:.4g}"), low), high)


def sweep(
    base: Any,
    trials: Sequence[Settings] = ({},),
    *,
    seeds: Sequence[int] = (),
    metric: str = "validation/accuracy",
    shared: Mapping[str, Any] | None = None,
) -> ConfigDict:
    """A sweep config.

    Args:
      base: Whatever `load_config` takes. `args.` settings need a name or a file, which may have arguments.
      trials: Each trial's settings.
      seeds: Every trial runs with each. With none, it runs once with the config's own.
      metric: The validation metric that ranks the trials.
      shared: Settings of every trial that are not worth a column of the table.
    """
    given = {"trials": trials, "seeds": seeds, "metric": metric, "shared": list(shared or ())}
    config = loading.load_config(base, shared)
    if loading.is_sweep(config):
        raise UserError("A sweep's base must be one run's config, not another sweep.")
    if isinstance(base, str):
        given["base"] = base
    with config.unlocked():
        config.sweep, _ = read(given, {}, config)
    return config


def expand(config: ConfigDict, begun: Container[str] = ()) -> list[Trial]:
    """The runs of a loaded sweep config, in a fixed order and without repeats.

    From weakest to strongest: the base config, what the sweep's config changes in it, the trial's settings,
    and overrides. So overriding a swept key pins it, and trials that differed only there become one.
    """
    with components.only_imported(config.sweep.is_stored):
        trials = _trials(config, {})
        if (earlier := migrations.earlier_values(config)) and not any(trial.id in begun for trial in trials):
            as_begun = _trials(config, earlier)
            trials = as_begun if any(trial.id in begun for trial in as_begun) else trials
        for trial in trials if config.sweep.is_stored else ():
            loading.external_components(schema.flat(trial.config))
    _settle_given(config, trials, begun)
    return trials


def _settle_given(config: ConfigDict, trials: Sequence[Trial], begun: Container[str]) -> None:
    """Refuses a key that applies to no trial. Where it applies to some, the others merely inherit it.

    A key in the id of a trial that has `begun` stays, since that trial would be lost without it.
    """
    given, shared = loading.given_keys(config), {*config.sweep.shared, *config.sweep.overrides}
    with contextlib.suppress(UserError):  # A base's own key that the trials turn off is inherited too.
        given = given & shared | unused.among(given, schema.flat(config)).keys()
    swept = {name for trial in trials for name in trial.settings}
    idle: dict[str, str] = {}
    applied: set[str] = set()
    shown: Settings = {}
    for trial in trials:
        values = schema.flat(trial.config)
        asked = (given | trial.settings.keys()) & values.keys()
        with naming(trial):
            own = unused.among(asked, values)
        idle, applied = idle | own, applied | (asked - own.keys())
        if own and trial.id in begun:
            keys = schema.keys(values)
            applied |= {name for name in own if values[name] != keys[name].default}
        shown |= {name: values[name] for name in own if not shown.get(name)}
        # Only the weights show whether a model has a key, and other trials may have other weights.
        unsure = {name for name in asked if name.startswith("model.") and "init_from" in swept}
        loading.mark_given(trial.config, asked - own.keys() - unsure)
    unused.refuse({name: why for name, why in idle.items() if name not in applied}, shown)


@contextlib.contextmanager
def naming(trial: Trial) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        error.args = (f"In trial {trial}: {error}",)
        raise


def _trials(config: ConfigDict, earlier: Settings) -> list[Trial]:
    """`earlier` replaces values of the base config."""
    section = config.sweep
    whole = loading.settings_of(config)
    pinned = {name: config[name] for name in section.overrides} | {"need_validation": True}
    changes = _changes(config) if section.base else {}
    trials: dict[str, Trial] = {}
    chosen = {name: config[name] for name in schema.CHOICES}
    anyones = keys_of_trials(section.trials, chosen)
    for given in section.trials:
        known = schema.keys(chosen | schema.choices({**given, **pinned}))
        try:
            # A grid may pair one component's key with another component, which has no such key.
            own = {name: value for name, value in given.items() if name in known or name not in anyones}
            settings = {
                name: _converted(name, value, known) for name, value in own.items() if name not in pinned
            }
            keys = {name: value for name, value in settings.items() if not name.startswith(ARGUMENT)}
            start = whole
            if len(keys) < len(settings):
                start = loading.settings_of(with_arguments(section.base, settings)) | changes
        except UserError as error:
            raise UserError(f"In the trial with {describe_settings(given)}: {error}") from None
        if "seed" in settings and section.seeds:
            raise UserError("A trial sets seed and the sweep has seeds too; give them in one place.")
        settings.pop("seed", None)
        fixed = {name: value for name, value in pinned.items() if name in known}
        # Trials that were measured in different ways must not share a table.
        measures = [key for key in known if key.startswith("evaluators.") and key != "evaluators.batch_size"]
        for seed in [{"seed": seed} for seed in section.seeds if "seed" not in pinned] or [{}]:
            loading.override(run := loading.filled(start | earlier), keys | fixed | seed)
            name = provenance.checksum(provenance.recipe(run, also=(*keys, *measures)))
            trials.setdefault(name, Trial(name, settings, run.seed, run))
    return list(trials.values())


def _changes(config: ConfigDict) -> Settings:
    """What a sweep's config changes in its base. A key that only follows such a change is not one."""
    whole, base = loading.settings_of(config), loading.load_config(config.sweep.base)
    original = loading.settings_of(base)
    follow = [
        name for name in whole if all(isinstance(of.get(name), loading.Formula) for of in (whole, original))
    ]
    changes = {
        name: value
        for name, value in whole.items()
        if name in config.sweep.shared
        or (
            name not in follow
            and value != original.get(name, base.get(name))
            and not name.startswith("about.")
        )
    }
    changed = loading.filled(original | changes) if follow else base
    return changes | {name: whole[name] for name in follow if config[name] != changed[name]}


def with_arguments(base: str | None, settings: Settings) -> ConfigDict:
    """The base config, given the `args.` among the settings."""
    if not base:
        raise UserError(f"{ARGUMENT} settings need the sweep's base as a config's name, not as a ConfigDict.")
    # Of an argument that is given twice, the later counts.
    added = [
        f"{name.removeprefix(ARGUMENT)}={v}" for name, v in settings.items() if name.startswith(ARGUMENT)
    ]
    joint = "," if re.search(r":\s*\w+=", base) else ":"
    return loading.load_config(f"{base}{joint}{','.join(added)}" if added else base)


def _converted(name: str, value: Any, known: Mapping[str, components.Key]) -> Any:
    if name.startswith(ARGUMENT):
        return value if isinstance(value, str | int | float) else str(value)
    if name not in known:
        raise unknown_key("config key", name, known)
    return schema.convert(name, value, known[name])


def _listed(name: str, options: Any) -> list[Any]:
    if isinstance(options, str | Mapping) or not hasattr(options, "__len__") or not len(options):
        raise UserError(f"A sweep needs a list of values for {name}, not {options!r}.")
    limits.SETTINGS.check(name, len(options), "List fewer values.")
    return list(options)


def _merged(first: Settings, second: Settings) -> Settings:
    if both := first.keys() & second.keys():
        raise UserError(f"Two axes of a grid set {min(both)}; keep it in one.")
    return first | second
