"""Seeded objectives for `minimize`, and the verdict on its replies.

Each is a textbook function of `u`, in which everything has a size of about 1. jaxreg sees it only after a
rotation, a shift and a change of units; the judge works on `u`.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxreg
from tests.judge.calls import with_warnings_checked
from tests.judge.cases import Dice
from tests.judge.derivatives import jacobian
from tests.judge.outcomes import Outcome, UndecidedError, require

# In the textbook function's own units, where its values and curvatures are about 1.
_VALUE_TOLERANCE = 1e-9
_SLOPE_TOLERANCE = 1e-5


class Shape(NamedTuple):
    function: Callable
    """`function(xp, u)`, where `xp` is NumPy or `jax.numpy`."""
    has_minimum: bool = True


def _ramp(xp, u):
    return xp.arange(1, len(u) + 1) / len(u)


SHAPES = {
    "narrow bowl": Shape(lambda xp, u: xp.sum(1e4 ** -_ramp(xp, u) * u**2)),
    "soft maximum": Shape(lambda xp, u: xp.log(xp.sum(xp.exp(u) + xp.exp(-2 * u)))),
    "rosenbrock": Shape(lambda xp, u: xp.sum((u[1:] - u[:-1] ** 2) ** 2 + (1 - u[:-1]) ** 2 / 100)),
    "wells": Shape(lambda xp, u: xp.sum((u**2 - 1) ** 2 + 0.3 * _ramp(xp, u) * u)),
    "quartic": Shape(lambda xp, u: xp.sum(u**4)),
    "ring": Shape(lambda xp, u: (xp.sum(u**2) / len(u) - 1) ** 2),
    "straight sides": Shape(lambda xp, u: xp.sum(xp.sqrt(0.01 + u**2))),
    # Each of these falls for ever as `u[0]` grows.
    "exponential tail": Shape(lambda xp, u: xp.exp(-u[0]) + xp.sum(u[1:] ** 2), has_minimum=False),
    "slow tail": Shape(lambda xp, u: -xp.arctan(u[0]) + xp.sum(u[1:] ** 2), has_minimum=False),
    "gutter": Shape(lambda xp, u: -u[0] + xp.sum(u[1:] ** 2), has_minimum=False),
}


@dataclass(frozen=True)
class Function:
    shape: str
    rotation: np.ndarray
    origin: np.ndarray
    units: np.ndarray
    height: float
    """The unit of the value."""
    level: float
    """A constant added to the textbook function."""
    start: np.ndarray
    traits: list[str]

    def to_textbook(self, params):
        return self.rotation @ (params / self.units - self.origin)

    def from_textbook(self, u):
        return (self.rotation.T @ u + self.origin) * self.units

    def textbook(self, u):
        return SHAPES[self.shape].function(np, u)

    def __str__(self):
        return f"{self.shape}, {len(self.start)} parameters: {self.traits}"


def draw(seed, shape, size):
    dice = Dice(seed)
    rng = dice.rng
    rotation = np.linalg.qr(rng.normal(size=(size, size)))[0] if dice.has("rotated", 0.5) else np.eye(size)
    origin = 100 * rng.normal(size=size) if dice.has("shifted", 0.3) else np.zeros(size)
    units = 10 ** rng.uniform(-6, 6, size) if dice.has("units", 0.5) else np.ones(size)
    height = 10 ** rng.uniform(-9, 9) if dice.has("height", 0.5) else 1.0
    level = 100.0 if dice.has("level", 0.3) else 0.0
    # For the wells and the ring, zero is at or beside a maximum.
    u = np.zeros(size) if dice.has("start at zero") else rng.uniform(-2, 2, size)
    start = (rotation.T @ u + origin) * units
    return Function(shape, rotation, origin, units, height, level, start, dice.traits)


class FunctionAnswer(NamedTuple):
    params: np.ndarray
    value: float
    converged: bool


def ask(case):
    def objective(params, rotation, origin, units, height, level):
        return height * (SHAPES[case.shape].function(jnp, rotation @ (params / units - origin)) + level)

    args = (case.rotation, case.origin, case.units, np.array(case.height), np.array(case.level))
    found = with_warnings_checked(lambda: jaxreg.minimize(objective, case.start, args))
    return FunctionAnswer(found.params, found.value, found.converged)


def verdict(case, answer):
    with warnings.catch_warnings(action="ignore"):
        return _verdict(case, answer)


def _verdict(case, answer):
    if not SHAPES[case.shape].has_minimum:
        require(not answer.converged, "converged, but no minimum exists")
        return Outcome.NO_MINIMUM
    require(answer.converged, "not converged, though every path downhill ends in a minimum")
    u = case.to_textbook(answer.params)
    value, reported = case.textbook(u), answer.value / case.height - case.level
    require(
        abs(reported - value) <= _VALUE_TOLERANCE, f"`value` means {reported}, but the function is {value}"
    )
    slope = abs(jacobian(case.textbook, u)).max()
    require(slope <= _SLOPE_TOLERANCE, f"a slope of {slope:.1e} is left")

    lowest = _rival(case, u)
    require(value <= lowest + _VALUE_TOLERANCE, f"the function is {value}, but SciPy goes on to {lowest}")
    if not lowest <= value + 100 * _VALUE_TOLERANCE:
        raise UndecidedError(f"SciPy does not come back to {value}, but stops at {lowest}")
    return Outcome.OPTIMUM


def _rival(case, u):
    """The value that SciPy's BFGS reaches from a nudge away: it returns to a minimum, and leaves a saddle."""
    nudged = u + 0.01 * np.random.default_rng(0).normal(size=len(u))
    found = scipy.optimize.minimize(
        case.textbook,
        nudged,
        jac=lambda u: jacobian(case.textbook, u),
        method="BFGS",
        options={"gtol": 1e-10},
    )
    return found.fun
