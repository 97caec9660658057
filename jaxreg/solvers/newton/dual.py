"""Proximal Newton for more free columns than rows. Each step is solved over the rows, in the dual.

The dual needs every parameter to have some curvature of its own. A proximal term supplies what the l2 penalty
does not, as in the augmented Lagrangian method of Li, Sun and Toh (2018), and leaves the minimum where it is.
"""

from dataclasses import replace

import numpy as np

from jaxreg import progress
from jaxreg.design.products import ImplicitDesign
from jaxreg.linalg.dual_newton import DualNewton
from jaxreg.losses.derivatives import off_kinks
from jaxreg.objectives import Evaluation, LinearProblem
from jaxreg.objectives.free_kernel import FreeKernel, kernel_threads, whole_block
from jaxreg.objectives.start import trust_radius
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.rows import Block
from jaxreg.rows.base import OneBlock
from jaxreg.solvers.base import Iterate, LocalModel, Solution, Start, Status, stacked
from jaxreg.solvers.newton_step import ARMIJO, slope_noise
from jaxreg.solvers.plan import Algorithm, Plan
from jaxreg.solvers.recording import iterate
from jaxreg.solvers.start import first_finite

_MOST_STEPS = 60
_BUDGET = 200  # Linear systems in all, for about what a working set would cost.
_LEAST_STIFFNESS = 1e-8  # Of the usual one. The kernel's factor then keeps half its digits.
_FIRST_EIGENVALUE = 1000  # The kernel's typical one, at which the first steps are still easy.
_EASY = 3  # Linear systems in a step, up to which the proximal term is relaxed quickly.
_QUICKLY, _SLOWLY = 100, 5  # What it is then divided by, and what otherwise.
_FORCING = 0.3  # A step's error, as a share of its length. Below 1, it is sure to be downhill.
_FINE_FORCING = 1e-4  # Where the model is the objective itself.
_LAST_ERROR = 1e-3  # Of what the optimality test allows.
_PLUNGE = 0.1  # Of the objective, the share that a step leaves on the way to a perfect fit.
_NOISE_MARGIN = 4  # A step's length and its error both hold that noise.
_CAUTION = 0.01  # A row's least curvature, in units of the KKT residual over the trust radius.
_LEAST_CURVATURE = 1e-12  # Of the rows' mean.
_BACKTRACKING, _MOST_BACKTRACKS = 0.4, 30


def minimize(problem: LinearProblem, start: Start | None, tol: float, max_steps: int) -> Solution:
    """Doubts, such as a kink or a missing minimum, are left to a working set by failing."""
    with kernel_threads(problem.n_rows):
        return _minimize(problem, start, tol, min(max_steps, _MOST_STEPS))


