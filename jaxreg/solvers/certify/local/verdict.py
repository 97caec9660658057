"""What the optimality test can find, and what each finding means to a user."""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from jaxreg.errors import listed
from jaxreg.solvers.base import Solution, Status
from jaxreg.solvers.certify.local.candidate import Candidate

_MOST_GROWTH = 1e15  # Beside a parameter that has grown so much, numbers of its first size are lost.
_NAMED_SHARE = 0.1  # Of a direction's largest entry, from which a message names a parameter.


class Finding(IntEnum):
    """The first two pass. Where directions differ, the later finding is the one reported."""

    MINIMUM = 0
    FLAT = 1  # A minimum, with other points nearby that are as low.
    NONSMOOTH = 2  # Values and slopes disagree, as in noise or at a jump.
    LOWER_POINT = 3  # The solver stopped short.
    ASYMPTOTE = 4
    PLATEAU = 5  # Level only through underflow or saturation.
    DOMAIN_EDGE = 6  # The objective is not finite just beyond.
    SADDLE = 7
    UNBOUNDED = 8  # Only a descent's course can show this.


FAILURES = {
    Finding.NONSMOOTH: (
        Status.NO_PROGRESS,
        "The objective's values and slopes disagree near the result, so no minimum can be confirmed. It is "
        "not smooth there, or is lost in rounding.",
    ),
    Finding.LOWER_POINT: (
        Status.NOT_OPTIMAL,
        "Lower points still lie nearby, along a valley that may have no minimum. Start again from the "
        "result, or elsewhere.",
    ),
    Finding.ASYMPTOTE: (
        Status.DIVERGENCE,
        "The objective keeps falling, ever more slowly, so it has no minimum along this path (as when "
        "classes are separated). Add a penalty, or start elsewhere.",
    ),
    Finding.PLATEAU: (
        Status.NOT_OPTIMAL,
        "The objective is level here only because terms of it underflow or saturate, so this is no minimum. "
        "Start elsewhere, or add a penalty.",
    ),
    Finding.DOMAIN_EDGE: (
        Status.NO_PROGRESS,
        "The objective is not finite just beyond the result, and has no minimum before that edge. "
        "Transform the parameters so that all values are allowed, as with exp.",
    ),
    Finding.SADDLE: (
        Status.SADDLE,
        "The gradient is zero, but at a saddle point, not a minimum. Leave solver out.",
    ),
    Finding.UNBOUNDED: (
        Status.DIVERGENCE,
        "The objective falls without bound, so it has no minimum. Check its sign.",
    ),
}
_CURVE_MESSAGES = {
    Finding.ASYMPTOTE: (
        "The fit keeps improving as {} grow without bound or fade away, so this is no minimum. "
        "Start nearer the data, set bounds, or simplify the model."
    ),
    Finding.PLATEAU: (
        "The model does not respond to {} where the fit ended, since terms of it underflow or saturate, "
        "so this is no minimum. Start nearer the data."
    ),
    Finding.DOMAIN_EDGE: (
        "The model or its loss is not finite just beyond this value of {}, and has no minimum before "
        "that edge. Set bounds, or start elsewhere."
    ),
}


class Verdict(NamedTuple):
    finding: Finding
    point: np.ndarray
    """The solver's, or that with zeros for the parameters that had all but vanished."""
    direction: np.ndarray
    """Along which the finding was made, in scaled parameters."""
    lowest: np.ndarray
    """The lowest point seen. If it is not `point`, a solver can go on from it."""
    least: float
    """The value there."""
    blocked: np.ndarray
    """The parameters whose slope predicts a decrease that does not come, as at a kink."""

    @classmethod
    def minimum(cls, candidate: Candidate) -> "Verdict":
        point = candidate.point
        nowhere = np.zeros_like(point)
        return cls(Finding.MINIMUM, point, nowhere, point, candidate.at.value, nowhere != 0)

    @property
    def passed(self) -> bool:
        return self.finding <= Finding.FLAT

    def combined(self, other: "Verdict") -> "Verdict":
        """The graver finding, and the lower point."""
        graver = other if other.finding > self.finding else self
        lower = other if other.least < self.least else self
        return graver._replace(lowest=lower.lowest, least=lower.least, blocked=self.blocked | other.blocked)

    def unless_diverged(self, start: np.ndarray) -> "Verdict":
        """Far enough from the start, nothing at the point itself tells an asymptote from a redundancy."""
        diverged = (start != 0) & (abs(self.point) > _MOST_GROWTH * abs(start))
        if self.finding is Finding.FLAT and diverged.any():
            return self._replace(finding=Finding.ASYMPTOTE, direction=diverged * 1.0)
        return self

    def failed(self, solution: Solution, names: Sequence[str]) -> Solution:
        """The solution, with why it did not pass. `names` are a curve's parameters; a function has none."""
        status, message = FAILURES[self.finding]
        shares = abs(self.direction)
        involved = tuple(np.flatnonzero(shares >= _NAMED_SHARE * shares.max()).tolist())
        if names and self.finding in _CURVE_MESSAGES:
            message = _CURVE_MESSAGES[self.finding].format(listed([names[j] for j in involved]))
        return replace(solution.failing(status, message), involved=involved)
