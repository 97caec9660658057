"""The search for a value of a loss's parameter whose fit implies that same value."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg.objectives import LinearProblem
from jaxreg.solvers.base import Solution, Start

MOST_ROUNDS = 200

Run = Callable[[LinearProblem, Start | None], Solution]
Tried = list[tuple[float, float]]
"""Values, each with how far above it lies the one that its fit implies."""


def with_parameter(problem: LinearProblem, value: float) -> LinearProblem:
    return replace(problem, loss=problem.loss.with_parameter(value))


def next_value(tried: Tried, implied: float) -> float:
    """A secant step on `implied - value`, kept inside any bracket, else the plain iteration."""
    if len(tried) < 2:
        return implied
    (before, miss_before), (last, miss) = tried[-2:]
    secant = last - miss * (last - before) / (miss - miss_before) if miss != miss_before else implied
    opposite = [value for value, other in tried if other * miss < 0]
    if opposite:
        low, high = sorted((opposite[-1], last))
        # Every fifth step bisects, or one end of the bracket might never move.
        return secant if low < secant < high and len(tried) % 5 else (low + high) / 2
    if (secant - last) * miss <= 0:
        return implied
    # Limit the leap, so as to stop at the first fixed point, as the plain iteration would.
    return float(np.clip(secant, min(implied, last / 4), max(implied, 4 * last)))
