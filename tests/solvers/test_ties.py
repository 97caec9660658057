"""Quantile fits with many rows on the plane are exact, in memory and in a few passes over a stream."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog

import jaxreg
from jaxreg import losses, penalties
from jaxreg.solvers import plan
from jaxreg.solvers.quantile import preprocessing

N = 24_000


def tied_data(rng, kind):
    X, noise, chance = rng.normal(size=(N, 3)), rng.standard_t(3, N), rng.random(N)
    levels, group = rng.integers(0, 40, (N, 3)), rng.integers(0, 3, N)
    return {
        "zeros": (X, np.exp(noise / 3) * (X[:, 0] + rng.logistic(size=N) > 2)),
        "counts": (X, rng.poisson(np.exp(0.7 + X[:, 0] / 10))),
        "between two values": (X, rng.integers(0, 10, N)),
        "lattice": (levels, levels @ [1, -2, 0] + rng.poisson(3, N)),
        "few distinct rows": (levels // 14, np.round(levels[:, 0] / 30 + noise)),
        "exact fit": (X + 1e6, X @ [1, 2, 3] + noise * (chance < 0.4)),
        "one group of zeros": (
            np.c_[group == 1, group == 2, X[:, 0]],
            (group + noise) * (chance < group + 0.1),
        ),
    }[kind]


def least_value(X, y, l1):
    """The least mean absolute residual, plus the penalty, from the dual program."""
    centred = X - X.mean(axis=0)
    limits = {"A_ub": np.r_[centred.T, -centred.T], "b_ub": np.full(2 * X.shape[1], l1 * N)}
    return -linprog(-y, A_eq=np.ones((1, N)), b_eq=[0], bounds=(-1, 1), method="highs-ipm", **limits).fun / N


@pytest.mark.parametrize(
    ("kind", "l1"),
    [
        ("zeros", 0),
        ("counts", 0),
        ("between two values", 0),
        ("lattice", 0.01),
        ("few distinct rows", 0),
        ("exact fit", 0),
        ("one group of zeros", 0),
        ("one group of zeros", 0.01),
    ],
)
def test_tied_rows_reach_the_linear_programs_value(rng, monkeypatch, kind, l1):
    # Less room, so that these few rows are treated as very many would be.
    monkeypatch.setattr(preprocessing, "_AMPLE_CELLS", 2**13)
    monkeypatch.setattr(preprocessing, "BAND_CELLS", 2**15)
    monkeypatch.setattr(plan, "BAND_CELLS", 2**15)
    X, y = tied_data(rng, kind)
    options, wanted = {"loss": losses.absolute, "penalty": penalties.l1(l1)}, least_value(X, y * 1.0, l1)
    streamed = jaxreg.fit_batches(lambda: zip(np.split(X, 8), np.split(y, 8), strict=True), **options)
    assert streamed.n_passes <= 8
    for fit in (streamed, jaxreg.fit(X, y, **options)):
        assert fit.converged
        assert_allclose([fit.value, abs(fit.predict(X) - y).mean() + l1 * abs(fit.coef).sum()], wanted, 1e-8)
