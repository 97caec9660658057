"""Minimise a wide least-squares term plus a separable one, by semismooth Newton steps on the dual.

It is the inner solver of Li, Sun and Toh's SSNAL (2018). The dual has an unknown for each row, and its
Hessian involves only the columns that sit on neither a kink nor a bound.
"""

from typing import NamedTuple, Protocol

import numpy as np

from jaxreg.backend import EPS
from jaxreg.linalg.roots import root_in_unit_interval

_MOST_STEPS = 40
_LINE_SEARCH = 1e-2  # The relative accuracy of a step that is cut short.

_MOST_ROUNDS = 30
# The kernel's typical eigenvalue: at first low enough for easy steps, at last as high as rounding allows.
_FIRST_EIGENVALUE, _LAST_EIGENVALUE = 1e3, 1e8
_TIGHTENING = 30
_FORCING = 0.1
_SAME, _SETTLED = 1e-13, 1e-9  # The drift of a product, and the last move, as shares of the start's length.


class Wide(Protocol):
    """A matrix `X`, and a positive stiffness for each of its columns."""

    stiffness: np.ndarray

    def matvec(self, point: np.ndarray) -> np.ndarray: ...

    def rmatvec(self, values: np.ndarray) -> np.ndarray: ...

    def solve(self, roots: np.ndarray, free: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The `x` of `(I + A A') x = right`, with `A` the `free` columns of `roots X / sqrt(stiffness)`."""


class Term(Protocol):
    """A sum over the unknowns of functions that are linear between their kinks and bounds."""

    def prox(self, point: np.ndarray, step: np.ndarray) -> np.ndarray: ...

    def is_free(self, point: np.ndarray) -> np.ndarray: ...


class DualStep(NamedTuple):
    point: np.ndarray
    multipliers: np.ndarray
    """The least-squares term's slope in each entry of `X @ point`, as the dual estimates it."""
    length: float
    """The move's, in the norm of the quadratic's Hessian."""
    error: float
    """A bound on the distance to the minimiser, in the same norm. It is NaN after a breakdown."""
    count: int  # type: ignore[assignment]
    """The number of linear systems solved."""


class DualNewton(NamedTuple):
    """The method for this function of a move `d`:

    `gradient @ d + |offset + roots * (X @ d)|**2 / 2 + boost * stiffness @ d**2 / 2 + term(start + d)`
    """

    matrix: Wide
    term: Term
    roots: np.ndarray
    boost: float
    forcing: float
    """The error that is allowed, as a share of the move's length."""
    noise: float
    """An error that is not worth a step."""

    def minimize(self, start: np.ndarray, gradient: np.ndarray, offset: np.ndarray) -> DualStep:
        """From multipliers of zero."""
        matrix, roots = self.matrix, self.roots
        steps = 1 / (self.boost * matrix.stiffness)
        duals, ahead = np.zeros_like(roots), start - steps * gradient
        for count in range(_MOST_STEPS + 1):
            point = self.term.prox(ahead, steps)
            move = point - start
            changes = roots * matrix.matvec(move)
            residual = duals - offset - changes
            length, error = np.sqrt(changes @ changes + move @ (move / steps)), np.linalg.norm(residual)
            if count == _MOST_STEPS or not error > max(self.forcing * length, self.noise):
                break
            direction = -matrix.solve(roots / np.sqrt(self.boost), self.term.is_free(point), residual)
            drift = matrix.rmatvec(roots * direction)
            share = self._line_search(ahead, steps, drift, residual @ direction, direction @ direction)
            duals, ahead = duals + share * direction, ahead - share * steps * drift
        return DualStep(point, roots * duals, float(length), float(error), count)

    def _line_search(
        self, ahead: np.ndarray, steps: np.ndarray, drift: np.ndarray, first_slope: float, curvature: float
    ) -> float:
        """The best share of a step, along which the dual is piecewise quadratic. NaN if it is uphill."""
        point, shift = self.term.prox(ahead, steps), steps * drift

        def slope(share: float) -> float:
            moved = self.term.prox(ahead - share * shift, steps) - point
            return first_slope + share * curvature - drift @ moved

        last_slope = slope(1)
        if not (first_slope < 0 and np.isfinite(last_slope)):
            return np.nan
        if last_slope <= -_LINE_SEARCH * first_slope:
            return 1
        return root_in_unit_interval(slope, rtol=_LINE_SEARCH, xtol=EPS)


def shortest_equivalent(matrix: Wide, weights: np.ndarray, start: np.ndarray, box: Term) -> np.ndarray | None:
    """The `x` in the box with `X @ x = X @ start` and the least `weights @ x**2`. None if it is not found.

    It is the proximal method of multipliers (Rockafellar, 1976). The proximal term makes up the difference
    between the weights and the matrix's stiffness.
    """
    point, gradient, size = start, weights * start, np.linalg.norm(start)
    drift = matrix.matvec(0 * start)
    root = np.sqrt(_FIRST_EIGENVALUE / len(start))
    for _ in range(_MOST_ROUNDS):
        method = DualNewton(matrix, box, np.full(len(drift), root), 1, _FORCING, root * _SAME * size)
        step = method.minimize(point, gradient, root * drift)
        move, point = step.point - point, step.point
        gradient = gradient + weights * move + matrix.rmatvec(step.multipliers)
        drift = matrix.matvec(point - start)
        if not np.isfinite(step.error):
            return None
        if abs(drift).max() <= _SAME * size and abs(move).max() <= _SETTLED * size:
            return point
        root = min(root * _TIGHTENING, np.sqrt(_LAST_EIGENVALUE / len(start)))
    return None
