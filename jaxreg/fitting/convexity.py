"""What a fit's objective looks like around its minimum."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.fitting.objective import pure_objective
from jaxreg.fitting.posing import working
from jaxreg.problem import Problem
from jaxreg.problem.columns import refuse_if_too_wide


def hessian(problem: Problem, params: np.ndarray) -> np.ndarray:
    """The objective's Hessian in the user's parameters. Only for squared loss does it need no pass."""
    refuse_if_too_wide(problem.size)
    if problem.loss.is_squared:
        standard = problem.columns.metric + np.diag(problem.penalty.l2)
    else:
        standard = problem.evaluate(problem.frame.from_user(params)).hessian
    return problem.frame.gradient_to_user(problem.frame.gradient_to_user(standard).T)


def convexity_report(problem: Problem, params: np.ndarray, determined: bool, converged: bool) -> Any:
    """Prove the loss convex over the range of the targets, and with it the objective."""
    from jaxreg import convexity

    survey, ridge = problem.columns.survey, problem.penalty.l2[problem.frame.intercept :]
    ends = np.unique([survey.lowest, survey.highest])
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
        intercept=problem.frame.intercept,
    )
    return replace(report, converged=converged)
