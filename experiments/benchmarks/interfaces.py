"""One fit and one prediction through every interface. Each peer is given the same input as jaxreg."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import statsmodels.formula.api as smf
from glum import GeneralizedLinearRegressor as Glum
from sklearn.linear_model import LogisticRegression, Ridge

import jaxreg
from experiments.benchmarks import harness
from experiments.benchmarks.families import by_statsmodels
from experiments.benchmarks.harness import contest, labels, linear, milliseconds, table
from jaxreg import losses
from jaxreg.sklearn import Classifier, Regressor

LARGE, TINY, PREDICTED = (400_000, 27), (300, 6), (1_200_000, 27)
FORMS: dict[str, Callable[[np.ndarray], Any]] = {
    "C order": lambda X: X,
    "Fortran order": np.asfortranarray,
    "float32": lambda X: X.astype(np.float32),
    "int32": lambda X: X.astype(np.int32),
    "pandas": lambda X: pd.DataFrame(X).add_prefix("x"),
    "polars": lambda X: pl.DataFrame({f"x{j}": column.copy() for j, column in enumerate(X.T)}),
}


class Task:
    """A problem whose columns are whole numbers, so that every form holds the same values."""

    def __init__(self, kind: str, n: int, d: int) -> None:
        X, signal, rng = table(n, d, seed=n)
        self.X, self.logistic, self.large = np.round(100 * X), kind == "logistic", n > 10_000
        self.y = labels(signal, rng) if self.logistic else signal + rng.standard_normal(n)
        self.loss, self.name = getattr(losses, kind), f"{kind}, {n:,} x {d}"
        self.formula = "y ~ " + " + ".join(f"x{j}" for j in range(d))
        self.glum = partial(Glum, family="binomial" if self.logistic else "normal", alpha=0)

    def model(self) -> Any:
        """scikit-learn's fastest estimator for large data."""
        if self.logistic:
            return LogisticRegression(C=np.inf, solver="newton-cholesky")
        return Ridge(alpha=0, solver="cholesky")

    def peers(self, X: Any) -> dict[str, Callable[[], Any]]:
        peers = {
            "scikit-learn": lambda: self.model().fit(X, self.y),
            "glum": lambda: self.glum().fit(X, self.y),
        }
        if not self.large:  # On large data it takes several times as long as the others.
            peers["statsmodels"] = partial(by_statsmodels, self.loss, X, self.y)
        return peers

    def objective(self, fit: Any) -> float:
        p = linear(fit, self.X)[0]
        return np.mean(np.logaddexp(0, p) - self.y * p if self.logistic else (p - self.y) ** 2)

    def race(self, way: str, ours: Callable[[], Any], peers: dict[str, Callable[[], Any]]) -> None:
        contest(f"{self.name}, {way}", ours, peers, self.objective)


def forms(kind: str, shape: tuple[int, int]) -> None:
    task = Task(kind, *shape)
    for name, form in FORMS.items():
        X = form(task.X)
        task.race(name, partial(jaxreg.fit, X, task.y, loss=task.loss), task.peers(X))


def calls(kind: str, shape: tuple[int, int]) -> None:
    task = Task(kind, *shape)
    X, y, loss = task.X, task.y, task.loss
    frame = FORMS["pandas"](X).assign(y=y)
    peers = {"glum": lambda: task.glum(formula=task.formula).fit(frame)}
    if not task.large:  # On large data it takes many times as long as glum.
        model = partial(smf.logit if task.logistic else smf.ols, task.formula, frame)
        peers["statsmodels"] = lambda: model().fit(**{"disp": 0} if task.logistic else {})
    task.race("formula", partial(jaxreg.fit, task.formula, frame, loss=loss), peers)

    estimator = Classifier if task.logistic else Regressor
    task.race("scikit-learn estimator", lambda: estimator().fit(X, y), task.peers(X))
    task.race(
        "scikit-learn estimator on pandas",
        partial(estimator().fit, frame := frame.iloc[:, :-1], y),
        task.peers(frame),
    )

    size = len(y) // 8
    batches = [(X[i : i + size], y[i : i + size]) for i in range(0, len(y), size)]
    joined = {
        "joined, then scikit-learn": lambda: task.model().fit(
            *map(np.concatenate, zip(*batches, strict=True))
        )
    }
    task.race("stream of 8 batches", partial(jaxreg.fit_batches, lambda: iter(batches), loss=loss), joined)


