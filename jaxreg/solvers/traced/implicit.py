"""Derivatives of a minimiser, from its optimality conditions rather than from the solver's steps."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.lax import stop_gradient

from jaxreg.backend import Array, epsilon
from jaxreg.linalg.krylov import equilibrated, steihaug_cg
from jaxreg.losses import Loss
from jaxreg.losses.derivatives import exact_terms, with_linear_tails
from jaxreg.penalties.regularizer import Regularizer

_DEPENDENT_ROWS = 100  # In rounding units, the singular value of unit rows that say the same.


class Contacts(NamedTuple):
    """The rows that sit on a kink of the loss. They stay on it, as if held by stiff springs."""

    widths: Array
    """How far from each row's prediction its kink may be; zero for a row that is on none."""
    slopes: Array
    """The subgradients that balance at the minimum."""
    give: Array
    """The springs' softness: the distance over which one spans its kink's change of slope."""


def secant_contacts(terms: Callable[[Array], Any], width: Array, slope: Array, unit: Array) -> Contacts:
    """The contacts where a run ended on secants of this half-width; none if that is zero.

    `terms(width)` gives the `Loss.derivatives` there. `slope` and `unit` are a typical slope and residual.
    """
    (_, slopes, secants, _), exact = terms(jnp.where(width > 0, width, 1)), terms(None)[2]
    jumps, small = (abs(secants) - 100 * abs(exact)) * width, epsilon(width) ** 0.5
    give = jnp.maximum(2 * width, small * unit) + jnp.finfo(width.dtype).tiny ** 0.25
    return Contacts(jnp.where(jumps > small * slope, width, 0), slopes, give)


def row_balance(loss: Loss, predictions: Array, y: Array, contacts: Contacts | None) -> tuple[Array, Array]:
    """The rows' slopes and curvatures, in a form whose derivatives describe the minimum."""
    if loss.is_vector:
        return loss.derivatives(predictions, y)[1:]  # type: ignore[return-value]
    function = with_linear_tails(loss) if loss.is_custom else loss
    _, slopes, curvatures = exact_terms(function, predictions, y)
    if contacts is None:
        return slopes, curvatures
    # The difference across a kink moves with the prediction, the target and the loss's own numbers.
    left, right = (exact_terms(function, predictions + side * contacts.widths, y) for side in (-1, 1))
    stretch, touching = (right[0] - left[0]) / contacts.give, contacts.widths > 0
    spring = contacts.slopes + (stretch - stop_gradient(stretch))
    stiffness = (right[1] - left[1]) / contacts.give
    return jnp.where(touching, spring, slopes), jnp.where(touching, stiffness, curvatures)


def attached(
    gradient: Callable[[Array, Any], Array],
    hessian: Callable[[Array, Any], Array] | None,
    point: Array,
    inputs: Any,
    kinks: Regularizer,
) -> Array:
    """`point`, which minimises a function plus a regularizer, with its derivatives in the numbers of both.

    `gradient(point, inputs)` and `hessian(point, inputs)` describe the function, and close over no tracer.
    Without the latter, conjugate gradients use its products, which serves l1 terms and bounds alone.
    A coefficient or a row on a kink stays there, and one on a limit moves with it.
    """
    leaves, tree = jax.tree.flatten((inputs, kinks))
    return _root(gradient, hessian, tree, stop_gradient(point), leaves)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _root(gradient: Any, hessian: Any, tree: Any, point: Array, leaves: list[Array]) -> Array:
    return point


