"""Fits with their standard errors."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import jaxreg
from experiments.benchmarks.harness import contest, labels, table
from jaxreg import losses

NUMERIC = [f"x{j}" for j in range(20)]
FORMULA = "y ~ " + " + ".join([*NUMERIC, "a", "b", "c"])


def frame(n: int) -> pd.DataFrame:
    """20 numeric columns, categorical ones of 5, 10 and 20 levels, and noise of unequal variance."""
    X, signal, rng = table(n, len(NUMERIC))
    data = pd.DataFrame(X, columns=NUMERIC)
    for name, count in {"a": 5, "b": 10, "c": 20}.items():
        codes = rng.integers(count, size=n)
        data[name] = pd.Categorical.from_codes(codes, [f"{name}{level:02}" for level in range(count)])
        signal += rng.normal(size=count)[codes]
    return data.assign(y=signal + rng.normal(size=n) * (1 + np.abs(signal)), firm=rng.integers(5000, size=n))


def _ours(data: pd.DataFrame, **errors: Any) -> float:
    summary = jaxreg.fit(FORMULA, data).summary(**errors)
    str(summary)
    return summary.table["stderr"][summary.table["name"].index("x0")]


def _agreeing(peer: Any, expected: Any, within: float = 1e-6) -> Any:
    """The peer's call, which fails unless it finds the same standard error."""
    return lambda: np.testing.assert_allclose(peer(), expected, rtol=within)


def hc3() -> None:
    """pyfixest takes as long as statsmodels here, and glum has no HC3."""
    import statsmodels.formula.api as smf

    def peer() -> float:
        result = smf.ols(FORMULA, data).fit(cov_type="HC3")
        str(result.summary())
        return result.bse["x0"]

    data = frame(1_000_000)
    peers = {"statsmodels": _agreeing(peer, _ours(data, kind="HC3"))}
    contest("formula, fit and HC3 summary, 1M x (20 + 3 categorical)", lambda: _ours(data, kind="HC3"), peers)


def clustered() -> None:
    """pyfixest may absorb the categories here, which it cannot do for HC3."""
    import pyfixest
    from glum import GeneralizedLinearRegressor

    def absorbing() -> float:
        formula = f"y ~ {' + '.join(NUMERIC)} | a + b + c"
        return pyfixest.feols(formula, data, vcov={"CRV1": "firm"}).tidy()["Std. Error"]["x0"]

    def by_glum() -> float:
        model = GeneralizedLinearRegressor(alpha=0, formula=FORMULA, drop_first=True)
        return model.fit(data, store_covariance_matrix=True, clusters=data.firm.to_numpy()).std_errors()[1]

    data = frame(300_000)
    expected = _ours(data, groups="firm")
    peers = {
        "pyfixest, categories absorbed": _agreeing(absorbing, expected),
        "glum": _agreeing(by_glum, expected),
    }
    work = "formula, fit and errors in 5,000 clusters, 300k x (20 + 3 categorical)"
    contest(work, lambda: _ours(data, groups="firm"), peers)


def stderr(n: int, d: int) -> None:
    """From arrays. statsmodels gets its column of ones for free."""
    import statsmodels.api as sm
    from glum import GeneralizedLinearRegressor

    X, signal, rng = table(n, d)
    design = sm.add_constant(X)

    def ours(y: np.ndarray, loss: losses.Loss, kind: str) -> np.ndarray:
        return jaxreg.fit(X, y, loss=loss).stderr(kind)

    def by_glum(y: np.ndarray, loss: losses.Loss, kind: str) -> np.ndarray:
        family = "normal" if loss.is_squared else "binomial"
        model = GeneralizedLinearRegressor(family=family, alpha=0, robust=kind != "classical")
        return model.fit(X, y, store_covariance_matrix=True).std_errors()

    def by_statsmodels(y: np.ndarray, loss: losses.Loss, kind: str) -> np.ndarray:
        errors = {} if kind == "classical" else {"cov_type": kind}
        return (
            sm.OLS(y, design).fit(**errors) if loss.is_squared else sm.Logit(y, design).fit(disp=0, **errors)
        ).bse

    for loss, y in (
        (losses.squared, signal + rng.standard_normal(n)),
        (losses.logistic, labels(signal, rng)),
    ):
        for kind in ("classical", "HC1"):
            # The libraries differ in their corrections for few rows.
            agreeing = partial(_agreeing, expected=ours(y, loss, kind), within=2 * (d + 1) / n + 1e-3)
            rivals = {"glum": by_glum, "statsmodels": by_statsmodels}
            peers = {name: agreeing(partial(rival, y, loss, kind)) for name, rival in rivals.items()}
            contest(f"{loss}, {n:,} x {d}, fit and {kind} `stderr`", partial(ours, y, loss, kind), peers)


CASES = {
    "hc3": hc3,
    "clustered": clustered,
    "stderr_large": partial(stderr, 200_000, 22),
    "stderr_tiny": partial(stderr, 300, 6),
}
