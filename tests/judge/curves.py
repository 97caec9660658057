"""Seeded nonlinear models for `fit_curve`, and the verdict on its replies.

A curve's parameters are stationary exactly when no step improves its linearised model. That is a convex
problem, so the linear judge decides it, in the scales that hold at the answer.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from tests.judge.calls import Answer, with_warnings_checked
from tests.judge.cases import Case, Dice
from tests.judge.derivatives import jacobian
from tests.judge.formulas import SCALAR
from tests.judge.objective import Objective
from tests.judge.outcomes import Outcome, WrongAnswerError, require
from tests.judge.verdicts import Accuracy, Claim

ACCURACY = Accuracy(value=1e-7, slope=1e-4, prediction=1e-9)
# A Jacobian whose scaled columns are closer to dependent than this does not determine the parameters.
_LEAST_SINGULAR_VALUE = 1e-7


class Model(NamedTuple):
    function: Callable
    """`function(xp, p, x)`, where `xp` is NumPy or `jax.numpy`."""
    truth: tuple[float, ...]
    """For `x` from 0 to 4, and targets of about 1."""
    x_powers: tuple[int, ...]
    """The power of the unit of `x` in each parameter's unit."""


def _power(xp, base, exponent):
    """`base ** exponent`. NumPy's complex power, unlike JAX's real one, is not defined at a base of zero."""
    if xp is jnp:
        return base**exponent
    return np.where(base == 0, 0, np.where(base == 0, 1, base) ** exponent)


MODELS = {
    "decay": Model(lambda xp, p, x: p[0] * xp.exp(-p[1] * x) + p[2], (2.5, 1.3, 0.5), (0, -1, 0)),
    "michaelis-menten": Model(lambda xp, p, x: p[0] * x / (p[1] + x), (3, 0.4), (0, 1)),
    "sigmoid": Model(lambda xp, p, x: p[0] / (1 + xp.exp(p[1] * (p[2] - x))), (3, 2.5, 1.8), (0, -1, 1)),
    "peak": Model(
        lambda xp, p, x: p[0] * xp.exp(-(((x - p[1]) / p[2]) ** 2)) + p[3], (2, 1.7, 0.9, 0.6), (0, 1, 1, 0)
    ),
    "stretched": Model(lambda xp, p, x: p[0] * xp.exp(-_power(xp, x / p[1], p[2])), (2, 1.2, 0.6), (0, 1, 0)),
    "hill": Model(lambda xp, p, x: p[0] - p[0] / (1 + _power(xp, x / p[1], p[2])), (3, 0.5, 0.7), (0, 1, 0)),
    "damped wave": Model(
        lambda xp, p, x: p[0] * xp.exp(-p[1] * x) * xp.cos(p[2] * x), (2, 0.4, 2.2), (0, -1, -1)
    ),
}
LOSSES = ("squared", "huber", "squared", "quantile", "poisson")


@dataclass(frozen=True)
class Curve:
    model: str
    loss: str
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    truth: np.ndarray
    start: np.ndarray
    low: np.ndarray
    high: np.ndarray
    traits: list[str]

    def predict(self, params):
        return MODELS[self.model].function(np, params, self.x)

    def value(self, params):
        return np.average(SCALAR[self.loss].value(self.predict(params), self.y), weights=self.weights)

    def __str__(self):
        return f"{self.model}, {self.loss}, {len(self.y)} rows, from {self.start}: {self.traits}"


