"""Newton's method on the host: solve on a sample, then refine on all rows with gradients alone."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from jaxreg.linalg.rank import flat_part
from jaxreg.problem import Columns, Evaluation, Problem, least_squares
from jaxreg.problem.derivatives import row_terms
from jaxreg.problem.sampling import sample, sample_size, sampling_error
from jaxreg.problem.start import reach, starts
from jaxreg.rows import Block
from jaxreg.rows.shards import ShardedRows
from jaxreg.solvers.continuation import Descent, descend, newton_method
from jaxreg.solvers.device.smooth import descend_there
from jaxreg.solvers.drivers import Watch, on_host
from jaxreg.solvers.host import conjugate
from jaxreg.solvers.host.escape import EscapeError, Lookout
from jaxreg.solvers.host.faint import FAINT
from jaxreg.solvers.host.opening import first_finite, sensible
from jaxreg.solvers.host.quasi_newton import QuasiNewton
from jaxreg.solvers.host.recording import recorder, solution_of
from jaxreg.solvers.skeleton import CONVERGED, RUNNING, Solution, Start, Visit, stacked


def minimise_smooth(
    problem: Problem, start: Start | None, tol: float, max_steps: int, lookout: Lookout, rounds: int = 4
) -> Solution:
    """The engine for every loss but absolute and quantile. It may standardise anew up to `rounds` times."""
    if not problem.columns.full:
        return conjugate.minimise(problem, start, tol, max_steps, lookout)
    if problem.loss.is_squared:
        return _on_gram(problem, start, tol, max_steps)
    if sample_size(problem, problem.size) or not conjugate.is_cheaper(problem):
        return _by_matrices(problem, start, tol, max_steps, lookout, rounds)
    first = conjugate.minimise(problem, start, tol, max_steps, lookout)
    if first.failure is None:
        return first
    left = max_steps - (len(first.trail.value) - 1)
    return _by_matrices(problem, Start(first.point), tol, left, lookout, rounds).after(first)


def _by_matrices(
    problem: Problem, start: Start | None, tol: float, max_steps: int, lookout: Lookout, rounds: int
) -> Solution:
    count = sample_size(problem, problem.size)
    found = _from_sample(problem, count, max_steps, lookout) if count and start is None else None
    if found is None:
        evaluate = _evaluator(problem, start.hessian if start else None) if count else _exact(problem)
        found = (*first_finite(problem, start, evaluate), evaluate)
    point, at, evaluate = found

    visits, watch = recorder(problem, point, at)
    if start is not None:
        point, at = sensible(problem, point, at, evaluate)
        tol = max(tol, 0.03 * start.rough)
    limit = min(max_steps, 100) if problem.loss.family.smooth and rounds else max_steps
    end = _descend(problem, point, at, tol, limit, lookout, evaluate, watch)
    state, solution = end.state, solution_of(problem, end.state, visits)
    if end.width:
        solution = replace(
            solution, gradient=None, hessian=None, gap=float(state.at.slack), width=float(end.width)
        )
    curvature = max(at.curvature, 0 if end.width else state.at.curvature)
    l1, l2, low, high = problem.penalty
    flatter = partial(flat_part, state.at.hessian, problem.columns.metric, free=(l1 + l2 == 0) & (low < high))
    solution = replace(solution, flat=flatter(FAINT * curvature) is not None)
    flat = flatter(1e-7 * curvature) if solution.flat else None
    if flat is None and state.status == CONVERGED:
        return solution

    # A long step can land where the slopes have underflowed, without the slow phase that the watcher sees.
    for suspect in (state.point - point, state.point, state.trial - state.point):
        lookout.check(problem, state.point, suspect if flat is None else flat @ suspect)
    narrowed = _without_settled_rows(problem, state.point) if rounds and state.count < max_steps else None
    if narrowed is None and not (state.status == RUNNING and state.count < max_steps):
        return solution
    inner = problem if narrowed is None else replace(narrowed, rows=problem.rows)
    frame, left = problem.frame, max_steps - int(state.count)

    def lift(points: np.ndarray) -> np.ndarray:
        return frame.from_user(inner.frame.to_user(points))

    resumed, lookout = inner.frame.from_user(frame.to_user(state.point)), lookout.through(problem, lift)
    if narrowed is not None:
        other = minimise_smooth(narrowed, Start(resumed), tol, left, lookout, rounds - 1)
        other_point = other.point if other.params is None else inner.frame.from_user(other.params)
        resumed = (
            other_point if inner.evaluate(other_point, hessian=False).value < state.at.value else resumed
        )
    rest = minimise_smooth(inner, Start(resumed), tol, left, lookout, 0)
    slopes = frame.gradient_from_user(inner.frame.gradient_to_user(rest.trail.gradient))
    trail = stacked([solution.trail, Visit(lift(rest.trail.point), rest.trail.value, slopes)])
    params = inner.frame.to_user(rest.point)
    return replace(rest, point=lift(rest.point), trail=trail, params=params, gradient=None, hessian=None)


def _descend(
    problem: Problem,
    point: np.ndarray,
    at: Evaluation,
    tol: float,
    limit: int,
    lookout: Lookout,
    evaluate: Callable[[np.ndarray], Evaluation],
    record: Watch | None = None,
) -> Descent:
    """`descend`, in a loop that runs where the rows lie."""
    if isinstance(problem.rows, ShardedRows):
        quasi = isinstance(evaluate, QuasiNewton) and evaluate.stride == np.inf
        return descend_there(problem, point, at, tol, limit, record, lookout.watcher(problem), quasi)
    return descend(problem, point, at, tol, limit, lookout.watcher(problem, record), evaluate)


def _exact(problem: Problem) -> Callable[[np.ndarray], Evaluation]:
    """Hessians throughout, except where one on many columns is sure to have changed little."""
    stride = 0.05 * (32 < problem.size < problem.n_rows / 20 and not problem.rows.sparse)
    return QuasiNewton(problem, None, stride) if problem.loss.family.smooth else problem.evaluate


def _evaluator(problem: Problem, hessian: np.ndarray | None) -> Callable[[np.ndarray], Evaluation]:
    """Gradients alone save arithmetic, and exact Hessians save passes."""
    return QuasiNewton(problem, None, 1e-2) if problem.rows.streamed else QuasiNewton(problem, hessian)


def _without_settled_rows(problem: Problem, point: np.ndarray) -> Problem | None:
    """The problem on the rows that still have a slope or a curvature, if their scale is very different.

    A distant row that the fit has settled would otherwise squeeze all others into a column's last digits.
    """
    old, frame, at = problem.columns, problem.frame, problem.evaluate(point, hessian=False)

    def unsettled(block: Block) -> Block:
        _, slopes, curvatures = row_terms(problem.loss, frame.predict(block, point), block.y)
        settled = (abs(slopes) < 1e-6 * at.slope) & (abs(curvatures) < 1e-6 * at.curvature)
        return block._replace(weight=block.weights * np.where(settled, 1e-200, 1))

    rows = problem.rows.map(unsettled, problem.rows.n_columns)
    columns = Columns(rows, frame.intercept)
    ratios = frame.padded(columns.frame.scale / frame.scale)
    lost = ((columns.spreads <= columns.noise) | (columns.frame.scale < 1e-60 * frame.scale)) & (
        old.spreads > old.noise
    )
    if ratios.min() > 1e-3 or lost.any():
        return None
    return replace(problem, rows=rows, columns=columns, penalty=problem.penalty.rescaled(ratios))


def _on_gram(problem: Problem, start: Start | None, tol: float, max_steps: int) -> Solution:
    """Squared loss needs no more passes, unless the Gram matrix leaves too few digits."""
    point, method = start.point if start else starts(problem)[0], newton_method(problem, tol)
    visits, watch = recorder(problem, point, least_squares.from_gram(problem, point))
    for source in (least_squares.from_gram, least_squares.from_rows):
        evaluate = partial(source, problem)
        state = on_host(method, evaluate, method.init(point, evaluate(point), np.inf), max_steps, watch)
        point, whitener = state.point, problem.columns.whitener
        if whitener is not None and np.sum(whitener**2) < 1e5 and state.at.rounding < 1e-10 * state.at.value:
            break
    return solution_of(problem, state, visits)


def _from_sample(
    problem: Problem, count: int, max_steps: int, lookout: Lookout
) -> tuple[np.ndarray, Evaluation, Callable[[np.ndarray], Evaluation]] | None:
    """A start near the optimum with its evaluation, or None where a sample misleads."""
    part, ridge = sample(problem, count), np.diag(problem.penalty.l2)
    try:
        evaluate = _exact(part.problem)
        point, at = first_finite(part.problem, None, evaluate)
        end = _descend(part.problem, point, at, 1e-2, min(max_steps, 60), lookout, evaluate)
    except (EscapeError, ValueError):
        return None
    rough = end.state
    if rough.status != CONVERGED:
        return None
    hessian = part.correction.T @ (rough.at.hessian - ridge) @ part.correction + ridge
    even = part.whitener is None
    gradient = rough.at.gradient - (sampling_error(problem, part.problem, rough.point) if even else 0)
    model, evaluate = rough.at._replace(gradient=gradient, hessian=hessian), _evaluator(problem, hessian)
    point = newton_method(problem, 0).init(rough.point, model, 100 * reach(problem, model)).trial
    at = evaluate(point)
    return (point, at, evaluate) if at.slope <= 3 * rough.at.slope and np.isfinite(at.value) else None
