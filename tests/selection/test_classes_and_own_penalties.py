"""Selection under a loss of several predictors, and under a user's own penalty."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss
from sklearn.model_selection import LeaveOneOut, cross_val_predict

import jaxreg
from jaxreg import losses, penalties, selection
from tests.selection.test_validation import refitted
from tests.test_own_penalties import Lasso, Pairs, TangledLasso

pytestmark = [
    pytest.mark.filterwarnings("ignore::jaxreg.selection.GridEdgeWarning"),
    pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning"),
]
MULTINOMIAL = {"loss": losses.multinomial}


@pytest.fixture
def sample(rng):
    X = rng.standard_normal((240, 4))
    scores = X[:, :2] @ rng.standard_normal((2, 3)) + rng.gumbel(size=(240, 3))
    return X * [1, 3, 0.2, 1] + 2, np.array(["oak", "elm", "ash"])[scores.argmax(axis=1)]


def peer(C):
    return LogisticRegression(C=C, solver="newton-cholesky", tol=1e-12)


def test_a_ridge_path_matches_scikit_learn(sample):
    (X, y), pairs = sample, selection.k_fold(240, 3)
    found = selection.path(X, y, penalties.l2, [1e-3, 1, 0.03], pairs, **MULTINOMIAL)
    assert found.metric == "loss" and found.best.classes == ("ash", "elm", "oak")
    for j, strength in enumerate(found.strengths):
        whole = peer(1 / (240 * strength)).fit(X, y)
        assert_allclose(found.coefs[j], whole.coef_, atol=1e-7)
        assert_allclose(found.intercepts[j], whole.intercept_, atol=1e-6)
        fits = [(peer(1 / (160 * strength)).fit(X[a], y[a]), b) for a, b in pairs]
        assert_allclose(found.cv_error[j], np.mean([log_loss(y[b], f.predict_proba(X[b])) for f, b in fits]))
    legend = found.plot_coefs(Figure().subplots()).get_legend()
    assert "ash: x0" in [text.get_text() for text in legend.get_texts()]
    assert found.plot(Figure().subplots()).get_ylabel() == "loss" and "of 12 coefficients" in repr(found)


@pytest.mark.parametrize("penalty", [penalties.l1, penalties.l2, penalties.l1([0, 1, 1, 1])])
@pytest.mark.parametrize("intercept", [True, False])
def test_default_strengths_run_from_the_empty_to_the_unpenalised_model(sample, penalty, intercept):
    X, y = sample
    found = selection.path(X, y, penalty, 12, 2, intercept=intercept, **MULTINOMIAL)
    coefs, free = found.coefs[..., 1:], jaxreg.fit(X, y, intercept=intercept, **MULTINOMIAL).coef[:, 1:]
    assert_allclose(coefs[-1] - coefs[-1].mean(axis=0), free, atol=0.01 * abs(free).max())
    assert abs(coefs[0]).max() <= (0.01 * abs(free).max() if penalty is penalties.l2 else 0)
    assert coefs[1].any()


@pytest.mark.parametrize("form", ["labels", "counts", "own loss"])
def test_folds_are_fitted_as_fit_would(rng, sample, form):
    (X, y), pairs = sample, selection.k_fold(240, 3)
    keywords = {"weights": rng.integers(0, 3, 240), "offset": rng.normal(size=(240, 3)), **MULTINOMIAL}
    if form == "counts":
        y = rng.poisson(2, (240, 3))
    if form == "own loss":
        normal = losses.vector(lambda p, y: ((y - p[0]) * jnp.exp(-p[1])) ** 2 / 2 + p[1], size=2)
        y, keywords = X[:, 0] + rng.normal(size=240), {"loss": normal}
    candidates = [{"penalty": penalties.l1(0.02)}, {"penalty": None}, {"penalty": penalties.l2(0.1)}]
    curve = selection.validation_curve(X, y, candidates, pairs, **keywords)
    expected = [refitted(X, y, pairs, "loss", **keywords, **each).mean() for each in candidates]
    assert_allclose(curve.validation, expected, rtol=1e-7)


def test_leave_one_out_refits(sample):
    X, y = (part[:30] for part in sample)
    found = selection.leave_one_out(X, y, penalty=penalties.l2(0.1), metric="accuracy", **MULTINOMIAL)
    assert found.mean == accuracy_score(y, cross_val_predict(peer(1 / 2.9), X, y, cv=LeaveOneOut()))


def hits(y, chances):
    return accuracy_score(y, chances.argmax(axis=1))


@pytest.mark.parametrize("metric", [None, "accuracy", log_loss, hits])
def test_search_and_curves_find_a_curved_boundary(rng, metric):
    x = rng.uniform(-2, 2, 400)
    scores = np.c_[4 - 6 * x**2, x, -x] + rng.gumbel(size=(400, 3))
    frame = pd.DataFrame({"x": x, "g": rng.choice(["u", "v"], 400), "y": scores.argmax(axis=1) + 5})
    keywords = {"penalty": penalties.l2(1e-4), "metric": metric, **MULTINOMIAL}
    found = selection.search("y ~ x + g", frame, {"degree": [0, 2]}, 3, **keywords)
    assert found.choice == {"degree": 2} and found.curve.verdicts == ["underfits", "good"]
    test = frame.iloc[found.test_rows]
    assert found.test_score == pytest.approx(found.best.score(test, metric=metric or "loss"))
    curve = selection.learning_curve("y ~ x", frame, [0.5, 1.0], 3, degree=0, **keywords)
    assert curve.verdict == "underfits"


def test_rare_classes_are_stratified_or_named(sample):
    X, y = sample
    y[:2] = "yew"
    keywords = {"penalty": penalties.l2(0.1), **MULTINOMIAL}
    assert np.isfinite(selection.cross_validate(X, y, 2, **keywords).scores).all()
    assert np.isfinite(selection.learning_curve(X, y, folds=2, **keywords).validation).all()
    with pytest.raises(jaxreg.NoMinimumError, match="a fold lack class 'yew'"):
        selection.cross_validate(X, y, [(np.arange(2, 240), np.arange(2))], **keywords)


def test_a_level_that_a_fold_lacks_or_separates_aborts_nothing(sample):
    frame = pd.DataFrame({"x": sample[0][:, 0], "g": ["rare"] * 3 + ["a", "b", "c"] * 79, "y": sample[1]})
    frame.loc[:2, "y"] = "oak", "elm", "ash"
    pairs = [(np.arange(first, 200), np.r_[:first, 200:240]) for first in (1, 3)]
    with pytest.warns(jaxreg.ConvergenceWarning, match="no minimum"):
        assert np.isfinite(selection.cross_validate("y ~ x + g", frame, pairs, **MULTINOMIAL).scores).all()


def test_what_needs_one_prediction_is_refused(sample):
    with pytest.raises(ValueError, match=r"bias_variance .* multinomial"):
        selection.bias_variance(*sample, **MULTINOMIAL)
    with pytest.raises(ValueError, match="metric must be one of"):
        selection.cross_validate(*sample, metric="mse", **MULTINOMIAL)
    with pytest.raises(ValueError, match="same targets"):
        selection.search(*sample, {"loss": [losses.multinomial, losses.logistic]})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "n_rows"), [(losses.squared, 120), (losses.logistic, 4000), (losses.multinomial, 120)], ids=str
)
@pytest.mark.parametrize("own", [Lasso, TangledLasso(1.0)], ids=["function", "scaled"])
def test_an_own_lasso_gives_the_path_of_l1(rng, loss, n_rows, own):
    X = rng.standard_normal((n_rows, 4)) * [1, 3, 0.2, 1]
    y = X[:, 0] + X[:, 1] + rng.logistic(size=n_rows)
    y = y if loss is losses.squared else np.digitize(y, [0] if loss is losses.logistic else [-1, 1])
    found, wanted = (selection.path(X, y, p, [1, 0.1, 0.01, 0], 2, loss=loss) for p in (own, penalties.l1))
    assert_allclose(found.cv_error, wanted.cv_error, rtol=1e-6)
    assert_allclose(found.coefs[:3], wanted.coefs[:3], atol=1e-6)


@pytest.mark.slow
def test_a_group_penalty_takes_no_shortcut_of_l1_or_ridge(rng):
    X = rng.standard_normal((24, 4))
    y, loo = X[:, 0] + rng.normal(size=24), selection.k_fold(24, 24, shuffle=False)
    found = selection.leave_one_out(X, y, penalty=Pairs(0.3))
    assert_allclose(found.scores, refitted(X, y, loo, "mse", penalty=Pairs(0.3)), rtol=1e-6)
    candidates = [penalties.l1(0.3), Pairs(0.3), penalties.l2(0.3), None]
    pairs = selection.k_fold(24, 3)
    curve = selection.search(X, y, {"penalty": candidates}, pairs, test=0).curve
    expected = [refitted(X, y, pairs, "mse", penalty=each).mean() for each in candidates]
    assert_allclose(curve.validation, expected, rtol=1e-6)
    assert curve.labels[:2] == ["l1(0.3)", "Pairs(strength=0.3, free=0)"]
    coefs = selection.path(X, y, Pairs(0.3), 4, None).coefs
    assert not coefs[0].any()
    assert coefs[1].any()
