"""Fits that share their columns: bootstrap draws, targets and classes."""

from functools import partial
from typing import Any

import numpy as np

import jaxreg
from experiments.benchmarks.harness import contest, labels, table
from jaxreg import losses, penalties


def bootstrap(logistic: bool = False, draws: int = 500) -> None:
    from sklearn.linear_model import LogisticRegression, Ridge

    X, signal, rng = table(5000, 20)
    y = labels(signal, rng) if logistic else signal + rng.standard_normal(len(X))
    loss = losses.logistic if logistic else losses.squared
    model = (
        LogisticRegression(C=np.inf, solver="newton-cholesky", warm_start=True)
        if logistic
        else Ridge(alpha=0)
    )

    def one(rows: np.ndarray) -> np.ndarray:
        return model.fit(X[rows], y[rows]).coef_

    contest(
        f"{draws:,} bootstrap fits, {loss}, 5,000 x 20",
        lambda: jaxreg.bootstrap(X, y, loss=loss, draws=draws).params,
        {"scikit-learn loop": lambda: [one(rng.integers(len(X), size=len(X))) for _ in range(draws)]},
    )


def targets() -> None:
    from sklearn.linear_model import Ridge

    X, signal, rng = table(100_000, 100)
    Y = signal[:, None] + rng.standard_normal((len(X), 50))
    contest(
        "50 targets, 100,000 x 100",
        lambda: jaxreg.fit(X, Y),
        {"Ridge": lambda: Ridge(alpha=0, solver="cholesky").fit(X, Y)},
        lambda found: np.mean((found.predict(X) - Y) ** 2),
    )


def race_classes(name: str, X: Any, y: np.ndarray, strength: float = 0) -> None:
    """A row for multinomial loss, with an l2 penalty of this strength."""
    from sklearn.linear_model import LogisticRegression

    classes, codes = np.unique(y, return_inverse=True)

    def objective(fit: Any) -> float:
        ours = isinstance(fit, jaxreg.VectorFit)
        chances, coef = (fit.predict(X), fit.coef) if ours else (fit.predict_proba(X), fit.coef_)
        return -np.log(chances[np.arange(len(y)), codes]).mean() + strength * np.sum(coef**2) / 2

    C = 1 / (strength * len(y)) if strength else np.inf
    contest(
        f"{name}{' with l2' * bool(strength)}, {len(classes)} classes, {X.shape[0]:,} x {X.shape[1]:,}",
        partial(jaxreg.fit, X, y, loss=losses.multinomial, penalty=penalties.l2(strength)),
        {
            f"scikit-learn {solver}": partial(LogisticRegression(C=C, solver=solver).fit, X, y)
            for solver in ("newton-cholesky", "lbfgs")
        },
        objective,
    )


def classes(n: int, d: int, count: int) -> None:
    X, _, rng = table(n, d)
    scores = (X - X.mean(axis=0)) / X.std(axis=0) @ rng.standard_normal((d, count)) / np.sqrt(d)
    race_classes("multinomial", X, np.argmax(scores + rng.gumbel(size=scores.shape), axis=1))


CASES = {
    "bootstrap": bootstrap,
    "bootstrap_logistic": lambda: bootstrap(True),
    "targets": targets,
    "classes": partial(classes, 50_000, 20, 5),
    "classes_tall": partial(classes, 300_000, 12, 3),
    "classes_many": partial(classes, 20_000, 40, 12),
}
