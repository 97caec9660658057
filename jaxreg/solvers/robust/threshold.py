"""Newton's method on a robust fit and its threshold together, for streams: one pass to a step.

The threshold is a multiple of the median `|r|`. So besides its derivatives, each pass keeps the rows whose
`|r|` is near the expected median. They give the median at any nearby point without another pass.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxreg.objectives import Evaluation, LinearProblem
from jaxreg.rows import Block, add, sparse_safe
from jaxreg.rows.median import weighted_median
from jaxreg.solvers.newton_step import newton_method

_KEPT_ROWS, _KEPT_CELLS = 2**15, 2**21


class _Sums(NamedTuple):
    gradient: np.ndarray
    drift: np.ndarray
    """The gradient's derivative in the logarithm of the threshold."""
    hessian: np.ndarray
    below: float
    inside: float
    """The weight of the rows whose `|r|` is below the window, and in it."""
    count: int  # type: ignore[assignment]
    """The number of rows in the window."""


def tracked(
    problem: LinearProblem, point: np.ndarray, threshold: float, tuning: float
) -> tuple[np.ndarray, float]:
    """A point and a threshold that all but solve `threshold = tuning * median(|r|)`, given fair guesses.

    It has no safeguard but to stop where its steps do not shrink, so the caller must check the result.
    """
    margin, last = 0.25, 1.0
    for _ in range(8):
        current = replace(problem, loss=replace(problem.loss, parameters=(float(threshold),)))
        sums, kept = _sweep(current, point, threshold / tuning, margin)
        if not 0 < problem.weight / 2 - sums.below < sums.inside:
            break
        move, turn = _steps(current, point, sums, margin / 100)
        growth = _fixed_point(problem, sums, kept, move, turn, tuning / threshold)
        move += growth * turn
        error = np.sqrt(abs(move @ problem.columns.metric @ move)) / threshold + abs(growth)
        if not error < last / 2:
            break
        point, threshold = problem.penalty.project(point + move), threshold * (1 + growth)
        noise = margin / np.sqrt(len(kept)) * (len(kept) < sums.count)
        if noise + 10 * error**2 < 4e-9:
            break
        margin, last = min(max(error, 10 * noise, 200 / problem.n_rows), 0.25), error + 10 * noise
    return point, threshold


def _sweep(
    problem: LinearProblem, point: np.ndarray, median: float, margin: float
) -> tuple[_Sums, np.ndarray]:
    """One pass, and some or all rows in `median * (1 ± margin)`: their design, residual and weight."""
    room = max(min(_KEPT_ROWS, _KEPT_CELLS // problem.size), 2)
    stride = 1 + int(margin * problem.n_rows / room)

    @sparse_safe
    def sums(block: Block) -> tuple[_Sums, list[np.ndarray]]:
        design = problem.scaling.design(block.x)
        predictions, weights = block.plus_offset(design.matvec(point)), block.weights
        residuals, terms = predictions - block.y, problem.loss.derivatives(predictions, block.y)[1:]
        pulls, curvatures = terms if block.weight is None else (weights * term for term in terms)
        sizes = abs(residuals)
        below = sizes < median * (1 - margin)
        inside = np.flatnonzero((sizes <= median * (1 + margin)) & ~below)
        step = max(stride, 1 + len(inside) // room)
        rows = inside[::step]
        kept = np.column_stack([problem.scaling.matrix(block.x[rows]), residuals[rows], step * weights[rows]])
        # A slope is of degree one in the residual and the threshold together, so Euler's identity applies.
        drift = design.rmatvec(pulls - residuals * curvatures)
        matrix = design.gram(curvatures)
        gradient = design.rmatvec(pulls)
        return _Sums(gradient, drift, matrix, weights @ below, weights[inside].sum(), len(inside)), [kept]

    def merge(a: tuple[_Sums, list[np.ndarray]], b: tuple[_Sums, list[np.ndarray]]) -> tuple[_Sums, list]:
        kept = a[1] + b[1]
        if sum(map(len, kept)) > 2 * room:
            kept = [np.concatenate(kept)[::2] * np.append(np.ones(problem.size + 1), 2)]
        return add(a[0], b[0]), kept

    total, kept = problem.rows.reduce(sums, merge=merge)
    return total, np.concatenate(kept)


def _steps(
    problem: LinearProblem, point: np.ndarray, sums: _Sums, growth: float
) -> tuple[np.ndarray, np.ndarray]:
    """Newton's step at this threshold, and its rate of change as the threshold grows by a small share."""
    (threshold,), size, zero = problem.loss.parameters, problem.magnitude(point), np.float64(0)
    hessian = sums.hessian / problem.weight + np.diag(problem.penalty.curvature)

    def trial(total: np.ndarray) -> np.ndarray:
        gradient = total / problem.weight + problem.penalty.curvature * point
        at = Evaluation(zero, gradient, hessian, zero + threshold, zero + 1, size, zero, zero)
        return newton_method(problem, 0).init(point, at, np.inf).trial

    here = trial(sums.gradient)
    return here - point, (trial(sums.gradient + growth * sums.drift) - here) / growth


def _fixed_point(
    problem: LinearProblem, sums: _Sums, kept: np.ndarray, move: np.ndarray, turn: np.ndarray, factor: float
) -> float:
    """The share by which the threshold must grow, to be `factor` medians after `move + share * turn`."""
    residuals, rates = kept[:, -2] + kept[:, :-2] @ move, kept[:, :-2] @ turn
    weights = kept[:, -1] * (sums.inside / kept[:, -1].sum())
    ratio, tried = 1.0, list[tuple[float, float]]()
    for _ in range(12):
        sizes = abs(residuals + (ratio - 1) * rates)
        implied = factor * weighted_median(sizes, weights, sums.below, problem.weight)
        tried.append((ratio, implied - ratio))
        if abs(implied - ratio) < max(1e-4 * abs(ratio - 1) ** 2, 1e-12):
            break
        ratio = next_threshold(tried, implied)
    return ratio - 1


def next_threshold(tried: list[tuple[float, float]], implied: float) -> float:
    """A secant step on `implied - threshold`, kept inside any bracket, else the plain iteration."""
    if len(tried) < 2:
        return implied
    (before, miss_before), (last, miss) = tried[-2:]
    secant = last - miss * (last - before) / (miss - miss_before) if miss != miss_before else implied
    opposite = [threshold for threshold, other in tried if other * miss < 0]
    if opposite:
        low, high = sorted((opposite[-1], last))
        return secant if low < secant < high and len(tried) % 5 else (low + high) / 2
    if (secant - last) * miss <= 0:
        return implied
    # Limit the leap, so as to stop at the first fixed point, as the plain iteration would.
    return float(np.clip(secant, min(implied, last / 4), max(implied, 4 * last)))
