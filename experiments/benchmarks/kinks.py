"""Losses with a kink, at scale: hinge loss against liblinear, and quantiles against a smooth loss."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.svm import LinearSVC

import jaxreg
from experiments.benchmarks.harness import contest, labels, linear, peak_bytes, table
from jaxreg import losses, penalties


def _columns(kind: str, n: int, d: int) -> tuple[Any, np.ndarray, np.random.Generator]:
    """Columns of one kind, a signal with a standard deviation of 2, and a generator."""
    X, signal, rng = table(n, d if kind == "standardised" else 5)
    if kind == "standardised":
        X = (X - X.mean(axis=0)) / X.std(axis=0)
    elif kind == "5 numbers and levels":
        codes = rng.integers(0, d, n)
        X = pd.DataFrame(X).add_prefix("x").assign(shop=pd.Categorical(codes))
        signal = signal + rng.standard_normal(d)[codes]
    else:
        each, shares = (10, np.ones(d)) if kind == "evenly sparse" else (30, 1 / (5 + np.arange(d)))
        places = np.repeat(np.arange(n), each), rng.choice(d, each * n, p=shares / shares.sum())
        values = rng.random(each * n) if kind == "evenly sparse" else np.ones(each * n)
        X = scipy.sparse.csr_array((values, tuple(part.astype(np.int32) for part in places)), (n, d))
        X = TfidfTransformer().fit_transform(X) if kind == "tf-idf" else X
        signal = X @ rng.standard_normal(d)
    return X, 2 * (signal - signal.mean()) / signal.std(), rng


def _converged(X: Any, y: np.ndarray, **options: Any) -> jaxreg.Fit:
    fit = jaxreg.fit(X, y, **options)
    assert fit.converged
    return fit


def _own_hinge(p: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.maximum(0, 1 - y * p)


def hinge(kind: str, n: int, d: int, l2: float) -> None:
    """liblinear penalises the intercept too, which no setting mends. The classes are about equal."""
    X, signal, rng = _columns(kind, n, d)
    y = 2 * labels(signal, rng) - 1

    def objective(model: Any) -> float:
        predictions, coef = linear(model, X)
        return np.maximum(0, 1 - y * predictions).mean() + l2 * coef @ coef / 2

    contest(
        f"user-written hinge with l2({l2:.0e}), {kind}, {n:,} x {d:,}",
        partial(_converged, X, y, loss=_own_hinge, penalty=penalties.l2(l2)),
        {"LinearSVC": lambda: LinearSVC(loss="hinge", C=1 / (n * l2), random_state=0).fit(X, y)},
        objective,
    )


def quantile(kind: str, n: int, d: int, l2: float = 0) -> None:
    X, signal, rng = _columns(kind, n, d)
    fit = partial(_converged, X, signal + rng.standard_t(4, n), penalty=penalties.l2(l2) if l2 else None)
    ours, smooth = partial(fit, loss=losses.quantile(0.75)), partial(fit, loss=losses.log_cosh)
    memory = f"{peak_bytes(ours) / 1e6:.0f} MB against {peak_bytes(smooth) / 1e6:.0f}"
    work = f"quantile 0.75{' with l2' * bool(l2)}, {kind}, {n:,} x {d:,} ({memory})"
    contest(work, ours, {"log-cosh": smooth}, own=True)


CASES = {
    "hinge_tall": partial(hinge, "standardised", 200_000, 20, 1 / 200_000),
    "hinge_tall_strong": partial(hinge, "standardised", 200_000, 20, 1e-3),
    "hinge_words": partial(hinge, "word counts", 30_000, 20_000, 1e-4),
    "hinge_tfidf": partial(hinge, "tf-idf", 30_000, 20_000, 1 / 30_000),
    "hinge_tfidf_strong": partial(hinge, "tf-idf", 30_000, 20_000, 1e-3),
    "quantile_sparse": partial(quantile, "evenly sparse", 50_000, 500),
    "quantile_words": partial(quantile, "word counts", 30_000, 20_000, 1e-4),
    "quantile_levels": partial(quantile, "5 numbers and levels", 100_000, 2000),
}
