"""What a fit's objective looks like around its minimum."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jaxreg.design.columns import refuse_if_too_wide
from jaxreg.fitting.linear.objective import dense_copy, pure_objective
from jaxreg.losses.predictors import VectorLoss
from jaxreg.objectives import LinearProblem
from jaxreg.penalties.composite import Composite
from jaxreg.penalties.constraint import Limits
from jaxreg.penalties.plain import PlainRegularizer
from jaxreg.penalties.proximal import ProximalRegularizer
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.rows.workspace import working

if TYPE_CHECKING:
    from jaxreg.convexity.linear_model import ModelReport
    from jaxreg.convexity.variables import Variables


def hessian(problem: LinearProblem, params: np.ndarray) -> np.ndarray:
    """The objective's Hessian in the user's flat parameters. Only for squared loss does it need no pass."""
    refuse_if_too_wide(problem.size)
    scaling, penalty = problem.per_predictor(problem.scaling), problem.penalty
    point = scaling.to_inner(params.ravel())
    if problem.loss.is_squared:
        standard = problem.columns.metric + problem.quadratic_hessian()
    else:
        standard = _without_gauge(problem).evaluate(point).hessian
    if penalty.is_smooth and not penalty.piecewise_linear:
        standard = standard + penalty.hessian(point) - np.diag(penalty.curvature)
    return scaling.gradient_to_outer(scaling.gradient_to_outer(standard).T)


def convexity_report(
    problem: LinearProblem, params: np.ndarray, determined: bool, converged: bool
) -> "ModelReport":
    """Prove the loss convex for all the targets, and the penalty unless it is so by construction."""
    from jaxreg.convexity.linear_model import LinearModel
    from jaxreg.convexity.spectra import is_positive_definite

    loss, ridge, gauge = problem.loss, problem.column_penalty.curvature, problem.gauge
    is_own = any(isinstance(part, PlainRegularizer | ProximalRegularizer) for part in _parts(problem.penalty))
    with working(problem.size):
        matrix, targets = hessian(problem, params), _targets(problem)
    if not problem.penalty.piecewise_linear:
        # The fit does not look for dependent columns that such a penalty, or a constraint, might leave free.
        is_hidden = is_own and not problem.penalty.is_smooth
        determined = determined and is_positive_definite(problem.metric if is_hidden else matrix)
    model = LinearModel(
        loss,
        targets,
        matrix,
        determined=determined,
        ridge=bool(len(ridge) and ridge.all()),
        objective=lambda: pure_objective(problem, loss),
        params=params.ravel(),
        constrained=problem.constrained,
        intercept=problem.scaling.intercept,
        prediction_shape=params.shape[:-1],
        penalty=partial(_penalty_value, problem) if is_own or not problem.penalty.is_convex else None,
        variables=partial(_variables, problem),
        residual=partial(_residual, problem, params) if problem.constrained else None,
        is_built_in=not loss.is_custom and not loss.is_vector,
        ignores_a_shift=gauge is not None
        and bool(np.any(gauge * (problem.predictor_penalty.curvature == 0))),
    )
    return replace(model.report(), converged=converged)


def _without_gauge(problem: LinearProblem) -> LinearProblem:
    """The gauge picks one of many minima, and is no part of the objective."""
    if not isinstance(problem.loss, VectorLoss):
        return problem
    return replace(problem, loss=replace(problem.loss, is_shift_invariant=False))


def _targets(problem: LinearProblem) -> list[tuple[np.ndarray, np.ndarray]]:
    """Ranges that cover every row's target: one for each label, or else one for all."""
    loss, statistics = problem.loss, problem.columns.statistics
    if not isinstance(loss, VectorLoss):
        low, high = np.float64(statistics.lowest), np.float64(statistics.highest)
        return [(low, low), (high, high)] if loss.is_binary else [(low, high)]  # type: ignore[list-item]
    if loss.is_multinomial:
        # A label is a count of 1 for its class, so one proof serves any number of classes.
        return [(np.zeros(loss.n_predictors), np.full(loss.n_predictors, np.inf))]
    low, high, are_whole = problem.rows.reduce(
        lambda block: (block.y.min(axis=0), block.y.max(axis=0), np.all(block.y % 1 == 0)),
        merge=lambda a, b: (np.minimum(a[0], b[0]), np.maximum(a[1], b[1]), a[2] & b[2]),
    )
    if are_whole and not low.ndim and 0 <= low <= high < loss.n_predictors:
        return [(np.asarray(label), np.asarray(label)) for label in np.arange(low, high + 1, dtype=float)]
    return [(np.asarray(low, float), np.asarray(high, float))]


def _parts(penalty: Regularizer) -> Iterator[Regularizer]:
    yield penalty
    if isinstance(penalty, PlainRegularizer):
        yield from _parts(penalty.others)
    for part in penalty.parts if isinstance(penalty, Composite) else ():
        yield from _parts(part)


def _penalty_value(problem: LinearProblem, params: Any) -> Any:
    """Without the terms that are zero, which would clutter a proof."""
    given = problem.user_penalty
    penalty = jax.tree.map(lambda leaf: jnp.asarray(dense_copy(leaf)), given)
    value = penalty.value if given.curvature.any() else penalty.nonsmooth_value
    if isinstance(given, PlainRegularizer) and not given.others.penalized.any():
        value = penalty.terms.exact
    return sum(map(value, params.reshape(-1, problem.width)))


def _variables(problem: LinearProblem) -> "Variables":
    """The flat parameters, within their bounds and constraints."""
    from jaxreg.convexity.variables import Variables

    penalty, count, limits = problem.user_penalty, problem.loss.n_predictors, []
    for part in _parts(penalty):
        if isinstance(part, Composite) and part.has_constraints:
            matrix = scipy.sparse.kron(scipy.sparse.eye_array(count), part.matrix, format="csr")
            limits.append(Limits(matrix, np.tile(part.rows.low, count), np.tile(part.rows.high, count)))
    return Variables.of(np.tile(penalty.low, count), np.tile(penalty.high, count), limits)


def _residual(problem: LinearProblem, params: np.ndarray) -> np.ndarray:
    """The least subgradient in the user's parameters."""
    scaling = problem.per_predictor(problem.scaling)
    point = scaling.to_inner(params.ravel())
    with working(problem.size):
        return scaling.gradient_to_outer(problem.penalty.kkt_residual(point, problem.gradient(point)))
