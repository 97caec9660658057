"""Gradient descent: `w <- w - step * gradient`, with a proximal step for a nonsmooth penalty and bounds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.backend import Array, epsilon, namespace
from jaxreg.objectives import LinearProblem
from jaxreg.penalties.composite import Composite
from jaxreg.penalties.proximal import ProximalRegularizer
from jaxreg.solvers.first_order.method import GradientEvaluation, UpdateRule
from jaxreg.solvers.first_order.scaled import ScaledObjective, Setup
from jaxreg.solvers.first_order.solver import FirstOrderSolver

_ARMIJO = 0.1  # The share of its predicted decrease that a step must achieve.
_GROWTH, _SHRINKAGE = 1.2, 0.5  # Of the step, after an accepted and after a rejected trial.
_MOST_CONDITION = 1000  # That is assumed of the Hessian. At exactly 2/L its top direction would never settle.
_RESOLVED = 0.64  # As a power of the rounding unit: the share by which values must differ to be trusted.


@dataclass(frozen=True)
class GradientDescent(FirstOrderSolver):
    """Gradient descent, compiled whole.

    By default it works on standardised parameters with the step `2 / (L + m)`, from the Hessian's largest and
    smallest eigenvalues, and backtracks where the curvature varies. A `step_size` is used as given, on the
    user's own parameters unless `standardize=True`. With `batch_size`, the default step decays.

    >>> import jaxreg
    >>> textbook = GradientDescent(step_size=0.1, max_steps=2, tol=0)
    >>> jaxreg.fit([1, 2], [2, 4], intercept=False, solver=textbook, start=[0]).history.params.ravel()
    array([0.   , 0.5  , 0.875])
    """

    step_size: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_size is not None and not 0 < self.step_size < np.inf:
            raise ValueError(f"step_size must be a finite number above zero, not {self.step_size!r}.")

    @property
    def rescales(self) -> bool:
        return self.step_size is None if self.standardize is None else self.standardize

    def objection(self, problem: LinearProblem) -> str | None:
        penalty = problem.user_penalty
        if isinstance(penalty, Composite):
            return "linear constraints, a fused or quadratic penalty, or a sum without a proximal map"
        if not isinstance(penalty, ProximalRegularizer) or penalty.is_separable:
            return None
        # Such a proximal map takes one step for all coefficients, in the penalty's own units.
        if self.rescales or np.any(penalty.scale != 1):
            return "a penalty that is not separable, unless both have standardize=False"
        return None

    def rule(self, setup: Setup, batch_size: int | None) -> UpdateRule:
        if self.step_size is not None:
            return _ProximalGradient(np.float64(self.step_size), np.float64(0), backtracks=False)
        spectrum = abs(setup.spectrum())
        xp = namespace(spectrum)
        top = xp.where(spectrum.any(), spectrum.max(), 1)
        bottom = xp.where(spectrum > epsilon(spectrum) ** 0.75 * top, spectrum, top).min()
        if batch_size is not None:
            # A batch's curvature exceeds the whole's; a 1/t decay then averages its noise away.
            step = 0.5 / (top + spectrum.sum() / batch_size)
            return _ProximalGradient(step, step * bottom / 2, backtracks=False)
        step = 2 / (top + xp.maximum(bottom, top / _MOST_CONDITION))
        return _ProximalGradient(step, np.float64(0), backtracks=not setup.quadratic)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _ProximalGradient(UpdateRule):
    """Its memory is the step, and the number of moves."""

    step: Array
    decay: Array
    backtracks: bool = field(metadata={"static": True})

    def init(self, scaled: ScaledObjective, point: Array) -> Any:
        return self.step, 0 * self.step

    def move(
        self, scaled: ScaledObjective, memory: Any, at: GradientEvaluation, value_fn: Callable[[Array], Array]
    ) -> tuple[Array, Any]:
        undecayed, moves = memory
        step = undecayed / (1 + self.decay * moves)
        point = at.point - step * at.gradient
        if scaled.penalty is not None:
            point = scaled.penalty.prox(point, step)
        return point, (undecayed, moves + 1)

    def contractions(self, like: Any, curvatures: np.ndarray) -> np.ndarray | None:
        return None if self.backtracks else abs(1 - self.step * curvatures)

    def judge(self, memory: Any, old: GradientEvaluation, new: GradientEvaluation) -> tuple[Array, Any]:
        if not self.backtracks:
            return super().judge(memory, old, new)
        move, rise = new.point - old.point, new.value - old.value
        step, moves = memory
        predicted = move @ move / step
        # Where the values differ by little more than rounding, the slopes at both ends tell the same.
        is_unresolved = abs(rise) <= epsilon(rise) ** _RESOLVED * abs(old.value) + 4 * epsilon(rise)
        by_slopes = (new.gradient - old.gradient) @ move <= 2 * (1 - _ARMIJO) * predicted
        accepted = jnp.where(is_unresolved, by_slopes, rise <= -_ARMIJO * predicted)
        accepted &= jnp.isfinite(new.value + new.gradient.sum())
        factor = jnp.where(accepted, jnp.where(predicted > 0, _GROWTH, 1), _SHRINKAGE)
        return accepted, (step * factor, moves)
