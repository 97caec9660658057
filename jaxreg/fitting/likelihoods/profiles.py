"""The profile of a user's likelihood: one parameter is held, and the others are fitted again."""

import warnings
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from jaxreg.errors import ConvergenceWarning
from jaxreg.fitting.functions.limits import is_feasible, whole_point
from jaxreg.fitting.functions.minimize import minimize_posed
from jaxreg.fitting.functions.setup import Posed
from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.testing.likelihood_ratio import tie
from jaxreg.penalties.l1_l2 import box_regularizer


class _Refit(NamedTuple):
    point: np.ndarray
    log_likelihood: float
    converged: bool


@dataclass(frozen=True)
class LikelihoodProfile:
    """A `Profile`. Each refit starts from the nearest one so far. Call it inside `working`."""

    posed: Posed
    """The negative log-likelihood, without a penalty."""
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
                f"{self.posed.unknowns.names[self.index]!r} at {value:.6g}. Fit again from there."
            )
        self.refits.append(refit)
        return fall

    def nearest(self, value: float) -> _Refit:
        known = [_Refit(self.point, self.log_likelihood, True), *self.refits]
        return min(known, key=lambda refit: abs(refit.point[self.index] - value))

    def _refit(self, start: np.ndarray) -> _Refit | None:
        """None where the density is not finite at the start, or the constraints cannot be met."""
        posed = self.posed
        free, whole = posed.unknowns.free, whole_point(posed, start)
        # Equal bounds hold the parameter, so the function is neither traced nor compiled again.
        is_held = np.arange(len(whole)) == free[self.index]
        box = box_regularizer(*(np.where(is_held, whole, side) for side in posed.box))
        unknowns, problem = replace(posed.unknowns, start=whole), posed.problem._replace(penalty=box)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            try:
                found = minimize_posed(replace(posed, unknowns=unknowns, problem=problem, aux=None), None)
            except ValueError:
                return None
        point = posed.layout.flat(found.params)[free]
        return (
            _Refit(point, -found.value, found.converged)
            if found.converged or is_feasible(posed, point)
            else None
        )
