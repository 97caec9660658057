"""A fallback for l1 terms or bounds that tie a fit to columns too nearly dependent for float64.

Newton's method runs on well-conditioned columns with the same span. Each step's subproblem is solved for the
user's own coefficients, in as many decimal digits as the map between the two needs.
"""

import decimal
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.linalg

from jaxreg.backend import EPS
from jaxreg.design.columns import Columns
from jaxreg.design.reparam import Reparam
from jaxreg.linalg import decimals
from jaxreg.objectives import Evaluation, LinearProblem, gram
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
from jaxreg.solvers.continuation import descend
from jaxreg.solvers.newton_step import default_tolerance
from jaxreg.solvers.nuisance.estimate import with_estimated_parameter
from jaxreg.solvers.preconditioning import whitened
from jaxreg.solvers.recording import recorder, solution_of
from jaxreg.solvers.refinement.decimal_penalty import DecimalPenalty

# A step takes the cube of this many decimal operations, and a loss that may have kinks takes hundreds.
_MOST_SMOOTH, _MOST_KINKED = 120, 30
_SMOOTH_STEPS, _KINKED_STEPS = 200, 3000
_DIGITS = 100  # Beyond those that the map between the columns cancels.

_NO_RIDGE = 1e-10  # A weaker l2 term does not make up for dependent columns.
_NO_THRESHOLD = 1e-6  # Nor does an l1 term hold a coefficient at zero, at this share of the strongest.
_SLIGHT_SLOPE = 1e-5  # As a share of the rows' slopes, one that float64 may have lost.
_HIDDEN = 1e4  # A slope that whitening magnifies less than this was plain to the solver.
_SLOPE_ROUNDING = 1e-12
# The least singular values of standardised columns that each method resolves.
_NEWTON_RESOLVES, _INTERIOR_POINT_RESOLVES = 1e-5, 1e-9

_TOO_MANY = (
    "Some columns are too nearly dependent to find the minimum under an l1 penalty or bounds, and there are "
    "too many to solve in more digits. Centre them, drop some, or add a small l2 penalty."
)
_STALLED = "Newton's method stalled on these nearly dependent columns. Centre x, or drop some."


def refined(problem: LinearProblem, found: Solution) -> Solution:
    """The solution, or a better one where nearly dependent columns hid it from a solver in float64."""
    # On all rows, the interior point method has its own remedy.
    if (found.duality and found.duality.slopes is not None) or not _may_apply(problem):
        return found
    if problem.size > (_MOST_SMOOTH if problem.loss.family.smooth else _MOST_KINKED):
        if not found.failed and _hides_slope(problem, found):
            return found.failing(Status.ILL_CONDITIONED, _TOO_MANY)
        return found
    if not is_doubtful(problem, found):
        return found
    scaling, bare = problem.scaling, LinearProblem.of(problem.columns, problem.loss)
    identity = decimals.of(np.eye(problem.size))
    _, better = minimize_in_decimals(bare, problem.user_penalty, identity, scaling.to_outer(found.point))
    assert better.params is not None
    # Zeros and bounds stay exact only by way of the parameters.
    point = np.append(better.point[: scaling.intercept], better.params[scaling.intercept :] * scaling.scale)
    at, before = _evaluate(problem, point), _evaluate(problem, found.point)
    margin = at.rounding if found.failed else -at.rounding
    if better.failed or not at.value < before.value + margin:
        return found
    history = stacked([found.history, Iterate(point, at.value, better.history.gradient[-1])])
    model = None if better.duality else LocalModel(at)
    # It keeps the certificate of the well-conditioned columns. On these, float64 could not give one.
    return replace(
        better, point=point, value=at.value, history=history, model=model, plan=found.plan, params=None
    )


def minimize_in_decimals(
    problem: LinearProblem, terms: Regularizer, change: np.ndarray, params: np.ndarray
) -> tuple[LinearProblem, Solution]:
    """The certified minimum of the problem's loss plus `terms` of the parameters, starting from `params`.

    The problem's columns have the parameters `change @ params`, where `change` holds decimals.
    """
    cancelled = -min(entry.adjusted() for entry in (change / abs(change).max(axis=0)).flat if entry)
    inner = problem if problem.columns.whitener is not None else whitened(problem)
    whitening = None if inner is problem or inner.parent is None else inner.parent.reparam
    with decimal.localcontext(prec=_DIGITS + 2 * cancelled):
        change = _followed_by(change, problem.scaling)
        penalty = DecimalPenalty(terms, change if whitening is None else _followed_by(change, whitening))
        exact = decimals.of(params)

        def run(problem: LinearProblem, _: Start | None = None) -> Solution:
            """Each run starts from the last one's parameters: rounded, they would predict noise."""
            nonlocal exact
            found = _run(problem, penalty, exact)
            exact = penalty.preimage(found.point).params
            return found

        if problem.loss.needs_estimate:
            start = Start((penalty.change @ exact).astype(float))
            inner, found = with_estimated_parameter(inner, start, run, run)
        else:
            found = run(inner)
        point = (change @ exact).astype(float)
    found = certify(inner, found, CERTIFIED_TOLERANCE)
    found = found if whitening is None else found.to_outer(whitening)
    found = replace(found, point=point, params=exact.astype(float), model=None)
    return replace(problem, loss=inner.loss), found


