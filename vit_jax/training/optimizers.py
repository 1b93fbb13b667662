"""Optimizers, over a flat dict of parameters keyed by names like "head/kernel".

An optimizer is a function that takes `learning_rate` and returns an optax transformation. Its other
parameters are `optimizer.*` keys, but for these, which it is given if it has them:

- `mask` or `weight_decay_mask`: a function of the parameters that says which are in `decay_on`.
- `hidden_matrices`: the (inputs, outputs) of each trained matrix in the backbone's blocks, by name.
- `execution`: the run's `Execution`, which has the mesh, the platform and the dtype.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax

from vit_jax.components import Above, Between, Kind, Repeats, Section, hints_of, is_plain, kind_of
from vit_jax.errors import UserError, in_users_code, unknown
from vit_jax.models.backbone import MatrixShape
from vit_jax.models.execution import Execution
from vit_jax.training import orthogonalising

NotNegative = Annotated[float, Between(0)]
Decay = Annotated[float, Between(0, 1 - 1e-7)]
Dtype = Literal["float32", "bfloat16"]
_MASKS = ("mask", "weight_decay_mask")
_GIVEN = ("learning_rate", *_MASKS, "hidden_matrices", "execution")


def adamw(
    learning_rate: optax.Schedule,
    mask: Any = None,
    weight_decay: NotNegative = 0.0,  # Decoupled: `p -= learning_rate * weight_decay * p`.
    momentum: Decay = 0.9,  # The momentum, which is also Adam's first beta.
    beta2: Decay = 0.999,  # Adam's second beta.
    epsilon: NotNegative = 1e-8,  # Adam's epsilon, above 0.
    momentum_dtype: Dtype = "float32",  # The type in which the momentum is stored.
) -> optax.GradientTransformation:
    adam = _adam(momentum, beta2, epsilon, momentum_dtype)
    return _chain(learning_rate, adam=adam, decay=optax.add_decayed_weights(weight_decay, mask))


def lamb(
    learning_rate: optax.Schedule,
    mask: Any = None,
    weight_decay: NotNegative = 0.0,
    momentum: Decay = 0.9,
    beta2: Decay = 0.999,
    epsilon: NotNegative = 1e-8,
    momentum_dtype: Dtype = "float32",
) -> optax.GradientTransformation:
    adam = _adam(momentum, beta2, epsilon, momentum_dtype)
    decay = optax.add_decayed_weights(weight_decay, mask)
    return _chain(learning_rate, adam=adam, decay=decay, trust=optax.scale_by_trust_ratio())


def sgd(
    learning_rate: optax.Schedule,
    mask: Any = None,
    weight_decay: NotNegative = 0.0,  # An L2 term in the gradient.
    momentum: Decay = 0.9,
    momentum_dtype: Dtype = "float32",
) -> optax.GradientTransformation:
    trace = optax.trace(momentum, accumulator_dtype=momentum_dtype)
    return _chain(learning_rate, decay=optax.add_decayed_weights(weight_decay, mask), momentum=trace)


def lars(
    learning_rate: optax.Schedule,
    mask: Any = None,
    weight_decay: NotNegative = 0.0,  # An L2 term in the gradient.
    momentum: Decay = 0.9,
    momentum_dtype: Dtype = "float32",
    trust: NotNegative = 0.001,  # The trust coefficient, above 0.
) -> optax.GradientTransformation:
    """MoCo v3's. Unlike optax.lars, it applies the rate after the momentum."""
    if not trust:
        raise UserError("optimizer.trust=0 stops LARS from training any matrix; set it above 0.")
    of_matrices = optax.masked(
        optax.scale_by_trust_ratio(trust_coefficient=trust),
        lambda params: {name: value.ndim > 1 for name, value in params.items()},
    )
    trace = optax.trace(momentum, accumulator_dtype=momentum_dtype)
    decay = optax.add_decayed_weights(weight_decay, mask)
    return _chain(learning_rate, decay=decay, trust=of_matrices, momentum=trace)


