"""A linear model as a first-order solver sees it, on the host or in a trace.

On the host a step on squared loss costs `d**2`, whatever the number of rows.
"""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, Scalar, epsilon, namespace
from jaxreg.design.reparam import Centering, Chain, Diagonal, Inverse, PerPredictor, Reparam
from jaxreg.design.traced import Static
from jaxreg.linalg.dense import cholesky
from jaxreg.losses import Loss, squared
from jaxreg.objectives import Evaluation, LinearProblem, gram
from jaxreg.objectives.hessian_operator import HessianOperator
from jaxreg.objectives.ragged import RaggedProblem
from jaxreg.objectives.start import starts, trust_radius
from jaxreg.objectives.whitening import whitening
from jaxreg.solvers.first_order.mean_loss import OnMesh, OnOneDevice, factored_rows, rows_of
from jaxreg.solvers.first_order.scaled import ScaledObjective, Setup, gradient_scale

_NOT_ZERO = 1e-200  # ARPACK fails on a matrix of zeros.
_MOST_EIGENVALUES = 500  # Of more, Lanczos's method finds the largest sooner, unless the Hessian is at hand.
_LANCZOS_TOLERANCE = 1e-2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _ScaledLinear(ScaledObjective):
    """Its parameters are the problem's point."""

    loss: Loss
    ridge: Array
    whole: OnOneDevice | OnMesh
    batched: OnOneDevice | OnMesh | None
    """Where `whole` cannot give a batch."""
    to_user: Reparam
    whitener: Array
    diagonal: Array
    """That of the Hessian in one predictor's coefficients, over `curvature`."""
    curvature: Array
    slope: Array
    size: Array
    """These three are the best constant model's."""
    skip: int = field(metadata={"static": True})
    """1 with an intercept."""
    in_union: Array | None
    """Under a layout, the map from a point to each predictor's parameters on all columns."""

    def objective(self, params: Array, rows: Array | None) -> tuple[Array, Array]:
        source = self.whole if rows is None or self.batched is None else self.batched
        table = self._shaped(params) if self.in_union is None else self.in_union @ params
        value, squares = source.means(self.loss, table, rows)
        return value + self.ridge @ params**2 / 2, squares

    def distance(self, params: Array, gradient: Array, squares: Array, /) -> Array:
        point, gradient, skip = self._shaped(params), self._shaped(gradient), self.skip
        level, slopes = gradient[..., :skip], gradient[..., skip:]
        length = jnp.maximum(jnp.sum((slopes @ self.whitener) ** 2), jnp.sum(slopes**2 / self.diagonal))
        noise = 4 * epsilon(point) * self.size * self.curvature
        excess = jnp.maximum(jnp.sqrt(length + jnp.sum(level**2)) - noise, 0)
        intercepts = self.to_user.to_outer(point)[..., :skip]
        effects = self.curvature * jnp.append(intercepts, point[..., skip:] * jnp.sqrt(self.diagonal))
        return excess / gradient_scale(self.slope, jnp.sqrt(squares), effects)

    def _shaped(self, vector: Array) -> Array:
        has_rows = self.loss.is_vector and self.in_union is None
        return vector.reshape(self.loss.n_predictors, -1) if has_rows else vector


