"""What a fit's objective looks like around its minimum."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.design.columns import refuse_if_too_wide
from jaxreg.fitting.objective import pure_objective
from jaxreg.objectives import LinearProblem
from jaxreg.rows.workspace import working


def hessian(problem: LinearProblem, params: np.ndarray) -> np.ndarray:
    """The objective's Hessian in the user's parameters. Only for squared loss does it need no pass."""
    refuse_if_too_wide(problem.size)
    if problem.loss.is_squared:
        standard = problem.columns.metric + problem.quadratic_hessian()
    else:
        standard = problem.evaluate(problem.scaling.to_inner(params)).hessian
    penalty = problem.penalty
    if penalty.is_smooth and not penalty.piecewise_linear:
        standard = standard + penalty.hessian(problem.scaling.to_inner(params)) - np.diag(penalty.curvature)
    return problem.scaling.gradient_to_outer(problem.scaling.gradient_to_outer(standard).T)


def convexity_report(problem: LinearProblem, params: np.ndarray, determined: bool, converged: bool) -> Any:
    """Prove the loss convex over the range of the targets, and with it the objective."""
    from jaxreg import convexity

    statistics, ridge = problem.columns.statistics, problem.column_penalty.curvature
    ends = np.unique([statistics.lowest, statistics.highest])
    with working(problem.size):
        matrix = hessian(problem, params)
    report = convexity.check_linear_model(
        problem.loss,
        ends if problem.loss.is_binary or len(ends) == 1 else convexity.Box(*ends),
        matrix,
        determined=determined,
        ridge=bool(len(ridge) and ridge.all()),
        objective=lambda: pure_objective(problem, problem.loss),
        params=params,
        constrained=problem.constrained,
        intercept=problem.scaling.intercept,
    )
    if report.verdict == "convex" and not problem.penalty.is_convex:
        report = report.under_a_penalty_not_shown_convex()
    return replace(report, converged=converged)
