import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sklearn.linear_model import ElasticNetCV

import jaxreg
from jaxreg import losses, penalties, selection
from jaxreg.selection import fold_fits
from tests.support import design, targets

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.selection.GridEdgeWarning")


def assert_equals_separate_fits(found, X, y, penalty, pairs, every=1, rel=1e-7, **keywords):
    def fit(rows, strength):
        own = {k: v[rows] if k in ("weights", "offset") else v for k, v in keywords.items()}
        return jaxreg.fit(X[rows], y[rows], penalty=penalty(strength), **own)

    def score(model, rows):
        extra = {k: keywords[k][rows] for k in ("weights", "offset") if k in keywords}
        return model.score(X[rows], y[rows], metric=found.metric, **extra)

    for j in range(0, len(found.strengths), every):
        strength, whole = found.strengths[j], fit(slice(None), found.strengths[j])
        assert found.coefs[j] * X.std(axis=0) == pytest.approx(whole.coef * X.std(axis=0), abs=rel)
        assert found.intercepts[j] == pytest.approx(whole.intercept, abs=30 * rel)
        scores = [score(fit(train, strength), test) for train, test in pairs]
        assert found.cv_error[j] == pytest.approx(np.mean(scores), rel=rel)


def test_elastic_net_matches_scikit_learn(rng):
    X, signal = design(rng, 200, 8)
    y, pairs = targets(rng, None, signal), selection.k_fold(200)
    found = selection.path(X, y, lambda a: penalties.elastic_net(a, 0.7), folds=pairs)
    peer = ElasticNetCV(l1_ratio=0.7, alphas=found.strengths, cv=pairs, tol=1e-12, max_iter=10**5).fit(X, y)
    assert found.cv_error == pytest.approx(peer.mse_path_.mean(axis=1), rel=1e-7)
    assert found.best_strength == peer.alpha_
    assert found.best.coef == pytest.approx(peer.coef_, rel=1e-6)
    best = np.argmin(found.cv_error)
    limit = found.cv_error[best] + peer.mse_path_[best].std(ddof=1) / np.sqrt(5)
    assert found.one_se_strength == found.strengths[found.cv_error <= limit].max() > found.best_strength
    assert found.one_se.coef == pytest.approx(found.coefs[found.strengths == found.one_se_strength][0])


@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
@pytest.mark.parametrize("penalty", [penalties.l1, penalties.l2, penalties.elastic_net])
@pytest.mark.parametrize("shape", [(100, 5), (20, 40), (30, 600)])
def test_squared_paths_on_duplicated_and_wide_columns_equal_separate_fits(rng, penalty, shape):
    X, signal = design(rng, *shape)
    X[:, 1] = X[:, 0]
    y, pairs = targets(rng, None, signal), selection.k_fold(len(X), 2)
    found = selection.path(X, y, penalty, 5, pairs)
    assert_equals_separate_fits(found, X, y, penalty, pairs, every=2, rel=1e-6)


@pytest.mark.parametrize(
    ("loss", "penalty", "extra"),
    [
        (losses.logistic, penalties.l2, {}),
        (losses.logistic, lambda a: penalties.l1(a, standardize=True), {"intercept": False}),
        (losses.poisson, penalties.elastic_net, {"bounds": (-0.01, None)}),
    ],
)
def test_fits_that_share_passes_equal_separate_fits(rng, monkeypatch, loss, penalty, extra):
    X, signal = design(rng, 6000, 6)
    y, pairs = (
        targets(rng, loss, 2 * signal).astype(bool if loss is losses.logistic else int),
        selection.k_fold(6000, 3),
    )
    extra = {"weights": 0.5 + rng.random(6000), "offset": rng.random(6000), "loss": loss, **extra}
    with monkeypatch.context() as patch:
        patch.delattr(fold_fits, "find_minimum")  # No fit may be left to the general solver.
        found = selection.path(X, y, penalty, 30, pairs, **extra)
    assert_equals_separate_fits(found, X, y, penalty, pairs, every=7, **extra)


def test_fits_whose_shared_guesses_fail_go_to_the_general_solver(rng):
    X = np.column_stack([rng.standard_normal(6000), np.arange(6000) % 2000 == 0])
    y, pairs = 1.0 * (X[:, 0] > 0), selection.k_fold(6000, 2)
    found = selection.path(X, y, penalties.l2, [10, 1e-2, 1e-5, 1e-8], pairs, loss=losses.logistic)
    assert_equals_separate_fits(found, X, y, penalties.l2, pairs, rel=1e-5, loss=losses.logistic)


