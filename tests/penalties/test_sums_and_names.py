"""Fused and quadratic penalties, sums, and strengths and bounds by name."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import features, losses, penalties


@pytest.fixture
def frame(rng):
    region, grade = rng.integers(0, 5, (2, 300))
    age, size = rng.normal(size=(2, 300))
    y = np.array([0, 0, 1, 1, 3])[grade] + region / 4 + age - size + rng.normal(size=300)
    labels = np.array(list("abcde"))
    return pd.DataFrame({"y": y, "age": age, "size": size, "region": labels[region], "grade": labels[grade]})


@pytest.mark.parametrize("size", [40, 300])
def test_total_variation_has_exact_ties_and_with_l1_exact_zeros(rng, size):
    y = np.repeat([0, 3, 0, -2], size // 4) + rng.normal(size=size)
    fit = jaxreg.fit(np.eye(size), y, penalty=penalties.fused(3 / size), intercept=False)
    x = cp.Variable(size)
    cp.Problem(cp.Minimize(cp.sum_squares(x - y) / 2 + 3 * cp.tv(x))).solve("CLARABEL", tol_gap_rel=1e-13)
    assert_allclose(fit.coef, x.value, atol=1e-5)
    assert np.array_equal(np.diff(fit.coef) == 0, abs(np.diff(x.value)) < 1e-5)
    # Friedman, Hastie, Hoefling and Tibshirani (2007): the l1 term soft-thresholds that answer.
    both = penalties.fused(3 / size) + penalties.l1(1 / size)
    sparse = jaxreg.fit(np.eye(size), y, penalty=both, intercept=False).coef
    assert_allclose(sparse, np.sign(fit.coef) * np.maximum(abs(fit.coef) - 1, 0), rtol=1e-10)


def test_ties_are_exact_in_any_units(rng):
    X = rng.normal(size=(100, 6)) * 10.0 ** np.array([0, -3, 2, 0, 4, -1]) + 1e4
    fit = jaxreg.fit(X, rng.normal(size=100), penalty=penalties.fused(1e6))
    assert fit.converged and len(set(fit.coef)) == 1


def test_a_quadratic_penalty_has_its_closed_form_and_errors(rng):
    X, y = rng.normal(size=(80, 6)) * [1, 10, 0.1, 1, 1, 100], rng.normal(size=80)
    root = np.diff(np.eye(6), 2, axis=0) / 10
    fit = jaxreg.fit(X, y, penalty=penalties.quadratic(root.T @ root), intercept=False)
    smoother = np.linalg.solve(X.T @ X + 80 * root.T @ root, X.T)
    residuals = np.eye(80) - X @ smoother
    variance = np.sum((residuals @ y) ** 2) / np.sum(residuals**2)
    assert_allclose(fit.coef, smoother @ y)
    assert_allclose(fit.covariance(), variance * smoother @ smoother.T)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: penalties.quadratic([[1, 2], [2, 1]]), "positive semi-definite"),
        (lambda: penalties.quadratic(np.ones((2, 3))), "square"),
        (lambda: penalties.quadratic(np.eye(3)), "there are 2 coefficients"),
        (lambda: penalties.fused([1, 2]), "for its differences"),
        (lambda: penalties.fused(-1), "not negative"),
        (lambda: penalties.l1({"weight": 1}), "no column or term 'weight'.*'age'"),
        (lambda: penalties.l1({"age": -1}), "not negative"),
        (lambda: penalties.l1({"intercept": 1}), "intercept takes no"),
    ],
)
def test_bad_penalties_are_refused(frame, make, complaint):
    with pytest.raises(ValueError, match=complaint):
        jaxreg.fit("y ~ age + size", frame, penalty=make())


def test_penalties_add_each_on_its_own_scale(frame):
    X, y = frame[["age", "size"]] * [10, 0.1], frame.y
    both = penalties.l1(0.1, standardize=True) + penalties.l2(0.3)
    expected = jaxreg.fit(X, y, penalty=penalties.Penalty(0.1 * X.std(ddof=0).to_numpy(), 0.3))
    assert_allclose(jaxreg.fit(X, y, penalty=both).params, expected.params)
    assert (penalties.l1(1) + penalties.fused(2) + penalties.l2(2))(np.array([1.0, -2])) == 3 + 6 + 5


@pytest.mark.parametrize("formula", ["y ~ age + region + grade", "y ~ age + C(region) + grade"])
def test_a_ridge_on_one_term_gives_its_levels_alone_a_column_each(frame, formula):
    fit = jaxreg.fit(formula, frame, penalty=penalties.l2({"region": 0.1}))
    columns = [frame.age, pd.get_dummies(frame.region), pd.get_dummies(frame.grade, drop_first=True)]
    X = np.column_stack(columns).astype(float)
    expected = jaxreg.fit(X, frame.y, penalty=penalties.l2([0] + [0.1] * 5 + [0] * 4))
    assert_allclose(fit.params, expected.params)
    assert_allclose(fit["region"], expected.coef[1:6])
    assert fit["age"] == fit.coef[0] and fit["intercept"] == fit.intercept


def test_a_column_overrides_its_term(frame):
    fit = jaxreg.fit("y ~ age + grade", frame, penalty=penalties.l1({"grade[e]": 0, "grade": 10}))
    assert np.array_equal(fit["grade"] != 0, [0, 0, 0, 0, 1])


def test_bounds_by_name(frame):
    expected = jaxreg.fit("y ~ size + grade", frame, bounds=([0] + [None] * 4, [None] + [0.5] * 4)).params
    for bounds in ({"size": (0, None), "grade": (None, 0.5)}, ({"size": 0}, {"grade": 0.5})):
        assert_allclose(jaxreg.fit("y ~ size + grade", frame, bounds=bounds).params, expected)


def test_fusing_a_term_merges_its_levels_the_reference_included(frame):
    fit = jaxreg.fit("y ~ age + size + region + grade", frame, penalty=penalties.fused({"grade": 0.1}))
    grades, regions, slopes = cp.Variable(5), cp.Variable(5), cp.Variable(2)
    predictions = grades[pd.factorize(frame.grade, sort=True)[0]] + regions[pd.factorize(frame.region)[0]]
    residuals = predictions + frame[["age", "size"]].to_numpy() @ slopes - frame.y.to_numpy()
    cp.Problem(cp.Minimize(cp.sum_squares(residuals) / 600 + 0.1 * cp.tv(grades))).solve()
    assert fit["grade"][0] == 0
    assert_allclose(fit["grade"], grades.value[1:] - grades.value[0], atol=1e-5)


def test_a_spline_is_one_term(frame):
    splines = features.splines(columns=["age"])
    X, penalty = frame[["age", "size"]], penalties.l1({"age": 100})
    fit = jaxreg.fit(X, frame.y, features=splines, penalty=penalty)
    assert_allclose(fit.coef[fit.coef != 0], jaxreg.fit(X[["size"]], frame.y).coef)


def test_results_by_name_have_an_entry_for_each_class(frame):
    fit = jaxreg.fit("grade ~ age + size", frame, loss=losses.multinomial)
    assert np.array_equal(fit["size"], fit.coef[:, 1])
    with pytest.raises(KeyError, match="no column or term 'weight'"):
        fit["weight"]


@pytest.mark.parametrize(("seed", "strength"), [(0, 0.03), (2, 0.3)])
def test_fused_on_more_columns_than_rows(seed, strength):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((40, 100)) + 0.5 * rng.standard_normal((40, 1))
    y = X[:, :3].sum(axis=1) + rng.standard_normal(40)
    fit, coef, level = jaxreg.fit(X, y, penalty=penalties.fused(strength)), cp.Variable(100), cp.Variable()
    least = cp.Problem(cp.Minimize(cp.sum_squares(X @ coef + level - y) / 80 + strength * cp.tv(coef)))
    assert fit.converged and fit.value == pytest.approx(least.solve("CLARABEL"), rel=1e-7)


def test_classes_under_l1_on_wide_columns_with_a_strong_common_factor(rng):
    X = rng.standard_normal((100, 600)) + 5 * rng.standard_normal((100, 1))
    y = np.digitize(X[:, 0] / 5 + rng.logistic(size=100), [-1, 1])
    assert jaxreg.fit(X, y, loss=losses.multinomial, penalty=penalties.l1(0.03)).converged
