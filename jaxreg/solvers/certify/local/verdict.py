"""What the optimality test can find."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from jaxreg.backend import Array

_MOST_GROWTH = 1e15
"""Beside a parameter that has grown by this factor, numbers of its first size are lost in rounding."""
_RUN_OFF = 3
"""A fall that never turns, and carries a parameter this many times farther out, seems endless."""
_CRAWL = 1.5
"""Falls that carried a parameter this far out and then became flat were a tail. A hinge ends close by."""


class Finding(IntEnum):
    """The first two pass. Where directions differ, the later finding is the one reported."""

    MINIMUM = 0
    FLAT = 1
    """A minimum, with other points nearby that are as low."""
    ROUGH = 2
    """Values and slopes disagree, as in noise or at a jump."""
    SHORT = 3
    """The solver stopped short of lower points."""
    ASYMPTOTE = 4
    PLATEAU = 5
    """Level only through underflow or saturation."""
    WALL = 6
    """At the edge of where the objective is finite."""
    SADDLE = 7


class Verdict(NamedTuple):
    finding: Finding
    direction: Array
    """Along which the finding was made, in scaled parameters."""
    lowest: Array
    """The lowest point seen. If it is not the candidate, a solver can go on from it."""
    least: Array
    """The value there."""
    blocked: Array
    """The parameters whose slope promises a fall that does not come, as at a kink. They stall a solver."""

    @classmethod
    def clear(cls, point: Array, value: Array) -> "Verdict":
        """The verdict where nothing was found."""
        return cls(Finding.MINIMUM, np.zeros_like(point), point, value, np.zeros(len(point), bool))

    @property
    def passed(self) -> bool:
        return self.finding <= Finding.FLAT

    def combined(self, other: "Verdict") -> "Verdict":
        graver = other if other.finding > self.finding else self
        lower = other if other.least < self.least else self
        blocked = self.blocked | other.blocked
        return Verdict(graver.finding, graver.direction, lower.lowest, lower.least, blocked)

    def runs_off(self, point: Array, growth: float = _RUN_OFF) -> bool:
        """Whether the way from the candidate to the lowest point looks like a fall without end."""
        farther = (point != 0) & (abs(self.lowest) > growth * abs(point))
        return self.finding in (Finding.ASYMPTOTE, Finding.PLATEAU) and bool(farther.any())

    def unless_run_off(self, point: Array, start: Array) -> "Verdict":
        """Fail a flat verdict on parameters that have grown until the data is lost in their rounding.

        So far out, no number at the point itself can tell an asymptote from a redundancy.
        """
        run_off = (start != 0) & (abs(point) > _MOST_GROWTH * abs(start))
        if self.finding == Finding.FLAT and run_off.any():
            return self._replace(finding=Finding.ASYMPTOTE, direction=run_off * 1.0)
        return self


class Pursuit(NamedTuple):
    """What the verdicts of successive descents have shown of a fall without end.

    Far enough down such a slope rounding makes it look flat, so the last verdict alone would pass.
    """

    first: Array | None = None
    """The point at which the present run of falls began."""
    leapt: bool = False
    """Whether the last fall alone looked endless."""
    crept: bool = False
    """Whether the run of them does."""

    def after(self, point: Array, verdict: Verdict) -> "Pursuit":
        if verdict.finding not in (Finding.ASYMPTOTE, Finding.PLATEAU):
            return Pursuit()
        first = point if self.first is None else self.first
        return Pursuit(first, verdict.runs_off(point), verdict.runs_off(first, _CRAWL))

    def is_endless(self, verdict: Verdict) -> bool:
        """Given the verdict after one more descent."""
        if verdict.finding == Finding.FLAT:
            return self.leapt or self.crept
        return self.leapt and verdict.finding == Finding.ASYMPTOTE
