"""Any optax optimiser as a solver."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxreg.backend import Array
from jaxreg.objectives import LinearProblem
from jaxreg.objectives.function import Function
from jaxreg.solvers.first_order.method import GradientEvaluation, UpdateRule
from jaxreg.solvers.first_order.scaled import ScaledObjective, Setup
from jaxreg.solvers.first_order.solver import FirstOrderSolver
from jaxreg.solvers.first_order.updates import (
    acts_on_parameters,
    check_optimizer,
    first_memory,
    linear_response,
    optax_update,
)


@dataclass(frozen=True)
class Optax(FirstOrderSolver):
    """An optax optimiser, compiled whole; schedules and line searches work as they are.

    On a user's own objective it takes the steps of their own loop, unless `standardize=True`. On a linear
    model or a curve it sees standardised parameters and values, so that one learning rate suits data in any
    units, unless `standardize=False`. One that projects or decays the parameters always sees the user's.

    >>> import jaxreg, optax
    >>> jaxreg.fit([1e6, 2e6, 3e6], [3, 5, 7], solver=Optax(optax.adam(0.05))).params.round(7)
    array([1.e+00, 2.e-06])
    """

    optimizer: Any = field(repr=False)
    """Any `optax.GradientTransformation`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_optimizer("Optax", self.optimizer)

    @cached_property
    def rescales(self) -> bool:
        return self._may_rescale(self.standardize is not False, np.zeros(1))

    def rescales_function(self, function: Function, start: np.ndarray) -> bool:
        return self._may_rescale(bool(self.standardize), function.unravel(start))

    def _may_rescale(self, is_wanted: bool, like: Any) -> bool:
        if not (is_wanted and acts_on_parameters(self.optimizer, like)):
            return is_wanted
        if self.standardize:
            raise ValueError(
                "This optimiser reads the parameters, as a projection or weight decay does, so on "
                "standardised ones it would solve another problem. Leave standardize out."
            )
        return False

    def ends_on_last_point(self, setup: Setup) -> bool:
        return not setup.is_rescaled and acts_on_parameters(self.optimizer, setup.scaled.unravel(setup.start))

    def objection(self, problem: LinearProblem) -> str | None:
        if not problem.constrained:
            return None
        return "an l1 penalty or bounds" if problem.penalty.piecewise_linear else "this penalty"

    def rule(self, setup: Setup, batch_size: int | None) -> UpdateRule:
        return _OptaxRule(self.optimizer)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _OptaxRule(UpdateRule):
    optimizer: Any = field(metadata={"static": True})

    def init(self, scaled: ScaledObjective, point: Array) -> Any:
        return first_memory(self.optimizer, scaled.unravel(point))

    def move(
        self, scaled: ScaledObjective, memory: Any, at: GradientEvaluation, value_fn: Callable[[Array], Array]
    ) -> tuple[Array, Any]:
        params, gradient = scaled.unravel(at.point), scaled.unravel(at.gradient)
        updates, memory = optax_update(
            self.optimizer,
            memory,
            params,
            at.value,
            gradient,
            lambda params: value_fn(ravel_pytree(params)[0]),
        )
        return at.point + ravel_pytree(updates)[0], memory

    def contractions(self, like: Any, curvatures: np.ndarray) -> np.ndarray | None:
        """A linear update with at most one velocity is a 2 x 2 map of the error and the velocity."""
        response = linear_response(self.optimizer, like)
        if response is None:
            return None
        maps = np.tile(response, (len(curvatures), 1, 1))
        maps[:, :, 0] *= curvatures[:, None]
        maps[:, 0, 0] += 1
        return abs(np.linalg.eigvals(maps)).max(axis=1)