def traced(kind: str, shape: tuple[int, int]) -> None:
    """`solve` under `jit`, on JAX arrays. scikit-learn reads them in place, though it could not be traced."""
    task = Task(kind, *shape)

    @jax.jit
    def ours(X: jax.Array, y: jax.Array) -> jax.Array:
        solved = jaxreg.solve(X, y, loss=task.loss)
        return jnp.append(solved.intercept, solved.coef)

    lstsq = jax.jit(lambda X, y: jnp.linalg.lstsq(jnp.column_stack([jnp.ones_like(y), X]), y)[0])
    with jax.enable_x64(True):
        X, y = jax.device_put((task.X, task.y))
        peers = {"scikit-learn": lambda: task.model().fit(np.asarray(X), np.asarray(y))}
        if not task.logistic:
            peers["jitted lstsq"] = lambda: np.asarray(lstsq(X, y))
        task.race("`solve` under jit", lambda: np.asarray(ours(X, y)), peers)


def predict(n: int, d: int) -> None:
    """Both sides fit the first rows, and predict all."""
    task, few = Task("squared", n, d), slice(2000)
    y, classes, size = task.y[few], 1.0 * (task.y[few] > 0), f"{n:,} x {d}"

    def race(way: str, ours: Callable[[], Any], peer: Callable[[], Any], name: str = "scikit-learn") -> None:
        np.testing.assert_allclose(ours(), peer(), atol=0.01)
        contest(f"predict {size}, {way}", ours, {name: peer})

    for name, form in FORMS.items():
        X, seen = form(task.X), form(task.X[few])
        race(name, partial(jaxreg.fit(seen, y).predict, X), partial(task.model().fit(seen, y).predict, X))
    X = FORMS["pandas"](task.X)
    seen = X[few].assign(y=y)
    peer = task.glum(formula=task.formula).fit(seen)
    race("formula", partial(jaxreg.fit(task.formula, seen).predict, X), partial(peer.predict, X), "glum")
    X, peer = task.X, LogisticRegression(C=np.inf, solver="newton-cholesky").fit(task.X[few], classes)
    ours = Classifier().fit(X[few], classes)
    race("probabilities by the estimator", partial(ours.predict_proba, X), partial(peer.predict_proba, X))


_FIRST_CALL = """
import time, warnings
import numpy as np
warnings.simplefilter("ignore")
rng = np.random.default_rng(0)
X = rng.standard_normal({shape})
y = X[:, 0] + rng.logistic(size=len(X))
labels = y > 0
began = time.perf_counter()
{call}
print(time.perf_counter() - began)
"""
_CALLS = {
    "squared": (
        "import jaxreg; jaxreg.fit(X, y)",
        "from sklearn.linear_model import Ridge; Ridge(alpha=0, solver='cholesky').fit(X, y)",
    ),
    "logistic": (
        "import jaxreg; jaxreg.fit(X, labels, loss=jaxreg.losses.logistic)",
        "from sklearn.linear_model import LogisticRegression as L; L(C=np.inf).fit(X, labels)",
    ),
}


def first_calls(n: int, d: int) -> None:
    """Importing, compiling and fitting in a new process, the best of two. The columns suit L-BFGS."""

    def measure(call: str) -> float:
        command = [sys.executable, "-c", _FIRST_CALL.format(shape=(n, d), call=call)]
        return min(float(subprocess.check_output(command)) for _ in range(2))

    for kind, pair in _CALLS.items():
        first, peer_first = map(measure, pair)
        work, peer = f"{kind}, {n:,} x {d}, import and first call", f"scikit-learn {milliseconds(peer_first)}"
        harness.record(harness.Row(work, first, peer_first / first, peer, "scikit-learn"))


CASES = {
    **{
        f"{case.__name__}_{kind}_{size}": partial(case, kind, shape)
        for case in (forms, calls, traced)
        for kind in ("squared", "logistic")
        for size, shape in {"large": LARGE, "tiny": TINY}.items()
    },
    "predict_large": partial(predict, *PREDICTED),
    "predict_tiny": partial(predict, *TINY),
    "first_call_large": partial(first_calls, 1_000_000, 27),
    "first_call_tiny": partial(first_calls, *TINY),
}
