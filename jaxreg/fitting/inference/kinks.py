"""The curvature of a loss with kinks, such as the quantile loss.

Row by row it is zero or infinite. Its expectation is the jump in slope times the density of the residuals at
the kink, which a secant over a narrow window estimates: the kernel sandwich of Powell (1991). A window of one
width would blur the quiet rows and miss the noisy ones, so its width follows the residuals' local size.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from jaxreg.fitting.inference.covariance import NoErrorsError
from jaxreg.losses import Loss
from jaxreg.problem.derivatives import row_slopes, row_terms

_PRIOR_ROWS = 2


@dataclass(frozen=True)
class Spread:
    """A linear guess at how large a row's residual is, relative to the average."""

    center: np.ndarray
    slopes: np.ndarray
    n_rows: int

    @classmethod
    def of(cls, z: np.ndarray, sizes: np.ndarray, n_rows: int) -> "Spread":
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
class Window:
    loss: Loss
    spread: Spread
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
    ) -> "Window":
        """From a sample of the rows. A residual below `rounding` is zero."""
        sizes, pinned = np.abs(y - predictions), round(z.shape[1] * len(y) / n_rows)
        below = np.mean(y < predictions) if loss.slopes is None else level(loss)
        share = 2 * _hall_sheather(float(np.clip(below, 0.5 / n_rows, 1 - 0.5 / n_rows)), n_rows)
        share, ties = min(max(share, 4 / len(y)), 0.9), np.sum(sizes <= rounding)
        if not (ties or follows_residual(loss, predictions, y)):
            raise NoErrorsError(
                f"The errors of {loss} loss depend on how many rows lie near its kinks, and that can be "
                "estimated only where the loss is a function of the residual. Use a bootstrap."
            )
        if ties - pinned > share / 2 * len(y) or max(ties, pinned) > len(y) - 2:
            raise NoErrorsError(
                "Too many rows lie exactly on the fit, as happens when the target takes few values, so the "
                f"residuals have no density there, and the errors of {loss} loss depend on it."
            )
        if loss.slopes is not None and n_rows * min(below, 1 - below) < 2:
            raise NoErrorsError(
                f"With {n_rows} rows, too few lie beyond this quantile to show how sure it is."
            )
        # The fit is drawn through one row per parameter, and those say nothing of the density.
        nearest = max(rounding, np.sort(sizes)[pinned - 1] * (1 + 1e-9) if pinned else 0)
        z, predictions, y, sizes = (part[sizes > nearest] for part in (z, predictions, y, sizes))
        spread = Spread.of(z, sizes, n_rows)
        width = np.quantile(sizes / spread(z), share) * (1 + 1e-9)
        return cls(
            loss, spread, width, share, _turns(loss, predictions, y, width * spread(z)).mean(), nearest
        )

    def slopes(self, predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
        """A row on a kink gets the mean of the two slopes."""
        return row_terms(self.loss, predictions, y, np.float64(2 * self.nearest))[1]

    def curvatures(
        self, z: np.ndarray, predictions: np.ndarray, y: np.ndarray, leverage: np.ndarray
    ) -> np.ndarray:
        """Each row's secant, drawn toward the pooled value where few rows are like it, as in a rare level."""
        widths = self.width * self.spread(z)
        trust = self.share / (self.share + _PRIOR_ROWS * leverage) * (np.abs(y - predictions) > self.nearest)
        turns = self.pooled + trust * (_turns(self.loss, predictions, y, widths) - self.pooled)
        return turns / (2 * widths)


def _turns(loss: Loss, predictions: np.ndarray, y: np.ndarray, widths: np.ndarray) -> np.ndarray:
    return row_slopes(loss, predictions + widths, y) - row_slopes(loss, predictions - widths, y)


def too_few(carriers: float, n_rows: int, size: int) -> bool:
    """Whether a curvature that rests on this many rows is in effect a kink, as is a narrow Huber loss's.

    The fit draws rows into so narrow a bend, which overstates the curvature, many times over at worst.
    """
    return carriers < min(20 + 10 * size, n_rows * _hall_sheather(0.5, n_rows))


def follows_residual(loss: Loss, predictions: np.ndarray, y: np.ndarray) -> bool:
    """Whether the slopes stay as they are when prediction and target move together."""
    slopes, moved = row_slopes(loss, predictions, y), row_slopes(loss, predictions - y, 0 * y)
    return bool(np.mean(np.isclose(slopes, moved, rtol=1e-6, atol=0)) > 0.8)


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
