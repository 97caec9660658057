"""The rounds of the method of multipliers, for the host and for a trace (Birgin and Martínez, 2014).

Each round minimises the augmented Lagrangian within the bounds. It then moves the multipliers, and stiffens
the rows that lag. Every row is measured in its own units, which come from differences at the start.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxreg.backend import Array, Integer, Scalar, epsilon, namespace, select
from jaxreg.linalg.krylov import row_lengths
from jaxreg.objectives.derivatives import box_of
from jaxreg.objectives.function import FunctionProblem
from jaxreg.objectives.lagrangian import Lagrangian
from jaxreg.solvers.base import CONVERGED, DIVERGED, RUNNING, STALLED

MOST_ROUNDS = 100
STEPS_PER_ROUND = 500
_DIFFERENCE = 1e-2  # Of the parameters: long enough to show a curvature where the slope is zero.
_FIRST_STIFFNESS = 10  # A violation by one of a row's units then costs five of the objective's.
_SLOW, _STIFFENING = 0.1, 10  # A row whose gap does not fall to this share gets so much stiffer.
_RUN_OFF = 10  # In a row's units, a violation that shows the Lagrangian to have no minimum nearby.
_RESTART_STIFFNESS = 1e3  # Over the first.
# As powers of the rounding unit:
_STRAYED = 0.3  # A gap that is left at the end. A smaller one shows degenerate constraints.
_MOST_STIFFENING = -0.8
_WANTED_GAP, _TOLERABLE_GAP = 0.9, 0.6  # Of a row's terms. The latter is for when rounding ends the rounds.
_LEAST_TERMS = 0.25  # Of the largest that they have been, where they tend to zero.


class Measures(NamedTuple):
    """The objective first, and then the rows."""

    values: Array
    lengths: Array
    """About how much each changes if the parameters change by their own size."""


class Round(NamedTuple):
    point: Array
    multipliers: Array
    stiffness: Array
    first_stiffness: Array
    start: Array
    may_restart: Array
    units: Array
    terms: Array
    """The largest that each row's have been, at the end of a round."""
    gap: Scalar
    """The largest of the rows' distances from where the multipliers say that they belong, in `units`."""
    status: Integer
    """`STALLED` if the constraints could not be met, and `DIVERGED` if there is no minimum near them."""
    count: Integer  # type: ignore[assignment]

    @property
    def has_strayed(self) -> Array:
        return self.gap > epsilon(self.point) ** _STRAYED

    def lagrangian(self, problem: FunctionProblem) -> Lagrangian:
        assert problem.rows is not None
        return Lagrangian(problem.function, problem.rows, self.multipliers, self.stiffness)


def measured(problem: FunctionProblem, point: Array, zero_size: Scalar) -> Measures:
    """Only for use in a trace. `zero_size` stands for the size of a parameter that is zero."""
    function, penalty, rows = problem
    assert rows is not None
    low, high = box_of(penalty)
    sizes = jnp.minimum(jnp.where(point == 0, zero_size, abs(point)), high - low)

    def values_at(point: Array) -> Array:
        return jnp.append(function(point), rows.function(point))

    def change(probe: Array) -> Array:
        move = _DIFFERENCE * sizes * probe
        move = jnp.where((low <= point + move) & (point + move <= high), move, -move)
        found = values_at(jnp.clip(point + move, low, high)) - values
        return jnp.where(jnp.isfinite(found), found / _DIFFERENCE, 0)

    values = values_at(point)
    return Measures(values, row_lengths(change, point, len(values)))


def first_round(problem: FunctionProblem, start: Array, at: Measures) -> Round:
    xp, rows, values = namespace(start), problem.rows, at.values[1:]
    assert rows is not None
    distances = xp.minimum(abs(values - rows.low), abs(values - rows.high))
    units = at.lengths + xp.append(0, xp.where(xp.isfinite(distances), distances, 0)).astype(start.dtype)
    units = xp.where(units > 0, units, 1)
    stiffness = _FIRST_STIFFNESS * units[0] / units[1:] ** 2
    zero = xp.zeros((), int)[()]
    gap = (abs(rows.excess(values)) / units[1:]).max()
    return Round(
        point=start,
        multipliers=0 * stiffness,
        stiffness=stiffness,
        first_stiffness=stiffness,
        start=start,
        may_restart=zero == 0,
        units=units[1:],
        terms=0 * stiffness,
        gap=gap,
        status=zero + RUNNING,
        count=zero,
    )


def next_round(
    problem: FunctionProblem, last: Round, point: Array, at: Measures, has_diverged: Array
) -> Round:
    """Given the point at which the last round's descent ended."""
    xp, eps = namespace(point), epsilon(point)
    rows, values = problem.rows, at.values[1:]
    assert rows is not None
    multipliers = last.lagrangian(problem).next_multipliers(values)
    distances = abs(multipliers - last.multipliers) / last.stiffness
    gaps = distances / last.units
    terms = at.lengths[1:] + abs(values)
    largest = xp.maximum(last.terms, terms)
    terms = terms + eps**_LEAST_TERMS * largest
    is_slow = (gaps > _SLOW * last.gap) & (distances > eps**_WANTED_GAP * terms)
    is_met = (distances <= xp.where(is_slow.any(), eps**_TOLERABLE_GAP, eps**_WANTED_GAP) * terms).all()
    stiffness = xp.where(is_slow & ~is_met, _STIFFENING * last.stiffness, last.stiffness)
    moved = last._replace(
        point=point, multipliers=multipliers, stiffness=stiffness, terms=largest, gap=gaps.max()
    )

    # An objective that falls fast outside the constraints draws the point away, unless they are stiff.
    has_run_off = has_diverged | ~(gaps.max() <= _RUN_OFF * xp.maximum(last.gap, 1))
    new = select(has_run_off, last._replace(stiffness=_STIFFENING**2 * last.stiffness), moved)
    is_spent = (new.stiffness > eps**_MOST_STIFFENING * last.first_stiffness).any()
    # Soft rows may have let the point stray to where the violation has a minimum of its own.
    is_restart = is_spent & last.may_restart & ~is_met & ~has_run_off & new.has_strayed
    again = new._replace(
        point=last.start,
        multipliers=0 * multipliers,
        stiffness=_RESTART_STIFFNESS * last.first_stiffness,
        gap=0 * new.gap + 1,
        may_restart=last.may_restart & False,
    )
    new = select(is_restart, again, new)
    is_spent = is_spent & ~is_restart
    failure = xp.where(has_run_off, DIVERGED, STALLED)
    status = xp.where(is_met & ~has_run_off, CONVERGED, xp.where(is_spent, failure, RUNNING))
    return new._replace(status=0 * last.status + status, count=last.count + 1)
