"""Nonlinear least squares: many small fits under `vmap`, and one large fit."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import curve_fit

import jaxreg
from experiments.benchmarks.harness import contest

START = np.array([1.0, 1.0, 0.0])


def decay(p: jax.Array, x: jax.Array) -> jax.Array:
    return p[0] * jnp.exp(-p[1] * x) + p[2]


def plain(x: np.ndarray, height: float, rate: float, level: float) -> np.ndarray:
    return height * np.exp(-rate * x) + level


def many(count: int = 10_000) -> None:
    import optimistix

    rng, x = np.random.default_rng(0), np.linspace(0, 4, 50)
    truth = rng.uniform([1, 0.5, -1], [3, 2, 1], (count, 3))
    Y = plain(x, *truth.T[..., None]) + 0.05 * rng.standard_normal((count, len(x)))

    def by_optimistix(y: jax.Array) -> jax.Array:
        solver = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
        return optimistix.least_squares(lambda p, y: decay(p, x) - y, solver, START, y, throw=False).value

    ours, peer = (
        jax.jit(jax.vmap(f)) for f in (lambda y: jaxreg.fit_curve(decay, x, y, START).params, by_optimistix)
    )
    with jax.enable_x64(True):
        contest(
            f"{count:,} curve fits, 50 points, under vmap",
            lambda: np.asarray(ours(Y)),
            {
                "SciPy loop": lambda: np.array([curve_fit(plain, x, y, START)[0] for y in Y]),
                "optimistix under vmap": lambda: np.asarray(peer(Y)),
            },
            lambda params: np.mean((plain(x, *params.T[..., None]) - Y) ** 2),
        )


def large(count: int = 1_000_000) -> None:
    x = np.linspace(0, 4, count)
    y = plain(x, 2.5, 1.3, 0.5) + 0.2 * np.random.default_rng(0).standard_normal(count)
    contest(
        f"one curve fit, {count:,} points",
        lambda: jaxreg.fit_curve(decay, x, y, START).params,
        {"SciPy": lambda: curve_fit(plain, x, y, START)[0]},
        lambda params: np.mean((plain(x, *params) - y) ** 2),
    )


CASES = {"many": many, "large": large}
