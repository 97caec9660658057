"""A linear model in well-conditioned coordinates, found without leaving the trace."""

from typing import Any

import jax.numpy as jnp

from jaxreg.backend import Array, epsilon, rarely, select
from jaxreg.design.columns import SufficientStatistics, block_statistics
from jaxreg.linalg.dense import cholesky, power_of_two
from jaxreg.losses import Loss
from jaxreg.objectives import Columns, LinearProblem
from jaxreg.objectives.traced import ResidentProblem
from jaxreg.penalties import Penalty
from jaxreg.penalties.arguments import regularizer_of
from jaxreg.penalties.regularizer import Regularizer
from jaxreg.rows import Block, DeviceRows
from jaxreg.solvers.traced.coordinates import Coordinates, in_blocks, shares_of, standard_table


def is_valid(problem: LinearProblem, block: Block, user: Regularizer) -> Array:
    """Whether the data is finite and within range, and the penalty and bounds make sense."""
    targets, columns = problem.loss.family.targets, jnp.isfinite(problem.columns.spreads.sum())
    rows = jnp.isfinite(block.response) & (block.weights >= 0) & (targets is None or targets.accepts(block.y))
    return (
        columns
        & rows.all()
        & jnp.all((user.threshold >= 0) & (user.curvature >= 0) & (user.low <= user.high))
    )


def column_units(x: Array) -> Array:
    """Powers of two that bring the columns near 1, so that their squares stay within float32's range."""
    return power_of_two(abs(x).max(axis=0))


def user_penalty(
    block: Block, unit: Array, penalty: Penalty | None, bounds: Any, intercept: bool
) -> Regularizer:
    """The penalty and bounds on the user's parameters."""
    deviations = unit
    if isinstance(penalty, Penalty) and penalty.standardize:
        shares, x = shares_of(block), (block.x - block.x[:1]) / unit[None]
        variances = shares @ (x - (shares @ x)[None]) ** 2
        deviations = jnp.sqrt(jnp.where(variances > 0, variances, 1)) * unit
        deviations = jnp.where(variances > 0, deviations, float(intercept))
    return regularizer_of(penalty, bounds, deviations, intercept)


def stretched(user: Regularizer, scale: Array) -> Regularizer:
    """The terms for coefficients multiplied by `scale`, with the intercept as it is."""
    scaled = user.rescaled(jnp.pad(scale, (len(user.threshold) - len(scale), 0), constant_values=1))
    # The square of an extreme scale may be zero, and no penalty must stay none.
    return scaled.with_curvature(jnp.where(user.curvature == 0, 0, scaled.curvature))


def posed(
    block: Block, unit: Array, loss: Loss, user: Regularizer, intercept: bool, constrained: bool, whiten: bool
) -> tuple[ResidentProblem, Coordinates]:
    """The problem and its coordinates. With `whiten`, nearly dependent columns get a basis of their own."""
    statistics = in_blocks(
        lambda x, *rest: block_statistics(Block(x / unit[None], *rest), True), block[:4], _merged
    )
    given, block, user = block.x, block._replace(x=block.x / unit[None]), stretched(user, unit)
    columns, outer, basis = (
        Columns(DeviceRows(block), intercept, statistics=statistics),
        (0 * unit, unit),
        None,
    )
    turned = jnp.asarray(False)
    if whiten and len(unit):
        scaling, shares = columns.scaling, shares_of(block)
        ridge = user.curvature[intercept:] / scaling.scale / scaling.scale

        def whitened() -> tuple[Any, ...]:
            z = scaling.standardized(given / unit[None])
            rows = (z - intercept * (shares @ z)[None]) * jnp.sqrt(shares)[:, None]
            basis, strengths = _whitening(rows, ridge, columns.noise, scaling.scale * unit)
            statistics = block_statistics(block._replace(x=z @ basis), True)
            return statistics, strengths, basis, (scaling.center * unit, scaling.scale * unit)

        margin = epsilon(unit) ** 0.5 + len(unit) * columns.noise**2
        doubtful = ~jnp.isfinite(cholesky(columns.gram + jnp.diag(ridge - margin)).sum())
        turned = doubtful & jnp.isfinite(columns.gram.sum())
        usual = (statistics, user.curvature[intercept:], jnp.eye(len(unit), dtype=unit.dtype), outer)
        statistics, strengths, basis, outer = rarely(turned, whitened, usual)
        # Apart from the rest, so that no copy is made where nothing reads it.
        x = rarely(turned, lambda: scaling.standardized(block.x) @ basis, block.x)
        block, user = block._replace(x=x), user.with_curvature(user.curvature.at[intercept:].set(strengths))
        columns = Columns(DeviceRows(block), intercept, statistics=statistics)
    problem = LinearProblem.with_penalty(columns, loss, user, constrained)
    resident = ResidentProblem(**vars(problem), table=standard_table(block, block.x, columns.scaling))
    return resident, Coordinates(outer, basis, (columns.scaling.center, columns.scaling.scale), turned)


def _merged(a: SufficientStatistics, b: SufficientStatistics) -> SufficientStatistics:
    """The moments of rows without weight are NaN."""
    return select(b.moments.weight == 0, a, select(a.moments.weight == 0, b, a.merge(b)))


def _whitening(rows: Array, ridge: Array, noise: Array, scale: Array) -> tuple[Array, Array]:
    """A basis in which the columns are orthogonal and the l2 penalty is diagonal, and that diagonal.

    Each direction that changes neither leaves a column of zeros. The other columns are at right angles to
    such directions in the user's units, so that every point stands for the shortest of its equals.
    """
    eps, size = epsilon(rows), len(ridge)
    # A column is only known to within its noise, so in these units a singular value below 1 may be zero.
    noise = noise - 56 * eps
    triangle = jnp.linalg.qr(jnp.concatenate([rows, jnp.diag(jnp.sqrt(ridge))]), mode="r")
    noise = noise * jnp.maximum(jnp.linalg.norm(triangle, axis=0), 1)
    lengths = noise / noise.min()
    _, sizes, turn = jnp.linalg.svd(triangle / lengths[None])
    kept = sizes > noise.min() * size**0.5
    basis = turn.T / lengths[:, None] * jnp.where(kept, 1 / sizes, 0)[None]

    # An entry that rounding alone could produce would tie in a column of very different units.
    null = turn.T @ jnp.where(kept[:, None], 0, turn)
    # Nearly dependent columns magnify that rounding.
    doubt = jnp.linalg.norm(basis, axis=1) * lengths * noise.min() * size**0.5
    doubt = jnp.minimum(doubt[:, None] + doubt[None] + 16 * eps * size**0.5, eps**0.3)
    null = jnp.where(abs(null) > doubt, null, 0) / lengths[:, None]
    null /= power_of_two(abs(null / scale[:, None]).max(axis=0))[None]
    basis -= null @ jnp.linalg.lstsq(null / scale[:, None], basis / scale[:, None], rcond=eps**0.3)[0]

    # The marks keep the zero columns from mixing with others that cost no penalty.
    charged = jnp.concatenate([jnp.sqrt(ridge)[:, None] * basis, jnp.diag(jnp.where(kept, 0, 2 + 0 * ridge))])
    _, sizes, turn = jnp.linalg.svd(charged, full_matrices=False)
    used = sizes < 1.5
    return jnp.where(used[None], basis @ turn.T, 0), jnp.where(used & (sizes > 8 * eps), sizes**2, 0)
