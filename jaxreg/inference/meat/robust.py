"""The default sandwich, whose intervals hold at any leverage and under any weights.

It is HC2, tending to HC3 for rows of outsize weight, with Bell and McCaffrey's degrees of freedom. The fit
absorbs the share `leverage` of a row's noise, so no row is given less than that share of the pooled variance.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxreg.inference.bread.curvature import Bread, Optimum
from jaxreg.inference.bread.predictors import VectorOptimum
from jaxreg.inference.meat import leverage
from jaxreg.inference.meat.location import LocationScale
from jaxreg.inference.meat.scores import ScoreSums
from jaxreg.inference.reference import Support
from jaxreg.rows import Block

_POOLED_ROWS = 3
"""The curvature of this many rows or fewer that share a parameter is not trusted at all."""


class RowMoments(NamedTuple):
    slopes: np.ndarray
    curvatures: np.ndarray
    pooled: np.ndarray
    """The squared slope that the other rows lead one to expect."""
    cautious: np.ndarray
    """What stands in for an absorbed row's own: no less, whether or not weights are precisions."""


def sandwich(optimum: Optimum) -> tuple[Bread, np.ndarray, Support]:
    """The bread, the meat in its coordinates, and what the errors rest on."""
    if isinstance(optimum, VectorOptimum):
        return _of_several_predictors(optimum)
    model = None if optimum.n_absorbed else LocationScale.of(optimum)
    if model is None:
        bread, row_terms = optimum.observed, _likelihood_terms(optimum)
    else:
        bread, row_terms = optimum.bread_from(model.curvatures), _location_terms(model)
    whitened, mean_weight = bread.whitened, optimum.problem.weight / optimum.n_rows

    def sums(block: Block) -> tuple[ScoreSums, leverage.Concentration]:
        terms, cases = row_terms(block), optimum.cases(block)
        weights = block.weights / cases
        information = weights * np.maximum(terms.curvatures, 0)
        leverages = np.minimum(
            information * whitened.squared_lengths(block) + optimum.absorbed_leverage(block), 1
        )
        squares = optimum.slope_variances(terms.slopes)
        factors = cases * weights**2
        # A quantile's slopes have a known variance, which needs no correction.
        if optimum.loss.slopes is None:
            shares = leverage.residual_share(leverages, weights / mean_weight)
            factors /= shares
            squares = np.maximum(squares, leverages * terms.pooled * shares)
        squares = np.where(leverage.is_absorbed(leverages), terms.cautious, squares)
        scores = ScoreSums.of(bread, block, factors, terms.slopes, factors * squares)
        return scores, leverage.Concentration.of(whitened, block, information, leverages, cases)

    scores, concentration = optimum.short_rows.reduce(whitened.sparingly(sums))
    return bread, scores.meat(bread), concentration.support(whitened, optimum.n_rows, is_corrected=True)


def _of_several_predictors(optimum: VectorOptimum) -> tuple[Bread, np.ndarray, Support]:
    """The leverages are those of least squares, which serve all predictors."""
    observed, each = optimum.observed, optimum.whitened
    bread = observed if optimum.loss.is_multinomial else _with_pooled_curvature(optimum)
    mean_weight = optimum.problem.weight / optimum.n_rows

    def sums(block: Block) -> tuple[ScoreSums, leverage.Concentration, np.ndarray, np.ndarray]:
        slopes, cases = optimum.derivatives(block)[0], optimum.cases(block)
        weights, leverages = block.weights / cases, np.minimum(optimum.design_leverage(block), 1)
        factors = cases * weights**2 / leverage.residual_share(leverages, weights / mean_weight)
        scores = ScoreSums.of(bread, block, factors, slopes, optimum.slope_variances(slopes) * factors)
        absorbed = each.products(block, cases * (weights * leverages) ** 2)
        return scores, optimum.concentration(block, leverages), (slopes * cases) @ slopes.T, absorbed

    scores, concentration, slope_squares, absorbed = optimum.rows.reduce(optimum.sparingly(sums))
    # The fit absorbs a row's noise by its leverage, and the pooled noise makes up that share of it.
    pooled = bread.whitened.finish_alike(slope_squares / observed.residual_dof, absorbed)
    support = concentration.support(each, optimum.n_rows, is_corrected=True)
    return bread, scores.meat(bread) + pooled, support.taken(optimum.problem.places)


def _with_pooled_curvature(optimum: VectorOptimum) -> Bread:
    """Each row's Hessian is drawn toward the mean, since the fit draws a lone row to where the loss bends."""
    coordinates, each = optimum.coordinates, optimum.whitened

    def sums(block: Block) -> tuple[np.ndarray, ...]:
        hessians = optimum.derivatives(block)[1]
        pooled = block.weights * np.minimum(_POOLED_ROWS * optimum.design_leverage(block), 1)
        own = coordinates.products(block, hessians * (block.weights - pooled))
        return own, each.products(block, pooled), (hessians * block.weights).total()

    own, gram, total = optimum.rows.reduce(optimum.sparingly(sums))
    hessian = coordinates.finish(own) + coordinates.finish_alike(total / optimum.problem.weight, gram)
    observed = optimum.observed
    return replace(optimum.bread(hessian, np.nan, observed.curvature), residual_dof=observed.residual_dof)


def _location_terms(model: LocationScale) -> Callable[[Block], RowMoments]:
    def terms(block: Block) -> RowMoments:
        expected = model.expected(block)
        # An absorbed row passes its noise on whole, tails and all, which the loss would otherwise cap.
        uncapped = (expected.curvature * model.tail * model.spread(block)) ** 2
        cautious = np.maximum(expected.squared_slope, uncapped)
        return RowMoments(model.slopes(block), expected.curvature, expected.squared_slope, cautious)

    return terms


def _likelihood_terms(optimum: Optimum) -> Callable[[Block], RowMoments]:
    """As in a likelihood, a slope's variance is taken to be proportional to its curvature."""

    def sums(block: Block) -> np.ndarray:
        (slopes, curvatures), cases = optimum.derivatives(block), optimum.cases(block)
        return np.array([block.weights @ slopes**2, cases @ slopes**2, cases @ np.abs(curvatures)])

    weighted, unweighted, curvature = optimum.rows.reduce(optimum.whitened.sparingly(sums))
    spare = optimum.observed.residual_dof / optimum.n_rows

    def terms(block: Block) -> RowMoments:
        slopes, curvatures = optimum.derivatives(block)
        relative = np.abs(curvatures) / (curvature * spare)
        pooled = relative * weighted / optimum.case_weights(block)
        return RowMoments(slopes, curvatures, pooled, np.maximum(pooled, relative * unweighted))

    return terms
