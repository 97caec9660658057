"""With more columns than rows, and an l2 penalty or none, the rows' inner products hold all that matters."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.objectives.linear import LinearProblem
from jaxreg.rows import Block, collect

_LEAST_RECIPROCAL_CONDITION = 1e-11  # Two rounds of refinement then restore every digit.
_NULL_ROUNDING = 1e-10  # Of a unit vector's part in the null space.


class Kernel(NamedTuple):
    """The best coefficients are `duals @ rows / lengths` for some `duals`."""

    block: Block
    rows: np.ndarray
    """The standardised columns, divided by `lengths`."""
    lengths: np.ndarray
    """The roots of the l2 strengths; without a penalty, of the weights in a coefficient vector's length."""
    root: np.ndarray
    """The Cholesky factor of `rows @ rows.T`, with what `kernel` adds to it."""
    ridge: np.ndarray
    """What was added to the diagonal."""

    @property
    def dependent(self) -> np.ndarray:
        """The columns in some dependence, which a random vector's part in the null space shows."""
        rest = np.random.default_rng(0).standard_normal(len(self.lengths))
        for _ in range(3):
            rest -= cholesky_solve(self.root, self.rows @ rest) @ self.rows
        return np.flatnonzero(abs(rest) > _NULL_ROUNDING)


def kernel(problem: LinearProblem, least_squares: bool) -> Kernel | None:
    """The kernel of a wide problem, if it is wholly penalised and well conditioned; otherwise None.

    For `least_squares`, the rows' inverse weights are added to the diagonal. That problem may also have no
    penalty: it is the limit of a vanishing one in the user's units.
    """
    scaling, count = problem.scaling, problem.n_rows
    lengths = np.sqrt(problem.column_penalty.curvature)
    is_least_norm = least_squares and not (lengths.any() or scaling.distant)
    if is_least_norm:
        lengths = scaling.scale.max() / scaling.scale
    if not lengths.all():
        return None
    block = collect(problem.rows)
    rows = scaling._replace(scale=scaling.scale * lengths).standardized(block.x)
    # SciPy's BLAS, like the factorisation's: NumPy's threads would still be spinning during that.
    products = blas.dsyrk(1, rows.T, trans=1) if rows.flags.c_contiguous else blas.dsyrk(1, rows)
    ridge = problem.weight / block.weights * (least_squares and not is_least_norm)
    # Centred rows sum to zero. A constant column, which the intercept absorbs, restores their rank.
    products += scaling.intercept * np.trace(products) / count**2
    products[np.diag_indices(count)] += ridge
    root = cholesky(products.T)
    if np.isfinite(root[-1, -1]) and lapack.dpocon(root, np.trace(products))[0] > _LEAST_RECIPROCAL_CONDITION:
        return Kernel(block, rows, lengths, root, ridge)
    return None
