"""The closed form costs about n d² operations, and a gradient step 4 n d: columns and conditioning decide."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxreg
from experiments.display import panels, shown

SHAPES = [
    (2_000, 10),
    (16_000, 10),
    (200_000, 10),
    (16_000, 40),
    (16_000, 160),
    (16_000, 640),
    (16_000, 2000),
]
OVERLAPS = {"independent": 0.0, "correlated": 0.5}
"""How much of the next column each one holds."""


@jax.jit
def gradient(w: Any, X: Any, y: Any) -> Any:
    return (X @ w - y) @ X / len(y)


def descend(X: Any, y: Any, overlap: float) -> tuple[np.ndarray, int]:
    """Gradient descent on the rows, until the gradient has fallen a millionfold, and its number of steps.

    It is written out because `fit` runs its solvers on the Gram matrix, the closed form's main cost.
    """
    (n, d), sizes = X.shape, []
    # These bound the Hessian's eigenvalues (Marchenko and Pastur), so the step needs no Hessian.
    least, most = ((1 + sign * overlap) ** 2 * (1 + sign * np.sqrt(d / n)) ** 2 for sign in (-1, 1))
    w = np.zeros(d)
    while not sizes or sizes[-1] > 1e-6 * sizes[0]:
        slope = np.asarray(gradient(w, X, y))
        w = w - 2 / (least + 1.02 * most) * slope
        sizes.append(np.linalg.norm(slope))
    return w, len(sizes)


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and its milliseconds: the best of a few calls, where they are short."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.2:
        began = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - began)
    return result, 1e3 * min(times)


def run(shapes: Sequence[tuple[int, int]] = SHAPES) -> tuple[Any, Any]:
    rng, rows = np.random.default_rng(0), {}
    for kind, overlap in OVERLAPS.items():
        for n, d in shapes:
            X = rng.standard_normal((n, d))
            X[:, :-1] += overlap * X[:, 1:]
            y = X @ rng.standard_normal(d) + rng.standard_normal(n)
            exact, exact_ms = timed(partial(jaxreg.fit, X, y, intercept=False))
            with jax.enable_x64(True):
                X, y = jax.device_put((X, y))
                gradient(np.zeros(d), X, y).block_until_ready()
                (found, steps), descent_ms = timed(partial(descend, X, y, overlap))
            rows[kind, n, d] = {
                "steps": steps,
                "error": np.linalg.norm(found - exact.coef) / np.linalg.norm(exact.coef),
                "closed form, Mflop": (n * d**2 + d**3 / 3) / 1e6,
                "descent, Mflop": steps * 4 * n * d / 1e6,
                "closed form, ms": exact_ms,
                "descent, ms": descent_ms,
            }
    table = shown(rows, "columns, n, d")

    (figure, axes), narrow, tall = panels(3), shapes[0][1], shapes[-1][0]
    views = [
        (table.xs(narrow, level=2), "ms", "rows", f"Time, at {narrow} columns"),
        (table.xs(tall, level=1), "ms", "columns", f"Time, at {tall:,} rows"),
        (table.xs(tall, level=1), "Mflop", "columns", f"Arithmetic, at {tall:,} rows"),
    ]
    for ax, (part, unit, grows, title) in zip(axes, views, strict=True):
        ax.loglog(part.loc["correlated"][f"closed form, {unit}"], "o-", color="0.2", label="closed form")
        for kind in OVERLAPS:
            ax.loglog(part.loc[kind][f"descent, {unit}"], "o-", label=f"descent, {kind} columns")
        ax.set(title=title, xlabel=grows, ylabel=unit)
    axes[0].legend()
    return table, figure
