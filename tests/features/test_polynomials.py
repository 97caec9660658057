import tracemalloc
from fractions import Fraction

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import PolynomialFeatures

import jaxreg
from jaxreg import features, losses, penalties, solvers
from tests.support import digits, nist_linear, targets


def exact_least_squares(columns, y, weights=None):
    """The normal equations in rational arithmetic."""
    weights = [Fraction(w) for w in (np.ones(len(y)) if weights is None else weights)]
    table = [*columns, [Fraction(value) for value in y]]
    rows = [[sum(w * a * b for w, a, b in zip(weights, p, q, strict=True)) for q in table] for p in columns]
    for i, pivot in enumerate(rows):
        pivot[:] = [value / pivot[i] for value in pivot]
        for row in rows:
            if row is not pivot:
                row[:] = [a - row[i] * b for a, b in zip(row, pivot, strict=True)]
    return [row[-1] for row in rows]


def powers(x, exponents):
    return [[Fraction(float(value)) ** k for value in x] for k in exponents]


@pytest.mark.parametrize(
    ("name", "degree"), [("Filip", 10), ("Pontius", 2), *((f"Wampler{i}", 5) for i in range(1, 6))]
)
def test_nist_coefficients_have_twelve_digits(reference_data, name, degree):
    certified, _, x, y = nist_linear(reference_data, name)
    assert digits(jaxreg.fit(x, y, features=features.polynomial(degree)).params, certified) > 13


def test_many_rows_keep_the_digits(reference_data):
    certified, _, x, y = nist_linear(reference_data, "Wampler5")
    fit = jaxreg.fit(np.tile(x, (3000, 1)), np.tile(y, 3000), features=features.polynomial(5))
    assert digits(fit.params, certified) > 12


@pytest.mark.parametrize(
    ("x", "degree"),
    [
        (np.arange(1980, 2025), 12),
        (np.linspace(0, 1, 65), 20),
        (1.7e9 + 3600 * np.arange(40), 6),
        (np.round(np.exp(np.linspace(0, 9, 50))) + np.arange(50), 10),
        (np.r_[np.arange(30), 5000], 8),
    ],
    ids=["years", "degree 20", "timestamps", "skewed", "outlier"],
)
@pytest.mark.parametrize("intercept", [True, False])
def test_coefficients_and_predictions_equal_rational_arithmetic(rng, x, degree, intercept):
    y, weights = rng.standard_normal(len(x)), rng.integers(1, 4, len(x))
    exponents = range(not intercept, degree + 1)
    exact = exact_least_squares(powers(x, exponents), y, weights.tolist())
    fit = jaxreg.fit(x, y, features=features.polynomial(degree), weights=weights, intercept=intercept)
    assert digits(fit.params, np.array(exact, float)) > 12
    new = x[:20] + (x[1] - x[0]) / 4
    wanted = [float(np.dot(exact, row)) for row in zip(*powers(new, exponents), strict=True)]
    assert_allclose(fit.predict(new), wanted, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "loss", [losses.logistic, losses.poisson, losses.quantile(0.3), losses.huber()], ids=str
)
def test_any_loss_predicts_alike_in_calendar_years(rng, loss):
    u = rng.integers(-40, 41, 600) / 32
    y = targets(rng, loss, np.sin(2 * u))
    near, far = (jaxreg.fit(x, y, loss=loss, features=features.polynomial(9)) for x in (u, 2000 + 32 * u))
    assert far.converged
    assert far.value == pytest.approx(near.value, rel=1e-9)
    assert_allclose(far.predict(2000 + 32 * u), near.predict(u), atol=1e-6)
    assert_allclose(near.predict(u, scale="linear"), np.polyval(near.params[::-1], u), atol=1e-9)


def test_integers_are_expanded_in_floating_point():
    years = np.arange(2010, 2020, dtype=np.int32)
    fit = jaxreg.fit(years, years.astype(float) ** 3, features=features.polynomial(3))
    assert fit.predict(np.int32([2018]))[0] == pytest.approx(8217949832, rel=1e-14)
    assert_allclose(fit.params, [0, 0, 0, 1], atol=1e-9)
    assert fit.encoder.plain()(np.int32([2018]))[0, 2] == 8217949832


@pytest.mark.parametrize("crosses", [False, True])
@pytest.mark.parametrize("intercept", [True, False])
def test_many_variables_match_scikit_learn(rng, crosses, intercept):
    X, y = rng.standard_normal((200, 4)) + 1, rng.standard_normal(200)
    peer = PolynomialFeatures(3, interaction_only=crosses, include_bias=False).fit(X)
    recipe = features.crosses(3) if crosses else features.polynomial(3)
    fit = jaxreg.fit(X, y, features=recipe, intercept=intercept)
    plain = jaxreg.fit(peer.transform(X), y, intercept=intercept)
    assert fit.names[intercept:] == [name.replace(" ", "*") for name in peer.get_feature_names_out()]
    assert_allclose(fit.params, plain.params, rtol=1e-8)
    assert_allclose(fit.predict(X), plain.predict(peer.transform(X)), atol=1e-10)
    assert_allclose(fit.stderr("HC3"), plain.stderr("HC3"), rtol=1e-8)
    assert_allclose(fit.residuals, plain.residuals, atol=1e-10)
    assert_allclose(fit.history.grad_norms[0], plain.history.grad_norms[0], rtol=1e-8)


