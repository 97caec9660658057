"""Newton's method on the coefficients and the effects together, by iteratively reweighted least squares.

Each step partials the effects out of the columns and the rows' own steps, under the rows' curvatures. The
columns stay partialled from one step to the next, so later eliminations have little left to do.
"""

import operator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxreg import progress
from jaxreg.backend import EPS
from jaxreg.design.elimination import TOLERANCE, Elimination, Partialled
from jaxreg.objectives.absorbed import AbsorbedProblem, RowTerms
from jaxreg.objectives.linear import ROUNDING_UNITS
from jaxreg.rows.host import even_spans, merged
from jaxreg.solvers.absorbed.separation import receding_rows
from jaxreg.solvers.base import Iterate, Status
from jaxreg.solvers.newton_step import ARMIJO

MOST_STEPS = 500
_LOOSEST = 1e-3  # The first steps' eliminations stop at this tolerance.
_SETTLED = 1e-7  # In units: a last step's largest change in a prediction.
_NEGLIGIBLE = 1e-9  # Beside the rows' own steps, one that gains nothing.
_SHORT = 1e-2  # In units: a step that is too short to follow a direction of recession.
_PATIENCE = 3  # So many steps that are both negligible and short end the run.
_FIRST_DAMPING, _LEAST_DAMPING, _DAMPING_FACTOR = 1e-2, 1e-8, 10
_MOST_HALVINGS = 60  # They leave less of a step than its rounding.
_CACHED_CELLS = 2**17  # A run of the table with so many stays in the processor's cache.
_SUSPECT = 1e-6  # Beside the mean slope, that of a row which may be on its way to a limit.
_MOST_SEARCHES = 10  # For a hidden direction of recession. Each costs an elimination.
_INVOLVED = 1e-4  # A column takes part in a direction if it makes this share of the largest change.


class Point(NamedTuple):
    coef: np.ndarray
    effects: np.ndarray
    predictions: np.ndarray
    """`x @ coef + D effects + offset`."""

    def moved(self, step: "Point", length: float) -> "Point":
        return Point(*(part + length * change for part, change in zip(self, step, strict=True)))


