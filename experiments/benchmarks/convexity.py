"""Convexity checks: their times with compilation included, and their verdicts beside cvxpy's."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
from jax import nn

from experiments.benchmarks.harness import note
from jaxreg.convexity import Box, check


def _huber(r: Any) -> Any:
    return jnp.where(abs(r) <= 1, r**2 / 2, abs(r) - 0.5)


def _row(work: str, fn: Callable[[Any], Any], box: Box, theirs: str = "") -> None:
    """Nothing is cached between checks, so each time includes tracing and compiling."""
    began = time.perf_counter()
    verdict = check(fn, box).verdict
    note(work, f"{verdict} in {time.perf_counter() - began:.2f} s" + f"; {theirs}" * bool(theirs))


def _cvxpy(fn: Callable[[Any, Any], Any], shape: tuple[int, ...], positive: bool) -> str:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        curvature = fn(cp, cp.Variable(shape, pos=positive))
    return "cvxpy: " + (
        "convex" if curvature.is_convex() else "concave" if curvature.is_concave() else "unknown"
    )


def verdicts() -> None:
    """The same text for both libraries. cvxpy has its own atoms for several that it does not follow here."""
    functions: list[tuple[str, Callable[[Any, Any], Any], tuple[int, ...], float]] = [
        ("exp(x) - 3x", lambda m, x: m.exp(x) - 3 * x, (), -np.inf),
        ("abs(x)^1.5", lambda m, x: m.abs(x) ** 1.5, (), -np.inf),
        ("max(0, 1 - x)", lambda m, x: m.maximum(0, 1 - x), (), -np.inf),
        ("x * x", lambda m, x: m.multiply(x, x), (), -np.inf),
        ("log(1 + exp(x))", lambda m, x: m.log(1 + m.exp(x)), (), -np.inf),
        ("sqrt(1 + x^2)", lambda m, x: m.sqrt(1 + x**2), (), -np.inf),
        ("log(sum(exp(x)))", lambda m, x: m.log(m.sum(m.exp(x))), (3,), -np.inf),
        ("x log x, x > 0", lambda m, x: x * m.log(x), (), 0),
        ("x exp(x), x >= -2", lambda m, x: x * m.exp(x), (), -2),
        ("x^2 / y, both > 0", lambda m, x: x[0] ** 2 / x[1], (2,), 0),
        ("x exp(x)", lambda m, x: x * m.exp(x), (), -np.inf),
        ("log(1 + x^2)", lambda m, x: m.log(1 + x**2), (), -np.inf),
        ("min(abs(x), 1)", lambda m, x: m.minimum(m.abs(x), 1), (), -np.inf),
        ("-abs(x)", lambda m, x: -m.abs(x), (), -np.inf),
        ("x^2 - 1e-8 x^4", lambda m, x: x**2 - 1e-8 * x**4, (), -np.inf),
        (
            "x^2 + 1e-3 exp(-((x - 3) / 0.01)^2)",
            lambda m, x: x**2 + 1e-3 * m.exp(-(((x - 3) / 0.01) ** 2)),
            (),
            -np.inf,
        ),
        ("1e12 x^2 - 1e-6 y^2", lambda m, x: 1e12 * x[0] ** 2 - 1e-6 * x[1] ** 2, (2,), -np.inf),
    ]
    for name, fn, shape, low in functions:
        box = Box(np.full(shape, float(low)), np.inf)
        _row(f"`{name}`", lambda x, fn=fn: fn(jnp, x), box, _cvxpy(fn, shape, positive=low >= 0))


def large() -> None:
    """1,000 variables and 2,000 rows."""
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(2000, 1000)) / 30, rng.normal(size=2000)
    gram = A.T @ A
    indefinite = gram - 1.02 * np.linalg.eigvalsh(gram)[0] * np.eye(1000)
    functions = {
        "sum(log(1 + exp(A x - b)))": lambda x: jnp.sum(jnp.log(1 + jnp.exp(A @ x - b))),
        "sum(huber(A x - b))": lambda x: jnp.sum(_huber(A @ x - b)),
        "logsumexp(A x)": lambda x: nn.logsumexp(A @ x),
        "x' A'A x": lambda x: x @ gram @ x,
        "x' (A'A - 1.02 lambda_min I) x": lambda x: x @ indefinite @ x,
        "sum(log(1 + (A x - b)^2))": lambda x: jnp.sum(jnp.log(1 + (A @ x - b) ** 2)),
        "sum(i0(A x))": lambda x: jnp.sum(jnp.i0(A @ x)),
    }
    for name, fn in functions.items():
        _row(f"`{name}`, 1,000 variables", fn, Box(np.full(1000, -np.inf), np.inf))


def loops() -> None:
    """Python loops over 300 terms in 3 variables."""
    A, space = np.random.default_rng(0).normal(size=(300, 3)), Box(np.full(3, -np.inf), np.inf)
    terms = {"huber(a x)": _huber, "log(1 + (a x)^2)": lambda u: jnp.log(1 + u**2), "i0(a x)": jnp.i0}
    for name, fn in terms.items():
        _row(f"A Python sum of 300 `{name}`", lambda x, fn=fn: sum(fn(row @ x) for row in A), space)


CASES = {"verdicts": verdicts, "large": large, "loops": loops}
