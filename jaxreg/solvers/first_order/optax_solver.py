"""Any optax optimiser as a solver."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.flatten_util import ravel_pytree

from jaxreg.backend import Array
from jaxreg.objectives import LinearProblem
from jaxreg.solvers.first_order.method import Reading, Rule
from jaxreg.solvers.first_order.solver import FirstOrderSolver
from jaxreg.solvers.first_order.surface import Surface, Walk


@dataclass(frozen=True)
class Optax(FirstOrderSolver):
    """An optax optimiser, compiled whole; schedules and line searches work as they are.

    It sees standardised parameters and values, so that one learning rate suits data in any units. Pass
    `standardize=False` to run it on the user's own.

    >>> import jaxreg, optax
    >>> jaxreg.fit([1e6, 2e6, 3e6], [3, 5, 7], solver=Optax(optax.adam(0.05))).params.round(7)
    array([1.e+00, 2.e-06])
    """

    optimizer: Any = field(repr=False)
    """Any `optax.GradientTransformation`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError(f"Optax needs an optimiser, such as optax.adam(0.05), not {self.optimizer!r}.")

    def objection(self, problem: LinearProblem) -> str | None:
        if not problem.constrained:
            return None
        return "an l1 penalty or bounds" if problem.penalty.piecewise_linear else "this penalty"

    def rule(self, walk: Walk, batch_size: int | None) -> Rule:
        import optax

        return _Update(optax.with_extra_args_support(self.optimizer))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Update(Rule):
    optimizer: Any = field(metadata={"static": True})

    def init(self, surface: Surface, point: Array) -> Any:
        return self.optimizer.init(surface.unravel(point))

    def move(
        self, surface: Surface, memory: Any, at: Reading, value_fn: Callable[[Array], Array]
    ) -> tuple[Array, Any]:
        params, gradient = surface.unravel(at.point), surface.unravel(at.gradient)
        updates, memory = self.optimizer.update(
            gradient,
            memory,
            params,
            value=at.value,
            grad=gradient,
            value_fn=lambda p: value_fn(ravel_pytree(p)[0]),
        )
        return at.point + ravel_pytree(updates)[0], memory
