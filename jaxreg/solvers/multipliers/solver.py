"""`AugmentedLagrangian`, as users pass it."""

from dataclasses import dataclass

import numpy as np

from jaxreg.design.gathered import Gathered, gathered
from jaxreg.losses.lines import two_lines
from jaxreg.objectives import LinearProblem
from jaxreg.solvers.base import (
    CERTIFIED_TOLERANCE,
    Duality,
    Iterate,
    Solution,
    Solver,
    Start,
    Status,
    check_settings,
    stacked,
)
from jaxreg.solvers.certify.kkt import ROUNDING_MARGIN
from jaxreg.solvers.multipliers import method
from jaxreg.solvers.multipliers.kinks import Kinks
from jaxreg.solvers.multipliers.newton_system import NewtonSystems
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.plan import may_factorize, objection_to_multipliers

_TOLERANCE = 1e-11
_TOLERANCE_BY_PRODUCTS = 1e-7  # Without a factorisation, each further digit costs as much as the one before.
_MESSAGES = {
    Status.STOPPED: "",
    Status.STEP_LIMIT: "The method of multipliers had not converged when its steps ran out; raise max_steps.",
    Status.NO_PROGRESS: "The method of multipliers stalled. Raise tol, or strengthen the l2 penalty.",
}


@dataclass(frozen=True)
class AugmentedLagrangian(Solver):
    """The method of multipliers, for losses of two straight lines: hinge, absolute, quantile, or your own.

    It takes l1, l2 and bounds, and rows in memory; sparse rows stay sparse. `tol` bounds the duality gap, as
    a share of the objective. The default is 1e-11, or 1e-7 where the columns are too many for a matrix.

    >>> import jaxreg
    >>> x, y = [1, 2, 3, 4, 5], [3, 5, 7, 9, 0]
    >>> fit = jaxreg.fit(x, y, loss=jaxreg.losses.absolute, solver=AugmentedLagrangian())
    >>> fit.params.round(9), fit.gap < 1e-10
    (array([1., 2.]), True)
    """

    max_steps: int = 5000
    """The most Newton steps, over all rounds."""
    tol: float | None = None

    def __post_init__(self) -> None:
        check_settings(self.max_steps, self.tol)

    @property
    def certified_tolerance(self) -> float:
        """:meta private:"""
        return max(CERTIFIED_TOLERANCE, self.tol or 0)

    def objection(self, problem: LinearProblem) -> str | None:
        return objection_to_multipliers(problem)

    def run(self, problem: LinearProblem, start: Start | None) -> Solution:
        rows = gathered(problem.rows, problem.scaling)
        lines = two_lines(problem.loss, rows.block.y)
        if lines is None:  # The plan tried only two targets.
            return Newton(tol=self.tol).run(problem, start)
        kinks, systems = Kinks.of(problem, rows, lines), NewtonSystems(may_factorize(problem))
        default = _TOLERANCE if systems.may_factorize else _TOLERANCE_BY_PRODUCTS
        tol = default if self.tol is None else self.tol
        point, unit = _start(kinks, None if start is None else rows.to_inner(start.point))
        found = _solution(kinks, rows, method.minimize(kinks, point, unit, systems, tol, self.max_steps))

        # Smoothing has remedies for nearly dependent columns, and assumes nothing of the loss.
        is_stalled = found.status is Status.NO_PROGRESS and systems.may_factorize
        if is_stalled or not _has_true_value(problem, found):
            return Newton(tol=self.tol).run(problem, Start(found.point)).after(found)
        return found


def _start(kinks: Kinks, given: np.ndarray | None) -> tuple[np.ndarray, float]:
    """The better of a given point and a constant model, and the size of the latter's typical residual."""
    point = kinks.penalty.rest
    residuals = kinks.residuals(point)
    if kinks.intercept:
        middle = np.median(residuals)
        point, residuals = np.append(-middle, point[1:]), residuals - middle
    sizes = abs(residuals[residuals != 0])
    unit = float(np.median(sizes)) if len(sizes) else 1.0
    if given is not None and kinks.value(given, kinks.residuals(given)) < kinks.value(point, residuals):
        return given, unit
    return point, unit


def _solution(kinks: Kinks, rows: Gathered, result: method.Result) -> Solution:
    """On standardised columns, with a gap from residuals that are computed anew."""
    point = result.iterates[-1].point
    residuals = kinks.residuals(point)
    gap = kinks.complementarity(residuals, result.duals) + result.infeasibility
    iterates = [
        Iterate(rows.to_outer(each.point), each.value, rows.gradient_to_outer(each.gradient))
        for each in result.iterates
    ]
    return Solution(
        iterates[-1].point,
        kinks.value(point, residuals),
        stacked(iterates),
        result.status,
        _MESSAGES[result.status],
        duality=Duality(float(gap), slopes=kinks.slopes(result.duals)),
    )


def _has_true_value(problem: LinearProblem, found: Solution) -> bool:
    """Whether a loss that was recognised by its tangents lies on them at the solution."""
    if problem.loss.slopes:
        return True
    at = problem.evaluate(found.point, hessian=False)
    return bool(abs(at.value - found.value) <= ROUNDING_MARGIN * at.rounding)