def linear_setup(
    problem: LinearProblem, to_user: Reparam, start: Array | None, standardize: bool, batched: bool
) -> Setup:
    """With `standardize`, it is in units of the best constant model; otherwise in the user's.

    `to_user` is a pytree that takes one predictor's part of a point to the user's parameters.
    """
    columns, skip = problem.columns, int(problem.scaling.intercept)
    count = problem.size // problem.width  # Of predictors.
    null = starts(problem, constant=True)[0]
    xp = namespace(null)
    at = _evaluate(problem, null, hessian=False)
    length = trust_radius(problem, at)
    slope = xp.where(at.slope > 0, at.slope, at.curvature * length + xp.finfo(null.dtype).tiny ** (1 / 3))
    curvature = slope / length
    diagonal = problem.spreads**2 + problem.column_penalty.curvature / curvature
    diagonal = xp.where(diagonal > problem.noise**2, diagonal, 1)

    reparam: Reparam
    linear_part: Reparam
    if standardize:
        origin = xp.where(problem.places < columns.intercept, null, 0)
        scale = xp.tile(length / xp.sqrt(problem.scaling.padded(diagonal)), count)
        reparam, linear_part = Diagonal(origin, scale), Diagonal(0, scale)
        unit, default, penalty_scale = slope * length, null, 1 / scale
    else:
        reparam = linear_part = Inverse(PerPredictor(to_user, Static(count)))
        penalty_scale = problem.scaling.padded(to_user.to_outer(xp.ones_like(null[: problem.width]))[skip:])
        penalty_scale = xp.tile(penalty_scale, count)
        unit, default = xp.ones_like(slope), problem.penalty.rest
        if isinstance(problem, RaggedProblem):
            default, penalty_scale = null, 1 / problem.scaling.scale  # Thresholds cannot all start at zero.
    if problem.gauge is not None:
        # The gauge's own term would add a curvature that the user's objective does not have.
        reparam, linear_part = (Chain(Centering(problem.gauge), each) for each in (reparam, linear_part))

    is_factored = xp is np and problem.loss.is_squared and (columns.full or not columns.stays_sparse)
    rows = rows_of(problem) if batched or not is_factored else None
    factored = factored_rows(columns) if is_factored else None
    scaled = _ScaledLinear(
        reparam=reparam,
        unit=unit,
        penalty=problem.penalty.rescaled(penalty_scale).times(1 / unit) if problem.constrained else None,
        loss=squared if problem.loss.is_squared else problem.loss,
        ridge=problem.penalty.curvature,
        whole=factored or rows,  # type: ignore[arg-type]
        batched=factored and rows,
        to_user=to_user,
        whitener=_whitener(problem, curvature, diagonal),
        diagonal=diagonal,
        curvature=curvature,
        slope=slope,
        size=at.size,
        skip=skip,
        in_union=problem.in_union(np.eye(problem.size)) if problem.loss.has_layout else None,
    )
    first = default if start is None else start
    spectrum_at = partial(_spectrum, problem, reparam=linear_part, unit=unit, standardize=standardize)
    return Setup(
        scaled,
        reparam.to_inner(first),
        partial(spectrum_at, first),
        problem.loss.is_squared,
        lambda: problem.n_rows if rows is None else int(rows.n_rows),
        is_in_user_units=not standardize and problem.gauge is None,
        is_rescaled=standardize,
        spectrum_at=spectrum_at if columns.full else None,
    )


def _evaluate(problem: LinearProblem, point: Array, hessian: bool) -> Evaluation:
    if problem.loss.is_squared and namespace(point) is np:
        return (gram.from_gram if hessian else gram.cheaply)(problem, point)
    return problem.evaluate(point, hessian=hessian)


def _spectrum(
    problem: LinearProblem, point: Array, reparam: Reparam, unit: Array, standardize: bool
) -> Array:
    """The Hessian's eigenvalues on the inner side of a `reparam` without an origin."""
    xp, columns, size = namespace(point), problem.columns, problem.size
    is_costly = xp is np and size > _MOST_EIGENVALUES and (columns.stays_sparse or problem.loss.is_vector)
    if problem.loss.has_layout or (columns.full and not is_costly):
        hessian = _evaluate(problem, point, hessian=True).hessian
        hessian = reparam.gradient_to_inner(reparam.gradient_to_inner(hessian).T) / unit
        return xp.linalg.eigvalsh(xp.nan_to_num(hessian))
    from scipy.sparse.linalg import LinearOperator, eigsh

    def times(move: np.ndarray) -> np.ndarray:
        return reparam.gradient_to_inner(model.times(reparam.to_outer(move))) / unit + _NOT_ZERO * move

    model = HessianOperator(problem, point)
    guess = np.random.default_rng(0).normal(size=size)
    top = eigsh(LinearOperator((size, size), times, dtype=float), 1, v0=guess, tol=_LANCZOS_TOLERANCE)[0]
    top *= 1 + 2 * _LANCZOS_TOLERANCE
    # Standardised, the diagonal and so the mean eigenvalue is about 1.
    return np.append(np.full((size - 1) * standardize, min(1, top[0])), top)


def _whitener(problem: LinearProblem, curvature: Scalar, diagonal: Array) -> Array:
    """The columns of a basis in which the Hessian is near the identity; none where its diagonal must do."""
    columns, xp = problem.columns, namespace(diagonal)
    lacks_gram = xp is np and columns.stays_sparse and not columns.full
    if problem.constrained or problem.loss.has_layout or lacks_gram:
        return xp.zeros((len(diagonal), 0), diagonal.dtype)
    if xp is np:
        return whitening(problem, curvature) * curvature**0.5
    floored = diagonal * (1 + epsilon(diagonal) ** 0.5) - columns.gram.diagonal()
    root = cholesky(columns.gram + jnp.diag(floored))
    return jax.scipy.linalg.solve_triangular(root, jnp.eye(len(root), dtype=root.dtype))
