"""Which of a function's bounds and constraints hold it at a point. Call these inside `working`."""

from collections.abc import Sequence

import numpy as np

from jaxreg.fitting.functions.setup import Posed
from jaxreg.inference.likelihoods.active_set import ActiveSet
from jaxreg.objectives.curve import jacobian

_AT_LIMIT = 1e-9  # Of the terms that make up a value: the solver's tolerance.
_MET = 1e-7  # Likewise, for a run that did not converge.


def whole_point(posed: Posed, point: np.ndarray) -> np.ndarray:
    """The free parameters with the fixed ones among them, as the problem takes them."""
    return posed.layout.flat(posed.unknowns.params(point))


def free_box(posed: Posed) -> np.ndarray:
    """A row of lower bounds, with those that a simplex sets, and a row of upper ones."""
    size = len(posed.unknowns.start)
    return np.array([np.broadcast_to(side, size)[posed.unknowns.free] for side in posed.box])


def active_set(posed: Posed, point: np.ndarray, multipliers: Sequence[np.ndarray]) -> ActiveSet:
    """Over the free parameters, which `point` holds."""
    on_bound = np.flatnonzero(abs(free_box(posed) - point).min(axis=0) <= _AT_LIMIT * abs(point))
    bounds = (on_bound[:, None] == np.arange(len(point))).astype(float)
    rows = posed.problem.rows
    if rows is None:
        return ActiveSet(bounds[:0], bounds)
    values, gradients, sizes = _linearized(posed, point)
    room = np.minimum(values - rows.low, rows.high - values)
    is_equality = rows.low == rows.high
    is_active = (room <= _AT_LIMIT * sizes) | (abs(np.concatenate(multipliers)) > 0)
    return ActiveSet(gradients[is_equality], np.vstack([gradients[is_active & ~is_equality], bounds]))


def is_feasible(posed: Posed, point: np.ndarray) -> bool:
    """Whether a point within the bounds meets the constraints."""
    if posed.problem.rows is None:
        return True
    values, _, sizes = _linearized(posed, point)
    return bool(np.all(abs(posed.problem.rows.excess(values)) <= _MET * sizes))


def _linearized(posed: Posed, point: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The constraints' values, their gradients in the free parameters, and the sizes of their terms."""
    assert posed.problem.rows is not None
    whole = whole_point(posed, point)
    values, gradients = jacobian(posed.problem.rows.function, whole)
    return values, gradients[:, posed.unknowns.free], abs(gradients) @ abs(whole)
