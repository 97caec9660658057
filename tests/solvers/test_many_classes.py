"""Multinomial loss under l1 terms and bounds, with too many parameters for Hessians to pay."""

import numpy as np
import pytest
from scipy.special import softmax

import jaxreg
from jaxreg import losses, penalties


def classes(rng, n, d, count, n_effects):
    """Correlated columns, and classes of uneven sizes."""
    X = rng.normal(size=(n, d)) + 0.7 * rng.normal(size=(n, 1))
    effects = rng.normal(size=(n_effects, count)) / np.sqrt(n_effects)
    margins = X[:, :n_effects] @ effects + np.linspace(0, 1.5, count)
    return X, (margins + rng.gumbel(size=(n, count))).argmax(axis=1)


def assert_optimal(fit, X, y, l1, l2=0, low=-np.inf):
    """The Karush-Kuhn-Tucker conditions, reached without a Hessian."""
    coef = fit.coef
    slopes = (softmax(X @ coef.T + fit.intercept, axis=1) - np.eye(len(coef))[y]) / len(y)
    gradient = slopes.T @ X + l2 * coef
    left = np.where(coef == low, -np.inf, gradient + np.where(coef > 0, l1, -l1))
    right = gradient + np.where(coef < 0, -l1, l1)
    assert fit.converged and "conjugate gradients" in str(fit.plan) and coef.min() >= low
    assert max(abs(slopes.sum(axis=0)).max(), abs(np.clip(0, left, right)).max()) < 1e-9


@pytest.mark.parametrize("count", [7, 8])
@pytest.mark.parametrize(
    ("l1", "l2", "low"), [(1e-5, 0, -np.inf), (3e-3, 0, -np.inf), (1e-4, 1e-2, -np.inf), (1e-3, 1e-3, 0)]
)
def test_the_kkt_conditions_hold(rng, count, l1, l2, low):
    X, y = classes(rng, 2000, 60, count, 60)
    fit = jaxreg.fit(X, y, loss=losses.multinomial, penalty=penalties.Penalty(l1, l2), bounds=(low, None))
    assert_optimal(fit, X, y, l1, l2, low)


def test_they_hold_where_few_of_many_columns_move(rng):
    X, y = classes(rng, 6000, 100, 5, 8)
    fit = jaxreg.fit(X, y, loss=losses.multinomial, penalty=penalties.l1(0.02))
    assert_optimal(fit, X, y, 0.02)
    assert 0 < fit.coef.any(axis=0).sum() < 30
