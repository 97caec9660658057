"""Proximal Newton where l1 terms or bounds tie a fit to columns that are too nearly dependent for float64.

The loss is evaluated on well-conditioned columns with the same span. Each step's subproblem is solved for the
user's own coefficients, in as many digits as the map between the two needs.
"""

import decimal
from dataclasses import replace
from decimal import Decimal

import jax
import numpy as np
import scipy.linalg

from jaxreg import progress
from jaxreg.backend import EPS
from jaxreg.linalg import decimals
from jaxreg.objectives import Evaluation, LinearProblem, gram
from jaxreg.objectives.start import trust_radius
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.solvers.base import (
    CERTIFIED_TOLERANCE,
    Duality,
    Iterate,
    LocalModel,
    Solution,
    Start,
    Status,
    stacked,
)
from jaxreg.solvers.certify.certificate import certify
from jaxreg.solvers.newton_step import default_tolerance, is_finite
from jaxreg.solvers.preconditioning import whitened, whitening_basis
from jaxreg.solvers.robust.scale import with_estimated_scale

_MAX_STEPS, _NARROWING = 3000, 5
# A step takes the cube of this many decimal operations, and a loss that may not be smooth takes hundreds.
_MOST_PLAIN = {True: 120, False: 30}
_TOO_MANY = (
    "Some columns are too nearly dependent to find the minimum under an l1 penalty or bounds, and there are "
    "too many to solve in more digits. Centre them, drop some, or add a small l2 penalty."
)


def refined(problem: LinearProblem, found: Solution) -> Solution:
    """The solution, or a better one where nearly dependent columns hid it from a solver in float64."""
    # The interior point method has its own remedy.
    if found.duality and found.duality.slopes is not None:
        return found
    if not (problem.constrained and problem.penalty.piecewise_linear) or problem.loss.is_vector:
        return found
    if problem.size > _MOST_PLAIN[problem.loss.family.smooth]:
        return (
            found
            if found.failed or not _hides_slope(problem, found)
            else found.failing(Status.ILL_CONDITIONED, _TOO_MANY)
        )
    if not is_doubtful(problem, found):
        return found
    scaling, bare = problem.scaling, LinearProblem.of(problem.columns, problem.loss)
    same = decimals.of(np.eye(problem.size))
    better = minimize_in_decimals(bare, problem.user_penalty, same, scaling.to_outer(found.point))[1]
    assert better.params is not None
    # Zeros and bounds stay exact only by way of the parameters.
    point = np.append(better.point[: scaling.intercept], better.params[scaling.intercept :] * scaling.scale)
    at, before = (_evaluate(problem, one, None) for one in (point, found.point))
    if better.failed or not at.value < before.value + (at.rounding if found.failed else -at.rounding):
        return found
    history = stacked([found.history, Iterate(point, at.value, better.history.gradient[-1])])
    model = None if better.duality else LocalModel(at)
    return replace(
        better, point=point, value=at.value, history=history, model=model, plan=found.plan, params=None
    )


def is_doubtful(problem: LinearProblem, found: Solution) -> bool:
    """Whether coefficients that are free to move, or nearly so, belong to nearly dependent columns."""
    columns, terms, skip = problem.columns, problem.penalty, int(problem.scaling.intercept)
    if (
        not (problem.constrained and terms.piecewise_linear)
        or columns.whitener is not None
        or problem.loss.is_vector
    ):
        return False
    margins, slight = terms.threshold, 1e-5 * (1 if problem.loss.slopes else min(columns.response_spread, 1))
    if found.gradient is not None:
        # How far each slope lies from the one at which its coefficient would leave its kink or bound.
        shifts = (found.gradient + shift * slight for shift in (-1, 1))
        margins = np.where(sum(abs(terms.kkt_residual(found.point, g)) for g in shifts), 0, np.inf)
    loose = (terms.is_free(found.point) | (margins <= slight)) & (terms.curvature < 1e-10)
    if not len(among := np.flatnonzero(loose[skip:])):
        return False
    own, places = (columns, among) if columns.full else (columns.subset(among), np.arange(len(among)))
    dependence = own.dependence(places)
    spreads = scipy.linalg.svdvals(own.factor.root[:, dependence.kept])
    many = problem.size > _MOST_PLAIN[False]
    # The interior point method keeps more digits, which spares many columns hundreds of slow steps.
    keeps = many and problem.loss.slopes and not (found.failed or len(dependence.dropped))
    if spreads.min(initial=1) > (1e-9 if keeps else 1e-5):
        return False
    if found.failed or found.gradient is None or len(dependence.dropped) or not many:
        return True
    # Many columns are slow to solve again, so the answer stands if it is level along these directions too.
    return _hides_slope(problem, found)


