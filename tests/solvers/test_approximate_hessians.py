"""A Hessian from another point, or from other rows, must not let a point pass the optimality test."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import losses, penalties, selection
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


@pytest.mark.slow
def test_nor_is_it_kept_on_a_device(monkeypatch):
    monkeypatch.setattr(placement, "_is_host", lambda devices: False)
    X, y = large_counts(0)
    fit = jaxreg.fit(X, y, loss=losses.poisson, start=np.zeros(13), device=jax.devices()[0])
    assert fit.converged
    assert np.abs(poisson_newton_step(X, y, fit.params)).max() < 1e-8


@pytest.mark.filterwarnings("ignore::jaxreg.selection.GridEdgeWarning")
@pytest.mark.parametrize("seed", range(3))
def test_a_far_row_that_overshoots_does_not_loosen_a_path(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(20_000, 4))
    y = rng.poisson(np.exp(X[:, 0] / 2))
    X[0], y[0] = [200, 0, 0, 0], 1
    rows = np.arange(len(y))
    folds, strengths = [(rows[1::2], rows[2::2]), (rows[::2], rows[1::2])], [1e12, 1e6, 1, 1e-6, 0]
    path = selection.path(X, y, penalties.l2, strengths, folds, loss=losses.poisson)
    for strength, coef, error in zip(strengths, path.coefs, path.cv_error, strict=True):
        options = {"loss": losses.poisson, "penalty": penalties.l2(strength)}
        assert_allclose(coef, jaxreg.fit(X, y, **options).coef, atol=1e-8)
        assert_allclose(error, selection.cross_validate(X, y, folds, **options).mean, rtol=1e-7)


def test_a_light_row_with_a_huge_slope_does_not_loosen_the_bootstrap(rng):
    """Under Poisson loss, such a row acts only through its weight times its target."""
    X = rng.normal(size=(300, 2))
    y, weights = 1.0 * rng.poisson(np.exp(X[:, 0] / 2)), np.ones(300)

    def draws(target):
        y[0], weights[0] = target, 1 / target
        return jaxreg.bootstrap(X, y, loss=losses.poisson, weights=weights, draws=40).params

    assert_allclose(draws(1e12), draws(1e5), atol=1e-5)
