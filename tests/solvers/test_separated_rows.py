"""`NoMinimumError` names every separated row and column, and its advice leads to the right estimate."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import losses


def refusal(call, *args, **options):
    with pytest.raises(jaxreg.NoMinimumError) as caught:
        call(*args, **options)
    return caught.value


def test_dropping_the_rows_of_many_empty_groups_gives_the_conditional_estimate(rng):
    group, x = np.arange(1600) // 4, rng.normal(size=1600)
    y = rng.poisson(np.exp(rng.normal(-2, 1.5, 400)[group] + 0.1 * x))
    y[0] = 1
    frame, totals = pd.DataFrame({"y": y, "x": x, "g": group}), np.bincount(group, y)
    error = refusal(jaxreg.fit, "y ~ x + C(g)", frame, loss=losses.poisson)
    assert_array_equal(error.rows, np.flatnonzero(totals[group] == 0))
    assert len(error.columns) == np.sum(totals == 0) > 200 and "x" not in error.columns
    assert f"Drop the {len(error.rows):,} rows" in str(error)
    assert_array_equal(pickle.loads(pickle.dumps(error)).rows, error.rows)

    # Given each group's total, its counts are multinomial, and that likelihood's score is zero at the slope.
    slope = jaxreg.fit("y ~ x + C(g)", frame.drop(error.rows), loss=losses.poisson).coef[0]
    shares = np.exp(slope * x) / np.bincount(group, np.exp(slope * x))[group]
    assert_allclose(x @ (y - totals[group] * shares), 0, atol=1e-6)


@pytest.mark.parametrize("loss", [losses.logistic, lambda p, y: jnp.logaddexp(0, p) - y * p])
@pytest.mark.parametrize("form", ["dense", "sparse", "stream"])
def test_groups_of_one_class_are_all_named(rng, loss, form):
    group, y = np.arange(600) // 20, np.arange(600) % 2.0
    y[group >= 10] = group[group >= 10] % 2
    X = np.column_stack([np.eye(30)[group, 1:], rng.normal(size=600)])
    if form == "stream":
        batches = [(X[start : start + 100], y[start : start + 100]) for start in range(0, 600, 100)]
        error = refusal(jaxreg.fit_batches, lambda: batches, loss=loss)
    else:
        error = refusal(jaxreg.fit, X if form == "dense" else scipy.sparse.csr_array(X), y, loss=loss)
    assert error.columns == tuple(f"x{j}" for j in range(9, 29))
    assert_array_equal(error.rows, np.arange(200, 600))


def test_rows_that_only_a_combination_of_columns_separates(rng):
    a, other = rng.normal(size=(2, 300))
    lift = np.where(np.arange(300) < 40, 10.0 ** rng.uniform(-3, 0, 300), 0)
    y = np.where(lift > 0, 0, rng.poisson(3, 300))
    error = refusal(jaxreg.fit, np.column_stack([a, other, a + lift]), y, loss=losses.poisson)
    assert error.columns == ("x0", "x2")
    assert_array_equal(error.rows, np.arange(40))


def test_complete_separation_advises_a_penalty_alone(rng):
    X = rng.normal(size=(100, 3))
    error = refusal(jaxreg.fit, X, X[:, 1] > 0, loss=losses.logistic)
    assert error.columns == ("x1",) and len(error.rows) == 100
    assert "Drop" not in str(error)


def test_rows_are_numbered_as_the_user_gave_them():
    x, y = [np.nan, 0, 0, 1, 1], [1, 2, 3, 0, 0]
    assert_array_equal(refusal(jaxreg.fit, x, y, loss=losses.poisson, missing="drop").rows, [3, 4])
