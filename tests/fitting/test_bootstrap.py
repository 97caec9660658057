"""`bootstrap` against one fit for each draw, and against sandwich errors."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import losses, penalties
from jaxreg.fitting.resampling import counts
from jaxreg.rows.sparse import SparseMatrix
from tests.support import design, targets
from tests.test_own_penalties import Pairs


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [
        (losses.squared, None),
        (losses.logistic, penalties.l2(0.01)),
        (losses.poisson, None),
        (losses.quantile(0.3), penalties.l1(0.01)),
        (losses.huber(), None),
    ],
    ids=lambda value: str(value)[:12],
)
def test_each_draw_is_the_fit_on_its_rows(rng, loss, penalty):
    X, signal = design(rng, 200, 3)
    y, weights, offset = targets(rng, loss, signal), rng.uniform(1, 2, 200), rng.normal(0, 0.1, 200)
    keywords = {"loss": loss, "penalty": penalty, "offset": offset}
    found = jaxreg.bootstrap(X, y, draws=4, seed=7, weights=weights, **keywords)
    expected = [
        jaxreg.fit(X, y, weights=weights * counts(7, draw, 200), **keywords).params for draw in range(4)
    ]
    assert_allclose(found.params, expected, rtol=1e-6)


@pytest.mark.parametrize("penalty", [None, penalties.l1(0.02), Pairs(0.05)], ids=["free", "l1", "own"])
@pytest.mark.parametrize("loss", [losses.multinomial, losses.squared], ids=str)
def test_draws_of_classes_and_under_an_own_penalty(rng, loss, penalty):
    X = rng.standard_normal((150, 4)) * [1, 5, 0.3, 1]
    y = np.argmax(X[:, :3] + rng.gumbel(size=(150, 3)), axis=1)
    keywords = {"loss": loss, "penalty": penalty}
    found = jaxreg.bootstrap(X, y, draws=3, seed=7, **keywords)
    expected = [jaxreg.fit(X, y, weights=counts(7, draw, 150), **keywords).params for draw in range(3)]
    assert_allclose(found.params, expected, atol=1e-6)


def test_errors_of_classes_approach_the_sandwich(rng):
    x = rng.standard_normal(600)
    y = np.array(list("cab"))[np.argmax(np.c_[x, 0 * x, -x] + rng.gumbel(size=(600, 3)), axis=1)]
    found = jaxreg.bootstrap(x, y, loss=losses.multinomial, draws=300)
    assert found.params.shape == (300, 3, 2)
    assert_allclose(found.stderr(), found.fit.stderr("HC0"), rtol=0.15)
    assert_allclose(found.conf_int(), found.fit.conf_int("HC0"), atol=0.05)
    y[:2] = "z"
    with pytest.warns(jaxreg.ConvergenceWarning, match="of 30 draws"):
        found = jaxreg.bootstrap(x, y, loss=losses.multinomial, draws=30, penalty=penalties.l2(0.1))
    assert found.converged.tolist() == [counts(0, draw, 600)[:2].any() for draw in range(30)]


def test_errors_approach_the_sandwich(rng):
    groups = np.arange(2000) // 10
    x = rng.standard_normal(200)[groups]
    y = x + rng.standard_normal(200)[groups] + x * rng.standard_normal(2000)
    rows, clusters = jaxreg.bootstrap(x, y), jaxreg.bootstrap(x, y, groups=groups)
    assert_allclose(rows.stderr(), rows.fit.stderr("HC0"), rtol=0.08)
    assert_allclose(clusters.stderr(), rows.fit.stderr("cluster", groups), rtol=0.08)
    assert_allclose(rows.conf_int(), rows.fit.conf_int("HC0"), atol=0.015)


def test_draws_without_a_minimum_are_counted_out():
    x, y = np.arange(40) < 3, np.arange(40) % 2
    with pytest.warns(jaxreg.ConvergenceWarning, match="of 30 draws"):
        found = jaxreg.bootstrap(x, y, loss=losses.logistic, draws=30)
    both = [bool(c[1] and c[0] + c[2]) for c in (counts(0, draw, 40) for draw in range(30))]
    assert found.converged.tolist() == both and np.isfinite(found.stderr()).all()


def test_draws_of_a_polynomial_in_years_keep_their_bounds(rng):
    years = np.linspace(1990, 2020, 40)
    y = -(((years - 2005) / 15) ** 4) + 0.1 * rng.normal(size=40)
    options = {"features": jaxreg.features.polynomial(4), "bounds": ([None, None, None, -1e-5], None)}
    found = jaxreg.bootstrap(years, y, draws=3, **options)
    assert found.fit.basis is not None
    assert_allclose(found.params[:, -1], -1e-5)


def test_too_many_draws_are_refused():
    with pytest.raises(ValueError, match="Ask for fewer"):
        jaxreg.bootstrap([1, 2, 3], [1, 2, 4], draws=10**10)


def test_sparse_rows_stay_sparse_and_give_the_draws_of_dense_ones(monkeypatch):
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((400, 30), density=0.1, format="csr", rng=rng)
    y, weights = X @ rng.normal(size=30) + rng.normal(size=400), rng.integers(3, size=400)
    options = {"draws": 3, "weights": weights, "penalty": penalties.l1(0.01)}
    wanted = jaxreg.bootstrap(X.toarray(), y, **options)
    lengths, dense = [0], SparseMatrix.dense
    monkeypatch.setattr(SparseMatrix, "dense", lambda rows: lengths.append(len(rows)) or dense(rows))
    assert_allclose(jaxreg.bootstrap(X, y, **options).params, wanted.params, atol=1e-9)
    assert max(lengths) < np.count_nonzero(weights) / 2
