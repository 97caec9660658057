"""A curve's minimum on the host: descend, look hard at the result, and try again where it is doubtful."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg import losses
from jaxreg.backend import Array
from jaxreg.errors import listed
from jaxreg.linalg.dense import cholesky
from jaxreg.linalg.quadratic import is_inside
from jaxreg.problem import Columns, Problem
from jaxreg.problem.curve import CurveProblem
from jaxreg.problem.function import Function
from jaxreg.problem.whitening import whitening
from jaxreg.rows import Block, HostRows
from jaxreg.rows.median import weighted_median
from jaxreg.solvers.curve import descend_curve, pilot
from jaxreg.solvers.exact import Newton
from jaxreg.solvers.host.recording import failure, recorder
from jaxreg.solvers.host.scale import with_estimated_scale
from jaxreg.solvers.skeleton import Solution, Solver, Start, Visit, stacked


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
            return _judged(problem, _first_order(problem, solver, point), point, names)

        return run

    if problem.loss.needs_scale:
        # A curve can bend towards an outlier, so the first scale comes from the absolute loss.
        first = runner(Newton())(replace(problem, loss=losses.absolute), None)
        settle: Any = with_estimated_scale
        problem, solution = settle(problem, Start(first.point), runner(solver), lambda *_: first, _median)
        solution = replace(solution, trail=stacked([first.trail, solution.trail]), steps=None)
    else:
        solution = runner(solver)(problem, None)
    if not _is_doubtful(solution.hessian):
        return CurveMinimum(problem, solution, ())
    free = np.flatnonzero(_inside(problem, solution.point))
    dependent = _linear(problem, solution.point).columns.dependence(free).involved.tolist()
    gone = [j for j in dependent if abs(solution.point[j]) > 1e5 * (abs(start[j]) or 1)]
    if gone and len(_linear(problem, start).columns.dependence(free).involved) < len(dependent):
        cause = f"The fit keeps improving as {listed([names[j] for j in gone])} grow without bound."
        solution = replace(
            solution, failure=f"{cause} Start nearer the data, set bounds, or simplify the model."
        )
    return CurveMinimum(problem, solution, dependent)


def _best_descent(
    problem: CurveProblem, solver: Newton, start: np.ndarray, warm: bool, names: Sequence[str]
) -> Solution:
    def attempt(point: np.ndarray, even: bool = False, before: Solution | None = None) -> Solution:
        found = _judged(
            problem, _refined(problem, solver, _descent(problem, solver, point, even)), start, names
        )
        return found if before is None else replace(found, trail=stacked([before.trail, found.trail]))

    def better(old: Solution, new: Solution) -> Solution:
        margin = 1e-9 * abs(old.value) + problem.evaluate(old.point).rounding
        wins = new.value < old.value + (margin if old.failure and not new.failure else -margin)
        return new if wins or not np.isfinite(old.value) else old

    best, rough = attempt(start), None if warm else pilot(problem)
    if rough is not None:
        first = _best_descent(rough, solver, start, False, names)
        best = better(best, attempt(first.point, before=first))
    if (best.failure or _is_doubtful(best.hessian)) and not warm and solver.max_steps >= 100:
        best = better(best, attempt(start, even=True))
        # Equal or zero starting values can hold the steps on a ridge of symmetry; a nudge breaks it.
        for nudge in np.random.default_rng(0).standard_normal((3, len(start))):
            if best.failure or _is_doubtful(best.hessian, 1e-14):
                point = problem.penalty.clip(start + 0.1 * nudge * np.where(start == 0, 1, start))
                if np.isfinite(problem.evaluate(point).value):
                    best = better(best, attempt(point))
    return best


def _descent(problem: CurveProblem, solver: Newton, start: np.ndarray, even: bool = False) -> Solution:
    visits, watch = recorder(problem, start, problem.evaluate(start))  # type: ignore[arg-type]
    state = descend_curve(problem, start, solver.tolerance(start), solver.max_steps, watch, even).state
    return Solution(state.point, state.at.value, stacked(visits), failure(state), hessian=state.at.hessian)


def _refined(problem: CurveProblem, solver: Newton, found: Solution) -> Solution:
    """Go on in a basis where the Jacobian is orthogonal, if its Gram matrix left too few digits."""
    for _ in range(3):
        if not _is_doubtful(found.hessian, 1e-11) or not np.isfinite(found.hessian).all():  # type: ignore[arg-type]
            break
        inside = _inside(problem, found.point)
        linear = _linear(problem, found.point, inside)
        whitener = whitening(linear) / linear.frame.scale[:, None]
        if not whitener.size or not np.isfinite(whitener).all():
            break
        basis, origin = np.eye(len(inside))[:, inside] @ whitener, np.zeros(whitener.shape[1])
        curve = replace(problem.curve, basis=basis, origin=found.point, bulk=problem.magnitude(found.point))
        inner = CurveProblem(curve, problem.loss, linear.penalty.take(slice(len(origin))), False)
        onward = _descent(inner, solver, origin)
        points = found.point + onward.trail.point @ basis.T
        point = found.point + basis @ onward.point
        at = problem.evaluate(point)
        if not at.value <= found.value + at.rounding or np.any(problem.penalty.clip(point) != point):
            break
        trail = stacked(
            [found.trail, Visit(points, onward.trail.value, onward.trail.gradient @ np.linalg.pinv(basis))]
        )
        found = Solution(point, at.value, trail, onward.failure, hessian=at.hessian)
        if not _is_doubtful(onward.hessian):
            break
    return found


def _judged(problem: CurveProblem, found: Solution, start: np.ndarray, names: Sequence[str]) -> Solution:
    """The solution, failed if it lies on a plateau: there the gradient is zero, yet it is no minimum."""
    at = problem.evaluate(found.point)
    smooth = problem.loss.family.smooth and problem.loss.family.convex
    gram = at.hessian / at.curvature if smooth else problem.table(found.point).gram(1)
    found, effects = replace(found, hessian=gram), np.sqrt(gram.diagonal())
    faint = effects * np.maximum(abs(found.point), abs(start)) <= 1e-9 * at.size
    # A factor that a bound holds at zero leaves others idle, and rightly so.
    inside = _inside(problem, found.point)
    faint &= inside & np.all(inside | (found.point != 0))
    if not faint.any():
        return found
    # A parameter near zero looks faint too, but a step of a Jacobian's length then does what it foretells.
    design, y, shares, predictions = problem.table(found.point)
    miss, idle = np.sqrt(shares @ (predictions - y) ** 2), []
    for j in np.flatnonzero(faint & (miss > 1e-12 * at.size)).tolist():
        move = 1e-6 * max(miss, 1e-3 * at.size) / effects[j]
        change = problem.predict(found.point + np.where(np.arange(len(start)) == j, move, 0)) - predictions
        if not shares @ (change / move - design[j]) ** 2 < (effects[j] / 2) ** 2:
            idle.append(names[j])
    if not idle:
        return found
    cause = f"The model does not respond to {listed(idle)} where the fit ended, so this may be no minimum."
    return replace(found, failure=f"{cause} Start nearer the data, or hold what is unused with fixed=.")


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
    found = solver.run_function(Function(rows, flat, lambda u: u), start / scale)
    trail = Visit(found.trail.point * scale, found.trail.value * unit, found.trail.gradient * unit / scale)
    return replace(found, point=found.point * scale, value=found.value * unit, trail=trail)


def _inside(problem: CurveProblem, point: np.ndarray) -> np.ndarray:
    return is_inside(point, *problem.penalty.kinks)


def _is_doubtful(gram: np.ndarray | None, limit: float = 1e-11) -> bool:
    """Whether a Gram matrix is too near singular to tell."""
    return gram is None or not np.isfinite(cholesky(gram - limit * np.diag(gram.diagonal())).sum())


def _linear(problem: CurveProblem, point: np.ndarray, among: Array = slice(None)) -> Problem:
    """Least squares on some of the Jacobian's columns."""
    design, y, shares, predictions = problem.table(point)
    return Problem.of(
        Columns(HostRows(Block(design[among].T, y - predictions, shares)), False), losses.squared
    )


def _median(problem: CurveProblem, point: np.ndarray) -> float:
    curve = problem.curve
    sizes = abs(np.asarray(curve.targets) - problem.predict(point))
    return weighted_median(sizes, None if curve.weights is None else np.asarray(curve.weights))