def _hides_slope(problem: LinearProblem, found: Solution) -> bool:
    """Whether the objective still slopes along a faint mix of the columns whose coefficients are free."""
    columns, terms, skip = problem.columns, problem.penalty, int(problem.scaling.intercept)
    # In its own units, a column of huge numbers has next to no l1 term to hold it at zero.
    unheld = (
        (terms.threshold > 0)
        & (terms.threshold < 1e-6 * terms.threshold.max())
        & (terms.low < 0)
        & (terms.high > 0)
    )
    among = np.flatnonzero(((terms.is_free(found.point) | unheld) & (terms.curvature < 1e-10))[skip:])
    if not problem.constrained or columns.whitener is not None or not 0 < len(among) < problem.n_rows:
        return False
    own, places = (columns, among) if columns.full else (columns.subset(among), np.arange(len(among)))
    if own.whitener is not None or not len(kept := own.dependence(places).kept):
        return False
    at = _evaluate(problem, found.point, found.width, hessian=False)
    push = np.zeros(own.rows.n_columns)
    push[places] = terms.kkt_residual(found.point, at.gradient)[skip + among]
    triangle = scipy.linalg.qr(own.factor.root[:, kept], mode="raw", check_finite=False)[1]
    magnified = scipy.linalg.solve_triangular(triangle, push[kept], trans="T", check_finite=False)
    rounding = 1e-12 * at.size * at.curvature * (found.width is None)
    # Only a slope that whitening magnifies is hidden; the solver has judged the others.
    return bool(np.linalg.norm(magnified) > max(1e-5 * at.slope, 1e4 * np.linalg.norm(push), rounding))


def minimize_in_decimals(
    problem: LinearProblem, terms: Regularizer, change: np.ndarray, params: np.ndarray
) -> tuple[LinearProblem, Solution]:
    """Minimise the problem's loss plus `terms` of the parameters, starting from `params`.

    The problem's columns have the parameters `change @ params`, where `change` holds decimals.
    """
    exponents = [entry.adjusted() for entry in (change / abs(change).max(axis=0)).flat if entry]
    inner, narrowing = _whitened(problem)
    with decimal.localcontext(prec=100 - 2 * min(exponents)):
        change = decimals.product(decimals.of(problem.scaling.to_inner(np.eye(problem.size)).T), change)
        descent = _Descent(terms, change, narrowing, decimals.of(params))
        if problem.loss.needs_scale:
            inner, found = with_estimated_scale(inner, Start(descent.point), descent.run, descent.run)
        else:
            found = descent.run(inner)
    found = certify(inner, found, CERTIFIED_TOLERANCE)
    return replace(problem, loss=inner.loss), replace(found, point=found.history.point[-1], model=None)


def _whitened(problem: LinearProblem) -> tuple[LinearProblem, np.ndarray | None]:
    """The problem on independent, well-conditioned columns and the matrix that leads to new ones."""
    if problem.columns.whitener is not None:
        return problem, None
    basis, inner = whitening_basis(problem)[0], replace(whitened(problem), parent=None)
    change = scipy.linalg.block_diag(np.eye(int(problem.scaling.intercept)), basis.duals.T)
    return inner, inner.scaling.to_inner(change.T).T


