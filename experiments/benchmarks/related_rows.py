"""Fits with errors clustered in two ways, and with Newey-West errors."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyfixest
import statsmodels.api as sm

import jaxreg
from experiments.benchmarks.harness import contest, note, peak_bytes, table

ROWS, COLUMNS = 500_000, 20
NAMES = [f"x{j}" for j in range(COLUMNS)]
FORMULA = f"y ~ {' + '.join(NAMES)}"
AGREEMENT = 1e-3  # The libraries differ in their corrections for few clusters.


def _race(name: str, X: np.ndarray, y: np.ndarray, errors: dict[str, Any], peers: dict[str, Any]) -> None:
    def ours() -> np.ndarray:
        return jaxreg.fit(X, y).stderr(**errors)

    def agreeing(peer: Any) -> None:
        np.testing.assert_allclose(peer(), expected, rtol=AGREEMENT)

    work, expected = f"squared, {ROWS:,} x {COLUMNS}, fit and {name}", ours()
    others = {"jaxreg with intervals": lambda: jaxreg.fit(X, y).conf_int(**errors)}
    contest(work, ours, {label: partial(agreeing, peer) for label, peer in peers.items()}, others=others)
    note(f"{work}, memory beyond X", f"{peak_bytes(ours) / X.nbytes:.2f} of X")


def two_ways() -> None:
    X, signal, rng = table(ROWS, COLUMNS)
    firm, day = rng.integers(5000, size=ROWS), rng.integers(1000, size=ROWS)
    y = signal + rng.normal(size=5000)[firm] + rng.normal(size=1000)[day] + rng.normal(size=ROWS)
    design, both = sm.add_constant(X), np.column_stack([firm, day])
    frame = pd.DataFrame(X, columns=NAMES).assign(y=y, firm=firm, day=day)
    peers = {
        "statsmodels": lambda: sm.OLS(y, design).fit(cov_type="cluster", cov_kwds={"groups": both}).bse,
        "pyfixest": lambda: pyfixest.feols(FORMULA, frame, vcov={"CRV1": "firm + day"}).se(),
    }
    _race("errors in 5,000 by 1,000 clusters", X, y, {"groups": [firm, day]}, peers)


def newey_west(lags: int) -> None:
    X, signal, rng = table(ROWS, COLUMNS)
    y, design = signal + np.convolve(rng.normal(size=ROWS), np.ones(5), "same"), sm.add_constant(X)
    frame = pd.DataFrame(X, columns=NAMES).assign(y=y, time=np.arange(ROWS))
    by_time = {"time_id": "time", "lag": lags}
    peers = {
        "statsmodels": lambda: sm.OLS(y, design).fit(cov_type="HAC", cov_kwds={"maxlags": lags}).bse,
        "pyfixest": lambda: pyfixest.feols(FORMULA, frame, vcov="NW", vcov_kwargs=by_time).se(),
    }
    _race(f"Newey-West errors with {lags} lags", X, y, {"lags": lags}, peers)


CASES = {"two_ways": two_ways, "few_lags": partial(newey_west, 4), "many_lags": partial(newey_west, 50)}
