"""One update by an optax optimiser, whatever it needs besides the gradient; and what the update reads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxreg.backend import Array
from jaxreg.closures import fresh_jaxpr

# Large and unrelated, so that clipping, a projection or decay shows as a departure from a linear map.
_ANY_STATE, _ANY_PLACE = (-731.0, 457.0), 389.0


def check_optimizer(subject: str, optimizer: Any) -> None:
    """Refuse anything but an optax transformation."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"{subject} needs an optimiser, such as optax.adam(0.05), not {optimizer!r}.")


def first_memory(optimizer: Any, params: Any) -> Any:
    """The optimiser's first state, with the firm dtypes that a loop's carry needs."""
    import optax

    if getattr(optimizer.init, "__module__", None) == optax.lookahead.__module__:
        raise ValueError(
            "optax.lookahead is not supported: it needs the parameters in a fast and a slow copy. "
            "Pass the optimiser that it wraps."
        )
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), optimizer.init(params))


def optax_update(
    optimizer: Any, memory: Any, params: Any, value: Array, gradient: Any, value_fn: Callable[[Any], Array]
) -> tuple[Any, Any]:
    """The change of the parameters, and the next state."""
    import optax

    def grad_fn(params: Any, _step: Any) -> Any:
        return jax.grad(value_fn)(params)

    # SAM and Sophia refuse the keywords that they do not know, or that others need.
    if _has_state(memory, optax.contrib.SAMState):
        extras: dict[str, Any] = {"grad_fn": grad_fn}
    elif _has_state(memory, optax.contrib.SophiaState):
        extras = {"obj_fn": value_fn}
    else:
        extras = {"value": value, "grad": gradient, "value_fn": value_fn}
    updates, new = optax.with_extra_args_support(optimizer).update(gradient, memory, params, **extras)
    return updates, jax.tree.map(lambda leaf, old: jnp.asarray(leaf, old.dtype), new, memory)


def acts_on_parameters(optimizer: Any, like: Any) -> bool:
    """Whether the update depends on where the parameters are, as a projection or weight decay does.

    Such an optimiser means something else in other coordinates. L-BFGS reads the parameters too, but only to
    subtract those that it remembers, and a line search only to evaluate the objective in its loop.
    """

    def update(params: Any, memory: Any, gradient: Any, value: Array) -> Any:
        def value_fn(params: Any) -> Array:
            return sum(map(jnp.sum, jax.tree.leaves(params)), 0 * value)

        return optax_update(optimizer, memory, params, value, gradient, value_fn)

    like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), jnp.result_type(float)), like)
    memory = fresh_jaxpr(partial(first_memory, optimizer), like)[1]
    value = jax.ShapeDtypeStruct((), jnp.result_type(float))
    jaxpr = fresh_jaxpr(update, like, memory, like, value)[0].jaxpr
    return _reads(jaxpr, set(jaxpr.invars[: len(jax.tree.leaves(like))]))


def _reads(jaxpr: Any, params: set[Any]) -> bool:
    """Whether it uses these of its inputs in any but the harmless ways."""

    def is_harmless(equation: Any) -> bool:
        name = equation.primitive.name
        literals = [var.val for var in equation.invars if isinstance(var, core.Literal)]
        operands = _variables(equation.invars)
        if name == "while" or not operands & params:
            return True
        if name == "cond":
            return not any(
                is_read_in(branch.jaxpr, equation.invars[1:]) for branch in equation.params["branches"]
            )
        is_difference = name == "sub" and len(operands & set(jaxpr.invars)) == 2
        is_decay_of_zero = name == "mul" and any(np.all(literal == 0) for literal in literals)
        return is_difference or is_decay_of_zero

    def is_read_in(branch: Any, operands: list[Any]) -> bool:
        pairs = zip(branch.invars, operands, strict=True)
        inner = {inside for inside, outside in pairs if _variables([outside]) & params}
        return bool(inner & _variables(branch.outvars)) or _reads(branch, inner)

    return not all(map(is_harmless, jaxpr.eqns))


def _variables(atoms: list[Any]) -> set[Any]:
    return {atom for atom in atoms if not isinstance(atom, core.Literal)}


def linear_response(optimizer: Any, like: Any) -> np.ndarray | None:
    """For plain descent and momentum, the matrix from (gradient, velocity) to (update, next velocity).

    None for any optimiser that has more state, is not linear, or treats some parameters differently.
    """
    leaves, structure = jax.tree.flatten(first_memory(optimizer, like))
    shapes = [(np.shape(leaf), jnp.result_type(float)) for leaf in jax.tree.leaves(like)]
    if [(leaf.shape, leaf.dtype) for leaf in leaves] not in ([], shapes):
        return None

    def response(gradient: float, velocity: float, place: float = 0.0) -> np.ndarray:
        """A row for the update and one for the next velocity, with a column for each parameter."""
        params, gradients = (
            jax.tree.map(partial(np.full_like, fill_value=x), like) for x in (place, gradient)
        )
        memory = jax.tree.unflatten(structure, [np.full(leaf.shape, velocity) for leaf in leaves])
        updates, memory = optax_update(optimizer, memory, params, np.float64(1), gradients, lambda _: 1.0)
        moves = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(updates)])
        velocities = [np.ravel(leaf) for leaf in jax.tree.leaves(memory)] or [0 * moves]
        return np.stack([moves, np.concatenate(velocities)])

    matrix = np.column_stack([response(1.0, 0.0)[:, 0], response(0.0, 1.0)[:, 0]])
    is_linear = np.allclose(response(*_ANY_STATE, place=_ANY_PLACE).T, matrix @ _ANY_STATE, rtol=1e-9, atol=0)
    return matrix if is_linear else None


def _has_state(memory: Any, kind: type) -> bool:
    nodes = jax.tree.leaves(memory, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)
