"""The curvature of a loss with kinks, such as the quantile loss.

Row by row it is zero or infinite. Its expectation is the jump in slope times the density of the residuals at
the kink, which a secant over a narrow window estimates: the kernel sandwich of Powell (1991). A window of one
width would blur the quiet rows and miss the noisy ones, so its width follows the residuals' local size.
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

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
    rounding: float
    """A residual this small is zero."""

    @classmethod
    def of(
        cls, loss: Loss, z: np.ndarray, predictions: np.ndarray, y: np.ndarray, n_rows: int, rounding: float
    ) -> "Window | None":
        """From a sample of the rows. None where so many lie on the fit that the residuals have no density."""
        # The fit passes through one row per parameter by construction; those say nothing of the density.
        off = np.abs(y - predictions) > rounding
        z, predictions, y, ties = z[off], predictions[off], y[off], np.mean(~off) - z.shape[1] / n_rows
        if len(y) < 2:
            return None
        below = np.mean(y < predictions) if loss.slopes is None else _level(*loss.slopes)
        share = 2 * _hall_sheather(float(np.clip(below, 0.5 / n_rows, 1 - 0.5 / n_rows)), n_rows)
        share = min(max(share, 4 / len(y)), 0.9)
        if ties > share / 2:
            return None
        sizes = np.abs(y - predictions)
        spread = Spread.of(z, sizes, n_rows)
        width = np.quantile(sizes / spread(z), share) * (1 + 1e-9)
        return cls(
            loss, spread, width, share, _turns(loss, predictions, y, width * spread(z)).mean(), rounding
        )

    def slopes(self, predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
        """A row on a kink gets the mean of the two slopes."""
        return row_terms(self.loss, predictions, y, np.float64(2 * self.rounding))[1]

    def curvatures(
        self, z: np.ndarray, predictions: np.ndarray, y: np.ndarray, leverage: np.ndarray
    ) -> np.ndarray:
        """Each row's secant, drawn toward the pooled value where few rows are like it, as in a rare level."""
        widths = self.width * self.spread(z)
        trust = self.share / (self.share + _PRIOR_ROWS * leverage) * (np.abs(y - predictions) > self.rounding)
        turns = self.pooled + trust * (_turns(self.loss, predictions, y, widths) - self.pooled)
        return turns / (2 * widths)


def _turns(loss: Loss, predictions: np.ndarray, y: np.ndarray, widths: np.ndarray) -> np.ndarray:
    return row_slopes(loss, predictions + widths, y) - row_slopes(loss, predictions - widths, y)


def _level(left: float, right: float) -> float:
    return -left / (right - left)


def _hall_sheather(level: float, n_rows: int) -> float:
    """The half-width, in probability, that suits 95% intervals (Hall and Sheather, 1988)."""
    normal = NormalDist()
    z = normal.inv_cdf(level)
    return (normal.inv_cdf(0.975) ** 2 * 1.5 * normal.pdf(z) ** 2 / (2 * z**2 + 1) / n_rows) ** (1 / 3)
