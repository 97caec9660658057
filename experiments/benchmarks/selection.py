"""Cross-validated paths and degree sweeps. Every contender gets the same folds and the same strengths.

The columns are standardised, since the peers' iterative solvers are far slower otherwise. Peers keep their
default tolerances, which are looser than ours. Each is scored by the objective at the strength that it chose.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jaxreg
from experiments.benchmarks.harness import contest, table
from jaxreg import features, losses, penalties, selection

N, D, STRENGTHS = 250_000, 70, 50


def problem(n: int, binary: bool) -> tuple[np.ndarray, np.ndarray, list[Any]]:
    X, signal, rng = table(n, D)
    y = 1.0 * (signal > rng.logistic(size=n)) if binary else signal + rng.standard_normal(n)
    return (X - X.mean(axis=0)) / X.std(axis=0), y, selection.k_fold(n)


def race(name: str, penalty: Any, loss: Any, peers: Callable[..., dict[str, Any]], n: int = N) -> None:
    """`peers(X, y, folds, grid)` gives calls that return their best strength, intercept and coefficients."""
    X, y, folds = problem(n, binary=loss is losses.logistic)
    path = partial(selection.path, X, y, penalty, STRENGTHS, folds, loss=loss)

    def ours() -> tuple[Any, ...]:
        found = path()
        return found.best_strength, found.best.intercept, found.best.coef

    def excess(result: tuple[Any, ...]) -> float:
        strength, intercept, coef = result
        charge = penalty(float(strength))
        linear = intercept + X @ np.ravel(coef)
        rows = np.logaddexp(0, linear) - y * linear if loss is losses.logistic else (linear - y) ** 2 / 2
        return (rows.mean() + charge(np.ravel(coef))) / jaxreg.fit(X, y, loss=loss, penalty=charge).value

    work = f"{name}, 5 folds, {STRENGTHS} strengths, {n // 1000}k x {D}"
    contest(work, ours, peers(X, y, folds, path().strengths), excess)


def _chosen(model: Any, X: np.ndarray, y: np.ndarray, strength: Callable[[Any], Any]) -> tuple[Any, ...]:
    model.fit(X, y)
    return strength(model), model.intercept_, model.coef_


def lasso() -> None:
    from sklearn.linear_model import LassoCV

    def peers(X: np.ndarray, y: np.ndarray, folds: Any, grid: np.ndarray) -> dict[str, Any]:
        return {"LassoCV": partial(_chosen, LassoCV(alphas=grid, cv=folds), X, y, lambda m: m.alpha_)}

    race("Lasso path", penalties.l1, losses.squared, peers)


def ridge() -> None:
    from sklearn.linear_model import RidgeCV

    def peers(X: np.ndarray, y: np.ndarray, folds: Any, grid: np.ndarray) -> dict[str, Any]:
        # Given folds, RidgeCV refits for every strength; its own leave-one-out is much faster.
        return {"RidgeCV (leave-one-out)": partial(_chosen, RidgeCV(N * grid), X, y, lambda m: m.alpha_ / N)}

    race("Ridge path", penalties.l2, losses.squared, peers)


def logistic() -> None:
    from sklearn.linear_model import LogisticRegressionCV

    def peers(X: np.ndarray, y: np.ndarray, folds: Any, grid: np.ndarray) -> dict[str, Any]:
        model = LogisticRegressionCV(Cs=1 / (0.8 * N * grid), cv=folds, scoring="neg_log_loss")
        return {"LogisticRegressionCV": partial(_chosen, model, X, y, lambda m: 1 / (N * np.ravel(m.C_)[0]))}

    race("Logistic l2 path", penalties.l2, losses.logistic, peers)


def logistic_l1() -> None:
    from glum import GeneralizedLinearRegressorCV

    def peers(X: np.ndarray, y: np.ndarray, folds: Any, grid: np.ndarray) -> dict[str, Any]:
        model = GeneralizedLinearRegressorCV(family="binomial", l1_ratio=1, alphas=grid, cv=folds)
        return {"glum CV": partial(_chosen, model, X, y, lambda m: m.alpha_)}

    # At 250k rows glum alone takes longer than a case may.
    race("Logistic l1 path", penalties.l1, losses.logistic, peers, n=40_000)


def degrees() -> None:
    rng = np.random.default_rng(0)
    for n, d, top in ((1_000_000, 1, 15), (250_000, 4, 4)):
        X = rng.uniform(-1, 1, (n, d))
        y = np.sin(3 * X.sum(axis=1)) + 0.3 * rng.standard_normal(n)
        contest(
            f"Degrees 0 to {top}, 5 folds, {n:,} x {d}",
            partial(selection.validation_curve, X, y, {"degree": range(top + 1)}),
            {"our one fit at the top degree": partial(jaxreg.fit, X, y, features=features.polynomial(top))},
            own=True,
        )


CASES = {case.__name__: case for case in (lasso, ridge, logistic, logistic_l1, degrees)}
