"""The search for a value of a loss's parameter whose fit implies that same value."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg.objectives import LinearProblem
from jaxreg.solvers.base import Solution, Start

MOST_ROUNDS = 200
_CLOSED = 0.01  # Of the tolerance: a bracket this narrow has closed.
_BISECT_EVERY = 5  # Steps. Otherwise one end of the bracket might never move.
_MOST_FACTOR = 4  # Of a secant step without a bracket, so that it stops at the first fixed point.

Run = Callable[[LinearProblem, Start | None], Solution]
Tried = list[tuple[float, float]]
"""Values, each with how far above it lies the one that its fit implies."""


def with_parameter(problem: LinearProblem, value: float) -> LinearProblem:
    return replace(problem, loss=problem.loss.with_parameter(value))


def recorded(tried: Tried, value: float, implied: float, tol: float) -> Tried:
    """With one more value that missed. A bracket that has closed on no root is forgotten.

    It came from a jump between local minima, or from earlier fits that were less exact.
    """
    has_closed = bool(tried) and abs(value - tried[-1][0]) < _CLOSED * tol * value
    return [*([] if has_closed else tried), (value, implied - value)]


def next_value(tried: Tried, implied: float) -> float:
    """A secant step on `implied - value`, kept inside any bracket, else the plain iteration."""
    if len(tried) < 2:
        return implied
    (before, miss_before), (last, miss) = tried[-2:]
    secant = last - miss * (last - before) / (miss - miss_before) if miss != miss_before else implied
    opposite = [value for value, other in tried if other * miss < 0]
    if opposite:
        low, high = sorted((opposite[-1], last))
        return secant if low < secant < high and len(tried) % _BISECT_EVERY else (low + high) / 2
    if (secant - last) * miss <= 0:
        return implied
    return float(np.clip(secant, min(implied, last / _MOST_FACTOR), max(implied, _MOST_FACTOR * last)))
