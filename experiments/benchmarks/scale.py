"""Streams and sparse columns. Run this module with `--help` for its long run."""

import argparse
import itertools
import resource
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import jaxreg
from experiments.benchmarks.harness import contest, linear, table
from jaxreg import losses, penalties

Batches = Iterator[tuple[np.ndarray, np.ndarray]]


def _labels(signal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (rng.random(len(signal)) < 1 / (1 + np.exp(-signal))).astype(float)


def _log_loss(predictions: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean(np.logaddexp(0, predictions) - y * predictions))


def _slices(X: np.ndarray, y: np.ndarray, size: int) -> Batches:
    return ((X[i : i + size], y[i : i + size]) for i in range(0, len(y), size))


def streams() -> None:
    """The peer is our own `fit` on the whole array."""
    for n, d in ((2_000_000, 10), (1_000_000, 50)):
        X, signal, rng = table(n, d)
        y = signal + rng.standard_normal(n)
        for size, kind in itertools.product((10_000, 100_000), (list, iter)):
            contest(
                f"squared, {n:,} x {d}, a {'list' if kind is list else 'generator'} of batches of {size:,}",
                partial(jaxreg.fit_batches, lambda args=(X, y, size), kind=kind: kind(_slices(*args))),
                {"fit": partial(jaxreg.fit, X, y)},
                lambda fit: fit.value,
            )
    y = _labels(signal, rng)
    ours = partial(jaxreg.fit_batches, partial(_slices, X, y, size), loss=losses.logistic)
    work = f"logistic, {n:,} x {d} in batches of {size:,}: {ours().n_passes} passes"
    contest(work, ours, {"fit": partial(jaxreg.fit, X, y, loss=losses.logistic)}, lambda fit: fit.value)


def levels() -> None:
    import glum
    import pandas as pd

    n = 1_000_000
    X, signal, rng = table(n, 10)
    frame = pd.DataFrame(X).add_prefix("x")
    for name, count in (("shop", 1500), ("item", 450), ("region", 50)):
        codes = rng.integers(0, count, n)
        frame[name], signal = pd.Categorical(codes), signal + 0.3 * rng.standard_normal(count)[codes]
    y = _labels(signal, rng)

    def score(model: Any) -> float:
        is_ours = isinstance(model, jaxreg.Fit)
        return _log_loss(
            model.predict(frame, scale="linear") if is_ours else model.linear_predictor(frame), y
        )

    contest(
        "logistic, 1,000,000 rows, 10 numbers and 2,000 levels",
        lambda: jaxreg.fit(frame, y, loss=losses.logistic),
        {
            "glum": lambda: glum.GeneralizedLinearRegressor(family="binomial", alpha=0, drop_first=True).fit(
                frame, y
            )
        },
        score,
    )


def wide() -> None:
    import scipy.sparse
    from sklearn.linear_model import LogisticRegression

    n, d, rng = 200_000, 100_000, np.random.default_rng(0)
    X = scipy.sparse.random_array((n, d), density=3e-4, rng=rng, format="csr")
    y = _labels(X @ rng.standard_normal(d), rng)

    def score(model: Any) -> float:
        predictions, coef = linear(model, X)
        return _log_loss(predictions, y) + coef @ coef / (2 * n)

    contest(
        "logistic with l2, sparse 200,000 x 100,000, 30 non-zeros a row",
        lambda: jaxreg.fit(X, y, loss=losses.logistic, penalty=penalties.l2(1 / n)),
        {
            f"scikit-learn {name}": partial(
                LogisticRegression(solver=name, tol=1e-8, max_iter=1000).fit, X, y
            )
            for name in ("lbfgs", "newton-cg")
        },
        score,
    )


def long_stream(gigabytes: float, d: int = 50, size: int = 50_000) -> None:
    """Batches are one block of noise, scaled and shifted anew each time, so that making them is cheap."""
    noise, coef = np.random.default_rng(0).standard_normal((size, d)), np.linspace(-0.2, 0.2, d)

    def batches(loss: losses.Loss) -> Batches:
        for number in range(round(gigabytes * 1e9 / noise.nbytes)):
            rng = np.random.default_rng(number + 1)
            X = noise * rng.uniform(0.5, 1.5, d)
            X += rng.standard_normal(d)
            signal = X @ coef
            yield X, signal + rng.standard_normal(size) if loss.is_squared else _labels(signal, rng)

    for loss in (losses.squared, losses.logistic):
        began = time.perf_counter()
        fit = jaxreg.fit_batches(partial(batches, loss), loss=loss)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(
            f"{loss}, {fit.n_rows:,} x {d}: {fit.n_passes} passes, {time.perf_counter() - began:.0f} s, peak "
            f"memory {peak / 1e6:.0f} MB, converged {fit.converged}, error {abs(fit.coef - coef).max():.1e}",
            flush=True,
        )


CASES = {"streams": streams, "levels": levels, "wide": wide}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="The benchmark that needs minutes.")
    parser.add_argument("--stream", type=float, metavar="GB", required=True, help="a generated stream's size")
    long_stream(parser.parse_args().stream)
