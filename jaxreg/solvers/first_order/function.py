"""A user's function as a first-order solver sees it."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.design.reparam import Diagonal
from jaxreg.objectives.derivatives import MAX_DENSE, Derivatives, sizes_with_start, squared_size
from jaxreg.objectives.differentiable import transposable
from jaxreg.objectives.function import Function
from jaxreg.objectives.rewriting import STEEP
from jaxreg.solvers.base import CERTIFIED_TOLERANCE
from jaxreg.solvers.first_order.row_sums import estimate_with_sums, has_row_sums
from jaxreg.solvers.first_order.scaled import ScaledObjective, Setup, gradient_scale

_CHEAP_HESSIAN = 50  # Parameters.
_LEAST_EIGENVALUE = 1e-12  # Of the Hessian, scaled to a unit diagonal.
_LEAST_SIZE = 1e-150
_NEAR = 1e-2  # From this distance to the minimum on, the whole Hessian is worth its cost.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _ScaledFunction(ScaledObjective):
    function: Function
    whitener: Array
    """The inverse root of the Hessian's size at one point: a matrix, or a number when there are many."""
    size: Array
    has_sums: bool = field(metadata={"static": True})

    def objective(self, params: Array, rows: Array | None) -> tuple[Array, None]:
        if rows is None:
            return self.function(params), None
        if self.has_sums:
            return estimate_with_sums(self.function, params, rows), None
        return self.function.on_rows(params, rows), None

    def distance(self, params: Array, gradient: Array, found: None, /) -> Array:
        return jnp.linalg.norm(jnp.dot(gradient, self.whitener)) / self.size

    def unravel(self, u: Array) -> Any:
        return self.function.unravel(u)


def promised_tolerance(solver: Any) -> float:
    """The relative step that the optimality test should allow a solver other than Newton's.

    A first-order solver stops on an estimate of it, so it gets some leeway.
    """
    return 10 * getattr(solver, "final_tol", CERTIFIED_TOLERANCE / 10)


def function_setup(function: Function, start: np.ndarray, standardize: bool, batched: bool) -> Setup:
    """It is rescaled where its Hessian at the start describes it well."""
    traced, may_form = function.traced(start), len(start) <= MAX_DENSE
    derivatives = Derivatives(traced, start)
    # The compiled loop cannot turn to guarded derivatives only when it needs them, as the host does.
    if derivatives.is_singular(start):
        function = function.guarded()
    elif traced.primitives & STEEP:
        function = function.guarded(STEEP)
    if traced.is_forward_only:
        function = replace(function, flat=transposable(function.flat))
    # The Hessian costs a gradient per parameter; unless it sets the scales, it can wait for a rough pass.
    dense = may_form and (standardize or len(start) <= _CHEAP_HESSIAN)

    def measured(point: np.ndarray, dense: bool) -> tuple[np.ndarray, np.ndarray, Array]:
        """The Hessian, and the measure that compares Newton's step with the size of the parameters."""
        sizes = sizes_with_start(point, start)
        value = derivatives.value_and_gradient(point)[0]
        hessian = derivatives.hessian(point) if dense else np.array([[derivatives.top_curvature(point)]])
        hessian = np.nan_to_num(hessian, posinf=0, neginf=0)
        diagonal = np.abs(hessian.diagonal())
        widths = np.sqrt(np.where(diagonal > 0, diagonal, diagonal.max() or 1))
        values, vectors = np.linalg.eigh(hessian / np.outer(widths, widths))
        whitener = vectors / widths[:, None] / np.sqrt(np.maximum(np.abs(values), _LEAST_EIGENVALUE))
        size = np.sqrt(squared_size(sizes, value, diagonal)) + _LEAST_SIZE
        if dense:
            return hessian, whitener, gradient_scale(size, np.sqrt(abs(value)), np.sqrt(diagonal) * sizes)[()]
        return hessian, whitener[0, 0] * (np.eye(len(start)) if may_form else 1), size

    hessian, whitener, size = measured(start, dense)
    origin, scale, unit = np.zeros_like(start), np.ones_like(start), np.float64(1)
    is_rescaled = False
    if standardize and dense and np.all(hessian.diagonal() > 0):
        value, gradient = derivatives.value_and_gradient(start)
        decrement = np.sum((gradient @ whitener) ** 2)
        achieved = value - derivatives.value_and_gradient(start - whitener @ (gradient @ whitener))[0]
        if achieved > decrement / 4 > 0:
            origin, scale, unit = start, np.sqrt(decrement / hessian.diagonal()), decrement
            is_rescaled = True
    has_sums = batched and has_row_sums(function, start)
    scaled = _ScaledFunction(Diagonal(origin, scale), unit, None, function, whitener, size, has_sums)

    def recheck(u: np.ndarray) -> ScaledObjective:
        point = scaled.params(u)
        _, whitener, size = measured(point, dense)
        if may_form and not dense:
            distance = np.linalg.norm(derivatives.value_and_gradient(point)[1] @ whitener)
            if distance <= _NEAR * size:
                _, whitener, size = measured(point, True)
        return replace(scaled, whitener=whitener, size=size)

    def eigenvalues(hessian: np.ndarray) -> np.ndarray:
        return np.linalg.eigvalsh(np.nan_to_num(hessian * np.outer(scale, scale) / unit))

    return Setup(
        scaled,
        scaled.reparam.to_inner(start),
        lambda: eigenvalues(hessian) if dense else hessian[0],
        quadratic=False,
        count_rows=lambda: function.n_rows,
        recheck=recheck,
        is_rescaled=is_rescaled,
        spectrum_at=lambda point: eigenvalues(derivatives.hessian(point)),
    )
