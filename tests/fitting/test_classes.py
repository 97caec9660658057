"""Multi-class fits, and other losses on a vector of predictions."""

import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss

import jaxreg
from jaxreg import losses, penalties
from tests.support import design


@pytest.fixture
def sample(rng):
    X, _ = design(rng, 300, 4)
    scores = (X - X.mean(axis=0)) / X.std(axis=0) @ rng.standard_normal((4, 3))
    return X, np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)


def fit(X, y, **keywords):
    return jaxreg.fit(X, y, loss=losses.multinomial, **keywords)


@pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")
@pytest.mark.parametrize("strength", [0, 0.05])
def test_weighted_ridge_matches_scikit_learn(rng, sample, strength):
    (X, codes), weights = sample, rng.integers(0, 4, 300)
    y = np.array(["elm", "oak", "ash"])[codes]
    ours = fit(X, y, weights=weights, penalty=penalties.l2(strength))
    C = 1 / (strength * weights.sum()) if strength else np.inf
    peer = LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12).fit(X, y, weights)
    assert ours.converged and ours.classes == ("ash", "elm", "oak")
    assert_allclose(ours.coef, peer.coef_, rtol=1e-6)
    assert_allclose(ours.intercept, peer.intercept_, rtol=1e-6)
    assert_allclose(pickle.loads(pickle.dumps(ours)).predict(X), peer.predict_proba(X), atol=1e-8)
    assert ours.classify(X).tolist() == peer.predict(X).tolist()


def test_lasso_meets_its_optimality_conditions(sample):
    X, y = sample
    found = fit(X, y, penalty=penalties.l1(0.03))
    slopes = (found.predict(X) - np.eye(3)[y]).T @ X / len(X)
    assert (found.coef == 0).any() and np.all(abs(slopes) <= 0.03 + 1e-9)
    assert_allclose(slopes[found.coef != 0], -0.03 * np.sign(found.coef[found.coef != 0]), atol=1e-9)


@pytest.mark.slow
def test_other_spellings_give_the_same_fit(sample):
    X, y = sample
    expected = fit(X, y)
    own = jaxreg.fit(X, y, loss=losses.vector(optax.softmax_cross_entropy_with_integer_labels))
    for other in (
        own,
        fit(X, np.eye(3)[y]),
        fit(X, y, start=expected.params + 1),
        fit(X, y, solver=optax.lbfgs()),
    ):
        assert_allclose(other.params, expected.params, rtol=1e-6)
    assert_allclose(fit(X + 1e6, y).coef, expected.coef, rtol=1e-6)


def test_a_repeated_column_shares_its_coefficient(sample):
    X, y = sample
    with pytest.warns(jaxreg.RankWarning, match="'x0' and 'x4'"):
        twice = fit(np.column_stack([X, X[:, 0]]), y)
    assert_allclose(twice.coef[:, [0, 4]].T, [fit(X, y).coef[:, 0] / 2] * 2, rtol=1e-7)


