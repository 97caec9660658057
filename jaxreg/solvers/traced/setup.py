"""A linear model in well-conditioned coordinates, found without leaving the trace."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxreg.backend import Array, epsilon, rarely, select
from jaxreg.design.columns import Columns
from jaxreg.design.reparam import Basis
from jaxreg.design.statistics import SufficientStatistics, block_statistics
from jaxreg.design.traced import (
    BlockwiseDesign,
    ColumnMajorDesign,
    Conditioning,
    in_blocks,
    is_large,
    traceable_scaling,
)
from jaxreg.linalg.dense import cholesky, power_of_two
from jaxreg.losses import Loss
from jaxreg.losses.softmax import Multinomial
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.traced import TracedProblem
from jaxreg.penalties import Penalty
from jaxreg.penalties.arguments import as_penalty, regularizer_of
from jaxreg.penalties.coefficients import Coefficients
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.rows import Block, TracedRows
from jaxreg.solvers.base import Solver
from jaxreg.solvers.first_order.solver import FirstOrderSolver

_MOST_DOUBT = 0.3  # As a power of the rounding unit: a null vector's larger entries are never rounding.
_NULL_MARK = 2.0  # Above the other singular values, which are at most 1.


class Inputs(NamedTuple):
    """The arrays of a call to `solve`, in the user's units."""

    rows: tuple[Any, ...]
    """The first four fields of a `Block`."""
    unit: Array
    """The `column_units`."""
    loss: Loss
    penalty: Regularizer
    start: Array | None


class Options(NamedTuple):
    """Its other arguments, for which a program is compiled."""

    solver: Solver | None
    intercept: bool
    constrained: bool

    @property
    def is_first_order(self) -> bool:
        return isinstance(self.solver, FirstOrderSolver)


def is_valid(problem: TracedProblem, inputs: Inputs) -> Array:
    """Whether the data and the start are finite and within range, and the penalty and bounds make sense."""
    loss, block, user = problem.loss, problem.block, inputs.penalty
    y, weights = block.y, Block(*inputs.rows).weights
    checks = [
        jnp.isfinite(problem.columns.spreads.sum()),
        jnp.isfinite(y),
        weights >= 0,
        (user.threshold >= 0) & (user.curvature >= 0) & (user.low <= user.high),
    ]
    checks += [jnp.isfinite(part) for part in (block.offset, inputs.start) if part is not None]
    if loss.family.targets is not None:
        checks.append(loss.family.targets.accepts(y))
    if isinstance(loss, Multinomial):
        checks.append((y >= 0) if y.ndim == 2 else (y >= 0) & (y < loss.n_predictors) & (y % 1 == 0))
    return jnp.stack([jnp.all(check) for check in checks]).all()


def with_shares(block: Block) -> Block:
    """With weights that add up to one."""
    return block._replace(weight=block.weights / block.weights.sum())


def column_units(x: Array) -> Array:
    """Powers of two that bring the columns near 1, so that their squares stay within float32's range."""
    return power_of_two(abs(x).max(axis=0))


def user_penalty(
    block: Block, unit: Array, penalty: Penalty | None, bounds: Any, intercept: bool
) -> Regularizer:
    """The penalty and bounds on the user's parameters."""
    if not as_penalty(penalty).standardize:
        return regularizer_of(penalty, bounds, Coefficients.of(unit, intercept))
    # A row of weight zero counts in the derivatives, unless it is not finite or overflows.
    origin = block.x[jnp.argmax(block.weights)]
    x = (block.x - origin[None]) / unit[None]
    is_usable = (block.weights != 0) | jnp.isfinite((x**2).sum(axis=1) + block.response)
    x, weights = jnp.where(is_usable[:, None], x, 0), jnp.where(is_usable, block.weights, 0)
    shares = weights / weights.sum()
    variances = shares @ (x - (shares @ x)[None]) ** 2
    deviations = jnp.sqrt(jnp.where(variances > 0, variances, 1)) * unit
    deviations = jnp.where(variances > 0, deviations, float(intercept))
    return regularizer_of(penalty, bounds, Coefficients.of(deviations, intercept))


def stretched(user: Regularizer, scale: Array) -> Regularizer:
    """The terms for coefficients multiplied by `scale`, with the intercept as it is."""
    scaled = user.rescaled(jnp.pad(scale, (user.size - len(scale), 0), constant_values=1))
    # The square of an extreme scale may be zero, and no penalty must stay none.
    return scaled.with_curvature(jnp.where(user.curvature == 0, 0, scaled.curvature))


