"""Newton's method on a robust fit and its threshold together, for streams: one pass to a step.

The threshold is a multiple of the median `|r|`. So besides its derivatives, each pass keeps the rows whose
`|r|` is near the expected median. They give the median at any nearby point without another pass.
"""

from typing import NamedTuple

import numpy as np

from jaxreg.objectives import Evaluation, LinearProblem
from jaxreg.rows import Block, add, sparse_safe
from jaxreg.rows.median import weighted_median
from jaxreg.solvers.newton_step import newton_method
from jaxreg.solvers.nuisance.fixed_point import Tried, next_value, with_parameter

_KEPT_ROWS, _KEPT_CELLS, _FEWEST_ROWS = 2**15, 2**21, 200  # Of the window.
_WIDEST = 0.25  # Its half-width, as a share of the median.
_MOST_STEPS, _MOST_SECANTS = 8, 12
_WANTED_ERROR = 4e-9  # Within the tolerance of the caller's check.
_SECANT_TOLERANCE, _SECANT_ROUNDING = 1e-4, 1e-12  # The first is a share of the step's own, quadratic, error.


class _Sums(NamedTuple):
    gradient: np.ndarray
    drift: np.ndarray
    """The gradient's derivative in the logarithm of the threshold."""
    hessian: np.ndarray
    below: float
    inside: float
    """The weight of the rows whose `|r|` is below the window, and in it."""
    n_inside: int


def joint_steps(
    problem: LinearProblem, point: np.ndarray, threshold: float, tuning: float
) -> tuple[np.ndarray, float]:
    """A point and a threshold that all but solve `threshold = tuning * median(|r|)`, given fair guesses.

    It has no safeguard but to stop where its steps do not shrink, so the caller must check the result.
    """
    margin, last_error = _WIDEST, 1.0
    for _ in range(_MOST_STEPS):
        current = with_parameter(problem, threshold)
        sums, kept = _one_pass(current, point, threshold / tuning, margin)
        if not 0 < problem.weight / 2 - sums.below < sums.inside:
            break
        move, rate = _newton_step(current, point, sums, margin / 100)
        growth = _growth(problem, sums, kept, move, rate, tuning / threshold)
        move += growth * rate
        error = np.sqrt(abs(move @ problem.metric @ move)) / threshold + abs(growth)
        if not error < last_error / 2:
            break
        point, threshold = problem.penalty.project(point + move), threshold * (1 + growth)
        noise = margin / np.sqrt(len(kept)) if len(kept) < sums.n_inside else 0.0
        if noise + 10 * error**2 < _WANTED_ERROR:
            break
        margin = min(max(error, 10 * noise, _FEWEST_ROWS / problem.n_rows), _WIDEST)
        last_error = error + 10 * noise
    return point, threshold


def _one_pass(
    problem: LinearProblem, point: np.ndarray, median: float, margin: float
) -> tuple[_Sums, np.ndarray]:
    """The sums, and some or all rows in the window `median * (1 ± margin)`: design, residual and weight."""
    room = max(min(_KEPT_ROWS, _KEPT_CELLS // problem.size), 2)
    least_stride = 1 + int(margin * problem.n_rows / room)

    @sparse_safe
    def sums(block: Block) -> tuple[_Sums, list[np.ndarray]]:
        design, weights = problem.scaling.design(block.x), block.weights
        predictions = block.plus_offset(design.matvec(point))
        _, scores, curvatures = problem.loss.derivatives(predictions, block.y)
        if block.weight is not None:
            scores, curvatures = weights * scores, weights * curvatures
        residuals = predictions - block.y
        sizes = abs(residuals)
        below = sizes < median * (1 - margin)
        inside = np.flatnonzero((sizes <= median * (1 + margin)) & ~below)
        stride = max(least_stride, 1 + len(inside) // room)
        rows = inside[::stride]
        kept = np.column_stack(
            [problem.scaling.matrix(block.x[rows]), residuals[rows], stride * weights[rows]]
        )
        # A slope is of degree one in the residual and the threshold together, so Euler's identity applies.
        derivatives = (
            design.rmatvec(scores),
            design.rmatvec(scores - residuals * curvatures),
            design.gram(curvatures),
        )
        return _Sums(*derivatives, float(weights @ below), weights[inside].sum(), len(inside)), [kept]

    def merge(a: tuple[_Sums, list[np.ndarray]], b: tuple[_Sums, list[np.ndarray]]) -> tuple[_Sums, list]:
        kept = a[1] + b[1]
        if sum(map(len, kept)) > 2 * room:  # Keep every other row, at twice its weight.
            kept = [np.concatenate(kept)[::2] * np.append(np.ones(problem.size + 1), 2)]
        return add(a[0], b[0]), kept

    total, kept = problem.rows.reduce(sums, merge=merge)
    return total, np.concatenate(kept)


def _newton_step(
    problem: LinearProblem, point: np.ndarray, sums: _Sums, growth: float
) -> tuple[np.ndarray, np.ndarray]:
    """The step at this threshold, and its rate of change as the threshold grows by a small share."""
    (threshold,) = problem.loss.parameters
    size, zero = problem.magnitude(point), np.float64(0)
    hessian = sums.hessian / problem.weight + problem.quadratic_hessian()

    def trial(total: np.ndarray) -> np.ndarray:
        gradient = total / problem.weight + problem.quadratic_times(point)
        at = Evaluation(zero, gradient, hessian, zero + threshold, zero + 1, size, zero, zero)
        return newton_method(problem, 0).init(point, at, np.inf).trial

    here = trial(sums.gradient)
    return here - point, (trial(sums.gradient + growth * sums.drift) - here) / growth


def _growth(
    problem: LinearProblem, sums: _Sums, kept: np.ndarray, move: np.ndarray, rate: np.ndarray, factor: float
) -> float:
    """The share by which the threshold must grow, to be `factor` medians after `move + share * rate`."""
    design, residuals, weights = kept[:, :-2], kept[:, -2], kept[:, -1]
    residuals, rates = residuals + design @ move, design @ rate
    weights = weights * (sums.inside / weights.sum())
    ratio, tried = 1.0, Tried()
    for _ in range(_MOST_SECANTS):
        sizes = abs(residuals + (ratio - 1) * rates)
        implied = factor * weighted_median(sizes, weights, sums.below, problem.weight)
        tried.append((ratio, implied - ratio))
        if abs(implied - ratio) < max(_SECANT_TOLERANCE * (ratio - 1) ** 2, _SECANT_ROUNDING):
            break
        ratio = next_value(tried, implied)
    return ratio - 1
