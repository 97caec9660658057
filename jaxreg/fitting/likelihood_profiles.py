"""The profile of a user's likelihood: one parameter is held, and the others are fitted again."""

import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxreg.errors import ConvergenceWarning
from jaxreg.fitting.likelihood_setup import Likelihood
from jaxreg.fitting.limits import is_feasible
from jaxreg.fitting.minimize import minimize
from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.likelihood_ratio import tie


class _Refit(NamedTuple):
    point: np.ndarray
    log_likelihood: float
    converged: bool


@dataclass(frozen=True)
class LikelihoodProfile:
    """A `Profile`. Each refit starts from the nearest one so far."""

    likelihood: Likelihood
    point: np.ndarray
    log_likelihood: float
    """At the point, which is the maximum."""
    index: int
    """Of the parameter that is held, among the free ones."""
    refits: list[_Refit] = field(default_factory=list)

    def __call__(self, value: float) -> float:
        start = self.nearest(value).point.copy()
        start[self.index] = value
        refit = self._refit(start)
        if refit is None or not np.isfinite(refit.log_likelihood):
            return np.nan
        fall = self.log_likelihood - refit.log_likelihood
        if fall < -tie(self.log_likelihood):
            raise NoErrorsError(
                f"This fit is only a local maximum: the log-likelihood is {-fall:.3g} higher with "
                f"{self.likelihood.unknowns.names[self.index]!r} at {value:.6g}. Fit again from there."
            )
        self.refits.append(refit)
        return fall

    def nearest(self, value: float) -> _Refit:
        known = [_Refit(self.point, self.log_likelihood, True), *self.refits]
        return min(known, key=lambda refit: abs(refit.point[self.index] - value))

    def _refit(self, start: np.ndarray) -> _Refit | None:
        """None where the density is not finite at the start, or the constraints cannot be met."""
        posed = self.likelihood.posed
        if len(start) == 1:
            return _Refit(start, self.likelihood.total(start), True) if is_feasible(posed, start) else None
        refit = self._others_fitted(start)
        return refit if refit is not None and (refit.converged or is_feasible(posed, refit.point)) else None

    def _others_fitted(self, start: np.ndarray) -> _Refit | None:
        likelihood, unknowns = self.likelihood, self.likelihood.unknowns
        is_held = np.ones(len(unknowns.start), bool)
        is_held[np.delete(unknowns.free, self.index)] = False
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            try:
                found = minimize(
                    likelihood.negative,
                    unknowns.params(start),
                    likelihood.args,
                    bounds=(unknowns.params(unknowns.low, -np.inf), unknowns.params(unknowns.high, np.inf)),
                    fixed=unknowns.layout.structured(is_held),
                    constraints=likelihood.constraints,
                    has_aux=likelihood.has_aux,
                    progress=False,
                )
            except ValueError:
                return None
        return _Refit(unknowns.layout.flat(found.params)[unknowns.free], -found.value, found.converged)
