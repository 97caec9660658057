import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline, make_lsq_spline

import jaxreg
from jaxreg import features
from jaxreg.features.functions import Spline

FREQUENCY = 1.0


def test_functions_run_in_float64_and_have_names(rng):
    x = rng.uniform(1, 5, 3000)
    y = 1 + 2 * np.sin(x) + 3 * np.log(x) + 4 / (1 + np.exp(-x)) + 5 / x + 6 * x**3
    fit = jaxreg.fit(x, y, features=[jnp.sin, features.log, jax.nn.sigmoid, lambda x: 1 / x, lambda x: x**3])
    assert fit.names == ["intercept", "sin(x0)", "log(x0)", "sigmoid(x0)", "f(x0)", "f(x0)'"]
    assert_allclose(fit.params, [1, 2, 3, 4, 5, 6], rtol=1e-9)
    assert_allclose(fit.predict(x[:1]), y[:1], rtol=1e-13)


def test_a_function_keeps_the_meaning_that_it_had_in_the_fit(monkeypatch):
    x, wave = np.linspace(0, 3, 20), features.apply(lambda x: jnp.sin(FREQUENCY * x))
    first = jaxreg.fit(x, np.sin(x), features=wave)
    monkeypatch.setitem(globals(), "FREQUENCY", 2.0)
    assert_allclose(first.predict(x), np.sin(x), atol=1e-12)
    assert_allclose(jaxreg.fit(x, np.sin(2 * x), features=wave).coef, [1])


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("degree", [1, 2, 3])
def test_splines_match_scipy_inside_and_outside_the_range(rng, degree, intercept):
    x = np.sort(rng.uniform(0, 10, 200))
    y, new = np.sin(x) + rng.standard_normal(200), np.linspace(-1, 11, 50)
    peer = make_lsq_spline(x, y, np.pad([x[0], 2, 5, 7, x[-1]], degree, mode="edge"), degree)
    fit = jaxreg.fit(x, y, features=features.splines([2, 5, 7], degree), intercept=intercept)
    assert_allclose(fit.predict(new), peer(new), atol=1e-9)


def test_spline_knots_treat_weights_as_repeats_and_ignore_weightless_rows(rng):
    x, y, weights = rng.standard_normal(60), rng.standard_normal(60), rng.integers(0, 4, 60)
    x[weights == 0] = 1e9
    weighted = jaxreg.fit(x, y, weights=weights, features=features.splines(3))
    repeated = jaxreg.fit(x.repeat(weights), y.repeat(weights), features=features.splines(3))
    assert_allclose(weighted.params, repeated.params)


def test_combinations_equal_columns_made_by_hand(rng):
    a, b, g = rng.uniform(1, 3, 80), rng.uniform(1, 3, 80), rng.choice(["u", "v"], 80)
    frame, y = pd.DataFrame({"a": a, "b": b, "g": g, "c": rng.random(80)}), rng.standard_normal(80)
    recipe = features.apply(np.log, "a").then(features.polynomial(2))
    recipe += features.polynomial(2, "b") * features.identity("g") + features.identity(["g", 1])
    fit = jaxreg.fit(frame, y, features=recipe)
    v = g == "v"
    by_hand = {"log(a)": np.log(a), "log(a)^2": np.log(a) ** 2, "b*g[T.v]": b * v, "b^2*g[T.v]": b * b * v}
    plain = jaxreg.fit(by_hand | {"g[T.v]": v, "b": b, "c": frame.c}, y)
    assert fit.names == plain.names
    assert_allclose(fit.params, plain.params, rtol=1e-9)


def test_indicators_are_not_raised_to_powers_and_repeats_are_merged(rng):
    frame = {"x": rng.random(30), "flag": rng.random(30) < 0.5, "g": ["a", "b", "c"] * 10}
    fit = jaxreg.fit(frame, rng.random(30), features=features.polynomial(2) + features.identity())
    assert fit.names == ["intercept", "x", "x^2", "flag", "g[T.b]", "g[T.c]"]


def test_values_outside_a_domain_name_the_feature_and_the_row():
    with pytest.raises(ValueError, match=r"row 2, column 0 \('log\(x0\)'\)"):
        jaxreg.fit([1, 2, -3, 4], [1, 2, 3, 4], features=features.log)
    with pytest.raises(ValueError, match=r"infinity in row 1, column 0 \('log\(x0\)'\)"):
        jaxreg.fit([1, 2, 3], [1, 2, 3], features=features.log).predict([1, 0])


