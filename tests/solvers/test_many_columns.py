"""Hundreds of columns, where Newton's steps come from conjugate gradients or from the rows' kernel."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import expit

import jaxreg
from jaxreg import losses, penalties

SLOPES = {
    "logistic": lambda p, y: expit(p) - y,
    "poisson": lambda p, y: np.exp(p) - y,
    "squared": np.subtract,
}


def targets(name, signal, rng):
    if name == "squared":
        return signal + rng.normal(size=len(signal))
    return (
        (rng.random(len(signal)) < expit(signal)) * 1.0 if name == "logistic" else rng.poisson(np.exp(signal))
    )


def assert_optimal(fit, X, y, name, l1=0.0, l2=0.0, low=-np.inf):
    """The Karush-Kuhn-Tucker conditions."""
    slopes = SLOPES[name](X @ fit.coef + fit.intercept, y) / len(y)
    gradient, coef = slopes @ X + l2 * fit.coef, fit.coef
    left = np.where(coef == low, -np.inf, gradient + np.where(coef > 0, l1, -l1))
    right = gradient + np.where(coef < 0, -l1, l1)
    assert fit.converged and np.all(coef >= low)
    assert max(abs(slopes.sum()), abs(np.clip(0, left, right)).max()) < 1e-9


def levels(name, spread=0.3, n=30_000):
    rng = np.random.default_rng(0)
    shop, item = rng.integers(0, 120, n), rng.integers(0, 40, n)
    frame = pd.DataFrame(
        {"x": rng.normal(5, 2, n), "shop": pd.Categorical(shop), "item": pd.Categorical(item)}
    )
    signal = (
        0.2 * (frame.x.to_numpy() - 5) + spread * rng.normal(size=120)[shop] + rng.normal(0, 0.3, 40)[item]
    )
    return frame, targets(name, signal, rng)


def dummies(frame, drop_first=True):
    return pd.get_dummies(frame, drop_first=drop_first).to_numpy(float)


@pytest.mark.parametrize(("name", "spread"), [("logistic", 0.3), ("poisson", 0.3), ("poisson", 1.6)])
@pytest.mark.parametrize(("l1", "l2", "low"), [(0, 0, -np.inf), (2e-4, 0, -np.inf), (0, 1e-3, -0.1)])
def test_levels_reach_the_optimum(name, spread, l1, l2, low):
    frame, y = levels(name, spread)
    fit = jaxreg.fit(
        frame, y, loss=getattr(losses, name), penalty=penalties.Penalty(l1, l2), bounds=(low, None)
    )
    assert_optimal(fit, dummies(frame, drop_first=not (l1 or l2)), y, name, l1, l2, low)
    assert np.all(np.diff(fit.history.values) <= 1e-13) and not fit.history.params[0, 1:].any()


def test_nested_levels_get_the_shortest_answer():
    frame, y = levels("logistic")
    nested = frame.assign(region=pd.Categorical(frame.shop.cat.codes % 5))
    with pytest.warns(jaxreg.RankWarning, match="shop"):
        fit = jaxreg.fit(nested, y, loss=losses.logistic)
    X = dummies(nested)
    assert_optimal(fit, X, y, "logistic")
    assert abs(fit.coef @ scipy.linalg.null_space(np.cov(X.T), 1e-10)).max() < 1e-9
    assert not any(name.startswith(("item", "x")) for name in fit.dependent)


@pytest.mark.parametrize("value", [0, 1])
def test_a_level_with_one_class_is_named(value):
    frame, y = levels("logistic")
    y[np.random.default_rng(1).random(len(y)) < 0.9] = 0
    with pytest.raises(jaxreg.NoMinimumError) as caught:
        jaxreg.fit(frame, np.where(frame.shop == 7, value, y), loss=losses.logistic)
    assert caught.value.columns == ("shop[T.7]",)


@pytest.mark.parametrize("name", SLOPES)
@pytest.mark.parametrize(("l1", "l2"), [(6e-4, 0), (3e-4, 3e-4), (0, 1e-3)])
def test_wide_sparse_columns_reach_the_optimum(name, l1, l2):
    rng = np.random.default_rng(1)
    X = scipy.sparse.random_array((1000, 1500), density=8e-3, rng=rng, format="csr")
    y = targets(name, X @ rng.normal(0, 0.3, 1500), rng)
    fit = jaxreg.fit(X, y, loss=getattr(losses, name), penalty=penalties.Penalty(l1, l2))
    assert_optimal(fit, X, y, name, l1, l2)
    assert fit.coef.any() and fit.coef.all() == (not l1 and X.sum(axis=0).all())


@pytest.mark.parametrize("l2", [1, 1e-5])
def test_wide_dense_columns_reach_the_optimum(l2):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(1000, 1100)) + 1
    y = targets("logistic", X[:, 0] - 1, rng)
    assert_optimal(jaxreg.fit(X, y, loss=losses.logistic, penalty=penalties.l2(l2)), X, y, "logistic", l2=l2)


@pytest.mark.parametrize("intercept", [True, False])
def test_wide_least_squares_is_the_pseudoinverse(intercept):
    rng = np.random.default_rng(3)
    X, y = rng.normal(2, 1, (120, 400)) * 10 ** rng.uniform(-1, 1, 400), rng.normal(size=120)
    # Only the first column reaches the first row's direction, so it alone is determined.
    X[0] = X[1]
    X[0, 0] += 1
    with pytest.warns(jaxreg.RankWarning):
        fit = jaxreg.fit(X, y, weights=rng.uniform(0.5, 2, 120), intercept=intercept)
    expected = np.linalg.pinv(X - intercept * X.mean(axis=0), 1e-10) @ (y - intercept * y.mean())
    np.testing.assert_allclose(fit.coef, expected, atol=1e-10)
    np.testing.assert_allclose(fit.predict(X), y, atol=1e-9)
    assert fit.dependent == tuple(fit.names[intercept + 1 :]) and fit.rank == 120


@pytest.mark.slow
@pytest.mark.parametrize("degree", [3, 4, 5])
def test_idle_bounds_on_powers_of_years_give_the_minimum_or_say_why_not(degree):
    rng = np.random.default_rng(0)
    u, others = rng.uniform(-1, 1, (2000, 1)), rng.normal(size=(2000, 150))
    y, powers = np.cos(4 * u[:, 0]) + rng.normal(0, 0.3, 2000), np.arange(1, degree + 1)
    with warnings.catch_warnings(action="ignore", category=jaxreg.ConvergenceWarning):
        fit = jaxreg.fit(np.hstack([(2005 + 15 * u) ** powers, others]), y, bounds=(-1e60, None))
    least = jaxreg.fit(np.hstack([u**powers, others]), y).value
    assert fit.value < least + 1e-8 if fit.converged else degree > 3 and "nearly dependent" in fit.message


@pytest.mark.parametrize("penalty", [penalties.l1(1e-3), penalties.l2(1e-3)], ids=["l1", "l2"])
@pytest.mark.parametrize(("name", "value"), [("logistic", 0), ("logistic", 1), ("poisson", 0)])
def test_wide_sparse_columns_with_one_target_have_no_minimum(name, value, penalty):
    X = scipy.sparse.random_array((1000, 1500), density=8e-3, rng=np.random.default_rng(0))
    with pytest.raises(jaxreg.NoMinimumError, match="intercept"):
        jaxreg.fit(X, np.full(1000, value), loss=getattr(losses, name), penalty=penalty)


@pytest.mark.parametrize(
    ("width", "penalty"), [(1500, penalties.l2(1e-3)), (150, None)], ids=["wide", "tall"]
)
def test_start_and_end_times_beside_sparse_columns_act_as_a_duration(width, penalty):
    rng = np.random.default_rng(0)
    n = 1400 if penalty else 30_000
    words = scipy.sparse.random_array((n, width), density=8 / width, rng=rng)
    start, duration = 1.7e12 + 1e11 * rng.random(n), 1000 * rng.normal(size=n)
    y = targets("logistic", duration / 1000 + words @ rng.normal(0, 0.3, width), rng)
    fit, plain = (
        jaxreg.fit(
            scipy.sparse.hstack([np.column_stack([start, other]), words]),
            y,
            loss=losses.logistic,
            penalty=penalty,
        )
        for other in (start + duration, (start + duration) - start)
    )
    assert fit.converged
    np.testing.assert_allclose(fit.coef[1:], plain.coef[1:], rtol=1e-4, atol=1e-6)


def test_a_path_from_the_empty_model_on_uneven_folds_matches_single_fits(rng):
    X = rng.normal(size=(7000, 125))
    y, options = targets("logistic", X[:, 0], rng), {"loss": losses.logistic, "intercept": False}
    path = jaxreg.selection.path(X, y, penalties.l1, [1, 1e-2, 1e-4], folds=3, **options)
    assert not path.coefs[0].any() and path.cv_error[1] < path.cv_error[0]
    np.testing.assert_allclose(
        path.coefs[2], jaxreg.fit(X, y, penalty=penalties.l1(1e-4), **options).coef, atol=1e-7
    )


@pytest.mark.parametrize("spread", [0, 6], ids=["one unit", "mixed units"])
def test_dependences_among_hundreds_of_columns_are_found_exactly(rng, spread):
    X, y = rng.normal(size=(500, 320)), rng.normal(size=500)
    X[:, 10] = X[:, 11] + 1e-7 * rng.normal(size=500)  # Nearly dependent, but not quite.
    X[:, 0], X[:, 300] = X[:, 1] - 2 * X[:, 2], X[:, 200]
    units = 10 ** rng.uniform(-spread, spread, 320)
    with pytest.warns(jaxreg.RankWarning):
        fit = jaxreg.fit(X * units, y)
    assert fit.dependent == ("x0", "x1", "x2", "x200", "x300") and fit.rank == 319
    design = np.column_stack([np.ones(500), np.delete(X, [0, 300], axis=1)])
    np.testing.assert_allclose(fit.predict(X * units), design @ np.linalg.lstsq(design, y)[0], atol=1e-6)
    assert fit.coef[200] / units[200] == pytest.approx(fit.coef[300] / units[300])
