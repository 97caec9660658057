"""Finish a fit by secants of absolute or quantile loss on the exact vertex that it has come close to."""

from dataclasses import replace

import numpy as np

from jaxreg.backend import Array
from jaxreg.linalg.dense import solve_where
from jaxreg.linalg.quadratic import is_inside
from jaxreg.problem import Problem
from jaxreg.rows import Block, portable
from jaxreg.rows.products import Frame
from jaxreg.solvers.skeleton import Solution


def snapped(problem: Problem, found: Solution) -> Solution:
    """With the plane moved through the rows that lie within the last secants' width, if that is no worse."""
    if found.failure or not found.width:
        return found
    gram, pulls = problem.rows.reduce(_sums, problem.frame, found.point, found.width)
    # Where many points are minimisers, these rows are too few to fix the plane.
    gram[np.diag_indices_from(gram)] += 1e-10 * (gram.diagonal() + 1)
    point = found.point - solve_where(gram, pulls, is_inside(found.point, *problem.penalty.kinks))
    point = problem.penalty.clip(point)
    at = problem.evaluate(point, found.width, hessian=False)
    return replace(found, point=point, value=at.value, params=None) if at.value <= found.value else found


@portable
def _sums(block: Block, frame: Frame, point: Array, width: Array) -> tuple[Array, Array]:
    block, frame = frame.prepared(block)
    residuals = frame.predict(block, point) - block.y
    near = ((abs(residuals) < width) & (block.weights > 0)).astype(residuals.dtype)
    return frame.gram(block.x, near), frame.transposed(block.x, near * residuals)
