"""With more columns than rows and an l2 penalty, the rows' inner products hold all that matters."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from jaxreg.linalg.dense import cholesky
from jaxreg.problem.linear import Problem
from jaxreg.rows import Block, collect


class Kernel(NamedTuple):
    """The best coefficients are `duals @ rows / lengths` for some `duals`."""

    block: Block
    rows: np.ndarray
    """The standardised columns, divided by `lengths`."""
    lengths: np.ndarray
    """The roots of the l2 strengths."""
    root: np.ndarray
    """The Cholesky factor of `rows @ rows.T`, with what `kernel` adds to it."""


def kernel(problem: Problem, ridged: bool) -> Kernel | None:
    """The kernel of a large, wide, wholly penalised problem, if it is well conditioned; otherwise None.

    With `ridged`, the rows' inverse weights are added to the diagonal, as least squares needs.
    """
    frame, count = problem.frame, problem.n_rows
    lengths = np.sqrt(problem.penalty.l2[frame.intercept :])
    if count >= len(lengths) or count * len(lengths) <= 2**15 or not lengths.all():
        return None
    block = collect(problem.rows)
    rows = frame.standardized(block.x)
    rows /= lengths
    products = rows @ rows.T
    # Centred rows sum to zero. A constant column, which the intercept makes idle, restores their rank.
    products += frame.intercept * np.trace(products) / count**2
    products[np.diag_indices(count)] += problem.weight / block.weights if ridged else 0
    root = cholesky(products)
    sound = np.isfinite(root[-1, -1]) and lapack.dpocon(root, np.trace(products))[0] > 1e-11
    return Kernel(block, rows, lengths, root) if sound else None
