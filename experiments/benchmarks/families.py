"""The other losses and options, on shapes from very tall to nearly square."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor as Glum
from glum import NegativeBinomialDistribution, TweedieDistribution
from sklearn import linear_model as sk
from sklearn.svm import LinearSVC

import jaxreg
from experiments.benchmarks.harness import contest, labels, linear, table
from jaxreg import losses, penalties

NEWTON = {"solver": "newton-cholesky"}


def race(
    name: str, X: Any, y: Any, peers: dict[str, Callable[[], Any]], loss: Any = losses.squared, **options: Any
) -> None:
    """A row for `jaxreg.fit(X, y, loss=loss, **options)`, with every contender scored by its objective."""
    columns, targets = np.asarray(X, float), np.asarray(y, float)

    def objective(fit: Any) -> float:
        predictions, coef = linear(fit, columns)
        with jax.enable_x64(True):
            values = np.asarray(loss(predictions + options.get("offset", 0), targets))
            charge = float(options["penalty"](coef)) if "penalty" in options else 0
        return np.average(values, weights=options.get("weights")) + charge

    ours = partial(jaxreg.fit, X, y, loss=loss, **options)
    contest(f"{name}, {len(columns):,} x {columns.shape[1]:,}", ours, peers, objective)


def fitting(X: Any, y: Any, models: dict[str, Any], **options: Any) -> dict[str, Callable[[], Any]]:
    return {name: partial(model.fit, X, y, **options) for name, model in models.items()}


def by_statsmodels(loss: losses.Loss, X: Any, y: Any) -> Any:
    """By way of NumPy arrays, on which it is fastest."""
    y, design = np.asarray(y), np.column_stack([np.ones(len(y)), np.asarray(X)])
    if loss.is_squared:
        return sm.OLS(y, design).fit()
    return (sm.Logit if loss is losses.logistic else sm.Poisson)(y, design).fit(disp=0)


def shapes(kind: str) -> None:
    for n, d in ((4_000_000, 2), (60_000, 35), (25_000, 160), (6000, 700)):
        X, signal, rng = table(n, d, seed=d)
        if kind == "squared":
            y, models = signal + rng.standard_normal(n), {"Ridge": sk.Ridge(alpha=0, solver="cholesky")}
        else:
            y, models = labels(signal, rng), {"scikit-learn": sk.LogisticRegression(C=np.inf, **NEWTON)}
        if d < 100:  # On more columns it takes several times as long as scikit-learn.
            models["glum"] = Glum(family="normal" if kind == "squared" else "binomial", alpha=0)
        race(kind, X, y, fitting(X, y, models), getattr(losses, kind))


def positive() -> None:
    X, signal, rng = table(300_000, 18, seed=1)
    mean = np.exp(signal / 2)
    y = rng.gamma(2, mean / 2)
    models = {"scikit-learn": sk.GammaRegressor(alpha=0, **NEWTON), "glum": Glum(family="gamma", alpha=0)}
    race("gamma", X, y, fitting(X, y, models), losses.gamma)

    y = rng.gamma(rng.poisson(mean))
    models = {
        "scikit-learn": sk.TweedieRegressor(power=1.5, alpha=0, **NEWTON),
        "glum": Glum(family=TweedieDistribution(1.5), alpha=0),
    }
    race("Tweedie", X, y, fitting(X, y, models), losses.tweedie(1.5))

    y = 1.0 * rng.poisson(rng.gamma(2, mean / 2))
    models = {"glum": Glum(family=NegativeBinomialDistribution(0.5), alpha=0)}
    race("negative binomial", X, y, fitting(X, y, models), losses.negative_binomial(0.5))

    offset, weights = rng.normal(size=len(X)), rng.uniform(0.5, 2, len(X))
    y = 1.0 * rng.poisson(mean * np.exp(offset))
    peers = fitting(X, y, {"glum": Glum(family="poisson", alpha=0)}, sample_weight=weights, offset=offset)
    race("Poisson with weights and an offset", X, y, peers, losses.poisson, weights=weights, offset=offset)


def binary() -> None:
    X, signal, rng = table(150_000, 24, seed=2)
    y, design = labels(signal, rng), sm.add_constant(X)
    race("probit", X, y, {"statsmodels": lambda: sm.Probit(y, design).fit(disp=0)}, losses.probit)

    rare = labels(signal - 6, rng)
    models = {
        "scikit-learn": sk.LogisticRegression(C=np.inf, **NEWTON),
        "glum": Glum(family="binomial", alpha=0),
    }
    race(f"logistic with {rare.mean():.1%} ones", X, rare, fitting(X, rare, models), losses.logistic)

    # On standardised columns, L-BFGS and liblinear are at their best.
    X, strength = (X - X.mean(axis=0)) / X.std(axis=0), 1e-3
    ridge, C = penalties.l2(strength), 1 / (strength * len(X))
    models = {name: sk.LogisticRegression(C=C, solver=name) for name in ("lbfgs", "newton-cholesky")}
    race("logistic with l2, standardised", X, y, fitting(X, y, models), losses.logistic, penalty=ridge)

    def squared_hinge(p: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.maximum(0, 1 - (2 * y - 1) * p) ** 2

    peers = fitting(X, y, {"LinearSVC": LinearSVC(C=C, intercept_scaling=10)})
    race("user-written squared hinge with l2, standardised", X, y, peers, squared_hinge, penalty=ridge)


def constrained() -> None:
    X, signal, rng = table(120_000, 60, seed=3)
    y = signal + rng.standard_normal(len(X))
    models = {
        "LinearRegression": sk.LinearRegression(positive=True),
        "glum": Glum(alpha=0, lower_bounds=np.zeros(X.shape[1])),
    }
    race("non-negative least squares", X, y, fitting(X, y, models), bounds=(0, None))
    models = {"scikit-learn": sk.ElasticNet(0.02, precompute=True), "glum": Glum(alpha=0.02, l1_ratio=0.5)}
    race("elastic net", X, y, fitting(X, y, models), penalty=penalties.elastic_net(0.02, 0.5))
    weights = rng.uniform(0, 2, len(X))
    models = {"Ridge": sk.Ridge(alpha=0, solver="cholesky"), "glum": Glum(alpha=0)}
    race("weighted least squares", X, y, fitting(X, y, models, sample_weight=weights), weights=weights)


CASES = {
    "shapes_squared": partial(shapes, "squared"),
    "shapes_logistic": partial(shapes, "logistic"),
    "positive": positive,
    "binary": binary,
    "constrained": constrained,
}
