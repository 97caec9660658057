"""A function's Hessian at one point, formed or known by its products, and the damped Newton system."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.backend import Array, Integer, Product, Scalar, epsilon
from jaxreg.linalg.dense import solve_definite
from jaxreg.linalg.krylov import equilibrated, steihaug_cg
from jaxreg.objectives.derivatives import formed

_PIVOT_ROUNDING = 8  # In rounding units. It keeps a singular Hessian solvable.
_MEMORY = 0.3  # The share of a parameter's scale that it keeps from one step to the next.
_PRODUCTS_PER_SCALING = 40  # Scales cost about a quarter as many to renew.


class Direction(NamedTuple):
    step: Array
    is_definite: Array
    """Whether the system was. If not, the step is NaN or rough."""
    work: Integer
    """In Hessian products."""


class Formed(NamedTuple):
    """The whole matrix."""

    matrix: Array

    @classmethod
    def of(cls, times: Product, like: Array, footprint: int) -> "Formed":
        rows = formed(times, like, footprint)
        return cls(jnp.where(jnp.isfinite(rows), rows, 0))

    def times(self, vector: Array) -> Array:
        return (self.matrix * vector[None]).sum(axis=1)

    def diagonal(self, scales: Array, work: Integer) -> Array:
        """The sizes of its entries."""
        return abs(self.matrix * jnp.eye(len(scales), dtype=scales.dtype)).sum(axis=1)

    def scales(self, old: Array, diagonal: Array) -> Array:
        """They remember how much a parameter has mattered, or one whose effect fades would run off."""
        return jnp.maximum(_MEMORY * old, diagonal)

    def damped(self, damping: Scalar, scales: Array) -> Array:
        floor = _PIVOT_ROUNDING * epsilon(scales) * len(scales) ** 0.5
        return self.matrix + jnp.eye(len(scales), dtype=scales.dtype) * ((damping + floor) * scales)[None]

    def solve(self, damping: Scalar, scales: Array, free: Array | None, right: Array, _: Scalar) -> Direction:
        matrix = self.damped(damping, scales)
        if free is not None:
            matrix = jnp.where(free[:, None] & free[None], matrix, jnp.eye(len(free), dtype=matrix.dtype))
        step = solve_definite(matrix, right)
        return Direction(step, jnp.isfinite(step.sum()), 0)


class Unformed(NamedTuple):
    """Its products alone, in the memory of a few vectors."""

    times: Product

    def diagonal(self, scales: Array, work: Integer) -> Array:
        """The rows' lengths stand for it. They are renewed once the solves have cost enough."""
        is_due = (work >= _PRODUCTS_PER_SCALING) | ~scales.all()
        return equilibrated(self.times, jnp.sqrt(jnp.where(scales > 0, scales, 1)), is_due) ** 2

    def scales(self, old: Array, diagonal: Array) -> Array:
        return diagonal

    def solve(
        self, damping: Scalar, scales: Array, free: Array | None, right: Array, accuracy: Scalar
    ) -> Direction:
        units = jax.lax.rsqrt(scales) if free is None else jnp.where(free, jax.lax.rsqrt(scales), 0)
        found = steihaug_cg(lambda v: units * self.times(units * v), units * right, damping, accuracy)
        return Direction(units * found.solution, ~found.is_indefinite, found.count)


def work_left(work: Integer) -> Integer:
    """The count of products, which starts again when the scales are renewed."""
    return jnp.where(work >= _PRODUCTS_PER_SCALING, 0, work)
