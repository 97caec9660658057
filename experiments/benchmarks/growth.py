"""How time and memory grow with the rows, and with the number of fits in one process."""

import gc
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import psutil

import jaxreg
from experiments.benchmarks.harness import labels, milliseconds, note, peak_bytes, table, timed
from jaxreg import losses, penalties


def _calls(n: int, d: int) -> dict[str, Callable[[], Any]]:
    import pandas as pd

    X, signal, rng = table(n, d)
    y, binary = signal + rng.standard_t(4, n), labels(signal, rng)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y, zone=pd.Categorical(rng.integers(12, size=n)))
    return {
        "squared": partial(jaxreg.fit, X, y),
        "lasso": partial(jaxreg.fit, X, y, penalty=penalties.l1(0.05)),
        "logistic": partial(jaxreg.fit, X, binary, loss=losses.logistic),
        "quantile": partial(jaxreg.fit, X, y, loss=losses.quantile(0.8)),
        "Huber": partial(jaxreg.fit, X, y, loss=losses.huber()),
        "3 classes": partial(jaxreg.fit, X, np.digitize(y, [-1, 1]), loss=losses.multinomial),
        "formula and HC3 errors": lambda: jaxreg.fit("y ~ .", frame).stderr("HC3"),
        "predict": partial(jaxreg.fit(X, y).predict, X),
    }


def rows(n: int = 300_000, d: int = 16) -> None:
    """Memory is the peak that NumPy and Python hold beyond the input. Neither size fits in a cache."""
    few, many = (
        {name: (timed(call, 0.1)[0], peak_bytes(call)) for name, call in _calls(count, d).items()}
        for count in (n, 10 * n)
    )
    for name, (seconds, held) in many.items():
        time, memory = seconds / few[name][0], held / few[name][1]
        note(
            f"{name}, from {n:,} to {10 * n:,} rows of {d}",
            f"{time:.1f} times the time, to {milliseconds(seconds)} ms; "
            f"{memory:.1f} times the memory, to {held / 1e6:.0f} MB",
        )


def _of_a_new_size(number: int) -> None:
    X, signal, rng = table(200 + 17 * (389 * number % 1000), 1 + number % 12, seed=number)
    loss = (losses.squared, losses.logistic, losses.poisson, losses.absolute)[number // 12 % 4]
    jaxreg.fit(X, labels(signal, rng), loss=loss)


def _with_a_fresh_lambda(number: int) -> None:
    X, signal, rng = table(500, 4, seed=number)
    width = 1 + number // 4 / 100
    jaxreg.fit(X, signal + rng.standard_normal(500), loss=lambda p, y: jnp.sqrt(width + (p - y) ** 2))


def _resident_megabytes(fit: Callable[[int], None]) -> list[str]:
    sizes = []
    for number in range(1000):
        fit(number)
        if number % 200 == 199:
            gc.collect()
            sizes.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
    return sizes


def repeated(work: str, fit: Callable[[int], None]) -> None:
    """In a process of its own, whose resident memory also counts compiled code."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        sizes = pool.submit(_resident_megabytes, fit).result()
    note(work, f"the process holds {', '.join(sizes)} MB after each 200")


CASES = {
    "rows": rows,
    "sizes": partial(repeated, "1,000 fits of different sizes, under four losses", _of_a_new_size),
    "lambdas": partial(repeated, "1,000 fresh lambdas, of 250 different formulas", _with_a_fresh_lambda),
}
