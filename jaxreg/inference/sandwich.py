"""Covariances of the form `inverse(H) M inverse(H)`, where `M` is the variance of the summed scores.

In the bread's coordinates `H` is the identity, so only the meat `M` is left to find.
"""

from typing import Any

import numpy as np

from jaxreg.inference import clusters, robust, shrinkage
from jaxreg.inference.cases import positions
from jaxreg.inference.cluster_support import ClusteredDesign, shared_variance
from jaxreg.inference.coordinates import lengths, square_root
from jaxreg.inference.covariance import Covariance, NoErrorsError
from jaxreg.inference.curvature import Bread, Optimum
from jaxreg.inference.reference import Support
from jaxreg.inference.scores import ScoreSums
from jaxreg.rows import Block, sparse_safe

ALONE = 1 - 1e-9
"""A row of this leverage has a parameter to itself, and no residual."""
_NO_SPARE_ROWS = 1e-6
_ROUNDING = 1e-6
"""Scores that cancel leave the solver's tolerance. An error this far below the pooled one is only that."""
_LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


def covariance(optimum: Optimum, kind: str, codes: np.ndarray | None, for_tests: bool = True) -> Covariance:
    """`codes` give each row's cluster, by position. Unless it is `for_tests`, the support may be left out."""
    optimum.check_targets()
    is_dispersion_known = optimum.is_dispersion_known
    support, n_groups, label = None, None, kind
    if kind == "classical":
        bread = optimum.expected
        meat = bread.hessian * (1 if is_dispersion_known else bread.dispersion)
    elif kind == "sandwich":
        bread, meat, support = robust.sandwich(optimum)
        label = "sandwich (HC2, Bell-McCaffrey)"
    elif codes is None:
        bread, meat = optimum.observed, _by_row(optimum, kind)
    else:
        bread, (meat, support, n_groups) = optimum.observed, _by_cluster(optimum, codes, for_tests)
        label = f"clustered in {n_groups:,} groups"
    if bread.residual_dof <= _NO_SPARE_ROWS and not (is_dispersion_known and kind == "classical"):
        way_out = " kind='classical' takes the noise to be what the loss says." * is_dispersion_known
        raise NoErrorsError(
            f"The fit passes through every row, which leaves nothing to estimate the noise from.{way_out}"
        )
    if not np.isfinite(meat).all():
        raise NoErrorsError(f"The derivatives of {optimum.loss} loss are not finite at this fit.")
    if kind != "sandwich" and optimum.window is not None:
        label += ", kernel density"

    dof = bread.residual_dof
    if n_groups is not None:
        dof = n_groups - 1
    elif is_dispersion_known and kind != "sandwich":
        dof = np.inf
    prior = optimum.prior_variance(bread)
    root = bread.whitened.basis @ square_root(meat if prior is None else meat + prior)
    unmeasured = () if kind in ("classical", "sandwich") else _unmeasured(optimum, bread, root)
    bias = None
    if (
        prior is None
        and optimum.is_penalized
        and shrinkage.is_biased(bread.hessian, optimum.bias(bread), meat)
    ):
        bias = bread.whitened.basis @ shrinkage.whole_bias(bread.hessian, optimum.bias(bread))
    return Covariance(
        root,
        label,
        float(dof),
        bread.residual_dof,
        bread.dispersion,
        n_groups,
        support,
        unmeasured,
        bias,
    )


def _unmeasured(optimum: Optimum, bread: Bread, root: np.ndarray) -> tuple[int, ...]:
    """The parameters whose scores cancel within each cluster or row, as a cluster's own mean's do."""
    errors = lengths(optimum.to_outer(root))
    pooled = lengths(optimum.to_outer(bread.whitened.basis)) * np.sqrt(bread.dispersion)
    return tuple(np.flatnonzero(errors < _ROUNDING * pooled).tolist())


def _by_row(optimum: Optimum, kind: str) -> np.ndarray:
    """The scores' squares, each divided by a power of `1 - leverage` (MacKinnon and White, 1985)."""
    bread, power = optimum.observed, _LEVERAGE_POWERS[kind]

    def sums(block: Block) -> ScoreSums:
        (slopes, curvatures), weights = optimum.derivatives(block), optimum.case_weights(block)
        factors, alone = block.weights * weights, np.zeros(len(weights), bool)
        if power:
            z = bread.whitened.rows(block)
            leverage = weights * curvatures * np.einsum("ij,ij->i", z, z)
            alone = leverage > ALONE
            factors /= np.where(alone, 1, 1 - leverage) ** power
        squares = optimum.slope_variances(slopes) * factors
        if alone.any():
            # Such a row's own estimate would be 0 / 0, so it gets the variance of the others.
            squares[alone] = bread.dispersion * weights[alone] * curvatures[alone]
        return ScoreSums.of(bread, block, factors, slopes, squares)

    is_sparse_safe = optimum.is_sparse_safe and not power
    meat = optimum.rows.reduce(sparse_safe(sums) if is_sparse_safe else sums).meat(bread)
    return meat * np.divide(optimum.n_rows, bread.residual_dof) if kind == "HC1" else meat


def _by_cluster(
    optimum: Optimum, codes: np.ndarray, for_tests: bool
) -> tuple[np.ndarray, Support | None, int]:
    """The meat, what it rests on, and the number of clusters."""
    bread, is_vector = optimum.observed, optimum.loss.is_vector

    def information(block: Block, curvatures: Any = None) -> np.ndarray:
        if is_vector:  # That of least squares serves all predictors.
            return block.weights / optimum.problem.weight
        curvatures = optimum.derivatives(block)[1] if curvatures is None else curvatures
        return block.weights * np.maximum(curvatures, 0)

    whitened = bread.whitened.each if is_vector else bread.whitened
    design = ClusteredDesign(optimum.rows, codes, whitened, information)

    def sums(block: Block) -> clusters.Totals:
        (slopes, curvatures), z = optimum.derivatives(block), whitened.rows(block)
        slopes = np.atleast_2d(slopes)
        moments = np.column_stack([np.ones(len(z)), slopes[0], optimum.case_weights(block) * slopes[0] ** 2])
        tables = [(block.weights, moments), *((block.weights * each, z) for each in slopes)]
        if for_tests:
            tables += design.tables(z, information(block, curvatures))
        return clusters.totals(codes[positions(block)], *tables)

    groups, found = clusters.sums(optimum.rows.reduce(sums, merge=clusters.merge))
    n_scores = optimum.loss.n_predictors * whitened.basis.shape[1]
    weights, moments, loss_scores, design_sums = np.split(found, [1, 3, 3 + n_scores], axis=1)
    if is_vector:
        loss_scores = loss_scores @ bread.whitened.mixing
    scores = loss_scores + weights * bread.drift
    factor = clusters.correction(len(scores), optimum.n_rows, np.float64(bread.residual_dof))
    support = None
    if for_tests:
        shared = 0.0 if is_vector else shared_variance(design_sums, *moments.T)
        support = design.support(groups, design_sums, factor, shared).tiled(optimum.loss.n_predictors)
    return scores.T @ scores * factor, support, len(scores)
