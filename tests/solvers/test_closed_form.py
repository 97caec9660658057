from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import jaxreg
from jaxreg import penalties
from tests.support import design, digits, nist_linear

NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley", *(f"Wampler{i}" for i in range(1, 6))]


def rational_solution(X, y, weights):
    """The least-squares parameters of these very doubles, in exact arithmetic."""
    exact = np.vectorize(Fraction, otypes=[object])
    A = exact(np.column_stack([np.ones(len(y)), X]))
    system = (A.T * exact(weights)) @ np.column_stack([A, exact(y)])
    for i in range(len(system)):
        pivot = system[i] / system[i, i]
        system = system - np.outer(system[:, i], pivot)
        system[i] = pivot
    return system[:, -1].astype(float)


@pytest.mark.parametrize("name", NIST)
def test_nist_certified_values(reference_data, name):
    certified, _, x, y = nist_linear(reference_data, name)
    intercept = not name.startswith("NoInt")
    X = x if name == "Longley" else x ** np.arange(1, len(certified) + 1 - intercept)
    assert digits(jaxreg.fit(X, y, intercept=intercept).params, certified) >= (7 if name == "Filip" else 13)


@pytest.mark.parametrize("seed", range(12))
def test_small_fits_match_exact_arithmetic(seed):
    rng = np.random.default_rng(seed)
    X = (rng.standard_normal((30, 4)) + 10 ** rng.uniform(0, 8, 4)) * 10 ** rng.uniform(-9, 9, 4)
    X[:, 3] = X[:, 2] * (1 + 10 ** -rng.uniform(0, 9) * rng.standard_normal(30))
    y, weights = rng.standard_normal(30) + 10 ** rng.uniform(0, 6), rng.uniform(0.1, 5, 30)
    assert digits(jaxreg.fit(X, y, weights=weights).params, rational_solution(X, y, weights)) >= 13


@pytest.mark.parametrize(("shift", "closeness"), [(0, 1), (1e6, 1), (0, 1e-3), (3, 1e-7)])
def test_large_fits_keep_ten_digits(rng, shift, closeness):
    X = rng.standard_normal((40, 3))
    X[:, 2] = X[:, 1] + closeness * X[:, 2]
    X, y, counts = X + shift, X @ [1, 2, 3] + 5 + rng.standard_normal(40), rng.integers(1000, 4000, 40)
    order = rng.permutation(np.repeat(np.arange(40), counts))
    assert digits(jaxreg.fit(X[order], y[order]).params, rational_solution(X, y, counts * 1.0)) >= 10


@pytest.mark.parametrize("unit", [1e-200, 1e-20, 1e20, 1e200])
def test_extreme_units_change_neither_rank_nor_fit(rng, unit):
    X, y = design(rng, 50, 3)
    y += rng.standard_normal(50)
    fit = jaxreg.fit(X * [unit, 1, 1], y)
    assert fit.rank == 4
    assert_allclose(fit.params * [1, unit, 1, 1], jaxreg.fit(X, y).params, rtol=1e-11)


def test_no_columns_gives_the_weighted_mean():
    fit = jaxreg.fit(np.empty((3, 0)), [1, 2, 6], weights=[1, 1, 2])
    assert (fit.intercept, fit.coef.shape, fit.rank) == (3.75, (0,), 1)
    assert_allclose(fit.predict(np.empty((2, 0))), 3.75)
    assert jaxreg.fit(np.empty((2, 0)), [1, 3], intercept=False).value == pytest.approx(2.5)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("n", "d", "rank"), [(40, 6, 4), (20_000, 6, 4), (8, 30, 30), (30, 300, 300), (1, 3, 3)]
)
def test_dependent_columns_give_the_minimum_norm(rng, n, d, rank, intercept):
    X = rng.standard_normal((n, rank)) @ rng.standard_normal((rank, d)) * rng.uniform(0.1, 10, d)
    y = rng.standard_normal(n)
    with pytest.warns(jaxreg.RankWarning):
        fit = jaxreg.fit(X, y, intercept=intercept)
    centred = X - intercept * X.mean(axis=0)
    assert_allclose(fit.coef, np.linalg.pinv(centred, rtol=1e-10) @ (y - intercept * y.mean()), atol=1e-10)
    assert fit.rank == min(n, rank + intercept)


def test_warning_names_only_the_dependent_columns(rng):
    a, b, c = rng.standard_normal((3, 50))
    with pytest.warns(jaxreg.RankWarning, match="Columns 'x0' and 'x2' are"):
        fit = jaxreg.fit(np.column_stack([1e9 * a, 1e-9 * b, 2e9 * a, c]), 5 * a + b + c)
    assert_allclose(fit.coef, [1e-9, 1e9, 2e-9, 1], rtol=1e-9)


def test_a_unit_conversion_with_an_offset_is_dependent(rng):
    celsius = 1000 + rng.standard_normal(100) / 100
    with pytest.warns(jaxreg.RankWarning):
        assert jaxreg.fit(np.column_stack([celsius, 1.8 * celsius + 32]), rng.standard_normal(100)).rank == 2


@pytest.mark.parametrize("constant", [1, 0.1])
def test_a_column_of_ones_suggests_no_intercept(constant):
    with pytest.warns(jaxreg.RankWarning, match="'x0'.*intercept=False"):
        fit = jaxreg.fit([[constant, 1], [constant, 2], [constant, 4]], [3, 5, 9])
    assert_allclose(fit.params, [1, 0, 2], atol=1e-14)


@pytest.mark.parametrize("shape", [(200, 5), (20, 60), (30, 400), (100, 500)])
def test_ridge_matches_scikit_learn(rng, shape):
    X, y = design(rng, *shape)
    weights = rng.uniform(0.5, 2, len(y))
    peer = Ridge(alpha=0.3 * weights.sum(), solver="svd").fit(X, y, weights)
    fit = jaxreg.fit(X, y, weights=weights, penalty=penalties.l2(0.3))
    assert_allclose(fit.params, [peer.intercept_, *peer.coef_], rtol=1e-7, atol=1e-11)


def test_a_vanishing_ridge_splits_duplicates_by_strength(rng):
    x = rng.standard_normal(30)
    fit = jaxreg.fit(np.column_stack([x, x]), 3 * x, penalty=penalties.l2([1e-25, 2e-25]))
    assert_allclose(fit.coef, [2, 1])


def test_value_of_a_nearly_perfect_large_fit(rng):
    X, y = design(rng, 60_000, 4)
    fit = jaxreg.fit(X, y + 1e-7 * rng.standard_normal(len(y)))
    assert fit.value == pytest.approx(np.mean(fit.residuals**2) / 2, rel=1e-6)
    assert fit.value == pytest.approx(0.5e-14, rel=0.05)


@pytest.mark.parametrize("seed", range(10))
def test_hundreds_of_ordinary_rows_keep_thirteen_digits(seed):
    rng = np.random.default_rng(seed)
    X, y = design(rng, 400, 3)
    y += 10 ** rng.uniform(-3, 1) * rng.standard_normal(400)
    assert digits(jaxreg.fit(X, y).params, rational_solution(X, y, np.ones(400))) >= 13
