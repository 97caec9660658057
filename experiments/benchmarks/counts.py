"""Binomial shares, and the negative binomial with alpha estimated: each fit with its classical errors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor as Glum
from glum import NegativeBinomialDistribution

import jaxreg
from experiments.benchmarks.external import r_model
from experiments.benchmarks.harness import contest, linear, note, peak_bytes, table
from jaxreg import losses

ROWS, COLUMNS = 500_000, 20


def _ours(X: np.ndarray, y: np.ndarray, kind: str | None = "classical", **options: Any) -> Any:
    fit = jaxreg.fit(X, y, **options)
    fit.stderr(kind)
    return fit


def _statsmodels(model: Callable[[], Any], count: int, **options: Any) -> np.ndarray:
    result = model().fit(**options)
    assert np.isfinite(result.bse).all()
    return result.params[:count]


def _glum(family: Any, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None) -> Any:
    model = Glum(family=family, alpha=0).fit(X, y, sample_weight=weights)
    model.std_errors(X, y, sample_weight=weights, robust=False, dispersion=1, expected_information=True)
    return model


def _race(name: str, X: np.ndarray, ours: Any, peers: Any, objective: Any, others: Any = None) -> None:
    work, default = f"{name}, {ROWS:,} x {COLUMNS}", partial(ours, kind=None)
    others = {"jaxreg with its default sandwich": default} | (others or {})
    contest(f"{work}, with errors", ours, peers, lambda fit: objective(linear(fit, X)[0]), others)
    note(f"{work}, memory beyond X", f"{peak_bytes(default) / X.nbytes:.2f} of X")


def binomial() -> None:
    X, signal, rng = table(ROWS, COLUMNS)
    trials = rng.integers(1, 30, ROWS)
    y, design = rng.binomial(trials, 1 / (1 + np.exp(-signal))) / trials, sm.add_constant(X)
    model = partial(sm.GLM, y, design, sm.families.Binomial(), var_weights=trials)
    peers = {
        "statsmodels": partial(_statsmodels, model, COLUMNS + 1),
        "glum": partial(_glum, "binomial", X, y, 1.0 * trials),
        **r_model("binomial", X, y, trials),
    }
    ours = partial(_ours, X, y, loss=losses.binomial, weights=trials)
    _race("binomial", X, ours, peers, lambda p: trials @ (np.logaddexp(0, p) - y * p))


def negative_binomial() -> None:
    """glum cannot estimate alpha, so it is given the true one, and is shown without being a peer."""
    X, signal, rng = table(ROWS, COLUMNS, seed=1)
    y, design = 1.0 * rng.poisson(rng.gamma(2, np.exp(1 + signal / 2) / 2)), sm.add_constant(X)

    def profile(predictions: np.ndarray) -> float:
        def minus_log_likelihood(alpha: float) -> float:
            return -scipy.stats.nbinom.logpmf(y, 1 / alpha, 1 / (1 + alpha * np.exp(predictions))).sum()

        return scipy.optimize.minimize_scalar(minus_log_likelihood, (0.45, 0.55), tol=1e-5).fun

    by_statsmodels = partial(_statsmodels, partial(sm.NegativeBinomial, y, design), COLUMNS + 1, disp=0)
    peers = {
        "statsmodels, Newton": partial(by_statsmodels, method="newton"),
        "statsmodels, BFGS": partial(by_statsmodels, maxiter=200),
        **r_model("negative_binomial", X, y),
    }
    others = {"glum, given alpha": partial(_glum, NegativeBinomialDistribution(0.5), X, y)}
    ours = partial(_ours, X, y, loss=losses.negative_binomial())
    _race("negative binomial with alpha estimated", X, ours, peers, profile, others)


CASES = {"binomial": binomial, "negative_binomial": negative_binomial}
