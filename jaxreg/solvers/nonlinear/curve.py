"""A curve's minimum on the host: descend, take the optimality test, and try again where there is doubt."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg import losses
from jaxreg.backend import Array
from jaxreg.linalg.dense import cholesky, cholesky_solve, cholesky_where
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.objectives.curve import CurveProblem
from jaxreg.objectives.function import Function
from jaxreg.objectives.rewriting import primitives
from jaxreg.objectives.whitening import whitening
from jaxreg.rows import Block, HostRows
from jaxreg.rows.median import weighted_median
from jaxreg.solvers.base import (
    STALLED,
    Duality,
    Iterate,
    LocalModel,
    Solution,
    Solver,
    Start,
    Status,
    stacked,
)
from jaxreg.solvers.certify.local.curves import CurveObjective, allowance, certify_curve
from jaxreg.solvers.certify.local.kinks import least_on_segment
from jaxreg.solvers.certify.local.messages import curve_failure
from jaxreg.solvers.certify.local.verdict import Finding, Pursuit, Verdict
from jaxreg.solvers.first_order.general import promised_tolerance
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.newton_step import is_finite
from jaxreg.solvers.nonlinear.curve_descent import descend_curve, linear_parameters, pilot
from jaxreg.solvers.recording import outcome, recorder
from jaxreg.solvers.robust.scale import with_estimated_scale

_STEPS_FOR_RETRIES = 100
"""A user who allows fewer steps wants a quick answer, and gets one attempt."""
_MOST_DESCENTS = 6
"""From one start. Each goes on from a lower point that the optimality test came upon."""
_ACROSS = 1e4
"""A descent stalls within rounding of a kink, so a step that should gain this many roundings crosses it."""
_STEP_SHARES = 0.5 ** np.arange(8)
"""Of a step along a kink. The kink may bend, or meet another."""


class CurveMinimum(NamedTuple):
    problem: CurveProblem
    """As it was solved: an estimated threshold is in its loss."""
    solution: Solution
    dependent: Sequence[int]
    """The parameters that the data does not determine."""


def find_curve_minimum(
    problem: CurveProblem, solver: Solver, start: np.ndarray, names: Sequence[str]
) -> CurveMinimum:
    """Minimise from `start`. `names` are the free parameters', for messages."""

    def runner(solver: Solver) -> Callable[..., Solution]:
        def run(problem: CurveProblem, warm: Start | None) -> Solution:
            point = start if warm is None else warm.point
            if isinstance(solver, Newton):
                return _best_descent(problem, solver, point, warm is not None, names)
            found = _first_order(problem, solver, point)
            return _certified(problem, found, point, solver, names)[0]

        return run

    if problem.loss.needs_scale:
        # A curve can bend towards an outlier, so the first scale comes from the absolute loss.
        first = runner(Newton())(replace(problem, loss=losses.absolute), None)
        settle: Any = with_estimated_scale
        problem, solution = settle(problem, Start(first.point), runner(solver), lambda *_: first, _median)
        solution = replace(solution, history=stacked([first.history, solution.history]), steps=None)
    else:
        solution = runner(solver)(problem, None)
    if not _is_doubtful(solution.model.at.hessian):
        return CurveMinimum(problem, solution, ())
    free = np.flatnonzero(_inside(problem, solution.point))
    dependent = _linear(problem, solution.point).columns.dependence(free).involved.tolist()
    return CurveMinimum(problem, solution, dependent)