def muon(
    learning_rate: optax.Schedule,
    hidden_matrices: Mapping[str, MatrixShape],
    execution: Execution,
    mask: Any = None,
    weight_decay: NotNegative = 0.0,
    momentum: Decay = 0.9,
    beta2: Decay = 0.999,
    epsilon: NotNegative = 1e-8,
    momentum_dtype: Dtype = "float32",
    # For the hidden matrices. `momentum`, `beta2` and `epsilon` apply to the rest, which AdamW trains.
    muon_momentum: Decay = 0.95,
    newton_schulz_steps: Repeats = 5,  # The number of iterations that orthogonalise an update.
) -> optax.GradientTransformation:
    """Orthogonalised Nesterov momentum for the hidden matrices, and AdamW for the other parameters."""

    def orthogonalise(sums: Any, _: Any) -> dict[str, jax.Array]:
        means = optax.tree.scale(1 - muon_momentum, sums)
        found = orthogonalising.orthogonalise(means, hidden_matrices, newton_schulz_steps, execution)
        # The entries then have a root mean square near 0.2, as AdamW's do, so one rate serves both.
        return {name: 0.2 * math.sqrt(max(hidden_matrices[name])) * x for name, x in found.items()}

    trace = optax.trace(muon_momentum, nesterov=True, accumulator_dtype=momentum_dtype)
    return _chain(
        learning_rate,
        adam=_only(_adam(momentum, beta2, epsilon, momentum_dtype), hidden_matrices, inside=False),
        momentum=_only(trace, hidden_matrices),
        orthogonalise=_only(optax.stateless(orthogonalise), hidden_matrices),
        decay=optax.add_decayed_weights(weight_decay, mask),
    )


def _only(
    stage: optax.GradientTransformation, names: Container[str], inside: bool = True
) -> optax.GradientTransformation:
    """Like optax.masked, but the state is the stage's own, with no placeholders for the other parameters."""

    def part(tree: Any) -> dict[str, jax.Array]:
        return {name: value for name, value in tree.items() if (name in names) == inside}

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        changed, state = stage.update(part(updates), state)
        return updates | changed, state

    return optax.GradientTransformation(lambda params: stage.init(part(params)), update)


def _adam(momentum: float, beta2: float, epsilon: float, dtype: str) -> optax.GradientTransformation:
    if not epsilon:
        raise UserError("optimizer.epsilon=0 divides by zero wherever a gradient is 0; set it above 0.")
    return optax.scale_by_adam(momentum, beta2, epsilon, mu_dtype=dtype)


def _chain(rate: optax.Schedule, **stages: optax.GradientTransformation) -> optax.GradientTransformation:
    """Named stages give the state's arrays stable names in checkpoints."""
    return optax.named_chain(*stages.items(), ("rate", optax.scale_by_learning_rate(rate)))


