"""The reported parameters with one covariance: their errors, intervals and tests."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxreg.fitting.inference.coordinates import Span, lengths
from jaxreg.fitting.inference.covariance import Covariance, NoErrorsError
from jaxreg.fitting.inference.hypotheses import WaldTest, wald


@dataclass(frozen=True)
class Estimates:
    params: np.ndarray
    working_params: np.ndarray
    basis: np.ndarray | None
    """From `working_params` to `params`, where they differ."""
    span: Span
    covariance: Covariance

    @cached_property
    def root(self) -> np.ndarray:
        """`root @ root.T` is the covariance of `params`. An aliased parameter's row is NaN."""
        root = self.span.frame.to_user(self.covariance.root.T).T
        root = root if self.basis is None else self.basis @ root
        if self.span.null.size:
            root[~self.span.determines(self._in_frame(np.eye(len(root))))] = np.nan
        return root

    @property
    def errors(self) -> np.ndarray:
        return lengths(self.root)

    @property
    def ratios(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.params / self.errors

    @property
    def p_values(self) -> np.ndarray:
        return self.covariance.p_values(self.ratios)

    def intervals(self, level: float) -> np.ndarray:
        return self.params[:, None] + np.outer(self.errors, [-1, 1]) * self.covariance.critical(level)

    def wald(self, matrix: np.ndarray, values: np.ndarray) -> WaldTest:
        """The test that `matrix @ params = values`."""
        contrasts = self._in_frame(matrix)
        if not self.span.determines(contrasts).all():
            raise NoErrorsError(
                "This hypothesis cannot be tested: it involves linearly dependent columns, whose "
                "coefficients the data does not determine one by one."
            )
        return wald(contrasts, values, self.span.frame.from_user(self.working_params), self.covariance)

    def _in_frame(self, contrasts: np.ndarray) -> np.ndarray:
        return self.span.frame.gradient_from_user(contrasts if self.basis is None else contrasts @ self.basis)
