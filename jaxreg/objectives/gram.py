"""Squared loss, evaluated without autodiff: from the Gram matrix, from the rows, or in extra precision."""

import numpy as np

from jaxreg.backend import EPS, Array, Scalar
from jaxreg.design.standardization import Standardization
from jaxreg.linalg import compensated
from jaxreg.linalg.compensated import Pair
from jaxreg.linalg.dense import power_of_two
from jaxreg.objectives.base import Evaluation
from jaxreg.objectives.linear import ROUNDING_UNITS, LinearProblem
from jaxreg.rows import Block, traceable


def cheaply(problem: LinearProblem, point: np.ndarray, hessian: bool = True) -> Evaluation:
    """From the first pass's sums where they suffice. Without a Gram matrix there is no Hessian."""
    are_enough = problem.columns.full or not point[problem.scaling.intercept :].any()
    return (from_gram if are_enough else from_rows)(problem, point, hessian and problem.columns.full)


def from_gram(problem: LinearProblem, point: np.ndarray, hessian: bool = True) -> Evaluation:
    """No pass over the rows. The value loses digits where the fit is nearly perfect."""
    columns, skip = problem.columns, int(problem.scaling.intercept)
    coef, shift = point[skip:], point[:skip] - columns.response_center
    gradient = (columns.gram @ coef if coef.any() else 0) - columns.cross
    # Centring in float64 leaves the columns and the response with small means, their residues.
    mean = shift + (columns.residues @ coef - columns.response_residue)
    squares = columns.response_spread**2 + coef @ (gradient - columns.cross) + shift @ (2 * mean - shift)
    gradient = np.concatenate([mean, gradient + shift.sum() * columns.residues])
    size = np.sqrt(coef @ coef + shift @ shift) + columns.response_spread
    metric = columns.metric if hessian else None
    bare = _evaluation(max(squares, 0.0), gradient, metric, size + abs(columns.response_center))
    return problem.penalized(point, bare._replace(rounding=ROUNDING_UNITS * EPS * size**2 / 2))


def from_rows(problem: LinearProblem, point: np.ndarray, hessian: bool = True) -> Evaluation:
    """One pass in working precision."""
    shifted, center = point.copy(), problem.columns.response_center
    shifted[: problem.scaling.intercept] -= center
    squares, gradient = problem.rows.reduce(_residual_sums, problem.scaling, shifted, center)
    metric = problem.columns.metric if hessian else None
    bare = _evaluation(squares / problem.weight, gradient / problem.weight, metric, problem.magnitude(point))
    return problem.penalized(point, bare)


@traceable
def _residual_sums(
    block: Block, scaling: Standardization, point: Array, center: Array
) -> tuple[Array, Array]:
    design = scaling.design(block.x)
    residuals = design.matvec(point) - (block.response - center)
    scores = residuals if block.weight is None else residuals * block.weight
    return scores @ residuals, design.rmatvec(scores)


def exactly(problem: LinearProblem, params: np.ndarray) -> Evaluation:
    """One pass in extra precision, at parameters in the user's units, which it takes as exact."""
    scaling = problem.scaling

    def sums(block: Block) -> Pair:
        table = np.empty((problem.size, len(block.y)))
        table[: scaling.intercept], table[scaling.intercept :] = 1, np.asarray(block.x).T
        return exact_sums(Pair(table, None), block, params, scaling.padded(scaling.scale))

    high, low = problem.rows.reduce(sums, merge=Pair.plus)
    totals = (high + low) / problem.weight
    gradient, point = totals[:-1], scaling.to_inner(params)
    if scaling.intercept:
        gradient[1:] -= gradient[0] * (scaling.center / scaling.scale)
    return problem.penalized(point, _evaluation(totals[-1], gradient, None, problem.magnitude(point)))


def exact_sums(table: Pair, block: Block, params: np.ndarray, scale: Array) -> Pair:
    """`table @ weighted residuals / scale`, then the weighted sum of their squares, in extra precision.

    The table has a row for each parameter, and may have no low part. The scales are powers of two.
    """
    units = power_of_two(np.abs(table.high).max(axis=1))
    slices = compensated.slices(table.high / units[:, None])
    if table.low is not None:
        slices[2] += table.low / units[:, None]
    rest = Pair(-block.y, 0.0) if block.offset is None else compensated.two_sum(-block.y, block.offset)
    residuals = compensated.product(slices.transpose(0, 2, 1), Pair(params * units, 0.0)).plus(rest)
    scores = residuals if block.weight is None else residuals.times(block.weight)
    high, low = compensated.product(slices, scores)
    ratios = units / scale  # Taken first, so that extreme units cannot overflow.
    return Pair(np.append(high * ratios, scores.high @ residuals.high), np.append(low * ratios, 0))


def _evaluation(squares: Scalar, gradient: np.ndarray, hessian: np.ndarray | None, size: float) -> Evaluation:
    slope = np.sqrt(squares)
    rounding = ROUNDING_UNITS * EPS * (squares + slope * size)
    return Evaluation(squares / 2, gradient, hessian, slope, np.float64(1), size, rounding, np.float64(0))
