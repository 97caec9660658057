"""Descents on a curve, on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from jaxreg import losses
from jaxreg.backend import Array
from jaxreg.linalg.dense import has_cholesky
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.objectives.curve import CurveProblem
from jaxreg.objectives.function import Function
from jaxreg.objectives.whitening import whitening
from jaxreg.penalties.l1_l2 import box_regularizer
from jaxreg.rows import Block, HostRows
from jaxreg.solvers.base import STALLED, Duality, Iterate, LocalModel, Solution, Solver, Status, stacked
from jaxreg.solvers.certify.local.candidate import whitener_where
from jaxreg.solvers.certify.local.curves import CurveTest, least_norm_mean
from jaxreg.solvers.certify.local.verdict import Verdict
from jaxreg.solvers.nonlinear.curve_descent import descend_curve
from jaxreg.solvers.nonlinear.restarts import joined, until_certified
from jaxreg.solvers.recording import outcome, recorder

# Least eigenvalues of a Gram matrix that is scaled to a unit diagonal.
ILL_CONDITIONED = 1e-11  # Below this, a step keeps too few digits.
RANK_DEFICIENT = 1e-14  # Below this, none.

_MOST_DESCENTS = 6  # From one start.
_MOST_WHITENINGS = 3
_ACROSS = 1e4  # A descent stalls within rounding of a kink. A step worth so many roundings crosses it.
_STEP_SHARES = 0.5 ** np.arange(8)  # Of a step along a kink. The kink may bend, or meet another.
_MOST_SCALE = 10  # Of its start: the largest unit that a first-order solver's parameter may have.


@dataclass(frozen=True)
class CurveSolver:
    """Levenberg-Marquardt on one problem."""

    problem: CurveProblem
    tol: float
    max_steps: int

    def descend(self, start: np.ndarray, even: bool = False) -> Solution:
        """One descent. If the Gram matrix leaves too few digits, it ends in whitened coordinates."""
        found = self._descent(start, even)
        for _ in range(_MOST_WHITENINGS):
            assert found.model is not None
            hessian = found.model.at.hessian
            if not np.isfinite(hessian).all() or not _is_near_singular(hessian, ILL_CONDITIONED):
                break
            found, is_final = self._whitened_descent(found)
            if is_final:
                break
        return found

    def certified(self, found: Solution, start: np.ndarray, names: Sequence[str]) -> Solution:
        """From the end of a descent, the certified one."""

        def go_on(verdict: Verdict, steps_left: int) -> Solution:
            # The minimum may lie beyond a point where autodiff overflows.
            problem = replace(self.problem, guards=True)
            solver = CurveSolver(problem, self.tol, steps_left)
            if not verdict.blocked.any():
                return solver._along_kinks(solver.descend(verdict.lowest))
            held = replace(solver, problem=replace(problem, moving=~verdict.blocked))._descent(verdict.lowest)
            return joined(held, solver._along_kinks(solver.descend(held.point)))

        test = CurveTest(self.problem, start, self.tol, names)
        return until_certified(test, self._along_kinks(found), go_on, self.max_steps, _MOST_DESCENTS)

    def _descent(self, start: np.ndarray, even: bool = False) -> Solution:
        problem = self.problem
        iterates, watch = recorder(problem, start, problem.evaluate(start))
        state, width, *_ = descend_curve(problem, start, self.tol, self.max_steps, watch, even)
        point, at = state.point, state.at
        if not np.isfinite(problem.evaluate(point, width or None).value):
            point = iterates[-1].point  # The last step is taken unchecked, and has crossed an edge.
        status, message = outcome(state)
        if state.status == STALLED and problem.loss.family.smooth and np.isfinite(at.hessian).all():
            # It can get no lower, and it is for the optimality test to say whether that will do.
            status, message = Status.STOPPED, ""
        duality = Duality(at.slack, width) if width else None
        return Solution(point, at.value, stacked(iterates), status, message, LocalModel(at), duality)

    def _whitened_descent(self, found: Solution) -> tuple[Solution, bool]:
        """Go on in a basis where the Jacobian is orthonormal. The flag says that no other would help."""
        problem, origin = self.problem, found.point
        free = problem.penalty.is_free(origin)
        linear = _linearized(problem, origin, free)
        basis = np.eye(len(free))[:, free] @ (whitening(linear) / linear.scaling.scale[:, None])
        if not basis.size or not np.isfinite(basis).all():
            return found, True
        curve = replace(problem.curve, basis=basis, origin=origin, origin_size=problem.magnitude(origin))
        endless = np.full(basis.shape[1], np.inf)
        inner = CurveProblem(curve, problem.loss, box_regularizer(-endless, endless), False, problem.guards)
        onward = replace(self, problem=inner)._descent(np.zeros_like(endless))

        point = origin + basis @ onward.point
        at = problem.evaluate(point)
        if not at.value <= found.value + at.rounding or np.any(problem.penalty.project(point) != point):
            return found, True
        points, values, gradients = onward.history
        history = Iterate(origin + points @ basis.T, values, gradients @ np.linalg.pinv(basis))
        outer = replace(onward, point=point, value=at.value, history=history, model=LocalModel(at))
        assert onward.model is not None
        return joined(found, outer), not _is_near_singular(onward.model.at.hessian, ILL_CONDITIONED)

    def _along_kinks(self, found: Solution) -> Solution:
        """Go on from where a kink of the model has stalled a descent, if one has."""
        if not (self.problem.loss.family.smooth and self.problem.curve.may_have_kinks):
            return found
        for _ in range(_MOST_DESCENTS):
            steps_left = self.max_steps - len(found.history.value)
            if steps_left < 1 or (lower := _step_along_kink(self.problem, found.point)) is None:
                break
            found = joined(found, replace(self, max_steps=steps_left)._descent(lower))
        return found


def first_order_descent(problem: CurveProblem, solver: Solver, start: np.ndarray) -> Solution:
    """Run on parameters and a value in units of the first residuals, unless the solver wants the user's."""
    if problem.constrained:
        raise ValueError(f"{type(solver).__name__} cannot handle bounds in fit_curve. Leave solver out.")
    scale, unit, curve = np.ones_like(start), 1.0, problem.curve
    if getattr(solver, "rescales", False):
        at, measured = problem.evaluate(start), problem.measured_at(start)
        length = at.slope / at.curvature if at.slope * at.curvature > 0 else measured.response_spread or 1.0
        scale = length / np.sqrt(measured.metric.diagonal())
        scale = np.where(start == 0, scale, np.minimum(scale, _MOST_SCALE * abs(start)))
        unit = float(at.slope * length) or 1.0
        solver = replace(solver, standardize=True)  # type: ignore[type-var]

    def flat(u: Array, arrays: list[Array]) -> Array:
        rows, y, weights = arrays
        return jnp.mean(weights * problem.loss(curve.predict(u * scale)[rows], y)) / units[0]

    units = jnp.asarray([unit])  # As an array, so that a new value compiles nothing.
    rows = [jnp.arange(len(curve.y)), curve.targets, curve.shares * len(curve.y)]
    function = Function(rows, flat, lambda u: u)
    found = solver.run_function(function, start / scale)
    points, values, gradients = found.history
    history = Iterate(points * scale, values * unit, gradients * unit / scale)
    return replace(found, point=found.point * scale, value=found.value * unit, history=history)


