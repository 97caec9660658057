"""Constraints, for `constraints=[...]`. The result's `multipliers` has their Lagrange multipliers.

In a linear model they are on the coefficients, never the intercept. Elsewhere they are on all the parameters,
in the order of `jax.flatten_util.ravel_pytree`, and a name is that of a leaf or of one number.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, is_traced, namespace
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.constraint import Constraint, Limits, Nonlinear
from jaxreg.penalties.fused import differences
from jaxreg.penalties.strengths import is_by_position

__all__ = ["Constraint", "decreasing", "function", "increasing", "linear", "positive_definite", "simplex"]


def linear(A: Any, low: Any = None, high: Any = None) -> Constraint:
    """`low <= A @ coef <= high`. Equal ends make an equality, and None is no limit.

    `A` has a column for each coefficient, or is one such row. A row may also be a dict by column or term,
    such as `{"a": 1, "b": -1}`. Each limit is one number, or one per row.

    >>> import jaxreg
    >>> fit = jaxreg.fit(np.eye(2), [1, 2], constraints=[linear([1, 1], 1, 1)], intercept=False)
    >>> fit.coef.round(9) + 0, fit.multipliers[0].round(9)
    (array([0., 1.]), array([0.5]))
    """
    rows = _rows(A)
    count = len(rows) if isinstance(rows, tuple) else rows.shape[0]
    low, high = _ends(low, high, count)
    return _Linear(rows, low, high)


def simplex(names: Any = None) -> Constraint:
    """The coefficients are zero or more and add up to 1: all of them, or those of a term or a list of names.

    Its one multiplier is that of the sum.

    >>> import jaxreg
    >>> jaxreg.fit(np.eye(3), [0.9, 0.5, -1], constraints=[simplex()], intercept=False).coef.round(9)
    array([0.7, 0.3, 0. ])
    """
    return _Simplex(_frozen(names))


def increasing(names: Any = None) -> Constraint:
    """No coefficient is below the one before: among all, in a term, or along a list of names or positions.

    In a term, a reference level counts as zero. Coefficients that the constraint holds are exactly equal.

    >>> import jaxreg
    >>> jaxreg.fit(np.eye(3), [1, 3, 2], constraints=[increasing()], intercept=False).coef.round(9)
    array([1. , 2.5, 2.5])
    """
    return _Monotone(_frozen(names), True)


def decreasing(names: Any = None) -> Constraint:
    """No coefficient is above the one before. `names` is as in `increasing`.

    >>> import jaxreg
    >>> jaxreg.fit(np.eye(3), [1, 3, 0], constraints=[decreasing()], intercept=False).coef.round(9) + 0
    array([2., 2., 0.])
    """
    return _Monotone(_frozen(names), False)


def function(g: Callable[[Any], Any], low: Any = None, high: Any = None) -> Constraint:
    """`low <= g(params) <= high`, for any JAX function that returns a number or an array. Not for `fit`.

    Equal ends make an equality, and None is no limit. Each limit is one number, or one per value of `g`.

    >>> import jaxreg
    >>> in_disc = function(lambda p: p @ p, high=25)
    >>> found = jaxreg.minimize(lambda p: 3 * p[0] + 4 * p[1], [0, 0], constraints=[in_disc])
    >>> found.params.round(9), found.multipliers[0].round(9)
    (array([-3., -4.]), array([0.5]))
    """
    if not callable(g):
        raise TypeError(f"g must be a function g(params), not {g!r}.")
    if low is None and high is None:
        raise ValueError("A constraint needs low, high or both; for g(params) = 0, pass low=0, high=0.")
    return Nonlinear(g, *_ends(low, high))


def positive_definite(name: str | None = None) -> Constraint:
    """A matrix is symmetric and positive definite. Only `convexity.check` and `check_set` take this.

    `name` is that of a leaf of a pytree, and is needed if several are square. A leaf may be a stack.

    >>> from jaxreg.convexity import check
    >>> check(lambda S: -jnp.linalg.slogdet(S)[1], like=np.eye(3), constraints=[positive_definite()]).verdict
    'convex'
    """
    if not (name is None or isinstance(name, str | int)):
        raise TypeError(f"name must be that of one leaf, not {name!r}.")
    return PositiveDefinite(None if name is None else str(name))


@dataclass(frozen=True, repr=False)
class PositiveDefinite(Constraint):
    """A cone, which no finite number of rows describes."""

    name: str | None

    def limits(self, coefficients: Coefficients) -> Limits:
        raise ValueError(
            "constraints.positive_definite is only for convexity.check. To fit such a matrix, make a "
            "triangular factor L the parameter, and use L @ L.T."
        )

    def __repr__(self) -> str:
        return "positive_definite"


@dataclass(frozen=True, repr=False)
class _Linear(Constraint):
    rows: Any
    """A matrix, or a tuple of dicts."""
    low: Array
    high: Array

    def limits(self, coefficients: Coefficients) -> Limits:
        matrix = self.rows
        if isinstance(matrix, tuple):
            xp, skip = namespace(coefficients.deviations), int(coefficients.intercept)
            matrix = xp.stack([coefficients.per_parameter("A", row, 0)[skip:] for row in matrix])
        if matrix.shape[1] != coefficients.size:
            raise ValueError(
                f"A linear constraint's A has {matrix.shape[1]} columns, but there are {coefficients.size} "
                "coefficients, without the intercept."
            )
        return Limits(matrix, self.low, self.high)

    @property
    def is_by_position(self) -> bool:
        return not isinstance(self.rows, tuple) or any(map(is_by_position, self.rows))

    def __repr__(self) -> str:
        return "linear"


@dataclass(frozen=True, repr=False)
class _Simplex(Constraint):
    names: Any

    def limits(self, coefficients: Coefficients) -> Limits:
        is_chosen = np.isin(np.arange(coefficients.size), coefficients.columns(self.names))
        return Limits(is_chosen[None].astype(float), np.ones(1), np.ones(1), np.where(is_chosen, 0, -np.inf))

    @property
    def is_by_position(self) -> bool:
        return _are_by_position(self.names)

    def __repr__(self) -> str:
        return "simplex"


@dataclass(frozen=True, repr=False)
class _Monotone(Constraint):
    names: Any
    rises: bool

    def limits(self, coefficients: Coefficients) -> Limits:
        low, high = (0, np.inf) if self.rises else (-np.inf, 0)
        return Limits(differences(coefficients, self.names), np.float64(low), np.float64(high))

    @property
    def is_by_position(self) -> bool:
        return _are_by_position(self.names)

    def __repr__(self) -> str:
        return "increasing" if self.rises else "decreasing"


def _rows(A: Any) -> Any:
    """A copy as a matrix, or as a tuple of dicts. A frame's columns are names."""
    if hasattr(A, "columns"):
        A = [dict(zip(A.columns, row, strict=True)) for row in np.asarray(A, np.float64)]
    A = [A] if isinstance(A, Mapping) else A
    rows: Any
    numbers: Any
    if isinstance(A, list | tuple) and A and all(isinstance(row, Mapping) for row in A):
        rows, numbers = tuple(map(dict, A)), [value for row in A for value in row.values()]
    elif hasattr(A, "tocsr"):
        rows = A.tocsr().astype(np.float64)
        numbers = rows.data
    else:
        rows = numbers = jnp.atleast_2d(jnp.asarray(A)) if is_traced(A) else np.array(A, np.float64, ndmin=2)
        if rows.ndim != 2:
            raise ValueError(f"A must be a matrix or one row, not of shape {rows.shape}.")
    if not is_traced(A) and not np.isfinite(numbers).all():
        raise ValueError("A linear constraint's A must hold finite numbers.")
    return rows


