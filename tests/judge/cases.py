"""Seeded linear problems: loss x penalty x solver x form of input, with awkward traits mixed in."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from tests.judge.calls import FORMS, SOLVERS
from tests.judge.formulas import FORMULAS, SCALAR

# With more rows than this, a problem may have traits that would mislead a sample of them.
_MANY_ROWS = 1000


@dataclass(frozen=True)
class Case:
    loss: str
    solver: str
    form: str
    x64: bool
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    offset: np.ndarray | None
    intercept: bool
    l1: np.ndarray
    l2: np.ndarray
    low: np.ndarray
    high: np.ndarray
    traits: list[str]

    @property
    def is_constrained(self):
        return bool(self.l1.any()) or "bounds" in self.traits

    def __str__(self):
        return f"{self.loss}, {self.solver}, {self.form}, {self.X.shape}, x64={self.x64}: {self.traits}"


class Dice:
    """A random generator that records the traits it has dealt, and obeys those that the caller forces."""

    def __init__(self, seed, forced=None):
        self.rng = np.random.default_rng(seed)
        self.forced = forced or {}
        self.traits = []

    def has(self, trait, chance=0.2):
        if self.forced.get(trait, self.rng.random() < chance):
            self.traits.append(trait)
        return trait in self.traits

    def pick(self, options, chances=None, fixed=None):
        drawn = list(options)[self.rng.choice(len(options), p=chances)]
        return drawn if fixed is None else fixed


def draw(seed, *, loss=None, solver=None, form=None, x64=None, n=None, d=None, n_outputs=3, traits=None):
    """A problem. What is left out is random; `traits` maps a trait's name to whether it is present.

    Tests keep seeds that once found a fault, so the order of the random draws must not change.
    """
    dice = Dice(seed, traits)
    loss = dice.pick(SCALAR, fixed=loss)
    form = dice.pick(FORMS, fixed=form)
    x64 = dice.pick([False, True], fixed=x64)
    solver = dice.pick(SOLVERS, [0.73, 0.15, 0.02, 0.02, 0.04, 0.02, 0.02], solver)
    n = dice.pick([1, 2, 5, 12, 40, 200], [0.04, 0.06, 0.15, 0.2, 0.3, 0.25], n)
    d = dice.pick([1, 2, 5, 15, 110], [0.2, 0.25, 0.3, 0.2, 0.05], d)
    is_float32 = form == "float32" or (form in ("jax", "solve") and not x64)

    factors = _factors(dice, n, d)
    slopes = dice.rng.normal(size=d if loss in SCALAR else (d, n_outputs))
    signal = (factors - factors.mean(axis=0)) @ slopes / np.sqrt(2 * d)
    y = draw_targets(dice, FORMULAS[loss].targets, signal)
    X, units = _columns(dice, factors, form, is_float32)
    weights = _weights(dice, n)
    l1 = _strengths(dice, "l1", d) * units
    l2 = _strengths(dice, "l2", d) * units**2
    low, high = _bounds(dice, units)
    # A far column that a bound keeps in use would overflow an exponential without the intercept's help.
    needs_intercept = "far" in dice.traits and "bounds" in dice.traits
    intercept = not dice.has("no intercept", 0 if needs_intercept else 0.2)
    offset = dice.rng.normal(size=n) if loss in SCALAR and dice.has("offset") else None
    if n > _MANY_ROWS and dice.has("sorted"):
        order = np.argsort(y.reshape(n, -1)[:, 0], kind="stable")
        X, y = X[order], y[order]
    if form == "solve" and is_float32:
        y, weights, offset, l1, l2, low, high = map(_as_float32, (y, weights, offset, l1, l2, low, high))
    return Case(loss, solver, form, x64, X, y, weights, offset, intercept, l1, l2, low, high, dice.traits)


def _as_float32(values):
    return None if values is None else values.astype(np.float32).astype(float)


def _factors(dice, n, d):
    """The columns before they get their units: of about unit size."""
    rng = dice.rng
    if dice.has("tied rows"):
        factors = rng.integers(0, 3, (n, d)).astype(float)
    else:
        factors = rng.normal(size=(n, d)) + rng.normal(size=(n, 1))
    if n > _MANY_ROWS and dice.has("rare column"):
        factors[:, -1] = np.isin(np.arange(n), rng.choice(n, 12))
    if dice.forced.get("mostly zero") and dice.has("mostly zero"):
        factors *= rng.random((n, d)) < 0.05
    return factors


def draw_targets(dice, kind, signal):
    rng = dice.rng
    if kind in ("binary", "labels"):
        return (rng.random(len(signal)) < expit(signal)).astype(float)
    if kind in ("classes", "class counts"):
        trials = 1 if kind == "classes" else rng.integers(1, 6, len(signal))
        counts = rng.multinomial(trials, softmax(signal, axis=1)).astype(float)
        # The first rows hold one of each class, so that the labels tell how many there are.
        counts[: counts.shape[1]] = np.eye(counts.shape[1])
        return counts
    if kind in ("counts", "positive"):
        mean = np.exp(signal / 2) * (1e5 if dice.has("large targets", 0.15) else 1)
        return rng.poisson(mean).astype(float) if kind == "counts" else rng.gamma(2, mean)
    y = signal if dice.has("perfect", 0.1) else signal + rng.standard_t(3, signal.shape)
    if dice.has("tied targets"):
        y = np.round(y)
    if dice.has("large targets", 0.15):
        y = y * 1e4
    if dice.has("outlier", 0.1):
        y[0] += 1e6
    return y


def _columns(dice, factors, form, is_float32):
    """`X`, which its form holds without rounding, and each column's unit."""
    rng, (n, d) = dice.rng, factors.shape
    if d > 2 and dice.has("nearly dependent", 0.1):
        factors[:, 1] = factors[:, 0] + 1e-4 * rng.normal(size=n)
    if n > _MANY_ROWS and dice.has("high leverage"):
        factors[rng.choice(n, 3), 0] *= 300
    if dice.has("far"):
        origins = 10 ** rng.uniform(2, 3 if is_float32 else 7, d)
        factors = factors + origins * (rng.random(d) < 0.5)
    decades = 12 if dice.has("extreme units", 0.3) else 1
    units = 10 ** rng.uniform(-decades, decades, d)
    if form == "integers":
        units = np.full(d, 8.0)
        X = np.round(factors * units)
    else:
        X = _as_float32(factors * units) if is_float32 else factors * units
    if d > 1 and dice.has("duplicate"):
        X[:, -1] = X[:, 0] * rng.choice([1, -2])
        units[-1] = units[0]
    if dice.has("constant", 0.1):
        X[:, d // 2] = rng.choice([0, 1, 3])
        units[d // 2] = 1
    return X, units


def _weights(dice, n):
    if not dice.has("weights", 0.4):
        return None
    weights = 10 ** dice.rng.uniform(-2, 1, n) * 10.0 ** dice.rng.choice([0, 0, -9, 9])
    if dice.has("zero weights", 0.5):
        weights[1:] *= dice.rng.random(n - 1) < 0.7
    return weights


def _strengths(dice, name, d):
    """For columns of unit size. Some are left free, unless the caller forces the penalty."""
    strength = dice.has(name, 0.3) * 10 ** dice.rng.uniform(-4, 0)
    penalised = dice.rng.random(d) < dice.rng.choice([0.7, 1])
    return strength * (penalised | (name in dice.forced))


def _bounds(dice, units):
    low, high = [(0, np.inf), (-0.1, 0.1), (0.01, np.inf), (-np.inf, 1e9)][dice.rng.integers(4)]
    if not dice.has("bounds"):
        low, high = -np.inf, np.inf
    return low / units, high / units
