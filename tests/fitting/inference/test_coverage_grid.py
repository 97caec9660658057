"""Default 95% intervals cover, whatever the loss, the weights, the leverage and the noise."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxreg
from jaxreg import losses

N_ROWS, RUNS = 200, 150
TRUTH = np.array([0.5, 0.4, 0.0])
# A true coverage of 90% falls below this once in a hundred.
LEAST_HITS = stats.binom.ppf(0.01, RUNS, 0.9)


def pseudo_huber(p, y):
    return jnp.sqrt(1 + (p - y) ** 2)


LOCATION_LOSSES = {
    "squared": losses.squared,
    "huber": losses.huber(),
    "tukey": losses.tukey(),
    "log_cosh": losses.log_cosh,
    "absolute": losses.absolute,
    "own": pseudo_huber,
}
WEIGHTS = {
    "none": lambda rng: None,
    "tiny": lambda rng: np.full(N_ROWS, 1e-3),
    "sampling": lambda rng: 1000 * np.exp(1.5 * rng.normal(size=N_ROWS)),
    "one heavy": lambda rng: np.where(np.arange(N_ROWS) == N_ROWS - 1, 100.0, 1),
}
# The second column, whose true effect is zero.
LEVERAGE = {
    "even": lambda rng: rng.normal(size=N_ROWS),
    "skewed": lambda rng: rng.lognormal(size=N_ROWS),
    "one row": lambda rng: np.arange(N_ROWS) < 1,
    "three rows": lambda rng: np.arange(N_ROWS) < 3,
    "twenty rows": lambda rng: np.arange(N_ROWS) < 20,
}
NOISE = {
    "normal": lambda rng, X: rng.normal(size=N_ROWS),
    "heavy": lambda rng, X: rng.standard_t(3, N_ROWS),
    "funnel": lambda rng, X: np.exp(X[:, 0] / 2) * rng.normal(size=N_ROWS),
    "noisy rows": lambda rng, X: np.where(np.arange(N_ROWS) < 20, 10, 1) * rng.normal(size=N_ROWS),
}
TARGETS = {
    ("poisson", "poisson"): lambda rng, eta: rng.poisson(10 * np.exp(eta)) / 10,
    ("poisson", "overdispersed"): lambda rng, eta: (
        rng.poisson(10 * np.exp(eta) * rng.gamma(2, 0.5, N_ROWS)) / 10
    ),
    ("gamma", "gamma"): lambda rng, eta: rng.gamma(4, np.exp(eta) / 4),
    ("logistic", "binary"): lambda rng, eta: rng.random(N_ROWS) < special.expit(eta),
}


def is_measurable(loss, weights, leverage, noise):
    """Classical errors assume equal noise, and a few rows cannot show that theirs is ten times the rest."""
    if loss == "squared" and weights == "none":
        return noise in ("normal", "heavy")
    if loss == "logistic":
        return leverage not in ("one row", "three rows")
    return noise != "noisy rows" or leverage == "twenty rows"


def cells():
    pairs = [*itertools.product(LOCATION_LOSSES, NOISE), *TARGETS]
    for (loss, noise), weights, leverage in itertools.product(pairs, WEIGHTS, LEVERAGE):
        if is_measurable(loss, weights, leverage, noise):
            yield loss, weights, leverage, noise


def hits(rng, loss, weights, leverage, noise, runs=RUNS):
    found = np.zeros(3)
    for _ in range(runs):
        X = np.column_stack([rng.normal(size=N_ROWS), LEVERAGE[leverage](rng)])
        eta = TRUTH[0] + X @ TRUTH[1:]
        y = eta + NOISE[noise](rng, X) if loss in LOCATION_LOSSES else TARGETS[loss, noise](rng, eta)
        chosen = LOCATION_LOSSES.get(loss) or getattr(losses, loss)
        low, high = jaxreg.fit(X, y, loss=chosen, weights=WEIGHTS[weights](rng)).conf_int().T
        found += (low <= TRUTH) & (high >= TRUTH)
    return found


HARDEST = [
    ("huber", "none", "one row", "normal"),
    ("own", "none", "three rows", "heavy"),
    ("log_cosh", "one heavy", "even", "normal"),
    ("absolute", "none", "twenty rows", "noisy rows"),
    ("tukey", "none", "twenty rows", "noisy rows"),
    ("squared", "sampling", "skewed", "funnel"),
    ("poisson", "none", "even", "overdispersed"),
    ("poisson", "sampling", "three rows", "overdispersed"),
    ("logistic", "tiny", "even", "binary"),
    ("logistic", "sampling", "even", "binary"),
]
# A stride that is prime to the sides of the grid spreads the cells evenly over it.
OTHERS = [pytest.param(*cell, marks=pytest.mark.slow) for cell in [*cells()][::7] if cell not in HARDEST]


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "weights", "leverage", "noise"), HARDEST + OTHERS)
def test_default_intervals_cover(rng, loss, weights, leverage, noise):
    found = hits(rng, loss, weights, leverage, noise)
    assert found.min() >= LEAST_HITS and found.mean() >= 0.9 * RUNS