def _ends(low: Any, high: Any, count: int | None = None) -> tuple[Array, Array]:
    """Both limits as vectors of one length: `count`, if that is known."""
    low, high = _limit(low, -np.inf), _limit(high, np.inf)
    count = max(len(low), len(high)) if count is None else count
    for name, limit in (("low", low), ("high", high)):
        if len(limit) not in (1, count):
            raise ValueError(f"{name} has {len(limit)} entries; pass one number, or {count}: one per row.")
    low, high = (namespace(limit).broadcast_to(limit, (count,)) for limit in (low, high))
    if not is_traced((low, high)):
        for row in np.flatnonzero(~(low <= high) | (low == np.inf) | (high == -np.inf))[:1]:
            ends = f"low is {low[row]:g} and high {high[row]:g}"
            raise ValueError(f"Row {row} of this constraint cannot hold: {ends}.")
    return low, high


def _limit(values: Any, absent: float) -> Array:
    if isinstance(values, list | tuple):
        values = [absent if value is None else value for value in values]
    xp = jnp if is_traced(values) else np
    return xp.ravel(xp.array(absent if values is None else values, float))


def _frozen(names: Any) -> Any:
    return names if names is None or isinstance(names, str | int | np.integer) else tuple(names)


def _are_by_position(names: Any) -> bool:
    return names is None or is_by_position(dict.fromkeys(names if isinstance(names, tuple) else [names]))