def _best_descent(
    problem: CurveProblem, solver: Newton, start: np.ndarray, warm: bool, names: Sequence[str]
) -> Solution:
    def descent(point: np.ndarray, even: bool = False) -> Solution:
        # A step into overflow is best refused, unless the start itself lies there.
        here = problem if is_finite(problem.evaluate(point)) else replace(problem, mends=True)
        return _refined(here, solver, _descent(here, solver, point, even))

    def better(old: Solution, new: Solution) -> Solution:
        """Of a tested solution and an untested one. The test can be dear, so a sure loser is spared it."""
        margin = 1e-9 * abs(old.value) + np.nan_to_num(problem.evaluate(old.point).rounding)
        if not old.failed and not new.value < old.value - margin:
            return old
        new = _pursued(problem, solver, new, start, names)
        # Where the values tie, a flat minimum is likely to be the same asymptote, only farther out.
        surer = old.failed and not new.failed and not _is_doubtful(new.model.at.hessian, 1e-14)
        wins = new.value < old.value + (margin if surer else -margin)
        return new if wins or not np.isfinite(old.value) else old

    def is_suspect(found: Solution, limit: float) -> bool:
        return bool(found.failed) or _is_doubtful(found.model.at.hessian, limit)

    best = _pursued(problem, solver, descent(start), start, names)
    if warm:
        return best
    if (rough := pilot(problem)) is not None:
        first = _best_descent(rough, solver, start, False, names)
        second = descent(first.point)
        best = better(best, replace(second, history=stacked([first.history, second.history])))
    if solver.max_steps < _STEPS_FOR_RETRIES:
        return best
    if is_suspect(best, 1e-11) or _fits_poorly(problem, best, start):
        best = better(best, descent(start, even=True))
        linear = linear_parameters(problem, start)
        if linear.any() and not linear.all():
            fitted = descend_curve(replace(problem, moving=linear), start, 1e-3, 30).state.point
            best = better(best, descent(fitted))
    if is_suspect(best, 1e-14):
        # Equal or zero starting values can hold the steps on a ridge of symmetry; a nudge breaks it.
        for nudge in np.random.default_rng(0).standard_normal((3, len(start))):
            point = problem.penalty.project(start + 0.1 * nudge * np.where(start == 0, 1, start))
            if is_suspect(best, 1e-14) and np.isfinite(problem.evaluate(point).value):
                best = better(best, descent(point))
    return best