def _minimize(problem: LinearProblem, start: Start | None, tol: float, max_steps: int) -> Solution:
    block = whole_block(problem.rows)
    problem = replace(problem, rows=OneBlock(block))
    design, shares = problem.scaling.design(block.x), block.weights / problem.weight
    point, at = first_finite(problem, start, lambda point: problem.evaluate(point, hessian=False))
    iterates, radius = [iterate(problem, point, at)], trust_radius(problem, at)
    usual = at.curvature or at.slope / radius
    kernel = FreeKernel(design, _stiffness(problem, usual))
    # The proximal term is at first a multiple of the stiffness, so that one kernel serves throughout.
    eigenvalue = usual * problem.size / problem.n_rows / np.median(kernel.stiffness)
    boost = max(eigenvalue / _FIRST_EIGENVALUE, 1)
    multipliers, budget, status = np.zeros(problem.n_rows), _BUDGET, Status.STEP_LIMIT
    for number in range(max_steps):
        slopes, curvatures = _row_derivatives(problem, block, design, point, at)
        if curvatures.min() < 0 or not (at.curvature or problem.loss.family.smooth):
            break
        # Damping that fades with the gradient bounds the step where rows have no curvature.
        damping = _CAUTION * abs(iterates[-1].gradient).max() / radius + _LEAST_CURVATURE * usual
        roots = np.sqrt(shares * np.maximum(curvatures, damping))
        stiffness = max(at.curvature, damping)
        noise = slope_noise(at) * np.sqrt(problem.size / stiffness)
        allowed = tol * at.slope / np.sqrt(stiffness) + _NOISE_MARGIN * noise

        # The last multipliers are a better guess than the rows' slopes, whose errors the dual magnifies.
        lag = shares * slopes - multipliers
        forcing = _FINE_FORCING if problem.loss.is_squared and boost == 1 else _FORCING
        term = _on_face(problem, point) if _nears_perfect_fit(problem, iterates) else problem.penalty
        method = DualNewton(kernel, term, roots, boost, forcing, noise + _LAST_ERROR * allowed)
        step = method.minimize(point, at.gradient - design.rmatvec(lag), lag / roots)
        budget -= step.count
        if budget < 0 or (found := _line_search(problem, point, at, step.point)) is None:
            break
        (point, at), multipliers = found, multipliers + step.multipliers
        iterates.append(iterate(problem, point, at))
        progress.report("solving", number + 1)
        if boost == 1 and term is problem.penalty and step.length + step.error <= allowed:
            status = Status.STOPPED
            break
        boost = max(boost / (_QUICKLY if step.count <= _EASY else _SLOWLY), 1)
    ran = Plan(algorithm=Algorithm.DUAL)
    return Solution(point, at.value, stacked(iterates), status, model=LocalModel(at), plan=ran)


def _stiffness(problem: LinearProblem, usual: float) -> np.ndarray:
    """Each parameter's l2 strength, or if that is negligible, the strength of its proximal term."""
    ridge = problem.penalty.curvature
    # A weak l2 penalty is not negligible if it is all that decides among more columns than rows.
    weakest = np.sort(ridge[ridge > 0])[problem.n_rows :].min(initial=usual)
    return np.maximum(ridge, _LEAST_STIFFNESS * weakest)


def _nears_perfect_fit(problem: LinearProblem, iterates: list[Iterate]) -> bool:
    """Whether the last step removed most of the objective, with more parameters free than there are rows."""
    if len(iterates) < 2 or problem.penalty.penalized.any():
        return False
    before, last = iterates[-2:]
    n_free = problem.penalty.is_free(last.point).sum()
    return 0 <= last.value < _PLUNGE * before.value and n_free > problem.n_rows


def _on_face(problem: LinearProblem, point: np.ndarray) -> Regularizer:
    """With each parameter that is on a bound held there.

    As the slopes vanish nothing presses it to the bound, and it would come and go in each linear system.
    """
    penalty = problem.penalty
    is_free = penalty.is_free(point)
    return penalty.with_bounds(np.where(is_free, penalty.low, point), np.where(is_free, penalty.high, point))


def _row_derivatives(
    problem: LinearProblem, block: Block, design: ImplicitDesign, point: np.ndarray, at: Evaluation
) -> tuple[np.ndarray, ...]:
    predictions = block.plus_offset(design.matvec(point))
    if problem.loss.is_custom:
        predictions = off_kinks(predictions, at.size)
    return problem.loss.derivatives(predictions, block.y)[1:]


def _line_search(
    problem: LinearProblem, point: np.ndarray, at: Evaluation, trial: np.ndarray
) -> tuple[np.ndarray, Evaluation] | None:
    """As much of the way to the trial as passes Armijo's test."""
    change = at.gradient @ (trial - point) + problem.penalty.nonsmooth_change(point, trial)
    if not np.isfinite(change):
        return None
    for _ in range(_MOST_BACKTRACKS):
        new = problem.evaluate(trial, hessian=False)
        if new.value - at.value <= at.rounding + ARMIJO * min(change, 0):
            return trial, new
        trial, change = point + _BACKTRACKING * (trial - point), _BACKTRACKING * change
    return None
