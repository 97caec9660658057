"""The data and the timing that every benchmark shares."""

import time
import tracemalloc
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

_SLOW = 1.0
_COMPILING = ("jaxreg", "jit", "vmap", "optimistix", "skglm", "pyfixest")
"""Contenders with one of these in their name compile, so their first call is never their only one."""


class Row(NamedTuple):
    work: str
    seconds: float
    ratio: float
    """The fastest rival's time over ours."""
    rivals: str
    fastest: str
    """The fastest rival's name."""
    own: bool = False
    """Whether the rival is jaxreg itself, used in another way."""

    def __str__(self) -> str:
        return f"| {self.work} | {milliseconds(self.seconds)} | {times(self.ratio)} | {self.rivals} |"


class SelfTimed(NamedTuple):
    """What a contender returns that has timed its own work, as one in another process must."""

    seconds: float
    result: Any


ROWS: list[Row] = []
NOTES: list[str] = []


def table(n: int, d: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.random.Generator]:
    """Correlated, uncentred columns of mixed scale, a linear signal of about unit size, and a generator."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, d))
    X += 0.7 * rng.standard_normal((n, 1))
    signal = X @ rng.standard_normal(d) / np.sqrt(d)
    X += rng.uniform(-3, 3, d)
    X *= 10 ** rng.uniform(-1, 1, d)
    return X, signal, rng


def labels(signal: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Zeros and ones whose log-odds are `signal`."""
    return (signal > rng.logistic(size=len(signal))).astype(float)


def linear(result: Any, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The linear predictions and coefficients of a fit, an estimator, or parameters (intercept first)."""
    if hasattr(result, "coef_"):
        result = np.append(result.intercept_, result.coef_)
    params = np.ravel(getattr(result, "params", result))
    return params[0] + X @ params[1:], params[1:]


def timed(call: Callable[[], Any], budget: float = 0.3, compiles: bool = True) -> tuple[float, Any]:
    """The best time of up to 100 calls within about `budget` seconds after a first one, and the result.

    A slow first call is the only one, unless part of it may have gone on compiling.
    """
    times: list[float] = []
    while len(times) < (2 if sum(times) > 3 else 4) or (sum(times[1:]) < budget and len(times) <= 100):
        began = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - began)
        if isinstance(result, SelfTimed):
            return result
        if times[0] > _SLOW and not compiles:
            break
    if min(times) > 1e-3:
        time.sleep(0.1)  # Let BLAS's threads stop spinning before the next contender starts.
    return min(times), result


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
    own: bool = False,
) -> float:
    """Record and print a row with our time, the peers' and the ratio to the fastest, which is returned.

    `objective` scores a contender's result. We must match the best score; a peer that misses it by more than
    `tolerance` is marked, and still counts. `others` are shown without being peers. With `own`, the "peer"
    is jaxreg itself, so the row is listed apart. Without peers, it is a note.
    """
    if not peers:
        note(work, f"{milliseconds(timed(ours)[0])} ms, with no peer installed")
        return np.nan
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runs = {
            name: timed(call, compiles=own or any(word in name for word in _COMPILING))
            for name, call in {"jaxreg": ours, **peers, **(others or {})}.items()
        }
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

    ranked = sorted(peers, key=lambda name: runs[name][0])
    seconds, least = runs["jaxreg"][0], runs[ranked[0]][0]
    shown = cells(ranked) + (f"; {cells(others)}" if others else "")
    return record(Row(work, seconds, least / seconds, shown, ranked[0], own))


def record(row: Row) -> float:
    """Keep a row for the table, print it, and return its ratio."""
    ROWS.append(row)
    print(row, flush=True)
    return row.ratio


def note(work: str, finding: str) -> None:
    """Keep and print a measurement that has no rival."""
    if (line := f"| {work} | {finding} |") not in NOTES:
        NOTES.append(line)
        print(line, flush=True)


def times(ratio: float) -> str:
    return f"{ratio:.{1 + (ratio < 1.5)}f}x"


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.01 else f"{1e3 * seconds:.2g}"
