"""Paths on working sets: each point is the one of `fit`, on data that strains the screening."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn.linear_model import lasso_path

import jaxreg
from jaxreg import losses, penalties, selection
from jaxreg.linalg import group_splitting
from jaxreg.linalg.hessians import DenseHessian, LowRankHessian
from jaxreg.linalg.pivoting import minimize_by_pivoting
from jaxreg.linalg.quadratic import minimize_quadratic
from jaxreg.linalg.subsystems import FactoredSubsystems
from jaxreg.selection import fold_fits, screened
from jaxreg.solvers.path import driver, restricted
from tests.selection.test_paths import assert_equals_separate_fits
from tests.support import targets

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.selection.GridEdgeWarning")

WIDE, TALL = (50, 300), (300, 30)


def correlated(rng, n, d):
    """Uncentred columns that share a factor, and a signal in the first four."""
    X = rng.standard_normal((n, d)) + rng.standard_normal((n, 1))
    return X + rng.uniform(-2, 2, d), X[:, :4] @ [1, -1, 0.5, -0.5]


def triples(d, **keywords):
    return penalties.group(1, np.arange(d) // 3, **keywords)


def followed(monkeypatch, *arguments, **keywords):
    """A path of which no fit is left to the general solver."""
    with monkeypatch.context() as patch:
        patch.delattr(fold_fits, "find_minimum")
        return selection.path(*arguments, **keywords)


@pytest.mark.parametrize("shape", [WIDE, TALL])
@pytest.mark.parametrize(
    ("loss", "unit", "extra"),
    [
        (losses.squared, lambda d: penalties.l1(1, standardize=True), {}),
        (losses.squared, lambda d: penalties.elastic_net(1), {"bounds": (-0.1, 0.5), "intercept": False}),
        (losses.squared, triples, {}),
        (losses.logistic, lambda d: penalties.l1(np.arange(d) > 0), {}),
        (losses.logistic, lambda d: triples(d, standardize=True) + penalties.l1(0.5), {}),
        (losses.poisson, lambda d: penalties.elastic_net(1, 0.9), {}),
    ],
)
def test_each_point_is_that_of_fit(rng, monkeypatch, shape, loss, unit, extra):
    (X, signal), n = correlated(rng, *shape), shape[0]
    y, pairs, unit = targets(rng, loss, signal), selection.k_fold(n, 2), unit(shape[1])
    extra = {"weights": 0.5 + rng.random(n), "offset": rng.random(n), "loss": loss, **extra}
    found = followed(monkeypatch, X, y, unit, np.geomspace(1, 0.02, 13), pairs, **extra)
    assert_equals_separate_fits(found, X, y, unit.scaled, pairs, every=6, rel=1e-6, **extra)


def test_a_wide_lasso_matches_scikit_learn(rng):
    X, signal = correlated(rng, *WIDE)
    y = targets(rng, None, signal)
    found = selection.path(X, y, strengths=np.geomspace(1, 0.05, 20), folds=None)
    peer = lasso_path(X - X.mean(axis=0), y - y.mean(), alphas=found.strengths, tol=1e-13, max_iter=10**5)[1]
    assert_allclose(found.coefs, peer.T, atol=1e-7)
    assert np.array_equal(found.coefs != 0, peer.T != 0)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [losses.squared, losses.logistic])
def test_threads_loose_folds_and_conjugate_gradients_give_the_same_path(rng, monkeypatch, loss):
    X = rng.integers(1, 4, (300, 400)) * (rng.random((300, 400)) < 0.04) * 1.0
    y = targets(rng, loss, X[:, :40] @ rng.standard_normal(40))
    arguments = y, penalties.l1, np.geomspace(0.03, 0.003, 12), 3
    dense = selection.path(X, *arguments, loss=loss)
    monkeypatch.setattr(driver, "_THREADED_CELLS", 0)
    monkeypatch.setattr(screened, "_TINY_CELLS", 0)
    monkeypatch.setattr(restricted, "_MOST_FACTORED_IF_SPARSE", 20)
    sparse = followed(monkeypatch, csr_array(X), *arguments, loss=loss)
    assert_allclose(sparse.coefs, dense.coefs, atol=1e-6)
    assert_allclose(sparse.cv_error, dense.cv_error, rtol=1e-5)


def test_a_multinomial_path_on_wide_columns_equals_fit(rng, monkeypatch):
    X = rng.standard_normal((45, 200))
    y, keys = np.digitize(2 * X[:, 0] + rng.logistic(size=45), [-1, 1]), {"loss": losses.multinomial}
    found = followed(monkeypatch, X, y, penalties.l1, np.geomspace(0.3, 0.05, 8), None, **keys)
    fit = jaxreg.fit(X, y, penalty=penalties.l1(0.05), **keys)
    assert_allclose(found.coefs[-1], fit.coef, atol=1e-6)


@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
@pytest.mark.parametrize("shape", [WIDE, (500, 110)])
def test_copies_of_a_column_share_its_coefficient(rng, monkeypatch, shape):
    X, signal = correlated(rng, *shape)
    X[:, -1] = X[:, 0]
    y = targets(rng, losses.logistic, 3 * signal)
    for loss in losses.squared, losses.logistic:
        coefs = followed(monkeypatch, X, y, penalties.l1, np.geomspace(0.3, 0.02, 8), None, loss=loss).coefs
        assert coefs[-1, 0] > 0
        assert_allclose(coefs[:, -1], coefs[:, 0], atol=1e-8)


@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
def test_every_level_of_a_category_gets_the_coefficient_of_least_norm(rng):
    kind = rng.integers(4, size=200)
    X = np.column_stack([np.eye(4)[kind], rng.standard_normal(200)])
    y, keys = targets(rng, losses.logistic, kind - 1.0), {"loss": losses.logistic}
    found = selection.path(X, y, penalties.l1, np.geomspace(0.1, 1e-3, 6), None, **keys)
    for strength, coef in zip(found.strengths, found.coefs, strict=True):
        assert_allclose(coef, jaxreg.fit(X, y, penalty=penalties.l1(strength), **keys).coef, atol=1e-7)


def test_groups_that_splitting_leaves_unfinished_go_to_newtons_method(rng, monkeypatch):
    X, signal = correlated(rng, 30, 60)
    arguments = X, targets(rng, None, signal), triples(60), np.geomspace(1, 0.05, 6), None
    usual = selection.path(*arguments)
    monkeypatch.setattr(group_splitting, "_MOST_STEPS", 2)
    assert_allclose(followed(monkeypatch, *arguments).coefs, usual.coefs, atol=1e-7)


def test_a_path_without_folds_has_the_same_fits_and_no_scores(rng):
    X, signal = correlated(rng, *TALL)
    y = targets(rng, None, signal)
    alone, scored = (selection.path(X, y, strengths=8, folds=folds) for folds in (None, 3))
    assert_allclose(alone.coefs, scored.coefs, atol=1e-10)
    assert_allclose(alone.intercepts, scored.intercepts)
    assert alone.best is alone.cv_error is alone.one_se_strength is None
    assert repr(alone).endswith("0 to 30 of 30 coefficients not zero; no folds")


def test_pivoting_finds_the_minima_of_the_active_set_method(rng):
    root = rng.standard_normal((200, 150))
    hessian, slope = root.T @ root / 200, rng.standard_normal(150)
    terms = np.array([[[l1] * 150 for l1 in (2, 1, 0.1)], np.full((3, 150), -1), np.full((3, 150), np.inf)])
    starts = np.zeros((3, 150))
    found, _ = minimize_by_pivoting(FactoredSubsystems(hessian), starts + slope, starts, terms)
    for point, own in zip(found, terms.swapaxes(0, 1), strict=True):
        assert_allclose(point, minimize_quadratic(hessian, slope, starts[0], *own), atol=1e-9)


def test_a_low_rank_hessian_acts_as_its_matrix(rng):
    hessian = LowRankHessian(rng.standard_normal((9, 4)), rng.random(9))
    vectors, shift = rng.standard_normal((3, 9)), rng.random(9)
    for each in hessian, DenseHessian(hessian.matrix):
        assert_allclose(each.diagonal, hessian.matrix.diagonal())
        assert_allclose(each.shifted_inverse(shift)(each.times(vectors) + shift * vectors), vectors)
