"""Group, fused and quadratic penalties and linear constraints, in sums, against a conic solver."""

import warnings
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxreg
from jaxreg import constraints, penalties
from tests.judge.cases import Dice, draw_targets
from tests.judge.formulas import FORMULAS, SCALAR
from tests.judge.outcomes import Outcome, UndecidedError, require

LOSSES = [
    "squared",
    "logistic",
    "quantile",
    "multinomial",
    "poisson",
    "huber",
    "absolute",
    "own hinge",
    "own distance",
]
PENALTIES = ["fused", "quadratic", "group", "own", "l1", "l2"]
CONSTRAINTS = ["equalities", "inequalities", "simplex", "increasing", "bounds"]
_TOLERANCE = 1e-6  # Of the objective; the rival's own constraints hold only to about 1e-9.


@dataclass(frozen=True)
class Structured:
    loss: str
    form: str
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    intercept: bool
    units: np.ndarray
    terms: dict
    """The numbers of each penalty and constraint, by name."""
    traits: list[str]

    def __str__(self):
        return f"{self.loss}, {self.form}, {self.X.shape}: {self.traits}"


def draw(seed, loss, form):
    dice = Dice(seed, {"outlier": False, "large targets": False})  # Either would defeat the rival.
    rng, (n, d) = dice.rng, dice.pick([(60, 3), (60, 8), (200, 20), (25, 40)])
    factors = rng.normal(size=(n, d)) + rng.normal(size=(n, 1))
    slopes = np.repeat(rng.normal(size=(d, 3)), 3, axis=0)[:d] / np.sqrt(2 * d)
    y = draw_targets(dice, FORMULAS[loss].targets, factors @ (slopes[:, 0] if loss in SCALAR else slopes))
    if dice.has("duplicate"):
        factors[:, -1] = factors[:, 0]
    if dice.has("constant", 0.1):
        factors[:, 1] = dice.pick([0, 2])
    weights = 10 ** rng.uniform(-1, 1, n) if dice.has("weights") else np.ones(n)

    names = [name for name in PENALTIES + CONSTRAINTS if dice.has(name, 0.25)]
    if not set(names) - {"l1", "l2", "bounds"}:
        names.append(dice.pick(sorted(set(PENALTIES + CONSTRAINTS) - {"l1", "l2", "bounds"})))
    # Few rows may be separated, and then no minimum would be left to compare.
    if loss in ("logistic", "multinomial", "poisson") and n < 8 * d and "l1" not in names:
        names.append("l2")
    unit = 10 ** rng.uniform(-6, 6) if "simplex" not in names and dice.has("other units", 0.3) else 1.0
    units = unit * (10 ** rng.uniform(-2, 2, d) if dice.has("mixed units") else np.ones(d))
    # All constraints hold at this point.
    inside = np.sort(rng.random(d)) / unit
    inside /= inside.sum() if "simplex" in names else d
    terms = {name: _numbers(rng, name, unit, inside) for name in dict.fromkeys(names)}
    traits = list(dict.fromkeys(dice.traits + names))
    return Structured(
        loss, form, factors * units, y, weights, not dice.has("no intercept"), units, terms, traits
    )


