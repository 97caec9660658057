"""Newton's method on the host: solve on a sample, then refine on all rows with gradients alone."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.linalg.quadratic import least_subgradient
from jaxreg.problem import Evaluation, Problem, least_squares
from jaxreg.problem.derivatives import row_terms
from jaxreg.problem.sampling import sample
from jaxreg.problem.start import starts
from jaxreg.rows import Block
from jaxreg.solvers.continuation import descend, newton_method
from jaxreg.solvers.drivers import Watch, on_host
from jaxreg.solvers.host.escape import EscapeError, Lookout
from jaxreg.solvers.newton import NewtonState
from jaxreg.solvers.skeleton import CONVERGED, RUNNING, Solution, Start, Visit, stacked


class QuasiNewton:
    """Evaluates exact gradients, with a Hessian kept up by BFGS and recomputed when it predicts badly."""

    def __init__(self, problem: Problem, hessian: np.ndarray | None) -> None:
        self.problem, self.hessian, self.misses = problem, hessian, 0
        self.last: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, point: np.ndarray) -> Evaluation:
        at, trusted = self.problem.evaluate(point, hessian=self.hessian is None), True
        if self.hessian is not None:
            hessian = self.hessian
            if self.last is not None:
                hessian, trusted = _bfgs(hessian, point - self.last[0], at.gradient - self.last[1])
            at = at._replace(hessian=hessian)
        self.misses += not trusted
        self.hessian, self.last = at.hessian if trusted and self.misses < 3 else None, (point, at.gradient)
        return at


def _bfgs(hessian: np.ndarray, move: np.ndarray, turn: np.ndarray) -> tuple[np.ndarray, bool]:
    """The Hessian corrected for a change in gradient, and whether it had foreseen that change well."""
    expected = hessian @ move
    if not (0 < move @ turn < np.inf and move @ expected > 0):
        return hessian, False
    root, miss = cholesky(hessian + 1e-9 * hessian.max() * np.eye(len(move))), turn - expected
    update = np.outer(turn, turn / (move @ turn)) - np.outer(expected, expected / (move @ expected))
    return hessian + update, miss @ cholesky_solve(root, miss) <= 0.1 * (move @ expected)


def minimise_smooth(
    problem: Problem, start: Start | None, tol: float, max_steps: int, lookout: Lookout
) -> Solution:
    """The engine for every loss but absolute and quantile."""
    if problem.loss.is_squared:
        return _on_gram(problem, start, tol, max_steps)
    count = max(4000, 50 * problem.size, min(problem.n_rows // 32, 16_000))
    large = problem.n_rows >= 4 * count
    found = _from_sample(problem, count, max_steps, lookout) if large and start is None else None
    if found is None:
        hint = start.hessian if start else None
        evaluate: Callable[[np.ndarray], Evaluation] = (
            QuasiNewton(problem, hint) if large else problem.evaluate
        )
        found = (*_first_finite(problem, start, evaluate), evaluate)
    point, at, evaluate = found

    visits, watch = _recorder(problem, point, at)
    end = descend(problem, point, at, tol, max_steps, lookout.watcher(problem, watch), evaluate)
    if end.state.status != CONVERGED:
        lookout.check(problem, end.state.point, end.state.trial - end.state.point)
        lookout.check(problem, point, end.state.point - point)
    solution = _solution(problem, end.state, visits)
    if not end.width:
        return solution
    return replace(
        solution, gradient=None, hessian=None, gap=float(end.state.at.slack), width=float(end.width)
    )


def _on_gram(problem: Problem, start: Start | None, tol: float, max_steps: int) -> Solution:
    """Squared loss needs no more passes, unless the Gram matrix leaves too few digits."""
    point, method = start.point if start else starts(problem)[0], newton_method(problem, tol)
    visits, watch = _recorder(problem, point, least_squares.from_gram(problem, point))
    for source in (least_squares.from_gram, least_squares.from_rows):
        evaluate = partial(source, problem)
        state = on_host(method, evaluate, method.init(point, evaluate(point), np.inf), max_steps, watch)
        point, whitener = state.point, problem.columns.whitener
        if whitener is not None and np.sum(whitener**2) < 1e5 and state.at.rounding < 1e-10 * state.at.value:
            break
    return _solution(problem, state, visits)


def _from_sample(
    problem: Problem, count: int, max_steps: int, lookout: Lookout
) -> tuple[np.ndarray, Evaluation, QuasiNewton] | None:
    """A start near the optimum with its evaluation, or None where a sample misleads."""
    part, ridge = sample(problem, count), np.diag(problem.penalty.l2)
    try:
        point, at = _first_finite(part.problem, None, part.problem.evaluate)
        end = descend(part.problem, point, at, 1e-2, min(max_steps, 60), lookout.watcher(part.problem))
    except (EscapeError, ValueError):
        return None
    rough = end.state
    evaluate = QuasiNewton(problem, part.correction.T @ (rough.at.hessian - ridge) @ part.correction + ridge)
    at = evaluate(rough.point)
    sound = rough.status == CONVERGED and at.slope <= 3 * rough.at.slope
    return (rough.point, at, evaluate) if sound and np.isfinite(at.value) else None


def _first_finite(
    problem: Problem, start: Start | None, evaluate: Callable[[np.ndarray], Evaluation]
) -> tuple[np.ndarray, Evaluation]:
    candidates = [start.point] if start else starts(problem)
    for point in candidates:
        at = evaluate(point)
        if np.isfinite(at.value):
            return point, at
    raise undefined_loss(problem, candidates[0])


def undefined_loss(problem: Problem, point: np.ndarray) -> ValueError:
    """The error for a start at which the loss is not finite, naming the first such row."""

    def first(block: Block) -> list[tuple[int, float, float]]:
        predictions = problem.frame.predict(block, point)
        bad = np.flatnonzero(~np.isfinite(row_terms(problem.loss, predictions, block.y)[0]))
        return [(block.position(row), predictions[row], block.y[row]) for row in bad[:1]]

    found = problem.rows.reduce(first, merge=lambda a, b: a or b)
    place = "in row {}, for prediction {:g} and target {:g}".format(*found[0]) if found else "in sum"
    return ValueError(
        f"loss is not finite {place}. Check the targets' range, or pass a start= where the loss is defined."
    )


def _visit(problem: Problem, point: np.ndarray, at: Evaluation) -> Visit:
    slope = (
        least_subgradient(point, at.gradient, *problem.penalty.kinks) if problem.constrained else at.gradient
    )
    return Visit(point, at.value, slope)


def _recorder(problem: Problem, point: np.ndarray, at: Evaluation) -> tuple[list[Visit], Watch]:
    visits = [_visit(problem, point, at)]

    def watch(state: NewtonState) -> None:
        if state.moved:
            visits.append(_visit(problem, state.point, state.at))

    return visits, watch


def _solution(problem: Problem, state: NewtonState, visits: list[Visit]) -> Solution:
    if not np.array_equal(visits[-1].point, state.point):
        visits.append(_visit(problem, state.point, state.at))
    at = state.at
    return Solution(
        state.point, at.value, stacked(visits), failure(state), gradient=at.gradient, hessian=at.hessian
    )


def failure(state: NewtonState) -> str | None:
    """Why a Newton run did not converge, if it did not."""
    if state.status == CONVERGED:
        return None
    if state.status == RUNNING:
        return f"Newton's method had not converged after {state.count} steps; raise max_steps."
    return (
        "Newton's method found no better point, yet the optimality test fails. Check that the objective is "
        "continuous, and finite with its derivatives near the result."
    )
