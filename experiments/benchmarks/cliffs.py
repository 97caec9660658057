"""A grid of loss x penalty or constraint x shape x call, in search of combinations that are slow.

A cell's plainest sibling makes the same call on the same shape, with logistic loss and an l2 penalty.
Times are CPU seconds with one BLAS thread. By default a sample runs, which holds every pair of choices.

    python -m experiments.benchmarks cliffs         # the sample
    python -m experiments.benchmarks.cliffs fit     # every cell of these calls; of all, if none is named
"""

import itertools
import multiprocessing
import statistics
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cache, partial
from multiprocessing.pool import Pool
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.sparse
from threadpoolctl import threadpool_limits

import jaxreg
from experiments.benchmarks.harness import labels, milliseconds, note
from jaxreg import constraints, losses, penalties, selection
from jaxreg.inference.covariance import NoErrorsError

CLIFF = 20
"""A cell is a cliff if it takes over this many times as long as its sibling."""
_PATIENCE, _PATIENCE_TO_COMPILE = 8.0, 20.0
"""Seconds on the clock after which a call is cut off. The latter is for the first call of `solve`."""
_REFUSALS = ("solve takes dense arrays",)
"""What the grid asks for that is not served, besides a `NoErrorsError`. Any other exception is a fault."""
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
    "fused and l1": lambda d, strength: penalties.fused(strength) + penalties.elastic_net(strength),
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

    @property
    def sibling(self) -> "Cell":
        return self._replace(loss="logistic", limit="l2")

    def job(self) -> Callable[[], Any]:
        X, signal, d = _sample(self.shape)
        loss, targets = LOSSES[self.loss]
        y = targets(signal, np.random.default_rng(1))
        penalty = partial(PENALTIES.get(self.limit, PENALTIES["l2"]), d)
        options = CONSTRAINTS[self.limit](d) if self.limit in CONSTRAINTS else {}
        return partial(CALLS[self.call], X, y, penalty, loss=loss, **options)


class Status(Enum):
    SERVED = "served"
    REFUSED = "refused"
    NOT_CONVERGED = "not converged"
    CUT_OFF = "cut off"
    FAILED = "failed"


class Outcome(NamedTuple):
    seconds: float
    status: Status
    message: str = ""


@cache
def _sample(shape: str) -> Sample:
    return SHAPES[shape](np.random.default_rng(0))


def all_cells() -> list[Cell]:
    return [
        Cell(*choices) for choices in itertools.product(LOSSES, [*PENALTIES, *CONSTRAINTS], SHAPES, CALLS)
    ]


def pairwise_cover(cells: list[Cell], seed: int = 0) -> list[Cell]:
    """Few cells, chosen greedily, among which each choice meets each choice of every other factor."""
    shuffled = [cells[i] for i in np.random.default_rng(seed).permutation(len(cells))]
    unmet = {cell: set(itertools.combinations(cell, 2)) for cell in shuffled}
    chosen = []
    while met := unmet[best := max(unmet, key=lambda cell: len(unmet[cell]))]:
        chosen.append(best)
        unmet = {cell: pairs - met for cell, pairs in unmet.items()}
    return sorted(chosen, key=cells.index)


def _once(cell: Cell) -> Outcome:
    job = cell.job()
    with threadpool_limits(1), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jaxreg.ConvergenceWarning)
        began = time.process_time()
        try:
            result = job()
        except Exception as error:
            is_refusal = isinstance(error, NoErrorsError) or any(words in str(error) for words in _REFUSALS)
            status = Status.REFUSED if is_refusal else Status.FAILED
            return Outcome(time.process_time() - began, status, f"{type(error).__name__}: {error}")
        seconds = time.process_time() - began
    is_warned = any(warning.category is jaxreg.ConvergenceWarning for warning in caught)
    is_converged = np.all(getattr(result, "converged", True)) and not is_warned
    return Outcome(seconds, Status.SERVED if is_converged else Status.NOT_CONVERGED)


def _started_worker() -> Pool:
    worker = multiprocessing.get_context("spawn").Pool(1)
    worker.apply(_once, (all_cells()[0],))  # Imports are not part of any call.
    return worker


def measure(cells: list[Cell]) -> Iterator[Outcome]:
    """The better of two calls of each cell, in a process that is replaced when a call is cut off."""
    worker = _started_worker()
    for cell in cells:
        limits, outcomes = [_PATIENCE_TO_COMPILE if cell.call == "solve" else _PATIENCE, _PATIENCE], []
        try:
            for limit in limits:
                outcomes.append(worker.apply_async(_once, (cell,)).get(limit))
            yield min(outcomes, key=lambda outcome: outcome.seconds)
        except multiprocessing.TimeoutError:
            yield Outcome(limit, Status.CUT_OFF)
            worker.terminate()
            worker = _started_worker()
    worker.terminate()


def survey(cells: list[Cell]) -> None:
    """Print every cell. Note those that are cliffs or are not served, and a summary."""
    siblings = list(dict.fromkeys(cell.sibling for cell in cells))
    cells = list(dict.fromkeys([*siblings, *cells]))
    outcomes, ratios = {}, []
    for cell, outcome in zip(cells, measure(cells), strict=True):
        outcomes[cell] = outcome
        ratio = outcome.seconds / outcomes[cell.sibling].seconds
        finding = f"{outcome.status.value} after {milliseconds(outcome.seconds)} ms, {ratio:.1f}x"
        if ratio > CLIFF or outcome.status not in (Status.SERVED, Status.REFUSED):
            note(str(cell), finding)
        else:
            print(f"{cell}: {finding}", flush=True)
        if cell not in siblings and outcome.status is Status.SERVED:
            ratios.append(ratio)
    counts = Counter(outcome.status.value for outcome in outcomes.values())
    note(
        f"{len(cells)} cells of the grid, {len(siblings)} of them siblings",
        f"{', '.join(f'{count} {status}' for status, count in counts.items())}; of those served, "
        "the median is "
        f"{statistics.median(ratios):.1f}x, and {sum(ratio > CLIFF for ratio in ratios)} are over {CLIFF}x",
    )
    if failures := [
        f"{cell}: {each.message}" for cell, each in outcomes.items() if each.status is Status.FAILED
    ]:
        raise RuntimeError("\n".join(failures))


CASES = {"sample": lambda: survey(pairwise_cover(all_cells()))}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(CALLS):
        sys.exit(f"No call is named {unknown.pop()!r}. Choose from: {', '.join(CALLS)}.")
    survey([cell for cell in all_cells() if cell.call in (sys.argv[1:] or CALLS)])
