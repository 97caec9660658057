"""Any objective as a surface."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.objectives.function import MAX_DENSE, Derivatives, Function
from jaxreg.objectives.rewriting import STEEP
from jaxreg.solvers.first_order.surface import Diagonal, Surface, Walk, yardstick


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _General(Surface):
    function: Function
    whitener: Array
    """The inverse root of the Hessian's size at one point: a matrix, or a number when there are many."""
    size: Array

    def objective(self, params: Array, rows: Array | None) -> tuple[Array, None]:
        return self.function(params) if rows is None else self.function.on_rows(params, rows), None

    def distance(self, params: Array, gradient: Array, found: None, /) -> Array:
        return jnp.linalg.norm(jnp.dot(gradient, self.whitener)) / self.size

    def unravel(self, u: Array) -> Any:
        return self.function.unravel(u)


def promised_tolerance(solver: Any) -> float:
    """The relative step that the optimality test should allow a solver other than Newton's.

    A first-order solver stops on an estimate of it, so it gets some leeway.
    """
    return 10 * getattr(solver, "enough", 1e-7)


def function_walk(function: Function, start: np.ndarray, standardize: bool) -> Walk:
    """The walk for any objective. It is rescaled where its Hessian at the start describes it well."""
    derivatives, fits = Derivatives(function, start), len(start) <= MAX_DENSE
    # The compiled loop cannot turn to guarded derivatives only when it needs them, as the host does.
    if derivatives.is_singular(start):
        function = function.guarded()
    elif function.primitives & STEEP:
        function = function.guarded(STEEP)
    # The Hessian costs a gradient per parameter; unless it sets the scales, it can wait for a rough pass.
    dense = fits and (standardize or len(start) <= 50)

    def measured(point: np.ndarray, dense: bool) -> tuple[np.ndarray, np.ndarray, Array]:
        """The Hessian, and the measure that compares Newton's step with the size of the parameters."""
        extent, value = np.hypot(point, 1e-3 * start), derivatives.value_and_gradient(point)[0]
        hessian = derivatives.hessian(point) if dense else np.array([[derivatives.top_curvature(point)]])
        hessian = np.nan_to_num(hessian, posinf=0, neginf=0)
        diagonal = np.abs(hessian.diagonal())
        widths = np.sqrt(np.where(diagonal > 0, diagonal, diagonal.max() or 1))
        values, vectors = np.linalg.eigh(hessian / np.outer(widths, widths))
        whitener = vectors / widths[:, None] / np.sqrt(np.maximum(np.abs(values), 1e-12))
        size = np.sqrt(np.sum(diagonal * extent**2) + 1e-6 * abs(value)) + 1e-150
        size = yardstick(size, np.sqrt(abs(value)), np.sqrt(diagonal) * extent)[()] if dense else size
        return hessian, whitener if dense else whitener[0, 0] * (np.eye(len(start)) if fits else 1), size

    hessian, whitener, size = measured(start, dense)
    origin, scale, unit = np.zeros_like(start), np.ones_like(start), np.float64(1)
    if standardize and dense and np.all(hessian.diagonal() > 0):
        value, gradient = derivatives.value_and_gradient(start)
        decrement = np.sum((gradient @ whitener) ** 2)
        achieved = value - derivatives.value_and_gradient(start - whitener @ (gradient @ whitener))[0]
        if achieved > decrement / 4 > 0:
            origin, scale, unit = start, np.sqrt(decrement / hessian.diagonal()), decrement
    surface = _General(Diagonal(origin, scale), unit, None, function, whitener, size)

    def recheck(u: np.ndarray) -> Surface:
        point = surface.params(u)
        _, whitener, size = measured(point, dense)
        if (
            fits
            and not dense
            and np.linalg.norm(derivatives.value_and_gradient(point)[1] @ whitener) <= 1e-2 * size
        ):
            _, whitener, size = measured(point, True)
        return replace(surface, whitener=whitener, size=size)

    def spectrum() -> np.ndarray:
        return np.linalg.eigvalsh(hessian * np.outer(scale, scale) / unit) if dense else hessian[0]

    return Walk(surface, surface.reparam.to_inner(start), spectrum, False, lambda: function.n_rows, recheck)
