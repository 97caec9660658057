"""A grid of loss x penalty or constraint x shape x call, in search of combinations that are slow.

A cell's plainest sibling makes the same call on the same shape, with logistic loss and an l2 penalty.
"""

import itertools
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.sparse

import jaxreg
from experiments.benchmarks.harness import labels, milliseconds, note
from jaxreg import constraints, losses, penalties, selection

CLIFF = 20
"""A cell is a cliff if it takes over this many times as long as its sibling."""
_PATIENCE = 20.0
"""Seconds after which a call, its compiling included, counts as hanging."""
_STRENGTH = 0.01


class Sample(NamedTuple):
    X: Any
    signal: np.ndarray
    n_columns: int


def _dense(n: int, d: int, rng: np.random.Generator) -> Sample:
    X = rng.standard_normal((n, d)) + 0.5 * rng.standard_normal((n, 1))
    return Sample(X, X[:, :10] @ rng.standard_normal(10) / 3, d)


def _sparse(n: int, d: int, rng: np.random.Generator) -> Sample:
    X = scipy.sparse.random_array((n, d), density=20 / d, format="csr", rng=rng)
    return Sample(3 * X, X[:, : d // 10] @ rng.standard_normal(d // 10), d)


def _levels(n: int, count: int, rng: np.random.Generator) -> Sample:
    X, level = rng.standard_normal((n, 4)), rng.integers(count, size=n)
    frame = pd.DataFrame(X).add_prefix("x").assign(level=pd.Categorical(level))
    return Sample(frame, X.sum(axis=1) / 3 + rng.standard_normal(count)[level] / 2, 4 + count - 1)


SHAPES = {
    "tall": partial(_dense, 40_000, 20),
    "wide": partial(_dense, 200, 1000),
    "sparse": partial(_sparse, 10_000, 1000),
    "levels": partial(_levels, 20_000, 200),
}

LOSSES: dict[str, tuple[Any, Callable[..., np.ndarray]]] = {
    "logistic": (losses.logistic, labels),
    "squared": (losses.squared, lambda signal, rng: signal + rng.standard_normal(len(signal))),
    "Huber": (losses.huber(1.0), lambda signal, rng: signal + rng.standard_t(3, len(signal))),
    "quantile": (losses.quantile(0.7), lambda signal, rng: signal + rng.standard_t(3, len(signal))),
    "3 classes": (losses.multinomial, lambda signal, rng: labels(signal, rng) + labels(signal, rng)),
}


def _plain_elastic_net(strength: float, coef: jax.Array) -> jax.Array:
    return strength * jnp.sum(jnp.abs(coef) + coef**2)


PENALTIES: dict[str, Callable[[int, float], Any]] = {
    "l2": lambda d, strength: penalties.l2(strength),
    "l1": lambda d, strength: penalties.l1(strength),
    "group": lambda d, strength: penalties.group(strength, np.arange(d) // 5),
    "fused": lambda d, strength: penalties.fused(strength) + penalties.l2(strength),
    "MCP": lambda d, strength: penalties.mcp(strength) + penalties.l2(strength),
    "a plain function": lambda d, strength: partial(_plain_elastic_net, strength),
}
"""From the number of columns and a strength."""

CONSTRAINTS: dict[str, Callable[[int], dict[str, Any]]] = {
    "bounds": lambda d: {"bounds": (0, None)},
    "an equality": lambda d: {"constraints": [constraints.linear(np.ones(d), 1, 1)]},
    "increasing": lambda d: {"constraints": [constraints.increasing()]},
}
"""Keywords of a fit, from the number of columns. Each comes with an l2 penalty."""


def _errors(X: Any, y: np.ndarray, penalty: Callable[[float], Any], **options: Any) -> Any:
    return jaxreg.fit(X, y, penalty=penalty(_STRENGTH), **options).stderr()


def _solve(X: Any, y: np.ndarray, penalty: Callable[[float], Any], **options: Any) -> Any:
    return jax.block_until_ready(jaxreg.solve(X, y, penalty=penalty(_STRENGTH), **options))


CALLS: dict[str, Callable[..., Any]] = {
    "fit": lambda X, y, penalty, **options: jaxreg.fit(X, y, penalty=penalty(_STRENGTH), **options),
    "errors": _errors,
    "path": lambda X, y, penalty, **options: selection.path(
        X, y, penalty, _STRENGTH * np.geomspace(10, 1, 8), folds=None, **options
    ),
    "bootstrap": lambda X, y, penalty, **options: jaxreg.bootstrap(
        X, y, draws=10, penalty=penalty(_STRENGTH), **options
    ),
    "solve": _solve,
}


class Cell(NamedTuple):
    loss: str
    limit: str
    """The name of a penalty or of a constraint."""
    shape: str
    call: str

    def __str__(self) -> str:
        return f"{self.call}, {self.shape}, {self.loss} with {self.limit}"

    def job(self) -> Callable[[], Any]:
        X, signal, d = _sample(self.shape)
        loss, targets = LOSSES[self.loss]
        y = targets(signal, np.random.default_rng(1))
        penalty = partial(PENALTIES.get(self.limit, PENALTIES["l2"]), d)
        options = CONSTRAINTS[self.limit](d) if self.limit in CONSTRAINTS else {}
        return partial(CALLS[self.call], X, y, penalty, loss=loss, **options)


class Outcome(NamedTuple):
    seconds: float
    status: str
    """One of "served", "not converged", "refused" and "hung"."""


@cache
def _sample(shape: str) -> Sample:
    return SHAPES[shape](np.random.default_rng(0))


def _once(cell: Cell) -> Outcome:
    job, began = cell.job(), time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jaxreg.ConvergenceWarning)
        try:
            converged = np.all(getattr(job(), "converged", True))
        except (ValueError, TypeError):
            return Outcome(time.perf_counter() - began, "refused")
    converged &= not any(warning.category is jaxreg.ConvergenceWarning for warning in caught)
    return Outcome(time.perf_counter() - began, "served" if converged else "not converged")


def measure(cells: list[Cell]) -> Iterator[Outcome]:
    """The better of two calls of each cell, in a process that is replaced when it hangs."""
    spawn = multiprocessing.get_context("spawn")
    worker = spawn.Pool(1)
    for cell in cells:
        try:
            yield min(worker.apply_async(_once, (cell,)).get(_PATIENCE) for _ in range(2))
        except multiprocessing.TimeoutError:
            worker.terminate()
            worker = spawn.Pool(1)
            yield Outcome(_PATIENCE, "hung")
    worker.terminate()


def grid(call: str) -> None:
    """Note each cliff and each cell that does not converge, and a summary for each shape."""
    for shape in SHAPES:
        pairs = itertools.product(LOSSES, [*PENALTIES, *CONSTRAINTS])
        cells = [Cell(loss, limit, shape, call) for loss, limit in pairs]
        ratios, refused, sibling = [], 0, None
        for cell, outcome in zip(cells, measure(cells), strict=True):
            sibling = sibling or outcome  # It comes first.
            ratio = outcome.seconds / sibling.seconds
            if outcome.status == "refused":
                refused += 1
            else:
                ratios.append(ratio)
            if ratio > CLIFF or outcome.status in ("not converged", "hung"):
                note(str(cell), f"{outcome.status} in {milliseconds(outcome.seconds)} ms, {ratio:.0f}x")
        if ratios:
            note(
                f"{call}, {shape}: {len(cells)} cells, {refused} refused",
                f"sibling {milliseconds(sibling.seconds)} ms; median {statistics.median(ratios):.1f}x; "
                f"{sum(ratio > CLIFF for ratio in ratios)} over {CLIFF}x",
            )


CASES = {call: partial(grid, call) for call in CALLS}
