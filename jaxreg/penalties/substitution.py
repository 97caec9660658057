"""Independent rows as unknowns of their own, in which a generalised lasso is a lasso (Tibshirani and Taylor,
2011), and linear constraints are bounds.

An active set then solves the subproblem from the face that it starts on, which the method of multipliers has
to find anew each time.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.backend import EPS
from jaxreg.linalg.quadratic import minimize_quadratic
from jaxreg.penalties.l1_l2 import ElasticNetRegularizer

_MOST_CONDITION = 1e5  # The substitution multiplies the Hessian's condition number by its square.
_ACCURACY = 1e-7  # As a share of the move, which is that of the method of multipliers.
_ROUNDING = 16 * EPS
_ROUNDS = 40  # Of the active set, between two tests of the whole gradient.
# In factorisations of the whole Hessian: what the method of multipliers takes, and a round on few unknowns.
_MOST_WORK, _LEAST_WORK = 150, 0.1


class Found(NamedTuple):
    point: np.ndarray
    unknowns: np.ndarray
    slopes: np.ndarray
    """The quadratic's gradient in the unknowns."""
    rise: float
    """Of the objective, from the start."""
    length: float
    """Of the move from there, as the Hessian measures it."""


class Substitution(NamedTuple):
    """The unknowns `matrix @ point`: the rows' images, and then enough parameters to determine the rest."""

    factor: Any
    """The LU factorisation of that square matrix's transpose, with which gradients are quickest to solve."""
    transpose: Any
    kept: np.ndarray
    """The parameters that are unknowns as they are."""
    term: ElasticNetRegularizer
    """The l1 terms and bounds of the unknowns."""

    def unknowns(self, point: np.ndarray, images: np.ndarray) -> np.ndarray:
        return np.concatenate([images, point[self.kept]])

    def slopes(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient, or each column of a matrix, in the unknowns."""
        return self.factor.solve(gradient)

    def subgradient(self, unknowns: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The one that is shortest in the unknowns. It is zero at a minimum."""
        return self.transpose @ self.term.kkt_residual(unknowns, self.slopes(gradient))

    def minimize_model(
        self, hessian: np.ndarray, gradient: np.ndarray, point: np.ndarray, start: np.ndarray
    ) -> Found | None:
        """`start` holds the point's unknowns. None where rounding defeats it, or the face is far away."""
        term, lengths = self.term, np.sqrt(hessian.diagonal())
        matrix = self.slopes(self.slopes(hessian.T).T).T

        def at(unknowns: np.ndarray) -> Found:
            move = self.factor.solve(unknowns - start, "T")
            change = hessian @ move
            slopes = self.slopes(gradient + change)
            rise = (gradient + change / 2) @ move + term.nonsmooth_change(start, unknowns)
            moved = point + move
            moved[self.kept] = unknowns[term.size - len(self.kept) :]
            return Found(moved, unknowns, slopes, rise, np.sqrt(abs(move @ change)))

        def is_minimum(found: Found) -> bool:
            residual = self.transpose @ term.kkt_residual(found.unknowns, found.slopes)
            summands = abs(self.transpose) @ (abs(found.slopes) + abs(matrix) @ abs(found.unknowns))
            rounding = _ROUNDING * np.linalg.norm((abs(gradient) + summands) / lengths)
            return bool(np.linalg.norm(residual / lengths) <= _ACCURACY * found.length + rounding)

        # An active set leaves kinks in droves, but reaches them one by one.
        found, work = min(at(term.project(start)), at(term.rest), key=lambda found: found.rise), 0.0
        while work < _MOST_WORK:
            last = found.unknowns
            found = at(minimize_quadratic(matrix, found.slopes, last, term.l1, term.low, term.high, _ROUNDS))
            if is_minimum(found):
                return found
            if np.array_equal(found.unknowns, last):
                break
            work += _ROUNDS * (term.is_free(found.unknowns).mean() ** 3 + _LEAST_WORK)
        return None


def substitution(
    matrix: Any, rows: ElasticNetRegularizer, base: ElasticNetRegularizer
) -> Substitution | None:
    """For `rows(matrix @ point) + base(point)`. None unless each row can stand in for a free parameter."""
    from scipy.sparse import csr_array, eye_array, vstack
    from scipy.sparse.linalg import splu

    matrix = csr_array(matrix)
    replaced = _pivots(matrix, np.flatnonzero(~base.constrained))
    if replaced is None:
        return None
    kept = np.setdiff1d(np.arange(base.size), replaced)
    square = vstack([matrix, eye_array(base.size, format="csr")[kept]], "csr")
    try:
        factor = splu(square.T)
    except RuntimeError:  # The rows are dependent.
        return None
    if not _condition(square, factor) < _MOST_CONDITION:
        return None
    return Substitution(factor, square.T, kept, rows.beside(base.take(kept)))


def _pivots(matrix: Any, candidates: np.ndarray) -> np.ndarray | None:
    """A column for each row, such that the product of their entries is largest (Duff and Koster, 2001)."""
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    costs = abs(matrix[:, candidates])
    costs.eliminate_zeros()
    if not 0 < costs.shape[0] <= min(len(candidates), costs.nnz) or not np.isfinite(costs.data).all():
        return None
    # Whole numbers above zero: the matching takes zero for no edge, and can cycle on rounding errors.
    exponents = np.frexp(costs.data)[1]
    costs.data = 1.0 + exponents.max() - exponents
    try:
        return candidates[min_weight_full_bipartite_matching(costs)[1]]
    except ValueError:  # Some rows share too few columns.
        return None


def _condition(square: Any, factor: Any) -> float:
    """An estimate of Skeel's condition number, which the rows' units do not affect."""
    from scipy.sparse.linalg import LinearOperator, onenormest

    sizes = abs(square).sum(axis=1)
    inverse = LinearOperator(
        square.shape,
        lambda vector: sizes * factor.solve(vector.ravel()),
        lambda vector: factor.solve(sizes * vector.ravel(), "T"),
        dtype=float,
    )
    return float(onenormest(inverse, t=1))  # With one column it draws no random numbers.
