"""Seeded problems over loss x penalty x solver x input form, and a judge that shares no code with jaxreg.

`python -m tests.random_problems FIRST LAST` tries a range of seeds, and prints each that fails.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import scipy.sparse
from scipy.optimize import linprog
from scipy.special import expit, log_ndtr

import jaxreg
from jaxreg import losses, penalties, solvers


class Kind(NamedTuple):
    """A loss, written out again: in NumPy, with its slope if it is smooth, and for cvxpy if it is conic."""

    loss: Any
    targets: str
    value: Callable
    slope: Callable | None
    conic: Callable | None


def huber(delta, loss):
    return Kind(
        loss,
        "real",
        lambda p, y: np.where(abs(p - y) < delta, (p - y) ** 2 / 2, delta * (abs(p - y) - delta / 2)),
        lambda p, y: np.clip(p - y, -delta, delta),
        lambda cp, p, y: cp.huber(p - y, delta) / 2,
    )


ABSOLUTE = Kind(losses.absolute, "real", lambda p, y: abs(p - y), None, lambda cp, p, y: cp.abs(p - y))
KINDS = {
    "squared": Kind(
        losses.squared,
        "real",
        lambda p, y: (p - y) ** 2 / 2,
        lambda p, y: p - y,
        lambda cp, p, y: cp.square(p - y) / 2,
    ),
    "absolute": ABSOLUTE,
    "quantile": Kind(
        losses.quantile(0.9),
        "real",
        lambda p, y: np.maximum(0.1 * (p - y), 0.9 * (y - p)),
        None,
        lambda cp, p, y: cp.maximum(0.1 * (p - y), 0.9 * (y - p)),
    ),
    "huber": huber(0.5, losses.huber(0.5)),
    "scaled huber": huber(np.nan, losses.huber()),
    "log_cosh": Kind(
        losses.log_cosh,
        "real",
        lambda p, y: np.logaddexp(p - y, y - p) - np.log(2),
        lambda p, y: np.tanh(p - y),
        lambda cp, p, y: cp.logistic(2 * (p - y)) - (p - y),
    ),
    "logistic": Kind(
        losses.logistic,
        "binary",
        lambda p, y: np.logaddexp(0, (1 - 2 * y) * p),
        lambda p, y: (1 - 2 * y) * expit((1 - 2 * y) * p),
        lambda cp, p, y: cp.logistic(cp.multiply(1 - 2 * y, p)),
    ),
    "probit": Kind(
        losses.probit,
        "binary",
        lambda p, y: -log_ndtr((2 * y - 1) * p),
        lambda p, y: (1 - 2 * y) * np.exp(-p * p / 2 - log_ndtr((2 * y - 1) * p)) / np.sqrt(2 * np.pi),
        None,
    ),
    "poisson": Kind(
        losses.poisson,
        "counts",
        lambda p, y: np.exp(p) - y * p,
        lambda p, y: np.exp(p) - y,
        lambda cp, p, y: cp.exp(p) - cp.multiply(y, p),
    ),
    "gamma": Kind(
        losses.gamma,
        "positive",
        lambda p, y: y * np.exp(-p) + p,
        lambda p, y: 1 - y * np.exp(-p),
        lambda cp, p, y: cp.multiply(y, cp.exp(-p)) + p,
    ),
    "tweedie": Kind(
        losses.tweedie(1.5),
        "counts",
        lambda p, y: 2 * np.exp(p / 2) + 2 * y * np.exp(-p / 2 * (y > 0)),
        lambda p, y: np.exp(p / 2) - y * np.exp(-p / 2 * (y > 0)),
        lambda cp, p, y: 2 * cp.exp(p / 2) + 2 * cp.multiply(y, cp.exp(cp.multiply(-p, (y > 0) / 2))),
    ),
    "negative_binomial": Kind(
        losses.negative_binomial(1),
        "counts",
        lambda p, y: (y + 1) * np.logaddexp(0, p) - y * p,
        lambda p, y: (y + 1) * expit(p) - y,
        lambda cp, p, y: cp.multiply(y + 1, cp.logistic(p)) - cp.multiply(y, p),
    ),
    "own abs": ABSOLUTE._replace(loss=lambda p, y: jnp.abs(p - y)),
    "own hinge": Kind(
        lambda p, y: jnp.maximum(0, 1 - (2 * y - 1) * p),
        "labels",
        lambda p, y: np.maximum(0, 1 - (2 * y - 1) * p),
        None,
        lambda cp, p, y: cp.pos(1 - cp.multiply(2 * y - 1, p)),
    ),
    "own expectile": Kind(
        lambda p, y: jnp.where(p < y, 0.8, 0.2) * (p - y) ** 2,
        "real",
        lambda p, y: np.where(p < y, 0.8, 0.2) * (p - y) ** 2,
        lambda p, y: np.where(p < y, 1.6, 0.4) * (p - y),
        lambda cp, p, y: 0.8 * cp.square(cp.pos(y - p)) + 0.2 * cp.square(cp.pos(p - y)),
    ),
}
SOLVERS = {
    "default": None,
    "newton": solvers.Newton(),
    "closed form": solvers.ClosedForm(),
    "interior point": solvers.InteriorPoint(),
    "descent": solvers.GradientDescent(),
    "adam": optax.adam(0.05),
    "lbfgs": optax.lbfgs(),
}
FIRST_ORDER = ("descent", "adam", "lbfgs")


def columns(X):
    return {f"c{j}": column for j, column in enumerate(X.T)}


FORMS = {
    "array": lambda X: X,
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X[::-1], 2, axis=1)[::-1, ::2],
    "big-endian": lambda X: X.astype(">f8"),
    "list": np.ndarray.tolist,
    "float32": lambda X: X.astype(np.float32),
    "integers": lambda X: X.astype(np.int64),
    "masked": np.ma.array,
    "sparse": scipy.sparse.csr_array,
    "jax": jnp.asarray,
    "dict": columns,
    "pandas": lambda X: pd.DataFrame(columns(X)),
    "polars": lambda X: pl.DataFrame(columns(X)),
    "arrow": lambda X: pa.table(columns(X)),
    "formula": columns,
    "stream": lambda X: X,
}


@dataclass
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

    def __str__(self):
        return f"{self.loss}, {self.solver}, {self.form}, {self.X.shape}, x64={self.x64}: {self.traits}"


def draw(seed, **fixed):
    """A problem. `loss`, `solver`, `form`, `n` and `d` may be fixed."""
    rng, traits = np.random.default_rng(seed), []

    def has(trait, chance=0.2):
        traits.extend([trait] * (rng.random() < chance))
        return trait in traits

    def pick(name, options, chances=None):
        return fixed.get(name, list(options)[rng.choice(len(options), p=chances)])

    loss, form, x64 = pick("loss", KINDS), pick("form", FORMS), bool(rng.integers(2))
    solver = pick("solver", SOLVERS, [0.73, 0.15, 0.02, 0.02, 0.04, 0.02, 0.02])
    n = pick("n", [1, 2, 5, 12, 40, 200], [0.04, 0.06, 0.15, 0.2, 0.3, 0.25])
    d = pick("d", [1, 2, 5, 15, 110], [0.2, 0.25, 0.3, 0.2, 0.05])
    z = (
        rng.integers(0, 3, (n, d)) * 1.0
        if has("tied rows")
        else rng.normal(size=(n, d)) + rng.normal(size=(n, 1))
    )
    y = _targets(rng, KINDS[loss].targets, (z - z.mean(axis=0)) @ rng.normal(size=d) / np.sqrt(2 * d), has)
    if d > 2 and has("nearly dependent", 0.1):
        z[:, 1] = z[:, 0] + 1e-4 * rng.normal(size=n)
    narrow = form == "float32" or (form == "jax" and not x64)
    z = z + (10 ** rng.uniform(2, 3 if narrow else 7, d) * (rng.random(d) < 0.5) if has("far") else 0)
    units = 10 ** (rng.uniform(-12, 12, d) if has("extreme units", 0.3) else rng.uniform(-1, 1, d))
    units = np.full(d, 8.0) if form == "integers" else units
    X = np.round(z * units) if form == "integers" else (z * units).astype(np.float32 if narrow else float)
    X = X.astype(float)
    if d > 1 and has("duplicate"):
        X[:, -1], units[-1] = X[:, 0] * rng.choice([1, -2]), units[0]
    if has("constant", 0.1):
        X[:, d // 2], units[d // 2] = rng.choice([0, 1, 3]), 1
    weights = 10 ** rng.uniform(-2, 1, n) * 10.0 ** rng.choice([0, 0, -9, 9]) if has("weights", 0.4) else None
    if weights is not None and has("zero weights", 0.5):
        weights[1:] *= rng.random(n - 1) < 0.7
    l1, l2 = (
        has(name, 0.3) * 10 ** rng.uniform(-4, 0) * (rng.random(d) < rng.choice([0.7, 1])) * units**power
        for name, power in (("l1", 1), ("l2", 2))
    )
    ends = [(0, np.inf), (-0.1, 0.1), (0.01, np.inf), (-np.inf, 1e9)][rng.integers(4)]
    low, high = (end / units for end in (ends if has("bounds") else (-np.inf, np.inf)))
    # A far column that a bound keeps in use would overflow an exponential without the intercept's help.
    intercept = not has("no intercept", 0 if "far" in traits and "bounds" in traits else 0.2)
    offset = rng.normal(size=n) if has("offset") else None
    return Case(loss, solver, form, x64, X, y, weights, offset, intercept, l1, l2, low, high, traits)


def _targets(rng, kind, signal, has):
    if kind in ("binary", "labels"):
        return (rng.random(len(signal)) < expit(signal)) * 1.0
    if kind != "real":
        mean = np.exp(signal / 2) * (1e5 if has("large targets", 0.15) else 1)
        return rng.poisson(mean) * 1.0 if kind == "counts" else rng.gamma(2, mean)
    y = signal + (0 if has("perfect", 0.1) else rng.standard_t(3, len(signal)))
    y = (np.round(y) if has("tied targets") else y) * (1e4 if has("large targets", 0.15) else 1)
    y[0] += 1e6 * has("outlier", 0.1)
    return y


def fitted(case):
    """Fit the case in its form. Its arrays are read-only, and rows that must be ignored hold junk."""
    X, y, weights, offset = (
        None if a is None else a.copy() for a in (case.X, case.y, case.weights, case.offset)
    )
    if weights is not None:
        X[weights == 0] = 1e15
    keywords = {"loss": KINDS[case.loss].loss, "solver": SOLVERS[case.solver], "intercept": case.intercept}
    if case.l1.any() or case.l2.any():
        keywords["penalty"] = penalties.Penalty(case.l1, case.l2)
    if "bounds" in case.traits:
        keywords["bounds"] = (case.low, case.high)
    if case.form == "masked":
        X, y, weights, offset = (
            None if a is None else np.insert(a, 0, 7, 0) for a in (X, y, weights, offset)
        )
        X, keywords["missing"] = np.ma.array(X, mask=np.arange(X.size).reshape(X.shape) == 0), "drop"
    for array in (X, y, weights, offset):
        if array is not None:
            array.flags.writeable = False
    keywords |= {"weights": weights, "offset": offset}
    with jax.enable_x64(case.x64):
        if case.form == "stream":
            cuts = [1, len(y) // 2 + 1]
            return jaxreg.fit_batches(
                lambda: zip(np.split(X, cuts), np.split(y, cuts), strict=True), **keywords
            )
        if case.form == "formula":
            return jaxreg.fit("y ~ " + " + ".join(columns(X)), columns(X) | {"y": y}, **keywords)
        return jaxreg.fit(FORMS[case.form](X), y, **keywords)


class Judge:
    """The case on standardised columns and rows of positive weight."""

    def __init__(self, case):
        n = len(case.y)
        weights = np.ones(n) if case.weights is None else case.weights
        used, self.case = weights > 0, case
        self.X, self.y, self.weights = case.X[used], case.y[used], weights[used] / weights.sum()
        self.offset = (np.zeros(n) if case.offset is None else case.offset)[used]
        centred = self.X - self.X[0] * case.intercept
        self.scale = np.abs(centred).max(axis=0)
        self.scale = np.where(self.scale > 0, self.scale, np.abs(self.X[0]) + (self.X[0] == 0))
        self.z = np.column_stack([np.ones(used.sum()) * case.intercept, centred / self.scale])

    def penalty(self, coef):
        return self.case.l1 @ abs(coef) + self.case.l2 @ coef**2 / 2

    def escapes(self):
        """Whether some direction lowers the loss for ever, by linear programming."""
        case, kind = self.case, KINDS[self.case.loss].targets
        if kind not in ("binary", "counts"):
            return False
        held, monotone = case.l1 + case.l2 > 0, (self.y == 0) | (kind == "binary")
        room = [(-1, 1), *zip(-1.0 * (np.isinf(case.low) & ~held), np.isinf(case.high) & ~held, strict=True)]
        gains, level = (self.z * np.where(self.y > 0, 1, -1)[:, None])[monotone], self.z[~monotone]
        return linprog(-gains.sum(axis=0), -gains, 0 * gains[:, 0], level, 0 * level[:, 0], room).fun < -1e-7

    def rival(self, kind):
        """The objective at cvxpy's answer, or infinity where it finds none."""
        import cvxpy as cp

        case, point = self.case, cp.Variable(self.z.shape[1])
        low, high, u = case.low * self.scale, case.high * self.scale, point[1:]
        value = kind.conic(cp, self.z @ point + self.offset, self.y) @ self.weights
        value += case.l1 / self.scale @ cp.abs(u) + case.l2 / self.scale**2 @ cp.square(u) / 2
        near = np.abs([low, high]) < 1e7
        limits = [u[near[0]] >= low[near[0]]] if near[0].any() else []
        limits += [u[near[1]] <= high[near[1]]] if near[1].any() else []
        try:
            cp.Problem(cp.Minimize(value), limits).solve("CLARABEL")
        except cp.SolverError:
            return np.inf
        if point.value is None:
            return np.inf
        found = np.append(point.value[0], np.clip(point.value[1:], low, high))
        rows = kind.value(self.z @ found + self.offset, self.y)
        return rows @ self.weights + self.penalty(found[1:] / self.scale)

    def check(self, fit):
        """That a converged fit is the optimum, as far as float64 parameters can be."""
        case, kind, coef = self.case, KINDS[self.case.loss], fit.coef
        if case.loss == "scaled huber":
            kind = huber(*fit.loss.parameters, None) if fit.loss.parameters else ABSOLUTE
        assert np.all((case.low <= coef) & (coef <= case.high)), "a bound is broken"
        p = (self.X.astype(np.longdouble) @ coef + fit.intercept + self.offset).astype(float)
        blur = 1e-15 * (abs(self.X) @ abs(coef) + abs(fit.intercept) + abs(p).max())
        rows, size = kind.value(p, self.y), np.median(abs(self.y)) + 1
        value = rows @ self.weights + self.penalty(coef)
        rounding = sum(abs(kind.value(p + side * blur, self.y) - rows) for side in (-4, 4)) @ self.weights
        allowed = (1e-7 if kind.slope else 1e-6) * (abs(rows) @ self.weights + self.penalty(coef))
        allowed += rounding + 1e-11 * size
        assert abs(fit.value - value) <= allowed, f"value is {fit.value}, but the objective is {value}"
        if kind.slope:
            self._check_slopes(kind, coef, p, blur + (1e-9 if case.solver in FIRST_ORDER else 1e-12) * size)
        if kind.conic:
            assert value <= (rival := self.rival(kind)) + allowed, f"{value} is above cvxpy's {rival}"

    def _check_slopes(self, kind, coef, p, blur):
        """The Karush-Kuhn-Tucker conditions."""
        case, slopes = self.case, kind.slope(p, self.y)
        gradient = (self.weights * slopes) @ self.z + np.append(0, case.l2 * coef / self.scale)
        l1 = case.l1 / self.scale
        at_low, at_high = (np.isclose(coef, end, rtol=1e-14, atol=0) for end in (case.low, case.high))
        left = np.where(at_low, -np.inf, gradient[1:] + np.where(coef > 0, l1, -l1))
        right = np.where(at_high, np.inf, gradient[1:] + np.where(coef < 0, -l1, l1))
        push = np.abs(np.append(gradient[0], np.clip(0, left, right))).max()
        rounding = sum(abs(kind.slope(p + side * blur, self.y) - slopes) for side in (-8, 8)) @ self.weights
        typical = np.sqrt(slopes**2 @ self.weights)
        assert push <= 1e-6 * typical + rounding + 1e-12, f"a slope of {push:.1e} is left, of {typical:.1e}"


def outcome(case):
    """How the call ended: in the optimum, a fitting refusal, or a failure that says so. Else it raises."""
    judge = Judge(case)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fit = fitted(case)
        except jaxreg.NoMinimumError:
            assert judge.escapes(), "a minimum exists"
            return "no minimum"
        except ValueError as error:
            if case.solver == "default" or "cannot handle" not in str(error):
                raise
            return "refused"
    warned = {one.category for one in caught}
    assert warned <= {jaxreg.RankWarning, jaxreg.ConvergenceWarning}, str(caught[0].message)
    assert (jaxreg.ConvergenceWarning in warned) != fit.converged, "the warning and the flag disagree"
    if not fit.converged:
        assert case.solver in FIRST_ORDER, fit.message
        return "not converged"
    assert not judge.escapes(), "no minimum exists"
    with warnings.catch_warnings(action="ignore"):
        judge.check(fit)
    return "optimum"


if __name__ == "__main__":
    tally = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            tally[outcome(draw(seed))] += 1
        except Exception as error:
            tally["FAILED"] += 1
            print(seed, draw(seed), repr(error)[:200], flush=True)
    print(dict(tally))
