"""Finish a fit by secants of absolute or quantile loss on the exact vertex that it has come close to."""

from dataclasses import replace

import numpy as np

from jaxreg.backend import Array
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.dense import solve_where
from jaxreg.objectives import LinearProblem
from jaxreg.rows import Block, traceable
from jaxreg.solvers.base import Solution


def snapped(problem: LinearProblem, found: Solution) -> Solution:
    """With the plane moved through the rows that lie within the last secants' width, if that is no worse."""
    if found.failed or not found.width:
        return found
    gram, pulls = problem.rows.reduce(_sums, problem.scaling, found.point, found.width)
    # Where many points are minimisers, these rows are too few to fix the plane.
    gram[np.diag_indices_from(gram)] += 1e-10 * (gram.diagonal() + 1)
    point = found.point - solve_where(gram, pulls, problem.penalty.is_free(found.point))
    point = problem.penalty.project(point)
    at = problem.evaluate(point, found.width, hessian=False)
    return replace(found, point=point, value=at.value, params=None) if at.value <= found.value else found


@traceable
def _sums(block: Block, scaling: Standardization, point: Array, width: Array) -> tuple[Array, Array]:
    design = scaling.design(block.x)
    residuals = design.matvec(point) - block.response
    near = ((abs(residuals) < width) & (block.weights > 0)).astype(residuals.dtype)
    return design.gram(near), design.rmatvec(near * residuals)
