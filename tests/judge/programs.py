"""Convex programmes for `minimize`, with kinks and constraints and in any units, against a conic solver."""

import warnings
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

import jaxreg
from jaxreg import constraints
from tests.judge.cases import Dice
from tests.judge.outcomes import Outcome, UndecidedError, require

# Each is of the residuals, in JAX and in cvxpy's atoms.
OBJECTIVES = {
    "squares": (lambda r: r @ r, lambda cp, r: cp.sum_squares(r)),
    "absolute": (lambda r: abs(r).sum(), lambda cp, r: cp.norm1(r)),
    "largest": (lambda r: abs(r).max(), lambda cp, r: cp.norm_inf(r)),
    "norm": (lambda r: jnp.linalg.norm(r) + abs(r[:3]).sum(), lambda cp, r: cp.norm(r) + cp.norm1(r[:3])),
    "softplus": (lambda r: jnp.logaddexp(r, -r).sum(), lambda cp, r: cp.sum(cp.logistic(2 * r) - r)),
}
SETS = ["bounds", "rows", "ball", "l1 ball"]
_TOLERANCE, _FEASIBLE = 1e-6, 1e-8


@dataclass(frozen=True)
class Programme:
    objective: str
    within: str
    X: np.ndarray
    y: np.ndarray
    A: np.ndarray
    low: np.ndarray
    high: np.ndarray
    radius: np.ndarray
    units: np.ndarray
    height: np.ndarray
    start: np.ndarray
    traits: list[str]

    def __str__(self):
        return f"{self.objective} within {self.within}: {self.traits}"


def draw(seed, objective, within):
    dice, (n, d) = Dice(seed), (30, 8)
    rng = dice.rng
    X, A = rng.normal(size=(n, d)) + rng.normal(size=(n, 1)), rng.normal(size=(10, d))
    y = X @ rng.normal(size=d) + rng.normal(size=n)
    if dice.has("repeated row"):
        A[1] = 2 * A[0]
    # Every set holds this point. The first two rows are equalities.
    inside, room = rng.normal(size=d) / 10, rng.choice([0.1, 1, np.inf], (2, 10)) * np.ones(10)
    room[:, :2] = 0
    units = 10 ** rng.uniform(-4, 4, d) if dice.has("units", 0.5) else np.ones(d)
    height = 10 ** rng.uniform(-6, 6) if dice.has("height", 0.5) else 1.0
    start = units * dice.pick([0, 1, 30]) * rng.normal(size=d)
    radius = 10 ** rng.uniform(-1, 1)
    limits = A, A @ inside - room[0], A @ inside + room[1], np.array(radius)
    return Programme(objective, within, X, y, *limits, units, np.array(height), start, dice.traits)


def ask(case):
    def objective(params, X, y, height):
        return height * OBJECTIVES[case.objective][0](X @ params - y)

    sets = {
        "bounds": {"bounds": (-case.radius * case.units, case.radius * case.units)},
        "rows": {"constraints": [constraints.linear(case.A / case.units, case.low, case.high)]},
        "ball": {
            "constraints": [
                constraints.function(lambda p: jnp.sum((p / case.units) ** 2), None, case.radius**2)
            ]
        },
        "l1 ball": {
            "constraints": [constraints.function(lambda p: abs(p / case.units).sum(), None, case.radius)]
        },
    }
    with warnings.catch_warnings(action="ignore"):
        return jaxreg.minimize(
            objective, case.start, (case.X / case.units, case.y, case.height), **sets[case.within]
        )


def verdict(case, found):
    import cvxpy as cp

    require(found.converged, found.message)
    u = cp.Variable(len(case.start))
    above, below = case.low > -np.inf, case.high < np.inf
    limits = {
        "bounds": [cp.abs(u) <= case.radius],
        "rows": [case.A[above] @ u >= case.low[above], case.A[below] @ u <= case.high[below]],
        "ball": [cp.norm(u) <= case.radius],
        "l1 ball": [cp.norm1(u) <= case.radius],
    }[case.within]
    problem = cp.Problem(cp.Minimize(OBJECTIVES[case.objective][1](cp, case.X @ u - case.y)), limits)
    least = problem.solve("CLARABEL")
    if problem.status != cp.OPTIMAL:
        raise UndecidedError("The conic solver failed.")
    u.value = found.params / case.units
    require(all(np.max(limit.violation()) <= _FEASIBLE for limit in limits), "It is not feasible.")
    value = problem.objective.value
    require(abs(found.value / case.height - value) <= 1e-12 * value, "`value` is not the objective there.")
    require(
        value <= least * (1 + _TOLERANCE), f"Its objective is {value:.10g}, but {least:.10g} is possible."
    )
    return Outcome.OPTIMUM
