"""One update by an optax optimiser, whatever it needs besides the gradient; and what the update reads."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxreg.backend import Array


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

    leaves = jax.tree.leaves(like)
    memory = jax.eval_shape(lambda params: first_memory(optimizer, params), like)
    jaxpr = jax.make_jaxpr(update)(like, memory, like, jax.ShapeDtypeStruct((), leaves[0].dtype)).jaxpr
    params, inputs = set(jaxpr.invars[: len(leaves)]), set(jaxpr.invars)

    def is_harmless(equation: Any) -> bool:
        operands = {var for var in equation.invars if not isinstance(var, core.Literal)}
        is_difference = equation.primitive.name == "sub" and len(operands & inputs) == 2
        return not operands & params or is_difference or equation.primitive.name == "while"

    return not all(map(is_harmless, jaxpr.eqns))


def _has_state(memory: Any, kind: type) -> bool:
    nodes = jax.tree.leaves(memory, is_leaf=lambda node: isinstance(node, kind))
    return any(isinstance(node, kind) for node in nodes)
