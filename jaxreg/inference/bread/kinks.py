"""The curvature of a loss with kinks, such as the quantile loss.

Row by row it is zero or infinite. Its expectation is the jump in slope times the density of the residuals at
the kink, which a secant over a narrow window estimates: the kernel sandwich of Powell (1991). A window of one
width would blur the quiet rows and miss the noisy ones, so its width follows the residuals' local size.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from jaxreg.inference.covariance import NoErrorsError
from jaxreg.losses import Loss

_PRIOR_ROWS = 2
"""The pooled curvature counts as much as this many rows inside the window."""
_FEW_IN_BEND, _FEW_PER_PARAMETER = 20, 10
"""The fit itself can draw about this many rows into a bend."""
_SAME_SLOPE, _MOST_ROWS = 1e-6, 0.8
"""A relative tolerance, and the share of rows that must meet it. Rounding moves a row across a kink."""
_PAST_ROUNDING = 1 + 1e-9
"""An edge that falls on a row must hold that row, however its residual is rounded."""


@dataclass(frozen=True)
class LinearSpread:
    """A linear guess at how large a row's residual is, relative to the average."""

    center: np.ndarray
    slopes: np.ndarray
    n_rows: int

    @classmethod
    def of(cls, z: np.ndarray, sizes: np.ndarray, n_rows: int) -> "LinearSpread":
        sizes, center = np.minimum(sizes, np.quantile(sizes, 0.95)), z.mean(axis=0)
        relative = sizes / sizes.mean() - 1
        slopes, _, rank, _ = np.linalg.lstsq(z - center, relative, rcond=1e-6)
        # Keep only what stands out from chance, as James and Stein's estimator does.
        explained, chance = np.sum(((z - center) @ slopes) ** 2), rank * relative.var()
        return cls(center, slopes * (1 - chance / explained) if explained > chance else 0 * slopes, n_rows)

    def __call__(self, z: np.ndarray) -> np.ndarray:
        # The guess for a row with fewer than about ten like it rests on too little.
        doubt = (10 * np.einsum("ij,ij->i", z, z) / self.n_rows) ** 2
        return np.maximum(1 + (z @ self.slopes - self.center @ self.slopes) / (1 + doubt), 0.1)