def test_separated_classes_have_no_minimum(sample):
    X, y = sample
    rare = (y == 2) & (np.arange(300) < 20)
    with pytest.raises(jaxreg.NoMinimumError) as error:
        fit(np.column_stack([X, rare]), y)
    assert error.value.columns == ("x4",)
    with pytest.raises(jaxreg.NoMinimumError, match="separates"):
        fit(np.arange(9), np.arange(9) // 3)
    with pytest.raises(jaxreg.NoMinimumError, match="no rows of positive weight"):
        fit(X, y, weights=y > 0, penalty=penalties.l2(1.0))
    assert fit(np.arange(9), np.arange(9) // 3, penalty=penalties.l2(1e-8)).converged


def test_a_loss_for_the_mean_and_the_spread(rng):
    group = np.arange(200) % 2
    y = 3 * group + rng.standard_normal(200) * (1 + 4 * group)
    normal = losses.vector(lambda p, y: ((y - p[0]) * jnp.exp(-p[1])) ** 2 / 2 + p[1], size=2)
    expected = [[y[group == g].mean(), np.log(y[group == g].std())] for g in (0, 1)]
    assert_allclose(jaxreg.fit(group, y, loss=normal).predict([0, 1]), expected, rtol=1e-8)


def test_bad_input_is_named(sample):
    X, y = sample
    with pytest.raises(ValueError, match="at least two classes"):
        fit(X, 0 * y)
    with pytest.raises(ValueError, match="row 0 has"):
        fit(X, -np.eye(3)[y])
    with pytest.raises(ValueError, match="looks like measurements"):
        fit(X, X[:, 0])
    with pytest.raises(ValueError, match="one real number"):
        jaxreg.fit(X, y, loss=losses.vector(lambda p, y: p**2))


def classes_of(rng, X, count):
    scores = (X - X.mean(axis=0)) / X.std(axis=0) @ rng.standard_normal((X.shape[1], count))
    return np.argmax(scores / np.sqrt(X.shape[1]) + rng.gumbel(size=scores.shape), axis=1)


def assert_optimal(found, X, y, strength=0.0, weights=None):
    misses = found.predict(X) - np.eye(len(found.classes))[y]
    misses *= 1 / len(y) if weights is None else (weights / weights.sum())[:, None]
    slopes, sizes = misses.T @ X + strength * found.coef, np.sqrt(np.ravel((X * X).mean(axis=0)))
    assert found.converged and abs(misses.sum(axis=0)).max() < 1e-10
    assert np.all(abs(slopes) <= 1e-9 * sizes + 1e-12)


@pytest.mark.parametrize(
    ("n", "d", "count", "strength"),
    [(40_000, 3, 3, 0), (40_000, 3, 3, 0.1), (2000, 20, 8, 0), (500, 30, 6, 1e-3), (40, 900, 3, 0.1)],
)
def test_samples_products_and_wide_columns_end_at_the_optimum(rng, n, d, count, strength):
    X, _ = design(rng, n, d)
    y, weights = classes_of(rng, X, count), rng.integers(0, 3, n)
    order = np.argsort(y)
    X, y = X[order], y[order]
    assert_optimal(fit(X, y, weights=weights, penalty=penalties.l2(strength)), X, y, strength, weights)


@pytest.mark.parametrize(("n", "d", "count"), [(40_000, 3, 3), (2000, 20, 8)])
def test_a_rare_separating_column_is_found_on_every_path(rng, n, d, count):
    X, _ = design(rng, n, d)
    y = classes_of(rng, X, count)
    rare = np.isin(np.arange(n), np.flatnonzero(y == 1)[:2])
    with pytest.raises(jaxreg.NoMinimumError) as error:
        fit(np.column_stack([X, rare]), y)
    assert error.value.columns == (f"x{d}",)


def test_a_class_that_a_sample_misses_is_fitted(rng):
    X, _ = design(rng, 40_000, 2)
    y = classes_of(rng, X, 2)
    y[rng.choice(len(y), 4)] = 2
    assert_optimal(fit(X, y), X, y)


def test_sparse_columns_fit_as_dense_ones_and_may_be_too_many_for_a_hessian(rng):
    X, y = scipy.sparse.random_array((600, 6), density=0.3, rng=rng, format="csr"), rng.integers(3, size=600)
    sparse, dense = fit(X, y), fit(X.toarray(), y)
    assert_allclose(sparse.params, dense.params, rtol=1e-7)
    assert_allclose(sparse.stderr("HC0"), dense.stderr("HC0"), rtol=1e-7)
    X = scipy.sparse.random_array((600, 30_000), density=1e-3, rng=rng, format="csr")
    assert_optimal(fit(X, y, penalty=penalties.l2(1e-3)), X, y, 1e-3)


@pytest.mark.parametrize("kind", ["classical", "HC0", "cluster"])
def test_errors_against_the_first_class_match_statsmodels(sample, kind):
    (X, y), groups = sample, np.arange(300) % 40
    model = sm.MNLogit(y, sm.add_constant(X))
    peer = model.fit(disp=0, tol=1e-12)
    expected, scores = np.asarray(peer.cov_params()), model.score_obs(peer.params.ravel("F"))
    if kind == "cluster":
        scores = np.eye(40)[groups].T @ scores * np.sqrt(40 / 39 * 299 / 290)
    expected = expected if kind == "classical" else expected @ scores.T @ scores @ expected
    contrasts = np.kron([[-1, 1, 0], [-1, 0, 1]], np.eye(5))
    covariance = fit(X, y).covariance(kind, groups if kind == "cluster" else None)
    assert_allclose(contrasts @ covariance @ contrasts.T, expected, rtol=1e-6)


def test_errors_know_weights_counts_aliases_and_their_limits(rng, sample):
    (X, y), weights = sample, rng.integers(0, 3, 300)
    expected = fit(X.repeat(weights, 0), y.repeat(weights)).stderr()
    assert_allclose(fit(X, y, weights=weights).stderr("classical"), expected, rtol=1e-7)
    assert_allclose(fit(X, np.eye(3)[y] * weights[:, None]).stderr("classical"), expected, rtol=1e-7)
    with pytest.warns(jaxreg.RankWarning):
        twice = fit(np.column_stack([X, X[:, 0]]), y).stderr()
    assert np.isnan(twice[:, [1, 5]]).all()
    assert_allclose(twice[:, [0, 2, 3, 4]], fit(X, y).stderr()[:, [0, 2, 3, 4]], rtol=1e-7)
    with pytest.raises(jaxreg.NoErrorsError, match="l1"):
        fit(X, y, penalty=penalties.l1(0.01)).stderr()
    unpickled = pickle.loads(pickle.dumps(fit(X, y)))
    assert_allclose(unpickled.stderr(), fit(X, y).stderr())
    with pytest.raises(ValueError, match="has no rows"):
        unpickled.stderr("HC0")


@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning")
def test_constraints_on_dependent_columns(sample):
    X, y = sample
    twice = np.column_stack([X, X])
    assert fit(twice, y, penalty=penalties.l1(0.03)).value == pytest.approx(
        fit(X, y, penalty=penalties.l1(0.03)).value
    )
    assert fit(twice, y, bounds=(-0.1, 0.1)).value == pytest.approx(fit(X, y, bounds=(-0.2, 0.2)).value)
    assert fit(1e4 * X[:, 0], y, bounds=(-1, 1)).value == pytest.approx(fit(X[:, 0], y).value)


@pytest.mark.parametrize("n", [200, 20_000])
def test_a_level_in_which_one_class_never_occurs_has_no_minimum(rng, n):
    X = rng.normal(size=(n, 3))
    y = (X @ rng.normal(size=(3, 4)) / 4 + rng.gumbel(size=(n, 4))).argmax(axis=1)
    X[:, 1] = np.isin(np.arange(n), np.flatnonzero(y != 2)[:30])
    with pytest.raises(jaxreg.NoMinimumError) as caught:
        jaxreg.fit(X, y, loss=losses.multinomial)
    assert caught.value.columns == ("x1",)


def test_scores_take_labels_as_they_were_given_and_match_scikit_learn(rng, sample):
    X, codes = sample
    y, weights = np.array(["elm", "oak", "ash"])[codes], rng.uniform(0, 2, 300)
    found, some = fit(X, y), y != "ash"
    expected = log_loss(y[some], found.predict(X[some]), sample_weight=weights[some], labels=found.classes)
    assert found.score(X[some], y[some], weights=weights[some]) == pytest.approx(expected)
    assert found.score(X, y, "accuracy") == accuracy_score(y, found.classify(X))
    assert found.score(X, y, log_loss) == pytest.approx(found.value)
    assert_allclose(found.residuals, (y[:, None] == found.classes) - found.predict(X), atol=1e-12)
    with pytest.raises(ValueError, match="unseen level 'yew'"):
        found.score(X[:1], ["yew"])
    with pytest.raises(ValueError, match="'loss', 'accuracy'"):
        found.score(X, y, "mse")


def test_counts_are_scored_as_their_cases_whatever_the_order_of_their_columns(rng, sample):
    X, counts = sample[0], pd.DataFrame(rng.poisson(1, (300, 3)), columns=["u", "v", "w"])
    found = fit(X, counts)
    hits = counts.to_numpy()[np.arange(300), found.predict(X).argmax(axis=1)]
    assert found.score(X, counts[["w", "u", "v"]]) == pytest.approx(found.value)
    assert found.score(X, counts, "accuracy") == pytest.approx(hits.sum() / counts.to_numpy().sum())


def test_a_loaded_fit_scores_with_the_loss_passed_again(sample, tmp_path):
    (X, y), own = sample, losses.vector(optax.softmax_cross_entropy_with_integer_labels)
    found = jaxreg.fit(X, y, loss=own)
    found.save(tmp_path / "fit.json")
    assert jaxreg.load(tmp_path / "fit.json", loss=own).score(X, y) == pytest.approx(found.value)
    with pytest.raises(ValueError, match="your own loss"):
        jaxreg.load(tmp_path / "fit.json").score(X, y)


@pytest.mark.parametrize(("seed", "decades"), [(2, 12), (4, 12), (4, 0), (5, 0)])
def test_wide_classes_under_a_ridge_have_a_minimum_in_any_units_and_weights(seed, decades):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30, 120)) * 10.0 ** rng.integers(-4, 5, 120)
    y, weights = rng.integers(0, 3, 30), 10.0 ** rng.uniform(-decades, 0, 30)
    fit = jaxreg.fit(X, y, loss=losses.multinomial, penalty=penalties.l2(1e-4), weights=weights)
    assert fit.converged and fit.value < 1e-7
