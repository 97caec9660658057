"""A curve under constraints, which is a problem for `minimize`'s solver."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, is_traced
from jaxreg.fitting.functions.limits import active_set, whole_point
from jaxreg.fitting.functions.setup import Posed
from jaxreg.fitting.parameters import Unknowns
from jaxreg.inference.likelihoods.active_set import ActiveSet
from jaxreg.losses import Loss, squared
from jaxreg.objectives.curve import Curve, CurveProblem
from jaxreg.solvers import Newton
from jaxreg.solvers.base import Iterate, Solution
from jaxreg.solvers.nonlinear.constrained import constrained_minimum
from jaxreg.solvers.nonlinear.function import step_tolerance
from jaxreg.solvers.traced.function import solve_function

_solved = jax.jit(solve_function, static_argnames=("tol", "max_steps"))


class ConstrainedPoint(NamedTuple):
    point: Array
    converged: Array
    multipliers: tuple[Array, ...]
    equalities: Array
    """The gradients of the constraints' rows, with zeros for those that are inequalities."""
    is_inside: Array
    """Whether no inequality holds the point."""


@dataclass(frozen=True)
class Constrained:
    """Points, here, hold the free parameters."""

    unknowns: Unknowns
    constraints: Any

    def posed(self, problem: CurveProblem, xp: Any = np) -> Posed:
        """`xp` is NumPy on the host, and `jax.numpy` in a trace."""
        layout, free = self.unknowns.layout, self.unknowns.free

        def mean_loss(params: Any, curve: Curve, loss: Loss) -> Array:
            return curve.shares @ loss(curve.predict(layout.flat(params)[free]), curve.targets)

        # As arrays, so that a new threshold of the loss compiles nothing.
        args = jax.tree.map(jnp.asarray, (problem.curve, problem.loss))
        dtype = problem.curve.y.dtype
        posed = Posed.of(mean_loss, self.unknowns, args, dtype, xp, constraints=self.constraints)
        if posed.problem.rows is None:
            raise ValueError("These constraints have no rows, as an order among one parameter has none.")
        return posed

    def is_traced(self, problem: CurveProblem) -> bool:
        """Whether a constraint's numbers are, or anything that its function closes over."""
        try:
            return is_traced(self.posed(replace(problem, loss=squared)).problem)
        except jax.errors.TracerArrayConversionError:
            return True

    def minimum(self, problem: CurveProblem, solver: Newton, starts: Sequence[np.ndarray]) -> Solution:
        """The lowest certified solution from these starts, or else the first."""
        posed = self.posed(problem)
        posed.check_linear_constraints()
        points = [posed.inside(whole_point(posed, start)) for start in starts]
        tol, max_steps = step_tolerance(solver.tolerance(points[0]), points[0]), solver.max_steps
        runs = [constrained_minimum(posed.problem, p, tol, max_steps, None, posed.name_row) for p in points]
        best = min(runs, key=lambda run: run.value if run.converged else np.inf)
        free, past = self.unknowns.free, best.history
        history = Iterate(past.point[:, free], past.value, past.gradient[:, free])
        return replace(best, point=best.point[free], history=history, model=None)

    def holding(self, problem: CurveProblem, found: Solution) -> tuple[tuple[np.ndarray, ...], ActiveSet]:
        """Each constraint's multipliers at a solution, and the limits that hold it."""
        posed = self.posed(problem)
        multipliers = posed.by_constraint(found.multipliers)
        return multipliers, active_set(posed, found.point, multipliers)

    def in_trace(self, problem: CurveProblem, solver: Newton) -> ConstrainedPoint:
        """The minimum, which can be differentiated."""
        posed, free = self.posed(problem, jnp), self.unknowns.free
        start: Array = jnp.asarray(self.unknowns.start, problem.curve.y.dtype)
        tol = step_tolerance(solver.tolerance(start), start)
        found = _solved(posed.problem, posed.inside(start), tol, solver.max_steps)
        rows = posed.problem.rows
        assert rows is not None and found.multipliers is not None
        is_equality = rows.low == rows.high
        equalities = jax.jacrev(rows.function)(found.point)[:, free] * is_equality[:, None]
        is_off_bounds = (posed.box[0] < found.point) & (found.point < posed.box[1])
        is_inside = jnp.all(is_equality | (found.multipliers == 0)) & is_off_bounds[free].all()
        multipliers = posed.by_constraint(found.multipliers)
        return ConstrainedPoint(found.point[free], found.converged, multipliers, equalities, is_inside)
