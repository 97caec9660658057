"""The estimators inside scikit-learn's own checks and tools."""

import pickle
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxreg import features, losses, penalties
from jaxreg.sklearn import Classifier, Regressor, SeparationWarning
from tests.support import design, targets


@pytest.mark.filterwarnings("ignore::jaxreg.RankWarning", "ignore::jaxreg.sklearn.SeparationWarning")
@pytest.mark.parametrize("estimator", [Regressor(), Classifier()], ids=repr)
def test_scikit_learns_checks_pass(estimator):
    results = check_estimator(estimator, on_skip=None, on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert sum(r["status"] == "passed" for r in results) > 45


def test_a_grid_search_over_a_pipeline_in_two_processes(rng):
    X, signal = design(rng, 90, 8)
    y, strengths = targets(rng, losses.squared, signal), [0.001, 0.1, 10]
    grid = {"regressor__penalty": [penalties.l2(a) for a in strengths]}
    ours = GridSearchCV(make_pipeline(StandardScaler(), Regressor()), grid, cv=3, n_jobs=2).fit(X, y)
    grid = {"ridge__alpha": [60 * a for a in strengths]}
    peer = GridSearchCV(make_pipeline(StandardScaler(), linear_model.Ridge()), grid, cv=3).fit(X, y)
    assert_allclose(ours.cv_results_["mean_test_score"], peer.cv_results_["mean_test_score"])


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_the_classifier_is_logistic_regression(rng, classes, class_weight):
    X = rng.normal(size=(200, 3))
    y = np.array([*"dcba"])[(X @ rng.normal(size=(3, classes)) + rng.gumbel(size=(200, classes))).argmax(1)]
    ours = Classifier(penalty=penalties.l2(1 / 200), class_weight=class_weight).fit(X, y)
    peer = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12, class_weight=class_weight)
    peer.fit(X, y)
    assert_allclose(ours.predict_proba(X), peer.predict_proba(X), atol=1e-8)
    assert_allclose(ours.coef_, peer.coef_, atol=1e-7)
    assert ours.intercept_.shape == peer.intercept_.shape and (ours.predict(X) == peer.predict(X)).all()


@pytest.mark.parametrize("labels", [[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 2, 2]])
@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_separable_classes_are_refitted_with_the_stated_penalty(labels, unit):
    X = unit * np.arange(1.0, 7)[:, None]
    with pytest.warns(SeparationWarning, match="l2 penalty of 0.0001 on standardised columns"):
        model = Classifier().fit(X, labels)
    assert model.predict(X).tolist() == labels and model.penalty is None
    assert_allclose(
        model.coef_, Classifier(penalty=penalties.l2(1e-4, standardize=True)).fit(X, labels).coef_
    )


def test_a_users_own_classification_loss_has_scores_but_no_probabilities(rng):
    X, signal = design(rng, 100, 2)
    y = np.where(targets(rng, losses.logistic, 3 * signal), "yes", "no")
    model = Classifier(lambda p, y: jnp.maximum(0, 1 - (2 * y - 1) * p) ** 2).fit(X, y)
    assert model.score(X, y) > 0.7 and not hasattr(model, "predict_proba")
    with pytest.raises(ValueError, match="Only binary"):
        clone(model).fit(X, np.arange(100) % 3)
    with pytest.raises(ValueError, match="is for Regressor"):
        Classifier(losses.squared).fit(X, y)


@pytest.mark.parametrize("loss", [losses.poisson, losses.huber(), losses.quantile(0.8)], ids=str)
def test_a_pickled_clone_keeps_names_features_and_errors(rng, loss):
    frame = pd.DataFrame(rng.normal(size=(80, 2)), columns=["age", "dose"])
    y = rng.gamma(2, size=80)
    model = clone(Regressor(loss, features=features.polynomial(2))).fit(frame, y)
    copy = pickle.loads(pickle.dumps(model))
    assert_allclose(copy.predict(frame), model.predict(frame), rtol=1e-12)
    assert "dose" in copy.fit_.names and str(copy.fit_.summary()) == str(model.fit_.summary())


def test_the_module_loads_on_first_use():
    code = "import sys, jaxreg; assert 'sklearn' not in sys.modules; jaxreg.sklearn.Regressor()"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
