"""How a linear model's minimum moves with its inputs: the optimality conditions that `attached` solves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxreg.backend import Array
from jaxreg.design.products import Design
from jaxreg.design.traced import Conditioning, FoldedDesign, is_large
from jaxreg.losses.derivatives import with_linear_tails
from jaxreg.losses.hessians import gram_of
from jaxreg.rows import Block, TracedRows
from jaxreg.solvers.traced.implicit import Contacts, attached, nan_derivative_unless, recalled, row_balance
from jaxreg.solvers.traced.setup import Inputs, stretched, with_shares


class Found(NamedTuple):
    """What a solver's run leaves for the derivatives."""

    point: Array
    """Under a vector loss, with a row for each predictor."""
    value: Array
    converged: Array
    conditioning: Conditioning
    contacts: Contacts | None
    hessian: Array | None
    """Of the loss alone, where it is known exactly."""
    gauge: Array | None


_Model = tuple[Found, Inputs]


def differentiable(found: Found, inputs: Inputs, constrained: bool) -> tuple[Array, Array]:
    """The user's parameters and the objective, as functions of the inputs."""
    if Block(*inputs.rows).weight is not None:
        found, inputs = _with_weightless_rows(found, inputs)
    penalty, model = inputs.penalty, (found, inputs)
    outer, _, inner, _ = found.conditioning
    kinks = stretched(penalty if constrained else stop_gradient(penalty), outer.scale * inner.scale)
    point = attached(_gradient, _hessian, found.point.ravel(), model, kinks.tiled(inputs.loss.n_predictors))
    point = nan_derivative_unless(found.converged, point)
    params = _params(point, found)
    if found.gauge is not None and inner.intercept:
        params = jnp.asarray(params).at[:, 0].add(-found.gauge[0] * params[:, 0].mean())
    return params, recalled(_value, found.value, point, model)


def _with_weightless_rows(found: Found, inputs: Inputs) -> _Model:
    """A row of weight zero counts in the derivatives, unless it is not finite or overflows."""
    block, fixed = Block(*inputs.rows), stop_gradient((found._replace(contacts=None), inputs))
    design, _, slopes, curvatures = _linearized(found.point, fixed)
    sizes = jnp.atleast_2d(abs(slopes)).sum(axis=0) + abs(curvatures)
    lengths = design.matvec(jnp.ones_like(found.point, shape=found.point.shape[-1]))
    is_weightless = block.weights == 0
    is_unusable = is_weightless & ~jnp.isfinite(sizes**2 * lengths**2)
    x, y, _, offset = TracedRows(block._replace(weight=~is_unusable)).data[:4]
    if found.contacts is not None:
        contacts = found.contacts._replace(widths=jnp.where(is_weightless, 0, found.contacts.widths))
        found = found._replace(contacts=contacts)
    return found, inputs._replace(rows=(x, y, jnp.where(is_unusable, 0, block.weights), offset))


def _params(point: Array, found: Found) -> Array:
    return found.conditioning.reparam.to_outer(point.reshape(found.point.shape))


def _predicted(point: Array, model: _Model) -> tuple[Design, Block, Array]:
    """Large columns are not copied, unless rows on kinks need the very predictions that the solver had."""
    found, inputs = model
    block = with_shares(Block(*inputs.rows))
    is_folded = is_large(block.x) and found.contacts is None
    design = FoldedDesign(block.x, found.conditioning) if is_folded else found.conditioning.explicit(block.x)
    return design, block, block.plus_offset(design.matvec(point.reshape(found.point.shape)))


def _linearized(point: Array, model: _Model) -> tuple[Design, Array, Array, Any]:
    """The design, and the rows' shares, slopes and curvatures."""
    found, inputs = model
    design, block, predictions = _predicted(point, model)
    return design, block.weights, *row_balance(inputs.loss, predictions, block.y, found.contacts)


def _quadratic_terms(point: Array, model: _Model) -> Array:
    """The penalty's quadratic part, and the gauge."""
    found, inputs = model
    value = (inputs.penalty.curvature * _params(point, found) ** 2).sum() / 2
    if found.gauge is None:
        return value
    points = point.reshape(found.point.shape)
    return value + found.gauge @ points.sum(axis=0) ** 2 / (2 * len(points))


# Autodiff calls these three after the caller's settings have ended.
@jax.numpy_rank_promotion("allow")
def _gradient(point: Array, model: _Model) -> Array:
    design, shares, slopes, _ = _linearized(point, model)
    return design.rmatvec(slopes * shares).ravel() + jax.grad(_quadratic_terms)(point, model)


@jax.numpy_rank_promotion("allow")
def _hessian(point: Array, model: _Model) -> Array:
    def of_loss(point: Array, model: _Model) -> Array:
        design, shares, _, curvatures = _linearized(point, model)
        return gram_of(design, curvatures * shares)

    known = model[0].hessian
    matrix = of_loss(point, model) if known is None else recalled(of_loss, known, point, model)
    return matrix + jax.hessian(_quadratic_terms)(point, model)


@jax.numpy_rank_promotion("allow")
@jax.default_matmul_precision("highest")
def _value(point: Array, model: _Model) -> Array:
    _, block, predictions = _predicted(point, model)
    found, (_, _, loss, penalty, _) = model
    if loss.is_vector:
        values = jax.vmap(loss, (1, 0))(predictions, block.y)
    else:
        values = (with_linear_tails(loss) if loss.is_custom else loss)(predictions, block.y)
    return block.weights @ values + penalty.value(_params(point, found)).sum()