@partial(_root.defjvp, symbolic_zeros=True)
def _root_jvp(gradient: Any, hessian: Any, tree: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # Calling `_root` again makes this rule differentiable in turn.
    point, leaves = _root(gradient, hessian, tree, *primals), primals[1]
    inputs, kinks = tree.unflatten(leaves)
    free = kinks.is_free(point)

    def conditions(leaves: list[Array]) -> tuple[Array, Array, Array | None]:
        """The Lagrangian's gradient, where the held parameters belong, and how far the held rows miss."""
        inputs, penalty = tree.unflatten(leaves)
        low, high = penalty.low, penalty.high
        held = jnp.where(point <= low, low, jnp.where(point >= high, high, 0))
        slope = gradient(point, inputs) + penalty.gradient_on_springs(point, springs)
        if face is None:
            return slope, held, None
        rows, values = penalty.held_rows(point)
        return slope + multipliers @ rows, held, rows @ point - values

    with jax.default_matmul_precision("highest"):
        if hessian is None:
            springs = face = None
            gradient_change, shift, _ = _tangent(conditions, leaves, tangents[1])
            times = jax.linearize(lambda point: gradient(point, inputs), point)[1]
            return point, shift - _solve_by_products(times, gradient_change + times(shift), free, point)
        matrix = hessian(point, inputs)
        springs = kinks.springs(matrix, gradient(point, inputs), point)
        if not kinks.piecewise_linear:
            matrix += jax.jacfwd(kinks.gradient_on_springs)(point, springs)
        held_rows = kinks.held_rows(point)
        face = None if held_rows is None else _Face.of(held_rows[0], matrix, free)
        if face is not None:
            multipliers = (
                -(gradient(point, inputs) + kinks.gradient_on_springs(point, springs)) @ face.inverse
            )
        gradient_change, shift, misses = _tangent(conditions, leaves, tangents[1])
        if face is None:
            return point, shift - _solve_free(matrix, gradient_change + matrix @ shift, free)
        shift -= face.inverse @ (misses + face.rows @ shift)
        return point, shift - face.solve(matrix, gradient_change + matrix @ shift)


def attached_root(fn: Callable[[Array, Any], Array], root: Array, inputs: Any) -> Array:
    """`root`, at which `fn(root, inputs)` is zero, with its derivatives: the least, if many would do."""
    leaves, tree = jax.tree.flatten(inputs)
    return _zero(fn, tree, stop_gradient(root), leaves)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _zero(fn: Any, tree: Any, root: Array, leaves: list[Array]) -> Array:
    return root


@partial(_zero.defjvp, symbolic_zeros=True)
def _zero_jvp(fn: Any, tree: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    root, leaves = _zero(fn, tree, *primals), primals[1]
    with jax.default_matmul_precision("highest"):
        jacobian = jax.jacfwd(fn)(root, tree.unflatten(leaves))
        change = _tangent(lambda leaves: fn(root, tree.unflatten(leaves)), leaves, tangents[1])
        return root, -jnp.linalg.pinv(jacobian, rtol=epsilon(root) ** 0.5) @ change


class _Face(NamedTuple):
    """The moves of the free parameters that keep some rows at their values: a null-space method."""

    rows: Array
    inverse: Array
    """A right inverse of the rows, which moves only free parameters."""
    units: Array
    """Zero for a parameter that is not free. In these units the Hessian has a diagonal of ones."""
    projection: Array
    """On the rows' null space, in those units."""

    @classmethod
    def of(cls, rows: Array, hessian: Array, free: Array) -> "_Face":
        diagonal = stop_gradient(abs(hessian.diagonal()))
        units = free * jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, diagonal.max() + ~diagonal.any()))
        lengths = stop_gradient(jnp.linalg.norm(rows * units[None], axis=1))
        lengths += lengths == 0
        scaled = rows * units[None] / lengths[:, None]
        inverse = jnp.linalg.pinv(scaled, rtol=_DEPENDENT_ROWS * epsilon(rows))
        projection = jnp.diag(free.astype(rows.dtype)) - inverse @ scaled
        return cls(rows, units[:, None] * inverse / lengths[None], units, projection)

    def solve(self, matrix: Array, right: Array) -> Array:
        basis = self.units[:, None] * self.projection
        across = (1 + 2 * epsilon(matrix)) * jnp.eye(len(right), dtype=right.dtype) - self.projection
        return basis @ jnp.linalg.solve(basis.T @ matrix @ basis + across, right @ basis)


def _tangent(fn: Callable[[Any], Any], primals: Any, tangents: Any) -> Any:
    """That of `fn` at a pytree. Leaves that do not move are left out, since their slope may be infinite."""
    tree: Any = jax.tree.structure(primals)
    leaves = jax.tree.leaves(primals)
    moving = {
        i: dot for i, dot in enumerate(tree.flatten_up_to(tangents)) if not isinstance(dot, SymbolicZero)
    }

    def of_moving(changed: dict[int, Array]) -> Any:
        return fn(tree.unflatten(changed.get(*pair) for pair in enumerate(leaves)))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


@jax.custom_jvp
def nan_derivative_unless(converged: Array, params: Array) -> Array:
    """`params`. Short of a minimum the optimality conditions do not hold, so there its derivative is NaN."""
    return params


@nan_derivative_unless.defjvp
def _nan_derivative_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    converged = primals[0]

    def forward(_: Any, tangent: Array) -> Array:
        return jnp.where(converged, tangent, jnp.nan)

    def backward(_: Any, cotangent: Array) -> Array:
        # A result that the caller has masked, or does not use, must not spoil the gradient of the others.
        return jnp.where(converged | (cotangent == 0), cotangent, jnp.nan)

    # A product with NaN would not spare zeros. This is the one linear map whose transpose we may write.
    tangent = jax.lax.custom_linear_solve(lambda same: same, tangents[1], forward, backward)
    return nan_derivative_unless(*primals), tangent


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def recalled(fn: Callable[..., Array], known: Array, *args: Any) -> Array:
    """`fn(*args)`, which is `known` already. Only a derivative runs `fn`."""
    return known


@partial(recalled.defjvp, symbolic_zeros=True)
def _recalled_jvp(fn: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    return recalled(fn, *primals), _tangent(lambda args: fn(*args), primals[1:], tangents[1:])


def _solve_by_products(times: Callable[[Array], Array], right: Array, free: Array, like: Array) -> Array:
    units = jnp.where(free, 1 / stop_gradient(equilibrated(times, jnp.ones_like(like))), 0)

    def scaled(vector: Array) -> Array:
        return units * times(units * vector)

    def solve(times: Any, right: Array) -> Array:
        return steihaug_cg(times, right, 0, epsilon(right) ** 0.7).solution

    return units * jax.lax.custom_linear_solve(scaled, units * right, solve, symmetric=True)


def _solve_free(matrix: Array, right: Array, free: Array) -> Array:
    """Solve in the free unknowns. One that the objective does not depend on stays where it is."""
    diagonal = stop_gradient(abs(matrix.diagonal()))
    free &= diagonal > 0
    units = jnp.where(free, jax.lax.rsqrt(diagonal), 0)
    floor = jnp.where(free, 2 * epsilon(matrix), 1).astype(matrix.dtype)
    return units * jnp.linalg.solve(matrix * units[:, None] * units[None] + jnp.diag(floor), units * right)