@pytest.mark.parametrize(
    "loss", [losses.squared, losses.logistic, losses.quantile(0.3), losses.huber(), lambda p, y: (p - y) ** 4]
)
@pytest.mark.parametrize("penalty", [penalties.l1, penalties.l2, penalties.elastic_net])
def test_the_default_grid_runs_from_the_empty_to_the_unpenalised_model(rng, loss, penalty):
    X, signal = design(rng, 150, 4)
    X *= [1e-3, 1, 1, 1e3]
    y = targets(rng, loss, signal) * (1 if loss is losses.logistic else 1e3)
    coefs = selection.path(X, y, penalty, 6, folds=2, loss=loss).coefs * X.std(axis=0)
    free = jaxreg.fit(X, y, loss=loss).coef * X.std(axis=0)
    assert coefs[-1] == pytest.approx(free, abs=0.01 * np.abs(free).max())
    assert np.abs(coefs[0]).max() <= (0.01 * np.abs(free).max() if penalty is penalties.l2 else 0)


def test_the_default_grid_suits_housing(reference_data):
    frame = pd.read_csv(reference_data / "housing.csv").dropna()
    X, y = frame.drop(columns="median_house_value"), frame.median_house_value
    found = selection.path(X, y)
    assert not found.coefs[0].any()
    assert found.coefs[1].any()
    numbers, levels = np.split(found.coefs[-1], [8])
    assert np.append(numbers, levels[1:] - levels[0]) == pytest.approx(jaxreg.fit(X, y).coef, rel=0.01)
    assert found.cv_error.min() <= selection.cross_validate(X, y).mean * 1.0001


def test_unpenalised_columns_stay_in_the_emptiest_model(rng):
    X, signal = design(rng, 100, 3)
    found = selection.path(X, signal, penalties.l1([0, 1, 1]))
    assert found.coefs[0] == pytest.approx([*jaxreg.fit(X[:, 0], signal).coef, 0, 0])
    assert found.coefs[1, 1:].any()


def test_a_leave_one_out_ridge_path_equals_each_strength_alone(rng):
    X, signal = design(rng, 60, 5)
    y = targets(rng, None, signal)
    found = selection.path(X, y, penalties.l2, np.geomspace(1e-5, 1e5, 6), "loo")
    alone = [selection.leave_one_out(X, y, penalty=penalties.l2(a)).mean for a in found.strengths]
    assert found.cv_error == pytest.approx(alone, rel=1e-9)


@pytest.mark.filterwarnings("error")
def test_a_given_grid_keeps_its_order_and_warns_at_its_edges(rng):
    X = rng.standard_normal((60, 20))
    y = X[:, 0] + 0.5 * rng.standard_normal(60)
    found = selection.path(X, y, strengths=[1e-6, 10, 0.1])
    assert found.best_strength == 0.1
    assert np.count_nonzero(found.coefs, axis=1)[:2].tolist() == [20, 0]
    for strengths, side in (([0.5, 0.8], "weakest"), ([1e-6, 1e-2], "strongest")):
        with pytest.warns(selection.GridEdgeWarning, match=side):
            selection.path(X, y, strengths=strengths)
    with pytest.raises(ValueError, match="none negative"):
        selection.path(X, y, strengths=[1, -1])


@pytest.mark.parametrize("penalty", [penalties.l1, penalties.l2])
def test_a_path_over_powers_of_calendar_years_reports_what_fit_does(rng, penalty):
    x = rng.uniform(1990, 2020, 80)
    y, powers = np.sin(x / 4) + 0.1 * rng.standard_normal(80), jaxreg.features.polynomial(6)
    found = selection.path(x, y, penalty, [1e-2, 0], 2, features=powers)
    fits = {a: jaxreg.fit(x, y, features=powers, penalty=penalty(a)) for a in found.strengths}
    assert found.coefs == pytest.approx(np.array([fit.coef for fit in fits.values()]), rel=1e-6)
    assert found.best.predict(x) == pytest.approx(fits[found.best_strength].predict(x))


def test_too_many_models_are_refused():
    x = np.arange(10.0)
    for strengths in 10**9, range(10**9):
        with pytest.raises(ValueError, match="at most 100,000 strengths"):
            selection.path(x, x, strengths=strengths)
    for candidates in {"degree": range(10**9)}, {"degree": range(400), "intercept": [True] * 400}:
        with pytest.raises(ValueError, match="over 100,000 models"):
            selection.search(x, x, candidates)


def test_a_constant_target_has_an_empty_path(rng):
    for penalty in (penalties.l1, penalties.l2):
        found = selection.path(rng.random((20, 2)), np.full(20, 4.0), penalty)
        assert not found.coefs.any()
        assert found.best.intercept == 4


@pytest.mark.parametrize("loss", [losses.squared, losses.logistic])
def test_sparse_columns_give_the_dense_path(rng, loss):
    X = rng.standard_normal((3000, 8)) * (rng.random((3000, 8)) < 0.1)
    y = targets(rng, loss, X.sum(axis=1))
    dense, sparse = (selection.path(x, y, strengths=6, loss=loss) for x in (X, csr_array(X)))
    assert sparse.cv_error == pytest.approx(dense.cv_error)
    assert sparse.coefs == pytest.approx(dense.coefs)
