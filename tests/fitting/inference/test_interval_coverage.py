"""95% intervals hold the truth about 95% of the time."""

import numpy as np
import optax
import pytest
from scipy import stats

import jaxreg
from jaxreg import losses

RUNS = 300
TRUTH = np.array([0.3, 0.5, -0.4])


def inputs(rng, n):
    X = np.column_stack([rng.uniform(0, 3, n), rng.normal(size=n)])
    return X, TRUTH[0] + X @ TRUTH[1:]


def funnel(noise):
    """Noise whose size grows elevenfold along the first column."""
    return lambda rng, X, signal: signal + (0.3 + X[:, 0]) * noise(rng, len(X))


def binary(rng, X, signal):
    return rng.random(len(X)) < 1 / (1 + np.exp(-signal))


def counts(rng, X, signal):
    return rng.poisson(np.exp(signal))


def overdispersed(rng, X, signal):
    return rng.poisson(np.exp(signal) * rng.gamma(2, 0.5, len(X)))


def amounts(rng, X, signal):
    return rng.gamma(3, np.exp(signal) / 3)


def heavy(rng, n):
    return rng.standard_t(3, n)


CASES = {
    "squared": (losses.squared, None, 12, lambda rng, X, signal: rng.normal(signal)),
    "squared, HC3": (losses.squared, "HC3", 60, funnel(lambda rng, n: rng.normal(size=n))),
    "logistic": (losses.logistic, None, 200, binary),
    "poisson": (losses.poisson, None, 100, counts),
    "overdispersed poisson, HC3": (losses.poisson, "HC3", 300, overdispersed),
    "gamma": (losses.gamma, None, 100, amounts),
    "huber": (losses.huber(1.0), None, 200, funnel(heavy)),
    "a user's smooth loss": (optax.log_cosh, None, 200, funnel(heavy)),
    "huber, far too narrow": (losses.huber(0.003), None, 200, funnel(heavy)),
    "median": (losses.absolute, None, 400, funnel(heavy)),
    "upper decile": (
        losses.quantile(0.9),
        None,
        400,
        funnel(lambda rng, n: rng.exponential(size=n) - np.log(10)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_confidence_intervals(rng, case):
    (loss, kind, n, draw), hits = CASES[case], np.zeros(3)
    for _ in range(RUNS):
        X, signal = inputs(rng, n)
        low, high = jaxreg.fit(X, draw(rng, X, signal), loss=loss).conf_int(kind).T
        hits += (low < TRUTH) & (high > TRUTH)
    # Three standard deviations of a share of 300.
    assert hits / RUNS == pytest.approx(0.95, abs=0.038)


def test_clustered_intervals_cover_where_plain_ones_do_not(rng):
    groups, hits = np.arange(400) // 10, np.zeros(2)
    for _ in range(RUNS):
        x = rng.normal(size=40)[groups] + rng.normal(size=400)
        fit = jaxreg.fit(x, rng.normal(size=40)[groups] + rng.normal(size=400))
        hits += [fit.p_values(groups=groups)[1] > 0.05, fit.p_values("HC1")[1] > 0.05]
    assert hits[0] / RUNS == pytest.approx(0.95, abs=0.038) and hits[1] / RUNS < 0.85


def test_a_users_kinked_loss_has_the_asymptotic_errors_of_the_median(rng):
    X, signal = inputs(rng, 20_000)
    fit = jaxreg.fit(X, rng.normal(signal), loss=lambda p, y: abs(p - y))
    ones = np.column_stack([np.ones(len(X)), X])
    expected = np.sqrt(np.linalg.inv(ones.T @ ones).diagonal()) / (2 * stats.norm.pdf(0))
    assert fit.stderr() == pytest.approx(expected, rel=0.1)


TARGETS = {
    "gamma": (losses.gamma, amounts),
    "poisson": (losses.poisson, lambda rng, X, signal: counts(rng, X, signal + 4)),
    "overdispersed poisson": (
        losses.poisson,
        lambda rng, X, signal: rng.poisson(5 * counts(rng, X, signal + 2)),
    ),
    "huber, skewed": (losses.huber(1.0), lambda rng, X, signal: signal + rng.exponential(size=len(X))),
}


@pytest.mark.parametrize("case", TARGETS)
def test_prediction_intervals(rng, case):
    (loss, draw), hits = TARGETS[case], []
    for _ in range(40):
        X, signal = inputs(rng, 600)
        y = draw(rng, X, signal)
        low, high = jaxreg.fit(X[:200], y[:200], loss=loss).predict_interval(X[200:], level=0.9).T
        hits.append((low <= y[200:]) & (y[200:] <= high))
    assert np.mean(hits) == pytest.approx(0.9, abs=0.025)
