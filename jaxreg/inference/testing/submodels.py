"""The best fit under linear restrictions on the parameters, and how a rise in the loss is to be judged.

Points are `estimate + basis @ u`, in coordinates `u` where the total loss has the identity for its Hessian.
They leave out whatever the fit's own constraints forbid and its rows cannot tell apart.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxreg.errors import ConvergenceWarning, warn
from jaxreg.inference.bread.curvature import Optimum
from jaxreg.inference.covariance import NoErrorsError
from jaxreg.inference.estimates import Estimates
from jaxreg.inference.reference import Reference
from jaxreg.inference.testing.likelihood_ratio import (
    LikelihoodRatioTest,
    chi_squared_test,
    f_test,
    scaled_test,
)
from jaxreg.inference.testing.profiles import profile_interval, warn_of_failed_refit
from jaxreg.objectives import Evaluation
from jaxreg.objectives.start import trust_radius
from jaxreg.solvers.base import CONVERGED
from jaxreg.solvers.drivers import drive
from jaxreg.solvers.newton_step import FIRST_RADIUS, NewtonMethod, default_tolerance, is_finite

_INDEPENDENT = 1e-8  # The cosine between a restriction and the directions that it bears on.
_ZERO = 1e-6  # Relative to the point. Constraints are met more closely.
_MOST_STEPS = 200


class Restriction(NamedTuple):
    """`axes' u = distances`."""

    axes: np.ndarray
    """Orthonormal columns."""
    distances: np.ndarray


@dataclass(frozen=True)
class Submodels:
    """Call its methods inside `working`."""

    optimum: Optimum
    estimates: Estimates
    """Their covariance sets the scale of the tests."""

    @property
    def is_classical(self) -> bool:
        """Whether that covariance takes the loss for the targets' likelihood."""
        return self.estimates.covariance.label == "classical"

    @property
    def basis(self) -> np.ndarray:
        return self.optimum.observed.whitened.basis

    def zeros(self, chosen: np.ndarray) -> Restriction:
        """That these of the user's parameters be zero, as far as aliased columns cannot make up for it."""
        contrasts = self.estimates.standardized(np.equal.outer(chosen, np.arange(len(self.basis))) * 1.0)
        contrasts = np.linalg.qr(contrasts.T)[0]
        if (null := self.estimates.null).size:
            contrasts = contrasts @ _split(contrasts.T @ scipy.linalg.orth(null))[1]
        varying, fixed = _split(contrasts.T @ self._factors[0])
        point = self.optimum.point
        if np.linalg.norm(point @ contrasts @ fixed) > _ZERO * np.linalg.norm(point):
            raise NoErrorsError("This fit's constraints do not let every term be zero. Use wald_test.")
        contrasts = contrasts @ varying
        axes, triangle = np.linalg.qr(self.basis.T @ contrasts)
        return Restriction(axes, np.linalg.solve(triangle.T, -point @ contrasts))

    def rise(self, restriction: Restriction) -> float:
        """Of the total loss, from the fit to the best point that meets the restriction."""
        rise, _, converged = self._refit(restriction)
        if not converged:
            warn("A refit without some terms did not converge, so its test may be wrong.", ConvergenceWarning)
        return rise

    def test(self, rise: float, axes: np.ndarray) -> LikelihoodRatioTest:
        """Of a smaller model that lacks the directions `axes`, and whose total loss is higher by `rise`."""
        statistic, dof = 2 * max(rise, 0.0), axes.shape[1]
        if self._dispersion is None:
            test = chi_squared_test(statistic, dof)
        else:
            test = f_test(float(statistic / self._dispersion / dof), dof, self.optimum.expected.residual_dof)
        if self.is_classical:
            return test
        variances, reference = self._variances(axes)
        return scaled_test(test, variances / (self._dispersion or 1), reference)

    def interval(self, j: int, name: str, level: float) -> tuple[float, float]:
        """The profile interval of one of the user's parameters."""
        estimate, error = self.estimates.params[j], self.estimates.errors[j]
        critical = np.broadcast_to(self.estimates.reference.critical(level), self.estimates.params.shape)[j]
        if not error * critical > 0 or self.optimum.loss.is_squared:
            return estimate - error * critical, estimate + error * critical
        gradient = self.estimates.standardized(np.eye(1, len(self.basis), j))[0] @ self.basis
        unit = scipy.linalg.norm(gradient)  # The error that the curvature alone implies.
        scale = (self._dispersion or 1) if self.is_classical else (error / unit) ** 2
        reached = {0.0: (np.zeros(len(gradient)), True)}

        def nearest(value: float) -> tuple[np.ndarray, bool]:
            return reached[min(reached, key=lambda known: abs(known - (value - estimate)))]

        def profile(value: float) -> float:
            held = Restriction(gradient[:, None] / unit, np.array([value - estimate]) / unit)
            rise, point, converged = self._refit(held, nearest(value)[0])
            if np.isfinite(rise):
                reached[value - estimate] = point, converged
            return rise / scale

        ends = profile_interval(profile, estimate, error, (-np.inf, np.inf), critical)
        if not all(nearest(end)[1] for end in ends if np.isfinite(end)):
            warn_of_failed_refit(name)
        return ends

    @property
    def _dispersion(self) -> float | None:
        """Where it is estimated. A loss of the user's own is taken for a whole negative log-likelihood."""
        if self.optimum.is_dispersion_known or self.optimum.distribution is None:
            return None
        return np.float64(self.optimum.expected.dispersion)

    @cached_property
    def _least(self) -> float:
        """The mean loss at the fit. This pass also shows if the rows have changed since."""
        checked = replace(self.optimum.problem, rows=self.optimum.rows)
        return checked.evaluate(self.optimum.point, hessian=False).value

    @cached_property
    def _factors(self) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.qr(self.basis)

    def _variances(self, axes: np.ndarray) -> tuple[np.ndarray, Reference]:
        """The variances along the principal ones of these axes, which the loss takes to be 1."""
        orthonormal, triangle = self._factors
        contrasts = (orthonormal @ scipy.linalg.solve_triangular(triangle, axes, trans="T")).T
        covariance = self.estimates.covariance
        spreads = np.linalg.svd(contrasts @ covariance.root, compute_uv=False)
        return np.pad(spreads**2, (0, len(contrasts) - len(spreads))), covariance.reference(contrasts)

    def _refit(self, held: Restriction, near: np.ndarray | None = None) -> tuple[float, np.ndarray, bool]:
        """The least rise, the `u` that has it, and whether Newton's method converged. It starts `near`."""
        origin, free = held.axes @ held.distances, scipy.linalg.null_space(held.axes.T)
        if self.optimum.loss.is_squared:
            return float(origin @ origin / 2), origin, True
        problem, directions, least = self.optimum.problem, self.basis @ free, self._least
        center = self.optimum.point + self.basis @ origin

        def evaluate(moves: np.ndarray) -> Evaluation:
            at = problem.evaluate(center + directions @ moves)
            return at._replace(
                gradient=at.gradient @ directions, hessian=directions.T @ at.hessian @ directions
            )

        moves = np.zeros(free.shape[1]) if near is None else near @ free
        at = evaluate(moves)
        if not is_finite(at):
            return np.nan, origin, False
        converged = True
        if free.size:
            metric = directions.T @ problem.metric @ directions
            method = NewtonMethod(None, metric, default_tolerance(moves), bool(problem.loss.family.convex))
            first = method.init(moves, at, FIRST_RADIUS * trust_radius(problem, at))
            end = drive(method, evaluate, first, _MOST_STEPS)
            moves, at, converged = end.point, end.at, bool(end.status == CONVERGED)
        return float((at.value - least) * problem.weight), origin + free @ moves, converged


def _split(cosines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal combinations of the rows that are not zero, and those that are."""
    left, values, _ = np.linalg.svd(cosines)
    rank = np.count_nonzero(values > _INDEPENDENT)
    return left[:, :rank], left[:, rank:]
