"""The point under test, with its tolerances and the objective's quadratic model there."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from jaxreg.backend import EPS, Array, Product, Scalar, epsilon, namespace
from jaxreg.linalg.dense import cholesky_solve, cholesky_where
from jaxreg.objectives.rewriting import Response

NEAR_ZERO = 1e-4  # A parameter that has shrunk to this share of its size may be on its way to zero.
PROBE_STEPS = 10  # The quadratic model must hold over this many of the longest negligible Newton steps.
NOISE_SHARE = 1e-4  # Of a significant change: what noise may hide, a hundredth of a standard error.
# Eigenvalues of the Hessian, scaled to a unit diagonal.
WEAK_CURVATURE = EPS**0.4  # Below this, about 1e-6, a valley's bend can outweigh one.
LEAST_CURVATURE = 100 * EPS  # Below this one may be all rounding.
_MOST_EIGENVECTORS = 6


class Sample(NamedTuple):
    """An objective at one point."""

    value: Scalar
    gradient: Array
    rounding: Scalar
    """How far rounding may have moved the value."""
    product: Array = None
    """Of the Hessian with a vector, if one was given."""


class Oracle(Protocol):
    """What the test may ask of a curve's loss or of a user's function."""

    @property
    def bounds(self) -> tuple[Array, Array]: ...

    def sample(self, point: np.ndarray, vector: np.ndarray | None = None) -> Sample: ...

    def response(self, point: np.ndarray, direction: np.ndarray, generic: np.ndarray) -> Response: ...


@dataclass(frozen=True)
class Candidate:
    """A solver's answer."""

    oracle: Oracle
    point: Array
    at: Sample
    diagonal: Array
    """The sizes of the Hessian's diagonal entries, or estimates."""
    tolerance: Scalar
    """How far above the minimum the solver was allowed to stop."""
    significant: Array
    """A change of value that matters: for a curve, about that of a move by one standard error."""

    def squared_norm(self, vector: Array) -> Array:
        """In the metric of the Hessian's diagonal, and so in the units of the value."""
        return self.diagonal @ vector**2

    def project(self, point: np.ndarray) -> np.ndarray:
        return namespace(point).clip(point, *self.oracle.bounds)

    @cached_property
    def free(self) -> Array:
        """Which parameters no bound holds."""
        low, high = self.oracle.bounds
        held_low = (self.point <= low) & (self.at.gradient > 0)
        held_high = (self.point >= high) & (self.at.gradient < 0)
        return ~(held_low | held_high | (low == high))

    @cached_property
    def scales(self) -> np.ndarray:
        """The change in each parameter that has unit norm. One without curvature goes by its own size."""
        xp, curved = namespace(self.point), self.diagonal > 0
        whole = self.squared_norm(self.point) + abs(self.at.value)
        by_size = sizes(self.point) / xp.sqrt(xp.where(whole > 0, whole, 1))
        return xp.where(curved, 1 / xp.sqrt(xp.where(curved, self.diagonal, 1)), by_size)

    @property
    def floor(self) -> float:
        """Below this, values are too near underflow to compare."""
        return float(np.finfo(self.point.dtype).tiny) ** 0.75

    @cached_property
    def resolution(self) -> Scalar:
        """The change of value that comes from the last quarter of the parameters' digits."""
        return epsilon(self.point) ** 1.5 * self.squared_norm(self.point) + self.floor

    @cached_property
    def slack(self) -> Scalar:
        """A point that is lower by less than this is as good."""
        return self.tolerance + self.at.rounding + self.resolution

    def probe_radius(self, decrement: Scalar) -> Scalar:
        """The norm of a move over which the quadratic model must hold."""
        return PROBE_STEPS * (decrement + self.tolerance + self.resolution) ** 0.5


class SpectralModel(NamedTuple):
    """A quadratic model, split into directions of strong and of weak curvature."""

    times: Product
    """The Hessian's product with a vector."""
    newton_step: np.ndarray
    corrector: Product
    """From a gradient, Newton's step among the directions of strong curvature."""
    weakest: np.ndarray
    """Directions of least curvature, one to a row, with the least first."""
    inert: np.ndarray
    """Which free parameters have neither slope nor curvature."""

    @classmethod
    def of(cls, candidate: Candidate, hessian: np.ndarray) -> "SpectralModel":
        """From the eigenvectors of the free parameters' Hessian, scaled to a unit diagonal."""
        free, gradient = candidate.free, candidate.at.gradient
        scales = free * candidate.scales
        scaled = hessian * scales[:, None] * scales[None] + np.diag(~free * 1.0)
        values, vectors = np.linalg.eigh(np.nan_to_num(scaled, posinf=0, neginf=0))
        vectors = vectors * scales[:, None]
        strong_inverse = (values > WEAK_CURVATURE) / np.maximum(values, WEAK_CURVATURE)
        return cls(
            times=lambda vector: hessian @ vector,
            newton_step=-vectors @ (gradient @ vectors / np.maximum(abs(values), LEAST_CURVATURE)),
            corrector=lambda gradient: -vectors @ (strong_inverse * (gradient @ vectors)),
            weakest=vectors.T[:_MOST_EIGENVECTORS],
            inert=free & (gradient == 0) & ~hessian.any(axis=0),
        )

    def is_weak(self, candidate: Candidate, direction: np.ndarray) -> bool:
        return direction @ self.times(direction) <= WEAK_CURVATURE * candidate.squared_norm(direction)


def sizes(point: Array) -> Array:
    """Each parameter's magnitude. Zero has none of its own, so 1 stands for it."""
    return namespace(point).where(point == 0, 1, abs(point))


def whitener_where(hessian: np.ndarray, free: np.ndarray) -> np.ndarray:
    """`W` with `W hessian W' = I` among the `free` parameters; NaN unless that is positive definite."""
    root = cholesky_where(hessian, free)
    return root @ cholesky_solve(root, namespace(root).diag(free.astype(root.dtype)))
