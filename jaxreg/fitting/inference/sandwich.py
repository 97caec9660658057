"""Covariances of the form `inverse(H) M inverse(H)`, where `M` is the variance of the summed scores.

A row's score is `weight * (slope * z + drift)`, where `drift` is the penalty's gradient. In the bread's
coordinates `H` is the identity, so only `M` is left to find.
"""

import numpy as np
from scipy.linalg import lapack

from jaxreg.fitting.inference import clusters
from jaxreg.fitting.inference.covariance import Covariance, NoErrorsError
from jaxreg.fitting.inference.curvature import Bread, Optimum
from jaxreg.rows import Block, thrifty

ALONE = 1 - 1e-9
"""A row of this leverage has a parameter to itself, and no residual."""


def covariance(optimum: Optimum, kind: str, codes: np.ndarray | None) -> Covariance:
    """`codes` give each row's cluster, by position."""
    bread = optimum.expected if kind == "classical" else optimum.observed
    n_rows, dof, n_groups = optimum.problem.n_rows, bread.residual_dof, None
    known = optimum.distribution is not None and not optimum.distribution.dispersed
    if dof <= 1e-6 and not (known and kind == "classical"):
        raise NoErrorsError(
            "The fit passes through every row, which leaves nothing to estimate the noise from."
        )
    label, reference = kind, np.inf if known else dof
    if kind == "classical":
        meat = bread.hessian * (1 if known else bread.dispersion)
    elif codes is None:
        meat = _by_row(optimum, bread, {"HC2": 1, "HC3": 2}.get(kind, 0)) * (n_rows / dof) ** (kind == "HC1")
    else:
        meat, n_groups = clusters.meat(_by_cluster(optimum, bread, codes), n_rows, dof)
        label, reference = f"clustered in {n_groups:,} groups", n_groups - 1
    if not np.isfinite(meat).all():
        raise NoErrorsError(f"The derivatives of {optimum.loss} loss are not finite at this fit.")
    root = bread.whitened.basis @ _square_root(meat)
    label += ", kernel density" * (optimum.window is not None)
    return Covariance(root, label, float(reference), dof, bread.dispersion, n_groups)


def _square_root(matrix: np.ndarray) -> np.ndarray:
    """`L` with `L L' = matrix`, by Cholesky with pivoting, since few clusters leave it singular."""
    if not matrix.size:
        return matrix
    triangle, order, rank, _ = lapack.dpstrf(matrix, lower=True)
    # A perfect fit keeps one column of zeros, in which an aliased parameter can be marked.
    return np.tril(triangle)[np.argsort(order), : max(rank, 1)]


def _drift(optimum: Optimum, bread: Bread) -> np.ndarray:
    return (optimum.problem.penalty.l2 * optimum.point) @ bread.whitened.basis


def _by_row(optimum: Optimum, bread: Bread, power: int) -> np.ndarray:
    """The scores' squares, each divided by `(1 - leverage)**power` (MacKinnon and White, 1985)."""
    whitened, drift = bread.whitened, _drift(optimum, bread)

    def sums(block: Block) -> tuple[np.ndarray, np.ndarray, float]:
        (slopes, curvatures), weights = optimum.derivatives(block), block.weights
        factors, alone = weights**2, np.zeros(len(weights), bool)
        if power:
            z = whitened.rows(block)
            leverage = weights * curvatures * np.einsum("ij,ij->i", z, z)
            alone = leverage > ALONE
            factors /= np.where(alone, 1, 1 - leverage) ** power
        squares = factors * optimum.slope_variances(slopes)
        # Such a row's own estimate would be 0 / 0, so it gets the variance of the others.
        squares[alone] = bread.dispersion * weights[alone] * curvatures[alone]
        products = whitened.products(block, squares)
        return products, whitened.sums(block, factors * slopes) if drift.any() else drift, factors.sum()

    products, pulls, total = optimum.rows.reduce(thrifty(sums) if optimum.is_thrifty and not power else sums)
    mixed = np.outer(pulls + total * drift / 2, drift)
    return whitened.finish(products) + mixed + mixed.T


def _by_cluster(optimum: Optimum, bread: Bread, codes: np.ndarray) -> clusters.Totals:
    drift = _drift(optimum, bread)

    def sums(block: Block) -> clusters.Totals:
        scores = bread.whitened.rows(block)
        scores *= (block.weights * optimum.derivatives(block)[0])[:, None]
        if drift.any():
            scores += np.outer(block.weights, drift)
        return clusters.totals(codes[block.position(np.arange(len(block.y)))], scores)

    return optimum.rows.reduce(sums, merge=clusters.merge)
