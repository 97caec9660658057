"""Newton's method for a vector of predictions, under either driver."""

from collections.abc import Callable

from jaxreg.backend import Array, epsilon, namespace
from jaxreg.objectives import Evaluation
from jaxreg.objectives.vector import VectorProblem
from jaxreg.solvers.drivers import Watch, drive
from jaxreg.solvers.newton.solver import Newton
from jaxreg.solvers.newton_step import NewtonMethod, NewtonState


def minimise_vector(
    problem: VectorProblem,
    metric: Array,
    solver: Newton,
    start: Array,
    first: Evaluation,
    evaluate: Callable[[Array], Evaluation],
    constrained: bool,
    watch: Watch | None = None,
) -> NewtonState:
    """Minimise from `start`, whose evaluation is `first`. `metric` is the Gram matrix of the design."""
    xp, penalty = namespace(start), problem.penalty if constrained else None
    # No smoothing eases a loss that bends sharply beside its targets, so it may need many rejections.
    method = NewtonMethod(
        penalty,
        problem.spread(metric),
        solver.tolerance(start),
        convex=problem.loss.is_multinomial,
        patience=solver.max_steps // 10 + 60,
    )

    def floored(point: Array) -> Evaluation:
        # On separated classes the slopes vanish together with the gradient, and the test would never pass.
        at = evaluate(point)
        return at._replace(slope=xp.maximum(at.slope, epsilon(start) ** 0.25 * first.slope))

    reach = xp.where(first.curvature > 0, first.slope / first.curvature, 1)
    return drive(method, floored, method.init(start, first, 100 * reach + 1e-30), solver.max_steps, watch)


def unchecked(problem: VectorProblem, point: Array) -> Array:
    """Which parameters no penalty or bound keeps from growing for ever."""
    penalty, xp = problem.penalty, namespace(point)
    unpenalised = xp.tile(problem.ridge.diagonal() == 0, problem.count) & (penalty.threshold == 0)
    return unpenalised & penalty.is_free(point)
