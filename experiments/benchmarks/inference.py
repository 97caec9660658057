"""From a frame and a formula to a table of robust standard errors."""

from typing import Any

import numpy as np
import pandas as pd

import jaxreg
from experiments.benchmarks.harness import contest, table

NUMERIC = [f"x{j}" for j in range(20)]
FORMULA = "y ~ " + " + ".join([*NUMERIC, "a", "b", "c"])


def frame(n: int = 1_000_000) -> pd.DataFrame:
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


def _agreeing(peer: Any, expected: float) -> Any:
    """The peer's call, which fails unless it finds the same standard error."""
    return lambda: np.testing.assert_allclose(peer(), expected, rtol=1e-6)


def hc3_statsmodels() -> None:
    import statsmodels.formula.api as smf

    def peer() -> float:
        result = smf.ols(FORMULA, data).fit(cov_type="HC3")
        str(result.summary())
        return result.bse["x0"]

    data = frame()
    peers = {"statsmodels": _agreeing(peer, _ours(data, kind="HC3"))}
    contest("formula, fit and HC3 summary, 1M x (20 + 3 categorical)", lambda: _ours(data, kind="HC3"), peers)


def hc3_pyfixest() -> None:
    import pyfixest

    def peer() -> float:
        # By default it would multiply HC3 by HC1's correction as well.
        return pyfixest.feols(FORMULA, data, vcov="HC3", ssc=pyfixest.ssc(k_adj=False)).tidy()["Std. Error"][
            "x0"
        ]

    data = frame()
    peers = {"pyfixest": _agreeing(peer, _ours(data, kind="HC3"))}
    contest("formula, fit and HC3 summary, 1M x (20 + 3 categorical)", lambda: _ours(data, kind="HC3"), peers)


def clustered() -> None:
    """pyfixest may absorb the categories here, which it cannot do for HC3."""
    import pyfixest

    def peer() -> float:
        formula = f"y ~ {' + '.join(NUMERIC)} | a + b + c"
        return pyfixest.feols(formula, data, vcov={"CRV1": "firm"}).tidy()["Std. Error"]["x0"]

    data = frame()
    peers = {"pyfixest, categories absorbed": _agreeing(peer, _ours(data, groups="firm"))}
    contest("the same with errors clustered in 5,000 groups", lambda: _ours(data, groups="firm"), peers)


CASES = {"hc3_statsmodels": hc3_statsmodels, "hc3_pyfixest": hc3_pyfixest, "clustered": clustered}