def undetermined_parameters(problem: CurveProblem, found: Solution) -> list[int]:
    """Those whose columns of the Jacobian are linearly dependent."""
    if not is_rank_deficient(problem, found, ILL_CONDITIONED):
        return []
    free = np.flatnonzero(problem.penalty.is_free(found.point))
    return _linearized(problem, found.point).columns.dependence(free).involved.tolist()


def is_rank_deficient(problem: CurveProblem, found: Solution, limit: float) -> bool:
    """Whether the Jacobian may be. Under a smooth convex loss, the Hessian is a Gram matrix of it."""
    family = problem.loss.family
    if not (family.smooth and family.convex):
        return _is_near_singular(problem.gram(found.point), limit)
    hessian = problem.evaluate(found.point).hessian if found.hessian is None else found.hessian
    return _is_near_singular(hessian, limit)


def _is_near_singular(gram: np.ndarray, limit: float) -> bool:
    """Whether, scaled to a unit diagonal, it has an eigenvalue below the limit."""
    return not has_cholesky(gram - limit * np.diag(gram.diagonal()))


def _linearized(problem: CurveProblem, point: np.ndarray, among: Array = slice(None)) -> LinearProblem:
    """Least squares of the residuals on some of the Jacobian's columns."""
    design, y, shares, predictions = problem.table(point)
    rows = HostRows(Block(design[among].T, y - predictions, shares))
    return LinearProblem.of(Columns(rows, False), losses.squared)


def _step_along_kink(problem: CurveProblem, point: np.ndarray) -> np.ndarray | None:
    """A lower point, if a kink lies just ahead of Newton's step and the value falls along it."""
    at, project = problem.evaluate(point), problem.penalty.project
    whitener = whitener_where(at.hessian, problem.penalty.is_free(point))
    near, crossing = whitener @ at.gradient, _ACROSS * at.rounding
    if not crossing < near @ near < np.inf:
        return None
    far = whitener @ problem.evaluate(project(point - crossing / (near @ near) * near @ whitener)).gradient
    if not far @ near < 0:
        return None
    step = -least_norm_mean(near, far) @ whitener
    trials = (project(point + share * step) for share in _STEP_SHARES)
    return next((trial for trial in trials if problem.evaluate(trial).value < at.value - at.rounding), None)
