"""Work on the weights alone, such as rounding them, is done once and not for every batch."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

_MARK = "once"
_Tree = TypeVar("_Tree")


def once(arrays: _Tree) -> _Tree:
    """Marks arrays for `split`. They have no gradient."""
    return checkpoint_name(jax.lax.stop_gradient(arrays), _MARK)


class Split(NamedTuple):
    prepare: Callable[[Any], list[jax.Array]]  # Of the variables.
    finish: Callable[[tuple[Any, list[jax.Array]], Any], Any]  # Of the variables with that, and a batch.


def split(traced: Any) -> Split | None:
    """Cuts a traced `function(variables, batch)` at the marked arrays that no batch affects, if it has any.

    Marks inside a loop or a call stay there.
    """
    jaxpr, constants = traced.jaxpr.jaxpr, traced.jaxpr.consts
    weights = jaxpr.invars[: len(jax.tree.leaves(traced.args_info[0][0]))]
    known, early, late, marked = {*jaxpr.constvars, *weights}, [], [], []
    for equation in jaxpr.eqns:
        if not equation.effects and all(isinstance(x, core.Literal) or x in known for x in equation.invars):
            known.update(equation.outvars)
            early.append(equation)
            if equation.primitive.name == "name" and equation.params["name"] == _MARK:
                marked += equation.outvars
                continue
        late.append(equation)  # The compiler drops those that led only to a marked array.
    if not marked:
        return None

    def evaluate(inputs: Any, **changes: Any) -> list[jax.Array]:
        part = jaxpr.replace(**changes, debug_info=jaxpr.debug_info.with_unknown_names())
        return core.jaxpr_as_fun(core.ClosedJaxpr(part, constants))(*jax.tree.leaves(inputs))

    def finish(prepared: tuple[Any, list[jax.Array]], batch: Any) -> Any:
        inputs = [*weights, *marked, *jaxpr.invars[len(weights) :]]
        return traced.out_tree.unflatten(evaluate((prepared, batch), invars=inputs, eqns=late))

    return Split(lambda variables: evaluate(variables, invars=weights, eqns=early, outvars=marked), finish)
