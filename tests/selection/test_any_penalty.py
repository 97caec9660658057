"""Structured and concave penalties, and constraints, in selection."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import constraints, losses, penalties, selection
from jaxreg.selection.emptying import emptying_strength
from jaxreg.selection.wording import label
from tests.selection.test_paths import assert_equals_separate_fits

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.selection.GridEdgeWarning")

PAIRS = [0, 0, 1, 1]
SUM_TO_ZERO = [constraints.linear(np.ones(4), 0, 0)]


@pytest.fixture
def data(rng):
    X = rng.standard_normal((60, 4)) * [1, 2, 0.5, 1] + 1
    return X, (X - 1) @ [1, 0.5, 0, -1] + rng.standard_normal(60)


def paired(strength):
    return penalties.group(strength, PAIRS)


@pytest.mark.parametrize(
    ("penalty", "keywords"),
    [
        (penalties.group, {}),
        (penalties.fused, {}),
        (penalties.mcp, {}),
        (penalties.scad, {"loss": losses.logistic}),
        (lambda a: paired(a) + penalties.l1(a), {"loss": losses.logistic}),
        (lambda a: penalties.l1(0.1 * a**2) + penalties.l2(1e-6), {}),
        (penalties.l1, {"constraints": SUM_TO_ZERO}),
        (paired, {"loss": losses.quantile(0.3)}),
        (paired, {"loss": losses.multinomial}),
    ],
)
def test_default_strengths_run_from_the_empty_model_to_the_free_one(data, penalty, keywords):
    X, y = data
    y = {losses.logistic: y > 0, losses.multinomial: np.digitize(y, [-1, 1])}.get(keywords.get("loss"), y)
    found = selection.path(X, y, penalty, 5, None, **keywords)
    top, middle = found.strengths[[0, 2]]

    def coef(strength):
        return jaxreg.fit(X, y, penalty=penalty(strength), **keywords).coef

    assert_allclose(found.coefs[0], coef(100 * top), atol=1e-9)
    assert not np.allclose(found.coefs[0], coef(top / 1.05), atol=1e-9)
    assert_allclose(found.coefs[2], coef(middle), atol=1e-6)
    excess = found.coefs[-1] - jaxreg.fit(X, y, **keywords).coef
    assert_allclose(
        excess - excess.mean(axis=0) * (excess.ndim > 1), 0, atol=0.03
    )  # Classes may shift alike.


def test_a_penalty_without_a_kink_starts_nearly_at_its_limit(data):
    X, y = data
    differences = np.diff(np.eye(4), axis=0)
    coefs = selection.path(X, y, penalties.quadratic(differences.T @ differences), 5, None).coefs
    assert 1e-5 < np.ptp(coefs[0]) < 1e-2
    assert_allclose(coefs[-1], jaxreg.fit(X, y).coef, atol=1e-2)


@pytest.mark.slow
def test_a_function_of_the_coefficients_has_default_strengths(data):
    X, y = data
    own = selection.path(X, y, penalties.custom(lambda coef: jnp.abs(coef).sum()), 4, None)
    lasso = selection.path(X, y, penalties.l1, 4, None)
    assert_allclose(own.strengths, lasso.strengths, rtol=0.03)
    assert_allclose(own.coefs, lasso.coefs, atol=1e-2)


@pytest.mark.parametrize("estimate", [1e-4, 2.9, 3, 1e4])
def test_the_search_finds_a_kink_from_either_side(estimate):
    assert 3 <= emptying_strength(lambda a: np.array([max(3 - a, 0)]), estimate) < 3.1
    assert emptying_strength(lambda a: np.ones(2), estimate) == estimate


@pytest.mark.parametrize("concave", [penalties.mcp, penalties.scad])
def test_a_concave_penalty_follows_its_strength_and_is_no_multiple(data, concave):
    X, y = data
    pairs = selection.k_fold(60, 2)

    def at(strength):  # So large a gamma leaves the objective convex, and so one minimum.
        return concave(strength, 6, standardize=True)

    for penalty in at, at(1):
        found = selection.path(X, y, penalty, [0.8, 0.4, 0.2, 0.1], pairs)
        assert_equals_separate_fits(found, X, y, at, pairs, every=2)


def test_a_concave_path_holds_local_minima_but_candidates_are_those_of_fit(rng):
    X = rng.standard_normal((30, 60)) + rng.standard_normal((30, 1))
    y, strengths = X[:, :5].sum(axis=1) + rng.standard_normal(30), [1, 0.5, 0.25, 0.12]
    found = selection.path(X, y, penalties.mcp, strengths, 2)
    for strength, intercept, coef in zip(strengths, found.intercepts, found.coefs, strict=True):
        again = jaxreg.fit(X, y, penalty=penalties.mcp(strength), start=np.append(intercept, coef))
        assert_allclose(again.coef, coef, atol=1e-7)
    assert_allclose(found.best.coef, found.coefs[found.cv_error.argmin()], atol=1e-7)
    candidates = list(map(penalties.mcp, strengths))
    curve = selection.validation_curve(X, y, {"penalty": candidates}, 2)
    alone = [selection.cross_validate(X, y, 2, penalty=each).mean for each in candidates]
    assert_allclose(curve.validation, alone)


def test_a_default_concave_path_ends_where_the_classes_separate(rng):
    X = rng.standard_normal((40, 60))
    y = X[:, 0] + rng.logistic(size=40) > 0
    found = selection.path(X, y, penalties.mcp, 30, None, loss=losses.logistic)
    assert 1 < len(found.strengths) == len(found.coefs) < 30
    with pytest.raises(jaxreg.NoMinimumError):
        selection.path(X, y, penalties.mcp, [1, 1e-3], None, loss=losses.logistic)


def test_constraints_hold_in_every_fold(data):
    X, y = data
    pairs, keys = selection.k_fold(60, 2), {"constraints": [constraints.simplex()]}
    found = selection.path(X, y, penalties.l2, [10, 1, 0.1, 0], pairs, **keys)
    assert_equals_separate_fits(found, X, y, penalties.l2, pairs, **keys)
    assert len(found.best.multipliers) == 1
    assert selection.cross_validate(X, y, pairs, **keys).mean == pytest.approx(found.cv_error[-1])


def test_leave_one_out_refits_under_constraints(data):
    X, y = (part[:12] for part in data)
    fits = [jaxreg.fit(np.delete(X, i, 0), np.delete(y, i), constraints=SUM_TO_ZERO) for i in range(12)]
    errors = [(fit.predict(X)[i] - y[i]) ** 2 for i, fit in enumerate(fits)]
    assert_allclose(selection.leave_one_out(X, y, constraints=SUM_TO_ZERO).scores, errors)


def test_candidates_may_differ_in_constraints(data):
    X, y = data
    candidates = [None, [constraints.increasing()], [constraints.decreasing()]]
    found = selection.search(X, y, {"constraints": candidates}, 2, test=0)
    assert found.curve.labels == ["no constraints", "increasing", "decreasing"]
    assert found.curve.verdicts[1] == "underfits"
    assert_allclose(found.best.coef, jaxreg.fit(X, y, **found.choice).coef)
    assert selection.learning_curve(X, y, folds=2, constraints=SUM_TO_ZERO).statement


def test_a_group_path_drops_whole_terms(rng):
    frame = pd.DataFrame({"x": rng.standard_normal(90), "kind": rng.choice(list("abc"), 90)})
    frame["y"] = 2 * frame.x + 0.5 * (frame.kind == "a") + rng.standard_normal(90)
    found = selection.path("y ~ x + kind", frame, penalties.group, 8, 2)
    is_level = np.char.startswith(found.names, "kind")
    assert set(np.count_nonzero(found.coefs[:, is_level], axis=1)) == {0, 3}
    fit = jaxreg.fit("y ~ x + kind", frame, penalty=penalties.group(found.strengths[4]))
    assert_allclose(found.coefs[4], fit.coef, atol=1e-7)


def test_degrees_under_a_group_penalty_are_each_fitted_as_fit_would(data):
    x, y, keys = data[0][:, 0], data[1], {"penalty": penalties.group(0.1)}
    alone = [selection.cross_validate(x, y, 2, degree=degree, **keys).mean for degree in (1, 3)]
    assert_allclose(selection.validation_curve(x, y, {"degree": [1, 3]}, 2, **keys).validation, alone)


def test_labels_read_as_the_penalties_are_written():
    def largest(coef):
        return coef.max()

    for penalty, words in [
        (paired(0.1) + penalties.l1(2, standardize=True), "group(0.1) + l1(2) standardised"),
        (penalties.fused({"age": 1}), "fused(age: 1)"),
        (penalties.mcp(0.5), "mcp(0.5, gamma=3)"),
        (penalties.quadratic(np.eye(2)), "quadratic(trace 2)"),
        (penalties.custom(largest), "largest"),
        (largest, "largest"),
    ]:
        assert label({"penalty": penalty}) == words


def test_what_has_no_path_is_refused_by_name(data):
    for penalty in 0.1, lambda coef: jnp.abs(coef).sum(), lambda coef: coef[0] ** 2:
        with pytest.raises(TypeError, match=r"pass penalties.custom\(fn\)"):
            selection.path(*data, penalty)
    with pytest.raises(ValueError, match="acts on no column"):
        selection.path(*data, constraints.simplex())
    with pytest.raises(ValueError, match="cannot all hold"):
        selection.path(*data, constraints=[constraints.simplex(), *SUM_TO_ZERO])
    with pytest.raises(TypeError, match="constraints must come from"):
        selection.cross_validate(*data, constraints=[(0, 1)])
