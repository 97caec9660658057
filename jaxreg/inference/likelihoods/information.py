"""From a likelihood's information to covariances, allowing for constraints and for what is not identified.

Each parameter is measured in units of the error that it would have were all the others known. The information
then has a unit diagonal, and its thresholds are free of the user's units.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxreg.design.standardization import Standardization
from jaxreg.inference.coordinates import Span, lengths, square_root
from jaxreg.inference.covariance import Covariance, NoErrorsError
from jaxreg.inference.estimates import Estimates
from jaxreg.inference.likelihoods.active_set import ActiveSet, fixed_by, tangents
from jaxreg.inference.likelihoods.observed import Observed
from jaxreg.inference.meat import clusters, windows
from jaxreg.inference.meat.dependence import (
    Clusters,
    Dependence,
    Series,
    clustered_label,
    is_indefinite,
    without_negative_eigenvalues,
)
from jaxreg.inference.reference import LEAST_RETAINED, Support

_ROUNDING = 1e-14  # For each parameter: a smaller eigenvalue is lost among the entries' last digits.
_NOISE_MARGIN = 100  # The noise in an eigenvalue is known only roughly.
_MOST_NOISE = 1e-6  # However loose the solver was, a larger eigenvalue is real.
_INVOLVED = 1e-6  # A smaller part in a unit null vector is the error of that vector.
_FIRM = 3.0
"""A limit is firm if the estimate would pass it by this many errors. Other samples would then meet it too."""
_CANCELLED = 1e-6  # Scores of unit variance that sum to less along a direction are the solver's tolerance.


class _Inverse(NamedTuple):
    """Of the information, on the directions that keep some constraints."""

    root: np.ndarray
    null: np.ndarray
    """The directions without curvature, as orthonormal columns."""
    is_peak: bool
    """False if the log-likelihood curves upward, or rises without curving, along one of them."""


@dataclass(frozen=True)
class Information:
    point: np.ndarray
    units: np.ndarray
    root: np.ndarray
    """`root @ root.T` is the classical covariance, in those units."""
    null: np.ndarray
    """The directions that are not identified, as columns."""
    on_limit: np.ndarray
    n_free: int
    """The number of independent parameters. Those on a limit were estimated too, and count."""

    @classmethod
    def of(cls, point: np.ndarray, observed: Observed, active: ActiveSet) -> "Information":
        diagonal = abs(observed.hessian.diagonal())
        is_curved = (diagonal > 0) & (diagonal < np.inf)
        units = np.where(is_curved, diagonal**-0.5, np.maximum(abs(point), 1))
        equal, limits = (rows * units for rows in active)
        scaled = _Scaled.of(observed, units, np.vstack([equal, limits]))

        # An estimate that only touches a limit is off it in other samples, and that moves the others too.
        is_held = np.ones(len(limits), bool)
        for row, limit in enumerate(limits):
            others = is_held & (np.arange(len(limits)) != row)
            if scaled.is_loose(limit, np.vstack([equal, limits[others]])):
                is_held = others

        root, null, _ = scaled.inverse(np.vstack([equal, limits[is_held]]))
        n_free = tangents(equal).shape[1] - null.shape[1]
        return cls(point, units, root * ~active.is_fixed[:, None], null, active.on_limit, n_free)

    @property
    def unidentified(self) -> np.ndarray:
        """For each parameter, whether other values of it fit as well."""
        return lengths(self.null) > 0

    @property
    def rough_errors(self) -> np.ndarray:
        """A step of about a standard error for every parameter, even for one that has none."""
        sizes = lengths(self.root)
        return self.units * np.where(sizes > 0, sizes, 1)

    def confirmed_by(self, scores: np.ndarray) -> "Information":
        """With any direction in which no row's density changes counted as not identified.

        Where two components of a mixture coincide, the Hessian alone would tell their parameters apart.
        """
        _, spreads, axes = np.linalg.svd(self._whitened(scores), full_matrices=False)
        unseen = np.linalg.qr(self.root @ axes[spreads <= _CANCELLED].T)[0]
        return replace(self, null=np.hstack([self.null, _without_rounding(unseen)]))

    def classical(self, label: str) -> Estimates:
        return self._estimates(self.root, label, np.inf)

    def sandwich(self, scores: np.ndarray, kind: str, related: Dependence | None) -> Estimates:
        """From the rows' gradients (White, 1982), or from their sums where rows are `related`."""
        n_rows, spare_rows = len(scores), len(scores) - self.root.shape[1]
        if spare_rows < 1:
            raise NoErrorsError("There are no more rows than parameters, so there is no spread to measure.")
        whitened = self._whitened(scores)

        def summed(codes: np.ndarray) -> np.ndarray:
            return clusters.sums(clusters.totals(codes, (np.ones(n_rows), whitened)))[1]

        def meat_of(codes: np.ndarray) -> tuple[np.ndarray, int]:
            sums = summed(codes)
            return sums.T @ sums, len(sums)

        label, dof, n_groups, support = kind, np.inf, None, None
        if isinstance(related, Clusters):
            parts = [summed(codes) for codes in related.ways]
            meat = sum(clusters.meat(part, n_rows, spare_rows) for part in parts)
            meat += related.overlap_meat(meat_of, n_rows, spare_rows)
            if is_clipped := is_indefinite(meat):
                meat = without_negative_eigenvalues(meat, self.units[:, None] * self.root)
            n_groups = min(map(len, parts))
            label, dof = clustered_label([len(part) for part in parts], is_clipped), n_groups - 1
        elif isinstance(related, Series):
            parts, label = [summed(related.times)], related.label
            meat = windows.meat(np.arange(related.n_times), parts[0], related.lags)
            n_groups, support = related.n_groups, related.support_of_mean(len(self.root))
            dof = related.dof(n_rows, spare_rows) or np.inf
        else:
            parts, meat = [whitened], whitened.T @ whitened * (n_rows / spare_rows if kind == "HC1" else 1)
        is_unmeasured = np.any([self._is_unmeasured(part) for part in parts], axis=0)
        return self._estimates(self.root @ square_root(meat), label, dof, n_groups, is_unmeasured, support)

    def _is_unmeasured(self, scores: np.ndarray) -> np.ndarray:
        """The scores of a parameter that rests on one row or cluster cancel, and hide its variance."""
        _, spreads, axes = np.linalg.svd(scores, full_matrices=False)
        shown = lengths(self.root @ axes[spreads > _CANCELLED].T) ** 2
        return shown < LEAST_RETAINED * lengths(self.root) ** 2

    def _whitened(self, scores: np.ndarray) -> np.ndarray:
        """Where the information is the identity. They are centred, since on a limit their sum is not zero."""
        return (scores - scores.mean(axis=0)) * self.units @ self.root

    def _estimates(
        self,
        root: np.ndarray,
        label: str,
        dof: float,
        n_groups: int | None = None,
        is_unmeasured: np.ndarray | bool = False,
        support: Support | None = None,
    ) -> Estimates:
        scaling = Standardization(np.zeros_like(self.units), 1 / self.units, False, False)
        withheld = tuple(np.flatnonzero(self.on_limit | is_unmeasured).tolist())
        # Without a column, a row of the root could not be marked as NaN.
        root = root if root.size else np.zeros((len(root), 1))
        covariance = Covariance(root, label, dof, dof, 1.0, n_groups, support, withheld)
        return Estimates(self.point, self.point, None, Span(scaling, self.null, _INVOLVED), covariance)