class _Functions(Kind):
    def objection(self, component: Any) -> str | None:
        if not callable(component) or "learning_rate" not in _parameters(component):
            return "is not a function that takes learning_rate"
        return None

    def config_class(self, component: Any) -> type:
        return _config_of(component)


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        found = inspect.signature(function).parameters
    except ValueError:  # A function that is written in C.
        return {}
    return {name: p for name, p in found.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


@functools.cache
def _config_of(function: Callable[..., Any]) -> type:
    fields: list[Any] = []
    hints = hints_of(function) if inspect.isfunction(function) else {}
    for name, parameter in _parameters(function).items():
        default = dataclasses.MISSING if parameter.default is parameter.empty else parameter.default
        if name in _GIVEN or not (default is dataclasses.MISSING or is_plain(default)):
            continue
        hint = hints.get(name, Any)
        if kind_of(hint) is Any:  # A default of 0 may stand for any number.
            hint = type(default) | None if isinstance(default, float | bool | str) else Any
        fields.append((name, hint, dataclasses.field(default=default)))
    return dataclasses.make_dataclass("Config", fields, frozen=True, kw_only=True)


OPTIMIZERS = _Functions("optimizer.name", dict(adamw=adamw, sgd=sgd, lamb=lamb, lars=lars, muon=muon))


class OptimizerSpec(Section):
    """The `optimizer.*` keys. These apply to every optimizer."""

    KINDS = (OPTIMIZERS,)

    # The optimizer. Any function such as `optax:lion` works too. See docs/extending.md#an-optimizer.
    name: str = "adamw"
    learning_rate: NotNegative = 1e-3  # The peak learning rate.
    # If set, the learning rate is multiplied by `batch_size / reference_batch`.
    reference_batch: Annotated[int, Between(0)] | None = None
    # Patterns for the parameters that get weight decay. A pattern, such as `kernel` or `block_1`, is a
    # regular expression that matches whole parts of a parameter's name.
    decay_on: tuple[str, ...] = ("kernel",)
    freeze: tuple[str, ...] = ()  # Patterns for the parameters that are not trained.
    # Patterns for the backbone's parameters that are trained whole, although `model.lora_rank` is set.
    unfreeze: tuple[str, ...] = ()
    # Multiples of the learning rate by pattern, as in `head=10,block_0=0.1`. Several matches multiply.
    rate_multipliers: tuple[str, ...] = ()
    clip_norm: NotNegative | None = None  # The largest global norm that the gradient may have.
    clip_on: tuple[str, ...] = (".*",)  # Patterns for the parameters whose gradient is clipped.
    clip_each: bool = False  # Clip the gradient of each of those parameters by its own norm.
    final_weight_decay: NotNegative | None = None  # If set, the weight decay moves to this value on a cosine.
    # Evaluate and export an exponential average of the parameters with this decay. The average has BatchNorm
    # statistics of its own.
    polyak: Decay | None = None
    # Each layer of the backbone learns at this share of the next layer's learning rate. See
    # docs/training.md#layer-decay-and-class-weights.
    layer_decay: Annotated[float, Above(0), Between(0, 1)] | None = None

    def __post_init__(self) -> None:
        self.multipliers()
        if self.final_weight_decay is not None and not self.takes("weight_decay"):
            raise UserError(f"optimizer.name={self.name} has no weight_decay; set final_weight_decay=None.")
        create_optimizer(self, optax.constant_schedule(0.0), ())  # The function checks its own arguments.

    def peak_rate(self, batch_size: int) -> float:
        return self.learning_rate * (batch_size / self.reference_batch if self.reference_batch else 1)

    def idle_keys(self) -> dict[str, str]:
        return {} if self.clip_norm else dict.fromkeys(("clip_on", "clip_each"), "optimizer.clip_norm=1.0")

    def takes(self, parameter: str) -> bool:
        """Whether the chosen function has this parameter."""
        return parameter in _parameters(self.chosen()[0].component)

    def multipliers(self) -> list[tuple[str, float]]:
        found = []
        for text in self.rate_multipliers:
            match = re.fullmatch(r"(.+)=\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)", text)
            if not match:
                raise UserError(
                    f"optimizer.rate_multipliers has {text!r}. Write each as PATTERN=NUMBER, as in head=10,"
                    " with a number that is not negative."
                )
            found.append((match[1].strip(), float(match[2])))
        return found


def matching(patterns: Iterable[str], names: Iterable[str], key: str) -> set[str]:
    """The names in which a pattern, a regular expression, matches one or more whole parts.

    So "block_1" is every parameter of that block and none of block_10's, and ".*" is everything.
    """
    names = list(names)
    found: set[str] = set()
    for pattern in patterns:
        try:
            expression = re.compile(f"(?:^|/)(?:{pattern})(?:/|$)")
        except re.error as error:
            raise UserError(f"{key} has {pattern!r}, which is not a regular expression: {error}.") from None
        if not (matches := set(filter(expression.search, names))):
            raise unknown(
                f"parameter in {key}:", pattern, sorted({p for name in names for p in name.split("/")})
            )
        found |= matches
    return found


def multipliers_by_name(patterns: Iterable[tuple[str, float]], names: list[str]) -> dict[str, float]:
    """A parameter that several patterns match gets the product of their multipliers."""
    matched = [(matching([pattern], names, "optimizer.rate_multipliers"), by) for pattern, by in patterns]
    return {name: math.prod(by for found, by in matched if name in found) for name in names}


def create_optimizer(
    spec: OptimizerSpec,
    schedule: optax.Schedule,
    decayed: Iterable[str],
    multipliers: Mapping[str, Any] | None = None,
    *,
    decays: Mapping[str, Any] | None = None,
    hidden_matrices: Mapping[str, MatrixShape] | None = None,
    execution: Execution | None = None,
    total_steps: int = 1,
) -> optax.GradientTransformation:
    """The chosen optimizer, after clipping and before the multipliers. Neither adds to its state.

    `decays` stands in for the spec's `weight_decay` and `final_weight_decay`. Its numbers may be traced.
    """
    (name, function, config), decayed, factors = spec.chosen()[0], set(decayed), multipliers or {}

    def decay_mask(params: Mapping[str, Any]) -> dict[str, bool]:
        return {name: name in decayed for name in params}

    offered: dict[str, Any] = dict.fromkeys(_MASKS, decay_mask)
    offered |= {"hidden_matrices": hidden_matrices or {}, "execution": execution or Execution()}
    given = {parameter: value for parameter, value in offered.items() if spec.takes(parameter)}
    keys = vars(config) | dict(decays or {})
    if (last := keys.pop("final_weight_decay", spec.final_weight_decay)) is not None:
        remaining = optax.cosine_decay_schedule(1.0, total_steps)
        given["weight_decay"] = lambda step: last + (keys["weight_decay"] - last) * remaining(step)
    with _naming(name):
        inner = function(learning_rate=schedule, **keys | given)
    if not isinstance(inner, optax.GradientTransformation):
        raise UserError(f"optimizer.name={name} must return an optax transformation, not {inner!r}.")

    @_naming(name)
    def init(params: Any) -> Any:
        return jax.tree.map(_key_to_bits, inner.init(params))

    @_naming(name)
    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates: Any
        if any(leaf.dtype == "uint32" for leaf in jax.tree.leaves(state)):
            state = jax.tree.map(_bits_to_key, state, jax.eval_shape(inner.init, params))
        updates, state = inner.update(_clipped(gradients, spec), state, params)
        scaled = {k: jnp.asarray(factors[k], x.dtype) * x if k in factors else x for k, x in updates.items()}
        return scaled, jax.tree.map(_key_to_bits, state)

    return optax.GradientTransformation(init, update)


def _clipped(gradients: dict[str, Any], spec: OptimizerSpec) -> dict[str, Any]:
    if not spec.clip_norm:
        return gradients
    clip, clipped = optax.clip_by_global_norm(spec.clip_norm), dict(gradients)
    names = sorted(matching(spec.clip_on, gradients, "optimizer.clip_on"))
    for group in [[name] for name in names] if spec.clip_each else [names]:
        clipped.update(dict(clip.update({name: gradients[name] for name in group}, optax.EmptyState())[0]))
    return clipped


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"optimizer.name={name}: {in_users_code(error, name.partition(':')[0])}") from error


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _key_to_bits(leaf: Any) -> jax.Array:
    """Checkpoints hold plain arrays."""
    leaf = jnp.asarray(leaf)
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _bits_to_key(leaf: jax.Array, made: Any) -> jax.Array:
    return jax.random.wrap_key_data(leaf) if _is_key(made) else leaf