def _fits_poorly(problem: CurveProblem, found: Solution, start: np.ndarray) -> bool:
    """Whether the fit looks like a local minimum that a long step reached, as across a pole of the model."""
    if not problem.loss.is_squared:
        return False
    y, weights = np.asarray(problem.curve.y), problem.curve.weights
    if weights is not None:
        y, weights = np.asarray(problem.curve.targets), np.asarray(weights)
    elif len(y) > 10_000:
        y = y[:: len(y) // 5000]  # A rough variance will do.
    unexplained = 2 * found.value / np.cov(y, aweights=weights, ddof=0)
    changed_sign = np.any(found.point * start < 0)
    return bool((0.1 if changed_sign else 1) < unexplained < np.inf)


def _pursued(
    problem: CurveProblem, solver: Newton, found: Solution, start: np.ndarray, names: Sequence[str]
) -> Solution:
    """Take the optimality test, and descend again from any lower point that it comes upon."""
    trails, pursuit, last_failure = [], Pursuit(), ""
    for descents in itertools.count(1):
        if problem.loss.family.smooth and problem.curve.may_have_kinks:
            found = _along_kink(problem, solver, found)
        found, verdict = _certified(problem, found, start, solver, names)
        trails.append(found.history)
        if verdict is not None and pursuit.is_endless(verdict):
            return replace(found, history=stacked(trails)).failing(Status.NOT_OPTIMAL, last_failure)
        steps_left = solver.max_steps - len(found.history.value)
        if verdict is None or verdict.passed or steps_left < 1 or descents == _MOST_DESCENTS:
            break
        if not verdict.least < problem.evaluate(found.point, found.width).value:
            break
        # The minimum may lie beyond a point where autodiff overflows.
        problem, solver = replace(problem, mends=True), replace(solver, max_steps=steps_left)
        origin, pursuit, last_failure = verdict.lowest, pursuit.after(found.point, verdict), found.message
        if verdict.blocked.any():
            held = _descent(replace(problem, moving=~verdict.blocked), solver, origin)
            trails.append(held.history)
            origin = held.point
        found = _refined(problem, solver, _descent(problem, solver, origin))
    return replace(found, history=stacked(trails))


def _along_kink(problem: CurveProblem, solver: Newton, found: Solution) -> Solution:
    """Go on from where a kink of the model has stalled a descent, if one has."""
    for _ in range(_MOST_DESCENTS):
        steps_left = solver.max_steps - len(found.history.value)
        if steps_left < 1 or (lower := _step_along_kink(problem, found.point)) is None:
            break
        onward = _descent(problem, replace(solver, max_steps=steps_left), lower)
        found = replace(onward, history=stacked([found.history, onward.history]))
    return found


def _step_along_kink(problem: CurveProblem, point: np.ndarray) -> np.ndarray | None:
    """A lower point, if a kink lies just ahead of Newton's step and the value falls along it."""
    at, inside = problem.evaluate(point), _inside(problem, point)
    root = cholesky_where(at.hessian, inside)
    whitener = root @ cholesky_solve(root, np.diag(inside * 1.0))
    near, crossing = whitener @ at.gradient, _ACROSS * at.rounding
    if not crossing < near @ near < np.inf:
        return None
    across = problem.penalty.project(point - crossing / (near @ near) * near @ whitener)
    far = whitener @ problem.evaluate(across).gradient
    if not far @ near < 0:
        return None
    step = -least_on_segment(near, far) @ whitener
    trials = (problem.penalty.project(point + share * step) for share in _STEP_SHARES)
    return next((trial for trial in trials if problem.evaluate(trial).value < at.value - at.rounding), None)


def _descent(problem: CurveProblem, solver: Newton, start: np.ndarray, even: bool = False) -> Solution:
    iterates, watch = recorder(problem, start, problem.evaluate(start))  # type: ignore[arg-type]
    end = descend_curve(problem, start, solver.tolerance(start), solver.max_steps, watch, even)
    state = end.state
    if not np.isfinite(problem.evaluate(state.point, end.width or None).value):
        # The last step is taken unchecked, and may have crossed an edge.
        state = state._replace(point=iterates[-1].point)
    # Where a smooth descent can get no lower, it is for the optimality test to say whether that will do.
    stalled = state.status == STALLED and problem.loss.family.smooth and np.isfinite(state.at.hessian).all()
    status, message = (Status.STOPPED, "") if stalled else outcome(state)
    duality = Duality(0.0, end.width) if end.width else None
    return Solution(
        state.point, state.at.value, stacked(iterates), status, message, LocalModel(state.at), duality
    )


def _certified(
    problem: CurveProblem, found: Solution, start: np.ndarray, solver: Solver, names: Sequence[str]
) -> tuple[Solution, Verdict | None]:
    """The solution with the test's result and the Jacobian's Gram matrix; and the verdict, if any."""
    point, family = found.point, problem.loss.family
    at = problem.evaluate(point, found.width)
    if not is_finite(at):
        problem = replace(problem, mends=True)
        at = problem.evaluate(point, found.width)
    gram = at.hessian / at.curvature if family.smooth and family.convex else problem.table(point).gram(1)
    if found.failed:
        return replace(found, model=LocalModel(at._replace(hessian=gram))), None
    if isinstance(solver, Newton):
        tolerance = allowance(at, solver.tolerance(point))
    else:
        tol = promised_tolerance(solver)
        tolerance = allowance(at, tol) + tol**2 * (abs(at.hessian.diagonal()) @ point**2)
    verdict = certify_curve(CurveObjective(problem, found.width), point, at, start, tolerance)
    if verdict.finding == Finding.FLAT and np.any(verdict.lowest != point):
        # It is flat because a height is zero, so the result should say zero.
        found, gram = replace(found, point=verdict.lowest), problem.table(verdict.lowest).gram(1)
    if verdict.finding == Finding.SADDLE and isinstance(solver, Newton):
        # This solver goes on from a saddle, so it would end on one only for want of steps.
        verdict = verdict._replace(finding=Finding.SHORT)
    found = replace(found, model=LocalModel(at._replace(hessian=gram)))
    message = curve_failure(verdict, names)
    return found.failing(Status.NOT_OPTIMAL, message) if message else found, verdict


def _refined(problem: CurveProblem, solver: Newton, found: Solution) -> Solution:
    """Go on in a basis where the Jacobian is orthogonal, if its Gram matrix left too few digits."""
    for _ in range(3):
        if not _is_doubtful(found.model.at.hessian, 1e-11) or not np.isfinite(found.model.at.hessian).all():  # type: ignore[arg-type]
            break
        inside = _inside(problem, found.point)
        linear = _linear(problem, found.point, inside)
        whitener = whitening(linear) / linear.scaling.scale[:, None]
        if not whitener.size or not np.isfinite(whitener).all():
            break
        basis, origin = np.eye(len(inside))[:, inside] @ whitener, np.zeros(whitener.shape[1])
        curve = replace(problem.curve, basis=basis, origin=found.point, bulk=problem.magnitude(found.point))
        inner = CurveProblem(
            curve, problem.loss, linear.penalty.take(slice(len(origin))), False, mends=problem.mends
        )
        onward = _descent(inner, solver, origin)
        points = found.point + onward.history.point @ basis.T
        point = found.point + basis @ onward.point
        at = problem.evaluate(point)
        if not at.value <= found.value + at.rounding or np.any(problem.penalty.project(point) != point):
            break
        history = stacked(
            [
                found.history,
                Iterate(points, onward.history.value, onward.history.gradient @ np.linalg.pinv(basis)),
            ]
        )
        found = Solution(
            point, at.value, history, onward.status, onward.message, LocalModel(at), onward.duality
        )
        if not _is_doubtful(onward.model.at.hessian):
            break
    return found


def _first_order(problem: CurveProblem, solver: Solver, start: np.ndarray) -> Solution:
    """Run on parameters and a value in units of the first residuals, unless the solver wants the user's."""
    if problem.constrained:
        raise ValueError(f"{type(solver).__name__} cannot handle bounds in fit_curve. Leave solver out.")
    scale, unit, curve = np.ones_like(start), 1.0, problem.curve
    if getattr(solver, "rescales", False):
        at, spreads = problem.evaluate(start), problem.measured(start)
        length = at.slope / at.curvature if at.slope * at.curvature > 0 else spreads.response_spread or 1.0
        scale, unit = length / np.sqrt(spreads.metric.diagonal()), at.slope * length or 1.0
        scale = np.where(start == 0, scale, np.minimum(scale, 10 * abs(start)))

    def flat(u: Array, arrays: list[Array]) -> Array:
        rows, y, weights = arrays
        return jnp.mean(weights * problem.loss(curve.predict(u * scale)[rows], y)) / units[0]

    units = jnp.asarray([unit])  # As an array, so that a new value compiles nothing.
    rows = [jnp.arange(len(curve.y)), curve.targets, curve.shares * len(curve.y)]
    function = Function(rows, flat, lambda u: u, primitives(curve.model.jaxpr))
    found = solver.run_function(function, start / scale)
    history = Iterate(
        found.history.point * scale, found.history.value * unit, found.history.gradient * unit / scale
    )
    return replace(found, point=found.point * scale, value=found.value * unit, history=history)


def _inside(problem: CurveProblem, point: np.ndarray) -> np.ndarray:
    return problem.penalty.is_free(point)


def _is_doubtful(gram: np.ndarray | None, limit: float = 1e-11) -> bool:
    """Whether a Gram matrix is too near singular to tell."""
    return gram is None or not np.isfinite(cholesky(gram - limit * np.diag(gram.diagonal())).sum())


def _linear(problem: CurveProblem, point: np.ndarray, among: Array = slice(None)) -> LinearProblem:
    """Least squares on some of the Jacobian's columns."""
    design, y, shares, predictions = problem.table(point)
    return LinearProblem.of(
        Columns(HostRows(Block(design[among].T, y - predictions, shares)), False), losses.squared
    )


def _median(problem: CurveProblem, point: np.ndarray) -> float:
    curve = problem.curve
    sizes = abs(np.asarray(curve.targets) - problem.predict(point))
    return weighted_median(sizes, None if curve.weights is None else np.asarray(curve.weights))