@pytest.mark.parametrize("recipe", [features.polynomial(2), features.splines(1), lambda x: x > 2])
def test_a_nan_is_never_hidden_by_a_feature(recipe):
    x = np.arange(9.0)
    with pytest.raises(ValueError, match="1 in 'x0'; the first is in row 3"):
        jaxreg.fit(np.where(x == 3, np.nan, x), x, features=recipe)
    with pytest.raises(ValueError, match="row 1"):
        jaxreg.fit(x, x, features=recipe).predict([1, np.nan])


@pytest.mark.parametrize(
    ("recipe", "error", "words"),
    [
        (3, TypeError, "jaxreg.features"),
        (features.polynomial, TypeError, "Call it first"),
        (features.polynomial(2, "age"), ValueError, "column 'age', but the columns are 'x0'"),
        (features.polynomial(2, 4), ValueError, "column 4"),
        (features.splines([99]), ValueError, "knot 99.0 lies outside 'x0'"),
        (features.splines(10**9), ValueError, "1,000,000,003 columns"),
        (lambda x: x - x.mean(), ValueError, "elementwise"),
        (lambda x: jnp.stack([x, x]), ValueError, "one real number"),
        (lambda x: np.sin(x), TypeError, "jax.numpy"),
    ],
)
def test_bad_features_are_refused(recipe, error, words):
    with pytest.raises(error, match=words):
        jaxreg.fit([1, 2, 3, 4], [1, 2, 3, 5], features=recipe)


def test_a_category_is_crossed_with_others_but_not_with_itself(rng):
    frame = {"x": rng.random(30), "g": ["a", "b", "c"] * 10}
    fit = jaxreg.fit(frame, rng.random(30), features=features.polynomial(2, ["x", "g"]))
    assert fit.names[1:] == ["x", "g[T.b]", "g[T.c]", "x^2", "x*g[T.b]", "x*g[T.c]"]


def test_features_beside_many_levels_stay_sparse(rng):
    frame = {
        "g": rng.integers(0, 300, 4000),
        "a": rng.random(4000),
        "b": rng.random(4000),
        "y": rng.random(4000),
    }
    fit = jaxreg.fit(
        "y ~ C(g) + a + b", frame, features=[features.polynomial(3, "a"), features.splines(2, 2, "b")]
    )
    x = fit.encoder(frame)
    assert x.sparse().nnz <= 8 * 4000
    assert_allclose(x.sparse().toarray(), np.asarray(x))
    assert_allclose(
        fit.params, jaxreg.fit(np.asarray(fit.encoder.plain()(frame)), frame["y"]).params, atol=1e-9
    )


@pytest.mark.parametrize("curve", [features.splines(2, columns="x"), features.apply(np.log, "x")])
def test_a_feature_that_is_used_twice_is_made_once(curve, rng):
    frame = {"x": rng.uniform(1, 9, 80), "y": rng.normal(size=80), "arm": rng.choice(["a", "b"], 80)}
    alone, arm = jaxreg.fit("y ~ x", frame, features=curve + curve), features.identity("arm")
    assert alone.names == jaxreg.fit("y ~ x", frame, features=curve).names
    crossed = jaxreg.fit("y ~ x + arm", frame, features=[curve, arm, curve * arm])
    assert crossed.names == [*alone.names, "arm[T.b]", *(f"arm[T.b]*{name}" for name in alone.names[1:])]


@pytest.mark.parametrize("degree", [0, 1, 3, 7])
@pytest.mark.parametrize("count", [0, 4, 90])
def test_splines_match_scipy_on_knots_between_them_and_beyond(rng, degree, count):
    knots = np.sort(rng.uniform(0, 1, count + 2))
    x = np.concatenate([knots, rng.uniform(knots[0] - 0.01, knots[-1] + 0.01, 9000)])
    expected = BSpline.design_matrix(x, np.pad(knots, degree, mode="edge"), degree, True).toarray()
    np.testing.assert_allclose(Spline(tuple(knots), degree, 0)(x).T, expected, rtol=1e-11, atol=1e-14)


def test_absurd_degrees_are_refused_at_once():
    with pytest.raises(ValueError, match=r"over 1e.*limit is 20,000"):
        jaxreg.fit(np.ones((2, 5000)), [1, 2], features=features.crosses(2500))
    with pytest.raises(ValueError, match="limit is 1,000"):
        features.splines(degree=10**6)
