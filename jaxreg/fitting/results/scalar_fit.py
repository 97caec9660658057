"""`Fit`: what `jaxreg.fit` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.fitting import metrics
from jaxreg.fitting.results.linear_fit import LinearFit
from jaxreg.fitting.results.post_estimation import PostEstimation
from jaxreg.fitting.results.smooths import Smooths
from jaxreg.inference import Figures, ScalarErrors
from jaxreg.inference.reports.markup import first_few


@dataclass(frozen=True, eq=False, repr=False)
class Fit(PostEstimation, ScalarErrors, Figures, Smooths, LinearFit):
    """A fitted linear model. Its numbers are NumPy float64.

    >>> import jaxreg
    >>> fit = jaxreg.fit([1, 2, 3], [3, 5, 7])
    >>> fit.intercept, fit.coef, fit.converged, fit.predict([10])
    (1.0, array([2.]), True, array([21.]))
    """

    params: np.ndarray
    """The intercept, where there is one, then `coef`."""

    @property
    def intercept(self) -> float:
        """Zero where none was fitted."""
        return float(self.params[0]) if self.has_intercept else 0.0

    def predict(self, X: Any, offset: Any = None, scale: str = "mean") -> np.ndarray:
        """Predictions on the target's scale, such as a probability, or with `scale="linear"` before the link.

        `X` is raw input, as `fit` took it. A frame's columns are matched by name, and `offset` may name one.
        A row in a cell that the fitted rows do not determine, such as an empty one, is refused.

        >>> import jaxreg
        >>> fit = jaxreg.fit({"a": [0, 1, 0], "b": [0, 0, 1]}, [0, 10, 1])
        >>> fit.predict({"b": [0], "a": [5]}).round(9)
        array([50.])
        """
        return metrics.on_scale(self.loss, self.linear(X, offset)[1], scale)

    def __repr__(self) -> str:
        shown = first_few(self.names, self.params)
        dropped = f" ({len(self.dropped)} dropped)" if self.dropped else ""
        return f"Fit({self.loss}, {self.n_rows} rows{dropped}, {self._state}: {shown})"
