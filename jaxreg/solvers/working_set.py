"""Solve on the columns in use and the most promising others, until no other violates the KKT conditions."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxreg.design.columns import refuse_if_too_wide
from jaxreg.design.gathered import gathered
from jaxreg.design.reparam import Subset
from jaxreg.objectives import Evaluation, LinearProblem, gram
from jaxreg.objectives.start import starts
from jaxreg.rows import Block, HostRows, collect, sparse_safe
from jaxreg.rows.threads import one_blas_thread
from jaxreg.solvers import plan
from jaxreg.solvers.base import Iterate, LocalModel, Solution, Start, stacked
from jaxreg.solvers.plan import Coordinates

Run = Callable[[LinearProblem, Coordinates, Start], Solution]

_FEWEST_ADDED = 100  # Columns in a round.
_ROUGH_TOLERANCE = 0.03  # While the set is still growing, precision on it would be wasted.
_SETTLED = 20  # The set has stopped growing when it has this many columns for each violator.
_EARLY_ROUNDS = 8  # After these, every round is exact and no column is dropped.
_LEAST_SPREAD = 0.5  # A constant column has none to divide by.
_VIOLATION = 1e-10  # Of the rows' typical slope.
_ROUNDING = 1e-15  # Of a prediction.


def minimize(problem: LinearProblem, start: Start | None, run: Run) -> Solution:
    """For a penalty that is a sum over blocks, each of which is chosen whole. `run` solves on each set."""
    penalty, blocks = problem.penalty, problem.predictor_penalty.blocks
    point = start.point if start else starts(problem, constant=True)[0]
    chosen, found, iterates = np.zeros(problem.width, bool), None, list[Iterate]()
    is_rough = problem.loss.family.smooth and not problem.loss.is_squared
    never_rests = ~penalty.constrained & ~penalty.penalized
    has_dual = plan.suits_dual(problem)

    def in_blocks(marked: np.ndarray) -> np.ndarray:
        """The columns of each block that has a marked parameter, in any predictor."""
        return np.bincount(blocks, marked.reshape(-1, problem.width).any(axis=0))[blocks] > 0

    while True:
        at, gradient, noise = _gradient(problem, point, found)
        residual = penalty.kkt_residual(point, gradient)
        value = found.value if found is not None else at.value if at else np.nan
        iterates.append(Iterate(point, value, residual))
        n_violators = np.sum(~chosen & in_blocks(abs(residual) > noise))
        if found is not None and (found.failed or not (is_rough or n_violators)):
            model = None if at is None or found.duality else LocalModel(at)
            duality = found.duality and found.duality._replace(gradient=gradient)
            history = stacked(iterates)
            return replace(found, point=point, history=history, params=None, model=model, duality=duality)

        used = in_blocks((point != penalty.rest) | never_rests)
        may_hand_over = found is not None and has_dual
        if may_hand_over and plan.outgrows_working_set(problem.n_rows, chosen.sum(), used.sum(), n_violators):
            # Steps over the rows need no working set. They get one try.
            whole, has_dual = run(problem, Coordinates.STANDARDIZED, Start(point)), False
            if not whole.failed:
                return replace(whole, history=stacked([*iterates[:-1], whole.history]))
        # Columns are dropped only while the objective falls, which rules out cycling.
        has_fallen = len(iterates) > 1 and iterates[-1].value < iterates[-2].value
        if len(iterates) > _EARLY_ROUNDS or not has_fallen:
            used |= chosen
        order = np.argsort(np.where(used, np.inf, -_promise(problem, blocks, gradient, residual)))
        added = order[: max(_FEWEST_ADDED, min(used.sum(), 2 * n_violators))]
        chosen = used | np.isin(blocks, blocks[added])
        is_rough = is_rough and _SETTLED * n_violators > used.sum() and len(iterates) < _EARLY_ROUNDS
        # On a small working set, BLAS's threads would only spin on the cores that the blocks need.
        with one_blas_thread():
            found, point = _on_subset(problem, chosen, point, _ROUGH_TOLERANCE * is_rough, run)


def _promise(
    problem: LinearProblem, blocks: np.ndarray, gradient: np.ndarray, residual: np.ndarray
) -> np.ndarray:
    """For each column, how far its block violates the KKT conditions, or minus how far it is from that.

    Only the residual says which blocks violate them. The threshold, which may be rough, ranks the rest.
    """
    counts = np.bincount(blocks)

    def by_block(values: np.ndarray) -> np.ndarray:
        """The root mean square, with a row for each predictor."""
        squares = [np.bincount(blocks, row**2) for row in values.reshape(-1, problem.width)]
        return np.sqrt(np.array(squares) / counts)

    violations = by_block(residual)
    margins = abs(by_block(gradient) - by_block(problem.penalty.threshold))
    spreads = by_block(problem.scaling.padded(problem.columns.spreads))[0]
    promise = np.where(violations > 0, violations, -margins).max(axis=0)
    return (promise / np.maximum(spreads, _LEAST_SPREAD))[blocks]


def _on_subset(
    problem: LinearProblem, chosen: np.ndarray, point: np.ndarray, tol: float, run: Run
) -> tuple[Solution, np.ndarray]:
    """The solution with the other coefficients at rest, and its point among all coefficients."""
    scaling, penalty = problem.scaling, problem.predictor_penalty
    among = np.flatnonzero(chosen[scaling.intercept :])
    refuse_if_too_wide(len(among))
    subset, narrow = Subset(chosen, np.where(chosen, 0, penalty.rest)), scaling.subset(among)
    held = np.tile(subset.origin, problem.loss.n_predictors)

    @sparse_safe
    def pick(block: Block) -> Block:
        offset = problem.predict(block, held).T if held.any() else block.offset
        return block._replace(x=narrow.standardized_lazily(block.x.take(among, axis=1)), offset=offset)

    rows = HostRows(collect(problem.rows, pick)) if problem.rows.plain else problem.rows.map(pick, len(among))
    for coordinates in plan.working_set_coordinates(problem, len(among)):
        inner = problem.reparameterized(subset, rows, penalty.take(chosen), coordinates is Coordinates.PINNED)
        assert inner.parent is not None
        reparam = inner.parent.reparam
        found = run(replace(inner, constrained=True), coordinates, Start(reparam.to_inner(point), tol=tol))
        if not found.failed:
            break
    return replace(
        found, value=found.value + problem.penalty.value(held) - problem.penalty.value(0 * held)
    ), reparam.to_outer(found.point)


def _gradient(
    problem: LinearProblem, point: np.ndarray, found: Solution | None
) -> tuple[Evaluation | None, np.ndarray, float]:
    """The evaluation if one is made, the gradient under the slopes that `found` balanced, and its noise."""
    if found is not None and found.duality and found.duality.slopes is not None:
        gradient = gathered(problem.rows, problem.scaling).rmatvec(found.duality.slopes)
        return None, gradient + problem.quadratic_times(point), _VIOLATION
    if problem.loss.is_squared:
        at = gram.from_rows(problem, point, hessian=False)
    else:
        at = problem.evaluate(point, found.width if found else None, hessian=False)
    # A kinked loss's secant curvature is so large that this allowance would hide real violators.
    rounding = _ROUNDING * at.size * at.curvature if problem.loss.family.smooth else 0
    return at, at.gradient, _VIOLATION * at.slope + rounding
