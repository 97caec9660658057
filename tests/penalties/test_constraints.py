"""Linear constraints: answers, multipliers, errors and refusals. The judge tries them with every loss."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.isotonic import isotonic_regression

import jaxreg
from jaxreg import constraints, losses, penalties
from jaxreg.sklearn import Classifier, Regressor

A = np.array([[1.0, 1, 1, 0], [0, 2, 0, -1]])
B = np.array([1.0, 0.2])


@pytest.fixture
def table(rng):
    X = rng.normal(size=(300, 4)) + rng.normal(size=(300, 1)) + 2
    return X, X @ [0.5, 0.3, 0.1, 0.4] - 2.5 + rng.normal(size=300)


@pytest.fixture
def frame(rng):
    level = rng.integers(0, 4, 400)
    x, z = rng.normal(size=(2, 400))
    y = np.array([0, -0.5, 2, 1])[level] + x - z + rng.normal(size=400)
    return pd.DataFrame({"y": y, "x": x, "z": z, "grade": np.array(list("abcd"))[level]})


@pytest.mark.parametrize("size", [30, 400])
def test_increasing_coefficients_are_isotonic_regression_with_exact_ties(rng, size):
    y = np.linspace(0, 2, size) + rng.normal(size=size)
    fit = jaxreg.fit(np.eye(size), y, constraints=[constraints.increasing()], intercept=False)
    expected = isotonic_regression(y)
    assert_allclose(fit.coef, expected, atol=1e-12)
    assert len(np.unique(fit.coef)) == len(np.unique(expected.round(10)))


def test_a_reference_level_counts_as_zero(frame):
    fit = jaxreg.fit("y ~ C(grade)", frame, constraints=[constraints.increasing("grade")])
    means = frame.groupby("grade").y.agg(["mean", "size"])
    expected = isotonic_regression(means["mean"], sample_weight=means["size"])
    assert_allclose(fit.predict({"grade": list("abcd")}), expected)
    assert fit.coef[0] == 0 and fit.coef[1] == fit.coef[2]


def test_the_simplex_on_wide_data_meets_its_optimality_conditions(rng):
    X = rng.normal(size=(40, 600))
    y = X[:, :3] @ [0.5, 0.3, 0.2] + rng.normal(size=40)
    fit = jaxreg.fit(X, y, constraints=[constraints.simplex()], intercept=False)
    slopes = X.T @ (X @ fit.coef - y) / len(y) + fit.multipliers[0]
    assert abs(fit.coef.sum() - 1) < 1e-14 and fit.coef.min() == 0
    assert abs(slopes[fit.coef > 0]).max() < 1e-9 and slopes.min() > -1e-9


@pytest.mark.parametrize("loss", [losses.squared, losses.log_cosh, losses.absolute])
def test_a_multiplier_is_the_rate_at_which_the_objective_falls_with_its_limit(table, loss):
    def fit(shift):
        limits = [
            constraints.linear(A, B + shift[:2], B + shift[:2]),
            constraints.linear(np.eye(4)[:2], [0.9 + shift[2], None], [None, 50 + shift[3]]),
        ]
        return jaxreg.fit(*table, loss=loss, constraints=limits)

    found, step = np.concatenate(fit(np.zeros(4)).multipliers), 1e-5
    rates = [(fit(-step * unit).value - fit(step * unit).value) / (2 * step) for unit in np.eye(4)]
    assert_allclose(found, rates, rtol=1e-3, atol=1e-7)
    assert found[2] < 0 and found[3] == 0


@pytest.mark.parametrize("kind", ["classical", "sandwich", "HC1", "HC3", "cluster"])
@pytest.mark.parametrize("loss", [losses.squared, losses.poisson])
def test_errors_under_equalities_are_those_of_the_reduced_model(table, rng, loss, kind):
    X, y = table
    y = y if loss is losses.squared else rng.poisson(np.exp(y / 4))
    groups = np.arange(300) % 25 if kind == "cluster" else None
    fit = jaxreg.fit(X, y, loss=loss, constraints=[constraints.linear(A, B, B)])
    null, particular = scipy.linalg.null_space(A), np.linalg.lstsq(A, B)[0]
    reduced = jaxreg.fit(X @ null, y, loss=loss, offset=X @ particular)
    change = scipy.linalg.block_diag(1, null)
    assert_allclose(fit.coef, particular + null @ reduced.coef, rtol=1e-8)
    expected = change @ reduced.covariance(kind, groups) @ change.T
    assert_allclose(fit.covariance(kind, groups), expected, rtol=1e-6)
    assert fit.aic == pytest.approx(reduced.aic)
    assert np.isfinite(fit.conf_int(kind, groups)).all()


def test_errors_under_equalities_match_statsmodels(table):
    X, y = table[0], table[1] > 0
    theirs = sm.GLM(y, sm.add_constant(X), sm.families.Binomial()).fit_constrained((np.c_[[0, 0], A], B))
    fit = jaxreg.fit(X, y, loss=losses.logistic, constraints=constraints.linear(A, B, B))
    assert_allclose(fit.params, theirs.params, rtol=1e-6)
    assert_allclose(fit.stderr(), theirs.bse, rtol=1e-5)


def test_a_zero_sum_identifies_every_level(frame):
    indicators = pd.get_dummies(frame.grade, dtype=float)
    fit = jaxreg.fit(indicators, frame.y, constraints=[constraints.linear(np.ones(4), 0, 0)])
    theirs = sm.formula.ols("y ~ C(grade, Sum)", frame).fit()
    assert_allclose(fit.params[:4], theirs.params)
    assert_allclose(fit.stderr()[:4], theirs.bse)
    assert fit.aic == pytest.approx(theirs.aic)


@pytest.mark.parametrize("kind", ["classical", "sandwich"])
def test_a_fixed_coefficient_has_no_error_and_no_test(frame, kind):
    fit = jaxreg.fit("y ~ x + z", frame, constraints=[constraints.linear({"z": 2}, -1, -1)])
    moved = jaxreg.fit(frame[["x"]], frame.y + frame.z / 2)
    assert fit["z"] == -0.5
    assert_allclose(fit.stderr(kind), [*moved.stderr(kind), 0])
    assert_allclose(fit.p_values(kind), [*moved.p_values(kind), np.nan], rtol=1e-4)
    assert "-0.500000" in str(fit.summary(kind))


def test_classes_under_equalities_have_the_errors_of_the_reduced_model(table, rng):
    X, y = table[0], np.digitize(table[1] + rng.normal(size=300), [-1, 1])
    fit = jaxreg.fit(X, y, loss=losses.multinomial, constraints=[constraints.linear(A, 0, 0)])
    null = scipy.linalg.null_space(A)
    reduced = jaxreg.fit(X @ null, y, loss=losses.multinomial)
    change = np.kron(np.eye(3), scipy.linalg.block_diag(1, null))
    assert_allclose(fit.params.ravel(), change @ reduced.params.ravel(), atol=1e-7)
    assert_allclose(fit.covariance(), change @ reduced.covariance() @ change.T, atol=1e-7)


def test_an_inequality_leaves_errors_only_where_it_does_not_bind(table):
    loose = jaxreg.fit(*table, constraints=[constraints.linear(A, None, 100)])
    assert_allclose(loose.stderr(), jaxreg.fit(*table).stderr())
    with pytest.raises(jaxreg.NoErrorsError, match="inequality of constraint 0"):
        jaxreg.fit(*table, constraints=[constraints.linear(A, 100)]).stderr()


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_constraints_that_cannot_all_hold_are_named(table, unit):
    limits = [
        constraints.increasing(),
        constraints.linear([0, 1, 0, 0], None, 10 * unit),
        constraints.linear([[0, 0, 1, 0], [1, 0, 0, -1]], [-unit, unit]),
    ]
    with pytest.raises(
        ValueError, match=r"cannot all hold.*constraint 0 \(increasing\).*row 1 of constraint 2"
    ) as e:
        jaxreg.fit(*table, constraints=limits)
    assert "constraint 1" not in str(e.value)
    with pytest.raises(ValueError, match=r"simplex.*the bounds on 'x0'"):
        jaxreg.fit(*table, constraints=[constraints.simplex()], bounds=(None, 0.2))


def test_constraints_that_leave_one_point(table):
    fit = jaxreg.fit(*table, constraints=[constraints.simplex()], bounds=(None, 0.25))
    assert fit.converged
    assert_allclose(fit.coef, 0.25, rtol=1e-14)


def test_separation_counts_only_along_directions_that_the_constraints_allow(table):
    X = table[0]
    y = X[:, 0] > X[:, 1]
    with pytest.raises(jaxreg.NoMinimumError):
        jaxreg.fit(X, y, loss=losses.logistic, constraints=[constraints.linear([1, 1, 0, 0], 0, 0)])
    for limit in (constraints.simplex(), constraints.linear([1, -1, 0, 0], None, 30)):
        assert jaxreg.fit(X, y, loss=losses.logistic, constraints=[limit]).converged


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: constraints.linear([1, 1], 0, 0), "2 columns, but there are 4"),
        (lambda: constraints.linear(A, [0, 0, 0]), "one per row"),
        (lambda: constraints.linear(A, 1, [2, 0]), "Row 1"),
        (lambda: constraints.linear(A, np.nan), "Row 0"),
        (lambda: constraints.linear([1, np.inf, 0, 0], 0), "finite"),
        (lambda: constraints.increasing(["x0", "age"]), "'age'"),
        (lambda: constraints.increasing(["x0", 0]), "twice"),
        (lambda: (A, B, B), "must come from jaxreg.constraints"),
    ],
)
def test_bad_constraints_are_refused(table, make, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        jaxreg.fit(*table, constraints=[make()])


def test_every_way_to_write_a_row_gives_the_same_fit(table):
    X = pd.DataFrame(table[0], columns=list("pqrs"))
    named = [{"p": 1, "q": 1, "r": 1}, {"q": 2, "s": -1}]
    forms = [A.tolist(), scipy.sparse.csr_matrix(A), named, pd.DataFrame(A[:, ::-1], columns=list("srqp"))]
    expected = jaxreg.fit(X, table[1], constraints=[constraints.linear(A, B, B)]).params
    for form in forms:
        assert_allclose(
            jaxreg.fit(X, table[1], constraints=[constraints.linear(form, B, B)]).params, expected
        )


def test_multipliers_and_errors_are_saved(table, tmp_path):
    fit = jaxreg.fit(*table, constraints=[constraints.linear(A, B, B)])
    fit.save(tmp_path / "fit.json")
    for twin in (jaxreg.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        assert_allclose(twin.multipliers[0], fit.multipliers[0])
        assert_allclose(twin.stderr(), fit.stderr())


def test_the_other_calls_take_constraints(table):
    X, y = table
    keywords = {"constraints": [constraints.linear(A, B, B)]}
    fit = jaxreg.fit(X, y, **keywords)
    assert_allclose(Regressor(**keywords).fit(X, y).coef_, fit.coef)
    assert_allclose(Classifier(penalty=penalties.fused(0.01), **keywords).fit(X, y > 0).coef_ @ A.T, [B])
    assert_allclose(jaxreg.fit(X, np.c_[y, y], **keywords).coef, [fit.coef] * 2)
    draws = jaxreg.bootstrap(X, y, draws=60, **keywords)
    assert_allclose(draws.params[:, 1:] @ A.T, [B] * 60)
    assert_allclose(draws.stderr(), fit.stderr(), rtol=0.3)
    with pytest.raises(ValueError, match="GradientDescent cannot handle"):
        jaxreg.fit(X, y, solver=jaxreg.solvers.GradientDescent(), **keywords)


@pytest.mark.parametrize(
    "faint",
    [
        {"penalty": penalties.fused(1e-12)},
        {"penalty": penalties.quadratic(1e-18 * np.eye(4))},
        {"constraints": [constraints.linear([1, 0, 0, 0], -1e12, 1e12)]},
    ],
    ids=["fused", "quadratic", "inequality"],
)
def test_powers_of_years_are_fitted_or_not_called_converged(rng, faint):
    years = rng.uniform(1990, 2020, 200)
    X, y = years[:, None] ** np.arange(1, 5), np.sin(years / 6) + rng.normal(size=200) / 10
    with warnings.catch_warnings(action="ignore"):
        fit = jaxreg.fit(X, y, **faint)
    least = jaxreg.fit(X, y)
    assert not fit.converged or fit.value <= 1.001 * least.value + faint.get("penalty", lambda _: 0)(
        least.coef
    )
