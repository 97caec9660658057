"""The curvature of a loss with kinks, such as the quantile loss.

Row by row it is zero or infinite. Its expectation is the jump in slope times the density of the residuals at
the kink, which a secant over a narrow window estimates: the kernel sandwich of Powell (1991).
"""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from jaxreg.losses import Loss
from jaxreg.problem.derivatives import row_terms

_PRIOR_ROWS = 2


@dataclass(frozen=True)
class Window:
    loss: Loss
    width: float
    """Half of the secants' span, in the units of a prediction."""
    share: float
    """About which share of the rows lies inside."""
    pooled: float
    """The mean curvature of all rows."""
    rounding: float
    """A residual this small is zero."""

    @classmethod
    def of(
        cls, loss: Loss, predictions: np.ndarray, y: np.ndarray, n_rows: int, rank: int, rounding: float
    ) -> "Window | None":
        """From a sample of the rows. None where so many lie on the fit that the residuals have no density."""
        # The fit passes through `rank` rows by construction, so they say nothing about the density.
        off = np.abs(y - predictions) > rounding
        predictions, y, ties = predictions[off], y[off], np.mean(~off) - rank / n_rows
        if len(y) < 2:
            return None
        below = np.mean(y < predictions) if loss.slopes is None else _level(*loss.slopes)
        share = min(2 * _hall_sheather(float(np.clip(below, 0.5 / n_rows, 1 - 0.5 / n_rows)), n_rows), 0.9)
        if ties > share / 2:
            return None
        width = np.quantile(np.abs(y - predictions), max(share, min(4 / len(y), 0.9))) * (1 + 1e-9)
        return cls(loss, width, share, row_terms(loss, predictions, y, width)[2].mean(), rounding)

    def slopes(self, predictions: np.ndarray, y: np.ndarray) -> np.ndarray:
        """A row on a kink gets the mean of the two slopes."""
        return row_terms(self.loss, predictions, y, np.float64(2 * self.rounding))[1]

    def curvatures(self, predictions: np.ndarray, y: np.ndarray, leverage: np.ndarray) -> np.ndarray:
        """Each row's secant, drawn toward the pooled value where few rows are like it, as in a rare level."""
        secants = row_terms(self.loss, predictions, y, np.float64(self.width))[2]
        trust = self.share / (self.share + _PRIOR_ROWS * leverage) * (np.abs(y - predictions) > self.rounding)
        return self.pooled + trust * (secants - self.pooled)


def _level(left: float, right: float) -> float:
    return -left / (right - left)


def _hall_sheather(level: float, n_rows: int) -> float:
    """The half-width, in probability, that suits 95% intervals (Hall and Sheather, 1988)."""
    normal = NormalDist()
    z = normal.inv_cdf(level)
    return (normal.inv_cdf(0.975) ** 2 * 1.5 * normal.pdf(z) ** 2 / (2 * z**2 + 1) / n_rows) ** (1 / 3)
