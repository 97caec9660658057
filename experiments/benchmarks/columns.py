"""Many columns: categories with thousands of levels, sparse matrices, and more columns than rows."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from glum import GeneralizedLinearRegressor as Glum
from sklearn import linear_model as sk

import jaxreg
from experiments.benchmarks.harness import contest, labels, linear, table
from jaxreg import losses, penalties

_VALUES = {
    "logistic": lambda p, y: np.logaddexp(0, p) - y * p,
    "poisson": lambda p, y: np.exp(p) - y * p,
    "squared": lambda p, y: (p - y) ** 2 / 2,
}


def _targets(loss: str, signal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if loss == "squared":
        return signal + rng.standard_normal(len(signal))
    return labels(signal, rng) if loss == "logistic" else rng.poisson(np.exp(signal)) * 1.0


def levels(loss: str, l1: float = 0, uneven: bool = False, n: int = 1_000_000) -> None:
    """`uneven` levels have Zipf's frequencies, and larger effects."""
    X, signal, rng = table(n, 10)
    frame = pd.DataFrame(X).add_prefix("x")
    for name, count in (("shop", 1500), ("item", 450), ("region", 50)):
        shares = 1 / (10 + uneven * np.arange(count))
        codes = rng.choice(count, n, p=shares / shares.sum())
        frame[name] = pd.Categorical(codes)
        signal = signal + rng.normal(0, 0.7 if uneven else 0.3, count)[codes]
    y, family = _targets(loss, signal, rng), {"logistic": "binomial", "squared": "normal"}.get(loss, loss)

    def objective(model: Any) -> float:
        is_ours = isinstance(model, jaxreg.Fit)
        predictions = model.predict(frame, scale="linear") if is_ours else model.linear_predictor(frame)
        return _VALUES[loss](predictions, y).mean() + l1 * abs(model.coef if is_ours else model.coef_).sum()

    contest(
        f"{'l1 ' * bool(l1)}{loss}, {n:,} rows, 10 numbers and 2,000{' uneven' * uneven} levels",
        partial(jaxreg.fit, frame, y, loss=getattr(losses, loss), penalty=penalties.l1(l1) if l1 else None),
        {"glum": lambda: Glum(family=family, alpha=l1, l1_ratio=1, drop_first=True).fit(frame, y)},
        objective,
    )


def penalised(kind: str, loss: str, penalty: str, n: int, d: int) -> None:
    """The peer keeps its default tolerance, or gets the first power of ten that brings it within 1e-6."""
    rng = np.random.default_rng(0)
    if kind == "dense":
        X, signal, _ = table(n, d)
        X = (X - X.mean(axis=0)) / X.std(axis=0)
    else:
        shares = 1 / (5 + (kind == "word counts") * np.arange(d))
        places = np.repeat(np.arange(n), 30), rng.choice(d, 30 * n, p=shares / shares.sum())
        X = scipy.sparse.csr_array((np.ones(30 * n), tuple(part.astype(np.int32) for part in places)), (n, d))
        signal = X @ rng.normal(0, 0.35, d)
    y, (l1, l2) = _targets(loss, signal, rng), (10 / n, 0) if penalty == "l1" else (0, 1 / n)
    if loss == "squared":
        peer = sk.Ridge(solver="lsqr")
    elif l1:
        peer = sk.LogisticRegression(C=0.1, l1_ratio=1, solver="liblinear")
    else:
        peer = sk.LogisticRegression(solver="newton-cg")

    def objective(model: Any) -> float:
        predictions, coef = linear(model, X)
        return _VALUES[loss](predictions, y).mean() + l1 * abs(coef).sum() + l2 * coef @ coef / 2

    ours = partial(jaxreg.fit, X, y, loss=getattr(losses, loss), penalty=getattr(penalties, penalty)(l1 + l2))
    least = ours().value
    # liblinear penalises the intercept, which no tolerance mends.
    while not l1 and objective(peer.fit(X, y)) > least * (1 + 1e-6) and peer.tol > 2e-8:
        peer.tol /= 10
    peers = {f"scikit-learn {peer.solver} (tol {peer.tol:.0e})": partial(peer.fit, X, y)}
    contest(f"{penalty} {loss}, {kind}, {n:,} x {d:,}", ours, peers, objective)


def wide_squared(l2: float, n: int, d: int) -> None:
    X, signal, rng = table(n, d)
    y = _targets("squared", signal, rng)

    def objective(fit: Any) -> float:
        """Without a penalty every contender fits exactly, and the shortest answer is the right one."""
        predictions, coef = linear(fit, X)
        return np.mean((predictions - y) ** 2) + (l2 or 1e-6) * coef @ coef

    peers = {"Ridge": lambda: sk.Ridge(alpha=n * l2, solver="cholesky").fit(X, y)}
    peers |= {} if l2 else {"LinearRegression": lambda: sk.LinearRegression().fit(X, y)}
    ours = partial(jaxreg.fit, X, y, penalty=penalties.l2(l2) if l2 else None)
    contest(f"{'ridge' if l2 else 'squared'}, {n:,} x {d:,}", ours, peers, objective)


CASES = {
    "levels": partial(levels, "logistic"),
    "levels_squared": partial(levels, "squared"),
    "levels_poisson": partial(levels, "poisson", uneven=True),
    "levels_l1": partial(levels, "logistic", 1e-5),
    "words_l2": partial(penalised, "word counts", "logistic", "l2", 100_000, 50_000),
    "words_l1": partial(penalised, "word counts", "logistic", "l1", 100_000, 50_000),
    "words_ridge": partial(penalised, "word counts", "squared", "l2", 100_000, 50_000),
    "scattered": partial(penalised, "evenly sparse", "logistic", "l2", 200_000, 100_000),
    "wide_logistic": partial(penalised, "dense", "logistic", "l2", 2000, 5000),
    "wide_ridge": partial(wide_squared, 1, 2000, 5000),
    "wide_squared": partial(wide_squared, 0, 1000, 3000),
}
