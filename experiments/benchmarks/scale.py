"""Streams, and quantiles of tied targets. Run this module with `--help` for its long run."""

import argparse
import resource
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import jaxreg
from experiments.benchmarks.harness import contest, labels, linear, note, table
from jaxreg import losses

Batches = Iterator[tuple[np.ndarray, np.ndarray]]


def _slices(X: np.ndarray, y: np.ndarray, size: int) -> Batches:
    return ((X[i : i + size], y[i : i + size]) for i in range(0, len(y), size))


def _against_fit(X: np.ndarray, y: np.ndarray, size: int, kind: str, loss: losses.Loss) -> None:
    source = partial(_slices, X, y, size) if kind == "generator" else list(_slices(X, y, size)).copy
    ours = partial(jaxreg.fit_batches, source, loss=loss)
    work = f"{loss}, {len(X):,} x {X.shape[1]}, a {kind} of batches of {size:,}"
    contest(work, ours, {"fit": partial(jaxreg.fit, X, y, loss=loss)}, lambda fit: fit.value, own=True)


def streams() -> None:
    """The peer is our own `fit` on the whole array."""
    for n, d in ((2_000_000, 10), (1_000_000, 50)):
        X, signal, rng = table(n, d)
        y = signal + rng.standard_normal(n)
        for size, kind in ((10_000, "list"), (10_000, "generator"), (1000, "generator")):
            _against_fit(X, y, size, kind, losses.squared)
    _against_fit(X, labels(signal, rng), 100_000, "generator", losses.logistic)


def passes(n: int = 1_000_000, d: int = 10) -> None:
    """On rows sorted by the target, so that no batch resembles the whole."""
    X, signal, rng = table(n, d)
    y, counts = signal + rng.standard_t(3, n), rng.poisson(np.exp(0.7 + signal / 10))
    cases = [(loss, y) for loss in (losses.squared, losses.huber(), losses.tukey(), losses.quantile(0.9))]
    found = []
    for loss, target in [
        *cases,
        (losses.logistic, labels(signal, rng)),
        (losses.poisson, counts),
        (losses.absolute, counts),
    ]:
        order = np.argsort(target)
        fit = jaxreg.fit_batches(partial(_slices, X[order], target[order], 10_000), loss=loss)
        found.append(f"{loss}{' on counts' * (target is counts)} {fit.n_passes}")
    note(f"passes over a sorted stream, {n:,} x {d}", ", ".join(found))


def ties(n: int = 200_000, d: int = 10) -> None:
    """Counts, of which a quarter lie on the median's plane."""
    import pinball

    X, signal, rng = table(n, d)
    y = rng.poisson(np.exp(0.7 + signal / 10)).astype(float)

    def objective(fit: Any) -> float:
        return np.abs(linear(fit, X)[0] - y).mean()

    contest(
        f"median of counts, {n:,} x {d}",
        partial(jaxreg.fit, X, y, loss=losses.absolute),
        {
            f"pinball-qr {name}": partial(pinball.QuantileRegressor(0.5, name).fit, X, y)
            for name in ("pfn", "fn")
        },
        objective,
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
            yield X, signal + rng.standard_normal(size) if loss.is_squared else labels(signal, rng)

    for loss in (losses.squared, losses.logistic):
        began = time.perf_counter()
        fit = jaxreg.fit_batches(partial(batches, loss), loss=loss)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(
            f"{loss}, {fit.n_rows:,} x {d}: {fit.n_passes} passes, {time.perf_counter() - began:.0f} s, peak "
            f"memory {peak / 1e6:.0f} MB, converged {fit.converged}, error {abs(fit.coef - coef).max():.1e}",
            flush=True,
        )


CASES = {"streams": streams, "passes": passes, "ties": ties}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="The benchmark that needs minutes.")
    parser.add_argument("--stream", type=float, metavar="GB", required=True, help="a generated stream's size")
    long_stream(parser.parse_args().stream)
