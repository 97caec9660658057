"""Covariances of the form `inverse(H) M inverse(H)`, where `M` is the variance of the summed scores.

In the bread's coordinates `H` is the identity, so only the meat `M` is left to find.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxreg.inference import shrinkage
from jaxreg.inference.bread.cases import positions
from jaxreg.inference.bread.curvature import Bread, Optimum
from jaxreg.inference.coordinates import lengths, square_root
from jaxreg.inference.covariance import Covariance, NoErrorsError
from jaxreg.inference.meat import clusters, dependence, robust
from jaxreg.inference.meat.cluster_support import ClusteredDesign, shared_variance
from jaxreg.inference.meat.dependence import Clusters, Dependence, Series
from jaxreg.inference.meat.scores import ScoreSums
from jaxreg.inference.meat.windows import LaggedProducts
from jaxreg.inference.reference import Support
from jaxreg.rows import Block, sparse_safe

ALONE = 1 - 1e-9
"""A row of this leverage has a parameter to itself, and no residual."""
_NO_SPARE_ROWS = 1e-6
_ROUNDING = 1e-6
"""Scores that cancel leave the solver's tolerance. An error this far below the pooled one is only that."""
_MANY_SPANS = 2000
_AMPLE_DOF, _AMPLY_RETAINED = 100, 0.98
"""Beyond each, an interval is within about 1% of the conventional one."""
_LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


class _Related(NamedTuple):
    """What is found where rows are not independent. All but the meat is as in `Covariance`."""

    meat: np.ndarray
    label: str
    dof: float | None
    """None for that of independent rows."""
    n_groups: int | None
    support: Support | None


def covariance(optimum: Optimum, kind: str, related: Dependence | None, for_tests: bool = True) -> Covariance:
    """`related` is None for independent rows. Unless it is `for_tests`, the support may be left out."""
    optimum.check_targets()
    is_dispersion_known = optimum.is_dispersion_known
    support, n_groups, dof, label = None, None, None, kind
    if kind == "classical":
        bread = optimum.expected
        meat = bread.hessian * (1 if is_dispersion_known else bread.dispersion)
    elif kind == "sandwich":
        bread, meat, support = robust.sandwich(optimum)
        label = "sandwich (HC2, Bell-McCaffrey)"
    elif related is None:
        bread, meat = optimum.observed, _by_row(optimum, kind)
    elif isinstance(related, Series):
        bread, (meat, label, dof, n_groups, support) = optimum.observed, _by_time(optimum, related, for_tests)
    else:
        bread, (meat, label, dof, n_groups, support) = optimum.observed, _by_ways(optimum, related, for_tests)
    if bread.residual_dof <= _NO_SPARE_ROWS and not (is_dispersion_known and kind == "classical"):
        way_out = " kind='classical' takes the noise to be what the loss says." * is_dispersion_known
        raise NoErrorsError(
            f"The fit passes through every row, which leaves nothing to estimate the noise from.{way_out}"
        )
    if not np.isfinite(meat).all():
        raise NoErrorsError(f"The derivatives of {optimum.loss} loss are not finite at this fit.")
    if kind != "sandwich" and optimum.window is not None:
        label += ", kernel density"

    if dof is None:
        dof = np.inf if is_dispersion_known and kind != "sandwich" else bread.residual_dof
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
            leverage = weights * curvatures * np.einsum("ij,ij->i", z, z) + optimum.absorbed_leverage(block)
            alone = leverage > ALONE
            factors /= np.where(alone, 1, 1 - leverage) ** power
        squares = optimum.slope_variances(slopes) * factors
        if alone.any():
            # Such a row's own estimate would be 0 / 0, so it gets the variance of the others.
            squares[alone] = bread.dispersion * weights[alone] * curvatures[alone]
        return ScoreSums.of(bread, block, factors, slopes, squares)

    is_sparse_safe = optimum.is_sparse_safe and not power
    meat = optimum.rows.reduce(sparse_safe(sums) if is_sparse_safe else sums).meat(bread)
    return meat * np.divide(optimum.n_counted, bread.residual_dof) if kind == "HC1" else meat