@pytest.mark.parametrize(
    "keywords",
    [
        {"penalty": penalties.l2(0.1)},
        {"penalty": penalties.l1([0, 0.05, 0.5])},
        {"bounds": (0, None)},
        {"solver": solvers.GradientDescent(step_size=0.05, max_steps=5, tol=0), "start": [1, 2, 3, 4]},
    ],
    ids=["l2", "l1", "bounds", "step size"],
)
@pytest.mark.filterwarnings("ignore::jaxreg.ConvergenceWarning")
def test_keywords_refer_to_the_monomials(rng, keywords):
    x = rng.uniform(0, 1.5, 50)
    y = np.sin(4 * x)
    fit = jaxreg.fit(x, y, features=features.polynomial(3), **keywords)
    assert_allclose(fit.params, jaxreg.fit(x[:, None] ** [1, 2, 3], y, **keywords).params, atol=1e-9)


def test_an_optimiser_starts_at_the_given_monomials_and_reaches_the_closed_form(rng):
    x, cubic = rng.uniform(0, 1, 50), features.polynomial(3)
    fit = jaxreg.fit(x, np.sin(6 * x), features=cubic, solver=optax.adam(0.05), start=[1, 2, 3, 4])
    assert_allclose(fit.history.params[0], [1, 2, 3, 4])
    assert_allclose(fit.params, jaxreg.fit(x, np.sin(6 * x), features=cubic).params, rtol=1e-5)


def test_convexity_reports_the_hessian_of_the_monomials(rng):
    x = rng.uniform(0, 2, 30)
    design = x[:, None] ** np.arange(3)
    report = jaxreg.fit(x, np.sin(x), features=features.polynomial(2)).convexity()
    assert_allclose(report.eigenvalues, np.linalg.eigvalsh(design.T @ design / 30))


def test_too_high_a_degree_gives_the_shortest_monomial_coefficients(rng):
    x, y = np.linspace(-1, 2, 5), rng.standard_normal(5)
    with pytest.warns(jaxreg.RankWarning, match="only 5 rows"):
        fit = jaxreg.fit(x, y, features=features.polynomial(7))
    design = x[:, None] ** np.arange(1, 8)
    assert_allclose(fit.coef, np.linalg.pinv(design - design.mean(axis=0), 1e-12) @ y, atol=1e-10)
    assert_allclose(fit.predict(x), y)


def test_the_square_of_a_binary_column_is_named_and_has_no_error(rng):
    X = np.column_stack([rng.integers(0, 2, 40), rng.standard_normal(40)])
    with pytest.warns(jaxreg.RankWarning, match=r"Columns 'x0' and 'x0\^2' are"):
        fit = jaxreg.fit(X, rng.standard_normal(40), features=features.polynomial(2))
    assert fit.coef[0] == pytest.approx(fit.coef[2])
    assert np.isnan(fit.stderr()).tolist() == [False, True, False, True, False, False]


def test_degree_zero_is_the_mean():
    fit = jaxreg.fit([1, 2, 3], [1, 2, 6], features=features.polynomial(0))
    assert (fit.names, fit.predict([5, 9]).tolist()) == (["intercept"], [3, 3])


def test_a_huge_expansion_is_refused_with_its_count():
    with pytest.raises(ValueError, match="46,897,636,623,980 columns, and the limit is 20,000"):
        jaxreg.fit(np.ones((5, 100)), np.ones(5), features=features.polynomial(10))
    with pytest.raises(ValueError, match="1,099,511,627,775 columns"):
        jaxreg.fit(np.ones((5, 40)), np.ones(5), features=features.crosses(10**9))


def test_the_expansion_is_never_held_whole(rng):
    X, y = rng.standard_normal((300_000, 4)), rng.standard_normal(300_000)
    tracemalloc.start()
    fit = jaxreg.fit(X, y, features=features.polynomial(4))
    fit.predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(y) * len(fit.coef) / 2


@pytest.mark.parametrize(("degree", "error"), [(-1, ValueError), (2.5, TypeError), (True, TypeError)])
def test_bad_degrees_are_refused(degree, error):
    with pytest.raises(error, match="degree must be"):
        features.polynomial(degree)


@pytest.mark.parametrize(
    "terms", ["x + " + " + ".join(f"I(x**{k})" for k in range(2, 11)), "poly(x, 10, raw=True)"]
)
def test_a_polynomial_in_a_formula_is_as_accurate(reference_data, terms):
    certified, errors, x, y = nist_linear(reference_data, "Filip")
    fit = jaxreg.fit(f"y ~ {terms}", {"x": x[:, 0], "y": y})
    assert digits(fit.params, certified) > 13
    assert digits(fit.stderr(), errors) > 10


def test_a_repeated_column_of_years_does_not_spoil_predictions(rng):
    years, y, recipe = rng.integers(1980, 2025, 300), rng.random(300), features.polynomial(6)
    X = np.column_stack([years, 2 * years + 3])
    with pytest.warns(jaxreg.RankWarning):
        fit = jaxreg.fit(X, y, features=recipe)
    assert_allclose(fit.predict(X), jaxreg.fit(years, y, features=recipe).predict(years), rtol=1e-9)


@pytest.mark.parametrize("ridge", [0, 1e-12])
def test_two_classes_on_powers_of_years_equal_a_logistic_fit(rng, tmp_path, ridge):
    years = rng.uniform(1990, 2020, 400)
    y, powers = np.sin(years / 4) > rng.logistic(size=400), features.polynomial(6)
    logistic = jaxreg.fit(years, y, loss=losses.logistic, features=powers, penalty=penalties.l2(ridge))
    # Each class has half of the logistic coefficients.
    classes = jaxreg.fit(years, y, loss=losses.multinomial, features=powers, penalty=penalties.l2(2 * ridge))
    classes.save(tmp_path / "fit.json")
    for fit in (classes, jaxreg.load(tmp_path / "fit.json")):
        assert_allclose(fit.predict(years)[:, 1], logistic.predict(years), rtol=1e-7)
