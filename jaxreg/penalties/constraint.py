"""`Constraint`: limits on linear combinations of the coefficients, and the check that all can hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import Array, namespace
from jaxreg.penalties.base import EveryLevel, Penalty
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.composite import Composite
from jaxreg.penalties.l1_l2 import box_regularizer

_VIOLATION = 1e-9  # Of the largest limit, on rows of unit size: the least that a linear programme resolves.
_MOST_NAMED = 6


class Limits(NamedTuple):
    """`low <= matrix @ coef <= high`, and `floor <= coef`."""

    matrix: Any
    low: Array
    high: Array
    floor: Any = None


class Constraint(Penalty):
    """A set that the coefficients must lie in. To a solver it is a penalty that is infinite outside.

    >>> import jaxreg
    >>> isinstance(jaxreg.constraints.simplex(), Constraint)
    True
    """

    def limits(self, coefficients: Coefficients) -> Limits:
        """:meta private:"""
        raise NotImplementedError

    def regularizer(self, coefficients: Coefficients) -> Composite:
        xp, dtype = namespace(coefficients.deviations), coefficients.deviations.dtype
        matrix, low, high, floor = self.limits(coefficients)
        zeros = xp.zeros(matrix.shape[0], dtype)
        rows = box_regularizer(zeros + xp.asarray(low, dtype), zeros + xp.asarray(high, dtype))
        return replace(
            Composite.on_rows(coefficients, matrix, rows),
            low=coefficients.per_parameter("The floor", floor, -np.inf),
            spans=((0, len(zeros)),),
        )

    def scaled(self, factor: float) -> Penalty:
        return self

    @property
    def levelled(self) -> EveryLevel:
        return False


@dataclass(frozen=True, repr=False)
class Nonlinear(Constraint):
    """`low <= g(params) <= high`. Each limit has one entry, or one for each value of `g`."""

    g: Callable[[Any], Any]
    low: Array
    high: Array

    def limits(self, coefficients: Coefficients) -> Limits:
        raise ValueError(
            "A linear model takes only linear constraints. For constraints.function, use minimize."
        )

    def __repr__(self) -> str:
        return "function"


class _Block(NamedTuple):
    """Rows with limits, and what to call each."""

    matrix: Any
    low: np.ndarray
    high: np.ndarray
    labels: list[str]


def check_feasible(
    constraints: Sequence[Constraint], low: np.ndarray, high: np.ndarray, coefficients: Coefficients
) -> None:
    """Raise a ValueError that names constraints and bounds which no coefficients can meet together."""
    from scipy.sparse import csr_array, eye_array, vstack

    skip, identity = int(coefficients.intercept), eye_array(coefficients.size, format="csr")
    blocks = []
    for k, constraint in enumerate(constraints):
        if isinstance(constraint, Nonlinear):
            continue
        own, label = constraint.regularizer(coefficients), f"constraint {k} ({constraint!r})"
        count = own.rows.size
        labels = [label] if count == 1 else [f"row {row} of {label}" for row in range(count)]
        blocks.append(_Block(csr_array(own.matrix[:, skip:]), own.rows.low, own.rows.high, labels))
        blocks.append(_Block(identity, own.low[skip:], own.high[skip:], [label] * coefficients.size))
    labels = [f"the bounds on {name!r}" for name in coefficients.naming.names]
    blocks.append(_Block(identity, low[skip:], high[skip:], labels))

    matrices, lows, highs, all_labels = zip(*blocks, strict=True)
    conflict = _conflict(vstack(matrices, "csr"), np.concatenate(lows), np.concatenate(highs))
    if not len(conflict):
        return
    labels = list(chain.from_iterable(all_labels))
    named = list(dict.fromkeys(labels[row] for row in conflict))
    if len(named) > _MOST_NAMED:
        named[_MOST_NAMED:] = [f"and {len(named) - _MOST_NAMED} more"]
    raise ValueError(f"These constraints cannot all hold: {'; '.join(named)}.")


def _conflict(matrix: Any, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The rows of a Farkas certificate, from the duals of the least violation; none if all can hold."""
    from scipy.optimize import linprog
    from scipy.sparse import diags_array, hstack, vstack

    if np.all((low <= 0) & (high >= 0)):
        return np.zeros(0, int)
    above, below = np.flatnonzero(high < np.inf), np.flatnonzero(low > -np.inf)
    rows, limits = vstack([matrix[above], -matrix[below]], "csr"), np.append(high[above], -low[below])
    # The solver's tolerances are absolute, so the columns, the rows and the limits get a size of 1.
    general = abs(rows[np.flatnonzero(np.diff(rows.indptr) > 1)])
    widths = general.sum(axis=0)
    rows = rows @ diags_array(1 / (widths + (widths == 0)))
    lengths = abs(rows).sum(axis=1)
    lengths += lengths == 0
    limits = limits / lengths
    limits /= -limits.min() if limits.min() < 0 else 1
    cost = np.append(np.zeros(rows.shape[1]), 1)
    found = linprog(
        cost,
        hstack([diags_array(1 / lengths) @ rows, -np.ones((len(limits), 1))]),
        limits,
        bounds=[(None, None)] * rows.shape[1] + [(0, None)],
        options={"primal_feasibility_tolerance": _VIOLATION / 10},
    )
    if not found.success or found.fun <= _VIOLATION:
        return np.zeros(0, int)
    return np.sort(np.append(above, below)[found.ineqlin.marginals < -_VIOLATION])
