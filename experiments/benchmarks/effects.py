"""What is asked of a logistic fit: marginal effects with their errors, tests of terms, and profiles.

The fits themselves are not timed. R runs where `Rscript` is on the path, and needs marginaleffects.
"""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm

import jaxreg
from experiments.benchmarks.external import Peers
from experiments.benchmarks.harness import SelfTimed, contest, labels, note, peak_bytes, table
from jaxreg import losses

ROWS = 500_000
_AGREEMENT = 1e-3  # R differentiates by finite differences, and interpolates its profiles.
_EFFECTS_IN_R = "with(avg_slopes(fit), c(estimate, std.error))"


def _frame(n: int, d: int) -> pd.DataFrame:
    """Numbers `x0` and so on, a positive `z`, a category `g` of four levels, and labels `y`."""
    X, signal, rng = table(n, d)
    frame = pd.DataFrame(X, columns=[f"x{j}" for j in range(d)])
    frame["z"], frame["g"] = rng.uniform(1, 5, n), pd.Categorical(rng.integers(4, size=n))
    return frame.assign(y=labels(signal + np.log(frame.z / 3) + frame.g.cat.codes / 4, rng))


def _in_r(name: str, formula: str, frame: pd.DataFrame, call: str) -> Peers:
    if (rscript := shutil.which("Rscript")) is None:
        note("R", "not run: Rscript is not on the path")
        return {}

    def run() -> SelfTimed:
        with tempfile.TemporaryDirectory() as folder:
            for column, values in frame.items():
                values.to_numpy(np.float64).tofile(Path(folder, str(column)))
            script = Path(__file__).parent / "scripts/effects.R"
            subprocess.run([rscript, script, formula, call, folder], check=True)
            result = np.fromfile(Path(folder, "result"))
        return SelfTimed(result[0], result[1:])

    return {name: run}


def _race(work: str, fit: jaxreg.Fit, ask: Callable[[jaxreg.Fit], np.ndarray], peers: dict[str, Any]) -> None:
    """Each call gets a copy of the fit, so that it finds no covariance already computed."""

    def ours() -> np.ndarray:
        return ask(replace(fit))

    def agreeing(peer: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            found = peer()
            np.testing.assert_allclose(getattr(found, "result", found), expected, _AGREEMENT)
            return found

        return run

    expected = ours()
    contest(work, ours, {name: agreeing(peer) for name, peer in peers.items()})
    note(f"{work}, memory beyond X", f"{peak_bytes(ours) / (8 * fit.n_rows * fit.coef.size):.2f} of X")


def _effects(fit: jaxreg.Fit) -> np.ndarray:
    """The values and then the errors, in R's order."""
    effects = fit.effects()
    order = np.argsort(effects.names)
    return np.append(effects.params[order], effects.stderr()[order])


def plain() -> None:
    """marginaleffects takes some fifty times as long as statsmodels here, so only the next case runs it."""
    frame = _frame(ROWS, 5).drop(columns=["z", "g"])
    X, y = frame.drop(columns="y").to_numpy(), frame.y.to_numpy()
    theirs = sm.Logit(y, sm.add_constant(X)).fit(disp=0)

    def by_statsmodels() -> np.ndarray:
        found = theirs.get_margeff()
        return np.append(found.margeff, found.margeff_se)

    fit = jaxreg.fit(X, y, loss=losses.logistic)
    _race(f"marginal effects with errors, {ROWS:,} x 5", fit, _effects, {"statsmodels": by_statsmodels})


def transformed() -> None:
    """statsmodels takes each column for a variable of its own, so it cannot do this."""
    frame, formula = _frame(ROWS, 2), "y ~ x0 * g + x1 + log(z)"
    fit = jaxreg.fit(formula, frame, loss=losses.logistic)
    peers = _in_r("marginaleffects", formula, frame, _EFFECTS_IN_R)
    _race(f"marginal effects with errors, `{formula}`, {ROWS:,} rows", fit, _effects, peers)


def refits() -> None:
    frame, formula = _frame(100_000, 4), "y ~ x0 + x1 + x2 + x3 + log(z) + g"
    fit = jaxreg.fit(formula, frame, loss=losses.logistic)
    peers = _in_r("drop1", formula, frame, "drop1(fit, test = 'LRT')$LRT[-1]")
    _race("anova of 6 terms, 100,000 rows", fit, lambda fit: fit.anova().statistic, peers)
    peers = _in_r("confint", formula, frame, "confint(fit, 'log(z)')")
    work = "one profile interval, 100,000 x 8"
    _race(work, fit, lambda fit: fit.conf_int(method="profile", names="log(z)")[0], peers)


CASES = {"plain": plain, "transformed": transformed, "refits": refits}