class _Descent:
    """Holds the parameters as decimals from one run to the next: rounded, they would predict noise."""

    def __init__(
        self, terms: Regularizer, change: np.ndarray, narrowing: np.ndarray | None, params: np.ndarray
    ) -> None:
        self.terms, self.params, self.outer = jax.tree.map(decimals.of, terms), params, change
        self.narrowing = np.eye(len(params)) if narrowing is None else narrowing
        self.change = change if narrowing is None else decimals.product(decimals.of(narrowing), change)

    @property
    def point(self) -> np.ndarray:
        return (self.change @ self.params).astype(float)

    def run(self, problem: LinearProblem, start: Start | None = None) -> Solution:
        """A loss that may have kinks is smoothed by secants, which narrow as in `continuation`."""
        tol, iterates = default_tolerance(self.point), list[Iterate]()
        smooth, at = problem.loss.family.smooth, self._begin(problem)
        unit, before = float(trust_radius(problem, at)), self.params
        steps = 200 if smooth else 40 * (problem.loss.slopes is None)
        at, level = self._stage(problem, None, 100 * unit, tol, iterates, steps)
        width = None if smooth or level else max(unit, abs(at.value) / max(at.slope, EPS))
        while width is not None:
            at, level = self._stage(problem, width, width, tol, iterates, _MAX_STEPS)
            if not level or width < 1000 * EPS * at.size or at.slack <= tol * abs(iterates[-1].value) / 25:
                break
            # Once the rows on kinks are known, the solution moves linearly with the width.
            guess, before = self.params + (self.params - before) / _NARROWING, self.params
            alike = np.array_equal(self.terms.project(guess), guess) and np.all(
                np.sign(guess) == np.sign(before)
            )
            self.params, width = guess if alike else before, width / _NARROWING
        # The KKT residual of the last subproblem, in the well-conditioned coordinates.
        model = LocalModel(at._replace(gradient=self.residual))
        duality = None if width is None else Duality(float(at.slack))
        found = Solution(
            self.point,
            float(iterates[-1].value),
            stacked(iterates),
            model=model,
            duality=duality,
            params=self.params.astype(float),
        )
        message = "Newton's method stalled on these nearly dependent columns. Centre x, or drop some."
        return found if level else found.failing(Status.ILL_CONDITIONED, message)

    def _begin(self, problem: LinearProblem) -> Evaluation:
        """Stay, unless rest is better: a start from float64 may predict only its own rounding."""
        rest = self.terms.project(0 * self.params)
        here, there = (
            _evaluate(problem, (self.change @ one).astype(float), None) for one in (self.params, rest)
        )
        if here.value + float(self.terms.value(self.params) - self.terms.value(rest)) <= there.value:
            return here
        self.params = rest
        return there

    def _stage(
        self,
        problem: LinearProblem,
        width: float | None,
        far: float,
        tol: float,
        iterates: list[Iterate],
        limit: int,
    ) -> tuple[Evaluation, bool]:
        """Step until the optimality test passes, and say whether it did."""
        at, metric = _evaluate(problem, self.point, width), problem.columns.metric
        damping = 0.0 if problem.loss.is_squared else at.slope / far / 10
        while is_finite(at) and len(iterates) < limit:
            values, vectors = np.linalg.eigh(at.hessian + damping * metric)
            matrix = vectors * (abs(values) + 1e-14 * (abs(values).max() or 1)) @ vectors.T
            trial = self._proposal((matrix + matrix.T) / 2, at.gradient)
            move = (self.change @ (trial - self.params)).astype(float)
            charge = float(self.terms.value(trial) - self.terms.value(self.params))
            fall, stiffness = -(at.gradient @ move + charge), at.curvature + damping
            iterates.append(self._visit(at, -matrix @ move))
            progress.report("solving", len(iterates))
            if fall * stiffness <= (tol * at.slope) ** 2 + (8 * EPS * at.size * at.curvature) ** 2:
                if move @ metric @ move <= (tol * at.size if width is None else (width / 100) ** 2):
                    self.params = trial
                    iterates[-1] = self._visit(
                        at._replace(value=at.value + at.gradient @ move), -matrix @ move
                    )
                return at, True
            length, at = _searched(problem, self.point, at, move, charge, width)
            if not length:
                break
            self.params = trial if length == 1 else self.params + Decimal(length) * (trial - self.params)
            damping = damping / 4 + (
                fall / (move @ metric @ move) * (1 / length - 1) / 3 if length < 1 else 0
            )
        iterates.append(self._visit(at, at.gradient))
        return at, False

    def _visit(self, at: Evaluation, push: np.ndarray) -> Iterate:
        """In the coordinates of the problem as it was given."""
        value, self.residual = at.value + float(self.terms.value(self.params)), push
        return Iterate((self.outer @ self.params).astype(float), value, push @ self.narrowing)

    def _proposal(self, matrix: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        hessian = decimals.product(decimals.product(decimals.of(matrix), self.change).T, self.change)
        # Columns that are exactly dependent leave it singular.
        floor = hessian.diagonal() * Decimal(10) ** (25 - decimal.getcontext().prec)
        hessian += np.diag(self.terms.curvature + np.where(floor, floor, 1))
        slope = decimals.of(gradient) @ self.change + self.terms.curvature * self.params
        return self.terms.minimize_model(hessian, slope, self.params)


def _searched(
    problem: LinearProblem,
    point: np.ndarray,
    at: Evaluation,
    move: np.ndarray,
    charge: float,
    width: float | None,
) -> tuple[float, Evaluation]:
    """The share of the move at which the objective's slope is about zero, or all of it; 0 if none helps."""
    first, length, low, high = at.gradient @ move + charge, 1.0, 0.0, 1.0
    for _ in range(100):
        new = _evaluate(problem, point + length * move, width)
        slope, rise = new.gradient @ move + charge, new.value - at.value + length * charge
        if not (
            is_finite(new) and slope <= -0.1 * first and rise <= 2 * (width or 0) * at.slope + at.rounding
        ):
            high = length
        elif slope >= 0.5 * first or high - length < 1e-3 * high:
            return length, new
        else:
            low = length
        length = (low + high) / 2 if low else high / 4
    return 0.0, at


def _evaluate(
    problem: LinearProblem, point: np.ndarray, width: float | None, hessian: bool = True
) -> Evaluation:
    if problem.loss.is_squared:
        return gram.from_rows(problem, point, hessian)
    return problem.evaluate(point, width, hessian)
