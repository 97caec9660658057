"""Fits that share their columns: bootstrap draws, targets and classes."""

import numpy as np

import jaxreg
from experiments.benchmarks.harness import contest, table
from jaxreg import losses


def bootstrap(logistic: bool = False) -> None:
    import statsmodels.api as sm

    X, signal, rng = table(5000, 20)
    y = (
        (signal + rng.logistic(size=len(X)) > 0).astype(float)
        if logistic
        else signal + rng.standard_normal(len(X))
    )
    design, loss = sm.add_constant(X), losses.logistic if logistic else losses.squared

    def one(rows: np.ndarray) -> np.ndarray:
        return (
            sm.Logit(y[rows], design[rows]).fit(disp=0) if logistic else sm.OLS(y[rows], design[rows]).fit()
        ).params

    contest(
        f"1,000 bootstrap fits, {loss}, 5,000 x 20",
        lambda: jaxreg.bootstrap(X, y, loss=loss).params,
        {"statsmodels loop": lambda: [one(rng.integers(len(X), size=len(X))) for _ in range(1000)]},
    )


def targets() -> None:
    from sklearn.linear_model import LinearRegression

    X, signal, rng = table(100_000, 100)
    Y = signal[:, None] + rng.standard_normal((len(X), 50))
    contest(
        "50 targets, 100,000 x 100",
        lambda: jaxreg.fit(X, Y),
        {"scikit-learn": lambda: LinearRegression().fit(X, Y)},
        lambda found: np.mean((found.predict(X) - Y) ** 2),
    )


def classes() -> None:
    from sklearn.linear_model import LogisticRegression

    X, _, rng = table(50_000, 20)
    scores = (X - X.mean(axis=0)) / X.std(axis=0) @ rng.standard_normal((20, 5)) / 4
    y = np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
    peer = LogisticRegression(C=np.inf, solver="newton-cholesky")
    contest(
        "5 classes, 50,000 x 20",
        lambda: jaxreg.fit(X, y, loss=losses.multinomial).predict(X),
        {"scikit-learn": lambda: peer.fit(X, y).predict_proba(X)},
        lambda chances: -np.log(chances[np.arange(len(y)), y]).mean(),
    )


CASES = {
    "bootstrap": bootstrap,
    "bootstrap_logistic": lambda: bootstrap(True),
    "targets": targets,
    "classes": classes,
}