def _numbers(rng, name, unit, inside):
    d, strength = len(inside), 10 ** rng.uniform(-3, 0)
    if name in ("equalities", "inequalities"):
        count = rng.integers(1, d) if name == "equalities" else rng.integers(1, 2 * d)
        A = rng.normal(size=(count, d)) * (rng.random((count, d)) < rng.choice([0.3, 1]))
        A = np.vstack([A, A[:1]]) if rng.random() < 0.3 else A
        room = 0 if name == "equalities" else rng.choice([0.03, 0.3, np.inf], (2, len(A))) / unit
        low, high = A @ inside + np.array([[-1], [1]]) * room
        return A, low, high
    if name == "quadratic":
        return np.sqrt(strength) * unit * np.diff(np.eye(d), 2, axis=0)
    if name == "group":
        return strength * unit / 3, rng.integers(0, d // 3 + 1, d)
    if name == "bounds":
        return -0.05 / unit, inside.max() + 0.05 / unit
    return strength * unit ** (2 if name == "l2" else 1)


def keywords(case):
    terms = case.terms
    makers = {
        "l1": penalties.l1,
        "l2": penalties.l2,
        "fused": penalties.fused,
        "quadratic": lambda root: penalties.quadratic(root.T @ root),
        "group": lambda numbers: penalties.group(*numbers),
        "own": lambda strength: penalties.custom(lambda coef: strength * jnp.abs(coef).max()),
        "equalities": lambda numbers: constraints.linear(*numbers),
        "inequalities": lambda numbers: constraints.linear(*numbers),
        "simplex": lambda _: constraints.simplex(),
        "increasing": lambda _: constraints.increasing(),
    }
    made = {name: makers[name](numbers) for name, numbers in terms.items() if name != "bounds"}
    return {
        "loss": FORMULAS[case.loss].loss,
        "penalty": sum(made[name] for name in made if name in PENALTIES) or None,
        "constraints": [made[name] for name in made if name in CONSTRAINTS],
        "bounds": terms.get("bounds"),
        "intercept": case.intercept,
    }


def ask(case):
    """The coefficients and intercepts, with a row for each predictor, and whether they converged."""
    X, y, weights = case.X, case.y, case.weights
    y = y.argmax(axis=1) if FORMULAS[case.loss].targets == "classes" else y
    with warnings.catch_warnings(action="ignore"):
        if case.form == "solve":
            with jax.enable_x64(True):
                found = jaxreg.solve(X, y, weights=weights, **keywords(case))
        elif case.form == "stream":
            batches = [(X[rows], y[rows], weights[rows]) for rows in (slice(20), slice(20, None))]
            found = jaxreg.fit_batches(lambda: batches, **keywords(case))
        else:
            X = scipy.sparse.csr_array(X) if case.form == "sparse" else X
            found = jaxreg.fit(X, y, weights=weights, **keywords(case))
    return np.atleast_2d(found.coef), np.atleast_1d(found.intercept), bool(found.converged)


def verdict(case, answer):
    coef, intercept, converged = answer
    require(converged, "It did not converge.")
    for A, low, high in _limits(case):
        images, rounding = coef @ A.T, 1e-13 * abs(coef) @ abs(A).T
        require(np.all((low - rounding <= images) & (images <= high + rounding)), "It is not feasible.")
    ours, theirs = _value(case, coef, intercept), _value(case, *_conic_solution(case))
    scale = abs(theirs) + 1e-3 * abs(_value(case, 0 * coef, 0 * intercept))
    require(
        ours <= theirs + _TOLERANCE * scale, f"Its objective is {ours:.10g}, but {theirs:.10g} is possible."
    )
    return Outcome.OPTIMUM


def _limits(case):
    identity, terms = np.eye(case.X.shape[1]), case.terms
    yield from (terms[name] for name in ("equalities", "inequalities") if name in terms)
    if "simplex" in terms:
        yield identity.sum(axis=0)[None], 1, 1
        yield identity, 0, np.inf
    if "increasing" in terms:
        yield np.diff(identity, axis=0), 0, np.inf
    if "bounds" in terms:
        yield identity, *terms["bounds"]


def _penalty(cp, terms, coef):
    """Of one predictor, as an expression of cvxpy's."""
    formulas = {
        "l1": lambda a: cp.norm1(a * coef),
        "l2": lambda a: cp.sum_squares(np.sqrt(a) * coef) / 2,
        "fused": lambda a: cp.norm1(a * cp.diff(coef)),
        "quadratic": lambda root: cp.sum_squares(root @ coef) / 2,
        "own": lambda a: cp.norm_inf(a * coef),
        "group": lambda numbers: sum(
            cp.norm(numbers[0] * np.sqrt(np.sum(numbers[1] == label)) * coef[numbers[1] == label])
            for label in set(numbers[1])
        ),
    }
    return sum((formulas[name](terms[name]) for name in terms if name in formulas), cp.Constant(0))


def _value(case, coef, intercept):
    import cvxpy as cp

    predictions = case.X @ coef.T + intercept
    losses = FORMULAS[case.loss].value(predictions[:, 0] if case.y.ndim == 1 else predictions, case.y)
    charges = sum(_penalty(cp, case.terms, cp.Constant(row)).value for row in coef)
    return np.average(losses, weights=case.weights) + charges


def _conic_solution(case):
    """By Clarabel, on columns of unit size."""
    import cvxpy as cp

    count, (n, d) = 1 if case.y.ndim == 1 else case.y.shape[1], case.X.shape
    scaled, intercept = cp.Variable((count, d)), cp.Variable((1, count))
    predictions = (case.X / case.units) @ scaled.T + np.full((n, 1), float(case.intercept)) @ intercept
    losses = FORMULAS[case.loss].conic(cp, predictions[:, 0] if case.y.ndim == 1 else predictions, case.y)
    value, limits = case.weights / case.weights.sum() @ losses, []
    for row in range(count):
        value += _penalty(cp, case.terms, cp.multiply(scaled[row], 1 / case.units))
        for A, low, high in _limits(case):
            lengths = np.linalg.norm(A / case.units, axis=1) + ~A.any(axis=1)
            images, low, high = (
                (A / case.units / lengths[:, None]) @ scaled[row],
                low / lengths,
                high / lengths,
            )
            if np.array_equal(low, high):
                limits.append(images == low)
                continue
            limits += [images[low > -np.inf] >= low[low > -np.inf]] if (low > -np.inf).any() else []
            limits += [images[high < np.inf] <= high[high < np.inf]] if (high < np.inf).any() else []
    problem = cp.Problem(cp.Minimize(value), limits)
    for tolerance in (1e-11, 1e-9, 1e-7):
        with warnings.catch_warnings(action="ignore"):
            try:
                problem.solve("CLARABEL", tol_gap_abs=tolerance, tol_gap_rel=tolerance, tol_feas=tolerance)
            except cp.SolverError:
                continue
        if problem.status in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
            return scaled.value / case.units, intercept.value[0] * case.intercept
    raise UndecidedError("The conic solver failed.")
