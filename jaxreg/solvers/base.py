"""`Solver`, and the `Solution` that its run leaves."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from jaxreg.backend import Array
from jaxreg.design.reparam import Reparam
from jaxreg.objectives import Evaluation, LinearProblem
from jaxreg.objectives.function import Function
from jaxreg.solvers.plan import Plan

RUNNING, CONVERGED, STALLED, DIVERGED = range(4)
"""The `status` of a method's state: plain integers, which a JAX trace can carry."""
CERTIFIED_TOLERANCE = 1e-6
"""The KKT residual that `certify` accepts by default. Newton's method aims 500 times lower."""


class Status(IntEnum):
    """Why a run ended. The first four have the values of a state's `status`."""

    STEP_LIMIT = RUNNING
    STOPPED = CONVERGED
    """The solver's own test passed. Whether it converged is for `certify` to say."""
    NO_PROGRESS = STALLED
    DIVERGENCE = DIVERGED
    FIXED_LENGTH = 4
    """The user asked for a number of steps, so that stopping short of the minimum deserves no warning."""
    NOT_OPTIMAL = 5
    """The solver's own test passed, and the certificate did not."""
    ILL_CONDITIONED = 6
    SADDLE = 7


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


class Iterate(NamedTuple):
    """One row of a history, or many stacked."""

    point: Array
    value: Any
    gradient: Array


class Start(NamedTuple):
    """A point to start from, and a guess at the Hessian there."""

    point: np.ndarray
    hessian: np.ndarray | None = None
    tol: float = 0.0
    """A looser tolerance than the solver's, for a run that is itself only a start."""


class LocalModel(NamedTuple):
    """What a second-order method knows at its last point, which spares `certify` a pass."""

    at: Evaluation
    """Its Hessian may be approximate, or None."""
    first: Evaluation | None = None
    """At the start, whose curvature tells what is flat."""
    step: np.ndarray | None = None
    """The one that it would take next."""


class Duality(NamedTuple):
    """The certificate of a loss with kinks: subgradients that balance."""

    gap: float
    """The value is at most this far above the least."""
    width: float | None = None
    """The half-width of the secants that gave them, if the loss was smoothed."""
    slopes: np.ndarray | None = None
    """Each row's, weighted, if the solver kept them."""
    gradient: np.ndarray | None = None
    """That of the loss and the l2 penalty under those subgradients, if the solver kept it."""


@dataclass(frozen=True)
class Solution:
    """A finished run, in the problem's coordinates. A new solver needs only the first four fields."""

    point: np.ndarray
    value: float
    history: Iterate
    status: Status = Status.STOPPED
    message: str = ""
    """For any other status, what happened and what to try."""
    model: LocalModel | None = None
    duality: Duality | None = None
    plan: Plan = field(default_factory=Plan)
    steps: np.ndarray | None = None
    """The step at each row of the history, where it is not one row per step."""
    params: np.ndarray | None = None
    """The point in the user's units, where the solver has it to more digits than a conversion would give."""
    dependent: np.ndarray | None = None
    """The columns that the objective does not determine, where the point is already of least norm."""
    multipliers: np.ndarray | None = None
    """Those of a function's constraints."""
    involved: tuple[int, ...] = ()
    """The parameters along which a curve's or a function's test failed."""
    converged: bool = False
    """Only `certify` sets this, and `flat`."""
    flat: bool = False
    """Whether the curvature is next to nothing along some unpenalised direction."""

    @property
    def failed(self) -> bool:
        return self.status is not Status.STOPPED

    @property
    def gradient(self) -> np.ndarray | None:
        """That of the smooth terms, where the loss has one at the point and the solver took it."""
        return self.model.at.gradient if self.model and not self.duality else None

    @property
    def hessian(self) -> np.ndarray | None:
        """Likewise. It may be approximate: good for a `Start`."""
        return self.model.at.hessian if self.model and not self.duality else None

    @property
    def gap(self) -> float | None:
        return self.duality.gap if self.duality else None

    @property
    def width(self) -> float | None:
        return self.duality.width if self.duality else None

    def failing(self, status: Status, message: str) -> "Solution":
        return replace(self, status=status, message=message, converged=False)

    def after(self, first: "Solution") -> "Solution":
        """This solution, with the history of the run that ended at its start."""
        earlier = Iterate(*(part[:-1] for part in first.history))
        return replace(self, history=stacked([earlier, self.history]))

    def to_outer(self, reparam: Reparam) -> "Solution":
        """In the coordinates of the problem that this one's restates."""
        points, values, gradients = self.history
        history = Iterate(reparam.to_outer(points), values, reparam.gradient_to_outer(gradients))
        duality = self.duality
        if duality is not None and duality.gradient is not None:
            duality = duality._replace(gradient=reparam.gradient_to_outer(duality.gradient))
        point = reparam.to_outer(self.point)
        return replace(self, point=point, history=history, params=None, model=None, duality=duality)


def stacked(iterates: Sequence[Iterate]) -> Iterate:
    """Single iterates, and stacks of them, as one stack."""
    points, values, gradients = zip(*iterates, strict=True)
    return Iterate(np.vstack(points), np.hstack(values), np.vstack(gradients))


class Solver(ABC):
    """A choice of algorithm with its settings, as users pass it.

    >>> import jaxreg
    >>> isinstance(jaxreg.solvers.Newton(), Solver)
    True
    """

    takes_any_coordinates: ClassVar[bool] = True
    """Whether it may be run on whitened columns or a working set. Otherwise they are only standardised.

    :meta private:
    """

    @abstractmethod
    def run(self, problem: LinearProblem, start: Start | None) -> Solution:
        """Minimise a linear model's objective.

        :meta private:
        """

    def objection(self, problem: LinearProblem) -> str | None:
        """What this solver cannot handle in the problem, if anything.

        :meta private:
        """
        return None

    @property
    def certified_tolerance(self) -> float:
        """The KKT residual within which its answers count as converged.

        :meta private:
        """
        return CERTIFIED_TOLERANCE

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
