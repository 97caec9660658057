"""Newton's method with the Hessian as a matrix. For a GLM it is IRLS, damped, with a proximal step."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxreg.objectives import Evaluation, LinearProblem, gram
from jaxreg.objectives.start import starts, trust_radius
from jaxreg.objectives.subsample import sample, sampling_error
from jaxreg.rows.shards import ShardedRows
from jaxreg.solvers import plan
from jaxreg.solvers.base import CONVERGED, Duality, Solution, Start
from jaxreg.solvers.certify import recession
from jaxreg.solvers.certify.certificate import FLAT, flat_projection
from jaxreg.solvers.continuation import Descent, descend
from jaxreg.solvers.drivers import Watch, drive
from jaxreg.solvers.newton.on_device import descend_on_device
from jaxreg.solvers.newton.quasi_newton import Evaluate, QuasiNewton, exact_hessians, sparing_hessians
from jaxreg.solvers.newton.restart import restarted_if_needed
from jaxreg.solvers.newton_step import FIRST_RADIUS, newton_method
from jaxreg.solvers.plan import Algorithm, Plan
from jaxreg.solvers.recording import recorder, solution_of
from jaxreg.solvers.start import default_if_wild, first_finite

_STEPS_BETWEEN_RESTARTS = 100  # A smooth loss that needs more has a far row, or no minimum.
_MOST_RESTARTS = 4
_GRAM_INFLATION = 1e5  # Up to this sum of variance inflation factors, the Gram matrix leaves enough digits,
_GRAM_ROUNDING = 1e-10  # provided that the value does not cancel to less than these.
_SAMPLE_TOLERANCE = 1e-2  # Closer than its sampling error, a sample's minimum is no better a start.
_SAMPLE_STEPS = 60
_SAMPLE_SURPRISE = 3  # All rows' slopes may be this much larger than the sample's.


class _Begun(NamedTuple):
    point: np.ndarray
    at: Evaluation
    evaluate: Evaluate


def minimize(
    problem: LinearProblem, start: Start | None, tol: float, max_steps: int, restarts: int = _MOST_RESTARTS
) -> Solution:
    """Of many rows, solve on a sample first, and then refine on all with gradients alone."""
    count = plan.sample_size(problem)
    begun = _from_sample(problem, count, max_steps) if count and start is None else None
    ran = Plan(algorithm=Algorithm.CHOLESKY, sample_rows=count if begun else 0)
    if begun is None:
        evaluate = sparing_hessians(problem, start and start.hessian) if count else exact_hessians(problem)
        begun = _Begun(*first_finite(problem, start, evaluate), evaluate)
    iterates, watch = recorder(problem, begun.point, begun.at)
    if start is not None:
        begun = _Begun(*default_if_wild(problem, *begun), begun.evaluate)

    limit = min(max_steps, _STEPS_BETWEEN_RESTARTS) if problem.loss.family.smooth and restarts else max_steps
    end = _descend(problem, begun, tol, limit, watch)
    solution = replace(solution_of(problem, end.state, iterates, begun.at), plan=ran)
    if end.width:
        duality = Duality(float(end.state.at.slack), float(end.width))
        solution = replace(solution, duality=duality, plan=replace(ran, algorithm=Algorithm.SMOOTHING))
    steps_left = max_steps - int(end.state.count)
    if not (restarts and steps_left > 0):
        return solution

    def resume(problem: LinearProblem, point: np.ndarray, again: bool) -> Solution:
        return minimize(problem, Start(point), tol, steps_left, restarts - 1 if again else 0)

    return restarted_if_needed(problem, solution, resume)


def minimize_on_gram(problem: LinearProblem, start: Start | None, tol: float, max_steps: int) -> Solution:
    """Squared loss needs no more passes, unless the Gram matrix leaves too few digits."""
    point = start.point if start else starts(problem)[0]
    method, whitener = newton_method(problem, tol), problem.columns.whitener
    is_well_conditioned = whitener is not None and np.sum(whitener**2) < _GRAM_INFLATION
    iterates, watch = recorder(problem, point, gram.from_gram(problem, point))
    for source in (gram.from_gram, gram.from_rows):
        evaluate = partial(source, problem)
        state = drive(method, evaluate, method.init(point, evaluate(point), np.inf), max_steps, watch)
        point = state.point
        if is_well_conditioned and state.at.rounding < _GRAM_ROUNDING * state.at.value:
            break
    return replace(solution_of(problem, state, iterates), plan=Plan(algorithm=Algorithm.GRAM))


def _descend(
    problem: LinearProblem, begun: _Begun, tol: float, limit: int, record: Watch | None = None
) -> Descent:
    """`descend`, in a loop that runs where the rows lie."""
    point, at, evaluate = begun
    if isinstance(problem.rows, ShardedRows) and problem.penalty.piecewise_linear:
        is_quasi = isinstance(evaluate, QuasiNewton) and evaluate.stride == np.inf
        return descend_on_device(problem, point, at, tol, limit, record, recession.monitor(problem), is_quasi)
    return descend(problem, point, at, tol, limit, recession.monitor(problem, record), evaluate)


def _from_sample(problem: LinearProblem, count: int, max_steps: int) -> _Begun | None:
    """A start near the optimum, or None where a sample misleads."""
    part = sample(problem, count)
    try:
        evaluate = exact_hessians(part.problem)
        begun = _Begun(*first_finite(part.problem, None, evaluate), evaluate)
        rough = _descend(part.problem, begun, _SAMPLE_TOLERANCE, min(max_steps, _SAMPLE_STEPS)).state
    except (recession.RecessionError, ValueError):
        return None
    if rough.status != CONVERGED:
        return None
    # The monitor does not see separation among several predictors.
    if problem.loss.is_vector and flat_projection(problem, rough.at, FLAT * begun.at.curvature) is not None:
        return None
    fixed = problem.quadratic_hessian()
    hessian = part.correction.T @ (rough.at.hessian - fixed) @ part.correction + fixed
    gradient = rough.at.gradient
    if part.whitener is None:
        gradient = gradient - sampling_error(problem, part.problem, rough.point)
    model = rough.at._replace(gradient=gradient, hessian=hessian)
    point = (
        newton_method(problem, 0).init(rough.point, model, FIRST_RADIUS * trust_radius(problem, model)).trial
    )
    evaluate = sparing_hessians(problem, hessian)
    at = evaluate(point)
    is_near = at.slope <= _SAMPLE_SURPRISE * rough.at.slope and np.isfinite(at.value)
    return _Begun(point, at, evaluate) if is_near else None
