"""Data, timing and the table that every benchmark shares."""

import subprocess
import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def table(n: int, d: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.random.Generator]:
    """Correlated, uncentred columns of mixed scale, a linear signal of about unit size, and a generator."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, d))
    X += 0.7 * rng.standard_normal((n, 1))
    signal = X @ rng.standard_normal(d) / np.sqrt(d)
    X += rng.uniform(-3, 3, d)
    X *= 10 ** rng.uniform(-1, 1, d)
    return X, signal, rng


def linear(result: Any, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The linear predictions and coefficients of a fit, an estimator, or parameters (intercept first)."""
    if hasattr(result, "coef_"):
        result = np.append(result.intercept_, result.coef_)
    params = np.ravel(getattr(result, "params", result))
    return params[0] + X @ params[1:], params[1:]


def timed(call: Callable[[], Any], budget: float = 1.0) -> tuple[float, Any]:
    """The best warm time within about `budget` seconds, and the result. A call of over 5 s runs once."""
    time.sleep(0.1)  # Let the last contender's BLAS threads stop spinning.
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < budget:
        began = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - began)
        if times[-1] > 5:
            break
    return min(times), result


def fresh_process(code: str) -> Callable[[], None]:
    """A call that runs `code` in a new interpreter."""
    return lambda: subprocess.run([sys.executable, "-c", code], check=True) and None


def peak_bytes(call: Callable[[], Any]) -> int:
    """The most memory that NumPy and Python hold during a call, beyond what they held before."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def contest(
    work: str,
    ours: Callable[[], Any],
    peers: Mapping[str, Callable[[], Any]],
    objective: Callable[[Any], float] | None = None,
    others: Mapping[str, Callable[[], Any]] | None = None,
    tolerance: float = 1e-6,
) -> float:
    """Print a Markdown row with our time, the peers' and the ratio to the fastest, which is returned.

    `objective` scores a contender's result. We must match the best score; a peer that misses it by more than
    `tolerance` is marked, and still counts. `others` are shown without being peers.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runs = {name: timed(call) for name, call in {"jaxreg": ours, **peers, **(others or {})}.items()}
    misses = dict.fromkeys(runs, 0.0)
    if objective is not None:
        scores = {name: float(objective(result)) for name, (_, result) in runs.items() if result is not None}
        best = min(scores.values())
        misses |= {name: (score - best) / abs(best) for name, score in scores.items()}
        if misses["jaxreg"] > 1e-9:
            raise AssertionError(f"{work}: jaxreg misses the best objective by {misses['jaxreg']:.1e}")

    def cells(names: Any) -> str:
        marks = {name: f" (off by {misses[name]:.0e})" * (misses[name] > tolerance) for name in names}
        return ", ".join(f"{name} {milliseconds(runs[name][0])}{mark}" for name, mark in marks.items())

    ratio = min(runs[name][0] for name in peers) / runs["jaxreg"][0]
    shown = cells(sorted(peers, key=lambda name: runs[name][0])) + (f"; {cells(others)}" if others else "")
    print(f"| {work} | {milliseconds(runs['jaxreg'][0])} | {ratio:.1f}x | {shown} |", flush=True)
    return ratio


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.01 else f"{1e3 * seconds:.2g}"
