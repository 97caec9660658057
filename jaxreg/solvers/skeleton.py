"""What every solver is made of: a method of pure steps, and the solution that a run leaves."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxreg.backend import Array
from jaxreg.problem import Problem
from jaxreg.problem.function import Function

RUNNING, CONVERGED, STALLED, DIVERGED = range(4)
"""The values of a state's `status`. A run that used up its steps is still `RUNNING`."""


class State(Protocol):
    """What a driver reads of a method's state."""

    @property
    def trial(self) -> Array:
        """The point that the method wants evaluated next."""

    @property
    def status(self) -> Array: ...

    @property
    def count(self) -> Any:
        """The number of steps so far."""


class Method(Protocol):
    """An algorithm that never touches rows. Its steps have fixed shapes; a rejected trial is a step too."""

    def step(self, state: Any, evaluation: Any, /) -> Any:
        """The next state, given the evaluation of `state.trial`."""


class Visit(NamedTuple):
    """One row of a history, or many stacked."""

    point: Array
    value: Array
    gradient: Array


class Start(NamedTuple):
    """A point to start from, and a guess at the Hessian there."""

    point: np.ndarray
    hessian: np.ndarray | None = None
    rough: bool = False
    """Whether a few digits will do, because the run is itself only a start."""


@dataclass(frozen=True)
class Solution:
    """A finished run, in the problem's coordinates."""

    point: np.ndarray
    value: float
    trail: Visit
    failure: str | None = None
    """Why the optimality test did not pass, and what to try; None if it did."""
    expected: bool = False
    """Whether the user asked for a run of fixed length, so that a failure deserves no warning."""
    steps: np.ndarray | None = None
    """The step at each row of the trail, where it is not one row per step."""
    params: np.ndarray | None = None
    """The point in the user's units, where the solver has it to more digits than a conversion would give."""
    gradient: np.ndarray | None = None
    """The gradient of all but the l1 term, where the objective has one."""
    hessian: np.ndarray | None = None
    """The last Hessian, which may be approximate: good for a `Start`."""
    gap: float | None = None
    """A duality gap: the value is at most this far above the least."""
    width: float | None = None
    """The half-width of the secants whose slopes balance at the point."""
    slopes: np.ndarray | None = field(default=None, repr=False)
    """Each row's weighted slope in that balance, from the interior point method."""
    flat: bool = False
    """Whether the curvature is faint along some unpenalised direction."""
    dependent: np.ndarray | None = None
    """The columns that the objective does not determine, where the point is already the shortest answer."""

    def after(self, first: "Solution") -> "Solution":
        """This solution, with the history of the run that ended at its start."""
        return replace(self, trail=stacked([Visit(*(part[:-1] for part in first.trail)), self.trail]))


def stacked(visits: list[Visit]) -> Visit:
    """Single visits, and stacks of them, as one stack."""
    points, values, gradients = zip(*visits, strict=True)
    return Visit(np.vstack(points), np.hstack(values), np.vstack(gradients))


def nothing_to_fit(problem: Problem) -> Solution:
    """The solution of a problem without parameters."""
    value = problem.evaluate(np.zeros(0), hessian=False).value
    return Solution(np.zeros(0), value, Visit(np.zeros((1, 0)), np.array([value]), np.zeros((1, 0))))


class Solver(ABC):
    """A choice of algorithm with its settings, as users pass it.

    >>> import jaxreg
    >>> isinstance(jaxreg.solvers.Newton(), Solver)
    True
    """

    @abstractmethod
    def run(self, problem: Problem, start: Start | None) -> Solution:
        """Minimise a linear model's objective.

        :meta private:
        """

    def objection(self, problem: Problem) -> str | None:
        """What this solver cannot handle in the problem, if anything.

        :meta private:
        """
        return None

    def run_function(self, function: Function, start: np.ndarray) -> Solution:
        """Minimise an objective written over the parameters.

        :meta private:
        """
        raise ValueError(f"{type(self).__name__} is for linear models; use Newton, GradientDescent or Optax.")


def check_settings(max_steps: int, tol: float | None) -> None:
    """Refuse a step limit or a tolerance that makes no sense."""
    if not isinstance(max_steps, int | np.integer) or max_steps < 0:
        raise ValueError(f"max_steps must be a whole number, zero or more, not {max_steps!r}.")
    if tol is not None and not 0 <= tol < 1:
        raise ValueError(f"tol must be at least 0 and below 1, not {tol!r}.")
