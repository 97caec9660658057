"""A linear model as a surface. For squared loss a step costs `d**2`, whatever the number of rows."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array
from jaxreg.losses import Loss
from jaxreg.problem import Evaluation, Problem, least_squares
from jaxreg.problem.derivatives import linearised
from jaxreg.problem.start import reach, starts
from jaxreg.problem.whitening import whitening
from jaxreg.rows import collect
from jaxreg.rows.products import Frame
from jaxreg.solvers.first_order.surface import Surface, Walk

_EPS = np.finfo(np.float64).eps
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Linear(Surface):
    loss: Loss
    l2: Array
    rows: tuple[Array, ...] | None
    """The design, targets, weights of mean 1 and offsets, padded with weightless copies of a row."""
    count: Array
    compressed: tuple[Array, ...] | None
    """For squared loss: the response's centre, and a `Factor` that stands for all rows."""
    center: Array
    column_scale: Array
    whitener: Array
    diagonal: Array
    slope: Array
    noise: Array
    intercept: bool = field(metadata=_STATIC)
    standard: bool = field(metadata=_STATIC)
    """Whether the parameters are in the problem's frame, rather than in the user's units."""

    @property
    def frame(self) -> Frame:
        return Frame(self.center, self.column_scale, self.intercept, False)

    def objective(self, params: Array, rows: Array | None) -> Array:
        point = params if self.standard else self.frame.from_user(params)
        ridge = self.l2 @ point**2 / 2
        if rows is None and self.compressed is not None:
            center, root, target, rest = self.compressed
            residuals = jnp.append(point[: self.intercept] - center, root @ point[self.intercept :] - target)
            return (residuals @ residuals + rest) / 2 + ridge
        design, y, weights, offset = (part if rows is None else part[rows] for part in self.rows or ())
        total = weights @ linearised(self.loss, design @ point + offset, y)
        return total / (self.count if rows is None else len(rows)) + ridge

    def distance(self, gradient: Array) -> Array:
        gradient = gradient if self.standard else self.frame.gradient_from_user(gradient)
        level, slopes = gradient[: self.intercept], gradient[self.intercept :]
        squares = jnp.maximum(jnp.sum((slopes @ self.whitener) ** 2), jnp.sum(slopes**2 / self.diagonal))
        return jnp.maximum(jnp.sqrt(squares + level @ level) - self.noise, 0) / self.slope


def linear_walk(problem: Problem, start: np.ndarray | None, standardize: bool, batched: bool) -> Walk:
    """The walk for a linear model, whose units come from the best constant model."""
    columns, frame, skip = problem.columns, problem.frame, int(problem.frame.intercept)
    squared, null = problem.loss.is_squared, starts(problem, constant=True)[0]

    def evaluate(point: np.ndarray, hessian: bool) -> Evaluation:
        return least_squares.cheaply(problem, point) if squared else problem.evaluate(point, hessian=hessian)

    at = evaluate(null, False)
    length = reach(problem, at)
    slope = at.slope or max(at.curvature * length, 1e-100)
    curvature = slope / length
    diagonal = columns.spreads**2 + problem.penalty.l2[skip:] / curvature
    diagonal = np.where(diagonal > columns.noise**2, diagonal, 1)
    if standardize:
        origin = np.where(np.arange(problem.size) < skip, null, 0)
        scale, unit = length / np.sqrt(np.append(np.ones(skip), diagonal)), slope * length
        first, terms = (null if start is None else start), problem.penalty
        u = (first - origin) / scale
    else:
        origin, scale, unit = np.zeros(problem.size), np.ones(problem.size), np.float64(1)
        first = problem.penalty.clip(origin) if start is None else start
        u, terms = frame.to_user(first), problem.penalty.rescaled(np.append(np.ones(skip), 1 / frame.scale))

    def spectrum() -> np.ndarray:
        # The rows of `stretch` are the changes of the point for unit changes of `u`.
        if not columns.full:
            stretch = scale[skip:] if standardize else frame.scale
            bulk = np.linalg.norm(columns.factor.root * stretch, 2) ** 2 + skip * scale[0] ** 2
            lever = 0 if standardize else frame.center @ frame.center
            return (
                np.array([(bulk + lever) * curvature + np.max(problem.penalty.l2[skip:] * stretch**2)]) / unit
            )
        stretch = np.diag(scale) if standardize else frame.from_user(np.eye(problem.size))
        return np.linalg.eigvalsh(np.nan_to_num(stretch @ evaluate(first, True).hessian @ stretch.T / unit))

    kinks = terms.rescaled(1 / scale)
    surface = _Linear(
        origin,
        scale,
        unit,
        kinks._replace(l1=kinks.l1 / unit) if problem.constrained else None,
        problem.loss,
        problem.penalty.l2,
        _padded_rows(problem) if batched or not squared else None,
        np.float64(problem.n_rows),
        (columns.response_center, *columns.factor[:2], np.float64(columns.factor.rest)) if squared else None,
        frame.center,
        frame.scale,
        np.zeros((len(diagonal), 0))
        if problem.constrained
        else whitening(problem, curvature) * curvature**0.5,
        diagonal,
        np.float64(slope),
        4 * _EPS * at.size * curvature,
        frame.intercept,
        standardize,
    )
    return Walk(surface, u, spectrum, squared, lambda: problem.n_rows)


def _padded_rows(problem: Problem) -> tuple[np.ndarray, ...]:
    """Padded by up to an eighth, so that similar row counts share one compiled loop."""
    block, count = collect(problem.rows, lambda b: b._replace(x=problem.frame.design(b.x))), problem.n_rows
    extra = -count % max(256, 1 << max(count.bit_length() - 4, 0))
    x, y, offset = (
        np.concatenate([part, np.repeat(part[:1], extra, axis=0)])
        for part in (block.x, block.y, block.y - block.response)
    )
    return x, y, np.pad(block.weights * (count / problem.weight), (0, extra)), offset
