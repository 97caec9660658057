"""From a linear problem to its one answer, whatever the solver.

Plan, reparameterise, run, certify, and of equally good answers take the one of least norm.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxreg import losses
from jaxreg.objectives.firth import FirthProblem
from jaxreg.objectives.linear import LinearProblem
from jaxreg.objectives.ragged import RaggedProblem
from jaxreg.solvers import plan, working_set
from jaxreg.solvers.balancing import with_balanced_units
from jaxreg.solvers.base import Iterate, LocalModel, Solution, Solver, Start, stacked
from jaxreg.solvers.certify.certificate import certify
from jaxreg.solvers.certify.errors import no_minimum_error
from jaxreg.solvers.certify.recession import RecessionError
from jaxreg.solvers.first_order.optax_solver import Optax
from jaxreg.solvers.least_norm import least_norm
from jaxreg.solvers.least_squares import ClosedForm
from jaxreg.solvers.multipliers.solver import AugmentedLagrangian
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.nuisance.estimate import with_estimated_parameter
from jaxreg.solvers.plan import Coordinates
from jaxreg.solvers.preconditioning import partly_whitened, pinned, row_space, whitened
from jaxreg.solvers.quantile.solver import InteriorPoint
from jaxreg.solvers.refinement import decimal_newton, flat_directions, hidden_descent

_DEFAULTS: dict[str, Solver] = {
    "AugmentedLagrangian": AugmentedLagrangian(),
    "ClosedForm": ClosedForm(),
    "InteriorPoint": InteriorPoint(),
    "Newton": Newton(),
}
_TARGET_RANGE = 1e-60, 1e100  # Beyond it, the squares and cubes in an iterative solver's tests leave float64.


class Minimum(NamedTuple):
    problem: LinearProblem
    """As it was solved: an estimated threshold or alpha is in its loss."""
    solver: Solver
    solution: Solution
    params: np.ndarray
    """In the user's units; under a vector loss, with a row for each predictor."""
    dependent: np.ndarray
    """The columns whose coefficients the objective does not determine."""


def find_minimum(problem: LinearProblem, solver: Any, start: Start | None, names: Sequence[str]) -> Minimum:
    """`solver` is as the user gave it. `names` are the columns', for messages."""
    chosen = choose(problem, solver)
    if not isinstance(chosen, ClosedForm):
        _check_target_range(problem)
    try:
        if problem.loss.needs_estimate and (problem.size or not problem.loss.needs_scale):
            run = solve if solver is None else partial(solve, solver=chosen)
            problem, solution = with_estimated_parameter(problem, start, run, solve)
        elif isinstance(problem, RaggedProblem):
            problem, solution = with_balanced_units(problem, start, partial(solve, solver=chosen))
        else:
            if start is None and problem.loss.family.convex is False:
                # The start picks the minimum, so it must not be led astray by outliers.
                start = Start(solve(replace(problem, loss=losses.absolute), None).point)
            solution = solve(problem, start, chosen)
    except RecessionError as recession:
        raise no_minimum_error(problem, recession, names, solve) from None
    if problem.loss.is_firth:
        problem = FirthProblem.correcting(problem)  # So that profiles are of the penalised likelihood.
    return Minimum(problem, chosen, solution, *least_norm(problem, solution))


def solve(problem: LinearProblem, start: Start | None = None, solver: Solver | None = None) -> Solution:
    """The certified solution. It raises `RecessionError` if there is no minimum."""
    solver = solver or choose(problem, None)
    if not solver.takes_any_coordinates:
        return _run(solver, problem, Coordinates.STANDARDIZED, start)
    if start is None and not problem.penalty.is_convex:
        # The start picks the minimum. The lasso's is sound, and unlike a first working set sees all columns.
        tangent = problem.penalty.majorizer(problem.penalty.rest)
        if tangent.is_convex:
            start = Start(solve(replace(problem, penalty=tangent)).point)
    inner = partly_whitened(problem) if problem.rows.sparse else None
    solution = (
        _by_plan(solver, problem, start)
        if inner is None
        else _within(inner, Coordinates.PARTLY_WHITENED, start, partial(_by_plan, solver))
    )
    if problem.loss.is_firth:
        return solution  # The refinements take the objective for a sum over rows.
    solution = hidden_descent.checked(problem, decimal_newton.refined(problem, solution))
    return flat_directions.refined(problem, solution, partial(solve, solver=solver))


