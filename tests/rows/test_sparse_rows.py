"""Sparse columns give the dense fit, in memory that follows the non-zeros."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso, LogisticRegression, Ridge

import jaxreg
from jaxreg import fit_batches, losses, penalties
from jaxreg.design import columns
from tests.support import targets


def mixed(rng, n, d, density=0.1):
    """Sparse columns, a timestamp and an ordinary one, and a signal."""
    cells = sp.random_array((n, d), density=density, rng=rng, format="csr")
    full = np.c_[1.8e9 + 60 * rng.permutation(n), rng.normal(size=n)]
    return sp.hstack([cells, full], format="csr"), cells @ rng.normal(size=d) + full[:, 1]


def one_hot(codes):
    return sp.csr_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))


@contextmanager
def within(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.fixture(params=["small", "large"])
def either_route(request, monkeypatch):
    """Large sparse data takes other routes, which a lower threshold opens to small data."""
    if request.param == "large":
        monkeypatch.setattr(columns, "_DENSE_CELLS", 0)


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("loss", [losses.squared, losses.logistic, losses.huber(), losses.absolute], ids=str)
@pytest.mark.parametrize(
    "penalty", [None, penalties.elastic_net(0.01, standardize=True)], ids=["plain", "net"]
)
def test_sparse_equals_dense(rng, loss, penalty):
    X, signal = mixed(rng, 1500, 12)
    y = targets(rng, loss, signal)
    options = {"weights": rng.integers(0, 3, 1500), "offset": rng.normal(size=1500)}
    fit, wanted = (jaxreg.fit(x, y, loss=loss, penalty=penalty, **options) for x in (X, X.toarray()))
    assert fit.converged and fit.n_rows == wanted.n_rows
    assert_allclose(fit.params, wanted.params, rtol=1e-6, atol=1e-14)
    assert_allclose(fit.predict(X, offset=0), wanted.predict(X.toarray(), offset=0), atol=1e-6)
    if penalty is None:
        for kind in ({}, {"kind": "HC3"}, {"groups": np.arange(1500) % 50}):
            assert_allclose(fit.stderr(**kind), wanted.stderr(**kind), rtol=1e-5)


def test_any_format_and_dtype_and_the_input_is_unchanged(rng):
    cells = (rng.integers(1, 5, 300), (rng.integers(0, 60, 300), rng.integers(0, 5, 300)))
    coo, y = sp.coo_array(cells), rng.normal(size=60)
    repeats = sp.csr_array((cells[0] * 1.0, cells[1][1], np.arange(0, 301, 5)))
    for X in (coo, sp.csc_matrix(coo), coo.tolil(), coo.todok(), coo.astype(np.float32), coo > 3, repeats):
        assert_allclose(jaxreg.fit(X, y).params, jaxreg.fit(X.toarray(), y).params, rtol=1e-10)
    assert np.array_equal(repeats.indices, cells[1][1]) and np.array_equal(repeats.data, cells[0])


def test_bad_cells_are_named_or_dropped(rng):
    X, y = mixed(rng, 200, 5)
    X = X.tolil()
    X[17, 3] = np.nan
    with pytest.raises(ValueError, match="NaN in row 17, column 3"):
        jaxreg.fit(X, y)
    assert jaxreg.fit(X, y, missing="drop").dropped.rows.tolist() == [17]
    with pytest.raises(TypeError, match="complex"):
        jaxreg.fit(X * 1j, y)


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("loss", [losses.squared, losses.poisson], ids=str)
def test_every_level_beside_an_intercept_gives_the_shortest_answer(rng, loss):
    X, signal = mixed(rng, 3000, 3)
    X = sp.hstack([X, *(one_hot(rng.integers(0, k, 3000)) for k in (30, 7)), sp.csr_array((3000, 1))])
    y = targets(rng, loss, signal)
    with pytest.warns(jaxreg.RankWarning):
        fit, wanted = (jaxreg.fit(x, y, loss=loss) for x in (X, X.toarray()))
    assert fit.converged and fit.rank == wanted.rank == 41 and fit.dependent == wanted.dependent
    assert_allclose(fit.params, wanted.params, rtol=1e-6, atol=1e-12)


@pytest.mark.usefixtures("either_route")
def test_a_level_with_one_outcome_is_named(rng):
    codes, y = rng.integers(0, 20, 2000), rng.integers(0, 2, 2000)
    y[codes == 8] = 1
    with pytest.raises(jaxreg.NoMinimumError, match="'x7'"):
        jaxreg.fit(one_hot(codes)[:, 1:], y, loss=losses.logistic)


def test_many_levels_match_group_means_in_memory_and_streamed(rng):
    frame = pd.DataFrame(
        {"g": pd.Categorical(rng.integers(0, 600, 150_000)), "y": rng.integers(0, 2, 150_000)}
    )
    means = frame.groupby("g", observed=True).y.transform("mean")
    with within(150_000 * 600 * 8 / 8):
        fit = jaxreg.fit("y ~ g", frame, loss=losses.logistic)
        streamed = fit_batches("y ~ g", lambda: (frame[i : i + 7000] for i in range(0, 150_000, 7000)))
    assert_allclose(fit.predict(frame), means, rtol=1e-9)
    assert_allclose(streamed.predict(frame), means, rtol=1e-9)


def test_far_more_columns_than_a_matrix_could_hold(rng):
    n, d = 5000, 60_000
    X = sp.random_array((n, d), density=4e-4, rng=rng, format="csr")
    X = sp.hstack([X, sp.random_array((n, 20), density=0.2, rng=rng)], format="csr")
    signal = X[:, -20:] @ rng.normal(size=20)
    y, labels = targets(rng, losses.squared, signal), targets(rng, losses.logistic, signal)
    with within(n * d * 8 / 20):
        ridge = jaxreg.fit(X, y, penalty=penalties.l2(1 / n))
        logistic = jaxreg.fit(X, labels, loss=losses.logistic, penalty=penalties.l2(1 / n))
        lasso = jaxreg.fit(X, y, penalty=penalties.l1(1.5e-3))
    assert ridge.converged and logistic.converged and lasso.converged
    assert_allclose(ridge.coef, Ridge(tol=1e-12).fit(X, y).coef_, atol=1e-7)
    peer = LogisticRegression(tol=1e-10, solver="newton-cg").fit(X, labels)
    assert_allclose(logistic.coef, peer.coef_[0], atol=1e-6)
    assert_allclose(lasso.coef, Lasso(1.5e-3, tol=1e-12).fit(X, y).coef_, atol=1e-6)
    with pytest.raises(ValueError, match="would gather"):
        jaxreg.fit(X, y)
    with pytest.raises(jaxreg.NoMinimumError):
        jaxreg.fit(X[:300], np.zeros(300), loss=losses.logistic, penalty=penalties.l2(1))


def test_columns_too_many_for_memory_are_refused():
    with pytest.raises(ValueError, match="the limit is 8,388,608"):
        jaxreg.fit(sp.eye_array(50, 2**25, format="csr"), np.arange(50), penalty=penalties.l2(1))
