"""Newton's method by conjugate gradients, for sparse columns too many for a square matrix over them."""

from collections.abc import Callable

import numpy as np

from jaxreg import progress
from jaxreg.problem import Evaluation, Problem
from jaxreg.problem.derivatives import off_kinks, row_terms
from jaxreg.problem.start import reach
from jaxreg.rows import Block, thrifty
from jaxreg.rows.products import Frame
from jaxreg.solvers.host.escape import Lookout
from jaxreg.solvers.skeleton import Solution, Visit, stacked

_EPS = np.finfo(np.float64).eps
_MOST_STEPS, _MOST_PRODUCTS = 200, 2000


def suits(problem: Problem) -> bool:
    """Whether the columns are sparse and many, and an l2 penalty on each makes the minimum unique."""
    if not problem.rows.sparse or problem.columns.full or problem.constrained or problem.loss.slopes:
        return False
    return bool(problem.penalty.l2[problem.frame.intercept :].all())


def minimise_wide(
    problem: Problem, point: np.ndarray, at: Evaluation, tol: float, max_steps: int, lookout: Lookout
) -> Solution:
    """Truncated Newton (Dembo and Steihaug, 1983), with the dense method's test of the decrement."""
    visits, length = [Visit(point, at.value, at.gradient)], reach(problem, at)
    spreads = np.append(np.ones(int(problem.frame.intercept)), problem.columns.spreads**2)
    for count in range(min(max_steps, _MOST_STEPS)):
        # Damping that fades with the gradient bounds the step where no row has curvature.
        damping = float(np.abs(at.gradient).max()) / (100 * length)
        stiffness = at.curvature + damping
        diagonal = stiffness * spreads + problem.penalty.l2 + np.finfo(float).tiny
        allowed = (tol * at.slope) ** 2 + (8 * _EPS * at.size * at.curvature) ** 2
        pull = np.sqrt(at.gradient @ (at.gradient / diagonal) * stiffness) / (at.slope or 1)
        times = _hessian(problem, point, damping * spreads)
        move, solved = _solve(times, -at.gradient, diagonal, float(np.clip(np.sqrt(pull), 1e-4, 0.3)))
        decrement = -at.gradient @ move
        if solved and decrement * stiffness <= allowed:
            visits.append(Visit(point + move, at.value, at.gradient + times(move)))
            return Solution(point + move, at.value, stacked(visits), gradient=visits[-1].gradient)
        for share in 0.4 ** np.arange(40):
            new = problem.evaluate(point + share * move, hessian=False)
            if new.value - at.value <= at.rounding - 1e-4 * share * decrement:
                break
        else:
            break
        point, at = point + share * move, new
        visits.append(Visit(point, at.value, at.gradient))
        progress.report("solving", count + 1)
        if count == 20:
            lookout.check(problem, point, move)
    failure = (
        f"Newton's method by conjugate gradients had not converged after {len(visits) - 1} steps. It needs a "
        "loss without kinks, and is slow under a very weak penalty."
    )
    return Solution(point, at.value, stacked(visits), failure, gradient=at.gradient)


def _hessian(problem: Problem, point: np.ndarray, damping: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The Hessian's product with a vector, which is one pass."""
    size, added = problem.magnitude(point), problem.penalty.l2 + damping
    known: dict[int, np.ndarray] = {}

    def curvatures(block: Block, frame: Frame) -> np.ndarray:
        if problem.loss.is_squared:
            return block.weights
        predictions = off_kinks(frame.predict(block, point), size)
        return np.abs(row_terms(problem.loss, predictions, block.y)[2]) * block.weights

    @thrifty
    def product(block: Block, vector: np.ndarray) -> np.ndarray:
        block, frame = problem.frame.prepared(block)
        place = int(block.position(0))
        factors = known[place] if place in known else curvatures(block, frame)
        if not problem.rows.streamed:
            known[place] = factors
        return frame.transposed(block.x, factors * frame.predict(block._replace(offset=None), vector))

    return lambda vector: problem.rows.reduce(product, vector) / problem.weight + added * vector


def _solve(
    times: Callable[[np.ndarray], np.ndarray], right: np.ndarray, diagonal: np.ndarray, share: float
) -> tuple[np.ndarray, bool]:
    """Preconditioned conjugate gradients, and whether they cut the residual to this share of its length."""
    solution, residual, direction = np.zeros_like(right), right, right / diagonal
    size = first = residual @ direction
    for _ in range(_MOST_PRODUCTS):
        if not size > share**2 * first:
            break
        image = times(direction)
        step = size / (direction @ image)
        solution, residual = solution + step * direction, residual - step * image
        size, before = residual @ (residual / diagonal), size
        direction = residual / diagonal + size / before * direction
    return solution, bool(size <= share**2 * first)