def _by_ways(optimum: Optimum, related: Clusters, for_tests: bool) -> _Related:
    bread, is_clipped = optimum.observed, False
    meats, supports, counts = zip(
        *(_by_cluster(optimum, codes, for_tests, related.factor) for codes in related.ways), strict=True
    )
    meat, meat_of = np.sum(meats, axis=0), partial(_within_lags, optimum)
    if len(related.ways) > 1:
        meat += related.overlap_meat(meat_of, optimum.n_rows, np.float64(bread.residual_dof))
        if is_clipped := dependence.is_indefinite(meat):
            meat = dependence.without_negative_eigenvalues(meat, optimum.to_outer(bread.whitened.basis))
    support = Support.of_ways(supports) if for_tests else None
    return _Related(
        meat, dependence.clustered_label(counts, is_clipped), min(counts) - 1, min(counts), support
    )


def _by_time(optimum: Optimum, series: Series, for_tests: bool) -> _Related:
    meat, residual_dof = _within_lags(optimum, series.times, series.lags)[0], optimum.observed.residual_dof
    support = _support_in_time(optimum, series) if for_tests else None
    return _Related(meat, series.label, series.dof(optimum.n_rows, residual_dof), series.n_groups, support)


def _support_in_time(optimum: Optimum, series: Series) -> Support:
    """The meat is the mean, over all shifts of spans of `lags + 1` times, of that with them for clusters."""

    def of_spans(count: int) -> Support:
        support = _by_cluster(optimum, series.times * count // series.n_times, True, factor=1.0)[1]
        assert support is not None
        return replace(support, dof=support.dof * dependence.OVERLAP_GAIN)

    count = max(round(series.n_times / (series.lags + 1)), 2)
    if count > _MANY_SPANS:
        # Longer spans give less support, so where theirs is ample, that of the many need not be found.
        support = of_spans(_MANY_SPANS)
        if np.all((support.dof > _AMPLE_DOF) & (support.retained > _AMPLY_RETAINED)):
            return support
    return of_spans(count)


def _within_lags(optimum: Optimum, codes: np.ndarray, lags: int = 0) -> tuple[np.ndarray, int]:
    """The meat, with no correction, and the number of codes."""
    rows_below = np.bincount(codes + 1).cumsum()

    def products(block: Block) -> LaggedProducts:
        own = codes[positions(block)]
        return LaggedProducts.of(own, _cluster_sums(optimum, block, own), lags, rows_below)

    return optimum.short_rows.reduce(products, merge=LaggedProducts.merge).total(lags)


def _by_cluster(
    optimum: Optimum, codes: np.ndarray, for_tests: bool, factor: float | None = None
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

    def beside(block: Block, z: np.ndarray, slopes: np.ndarray, curvatures: Any) -> list[clusters.Weighted]:
        moments = np.column_stack([slopes[0], optimum.case_weights(block) * slopes[0] ** 2])
        return [(block.weights, moments), *design.tables(z, information(block, curvatures))]

    def sums(block: Block) -> clusters.Totals:
        return _cluster_sums(optimum, block, codes[positions(block)], beside if for_tests else None)

    groups, found = clusters.sums(optimum.rows.reduce(sums, merge=clusters.merge))
    scores, others = np.split(found, [bread.whitened.basis.shape[1]], axis=1)
    factor = factor or clusters.correction(len(scores), optimum.n_rows, np.float64(bread.residual_dof))
    support = None
    if for_tests:
        moments, design_sums = np.split(others, [2], axis=1)
        shared = 0.0 if is_vector else shared_variance(design_sums, *moments.T)
        support = design.support(groups, design_sums, factor, shared).taken(optimum.problem.places)
    return scores.T @ scores * factor, support, len(scores)


def _cluster_sums(
    optimum: Optimum,
    block: Block,
    codes: np.ndarray,
    beside: Callable[..., list[clusters.Weighted]] | None = None,
) -> clusters.Totals:
    """In one block, the clusters' summed scores, and then their sums of the tables that `beside` gives."""
    bread, is_vector = optimum.observed, optimum.loss.is_vector
    whitened = bread.whitened.each if is_vector else bread.whitened
    (slopes, curvatures), z = optimum.derivatives(block), whitened.rows(block)
    slopes = np.atleast_2d(slopes)
    tables = [(block.weights * each, z) for each in slopes]
    if beside is not None:
        tables += beside(block, z, slopes, curvatures)
    [(groups, sums)] = clusters.totals(codes, *tables)
    if is_vector:
        scores, others = np.split(sums, [len(slopes) * z.shape[1]], axis=1)
        sums = np.hstack([scores @ bread.whitened.mixing, others])
    if bread.drift.any():
        weights = np.bincount(np.searchsorted(groups, codes), block.weights)
        sums[:, : len(bread.drift)] += np.outer(weights, bread.drift)
    return [(groups, sums)]
