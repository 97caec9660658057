"""The first part of the optimality test from Hessian products alone. It runs in a trace, or compiled."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, Product
from jaxreg.linalg.krylov import equilibrated, steihaug_cg
from jaxreg.solvers.certify.local.candidate import WEAK_CURVATURE, Candidate
from jaxreg.solvers.certify.local.certificate import curvature_changes

STEADY = 1 / 2
"""The share by which the curvature may change over a probe, as for a whole Hessian."""
_SHIFT = 1e-14  # Rounding alone must not pass for negative curvature.
_PROBE_RESIDUAL = 1e-3  # Over the number of parameters: far below a random vector's part along any one.
_STEP_RESIDUAL = 1e-2  # Only the step's rough size and direction are needed.


class Probed(NamedTuple):
    """What the products show."""

    is_regular: Array
    diagonal: Array
    """Estimates of the Hessian's."""
    newton_step: Array
    weakest: Array
    """A direction that leans towards the least curvature."""
    is_inert: Array
    changes: Array
    """Of the curvature in each parameter, over a small move."""


def probed(times: Product, point: Array, candidate_with: Callable[[Array], Candidate]) -> Probed:
    """`candidate_with(diagonal)` describes the point."""
    first, right = np.random.default_rng(0).standard_normal((2, len(point))).astype(point.dtype)
    roots = equilibrated(times, jnp.ones_like(point))
    is_curved = times(first / roots) != 0
    candidate = candidate_with(jnp.where(is_curved, roots**2, 0))
    free, gradient = candidate.free, candidate.at.gradient
    scales = jnp.where(free, candidate.scales, 0)

    def scaled(vector: Array) -> Array:
        return times(vector * scales) * scales

    # From a random right side, conjugate gradients meet any negative curvature (Royer, O'Neill and Wright,
    # 2020). If there is none, their solution leans towards the weakest.
    probe = steihaug_cg(scaled, jnp.where(free, right, 0), _SHIFT, _PROBE_RESIDUAL / len(point))
    weakest = jnp.where(probe.is_indefinite, probe.direction, probe.solution)
    step = scales * steihaug_cg(scaled, -gradient * scales, _SHIFT, _STEP_RESIDUAL).solution
    changes = jnp.where(free, curvature_changes(candidate, times, step), 0)

    is_strong = weakest @ scaled(weakest) >= WEAK_CURVATURE * (weakest @ weakest)
    is_definite = is_strong & (is_curved | ~free).all()
    is_near = abs(gradient @ step) <= 2 * candidate.slack
    is_regular = is_definite & is_near & (changes.max() <= STEADY)
    is_inert = free & ~is_curved & (gradient == 0)
    return Probed(is_regular, candidate.diagonal, step, weakest * scales, is_inert, changes)
