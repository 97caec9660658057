"""The default standard errors of least squares, inside a trace."""

import jax.numpy as jnp

from jaxreg.backend import Array
from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.objectives.traced import Table
from jaxreg.solvers.certify.local.model import least_curvature

_LEAST_RESIDUAL = 1e-3
"""A row whose residual keeps less of its variance than this is absorbed by the fit."""


def least_squares_errors(table: Table, frequencies: Array | None, weighted: bool) -> Array:
    """Classical errors, or if `weighted` the sandwich of `fitting/inference/robust.py`.

    The table's offset holds the predictions.
    """
    design, squares = table.design, (table.offset - table.y) ** 2
    gram = table.gram(1)
    inverse = cholesky_solve(cholesky(gram), jnp.eye(len(design), dtype=design.dtype))
    # A variance that is inflated further than this is the inverse of a rounding error.
    resolved = jnp.all(inverse.diagonal() * gram.diagonal() * least_curvature(gram) < 1)
    inverse = jnp.where(resolved, inverse, jnp.nan)
    cases = ((table.shares > 0) * (1 if frequencies is None else frequencies)).astype(design.dtype)
    spare_cases = jnp.where(cases.sum() > len(design), cases.sum() - len(design), jnp.nan)
    dispersion = table.shares @ squares / spare_cases
    if not weighted:
        return jnp.sqrt(inverse.diagonal() * dispersion)

    # From here on, each number is that of one of a row's cases.
    shares = table.shares / jnp.maximum(cases, 1)
    influences = inverse @ design
    leverages = shares * (influences * design).sum(axis=0)
    absorbed = leverages > 1 - _LEAST_RESIDUAL
    rest = jnp.where(absorbed, 1, 1 - leverages)
    kept = rest * (rest + leverages / jnp.maximum(shares * cases.sum(), 1))
    pooled = shares * dispersion
    own = jnp.maximum(shares**2 * squares / kept, leverages * pooled)
    cautious = jnp.maximum(pooled, shares**2 * (cases @ squares) / spare_cases)
    return jnp.sqrt(influences**2 @ (cases * jnp.where(absorbed, cautious, own)))
