"""`python -m experiments.coverage [NAME ...]`: how often curves' and likelihoods' 95% intervals cover."""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jaxreg

SAMPLES = 400
Hits = dict[str, np.ndarray]
"""For each kind of interval, whether each of them held the truth."""


def holds(ends: np.ndarray, truth: Any) -> np.ndarray:
    """NaN where no interval is given."""
    return np.where(np.isnan(ends[:, 0]), np.nan, (ends[:, 0] <= truth) & (truth <= ends[:, 1]))


def decay(p: Any, x: Any) -> Any:
    return p[0] * jnp.exp(-p[1] * x) + p[2]


def curve(rng: np.random.Generator, has_sigma: bool) -> Hits:
    x, truth = np.append(np.linspace(0, 4, 30), [0.2, 1.5, 4.5]), np.array([2.5, 1.3, 0.5])
    sigma = 0.03 + 0.04 * x if has_sigma else np.full(len(x), 0.1)
    means = truth[0] * np.exp(-truth[1] * x) + truth[2]
    y = rng.normal(means, sigma)
    old, new = (sigma[:30], sigma[30:]) if has_sigma else (None, None)
    fit = jaxreg.fit_curve(decay, x[:30], y[:30], truth, sigma=old)
    return {
        "parameters": holds(fit.conf_int(), truth),
        "curve": holds(fit.predict_interval(x[30:], mean=True), means[30:]),
        "new targets": holds(fit.predict_interval(x[30:], sigma=new), y[30:]),
    }


def likelihood(density: Callable[..., Any], truth: list[float], args: Any, bounds: Any, skewed: int) -> Hits:
    """Only the `skewed` parameter is profiled."""
    fit = jaxreg.fit_likelihood(density, truth, args, bounds=bounds)
    return {
        "Wald": holds(fit.conf_int(), truth),
        "sandwich": holds(fit.conf_int("sandwich"), truth),
        f"profile of {skewed}": holds(fit.conf_int(method="profile", names=[skewed]), truth[skewed]),
    }


def student(rng: np.random.Generator) -> Hits:
    def density(p: Any, x: Any, y: Any) -> Any:
        return stats.t.logpdf(y, p[3], p[0] + p[1] * x, p[2])

    x = rng.normal(size=300)
    y = 1 + 2 * x + 0.5 * rng.standard_t(4, len(x))
    return likelihood(density, [1, 2, 0.5, 4], (x, y), {"2": (0, None), "3": (1, 200)}, 3)


def mixture(rng: np.random.Generator) -> Hits:
    def density(p: Any, y: Any) -> Any:
        return jnp.log(p[0] * stats.norm.pdf(y, p[1], p[2]) + (1 - p[0]) * stats.norm.pdf(y, p[3], p[4]))

    y = np.where(rng.random(400) < 0.75, rng.normal(0, 1, 400), rng.normal(4, 0.7, 400))
    return likelihood(
        density, [0.75, 0, 1, 4, 0.7], (y,), {"0": (0, 1), "2": (0.1, None), "4": (0.1, None)}, 4
    )


def kalman(rng: np.random.Generator) -> Hits:
    def density(p: Any, y: Any) -> Any:
        def step(state: Any, observed: Any) -> Any:
            level, variance = state[0], state[1] + p[1]
            gain = variance / (variance + p[0])
            row = stats.norm.logpdf(observed, level, jnp.sqrt(variance + p[0]))
            return (level + gain * (observed - level), variance * (1 - gain)), row

        return jax.lax.scan(step, (y[0], p[0]), y[1:])[1]

    y = np.cumsum(rng.normal(0, 0.5, 300)) + rng.normal(size=300)
    return likelihood(density, [1, 0.25], (y,), (0, None), 1)


def small(rng: np.random.Generator) -> Hits:
    """The mean and the standard deviation of only 20 normal values."""
    return likelihood(
        lambda p, y: stats.norm.logpdf(y, *p), [0, 1], (rng.normal(size=20),), {"1": (0, None)}, 1
    )


def bounded(rng: np.random.Generator) -> Hits:
    """Two columns have a correlation of 0.9, and the second's coefficient is truly on its bound."""
    X = rng.normal(size=(100, 2)) @ [[1, 0.9], [0, 0.19**0.5]]
    y = X[:, 0] + rng.normal(size=100)
    return likelihood(lambda p, X, y: stats.norm.logpdf(y, X @ p), [1, 0], (X, y), {"1": (0, None)}, 1)


CASES: dict[str, Callable[[np.random.Generator], Hits]] = {
    "curve": lambda rng: curve(rng, has_sigma=False),
    "sigma": lambda rng: curve(rng, has_sigma=True),
    "student": student,
    "mixture": mixture,
    "kalman": kalman,
    "bounded": bounded,
    "small": small,
}


def main(names: list[str]) -> None:
    for name in names or CASES:
        rng, hits = np.random.default_rng(0), defaultdict(list)
        for _ in range(SAMPLES):
            for kind, found in CASES[name](rng).items():
                hits[kind].append(found)
        for kind, found in hits.items():
            print(f"{name:<8} {kind:<13} {np.nanmean(found, axis=0).round(3)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