def set_up(inputs: Inputs, options: Options) -> tuple[TracedProblem, Conditioning]:
    """The problem and its coordinates. Only an exact solver gets whitened columns, or blockwise products."""
    block, unit, loss = TracedRows(Block(*inputs.rows)).data, inputs.unit, inputs.loss
    intercept, is_exact = options.intercept, not options.is_first_order

    def statistics_of(x: Array, *rest: Any) -> SufficientStatistics:
        return block_statistics(Block(x / unit[None], *rest), True)

    statistics = in_blocks(statistics_of, block[:4], _merged)
    scaled, user = block._replace(x=block.x / unit[None]), stretched(inputs.penalty, unit)
    outer = traceable_scaling(0 * unit, unit, intercept)
    basis, is_whitened = None, jnp.asarray(False)
    if is_exact and not options.constrained and len(unit):
        given = Columns(TracedRows(scaled), intercept, statistics=statistics)
        scaling = given.scaling
        ridge = user.curvature[intercept:] / scaling.scale / scaling.scale
        margin = epsilon(unit) ** 0.5 + len(unit) * given.noise**2
        is_definite = jnp.isfinite(cholesky(given.gram + jnp.diag(ridge - margin)).sum())
        is_whitened = ~is_definite & jnp.isfinite(given.gram.sum())

        def whitened() -> tuple[Any, ...]:
            z, shares = scaling.standardized(block.x / unit[None]), with_shares(block).weights
            rows = (z - intercept * (shares @ z)[None]) * jnp.sqrt(shares)[:, None]
            vectors, duals, strengths = _whitening(rows, ridge, given.noise, scaling.scale * unit)
            standard = traceable_scaling(scaling.center * unit, scaling.scale * unit, intercept)
            statistics = block_statistics(block._replace(x=z @ vectors), True)
            return statistics, strengths, Basis(vectors, duals, outer.intercept), standard

        eye = jnp.eye(len(unit), dtype=unit.dtype)
        usual = statistics, user.curvature[intercept:], Basis(eye, eye, outer.intercept), outer
        statistics, strengths, basis, outer = rarely(is_whitened, whitened, usual)
        user = user.with_curvature(jnp.asarray(user.curvature).at[intercept:].set(strengths))
        # Apart from the rest, so that no copy is made where nothing reads it.
        x = rarely(is_whitened, lambda: scaling.standardized(scaled.x) @ basis.vectors, scaled.x)
        scaled = scaled._replace(x=x)

    columns = Columns(TracedRows(scaled), intercept, statistics=statistics)
    inner = traceable_scaling(columns.scaling.center, columns.scaling.scale, intercept)
    conditioning = Conditioning(outer, basis, inner, is_whitened)
    # Beside the rows' Hessians under a vector loss, a copy costs little.
    is_blockwise = is_exact and is_large(block.x) and not loss.is_vector
    design = (
        BlockwiseDesign(block.x, conditioning)
        if is_blockwise
        else ColumnMajorDesign(inner.matrix(scaled.x).T)
    )
    problem = LinearProblem.with_penalty(columns, loss, user, options.constrained)
    return TracedProblem(**vars(problem), design=design, block=with_shares(block)), conditioning


def _merged(a: SufficientStatistics, b: SufficientStatistics) -> SufficientStatistics:
    """The moments of rows without weight are NaN."""
    return select(b.moments.weight == 0, a, select(a.moments.weight == 0, b, a.merge(b)))


def _whitening(rows: Array, ridge: Array, noise: Array, scale: Array) -> tuple[Array, Array, Array]:
    """A basis in which the columns are orthogonal and the l2 penalty is diagonal; its duals; that diagonal.

    Each direction that changes neither leaves a column of zeros. The other columns are at right angles to
    such directions in the user's units, so that every point stands for the least-norm one of its equals.
    """
    eps, size = epsilon(rows), len(ridge)
    noise = noise - 56 * eps  # A QR factorisation rounds less than the Gram matrix that `noise` allows for.
    triangle = jnp.linalg.qr(jnp.concatenate([rows, jnp.diag(jnp.sqrt(ridge))]), mode="r")
    # A column is only known to within its noise, so a singular value below the noise may be zero.
    noise = noise * jnp.maximum(jnp.linalg.norm(triangle, axis=0), 1)
    lengths, least = noise / noise.min(), noise.min() * size**0.5
    _, sizes, rotation = jnp.linalg.svd(triangle / lengths[None])
    kept = sizes > least
    basis = rotation.T / lengths[:, None] * jnp.where(kept, 1 / sizes, 0)[None]

    # An entry that rounding alone could produce would tie in a column of very different units.
    null = rotation.T @ jnp.where(kept[:, None], 0, rotation)
    # Nearly dependent columns magnify that rounding.
    doubt = jnp.linalg.norm(basis, axis=1) * lengths * least
    doubt = jnp.minimum(doubt[:, None] + doubt[None] + 16 * eps * size**0.5, eps**_MOST_DOUBT)
    null = jnp.where(abs(null) > doubt, null, 0) / lengths[:, None]
    null /= power_of_two(abs(null / scale[:, None]).max(axis=0))[None]
    basis -= null @ jnp.linalg.lstsq(null / scale[:, None], basis / scale[:, None], rcond=eps**_MOST_DOUBT)[0]

    # The marks keep the zero columns from mixing with others that cost no penalty.
    marks = jnp.diag(jnp.where(kept, 0, _NULL_MARK + 0 * ridge))
    charged = jnp.concatenate([jnp.sqrt(ridge)[:, None] * basis, marks])
    _, sizes, rotation = jnp.linalg.svd(charged, full_matrices=False)
    used = sizes < (1 + _NULL_MARK) / 2
    basis = jnp.where(used[None], basis @ rotation.T, 0)
    return basis, triangle.T @ (triangle @ basis), jnp.where(used & (sizes > 8 * eps), sizes**2, 0)
