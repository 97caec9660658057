"""More columns in use than rows, under l1 terms or bounds."""

import tracemalloc

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.optimize import nnls
from scipy.special import expit
from sklearn.linear_model import ElasticNet

import jaxreg
from jaxreg import losses, penalties

N, D = 50, 700
LOSSES = {
    "squared": (losses.squared, np.subtract),
    "logistic": (losses.logistic, lambda p, y: expit(p) - y),
    "poisson": (losses.poisson, lambda p, y: np.exp(p) - y),
    "huber": (losses.huber(0.3), lambda p, y: np.clip(p - y, -0.3, 0.3)),
    "own": (lambda p, y: jnp.cosh(p - y), lambda p, y: np.sinh(p - y)),
}
FORMS = {"rows": np.asarray, "columns": np.asfortranarray, "sparse": scipy.sparse.csr_array}


@pytest.fixture
def X(rng):
    """Mostly zeros, but for a few well-filled columns far from zero."""
    X = rng.normal(size=(N, D)) * (rng.random((N, D)) < 0.2)
    X[:, :3] = 100 + rng.normal(size=(N, 3))
    return X


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("l1", "low"), [(1e-4, -np.inf), (0, 0)], ids=["l1", "bounds"])
def test_the_kkt_conditions_hold(X, rng, form, name, l1, low):
    y, weights, offset = rng.integers(0, 2, N), rng.uniform(0.2, 2, N), rng.normal(0, 0.3, N)
    weights[7] = 0
    loss, slope = LOSSES[name]
    options = {"weights": weights, "offset": offset, "bounds": (low, None)}
    fit = jaxreg.fit(FORMS[form](X), y, loss=loss, penalty=penalties.Penalty(l1, 0.02), **options)
    assert fit.converged and "over the rows" in str(fit.plan)
    slopes = weights * slope(fit.intercept + X @ fit.coef + offset, y) / weights.sum()
    gradient, coef = slopes @ X + 0.02 * fit.coef, fit.coef
    left = np.where(coef == low, -np.inf, gradient + np.where(coef > 0, l1, -l1))
    right = gradient + np.where(coef < 0, -l1, l1)
    assert max(abs(slopes.sum()), abs(np.clip(0, left, right)).max()) < 1e-10
    assert N < np.count_nonzero(coef) < D and coef.min() >= low


@pytest.mark.parametrize("intercept", [True, False])
def test_an_elastic_net_matches_scikit_learn(rng, intercept):
    X, y = rng.normal(size=(N, D)) * 10 ** rng.uniform(-0.5, 0.5, D), rng.normal(size=N)
    fit = jaxreg.fit(X, y, penalty=penalties.elastic_net(0.5, 0.02), intercept=intercept)
    peer = ElasticNet(0.5, l1_ratio=0.02, fit_intercept=intercept, tol=1e-14, max_iter=10**5).fit(X, y)
    assert "over the rows" in str(fit.plan)
    np.testing.assert_allclose(fit.coef, peer.coef_, atol=1e-9)
    np.testing.assert_array_equal(fit.coef == 0, peer.coef_ == 0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["plain", "repeated rows", "mixed units", "box"])
def test_bounds_alone_give_the_shortest_minimiser(X, rng, form, kind):
    y, high = rng.normal(size=N), 0.08 if kind == "box" else np.inf
    if kind == "repeated rows":
        X[:10] = X[10:20]
    if kind == "mixed units":
        X *= 10 ** rng.uniform(-2, 2, D)
    with pytest.warns(jaxreg.RankWarning):
        fit = jaxreg.fit(FORMS[form](X), y, bounds=(0, high))
    best = y.copy()
    if kind == "repeated rows":
        best[:10] = best[10:20] = (y[:10] + y[10:20]) / 2
    np.testing.assert_allclose(fit.predict(X), best, atol=1e-9)
    coef = cp.Variable(D, bounds=[0, high])
    same = (X - X.mean(axis=0)) @ coef == best - best.mean()
    shortest = cp.Problem(cp.Minimize(cp.norm(coef)), [same]).solve("CLARABEL")
    assert fit.converged and np.all((fit.coef >= 0) & (fit.coef <= high))
    assert np.linalg.norm(fit.coef) == pytest.approx(shortest, rel=1e-6)


def test_a_column_that_the_rows_determine_is_not_called_dependent(rng):
    X, y = rng.normal(size=(N, D)), rng.normal(size=N)
    X[0], y[0] = X[1], y[1] + 2
    X[0, 0] += 1
    with pytest.warns(jaxreg.RankWarning):
        fit = jaxreg.fit(X, y, bounds=(0, None))
    assert fit.coef[0] == pytest.approx(2) and fit.dependent == tuple(fit.names[2:])


@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
def test_bounds_that_leave_one_exact_fit_recover_it(rng):
    X = rng.random((N, D))
    y = X[:, :4] @ [1, 2, 3, 4]
    fit = jaxreg.fit(X, y, bounds=(0, None), intercept=False)
    np.testing.assert_allclose(fit.coef, nnls(X, y)[0], atol=1e-9)


def test_separated_classes_within_bounds_have_no_minimum(rng):
    with pytest.raises(jaxreg.NoMinimumError):
        jaxreg.fit(rng.normal(size=(N, D)), rng.integers(0, 2, N), loss=losses.logistic, bounds=(0, None))


def test_one_class_under_an_elastic_net_has_no_minimum(X):
    with pytest.raises(jaxreg.NoMinimumError, match="intercept"):
        jaxreg.fit(X, np.ones(N), loss=losses.logistic, penalty=penalties.elastic_net(0.01, 0.01))


@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
@pytest.mark.parametrize("options", [{"penalty": penalties.elastic_net(0.1, 1e-4)}, {"bounds": (0, None)}])
def test_no_matrix_is_formed_over_the_columns_in_use(rng, options):
    X, y = rng.normal(size=(N, 50_000)), rng.normal(size=N)
    tracemalloc.start()
    fit = jaxreg.fit(X, y, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.converged and np.count_nonzero(fit.coef) > 20_000 and peak < 3 * X.nbytes
