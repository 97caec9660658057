"""Logistic, Poisson, user-written, quantile and Huber loss, and the lasso."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor as Glum
from sklearn import linear_model as sk

import jaxreg
from experiments.benchmarks import external
from experiments.benchmarks.harness import contest, linear, peak_bytes, table
from jaxreg import losses, penalties


def label(work: str, X: np.ndarray, ours: Any) -> str:
    n, d = X.shape
    return f"{work}, {n:,} x {d:,}" + (
        f" (memory {peak_bytes(ours) / X.nbytes:.2f} X)" if X.size > 1e6 else ""
    )


def glm(kind: str, n: int, d: int) -> None:
    """The peers keep their default tolerances, which are looser than ours."""
    import sklearnex.linear_model as intel

    X, signal, rng = table(n, d)
    if kind == "Poisson":
        y, loss, cumulant = rng.poisson(np.exp(signal / 2)) * 1.0, losses.poisson, np.exp
        model, family = sk.PoissonRegressor(alpha=0, solver="newton-cholesky"), "poisson"
    else:
        y, cumulant = (rng.random(n) < 1 / (1 + np.exp(-signal))) * 1.0, partial(np.logaddexp, 0)
        loss = losses.logistic if kind == "logistic" else lambda p, y: jnp.log(1 + jnp.exp(p)) - y * p
        model, family = sk.LogisticRegression(C=np.inf, solver="newton-cholesky"), "binomial"

    def objective(fit: Any) -> float:
        predictions = linear(fit, X)[0]
        return np.mean(cumulant(predictions) - y * predictions)

    ours = partial(jaxreg.fit, X, y, loss=loss)
    peers = {"scikit-learn": lambda: model.fit(X, y), "glum": lambda: Glum(family=family, alpha=0).fit(X, y)}
    if kind != "Poisson":
        peers["oneDAL"] = lambda: intel.LogisticRegression(C=1e12).fit(X, y)
    contest(label(kind, X, ours), ours, peers, objective)


def quantile(level: float, n: int, d: int) -> None:
    """The specialists get their column of ones for free, and compute no standard errors."""
    import pinball
    from pyqreg import QuantReg

    X, signal, rng = table(n, d)
    y, A = signal + rng.standard_t(4, n), np.asfortranarray(sm.add_constant(X))
    peers = {
        "pinball-qr": lambda: pinball.QuantileRegressor(level, "pfn").fit(X, y),
        "pyqreg2": lambda: (
            QuantReg(y, A).fit_preproc_ipm(level, np.random.default_rng(0))
            if n >= 100_000
            else QuantReg(y, A).fit_ipm(level)
        ),
    }
    peers |= external.quantreg(level, X, y)
    if n <= 10_000:  # It takes many times as long as the specialists.
        peers["statsmodels"] = lambda: sm.QuantReg(y, A).fit(level, max_iter=5000).params

    def objective(fit: Any) -> float:
        residuals = linear(fit, X)[0] - y
        return np.mean(np.maximum((1 - level) * residuals, -level * residuals))

    ours = partial(jaxreg.fit, X, y, loss=losses.quantile(level))
    contest(label(f"quantile {level}", X, ours), ours, peers, objective)


def huber(n: int, d: int) -> None:
    """Each estimates the scale too; the peers do so by other rules, so their optimum differs slightly."""
    X, signal, rng = table(n, d)
    y = signal + rng.standard_t(3, n)
    ours = partial(jaxreg.fit, X, y, loss=losses.huber())
    delta = ours().loss.parameters[0]

    def objective(fit: Any) -> float:
        sizes = np.abs(linear(fit, X)[0] - y)
        return np.mean(np.where(sizes <= delta, sizes**2 / 2, delta * (sizes - delta / 2)))

    peers = {"scikit-learn": lambda: sk.HuberRegressor(alpha=0).fit(X, y)}  # statsmodels takes twice as long.
    peers |= external.r_model("huber", X, y)
    contest(label("Huber", X, ours), ours, peers, objective)


def lasso(kind: str, n: int, d: int) -> None:
    """A twentieth of the strength that empties the model, on standardised columns, with 20 real effects."""
    import skglm

    X, _, rng = table(n, d)
    X /= X.std(axis=0)
    signal = (X[:, :20] - X[:, :20].mean(axis=0)) @ rng.choice([-0.5, 0.5], 20)
    logistic = kind == "l1 logistic"
    y = (rng.random(n) < 1 / (1 + np.exp(-signal))) * 1.0 if logistic else signal + rng.standard_normal(n)
    strength = np.abs((y - y.mean()) @ X).max() / n / 20
    if logistic:
        peers = {
            "skglm": lambda: skglm.SparseLogisticRegression(strength).fit(X, y),
            "scikit-learn": lambda: sk.LogisticRegression(
                C=1 / (n * strength), l1_ratio=1, solver="liblinear", intercept_scaling=100
            ).fit(X, y),
        }
    else:
        peers = {
            "skglm": lambda: skglm.Lasso(strength).fit(X, y),
            "scikit-learn": lambda: sk.Lasso(strength, precompute=n > d).fit(X, y),
        }
    family = "binomial" if logistic else "normal"
    peers |= external.glmnet("binomial" if logistic else "gaussian", X, y, strength)
    if n > d:  # On tall data skglm takes many times as long as the others, and on wide data glum does.
        del peers["skglm"]
        peers["glum"] = lambda: Glum(family=family, alpha=strength, l1_ratio=1).fit(X, y)

    def objective(fit: Any) -> float:
        p, coef = linear(fit, X)
        return (
            np.mean(np.logaddexp(0, p) - y * p if logistic else (p - y) ** 2 / 2)
            + strength * np.abs(coef).sum()
        )

    ours = partial(
        jaxreg.fit, X, y, loss=losses.logistic if logistic else losses.squared, penalty=penalties.l1(strength)
    )
    contest(label(kind, X, ours), ours, peers, objective)


SHAPES = {"500kx50": (500_000, 50), "2Mx10": (2_000_000, 10), "100kx300": (100_000, 300), "small": (1000, 10)}
KINDS = {"logistic": "logistic", "poisson": "Poisson", "own": "user-written logistic"}
CASES = {
    **{
        f"{key}_{name}": partial(glm, kind, *shape)
        for key, kind in KINDS.items()
        for name, shape in SHAPES.items()
    },
    **{
        f"quantile{round(100 * level)}_{name}": partial(quantile, level, *shape)
        for name, shape in {"200k": (200_000, 20), "1M": (1_000_000, 20), "10k": (10_000, 10)}.items()
        for level in (0.5, 0.9)
    },
    "huber": partial(huber, 500_000, 50),
    **{
        f"{key}_{name}": partial(lasso, kind, *shape)
        for key, kind in {"lasso": "lasso", "l1logistic": "l1 logistic"}.items()
        for name, shape in {"tall": (200_000, 100), "wide": (2000, 5000)}.items()
    },
}
