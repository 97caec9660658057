"""A Hessian from another point, or from other rows, must not let a point pass the optimality test."""

import jax
import numpy as np
import pytest

import jaxreg
from jaxreg import losses
from jaxreg.rows import placement


def large_counts(seed):
    """Enough rows for a sample, and means so large that a Newton step from zero overshoots wildly."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(50_000, 12)) + rng.normal(size=(50_000, 1))
    return X, rng.poisson(1e5 * np.exp(X[:, 0] / 8))


def poisson_newton_step(X, y, params):
    A = np.column_stack([np.ones(len(y)), X])[:, -len(params) :]
    means = np.exp(A @ params)
    return np.linalg.solve(A.T @ (A * means[:, None]), A.T @ (means - y))


OVERSHOOTS = {
    "no intercept": {"intercept": False},
    "low start": {"start": np.zeros(13)},
    "wild start": {"start": np.full(13, 2.0)},
}


@pytest.mark.parametrize("options", OVERSHOOTS.values(), ids=OVERSHOOTS)
@pytest.mark.parametrize("seed", range(3))
def test_the_hessian_of_a_wild_point_is_not_kept(seed, options):
    X, y = large_counts(seed)
    fit = jaxreg.fit(X, y, loss=losses.poisson, **options)
    assert fit.converged
    assert np.abs(poisson_newton_step(X, y, fit.params)).max() < 1e-8


def test_nor_is_it_kept_on_a_device(monkeypatch):
    monkeypatch.setattr(placement, "_is_host", lambda devices: False)
    X, y = large_counts(0)
    fit = jaxreg.fit(X, y, loss=losses.poisson, start=np.zeros(13), device=jax.devices()[0])
    assert fit.converged
    assert np.abs(poisson_newton_step(X, y, fit.params)).max() < 1e-8
