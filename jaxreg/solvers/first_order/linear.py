"""A linear model as a surface, on the host or in a trace.

On the host a step on squared loss costs `d**2`, whatever the number of rows.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, epsilon, namespace
from jaxreg.design.standardization import Standardization
from jaxreg.linalg.dense import cholesky
from jaxreg.losses import Loss
from jaxreg.objectives import Evaluation, LinearProblem, gram
from jaxreg.objectives.hessian_operator import HessianOperator
from jaxreg.objectives.start import starts, trust_radius
from jaxreg.objectives.traced import ResidentProblem
from jaxreg.objectives.whitening import whitening
from jaxreg.solvers.first_order.surface import Surface, Walk, yardstick
from jaxreg.solvers.first_order.tables import Compressed, Dense, Held, table_of

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Linear(Surface):
    loss: Loss
    l2: Array
    table: Any
    compressed: Compressed | None
    center: Array
    column_scale: Array
    whitener: Array
    diagonal: Array
    curvature: Array
    slope: Array
    size: Array
    """These three are the best constant model's."""
    intercept: bool = field(metadata=_STATIC)
    standard: bool = field(metadata=_STATIC)
    """Whether the parameters are in the problem's frame, rather than in the user's units."""

    @property
    def scaling(self) -> Standardization:
        return Standardization(self.center, self.column_scale, self.intercept, False)

    def objective(self, params: Array, rows: Array | None) -> tuple[Array, Array]:
        point = params if self.standard else self.scaling.to_inner(params)
        table = self.compressed if rows is None and self.compressed is not None else self.table
        value, squares = table.means(self.loss, point, rows)
        return value + self.l2 @ point**2 / 2, squares

    def distance(self, params: Array, gradient: Array, squares: Array, /) -> Array:
        scaling, skip = self.scaling, int(self.intercept)
        point, user = (
            (params, scaling.to_outer(params)) if self.standard else (scaling.to_inner(params), params)
        )
        gradient = gradient if self.standard else scaling.gradient_to_inner(gradient)
        level, slopes = gradient[:skip], gradient[skip:]
        length = jnp.maximum(jnp.sum((slopes @ self.whitener) ** 2), jnp.sum(slopes**2 / self.diagonal))
        noise = 4 * epsilon(point) * self.size * self.curvature
        effects = self.curvature * jnp.append(user[:skip], point[skip:] * jnp.sqrt(self.diagonal))
        excess = jnp.maximum(jnp.sqrt(length + level @ level) - noise, 0)
        return excess / yardstick(self.slope, jnp.sqrt(squares), effects)


def linear_walk(
    problem: LinearProblem, scaling: Standardization, start: Array | None, standardize: bool, batched: bool
) -> Walk:
    """The walk in units of the best constant model. `frame` takes the problem's points to the user's."""
    columns, skip, null = problem.columns, int(scaling.intercept), starts(problem, constant=True)[0]
    xp, squared = namespace(null), problem.loss.is_squared

    def evaluate(point: Array, hessian: bool) -> Evaluation:
        if squared and xp is np:
            return (gram.from_gram if hessian else gram.cheaply)(problem, point)
        return problem.evaluate(point, hessian=hessian)

    at = evaluate(null, False)
    length = trust_radius(problem, at)
    slope = xp.where(at.slope > 0, at.slope, at.curvature * length + xp.finfo(null.dtype).tiny ** (1 / 3))
    curvature = slope / length
    diagonal = columns.spreads**2 + problem.penalty.curvature[skip:] / curvature
    diagonal = xp.where(diagonal > columns.noise**2, diagonal, 1)
    if standardize:
        origin = xp.where(xp.arange(problem.size) < skip, null, 0)
        scale, unit = length / xp.sqrt(scaling.padded(diagonal)), slope * length
        first, terms = (null if start is None else start), problem.penalty
        u = (first - origin) / scale
    else:
        origin, scale, unit = xp.zeros_like(null), xp.ones_like(null), xp.ones_like(slope)
        first = problem.penalty.project(origin) if start is None else start
        u, terms = scaling.to_outer(first), problem.penalty.rescaled(scaling.padded(1 / scaling.scale))

    def to_point(moves: Array) -> Array:
        return moves * scale if standardize else scaling.to_inner(moves)

    def spectrum() -> Array:
        if columns.full and not (xp is np and columns.stays_sparse and problem.size > 500):
            stretch = to_point(xp.eye(problem.size, dtype=null.dtype))
            return xp.linalg.eigvalsh(
                xp.nan_to_num(stretch @ evaluate(first, True).hessian @ stretch.T / unit)
            )
        from scipy.sparse.linalg import LinearOperator, eigsh

        def times(move: np.ndarray) -> np.ndarray:
            turn = model.times(to_point(move))
            return (turn * scale if standardize else scaling.gradient_to_outer(turn)) / unit + 1e-200 * move

        model, guess = HessianOperator(problem, first), np.random.default_rng(0).normal(size=problem.size)
        top = 1.02 * eigsh(LinearOperator((problem.size,) * 2, times, dtype=float), 1, v0=guess, tol=1e-2)[0]
        # Standardised, the diagonal and so the mean eigenvalue is about 1.
        return np.append(np.full((problem.size - 1) * standardize, min(1, top[0])), top)

    (table, compressed), kinks = _tables(problem, batched), terms.rescaled(1 / scale)
    surface = _Linear(
        origin,
        scale,
        unit,
        kinks.times(1 / unit) if problem.constrained else None,
        problem.loss,
        problem.penalty.curvature,
        table,
        compressed,
        scaling.center,
        scaling.scale,
        _whitener(problem, curvature, diagonal),
        diagonal,
        curvature,
        slope,
        at.size,
        scaling.intercept,
        standardize,
    )
    return Walk(surface, u, spectrum, squared, lambda: problem.n_rows if table is None else int(table.count))


def _tables(problem: LinearProblem, batched: bool) -> tuple[Any, Compressed | None]:
    if isinstance(problem, ResidentProblem):
        design, y, shares, offset = problem.table
        return Held(Dense(design.T), y, shares, jnp.broadcast_to(offset, y.shape), len(y)), None
    columns = problem.columns
    if not problem.loss.is_squared or (columns.stays_sparse and not columns.full):
        return table_of(problem), None
    root, target, rest = columns.factor
    return table_of(problem) if batched else None, Compressed(
        columns.response_center, root, target, np.float64(rest)
    )


def _whitener(problem: LinearProblem, curvature: Array, diagonal: Array) -> Array:
    """The columns of a basis in which the Hessian is near the identity; none where its diagonal must do."""
    columns, xp = problem.columns, namespace(diagonal)
    if problem.constrained or (xp is np and columns.stays_sparse and not columns.full):
        return xp.zeros((len(diagonal), 0), diagonal.dtype)
    if xp is np:
        return whitening(problem, curvature) * curvature**0.5
    floored = diagonal * (1 + epsilon(diagonal) ** 0.5) - columns.gram.diagonal()
    root = cholesky(columns.gram + jnp.diag(floored))
    return jax.scipy.linalg.solve_triangular(root, jnp.eye(len(root), dtype=root.dtype))
