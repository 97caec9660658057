"""What the optimality test reads of an objective, and its quadratic model at the point under test."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from jaxreg.backend import Array, epsilon, namespace
from jaxreg.objectives.rewriting import Response

VANISHED = 1e-4
"""A parameter that has shrunk to this share of its largest size may be on its way to zero."""
PROBE_STEPS = 10
"""The quadratic model must hold over this many of the longest Newton steps that count as negligible."""
NOISE_SHARE = 1e-4
"""Of a significant change: what an objective's own noise may hide. It is a hundredth of a standard error."""

_MOST_EIGENVECTORS = 6


class Sample(NamedTuple):
    """An objective at one point."""

    value: Array
    gradient: Array
    product: Array
    """Of the Hessian with the vector that was asked about."""
    rounding: Array
    """How far rounding may have moved the value."""


class Objective(Protocol):
    """A curve's loss or a user's function, on NumPy arrays."""

    @property
    def bounds(self) -> tuple[Array, Array]: ...

    def sample(self, point: Array, vector: Array) -> Sample: ...

    def response(self, point: Array, direction: Array, yardstick: Array) -> Response: ...


class Candidate(NamedTuple):
    """A solver's answer."""

    point: Array
    at: Sample
    diagonal: Array
    """The sizes of the Hessian's diagonal entries, or estimates. They scale the parameters."""
    tolerance: Array
    """How far above the minimum the solver was allowed to stop."""
    significant: Array
    """A change of value that matters: for a curve, about that of a move by one standard error."""

    def energy(self, vector: Array) -> Array:
        """The squared length of a vector of parameters, in units of the objective."""
        return self.diagonal @ vector**2

    def free(self, bounds: tuple[Array, Array]) -> Array:
        """Which parameters no bound holds."""
        point, gradient, (low, high) = self.point, self.at.gradient, bounds
        return ~((point <= low) & (gradient > 0) | (point >= high) & (gradient < 0) | (low == high))

    def vanished(self, start: Array) -> Array:
        """Which parameters are zero but for rounding."""
        small = abs(self.point) <= VANISHED * namespace(start).where(start == 0, 1, abs(start))
        return small & (self.diagonal * self.point**2 <= self.resolution)

    @property
    def floor(self) -> float:
        """Below this, values are too near underflow to compare."""
        return float(np.finfo(self.point.dtype).tiny) ** 0.75

    @property
    def resolution(self) -> Array:
        """The change of value that comes from the last quarter of the parameters' digits."""
        return epsilon(self.point) ** 1.5 * self.energy(self.point) + self.floor

    @property
    def slack(self) -> Array:
        """A point that is lower by less than this is as good."""
        return self.tolerance + self.at.rounding + self.resolution


class Model(NamedTuple):
    """A quadratic model, split into directions of strong and of weak curvature."""

    newton_step: Array
    weakest: Array
    """Directions of least curvature, one to a row, with the least first."""
    times: Callable[[Array], Array]
    """The Hessian's product with a vector."""
    corrector: Callable[[Array], Array]
    """From a gradient, Newton's step among the directions of strong curvature."""

    def is_weak(self, candidate: Candidate, direction: Array) -> Array:
        return direction @ self.times(direction) <= weak_curvature(direction) * candidate.energy(direction)


def dense_model(candidate: Candidate, hessian: Array, free: Array) -> Model:
    """From the eigenvectors of the Hessian of the `free` parameters, scaled to a unit diagonal."""
    point = candidate.point
    scales = free * parameter_scales(candidate)
    scaled = hessian * scales[:, None] * scales[None] + np.diag(~free * np.ones_like(point))
    values, vectors = np.linalg.eigh(np.nan_to_num(scaled, posinf=0, neginf=0))
    vectors = vectors * scales[:, None]
    slopes = candidate.at.gradient @ vectors
    newton_step = -vectors @ (slopes / np.maximum(abs(values), least_curvature(point)))
    strong_inverse = (values > weak_curvature(point)) / np.maximum(values, weak_curvature(point))
    return Model(
        newton_step,
        vectors.T[:_MOST_EIGENVECTORS],
        lambda vector: hessian @ vector,
        lambda gradient: -vectors @ (strong_inverse * (gradient @ vectors)),
    )


def parameter_scales(candidate: Candidate) -> Array:
    """The change in each parameter that has unit energy. One without curvature goes by its own size."""
    point, curved = candidate.point, candidate.diagonal > 0
    whole = candidate.energy(point) + abs(candidate.at.value)
    by_size = np.where(point == 0, 1, abs(point)) / np.sqrt(np.where(whole > 0, whole, 1))
    return np.where(curved, 1 / np.sqrt(np.where(curved, candidate.diagonal, 1)), by_size)


def weak_curvature(like: Array) -> float:
    """Below this eigenvalue of the scaled Hessian, a valley's bend can outweigh it. About 1e-6 in float64."""
    return epsilon(like) ** 0.4


def least_curvature(like: Array) -> float:
    """An eigenvalue of the scaled Hessian that is below this may be all rounding."""
    return 100 * epsilon(like)
