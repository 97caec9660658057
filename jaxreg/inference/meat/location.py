"""Each row's expected curvature and squared slope, under a loss that is a function of the residual.

A robust loss bends only near the fit, and the fit seeks out the rows that lie there. So the curvature of a
few rows, or of noisy ones, says little and is too large. It is drawn toward what a location-scale model
expects: residuals of one shape, whose size is log-linear in the columns (Harvey, 1976).
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from jaxreg.design.standardization import Standardization
from jaxreg.inference import families
from jaxreg.inference.bread import kinks
from jaxreg.inference.bread.curvature import Optimum
from jaxreg.inference.coordinates import Whitened
from jaxreg.losses import Loss
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.rows import Block, sparse_safe

_PRIOR_ROWS = 8
"""The model counts as much as this many rows inside the bend."""
_SCORING_LIMITS = ((-1.5, np.inf), (-0.3, 1.6), (-0.3, 1.6))
"""How far from its expected value a row's log size counts, in each round. The first must reach any size.
After it, neither an outlier nor a row that the fit has drawn in counts for much."""
_NORMAL_POINTS = 512
"""Enough normal quantiles that dozens lie inside the bend of a loss in noise ten times as wide."""
_LOG_SIZES = np.linspace(-6, 12, 37)
"""Where the expectations are tabulated: from far quieter than the typical row to far noisier."""
_TYPICAL = int(np.flatnonzero(_LOG_SIZES == 0)[0])
_LEAST = 1e-30
"""Relative to the largest, the expectation that stands in for zero or less, which has no logarithm."""
_WANDER = 4.0
"""In wide noise a redescending loss has next to no curvature, and yet its fit stays near the median that it
started from: within about this many typical residuals, which is the width of its bend."""


@dataclass(frozen=True)
class Spread:
    """A row's residual size, relative to the typical row's."""

    scaling: Standardization
    point: np.ndarray

    def log_sizes(self, block: Block) -> np.ndarray:
        return self.scaling.predict(block._replace(offset=None), self.point)

    def __call__(self, block: Block) -> np.ndarray:
        # A small size may be luck, and to trust it would narrow an interval.
        log_sizes = self.log_sizes(block)
        return np.exp(np.maximum(log_sizes, log_sizes / 2))

    @classmethod
    def of(cls, optimum: Optimum, sample: Block, nearest: float) -> "Spread":
        """An M-estimate by Fisher scoring, from the rows that lie further than `nearest` from the fit.

        `sample` holds some of those, to set the typical size.
        """
        columns = _unweighted_columns(optimum)
        whitened = Whitened.of(LinearProblem.of(columns, optimum.loss))
        typical = np.log(np.abs(optimum.residuals(sample))).mean()

        def log_ratios(block: Block, spread: Spread) -> np.ndarray:
            return np.log(np.abs(optimum.residuals(block))) - typical - spread.log_sizes(block)

        @sparse_safe
        def scores(block: Block, spread: Spread, limits: tuple[float, float], center: float) -> np.ndarray:
            clipped = np.clip(log_ratios(block, spread), *limits) - center
            off_fit = np.abs(optimum.residuals(block)) > nearest
            return whitened.sums(block, optimum.cases(block) * np.where(off_fit, clipped, 0))

        spread = cls(columns.scaling, np.zeros(optimum.problem.size))
        for limits in _SCORING_LIMITS:
            sampled = log_ratios(sample, spread)
            clipped = np.clip(sampled, *limits)
            score = optimum.rows.reduce(scores, spread, limits, clipped.mean()) / columns.weight
            # The score's derivative is the share of rows within the limits. No step is more than doubled.
            derivative = max(np.mean(clipped == sampled), 0.5)
            spread = cls(columns.scaling, spread.point + whitened.basis @ score / derivative)
        return spread


class Expectations(NamedTuple):
    curvature: np.ndarray
    squared_slope: np.ndarray
    carrying: np.ndarray
    """The squared mean curvature over its mean square: about the share of rows inside the bend."""


@dataclass(frozen=True)
class LocationScale:
    optimum: Optimum
    spread: Spread
    width: float
    """Half of the secants' span for a row of typical size."""
    nearest: float
    """A row whose residual is no larger lies on the fit."""
    table: Expectations
    """At `_LOG_SIZES`."""
    tail: float
    """The deviation of the normal noise whose 95% interval holds 95% of the residuals of typical size."""

    @classmethod
    def of(cls, optimum: Optimum) -> "LocationScale | None":
        """None where the loss is no function of the residual, or the fit is perfect."""
        loss = optimum.loss
        if optimum.distribution:
            return None
        sample = optimum.sample()
        predictions = optimum.predictions(sample)
        residuals, rounding = sample.y - predictions, optimum.rounding(sample.y - predictions)
        rank = optimum.n_fitted
        if optimum.is_kinked:
            kinks.refuse_without_density(loss, predictions, sample.y, rank, optimum.n_rows, rounding)
        elif not (families.is_robust(loss) or kinks.follows_residual(loss, predictions, sample.y)):
            return None
        nearest = kinks.nearest(np.abs(residuals), rank, optimum.n_rows, rounding)
        off_fit = np.abs(residuals) > nearest
        if not off_fit.any():
            return None
        sample = sample.take(np.flatnonzero(off_fit))
        spread = Spread.of(optimum, sample, nearest)
        shape = residuals[off_fit] / np.exp(spread.log_sizes(sample))
        width = kinks.half_width(np.abs(shape), kinks.window_share(loss, residuals, optimum.n_rows))
        tail = np.quantile(np.abs(shape), 0.95) / NormalDist().inv_cdf(0.975)
        return cls(optimum, spread, width, nearest, _tabulated(loss, shape, width), tail)

    def expected(self, block: Block) -> Expectations:
        sizes, table = self.spread(block), self.table
        found = Expectations(*(np.exp(np.interp(np.log(sizes), _LOG_SIZES, np.log(part))) for part in table))
        if self.optimum.loss.family.convex:
            return found
        # A row's share of a variance is its squared slope over its squared curvature, times its leverage.
        typical = table.squared_slope[_TYPICAL] / table.curvature[_TYPICAL] ** 2
        most = typical * (sizes**2 + _WANDER**2 / self.optimum.design_leverage(block))
        return found._replace(curvature=np.maximum(found.curvature, np.sqrt(found.squared_slope / most)))

    def slopes(self, block: Block) -> np.ndarray:
        """Zero on the fit, where a kinked loss has two."""
        predictions = self.optimum.predictions(block)
        slopes = self.optimum.loss.slopes_at(predictions, block.y)
        return np.where(np.abs(block.y - predictions) > self.nearest, slopes, 0)

    def curvatures(self, block: Block) -> np.ndarray:
        """Each row's secant, drawn toward its expectation where few rows like it lie inside the bend."""
        optimum, expected = self.optimum, self.expected(block)
        predictions, widths = optimum.predictions(block), self.width * self.spread(block)
        secants = kinks.slope_changes(optimum.loss, predictions, block.y, widths) / (2 * widths)
        trust = expected.carrying / (expected.carrying + _PRIOR_ROWS * optimum.design_leverage(block))
        trust *= np.abs(block.y - predictions) > self.nearest
        return expected.curvature + trust * (secants - expected.curvature)