@dataclass(frozen=True)
class _Scaled:
    """The observed derivatives in units of the parameters' errors. `held` are rows of constraints to keep."""

    gradient: np.ndarray
    hessian: np.ndarray
    noise: float
    """Of the Hessian's entries."""
    drift: np.ndarray
    """How the Hessian changes over many times the distance that may be left to the exact maximum."""
    is_singular: np.ndarray
    """Whether a parameter's derivatives are not finite, as a square root's are at a bound of zero."""

    @classmethod
    def of(cls, observed: Observed, units: np.ndarray, held: np.ndarray) -> "_Scaled":
        is_singular = ~np.isfinite(observed.gradient + observed.hessian.diagonal())

        def scaled(matrix: np.ndarray) -> np.ndarray:
            return np.where(np.outer(~is_singular, ~is_singular), matrix * np.outer(units, units), 0)

        gradient, hessian = np.where(is_singular, 0, observed.gradient * units), scaled(observed.hessian)
        if np.any(is_singular & ~fixed_by(held)) or not np.isfinite(hessian).all():
            raise NoErrorsError("The log-likelihood's second derivatives are not finite at this fit.")

        # Beside a curved ridge, the curvature along it is not zero: it grows with the distance from it.
        curvatures, axes = _principal_axes(hessian, held)
        is_sure, drift = curvatures > _MOST_NOISE, np.zeros_like(hessian)
        if not is_sure.all():
            step = -axes[:, is_sure] @ (gradient @ axes[:, is_sure] / curvatures[is_sure])
            drift = scaled(observed.hessian_after(_NOISE_MARGIN * step * units)) - hessian
        return cls(gradient, hessian, abs(scaled(observed.asymmetry)).max(), drift, is_singular)

    def inverse(self, held: np.ndarray) -> _Inverse:
        curvatures, axes = _principal_axes(self.hessian, held)
        off_ridge = np.fmin(abs(np.sum(axes * (self.drift @ axes), axis=0)), _MOST_NOISE)
        least = np.maximum(off_ridge, max(_ROUNDING * len(self.hessian), _NOISE_MARGIN * self.noise))
        is_flat = curvatures < least
        flat = axes[:, is_flat]
        is_peak = np.all(curvatures > -least) and np.all(abs(self.gradient @ flat) < _MOST_NOISE)
        null = _without_rounding(flat)
        return _Inverse(axes[:, ~is_flat] / np.sqrt(curvatures[~is_flat]), null, bool(is_peak))

    def is_loose(self, limit: np.ndarray, held: np.ndarray) -> bool:
        """Whether Newton's step, without this limit, would pass it by only a few standard errors."""
        if np.any(self.is_singular & ~fixed_by(held)):
            return False
        root, _, is_peak = self.inverse(held)
        along = limit @ root
        return is_peak and abs(along @ (self.gradient @ root)) <= _FIRM * np.linalg.norm(along)


def _without_rounding(null: np.ndarray) -> np.ndarray:
    """Orthonormal columns, with exact zeros for the parameters that have no part in them."""
    return null * (lengths(null) > _INVOLVED)[:, None]


def _principal_axes(hessian: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors within the directions that keep these constraints."""
    basis = tangents(held)
    curvatures, axes = np.linalg.eigh(basis.T @ hessian @ basis)
    return curvatures, basis @ axes