def _run(bare: LinearProblem, penalty: DecimalPenalty, params: np.ndarray) -> Solution:
    """One descent. Its model's gradient is the KKT residual, so that it can be certified as `bare`'s."""
    problem = replace(bare, penalty=penalty, constrained=True)
    evaluate, zeros = partial(_evaluate, problem), np.zeros(problem.size)
    at_rest = evaluate(penalty.point_of(penalty.terms.rest, zeros))
    at = evaluate(penalty.point_of(params, zeros))
    if not at.value <= at_rest.value:  # A start from float64 may predict nothing but its own rounding.
        params, at = penalty.terms.rest, at_rest
    # The start's subgradient is unknown. The residual that stands in for it must exceed rounding, and sets
    # the first damping, of which squared loss needs none.
    residual = EPS**0.5 * (at.slope + at.size * at.curvature)
    if not problem.loss.is_squared:
        residual += at.slope / problem.size
    point = penalty.point_of(params, residual - at.gradient)
    iterates, watch = recorder(problem, point, at)
    max_steps = _SMOOTH_STEPS if problem.loss.family.smooth else _KINKED_STEPS
    state, width, *_ = descend(problem, point, at, default_tolerance(point), max_steps, watch, evaluate)
    model = LocalModel(state.at._replace(gradient=penalty.kkt_residual(state.point, state.at.gradient)))
    duality = Duality(float(state.at.slack)) if width else None
    found = replace(solution_of(problem, state, iterates), model=model, duality=duality)
    return found.failing(Status.ILL_CONDITIONED, _STALLED) if found.failed else found


def _followed_by(change: np.ndarray, reparam: Reparam) -> np.ndarray:
    """The map in decimals that applies `change`, then `reparam.to_inner`."""
    return decimals.product(decimals.of(reparam.to_inner(np.eye(len(change))).T), change)


def is_doubtful(problem: LinearProblem, found: Solution) -> bool:
    """Whether coefficients that are free to move, or nearly so, belong to nearly dependent columns."""
    if not _may_apply(problem):
        return False
    among = _unridged_columns(problem, _nearly_free(problem, found))
    if not len(among):
        return False
    columns, places = _with_factor(problem.columns, among)
    dependence = columns.dependence(places)
    is_wide = problem.size > _MOST_KINKED
    is_sound = is_wide and not found.failed and not len(dependence.dropped)
    # The interior point method keeps more digits, which spares many columns hundreds of slow steps.
    resolved = _INTERIOR_POINT_RESOLVES if is_sound and problem.loss.slopes else _NEWTON_RESOLVES
    if scipy.linalg.svdvals(columns.factor.root[:, dependence.kept]).min(initial=1) > resolved:
        return False
    # Many columns are slow to solve again, so the answer stands if it is level along these directions too.
    return not is_sound or found.gradient is None or _hides_slope(problem, found)


def _may_apply(problem: LinearProblem) -> bool:
    has_kinks_or_bounds = problem.constrained and problem.penalty.piecewise_linear
    return has_kinks_or_bounds and not problem.loss.is_vector and problem.columns.whitener is None


def _nearly_free(problem: LinearProblem, found: Solution) -> np.ndarray:
    """The parameters that are free, or that a slight change of slope would take off their kink or bound."""
    penalty, point = problem.penalty, found.point
    slight = _SLIGHT_SLOPE * (1 if problem.loss.slopes else min(problem.columns.response_spread, 1))
    if found.gradient is None:
        return penalty.is_free(point) | (penalty.threshold <= slight)
    lower, higher = (penalty.kkt_residual(point, found.gradient + shift) for shift in (-slight, slight))
    return penalty.is_free(point) | (lower != 0) | (higher != 0)


def _hides_slope(problem: LinearProblem, found: Solution) -> bool:
    """Whether the objective still slopes along a nearly null combination of the free columns."""
    penalty = problem.penalty
    # In its own units, a column of huge numbers has next to no l1 term to hold it at zero.
    is_weak = penalty.in_nonsmooth_term & (penalty.threshold < _NO_THRESHOLD * penalty.threshold.max())
    is_unheld = is_weak & (penalty.low < 0) & (penalty.high > 0)
    among = _unridged_columns(problem, penalty.is_free(found.point) | is_unheld)
    if not 0 < len(among) < problem.n_rows:
        return False
    columns, places = _with_factor(problem.columns, among)
    if columns.are_independent(kept := columns.dependence(places).kept):
        return False
    at = _evaluate(problem, found.point, found.width, hessian=False)
    residual = np.zeros(columns.rows.n_columns)
    residual[places] = penalty.kkt_residual(found.point, at.gradient)[problem.scaling.intercept + among]
    root = columns.factor.root[:, kept]
    triangle = scipy.linalg.qr(root, mode="raw", check_finite=False)[1]
    magnified = scipy.linalg.solve_triangular(triangle, residual[kept], trans="T", check_finite=False)
    rounding = _SLOPE_ROUNDING * at.size * at.curvature if found.width is None else 0
    allowed = max(_SLIGHT_SLOPE * at.slope, _HIDDEN * np.linalg.norm(residual), rounding)
    return bool(np.linalg.norm(magnified) > allowed)


def _unridged_columns(problem: LinearProblem, chosen: np.ndarray) -> np.ndarray:
    return np.flatnonzero((chosen & (problem.penalty.curvature < _NO_RIDGE))[problem.scaling.intercept :])


def _with_factor(columns: Columns, among: np.ndarray) -> tuple[Columns, np.ndarray]:
    """Columns that include these and are few enough to factorise, and the places of these among them."""
    return (columns, among) if columns.full else (columns.subset(among), np.arange(len(among)))


def _evaluate(
    problem: LinearProblem, point: np.ndarray, width: float | None = None, hessian: bool = True
) -> Evaluation:
    if problem.loss.is_squared:
        return gram.from_rows(problem, point, hessian)
    return problem.evaluate(point, width, hessian)