def _by_plan(solver: Solver, problem: LinearProblem, start: Start | None) -> Solution:
    coordinates, *fallback = plan.coordinates(problem)
    solution = _run(solver, problem, coordinates, start)
    if not (solution.failed and fallback):
        return solution
    if problem.constrained:  # An unfinished point has too many columns in use to be a working set.
        return _run(solver, problem, fallback[0], start)
    return _run(solver, problem, fallback[0], Start(solution.point)).after(solution)


def _run(solver: Solver, problem: LinearProblem, coordinates: Coordinates, start: Start | None) -> Solution:
    """One certified run in these coordinates, brought back to the problem's own."""
    tol = max(solver.certified_tolerance, 2 * start.tol if start else 0)
    if coordinates in (Coordinates.WHITENED, Coordinates.ROW_SPACE):
        inner = row_space(problem) if coordinates is Coordinates.ROW_SPACE else None
        if inner is None:
            inner, coordinates = whitened(problem), Coordinates.WHITENED
        return _within(
            inner,
            coordinates,
            start,
            lambda inner, start: _run(solver, inner, Coordinates.STANDARDIZED, start),
        )
    if coordinates is Coordinates.WORKING_SET:
        solution = working_set.minimize(problem, start, partial(_run, solver))
    else:
        if coordinates is Coordinates.PINNED and solver.objection(held := pinned(problem)) is None:
            problem, start = held, start and start._replace(point=held.penalty.project(start.point))
        solution = solver.run(problem, start) if problem.size else _without_parameters(problem)
    ran = replace(
        solution.plan, solver=type(solver).__name__, coordinates=(coordinates, *solution.plan.coordinates)
    )
    return certify(problem, replace(solution, plan=ran), tol, solve)


def _within(
    inner: LinearProblem,
    coordinates: Coordinates,
    start: Start | None,
    run: Callable[[LinearProblem, Start | None], Solution],
) -> Solution:
    """The solution of a reparameterised problem. The start and the result are in its parent's coordinates."""
    assert inner.parent is not None
    reparam = inner.parent.reparam
    solution = run(inner, start and Start(reparam.to_inner(start.point))).to_outer(reparam)
    further = [each for each in solution.plan.coordinates if each is not Coordinates.STANDARDIZED]
    return replace(solution, plan=replace(solution.plan, coordinates=(coordinates, *further)))


def _without_parameters(problem: LinearProblem) -> Solution:
    point = np.zeros(0)
    at = problem.evaluate(point, hessian=False)
    return Solution(point, at.value, stacked([Iterate(point, at.value, point)]), model=LocalModel(at))


def choose(problem: LinearProblem, solver: Any) -> Solver:
    """The user's solver, if it suits the problem, or the default where they gave none."""
    if problem.loss.is_firth:
        _check_firth(problem, solver)
    if solver is None:
        return _DEFAULTS[plan.solver_name(problem)]
    solver = as_solver(solver)
    if (objection := solver.objection(problem)) is not None:
        raise ValueError(
            f"{type(solver).__name__} cannot handle {objection}. Leave solver out, "
            f"or use solvers.{plan.solver_name(problem)}()."
        )
    return solver


def _check_firth(problem: LinearProblem, solver: Any) -> None:
    if problem.constrained or problem.penalty.penalized.any():
        raise ValueError(
            "Firth's correction takes no penalty, smooth term, bound or constraint. Leave them out, or use "
            f"losses.{problem.loss.uncorrected}."
        )
    if not isinstance(solver, Newton | None):
        raise ValueError("Only Newton's method makes Firth's correction. Leave solver out.")


def as_solver(solver: Any) -> Solver:
    """A solver as it is, or a bare optax optimiser wrapped in `Optax`."""
    if isinstance(solver, Solver):
        return solver
    if hasattr(solver, "init") and hasattr(solver, "update"):
        return Optax(solver)
    raise TypeError(
        f"solver must be an instance from jaxreg.solvers, such as solvers.Newton(), or an optax optimiser, "
        f"such as optax.adam(0.05), not {solver!r}."
    )


def _check_target_range(problem: LinearProblem) -> None:
    statistics, (least, most) = problem.columns.statistics, _TARGET_RANGE
    largest = max(-statistics.lowest, statistics.highest)
    if largest and not least < largest < most:
        raise ValueError(f"The largest target is {largest:.1e}, outside 1e-60 to 1e100. Rescale y.")
