"""L-BFGS for a convex function of many float32 numbers.

SciPy's keeps some forty float64 copies of them, and cannot be told the curvature that is known.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_HISTORY = 6
_MOST_TRIES = 20  # Of a step's length.
_ROUNDING = 1e-6  # A value that rises by this share has not risen, as far as float32 can tell.


class Point(NamedTuple):
    position: np.ndarray
    value: float
    gradient: np.ndarray
    curvature: np.ndarray  # A positive estimate of the Hessian's diagonal.


def descend(evaluate: Callable[[np.ndarray], Point], start: np.ndarray) -> Iterator[tuple[Point, float]]:
    """Ever better points, each with an estimate of how far its value is above the least."""
    history: collections.deque[tuple[np.ndarray, np.ndarray, float]] = collections.deque(maxlen=_HISTORY)
    point = evaluate(start)
    while True:
        step = _newton_step(point, history)
        slope = _dot(step, point.gradient)
        yield point, -slope / 2
        for _ in range(_MOST_TRIES):
            new = evaluate(point.position + step)
            if new.value <= point.value + _ROUNDING * abs(point.value):
                break
            # To where the slope would be zero, if it changed evenly.
            share = float(np.clip(slope / (slope - abs(_dot(step, new.gradient))), 0.1, 0.5))
            step, slope = share * step, share * slope
        else:
            return
        change = new.gradient - point.gradient
        if (product := _dot(step, change)) <= 0:  # Only rounding can do this to a convex function.
            return
        history.append((step, change, product))
        point = new


def _newton_step(point: Point, history: Sequence[tuple[np.ndarray, np.ndarray, float]]) -> np.ndarray:
    """The two loops of Nocedal and Wright's Algorithm 7.4."""
    direction, shares = -point.gradient, []
    for step, change, product in reversed(history):
        shares.append(_dot(step, direction) / product)
        direction -= shares[-1] * change
    direction /= point.curvature
    if history:
        _, change, product = history[-1]
        direction *= product / _dot(change, change / point.curvature)
    for step, change, product in history:
        direction += (shares.pop() - _dot(change, direction) / product) * step
    return direction


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.vdot(a, b))
