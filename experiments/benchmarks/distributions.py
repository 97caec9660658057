"""Ordinal, Tobit, Weibull and zero-inflated Poisson fits, each with its classical errors.

Every contender's parameters are scored by a log-likelihood from SciPy. R needs MASS, survival and pscl.
"""

import signal
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import lifelines
import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxreg
from experiments.benchmarks.external import Peers, r_model
from experiments.benchmarks.harness import SelfTimed, contest, note, peak_bytes, table
from jaxreg import losses

ROWS, COLUMNS = 500_000, 10
NAMES = [f"x{j}" for j in range(COLUMNS)]
_PATIENCE = 20  # Seconds. statsmodels' ordinal model, on numerical derivatives, would take minutes.


def _ours(X: Any, y: Any, loss: Any, kind: str = "classical") -> np.ndarray:
    fit = jaxreg.fit(X, y, loss=loss)
    assert fit.converged and np.isfinite(fit.stderr(kind)).all()
    return fit.params


def _with_patience(name: str, call: Callable[[], np.ndarray]) -> Peers:
    """The call as a peer. If it has to be stopped, the time that it had used counts as its own."""

    def stop(*_: Any) -> None:
        raise TimeoutError

    handler, began = signal.signal(signal.SIGALRM, stop), time.perf_counter()
    signal.alarm(_PATIENCE)
    try:
        with warnings.catch_warnings(action="ignore"):
            params = call()
    except TimeoutError:
        name, params = f"{name} (stopped unfinished)", None
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, handler)
    return {name: partial(SelfTimed, time.perf_counter() - began, params)}


def _race(
    model: str,
    X: np.ndarray,
    y: np.ndarray,
    ours: Callable[..., np.ndarray],
    in_python: dict[str, Callable[[], np.ndarray]],
    log_likelihoods: Callable[[np.ndarray], np.ndarray],
) -> None:
    work = f"{model.replace('_', ' ')}, {ROWS:,} x {COLUMNS}"
    peers = r_model(model, X, y)
    for name, call in in_python.items():
        peers |= _with_patience(name, call)
    others = {"jaxreg with the sandwich": partial(ours, kind="sandwich")}
    contest(f"{work}, with errors", ours, peers, lambda params: -log_likelihoods(params).sum(), others)
    note(f"{work}, memory beyond X", f"{peak_bytes(ours) / X.nbytes:.2f} of X")


def _linear(X: np.ndarray, params: np.ndarray) -> np.ndarray:
    return params[0] + X @ params[1 : 1 + X.shape[1]]


def ordinal() -> None:
    X, latent, rng = table(ROWS, COLUMNS)
    y = np.digitize(latent + rng.logistic(size=ROWS), [-1.5, -0.5, 0.5, 1.5])

    def log_likelihoods(params: np.ndarray) -> np.ndarray:
        place, ends = X @ params[:COLUMNS], np.r_[-np.inf, params[COLUMNS:], np.inf]
        return np.log(special.expit(ends[y + 1] - place) - special.expit(ends[y] - place))

    def by_statsmodels() -> np.ndarray:
        model = OrderedModel(y, X, distr="logit")
        params = model.fit(method="lbfgs", maxiter=500, disp=0).params
        return np.append(params[:COLUMNS], model.transform_threshold_params(params)[1:-1])

    ours = partial(_ours, X, y, losses.ordinal)
    _race("ordinal", X, y, ours, {"statsmodels": by_statsmodels}, log_likelihoods)


def tobit() -> None:
    X, latent, rng = table(ROWS, COLUMNS, seed=1)
    y = np.maximum(0.5 + latent + rng.standard_normal(ROWS), 0)

    def log_likelihoods(params: np.ndarray) -> np.ndarray:
        normal = stats.norm(_linear(X, params), np.exp(params[-1]))
        return np.where(y > 0, normal.logpdf(y), normal.logcdf(0))

    _race("tobit", X, y, partial(_ours, X, y, losses.tobit()), {}, log_likelihoods)


def weibull() -> None:
    X, latent, rng = table(ROWS, COLUMNS, seed=2)
    life, watch = np.exp(latent / 2) * rng.weibull(1.5, ROWS), rng.exponential(3, ROWS)
    times, events = np.minimum(life, watch), life < watch
    y, frame = np.column_stack([times, events]), pd.DataFrame(X, columns=NAMES).assign(t=times, e=events)

    def log_likelihoods(params: np.ndarray) -> np.ndarray:
        lives = stats.weibull_min(np.exp(-params[-1]), scale=np.exp(_linear(X, params)))
        return np.where(events, lives.logpdf(times), lives.logsf(times))

    def by_lifelines() -> np.ndarray:
        params = lifelines.WeibullAFTFitter().fit(frame, "t", "e").params_
        return np.append(params["lambda_"][["Intercept", *NAMES]], -params["rho_"]["Intercept"])

    ours = partial(_ours, X, y, losses.weibull)
    _race("weibull", X, y, ours, {"lifelines": by_lifelines}, log_likelihoods)


def zero_inflated_poisson() -> None:
    """The chance of a sure zero has the first two columns."""
    X, latent, rng = table(ROWS, COLUMNS, seed=3)
    is_sure = rng.logistic(size=ROWS) < stats.zscore(X[:, :2]) @ [0.5, -0.3] - 1
    y, n_zero = rng.poisson(np.exp(0.5 + latent / 2)) * ~is_sure, 3

    def log_likelihoods(params: np.ndarray) -> np.ndarray:
        sure = special.expit(_linear(X[:, :2], params[-n_zero:]))
        return np.log(sure * (y == 0) + (1 - sure) * stats.poisson.pmf(y, np.exp(_linear(X, params))))

    def by_statsmodels() -> np.ndarray:
        """Its Newton's method is twenty times slower than this default, and stops short of the maximum."""
        model = sm.ZeroInflatedPoisson(y, design, design[:, :n_zero])
        return np.roll(model.fit(method="bfgs", maxiter=500, disp=0).params, -n_zero)

    design, frame = sm.add_constant(X), pd.DataFrame(X, columns=NAMES).assign(y=y)
    ours = partial(_ours, ["y ~ .", "~ x0 + x1"], frame, losses.zero_inflated_poisson)
    _race("zero_inflated_poisson", X, y, ours, {"statsmodels": by_statsmodels}, log_likelihoods)


CASES = {case.__name__: case for case in (ordinal, tobit, weibull, zero_inflated_poisson)}