class SeparationError(Exception):
    """These rows are fitted perfectly in the limit, by these columns together with the effects."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray) -> None:
        self.rows, self.columns = rows, columns


@dataclass
class Projection:
    """The columns with the effects partialled out, under the latest weights."""

    elimination: Elimination
    table: np.ndarray
    """The partialled columns, and one more for a step's response."""
    effects: np.ndarray
    """`x = table[:, :-1] + D effects`."""
    basis: np.ndarray
    """Combinations of the columns that are independent, and were orthonormal at first."""
    is_solved: bool = True

    @property
    def columns(self) -> Partialled:
        return Partialled(self.table[:, :-1], self.effects, self.is_solved)

    def reweight(self, weights: np.ndarray, response: np.ndarray | float, tolerance: float) -> np.ndarray:
        """Partial the effects out of the columns and a response anew. It returns the response's effects."""
        self.table[:, -1] = response
        self.elimination = Elimination(self.elimination.indicators, weights, self.elimination.stage)
        _, effects, self.is_solved = self.elimination.partial_out(self.table, tolerance)
        self.effects = self.effects + effects[:, :-1]
        return effects[:, -1]

    def regress(self, weights: np.ndarray, response: np.ndarray, tolerance: float) -> Point:
        """The weighted least-squares fit of a response to the columns and the indicators."""
        effects = self.reweight(weights, response, tolerance)
        both = np.pad(self.basis, (0, 1))
        both[-1, -1] = 1

        def products(rows: slice) -> np.ndarray:
            whitened = both.T @ self.table[rows].T
            return (whitened[:-1] * weights[rows]) @ whitened.T

        found = merged(products, even_spans(len(weights), _CACHED_CELLS // len(both)), operator.add)
        coef = both[:, :-1] @ np.linalg.lstsq(found[:, :-1], found[:, -1], EPS)[0]
        fitted = self.table @ coef + self.elimination.indicators.matvec(effects)
        return Point(coef[:-1], effects - self.effects @ coef[:-1], fitted)


class IrlsRun(NamedTuple):
    point: Point
    status: Status
    iterates: list[Iterate]
    """Of the coefficients."""


def irls(
    problem: AbsorbedProblem, projection: Projection, point: Point, unit: float, signs: np.ndarray
) -> IrlsRun:
    """`unit` is a typical distance from a prediction to its best. `signs` are the `recession_signs`.

    The damping keeps each row's own step within `unit / damping`, which moves levels that have no curvature.
    """
    terms, iterates = problem.terms(point.predictions), []
    damping, tolerance = _FIRST_DAMPING, _LOOSEST
    may_recede, idle_steps = signs.any(), 0
    for count in range(MOST_STEPS):
        progress.report("solving", count)
        scores = problem.shares * terms.slopes
        weights = problem.information(np.maximum(terms.curvatures, abs(terms.slopes) * (damping / unit)))
        response = -scores / weights
        step = projection.regress(weights, response, tolerance)
        iterates.append(Iterate(point.coef, terms.value, (scores @ projection.table)[:-1]))

        decrement = -scores @ step.predictions
        longest = abs(step.predictions).max()
        relative = np.sqrt(abs(decrement) / (-scores @ response)) if scores.any() else 0.0
        rounding = ROUNDING_UNITS * EPS * abs(point.predictions).max()
        idle_steps += relative <= _NEGLIGIBLE and longest <= _SHORT * unit
        is_settled = longest <= _SETTLED * unit + rounding or idle_steps >= _PATIENCE
        if is_settled and tolerance == TOLERANCE and damping <= _LEAST_DAMPING * _DAMPING_FACTOR:
            return IrlsRun(point.moved(step, 1), Status.STOPPED, iterates)
        if may_recede and longest > _SHORT * unit:
            _refuse_recession(problem, projection, step, signs, terms)

        length, point, terms = _backtracked(problem, point, terms, step, decrement, rounding)
        if not length and damping >= 1 and tolerance == TOLERANCE:
            return IrlsRun(point, Status.NO_PROGRESS, iterates)
        if length == 1:
            damping = max(damping * min(1 / _DAMPING_FACTOR, longest / unit), _LEAST_DAMPING)
        else:
            damping = min(damping * _DAMPING_FACTOR / max(length, EPS), 1)
        # Newton's next step is about the square of this one, and needs no more digits than that has.
        wanted = 0.0 if is_settled or not length else relative**2 / 10
        tolerance = float(np.clip(wanted, TOLERANCE, _LOOSEST))
    return IrlsRun(point, Status.STEP_LIMIT, iterates)


def _backtracked(
    problem: AbsorbedProblem, point: Point, terms: RowTerms, step: Point, decrement: float, rounding: float
) -> tuple[float, Point, RowTerms]:
    """The first of 1, 1/2, 1/4, ... that passes Armijo's test, or else 0, and where that length leads."""
    noise = ROUNDING_UNITS * EPS * terms.absolute_value + rounding * (problem.shares @ abs(terms.slopes))
    for length in 0.5 ** np.arange(_MOST_HALVINGS):
        trial = point.moved(step, length)
        new = problem.terms(trial.predictions)
        is_usable = np.isfinite(new.value + new.slopes.sum() + new.curvatures.sum())
        if is_usable and new.value <= terms.value - ARMIJO * length * decrement + noise:
            return length, trial, new
    return 0.0, point, terms


def _refuse_recession(
    problem: AbsorbedProblem, projection: Projection, step: Point, signs: np.ndarray, terms: RowTerms
) -> None:
    """Where there is no minimum, Newton's steps keep their length, and turn into a direction of recession."""
    if not len(rows := receding_rows(step.predictions, signs, terms.slopes)):
        return
    columns = _involved_columns(projection, step)
    # Saturated rows on both sides of a level's effect hold it, however faintly.
    if len(columns) or len(receding_rows(step.predictions, signs)):
        raise SeparationError(np.sort(problem.block.position(rows)), columns)


def refuse_hidden_recession(
    problem: AbsorbedProblem, projection: Projection, end: Point, signs: np.ndarray, slopes: np.ndarray
) -> None:
    """Rows may saturate before a step is a clean direction of recession. The end has then gone far along one.

    So what is left of the end, once its fit to the other rows is taken away, is tried as that direction.
    """
    is_suspect = (signs != 0) & (abs(slopes) < _SUSPECT * abs(slopes).mean())
    if not is_suspect.any():
        return
    projection = replace(projection, table=projection.table.copy())
    linear = end.predictions - (0 if problem.block.offset is None else problem.block.offset)
    linear -= linear[~is_suspect].mean()
    for _ in range(_MOST_SEARCHES):
        held = projection.regress(1.0 - is_suspect, linear, TOLERANCE)
        direction = end._replace(predictions=linear).moved(held, -1)
        is_moved = is_suspect & (abs(direction.predictions) > _SHORT)
        is_wrong = is_moved & (direction.predictions * signs < 0)
        if not is_wrong.any():
            break
        is_suspect &= ~is_wrong
    if is_moved.any() and len(rows := receding_rows(direction.predictions, signs)):
        raise SeparationError(np.sort(problem.block.position(rows)), _involved_columns(projection, direction))


def _involved_columns(projection: Projection, direction: Point) -> np.ndarray:
    parts = abs(projection.table[:, :-1]).max(axis=0) * abs(direction.coef)
    return np.flatnonzero(parts > _INVOLVED * abs(direction.predictions).max())
