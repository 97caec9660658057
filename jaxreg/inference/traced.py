"""The default standard errors of least squares, inside a trace."""

from typing import Literal

import jax.numpy as jnp

from jaxreg.backend import Array, epsilon
from jaxreg.inference.meat.leverage import is_absorbed, residual_share
from jaxreg.linalg.dense import cholesky, cholesky_solve
from jaxreg.objectives.traced import Linearization

Noise = Literal["equal", "weighted", "known"]
"""The targets' variance is the same in all rows, is unknown under weights, or is the weights' inverse."""
_ROUNDING_UNITS = 100  # A scaled Gram matrix whose eigenvalue is fewer of these may be singular.


def least_squares_errors(
    table: Linearization,
    frequencies: Array | None,
    noise: Noise,
    weights: Array,
    equalities: Array | None = None,
) -> Array:
    """Classical errors, or under weights the default sandwich, in fixed shapes and without branches.

    The table's offset holds the predictions, and its shares are those of the `weights`. The estimates move
    only at right angles to the rows of `equalities`.
    """
    design, squares = table.design, (table.offset - table.y) ** 2
    gram = table.gram(1)
    inverse, n_free = (_inverse(gram), len(gram)) if equalities is None else _inverse_within(gram, equalities)
    if noise == "known":
        return jnp.sqrt(inverse.diagonal() / weights.sum())
    cases = ((table.shares > 0) * (1 if frequencies is None else frequencies)).astype(design.dtype)
    spare_cases = jnp.where(cases.sum() > n_free, cases.sum() - n_free, jnp.nan)
    dispersion = table.shares @ squares / spare_cases
    if noise == "equal":
        return jnp.sqrt(inverse.diagonal() * dispersion)

    # From here on, each number is that of one of a row's cases.
    shares = table.shares / jnp.maximum(cases, 1)
    influences = inverse @ design
    leverages = shares * (influences * design).sum(axis=0)
    absorbed = is_absorbed(leverages)
    kept = residual_share(leverages, shares * cases.sum())
    pooled = shares * dispersion
    own = jnp.maximum(shares**2 * squares / kept, leverages * pooled)
    cautious = jnp.maximum(pooled, shares**2 * (cases @ squares) / spare_cases)
    return jnp.sqrt(influences**2 @ (cases * jnp.where(absorbed, cautious, own)))


def _inverse(gram: Array) -> Array:
    """NaN where it is singular to the precision of its dtype."""
    inverse = cholesky_solve(cholesky(gram), jnp.eye(len(gram), dtype=gram.dtype))
    resolved = jnp.all(inverse.diagonal() * gram.diagonal() * _ROUNDING_UNITS * epsilon(gram) < 1)
    return jnp.where(resolved, inverse, jnp.nan)


def _inverse_within(gram: Array, equalities: Array) -> tuple[Array, Array]:
    """The inverse on the directions that keep the equalities, and their number."""
    units = jnp.where(gram.diagonal() > 0, gram.diagonal(), 1) ** -0.5
    rows = equalities * units[None]
    lengths = jnp.linalg.norm(rows, axis=1, keepdims=True)
    rows /= jnp.where(lengths > 0, lengths, 1)
    across = jnp.linalg.pinv(rows) @ rows
    along = jnp.eye(len(gram), dtype=gram.dtype) - across
    basis = units[:, None] * along
    return basis @ _inverse(basis.T @ gram @ basis + across) @ basis.T, jnp.round(jnp.trace(along))