def _unweighted_columns(optimum: Optimum) -> Columns:
    """A weight says how much a row counts, and nothing of how well it shows the noise."""
    problem = optimum.problem
    if problem.columns.statistics.lightest == problem.weight / problem.n_rows and optimum.frequencies is None:
        return problem.columns
    unweighted = sparse_safe(lambda block: block._replace(weight=optimum.cases(block)))
    columns = problem.columns
    return Columns(optimum.rows.map(unweighted, problem.rows.n_columns), columns.intercept, columns.full)


def _tabulated(loss: Loss, shape: np.ndarray, width: float) -> Expectations:
    """At each of `_LOG_SIZES`.

    The typical size has those of the residuals' own shape. How they change from there is taken from normal
    residuals, since few of the real ones would lie inside the bend once they were scaled up.
    """
    from scipy.special import ndtri

    normal = ndtri((np.arange(_NORMAL_POINTS) + 0.5) / _NORMAL_POINTS)
    normal *= np.median(np.abs(shape)) / ndtri(0.75)
    own = _expectations(loss, shape, width, np.ones(1))
    table = _expectations(loss, normal, width, np.exp(_LOG_SIZES))
    if not own.curvature > 0:
        # Under a redescending loss that is much narrower than the noise, chance can make it so.
        return table
    return Expectations(*(part / part[_TYPICAL] * anchor for part, anchor in zip(table, own, strict=True)))


def _expectations(loss: Loss, shape: np.ndarray, width: float, sizes: np.ndarray) -> Expectations:
    """Over residuals of this shape, at each of these sizes."""
    residuals = np.outer(sizes, shape)
    y, predictions, widths = residuals.ravel(), np.zeros(residuals.size), np.repeat(width * sizes, len(shape))
    secants = (kinks.slope_changes(loss, predictions, y, widths) / (2 * widths)).reshape(residuals.shape)
    slopes = loss.slopes_at(predictions, y).reshape(residuals.shape)
    curvature = secants.mean(axis=1)
    parts = curvature, np.mean(slopes**2, axis=1), curvature**2 / np.mean(secants**2, axis=1)
    return Expectations(*(np.fmax(part, _LEAST * np.nanmax(part)) for part in parts))
