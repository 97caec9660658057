"""The reported parameters with one covariance: their errors, intervals and tests."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.design.reparam import PerPredictor, Reparam
from jaxreg.inference.coordinates import lengths
from jaxreg.inference.covariance import Covariance, NoErrorsError
from jaxreg.inference.reference import Reference
from jaxreg.inference.testing.hypotheses import UNMEASURED, WaldTest, wald


@dataclass(frozen=True)
class Estimates:
    """Those of several predictors lie end to end."""

    params: np.ndarray
    working_params: np.ndarray
    basis: np.ndarray | None
    """From `working_params` to `params`, where they differ."""
    span: Any
    """A `Span`, or a `RaggedSpan`."""
    covariance: Covariance
    n_predictors: int = 1
    """How many the span serves in turn. A ragged one serves the whole point at once."""

    @property
    def reparam(self) -> Reparam:
        """From standardised coordinates to `working_params`."""
        return PerPredictor(self.span.scaling, self.n_predictors)

    @cached_property
    def root(self) -> np.ndarray:
        """`root @ root.T` is the covariance of `params`. An aliased or unmeasured one's row is NaN."""
        root = self.reparam.to_outer(self.covariance.root.T).T.copy()
        root = root if self.basis is None else self.basis @ root
        root[list(self.covariance.unmeasured)] = np.nan
        if self.span.null.size:
            root[self.aliased] = np.nan
        return root

    @property
    def aliased(self) -> np.ndarray:
        if not self.span.null.size:
            return np.zeros(len(self.params), bool)
        return ~self._determined(self._contrasts)

    @cached_property
    def reference(self) -> Reference:
        """For each of `params`."""
        self.require_unbiased()
        if self.covariance.support is None and not self.covariance.components:
            return Reference(self.covariance.dof)
        return self.covariance.reference(self._contrasts)

    def require_unbiased(self) -> None:
        if self.covariance.is_biased:
            raise NoErrorsError(self.covariance.cause)

    @property
    def centers(self) -> np.ndarray:
        """Those of intervals and tests: `params`, less any bias that is corrected for."""
        if self.covariance.correction is None:
            return self.params
        move = self.reparam.to_outer(self.covariance.correction)
        return self.params + (move if self.basis is None else self.basis @ move)

    @property
    def errors(self) -> np.ndarray:
        return lengths(self.root)

    @property
    def ratios(self) -> np.ndarray:
        errors = self.errors
        is_fixed = (errors == 0) & errors.any()  # By a constraint, so there is nothing to test.
        with np.errstate(all="ignore"):
            return np.where(is_fixed, np.nan, self.centers / errors)

    @property
    def p_values(self) -> np.ndarray:
        return self.reference.p_values(self.ratios)

    def intervals(self, level: float) -> np.ndarray:
        return self.centers[:, None] + np.outer(self.errors * self.reference.critical(level), [-1, 1])

    def wald(self, matrix: np.ndarray, values: np.ndarray) -> WaldTest:
        """The test that `matrix @ params = values`."""
        self.require_unbiased()
        contrasts = self.standardized(matrix)
        if not self._determined(contrasts).all():
            raise NoErrorsError(
                "This hypothesis cannot be tested: it involves linearly dependent columns, whose "
                "coefficients the data does not determine one by one."
            )
        if set(np.flatnonzero(matrix.any(axis=0))) <= set(self.covariance.unmeasured):
            raise NoErrorsError(f"This hypothesis cannot be tested. {UNMEASURED}")
        point = self.reparam.to_inner(self.working_params)
        if self.covariance.correction is not None:
            point = point + self.covariance.correction
        return wald(contrasts, values, point, self.covariance, self.n_predictors > 1)

    def of_function(self, values: np.ndarray, jacobian: np.ndarray, are_working: bool = False) -> "Estimates":
        """By the delta method. The Jacobian is in `params`, or in `working_params` if they `are_working`."""
        is_measured = np.ones(len(self.params), bool)
        is_measured[list(self.covariance.unmeasured)] = False
        is_unmeasured = jacobian.any(axis=1) & ~jacobian[:, is_measured].any(axis=1)
        covariance = replace(self.covariance, unmeasured=tuple(np.flatnonzero(is_unmeasured).tolist()))
        basis = jacobian if are_working or self.basis is None else jacobian @ self.basis
        return replace(self, params=values, basis=basis, covariance=covariance)

    def without(self, withheld: np.ndarray) -> "Estimates":
        """With no errors for the parameters that this mask marks."""
        unmeasured = sorted({*self.covariance.unmeasured, *np.flatnonzero(withheld).tolist()})
        return replace(self, covariance=replace(self.covariance, unmeasured=tuple(unmeasured)))

    @property
    def null(self) -> np.ndarray:
        """The standardised directions that change no prediction, as columns."""
        span = self.span
        each = np.vstack([np.zeros((int(span.scaling.intercept), span.null.shape[1])), span.null])
        return np.kron(np.eye(self.n_predictors), each)

    def standardized(self, contrasts: np.ndarray) -> np.ndarray:
        """Rows that multiply `params`, as rows that multiply the standardised point."""
        return self.reparam.gradient_to_inner(contrasts if self.basis is None else contrasts @ self.basis)

    @property
    def _contrasts(self) -> np.ndarray:
        """Each of `params` as such a row. Functions may be far too many for a square matrix."""
        return self.reparam.gradient_to_inner(np.eye(len(self.params)) if self.basis is None else self.basis)

    def _determined(self, contrasts: np.ndarray) -> np.ndarray:
        parts = np.split(contrasts, self.n_predictors, axis=1)
        return np.all([self.span.determines(part) for part in parts], axis=0)