@dataclass(frozen=True)
class DensityWindow:
    loss: Loss
    spread: LinearSpread
    width: float
    """Half of the secants' span for a row of average spread, in the units of a prediction."""
    share: float
    """About which share of the rows lies inside."""
    pooled: float
    """The rows' mean change of slope across their windows."""
    nearest: float
    """A row whose residual is no larger lies on the fit."""

    @classmethod
    def of(
        cls, loss: Loss, z: np.ndarray, predictions: np.ndarray, y: np.ndarray, n_rows: int, rounding: float
    ) -> "DensityWindow":
        """From a sample of the rows. A residual below `rounding` is zero."""
        refuse_without_density(loss, predictions, y, z.shape[1], n_rows, rounding)
        sizes, share = np.abs(y - predictions), window_share(loss, y - predictions, n_rows)
        on_fit = nearest(sizes, z.shape[1], n_rows, rounding)
        z, predictions, y, sizes = (part[sizes > on_fit] for part in (z, predictions, y, sizes))
        spread = LinearSpread.of(z, sizes, n_rows)
        width = half_width(sizes / spread(z), share)
        pooled = slope_changes(loss, predictions, y, width * spread(z)).mean()
        return cls(loss, spread, width, share, pooled, on_fit)

    def slopes(self, predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
        """A row on a kink gets the mean of the two slopes."""
        return self.loss.derivatives(predictions, y, np.float64(2 * self.nearest))[1]

    def curvatures(
        self, z: np.ndarray, predictions: np.ndarray, y: np.ndarray, leverage: np.ndarray
    ) -> np.ndarray:
        """Each row's secant, drawn toward the pooled value where few rows are like it, as in a rare level."""
        widths = self.width * self.spread(z)
        trust = self.share / (self.share + _PRIOR_ROWS * leverage) * (np.abs(y - predictions) > self.nearest)
        changes = self.pooled + trust * (slope_changes(self.loss, predictions, y, widths) - self.pooled)
        return changes / (2 * widths)


def slope_changes(loss: Loss, predictions: np.ndarray, y: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Across each row's window."""
    return loss.slopes_at(predictions + widths, y) - loss.slopes_at(predictions - widths, y)


def window_share(loss: Loss, residuals: np.ndarray, n_rows: int) -> float:
    """The share of the rows that a window should hold, from the residuals of a sample."""
    below = np.mean(residuals < 0) if loss.slopes is None else level(loss)
    share = 2 * _hall_sheather(float(np.clip(below, 0.5 / n_rows, 1 - 0.5 / n_rows)), n_rows)
    return min(max(share, 4 / len(residuals)), 0.9)


def half_width(sizes: np.ndarray, share: float) -> float:
    """Of the window that holds this share of residuals of these sizes."""
    return np.quantile(sizes, share) * _PAST_ROUNDING


def nearest(sizes: np.ndarray, rank: int, n_rows: int, rounding: float) -> float:
    """The largest residual on the fit. It is drawn through one row per parameter, which shows no density."""
    pinned = _pinned(len(sizes), rank, n_rows)
    return max(rounding, np.sort(sizes)[pinned - 1] * _PAST_ROUNDING if pinned else 0)


def refuse_without_density(
    loss: Loss, predictions: np.ndarray, y: np.ndarray, rank: int, n_rows: int, rounding: float
) -> None:
    """Raise unless a sample's residuals can show their density at the kinks."""
    is_off_fit = np.abs(y - predictions) > rounding
    ties, pinned = np.sum(~is_off_fit), _pinned(len(y), rank, n_rows)
    # On the fit, rounding picks the slope. Hinge loss has such rows too, so they prove nothing.
    if is_off_fit.any() and not follows_residual(loss, predictions[is_off_fit], y[is_off_fit]):
        raise NoErrorsError(
            f"The errors of {loss} loss depend on how many rows lie near its kinks, and that can be "
            "estimated only where the loss is a function of the residual. Use a bootstrap."
        )
    half_window = window_share(loss, y - predictions, n_rows) / 2 * len(y)
    if ties - pinned > half_window or max(ties, pinned) > len(y) - 2:
        raise NoErrorsError(
            "Too many rows lie exactly on the fit, as happens when the target takes few values, so the "
            f"residuals have no density there, and the errors of {loss} loss depend on it."
        )
    if loss.slopes is not None and n_rows * min(level(loss), 1 - level(loss)) < 2:
        raise NoErrorsError(f"With {n_rows} rows, too few lie beyond this quantile to show how sure it is.")


def _pinned(n_sampled: int, rank: int, n_rows: int) -> int:
    """How many of a sample's rows the fit is drawn through."""
    return round(rank * n_sampled / n_rows)


def too_few(n_in_bend: float, n_rows: int, size: int) -> bool:
    """Whether a curvature that rests on this many rows is in effect a kink, as is a narrow Huber loss's.

    The fit draws rows into so narrow a bend, which overstates the curvature, many times over at worst.
    """
    return n_in_bend < min(_FEW_IN_BEND + _FEW_PER_PARAMETER * size, n_rows * _hall_sheather(0.5, n_rows))


def follows_residual(loss: Loss, predictions: np.ndarray, y: np.ndarray) -> bool:
    """Whether the slopes stay as they are when prediction and target move together."""
    slopes, moved = loss.slopes_at(predictions, y), loss.slopes_at(predictions - y, 0 * y)
    return bool(np.mean(np.isclose(slopes, moved, rtol=_SAME_SLOPE, atol=0)) > _MOST_ROWS)


def level(loss: Loss) -> float:
    """The quantile that a loss of two straight lines estimates."""
    assert loss.slopes is not None
    left, right = loss.slopes
    return -left / (right - left)


def _hall_sheather(level: float, n_rows: int) -> float:
    """The half-width, in probability, that suits 95% intervals (Hall and Sheather, 1988)."""
    normal = NormalDist()
    z = normal.inv_cdf(level)
    return (normal.inv_cdf(0.975) ** 2 * 1.5 * normal.pdf(z) ** 2 / (2 * z**2 + 1) / n_rows) ** (1 / 3)
