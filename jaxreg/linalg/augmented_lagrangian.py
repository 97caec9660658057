"""Minimise a convex quadratic plus any term whose proximal map is known.

It is the augmented Lagrangian method with semismooth Newton steps (Li, Sun and Toh, 2018). Each round
minimises the quadratic plus the term's Moreau envelope, and Newton's steps make that blind to scaling.
"""

from collections.abc import Callable

import numpy as np

from jaxreg.backend import EPS
from jaxreg.linalg.dense import solve_where

Map = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""A function of a point, and of a step for each of its entries."""

_ACCURACY = 1e-7  # As a share of the move from the start.
_ROUNDING = 64 * EPS  # As a share of the point.
_MOST_ROUNDS, _MOST_STEPS = 60, 50
_SLOW, _STIFFENING = 0.1, 10  # A round that gains less than the first divides the steps by the second.
_INEXACT = 1e-6  # A round ends when its Newton decrement is this share of the envelope's gap.
_DAMPING = 1e-3  # At most, as a share of the Hessian's diagonal.
_JITTER = 1e-11
_LINE_SEARCH = 1e-3  # The relative accuracy of a step that is cut short.


def minimize_quadratic_by_prox(
    hessian: np.ndarray, gradient: np.ndarray, start: np.ndarray, prox: Map, jacobian: Map, steps: np.ndarray
) -> np.ndarray:
    """The minimiser of `gradient @ d + d @ hessian @ d / 2 + term(start + d)`, with exact zeros."""
    lengths = np.sqrt(hessian.diagonal())
    ahead = start - steps * gradient
    multiplier, move, last_gap = (ahead - prox(ahead, steps)) / steps, np.zeros_like(start), np.inf
    for _ in range(_MOST_ROUNDS):
        center = start + steps * multiplier
        move = _minimize_envelope(hessian, gradient, start, center, move, prox, jacobian, steps)
        found = prox(center + move, steps)
        multiplier = (center + move - found) / steps
        gap = float(np.linalg.norm(lengths * (start + move - found)))
        # Long steps lose the digits of the point beside those of the multiplier.
        lost = EPS * np.linalg.norm(lengths * steps * multiplier)
        size = np.linalg.norm(lengths * (abs(start) + abs(found)))
        if not gap + lost > _ACCURACY * np.sqrt(abs(move @ hessian @ move)) + _ROUNDING * size:
            break
        if gap > _SLOW * last_gap or gap < lost:
            steps = steps / _STIFFENING
        last_gap = gap
    return found


def _minimize_envelope(
    hessian: np.ndarray,
    gradient: np.ndarray,
    start: np.ndarray,
    center: np.ndarray,
    move: np.ndarray,
    prox: Map,
    jacobian: Map,
    steps: np.ndarray,
) -> np.ndarray:
    """The move that minimises the quadratic plus the envelope at `center + move`."""
    from scipy.optimize import brentq

    def slopes(move: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = prox(center + move, steps)
        return gradient + hessian @ move + (center + move - found) / steps, found

    def slope_along(share: float, move: np.ndarray, direction: np.ndarray) -> float:
        return slopes(move + share * direction)[0] @ direction

    identity, everything = np.eye(len(move)), np.ones(len(move), bool)
    lengths = np.sqrt(hessian.diagonal())
    # Right on a tie, autodiff mixes the branches into a matrix that is no generalised Jacobian.
    off_kinks = 1 + _JITTER * np.random.default_rng(0).uniform(-1, 1, len(move))
    for _ in range(_MOST_STEPS):
        slope, found = slopes(move)
        stiffness = (identity - jacobian((center + move) * off_kinks, steps)) / steps[:, None]
        # Damping that fades with the slope bounds the step where the Hessian is singular.
        length = np.linalg.norm(slope / lengths)
        damping = _DAMPING * length / (np.linalg.norm(lengths * (start + move)) + length or 1)
        matrix = hessian + (stiffness + stiffness.T) / 2 + np.diag(damping * lengths**2)
        direction = -solve_where(matrix, slope, everything)
        decrement = -slope @ direction
        rounding = (16 * EPS) ** 2 * np.sum((abs(center) + abs(move)) ** 2 / steps)
        if not decrement > _INEXACT * np.sum((start + move - found) ** 2 / steps) + rounding:
            return move + direction if decrement > 0 else move
        share = 1.0
        if slope_along(share, move, direction) > _LINE_SEARCH * decrement:
            share = brentq(slope_along, 0, 1, (move, direction), xtol=EPS, rtol=_LINE_SEARCH, disp=False)
        move = move + share * direction
    return move