def draw(seed, model, loss, traits=None):
    """The noise is small enough that a minimum lies near the truth."""
    dice = Dice(seed, traits)
    rng = dice.rng
    function, usual, x_powers = MODELS[model]
    n = dice.pick([30, 200])
    x_unit = 10 ** rng.uniform(-4, 4) if dice.has("units", 0.5) else 1.0
    x = np.linspace(0, 4, n) * x_unit
    truth = np.array(usual) * rng.uniform(0.8, 1.25, len(usual)) * x_unit ** np.array(x_powers)
    if loss == "poisson":
        # The curve is the logarithm of the mean, and this lifts the counts into the thousands.
        truth[0] *= 3
        y = rng.poisson(np.exp(function(np, truth, x))).astype(float)
    else:
        y = function(np, truth, x) + (0 if dice.has("perfect", 0.1) else 0.02 * rng.normal(size=n))
    if loss == "huber":
        y[n // 2] += 1
    weights = rng.uniform(0.2, 5, n) if dice.has("weights") else None

    start = truth * rng.uniform(0.8, 1.25, len(truth))
    if dice.has("far start", 0.3):
        start = np.ones(len(truth)) if dice.has("ones", 0.5) else truth * 10 ** rng.uniform(-1, 1, len(truth))
    low, high = np.full(len(truth), -np.inf), np.full(len(truth), np.inf)
    if dice.has("bounds"):
        # About half of these cut the minimum off.
        low[:] = 0
        high[1] = truth[1] * rng.uniform(0.9, 1.1)
    return Curve(model, loss, x, y, weights, truth, np.clip(start, low, high), low, high, dice.traits)


class CurveAnswer(NamedTuple):
    params: np.ndarray
    value: float
    converged: bool


def ask(case):
    def model(params, x):
        return MODELS[case.model].function(jnp, params, x)

    keywords = {"loss": SCALAR[case.loss].loss, "weights": case.weights}
    if "bounds" in case.traits:
        keywords["bounds"] = (case.low, case.high)
    with jax.enable_x64(False):
        fit = with_warnings_checked(lambda: jaxreg.fit_curve(model, case.x, case.y, case.start, **keywords))
    return CurveAnswer(fit.params, fit.value, fit.converged)


def verdict(case, answer):
    with warnings.catch_warnings(action="ignore"):
        return _verdict(case, answer)


def _verdict(case, answer):
    is_near = "far start" not in case.traits
    require(np.all((case.low <= answer.params) & (answer.params <= case.high)), "a bound is broken")
    value = case.value(answer.params)
    rounding = 1e-9 * abs(value) + 1e-12
    require(abs(answer.value - value) <= rounding, f"`value` is {answer.value}, but the objective is {value}")
    if answer.converged:
        _check_minimum(case, answer.params)
        if is_near:
            at_truth = case.value(np.clip(case.truth, case.low, case.high))
            require(value <= at_truth + rounding, f"the objective is {value}, but {at_truth} at the truth")
        return Outcome.OPTIMUM

    require(not is_near, "not converged, from a start near the truth")
    require(value <= case.value(case.start) + rounding, "not converged, and worse than the start")
    try:
        _check_minimum(case, answer.params)
    except WrongAnswerError:
        return Outcome.OUT_OF_REACH
    raise WrongAnswerError("not converged, though the parameters are a strict local minimum")


def _check_minimum(case, params):
    # Columns in the parameters' own sizes, so that one which has all but vanished counts as dependent.
    sizes = np.maximum(abs(params), abs(case.truth))
    columns = jacobian(case.predict, params) * sizes
    require(np.isfinite(columns).all(), "the model has no derivative at the answer")
    inside = (case.low < params) & (params < case.high)
    # A height of zero on its bound switches other parameters off. Such a minimum is truly flat.
    off_the_bounds = np.where(inside, params, case.truth)
    switched_off = ~columns.any(axis=0) & jacobian(case.predict, off_the_bounds).any(axis=0)
    free = inside & ~switched_off
    _, values, directions = np.linalg.svd(columns[:, free], full_matrices=False)
    is_determined = np.all(values > _LEAST_SINGULAR_VALUE * np.linalg.norm(case.y) / len(case.y))
    require(is_determined, "a plateau: the curve does not respond to some direction")

    zeros = np.zeros(len(params))
    room = (case.low - params) / sizes, (case.high - params) / sizes
    rows = columns, case.y, case.weights, case.predict(params)
    linearised = Case(case.loss, "default", "array", True, *rows, False, zeros, zeros, *room, [])
    no_step = Answer(zeros, np.zeros(()), converged=True)
    Claim(Objective(linearised, SCALAR[case.loss]), no_step, ACCURACY).check_optimum()

    # The linearised model cannot tell a saddle from a minimum.
    value = case.value(params)
    for direction in (*directions, *-directions):
        nearby = params.copy()
        nearby[free] += 1e-3 * direction * abs(params[free])
        is_lower = (
            case.value(np.clip(nearby, case.low, case.high)) < value - ACCURACY.value * abs(value) - 1e-12
        )
        require(not is_lower, "a saddle: a point nearby is lower")
